//! Products with weights by Winograd's inner product, which trades multiplications for additions.
//!
//! `x0 y0 + x1 y1 = (x0 + y1)(x1 + y0) - x0 x1 - y0 y1`, and the last two terms are summed once for
//! each row and each column. Where adders have pipes of their own, crossing two terms of every three
//! keeps all four pipes busy. Adding `x` to `y` keeps the precision of both only if they are alike in
//! size, so rows, columns and terms are first *balanced* by powers of two.

mod micro;
mod rows;
mod weights;

use std::ops::Range;
use std::sync::Arc;

use micro::Sweep;
use rows::Strip;
pub use weights::Balanced;

use super::binder::Binder;
use super::finish::Matrix;
use super::gemm::epilogue::{Corner, Epilogue};
use super::gemm::{Left, Problem};
use super::memory::{CACHED, Frame, Workspace, unique_numbers};
use super::pool::part;
use super::tile::Size;
use crate::Result;
use crate::plan::Role;

/// The rows and the columns whose sums stay in registers.
const HEIGHT: usize = 8;
const WIDTH: usize = 32;

/// The f32 values in a register. Only AVX-512 has the registers for this method.
const LANES: usize = 16;

/// The rows in a block, unless weights stream from memory.
const LOW_BLOCK: usize = 64;

/// The sums that go through the epilogue together.
const CHUNK: usize = 2048;

/// The least number of multiply-adds worth a task: a few microseconds.
const TASK: usize = 1 << 18;

/// A task takes a block of rows past a *sweep* of panels, which stays in cache meanwhile.
pub struct Crossed {
    left: Left,
    weights: Arc<Balanced>,
    epilogue: Epilogue,
    rows: usize,
    blocks: usize,
    sweeps: usize,
    chunk_rows: usize,
}

impl Crossed {
    pub fn new(problem: &Problem, weights: Arc<Balanced>, binder: &Binder) -> Result<Self> {
        let left = Left::dense(problem, binder.sizes)?;
        let (rows, panels) = (left.extent(Role::Row), weights.panels);
        let strips = rows.div_ceil(HEIGHT);
        let widest = (CACHED * 3 / 8 / (panels.depth * WIDTH)).clamp(1, CHUNK / HEIGHT / WIDTH);
        let mut sweeps = panels.count().div_ceil(widest);
        // Each block reads all the weights, so blocks are tall where those do not stay in cache.
        let tallest = match panels.words() > CACHED {
            true => (CACHED * 3 / 4 / panels.depth).clamp(LOW_BLOCK, 256),
            false => LOW_BLOCK,
        };
        let mut blocks = rows.div_ceil(tallest);
        let threads = binder.threads.min(rows.max(4).saturating_mul(panels.words()).div_ceil(TASK));
        if threads > 1 {
            // Threads that share a block each stage it, which costs what about 64 columns save.
            let sharers = if rows >= 48 * threads { 1 } else { panels.columns.div_ceil(192) };
            blocks = blocks.next_multiple_of(threads.div_ceil(sharers)).min(strips);
            sweeps = sweeps.max((3 * threads).div_ceil(blocks).min(panels.count()));
        }
        let lanes = panels.count().div_ceil(sweeps) * WIDTH;
        let chunk_rows = CHUNK / lanes / HEIGHT * HEIGHT;
        let epilogue = Epilogue::new(problem, Size { rows: chunk_rows, lanes }, binder)?;
        Ok(Self { left, weights, epilogue, rows, blocks, sweeps, chunk_rows })
    }

    /// # Safety
    /// As [`Frame`] says.
    pub unsafe fn run(&self, frame: &Frame, workspace: &mut Workspace) {
        let first_block = unique_numbers(self.blocks);
        frame.pool.run(self.blocks * self.sweeps, workspace, &|task, workspace| {
            let (block, sweep) = (task / self.sweeps, task % self.sweeps);
            let number = first_block + block as u64;
            let stages = std::mem::replace(&mut workspace.staged_block, number) != number;
            let rows = part(self.rows, HEIGHT, block, self.blocks);
            // SAFETY: the caller's promise; each block of results belongs to one task.
            unsafe { self.sweep(frame, workspace, rows, sweep, stages) };
        });
    }

