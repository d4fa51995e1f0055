//! Sorts each line as records of a key and a position, which makes any order of sorting stable.

use std::slice;

use super::{Dense, share};
use crate::target::cpu::memory::{Frame, Workspace};
use crate::tensor::Element;

pub struct Sort<'a> {
    pub axis: usize,
    pub descending: bool,
    pub x: &'a Dense,
    pub values: &'a Dense,
    pub positions: &'a Dense,
}

impl Sort<'_> {
    /// # Safety
    /// As [`Frame`] says, and `x` and `values` hold `T`.
    pub unsafe fn run<T: Element>(&self, frame: &Frame, workspace: &mut Workspace) {
        let [outer, length, inner] = self.x.around(self.axis..self.axis + 1);
        let flip = if self.descending { u64::MAX } else { 0 };
        // SAFETY: a step does not write its inputs.
        let from = unsafe { self.x.elements::<T>(frame) };
        share(frame, workspace, [outer * inner, 8 * length], &|lines, workspace| {
            // SAFETY: the scratch is this thread's own, aligned and initialised.
            let records: &mut [u128] =
                unsafe { slice::from_raw_parts_mut(workspace.staged.reserve(length), length) };
            for line in lines {
                let first = line / inner * length * inner + line % inner;
                for (at, record) in records.iter_mut().enumerate() {
                    *record = u128::from(key(from[first + at * inner]) ^ flip) << 64 | at as u128;
                }
                records.sort_unstable();
                for (at, &record) in records.iter().enumerate() {
                    let (position, to) = (record as u64 as usize, first + at * inner);
                    // SAFETY: each line belongs to one task.
                    unsafe {
                        self.values.part(frame, to, 1)[0] = from[first + position * inner];
                        self.positions.part(frame, to, 1)[0] = position as i64;
                    }
                }
            }
        });
    }
}

/// A number that orders as the element does, with NaN the greatest and both zeros equal.
#[inline]
fn key<T: Element>(element: T) -> u64 {
    const SIGN: u64 = 1 << 63;
    if !T::DTYPE.is_float() {
        return element.to_i128() as u64 ^ if T::DTYPE.is_signed_integer() { SIGN } else { 0 };
    }
    match element.to_f64() {
        x if x.is_nan() => u64::MAX,
        x if x < 0.0 => !x.to_bits(),
        x => x.to_bits() | SIGN,
    }
}
