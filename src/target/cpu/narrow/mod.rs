//! Depthwise convolution whose window slides along lines, so that neighbouring outputs share their
//! inputs in registers. Other windows run on the product's kernel.

use std::ops::Range;
use std::sync::Arc;

use fearless_simd::prelude::*;

use super::binder::Binder;
use super::finish::{Finish, Matrix};
use super::gemm::epilogue::{Corner, Epilogue};
use super::gemm::{Operation, Panels, Problem};
use super::memory::{Frame, Pages, Workspace};
use super::nest::{Guard, Index, Nest, affines_of};
use super::simd::{self, Isa, dispatch};
use super::tile::{BLOCK, Size};
use crate::Result;
use crate::ir::Dim;
use crate::plan::{BufferId, Role};

/// The neighbouring outputs that are computed together, and the most inputs that they read on a line.
const OUTPUTS: usize = 8;
const INPUTS: usize = 2 * (OUTPUTS - 1) + 7;

/// The sums that go through the epilogue together.
const CHUNK: usize = 2048;

/// The least number of multiply-adds worth a task: a few microseconds.
const TASK: usize = 1 << 17;

type Kernel = unsafe fn(Isa, &Span);

pub struct Depthwise {
    kernel: Kernel,
    buffer: BufferId,
    nest: Nest,
    index: Index,
    /// From an input to the next along a line.
    step: isize,
    /// The inputs of a line that exist, counted from the one that its first output starts at.
    inputs: Range<isize>,
    /// Where each line of the window starts.
    lines: Vec<isize>,
    /// The guards on whole lines, each with what the window's lines add to its index.
    guards: Vec<(Guard, Vec<isize>)>,
    weights: Arc<Pages>,
    panels: Panels,
    epilogue: Epilogue,
    chunk: Size,
    task_rows: usize,
}

impl Depthwise {
    /// Gives nothing unless the window is 3, 5 or 7 wide, without dilation, and moves by 1 or 2.
    pub fn new(problem: &Problem, weights: &Arc<Pages>, binder: &Binder) -> Result<Option<Self>> {
        let (left, sizes) = (problem.left, binder.sizes);
        if problem.operation != Operation::Depthwise {
            return Ok(None);
        }
        let nest = Nest::new(&problem.loops, &affines_of(left).collect::<Vec<_>>(), sizes)?;
        let nest = nest.without(Role::Column).with_at_least(1, Role::Row);
        let nest = nest.with_at_least(1, Role::Reduced);
        let (along, tap) = (nest.loops_of(Role::Row).end - 1, nest.loops.len() - 1);
        let index = nest.index(&left.access.at, sizes)?;
        let step = index.strides[tap];
        let stride = if index.strides[along] == step { 1 } else { 2 };
        let kernel: Kernel = match (nest.loops[tap].extent, stride) {
            _ if index.strides[along] != stride * step => return Ok(None),
            (3, 1) => kernel::<3, 1>,
            (3, _) => kernel::<3, 2>,
            (5, 1) => kernel::<5, 1>,
            (5, _) => kernel::<5, 2>,
            (7, 1) => kernel::<7, 1>,
            (7, _) => kernel::<7, 2>,
            _ => return Ok(None),
        };
        let (mut inputs, mut guards) = (0..isize::MAX, Vec::new());
        for guard in nest.guards(left, sizes)? {
            let Index { offset, strides } = &guard.index;
            let moves = strides.iter().filter(|&&stride| stride != 0).count();
            match (strides[along], strides[tap]) {
                (0, 0) => guards.push((guard.clone(), nest.offsets(along + 1..tap, &guard.index))),
                steps if steps == (stride, 1) && moves == 2 => {
                    inputs = inputs.start.max(-offset)..inputs.end.min(guard.bound - offset);
                }
                _ => return Ok(None),
            }
        }
        let lines = nest.offsets(along + 1..tap, &index);
        if lines.len() > u64::BITS as usize {
            return Ok(None);
        }

        let channels = problem.loops.iter().filter(|each| each.role == Role::Column);
        let channels = Dim::product(channels.map(|each| &each.extent)).evaluate_extent(sizes)?;
        let panels =
            Panels::new(binder.isa, problem.operation, nest.extent(Role::Reduced), channels);
        let lanes = channels.next_multiple_of(BLOCK).min(CHUNK / OUTPUTS);
        let chunk = Size { rows: CHUNK / lanes / OUTPUTS * OUTPUTS, lanes };
        let length = nest.loops[along].extent;
        let wanted = TASK.div_ceil(panels.words()).max(nest.extent(Role::Row) / binder.threads / 8);
        Ok(Some(Self {
            kernel,
            buffer: left.access.buffer,
            index,
            step,
            inputs,
            lines,
            guards,
            weights: weights.clone(),
            panels,
            epilogue: Epilogue::new(problem, chunk, binder)?,
            chunk,
            task_rows: wanted.next_multiple_of(if length <= 4 * wanted { length } else { OUTPUTS }),
            nest,
        }))
    }

