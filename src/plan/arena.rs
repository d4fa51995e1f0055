//! Places intermediates in one block of memory, so that those never alive together share it.

use std::collections::{BTreeMap, BTreeSet};

use super::{BufferId, Home, Plan};
use crate::ir::Sizes;
use crate::{Error, ErrorKind, Result};

/// From so many bytes on, a second try at the layout is worth its time.
const LARGE: usize = 16 << 20;

#[derive(Clone, Debug, Default)]
pub struct Arena {
    /// The byte offset of each buffer; zero for those that live elsewhere or are never used.
    pub offsets: Vec<usize>,
    pub bytes: usize,
}

impl Arena {
    /// Lays out a plan for one set of sizes. A step's outputs never overlap its inputs.
    pub fn new(plan: &Plan, sizes: &Sizes, alignment: usize) -> Result<Self> {
        let mut lengths = vec![0; plan.buffers.len()];
        for (length, buffer) in
            lengths.iter_mut().zip(&plan.buffers).filter(|(_, buffer)| buffer.home == Home::Arena)
        {
            *length = buffer.elements.evaluate_extent(sizes)?.saturating_mul(buffer.dtype.size());
        }
        let touched: Vec<_> =
            plan.steps.iter().map(|step| [step.reads(), step.writes()].concat()).collect();
        Self::from_uses(&lengths, &touched, alignment)
    }

    /// Lays out buffers of these byte lengths, given the ones that each step touches.
    pub fn from_uses(
        lengths: &[usize],
        touched: &[Vec<BufferId>],
        alignment: usize,
    ) -> Result<Self> {
        let too_large = || {
            Error::new(
                ErrorKind::OutOfMemory,
                "the model's intermediate values do not fit in memory",
            )
        };
        let lengths: Option<Vec<_>> =
            lengths.iter().map(|length| length.checked_next_multiple_of(alignment)).collect();
        let lengths = lengths.ok_or_else(too_large)?;
        lengths
            .iter()
            .try_fold(0_usize, |sum, &length| sum.checked_add(length))
            .ok_or_else(too_large)?;

        let forward = Self::in_order(&lengths, touched.iter());
        // Where buffers grow from step to step, as in a decoder, the gaps that they leave are too small.
        let backward =
            (forward.bytes >= LARGE).then(|| Self::in_order(&lengths, touched.iter().rev()));
        Ok(backward.filter(|it| it.bytes < forward.bytes).unwrap_or(forward))
    }

    fn in_order<'a>(
        lengths: &[usize],
        touched: impl Iterator<Item = &'a Vec<BufferId>> + Clone,
    ) -> Self {
        let mut last_use = vec![0; lengths.len()];
        for (position, buffers) in touched.clone().enumerate() {
            buffers.iter().for_each(|&buffer| last_use[buffer] = position);
        }
        let (mut space, mut offsets) = (FreeSpace::default(), vec![None; lengths.len()]);
        for (position, buffers) in touched.enumerate() {
            let buffers: BTreeSet<_> =
                buffers.iter().copied().filter(|&buffer| lengths[buffer] > 0).collect();
            let mut placed = Vec::new();
            for buffer in buffers {
                placed.push((
                    buffer,
                    *offsets[buffer].get_or_insert_with(|| space.take(lengths[buffer])),
                ));
            }
            for (buffer, offset) in
                placed.into_iter().filter(|&(buffer, _)| last_use[buffer] == position)
            {
                space.give_back(offset, lengths[buffer]);
            }
        }
        Self {
            offsets: offsets.into_iter().map(Option::unwrap_or_default).collect(),
            bytes: space.end,
        }
    }
}

/// A best-fit allocator over a block that grows at its end.
#[derive(Default)]
struct FreeSpace {
    length_at: BTreeMap<usize, usize>,
    by_length: BTreeSet<(usize, usize)>,
    end: usize,
}

impl FreeSpace {
    fn take(&mut self, length: usize) -> usize {
        let fitting = self.by_length.range((length, 0)..).next().map(|&(_, offset)| offset);
        let last =
            self.length_at.last_key_value().filter(|&(offset, length)| offset + length == self.end);
        let offset = fitting.or(last.map(|(&offset, _)| offset)).unwrap_or(self.end);
        let found = self.remove(offset);
        if found > length {
            self.give_back(offset + length, found - length);
        }
        self.end = self.end.max(offset + length);
        offset
    }

    fn give_back(&mut self, mut offset: usize, mut length: usize) {
        length += self.remove(offset + length);
        if let Some((&before, _)) =
            self.length_at.range(..offset).next_back().filter(|&(start, gap)| start + gap == offset)
        {
            length += self.remove(before);
            offset = before;
        }
        self.length_at.insert(offset, length);
        self.by_length.insert((length, offset));
    }

    /// Removes the gap that starts at `offset`, if there is one, and returns its length.
    fn remove(&mut self, offset: usize) -> usize {
        let length = self.length_at.remove(&offset).unwrap_or(0);
        self.by_length.remove(&(length, offset));
        length
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn growing_buffers_leave_no_gaps() {
        let touched = [vec![0, 1], vec![1, 2], vec![2, 3]];
        let arena = Arena::from_uses(&[LARGE, LARGE, 2 * LARGE, 4 * LARGE], &touched, 16).unwrap();
        assert_eq!(arena.bytes, 6 * LARGE);
    }

    #[test]
    fn buffers_alive_together_never_overlap() {
        let mut rng = fastrand::Rng::with_seed(2);
        for _ in 0..200 {
            let lengths: Vec<_> = (0..12).map(|_| rng.usize(1..LARGE / 4)).collect();
            let touched: Vec<Vec<_>> =
                (0..10).map(|_| (0..3).map(|_| rng.usize(0..12)).collect()).collect();
            let arena = Arena::from_uses(&lengths, &touched, 16).unwrap();
            for now in 0..touched.len() {
                let within = |steps: &[Vec<usize>], buffer| {
                    steps.iter().flatten().any(|&other| other == buffer)
                };
                let alive = (0..12).filter(|&buffer| {
                    within(&touched[..=now], buffer) && within(&touched[now..], buffer)
                });
                let mut spans: Vec<_> = alive
                    .map(|buffer| (arena.offsets[buffer], arena.offsets[buffer] + lengths[buffer]))
                    .collect();
                spans.sort_unstable();
                assert!(spans.windows(2).all(|pair| pair[0].1 <= pair[1].0));
                assert!(spans.iter().all(|&(start, end)| start % 16 == 0 && end <= arena.bytes));
            }
        }
    }

    #[test]
    fn a_chain_needs_two_buffers() {
        let touched: Vec<_> = (0..9).map(|step| vec![step, step + 1]).collect();
        assert_eq!(Arena::from_uses(&[64; 10], &touched, 64).unwrap().bytes, 128);
    }
}