    /// # Safety
    /// As [`Frame`] says. No other thread works on these rows.
    pub unsafe fn run_rows(&self, frame: &Frame, workspace: &mut Workspace, rows: Range<usize>) {
        for first in rows.clone().step_by(LOW_BLOCK) {
            for sweep in 0..self.sweeps {
                let block = first..rows.end.min(first + LOW_BLOCK);
                // SAFETY: the caller's promise.
                unsafe { self.sweep(frame, workspace, block, sweep, sweep == 0) };
            }
        }
    }

    /// Unless it `stages` the rows, the workspace holds them from an earlier sweep.
    unsafe fn sweep(
        &self,
        frame: &Frame,
        workspace: &mut Workspace,
        range: Range<usize>,
        sweep: usize,
        stages: bool,
    ) {
        let Workspace { registers, counters, sums, staged, rows, .. } = workspace;
        let (weights, strips) = (&*self.weights, range.len().div_ceil(HEIGHT));
        // With no other sweep to keep them for, each strip takes the place of the one before.
        let strip_step = if self.sweeps > 1 { Strip::words(weights) } else { 0 };
        let staged = staged.reserve::<f32>(Strip::words(weights) + (strips - 1) * strip_step);
        if stages {
            // SAFETY: the caller's promise.
            unsafe { self.left.locate(frame, counters, 0, range.clone(), rows) };
        }
        let columns = part(weights.panels.columns, WIDTH, sweep, self.sweeps);
        let stride = columns.len().next_multiple_of(WIDTH);
        let sums = sums.reserve(Epilogue::room(self.chunk_rows, stride));
        let sums = Matrix { start: sums, stride: stride as isize };
        let corner = Corner { batch: 0, row: range.start, column: columns.start };
        let whole = self.epilogue.finish(frame, counters, corner, sums);
        let streams = self.epilogue.streams(frame, counters, corner);
        let next_sweep =
            part(weights.panels.columns, WIDTH, (sweep + 1) % self.sweeps, self.sweeps);
        let next_sweep = weights.words_of(next_sweep);
        let share = if self.sweeps > 1 { next_sweep.len() / strips } else { 0 };

        for first in (0..range.len()).step_by(self.chunk_rows) {
            let chunk =
                Size { rows: self.chunk_rows.min(range.len() - first), lanes: columns.len() };
            let mut finish = whole.from(first, 0);
            if !self.epilogue.is_direct() {
                finish.out = sums;
            }
            for row in (first..first + chunk.rows).step_by(HEIGHT) {
                let size = Size { rows: HEIGHT.min(range.len() - row), ..chunk };
                let strip = Strip(staged.wrapping_add(row / HEIGHT * strip_step));
                let mut upcoming = &next_sweep[row / HEIGHT * share..][..share] as *const [f32];
                streams.prefetch(row, size);
                if stages {
                    let sources = &rows.starts()[row..];
                    // SAFETY: the rows were located, and the strip's room was reserved.
                    unsafe { strip.stage(frame.isa, &sources[..size.rows], weights) };
                    if let (0, Some(&next)) = (share, sources.get(HEIGHT)) {
                        upcoming = std::ptr::slice_from_raw_parts(next, HEIGHT * weights.terms);
                    }
                }
                let finish = finish.from(row - first, 0);
                let sweep = Sweep { strip, weights, column: columns.start, size, upcoming, finish };
                // SAFETY: the caller's promise.
                unsafe { sweep.compute(frame.isa) };
            }
            let corner = Corner { row: corner.row + first, ..corner };
            // SAFETY: the caller's promise.
            unsafe { self.epilogue.complete(frame, registers, counters, corner, chunk, sums) };
        }
    }
}