    /// # Safety
    /// As [`Frame`] says.
    pub unsafe fn run(&self, frame: &Frame, workspace: &mut Workspace) {
        let rows = self.nest.extent(Role::Row);
        frame.pool.run(rows.div_ceil(self.task_rows), workspace, &|task, workspace| {
            let first = task * self.task_rows;
            // SAFETY: the caller's promise; each row of results belongs to one task.
            unsafe { self.run_rows(frame, workspace, first..rows.min(first + self.task_rows)) };
        });
    }

    /// # Safety
    /// As [`Frame`] says. No other thread works on these rows.
    pub unsafe fn run_rows(
        &self,
        frame: &Frame,
        workspace: &mut Workspace,
        mut rows: Range<usize>,
    ) {
        let Workspace { registers, counters, sums, .. } = workspace;
        let (loops, channels) = (self.nest.loops_of(Role::Row), self.panels.columns);
        let sums = sums.reserve(Epilogue::room(self.chunk.rows, self.chunk.lanes));
        let sums = Matrix { start: sums, stride: self.chunk.lanes as isize };
        let most = match self.epilogue.is_direct() {
            true => Size { rows: rows.len(), lanes: channels },
            false => self.chunk,
        };
        while !rows.is_empty() {
            counters.clear();
            counters.resize(self.nest.loops.len(), 0);
            self.nest.seek(loops.clone(), rows.start, counters);
            let first = std::mem::take(&mut counters[loops.end - 1]);
            let count =
                (self.nest.loops[loops.end - 1].extent - first).min(rows.len()).min(most.rows);
            let start = frame.element::<f32>(self.buffer, self.index.at(counters));
            let padded_lines = self.guards.iter().fold(0, |bits, (guard, steps)| {
                let index = guard.index.at(counters);
                let outside = steps.iter().rev().map(|step| u64::from(!guard.admits(index + step)));
                bits | outside.fold(0, |bits, bit| bits << 1 | bit)
            });
            for column in (0..channels).step_by(most.lanes) {
                let corner = Corner { batch: 0, row: rows.start, column };
                let size = Size { rows: count, lanes: most.lanes.min(channels - column) };
                let finish = self.epilogue.finish(frame, counters, corner, sums);
                let span = Span { of: self, start, padded_lines, first, column, size, finish };
                // SAFETY: the caller's promise.
                unsafe {
                    (self.kernel)(frame.isa, &span);
                    self.epilogue.complete(frame, registers, counters, corner, size, sums);
                }
            }
            rows.start += count;
        }
    }
}

/// Some channels of neighbouring outputs on one line.
struct Span<'a> {
    of: &'a Depthwise,
    /// Where the window of the line's first output starts.
    start: *const f32,
    /// A bit for each line of the window that lies in the padding.
    padded_lines: u64,
    /// The first output on the line, and the first channel.
    first: usize,
    column: usize,
    size: Size,
    finish: Finish,
}

