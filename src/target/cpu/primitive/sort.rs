//! Sorts each line as records of a key and a position, which makes any order of sorting stable.

use std::slice;

use super::{Dense, share};
use crate::target::cpu::memory::{Frame, Workspace};
use crate::tensor::Element;

/// How many neighbours are tested together for whether any can be among the first.
const GROUP: usize = 16;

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
        let wanted = self.values.shape[self.axis];
        // SAFETY: a step does not write its inputs.
        let from = unsafe { self.x.elements::<T>(frame) };
        share(frame, workspace, [outer * inner, length + 16 * wanted], &|lines, workspace| {
            // SAFETY: the scratch is this thread's own, aligned and initialised.
            let records: &mut [u128] =
                unsafe { slice::from_raw_parts_mut(workspace.staged.reserve(length), length) };
            for line in lines {
                let start = |length: usize| line / inner * length * inner + line % inner;
                let (from, first) = (&from[start(length)..], start(wanted));
                for (at, &record) in self.select(from, inner, wanted, records).iter().enumerate() {
                    let (position, to) = (position(record), first + at * inner);
                    // SAFETY: each line belongs to one task.
                    unsafe {
                        self.values.part(frame, to, 1)[0] = from[position * inner];
                        self.positions.part(frame, to, 1)[0] = position as i64;
                    }
                }
            }
        });
    }

    /// The first records of a line, in order. `records` has room for all of them.
    fn select<'r, T: Element>(
        &self,
        line: &[T],
        stride: usize,
        wanted: usize,
        records: &'r mut [u128],
    ) -> &'r [u128] {
        let (flip, sign) = if self.descending { (u64::MAX, -1.0) } else { (0, 1.0) };
        // Rounding keeps the order, so what is roughly beyond the limit is truly so. NaN never is.
        let roughly = |element: T| sign * element.to_f64() as f32;
        let (mut count, mut limit, mut rough_limit) = (0, u128::MAX, f32::NAN);
        for start in (0..records.len()).step_by(GROUP) {
            let group = start..records.len().min(start + GROUP);
            let is_beyond = |all, &element: &T| all & (roughly(element) > rough_limit);
            if stride == 1
                && group.len() == GROUP
                && line[start..][..GROUP].iter().fold(true, is_beyond)
            {
                continue;
            }
            for at in group {
                if roughly(line[at * stride]) > rough_limit {
                    continue;
                }
                let record = u128::from(key(line[at * stride]) ^ flip) << 64 | at as u128;
                if record > limit {
                    continue;
                }
                // The last of the wanted records becomes the limit: at once if they are few, and
                // otherwise whenever they pile up.
                if wanted <= GROUP {
                    count = wanted.min(count + 1);
                    insert(&mut records[..count], record);
                } else {
                    (records[count], count) = (record, count + 1);
                    if count <= 2 * wanted {
                        continue;
                    }
                    records[..count].select_nth_unstable(wanted - 1);
                    count = wanted;
                }
                if count == wanted {
                    limit = records[wanted - 1];
                    rough_limit = roughly(line[position(limit) * stride]);
                }
            }
        }
        records[..count].sort_unstable();
        &records[..wanted]
    }
}

/// Puts a record in its place among sorted ones, of which the last is dropped.
fn insert(records: &mut [u128], record: u128) {
    let mut at = records.len() - 1;
    while at > 0 && records[at - 1] > record {
        records[at] = records[at - 1];
        at -= 1;
    }
    records[at] = record;
}

pub fn position(record: u128) -> usize {
    record as u64 as usize
}

/// A number that orders as the element does, with NaN the greatest and both zeros equal.
#[inline]
pub fn key<T: Element>(element: T) -> u64 {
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
