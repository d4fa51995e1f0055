//! Convolution that is depthwise, or has at most a register of outputs to a group. The window slides
//! along lines, so that neighbouring outputs share their inputs in registers.

mod groups;
mod span;

use std::ops::Range;
use std::sync::Arc;

use groups::Groups;
use span::{Kernel, OUTPUTS, Span};

use super::binder::Binder;
use super::finish::Matrix;
use super::gemm::epilogue::{Corner, Epilogue};
use super::gemm::{Panels, Problem};
use super::memory::{Frame, Pages, Workspace};
use super::nest::{Guard, Index, Nest, affines_of};
use super::tile::{BLOCK, Size};
use crate::Result;
use crate::plan::{BufferId, Role};

/// The sums that go through the epilogue together.
const CHUNK: usize = 2048;

/// The least number of multiply-adds worth a task: a few microseconds.
const TASK: usize = 1 << 17;

pub struct Narrow {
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
    groups: Groups,
    weights: Arc<Pages>,
    panels: Panels,
    epilogue: Epilogue,
    chunk: Size,
    task_rows: usize,
}

impl Narrow {
    /// Gives nothing unless the window has a width that there is a kernel for, has no dilation, and
    /// moves by 1 or 2.
    pub fn new(problem: &Problem, weights: &Arc<Pages>, binder: &Binder) -> Result<Option<Self>> {
        let (left, sizes) = (problem.left, binder.sizes);
        let Some(groups) = Groups::of(problem, binder)? else { return Ok(None) };
        let mut loops = problem.loops.clone();
        if let Some(member) = groups.member_loop {
            loops[member].extent = 1.into();
        }
        let nest =
            Nest::new(&loops, &affines_of(left).collect::<Vec<_>>(), sizes)?.without(Role::Batch);
        let nest = nest.without(Role::Column).with_at_least(1, Role::Row);
        let nest = nest.with_at_least(1, Role::Reduced);
        let (along, tap) = (nest.loops_of(Role::Row).end - 1, nest.loops.len() - 1);
        let index = nest.index(&left.access.at, sizes)?;
        let step = index.strides[tap];
        let stride = if index.strides[along] == step { 1 } else { 2 };
        let kernel = span::kernel_for(groups.reads, nest.loops[tap].extent, stride as usize);
        let Some(kernel) = kernel.filter(|_| index.strides[along] == stride * step) else {
            return Ok(None);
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

        let (depth, channels) = (nest.extent(Role::Reduced) * groups.members, groups.channels());
        let (weights, panels) = groups.panels(weights, depth, binder.isa)?;
        let region = groups::as_columns(problem.region);
        let problem = Problem::of(&region, binder.isa).expect("only its loops have moved");
        let lanes = channels.next_multiple_of(BLOCK).min(CHUNK / OUTPUTS);
        let chunk = Size { rows: CHUNK / lanes / OUTPUTS * OUTPUTS, lanes };
        let length = nest.loops[along].extent;
        let wanted = TASK
            .div_ceil(depth * channels.next_multiple_of(BLOCK))
            .max(nest.extent(Role::Row) / binder.threads / 8);
        Ok(Some(Self {
            kernel,
            buffer: left.access.buffer,
            index,
            step,
            inputs,
            lines,
            guards,
            groups,
            weights,
            panels,
            epilogue: Epilogue::new(&problem, chunk, binder)?,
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
        let (loops, channels) = (self.nest.loops_of(Role::Row), self.groups.channels());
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
