//! Finds the rows of the left operand, which is read where it lies: no copy, and no im2col.

use std::ops::Range;

use super::micro::{LONGEST_RUN, Run, STRIP};
use super::pack::gather;
use crate::ir::Sizes;
use crate::plan::{BufferId, Load, Loop, Role};
use crate::target::cpu::epilogue::Matrix;
use crate::target::cpu::memory::{Frame, Scratch};
use crate::target::cpu::nest::{Guard, Index, Nest, affines_of};
use crate::{DType, Result};

/// A guard, with what each run adds to its index, and the least and greatest of those.
struct RunGuard {
    guard: Guard,
    steps: Vec<isize>,
    reach: (isize, isize),
}

pub struct Left {
    buffer: BufferId,
    dtype: DType,
    nest: Nest,
    index: Index,
    guards: Vec<RunGuard>,
    /// The reduced loops, as they lie in the buffer.
    stored_runs: Vec<Run>,
    /// The same, as the micro-kernel reads them: 16-bit floats are first widened to dense rows.
    pub runs: Vec<Run>,
}

/// A block of rows, ready for the micro-kernel.
#[derive(Default)]
pub struct Rows {
    starts: Vec<[*const f32; STRIP]>,
    /// For each strip and each run, a bit for each row that lies in the padding.
    padding: Vec<u8>,
    runs: usize,
    widened: Scratch,
}

impl Rows {
    /// The starts of a strip's rows, and their padding in some of the runs.
    #[inline]
    pub fn strip(&self, strip: usize, runs: &Range<usize>) -> (&[*const f32; STRIP], &[u8]) {
        let first = strip * self.runs;
        (&self.starts[strip], self.padding.get(first + runs.start..first + runs.end).unwrap_or(&[]))
    }
}

impl Left {
    pub fn new(loops: &[Loop], load: &Load, sizes: &Sizes) -> Result<Self> {
        let nest =
            Nest::new(loops, &affines_of(load).collect::<Vec<_>>(), sizes)?.without(Role::Column);
        let (index, guards) = (nest.index(&load.access.at, sizes)?, nest.guards(load, sizes)?);
        let reduced = nest.loops_of(Role::Reduced);
        let contiguous = reduced.clone().last().filter(|&last| {
            index.strides[last] == 1 && guards.iter().all(|each| each.index.strides[last] == 0)
        });
        let taps = reduced.start..contiguous.unwrap_or(reduced.end);
        let length = contiguous.map_or(1, |last| nest.loops[last].extent);
        let pieces = length.div_ceil(LONGEST_RUN);
        let split = |offset: isize| {
            (0..pieces).map(move |piece| {
                let (start, end) = (length * piece / pieces, length * (piece + 1) / pieces);
                Run { offset: offset + start as isize, length: end - start }
            })
        };
        let stored_runs: Vec<_> =
            nest.offsets(taps.clone(), &index).into_iter().flat_map(split).collect();
        let guards = guards.into_iter().map(|guard| {
            let steps = nest.offsets(taps.clone(), &guard.index);
            let steps =
                steps.into_iter().flat_map(|step| std::iter::repeat_n(step, pieces)).collect();
            RunGuard { steps, reach: nest.reach(taps.clone(), &guard.index), guard }
        });
        let (guards, dtype) = (guards.collect(), load.fill.dtype());
        let runs = match dtype {
            DType::F32 => stored_runs.clone(),
            _ => (0..stored_runs.len() / pieces)
                .flat_map(|tap| split((tap * length) as isize))
                .collect(),
        };
        Ok(Self { buffer: load.access.buffer, dtype, nest, index, guards, stored_runs, runs })
    }

    pub fn extent(&self, role: Role) -> usize {
        self.nest.extent(role)
    }

    /// Readies some rows of one matrix of the batch.
    ///
    /// # Safety
    /// As [`Frame`] says.
    pub unsafe fn locate(
        &self,
        frame: &Frame,
        counters: &mut Vec<usize>,
        batch: usize,
        range: Range<usize>,
        rows: &mut Rows,
    ) {
        let (strips, runs, row_loops) =
            (range.len().div_ceil(STRIP), self.runs.len(), self.nest.loops_of(Role::Row));
        counters.clear();
        counters.resize(self.nest.loops.len(), 0);
        self.nest.seek(self.nest.loops_of(Role::Batch), batch, counters);
        self.nest.seek(row_loops.clone(), range.start, counters);
        rows.runs = runs;
        rows.starts.resize(strips, [std::ptr::null(); STRIP]);
        rows.padding.clear();
        rows.padding.resize(if self.guards.is_empty() { 0 } else { strips * runs }, 0);
        let depth = self.extent(Role::Reduced);
        let widened =
            (self.dtype != DType::F32).then(|| rows.widened.reserve::<f32>(range.len() * depth));

        for row in 0..range.len() {
            let (strip, within) = (row / STRIP, row % STRIP);
            // The last row stands in for those that its strip lacks.
            let places = within..if row + 1 == range.len() { STRIP } else { within + 1 };
            let bits = (1 << places.end) - (1 << places.start);
            for RunGuard { guard, steps, reach } in &self.guards {
                let first = guard.index.at(counters);
                if !(guard.admits(first + reach.0) && guard.admits(first + reach.1)) {
                    for (padding, step) in rows.padding[strip * runs..].iter_mut().zip(steps) {
                        *padding |= if guard.admits(first + step) { 0 } else { bits };
                    }
                }
            }
            let first = self.index.at(counters);
            let start = match widened {
                None => frame.element(self.buffer, first),
                Some(widened) => {
                    let to = widened.wrapping_add(row * depth);
                    for (position, (from, run)) in
                        self.stored_runs.iter().zip(&self.runs).enumerate()
                    {
                        if rows
                            .padding
                            .get(strip * runs + position)
                            .is_none_or(|padding| padding & bits == 0)
                        {
                            let to = Matrix {
                                start: to.wrapping_offset(run.offset),
                                stride: run.length as isize,
                            };
                            let (source, start) =
                                (frame.buffers[self.buffer].cast(), first + from.offset);
                            // SAFETY: the guards hold, and the row has room for every run.
                            unsafe {
                                gather(source, self.dtype, [start].into_iter(), 0..to.stride, to)
                            };
                        }
                    }
                    to
                }
            };
            rows.starts[strip][places].fill(start);
            self.nest.advance(row_loops.clone(), |_| 1, counters);
        }
    }
}
