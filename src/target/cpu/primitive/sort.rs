//! Sorts each line as records of a key and a position, which makes any order of sorting stable.

use std::slice;

use super::{Dense, share};
use crate::Result;
use crate::plan::{BufferId, Work};
use crate::target::cpu::memory::{Frame, Workspace};
use crate::target::cpu::nest::evaluate;
use crate::target::cpu::step::Binder;
use crate::tensor::Element;

/// Shorter lines are sorted whole.
const SHORT: usize = 32;

pub struct Sort<'a> {
    pub axis: usize,
    pub descending: bool,
    /// How many of each line's results are ever read. The others are left as they are.
    pub wanted: usize,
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
                // Whenever the records pile up, those that cannot be among the first are dropped.
                let (mut count, mut limit) = (0, u128::MAX);
                for at in 0..length {
                    let record =
                        u128::from(key(from[first + at * inner]) ^ flip) << 64 | at as u128;
                    if record < limit {
                        records[count] = record;
                        count += 1;
                        if count == 2 * self.wanted + 1 {
                            limit = *records[..count].select_nth_unstable(self.wanted).1;
                            count = self.wanted;
                        }
                    }
                }
                records[..count].sort_unstable();
                for (at, &record) in records[..self.wanted].iter().enumerate() {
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

/// How many results from the start of each line the plan reads, as a top-k reads only k.
pub fn wanted(axis: usize, results: &[Dense], binder: &Binder) -> Result<usize> {
    let [_, length, inner] = results[0].around(axis..axis + 1);
    if results[0].len() == 0 || length < SHORT {
        return Ok(length);
    }
    let is_result = |buffer: BufferId| results.iter().any(|result| result.buffer == buffer);
    // Whole multiples of this lead to the same place in another line.
    let within = |dim| {
        evaluate(dim, binder.sizes).map(|at| at.rem_euclid((length * inner) as isize) as usize)
    };
    let mut farthest = 0;
    for step in binder.plan.steps.iter().filter(|step| step.reads().into_iter().any(is_result)) {
        let Work::Region(region) = &step.work else { return Ok(length) };
        for load in region.loads().filter(|load| is_result(load.access.buffer)) {
            let mut reach =
                if load.lookups.is_empty() { within(&load.access.at.offset)? } else { usize::MAX };
            for (stride, each) in load.access.at.strides.iter().zip(&region.loops) {
                let steps = each.extent.evaluate_extent(binder.sizes)?.saturating_sub(1);
                reach = reach.saturating_add(steps.saturating_mul(within(stride)?));
            }
            farthest = reach.max(farthest);
        }
    }
    Ok((farthest / inner).min(length - 1) + 1)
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