unsafe fn kernel<const TAPS: usize, const STRIDE: usize>(isa: Isa, span: &Span) {
    // SAFETY: the caller's promise.
    dispatch!(isa, simd => unsafe { span.slide::<_, TAPS, STRIDE>(simd) })
}

impl Span<'_> {
    #[inline(always)]
    unsafe fn slide<S: Simd, const TAPS: usize, const STRIDE: usize>(&self, simd: S) {
        let (Depthwise { step, inputs, panels, weights, .. }, lanes) = (self.of, S::f32s::LEN);
        for output in (0..self.size.rows).step_by(OUTPUTS) {
            let rows = OUTPUTS.min(self.size.rows - output);
            let (first, reach) =
                (((self.first + output) * STRIDE) as isize, (rows - 1) * STRIDE + TAPS);
            let before = |input: isize| (1_u32 << (input - first).clamp(0, reach as isize)) - 1;
            let present = before(inputs.end) & !before(inputs.start);
            let is_inside = self.padded_lines == 0
                && present.count_ones() as usize == (OUTPUTS - 1) * STRIDE + TAPS;
            for column in (0..self.size.lanes).step_by(lanes) {
                let channel = self.column + column;
                let from = self.start.wrapping_offset(first * step).wrapping_add(channel);
                let panel = channel >> panels.width.trailing_zeros();
                let weights = panels.panel(weights.as_ptr::<f32>().cast_mut(), 0, panel);
                let weights = weights.from(0, channel - panel * panels.width);
                let finish = self.finish.from(output, column);
                // SAFETY: the caller's promise. The usual cases are compiled apart, to need fewer tests.
                unsafe {
                    let size = Size { rows, lanes: self.size.lanes - column };
                    let sums = match size.lanes >= lanes {
                        true if is_inside => {
                            self.sum::<S, TAPS, STRIDE>(simd, from, None, weights, lanes)
                        }
                        true => {
                            self.sum::<S, TAPS, STRIDE>(simd, from, Some(present), weights, lanes)
                        }
                        false => self.sum::<S, TAPS, STRIDE>(
                            simd,
                            from,
                            Some(present),
                            weights,
                            size.lanes,
                        ),
                    };
                    finish.apply(simd, sums, size);
                }
            }
        }
    }

    /// `present` has a bit for each input along a line that exists and is needed, unless all are.
    #[inline(always)]
    unsafe fn sum<S: Simd, const TAPS: usize, const STRIDE: usize>(
        &self,
        simd: S,
        from: *const f32,
        present: Option<u32>,
        weights: Matrix,
        channels: usize,
    ) -> [[S::f32s; 1]; OUTPUTS] {
        let zero = S::f32s::splat(simd, 0.0);
        let mut sums = [[zero]; OUTPUTS];
        for (line, &offset) in self.of.lines.iter().enumerate() {
            let is_padding = self.padded_lines >> line & 1 != 0;
            let present = present.map_or(u32::MAX, |bits| if is_padding { 0 } else { bits });
            let (mut inputs, mut from) = ([zero; INPUTS], from.wrapping_offset(offset));
            for (position, input) in inputs[..(OUTPUTS - 1) * STRIDE + TAPS].iter_mut().enumerate()
            {
                if present >> position & 1 != 0 {
                    // SAFETY: the input exists.
                    *input = unsafe { simd::load(simd, from, channels) };
                }
                from = from.wrapping_offset(self.of.step);
            }
            for tap in 0..TAPS {
                // SAFETY: panels are padded to whole registers.
                let weight =
                    unsafe { simd::load(simd, weights.at(line * TAPS + tap, 0), S::f32s::LEN) };
                for (output, [sum]) in sums.iter_mut().enumerate() {
                    *sum = inputs[output * STRIDE + tap].mul_add(weight, *sum);
                }
            }
        }
        sums
    }
}
