//! Products on Intel's AMX, whose tiles multiply bytes or bf16 values 16 times as fast as vectors do f32.
//!
//! An f32 value is the sum of three bf16 parts, and six products of parts keep its precision. Both
//! operands are cut as they are needed, so the weights are those of the plain kernel and take no
//! more room. An infinity has no such parts: if a sum is not finite, the plain kernel redoes the step.

mod block;
mod parts;
mod tiles;
#[cfg(test)]
mod twin;

use std::ops::Range;

use block::Block;
use parts::{Step, products, step_words};

use super::binder::Binder;
use super::gemm::{Gemm, Operation};
use super::memory::{Frame, Workspace, unique_numbers};
use super::pool::part;
use super::simd::Unit;
use crate::plan::Role;

/// The rows of a tile, and the words in each.
const SIDE: usize = 16;

/// The rows, and the columns, whose sums stay in registers.
const STRIP: usize = 2 * SIDE;

/// The columns in a panel of AVX-512.
const PANEL: usize = 64;

const TALLEST: usize = 256;

/// The words of staged rows, and the most partial sums, that share the second-level cache.
const STAGED: usize = 160 << 10;
const WAITING: usize = 64 << 10;

/// In cycles, on a busy Sapphire Rapids server: a product of two tiles; cutting a step of a row or
/// a column; the work around 16 finished sums; and starting a task.
const PRODUCT_COST: usize = 26;
const CUT_COST: usize = 12;
const FINISH_COST: usize = 5;
const TASK_COST: usize = 3000;

/// Each further thread makes it likelier that a step waits for one whose tiles are slow.
const CROWD_COST: usize = 10_000;

/// Fewer threads choose their kernels as this many would, and so give the same bits.
const FEW_THREADS: usize = 4;

/// On a shared server some cores' tiles run at under half speed, so a thread's columns are
/// several tasks, which others can take over.
const SWEEPS: usize = 4;

pub struct Amx {
    pub plain: Gemm,
    unit: Unit,
    steps: Vec<Step>,
    split: Split,
}

/// Into how many parts the rows are cut, and the columns.
#[derive(Clone, Copy, Default)]
struct Split {
    blocks: usize,
    groups: usize,
    /// How many steps of a block are staged at a time.
    slab_steps: usize,
    cycles: usize,
}

impl Amx {
    /// Puts a product on tiles if that is faster, and otherwise gives it back.
    pub fn if_faster(plain: Box<Gemm>, binder: &Binder) -> Result<Box<Self>, Box<Gemm>> {
        use Operation::*;
        let (Some(unit), Floats | Halves | Brains | Bytes) =
            (binder.isa.tiles().filter(|_| !plain.reads_in_place()), plain.operation)
        else {
            return Err(plain);
        };
        let steps = parts::steps(&plain.left.runs, usize::from(plain.operation == Bytes));
        let mut amx = Self { plain: *plain, unit, steps, split: Split::default() };
        let (Gemm { left, panels, .. }, threads) = (&amx.plain, binder.threads.max(FEW_THREADS));
        let vectors = [left.extent(Role::Batch), left.extent(Role::Row), panels.depth]
            .into_iter()
            .fold(panels.columns.div_ceil(SIDE), usize::saturating_mul);
        let cycles = amx.split(threads).cycles.saturating_add(CROWD_COST * (threads - FEW_THREADS));
        if cycles >= vectors / 2 / threads && !binder.is_eager {
            return Err(amx.plain.into());
        }
        amx.split = amx.split(binder.threads);
        if binder.threads > 1 && amx.split.slab_steps == amx.steps.len() {
            let sweeps = (panels.count() / amx.split.groups).clamp(1, SWEEPS);
            amx.split.groups *= sweeps;
        }
        Ok(amx.into())
    }

    /// The cycles that a block takes.
    fn cost(&self, rows: usize, columns: usize) -> usize {
        let operation = self.plain.operation;
        let tiles = rows.div_ceil(SIDE) * columns.next_multiple_of(STRIP) / SIDE;
        let cuts =
            (rows + columns) * CUT_COST * step_words(operation) / step_words(Operation::Floats);
        let step = tiles * products(operation).len() * PRODUCT_COST + cuts;
        self.steps.len() * step + tiles * SIDE * FINISH_COST + TASK_COST
    }

    /// Each block cuts all its weights and each group all its rows, so the best are few and square.
    fn split(&self, threads: usize) -> Split {
        let (left, columns) = (&self.plain.left, self.plain.panels.columns);
        let (matrices, rows) = (left.extent(Role::Batch), left.extent(Role::Row));
        let fewest = rows.div_ceil(TALLEST);
        let splits = (fewest..=rows.div_ceil(SIDE).min(fewest + threads)).flat_map(|blocks| {
            let height = rows.div_ceil(SIDE).div_ceil(blocks) * SIDE;
            let fitting = STAGED / height.div_ceil(STRIP) / step_words(self.plain.operation);
            let (slab_steps, fewest) = match fitting < self.steps.len() {
                true => (fitting / 2, columns.div_ceil(WAITING / height)),
                false => (self.steps.len(), 1),
            };
            (fewest..=columns.div_ceil(STRIP).min(fewest + threads)).map(move |groups| {
                let cost = self.cost(height, columns.div_ceil(STRIP).div_ceil(groups) * STRIP);
                let rounds = matrices.saturating_mul(blocks * groups).div_ceil(threads);
                Split { blocks, groups, slab_steps, cycles: rounds.saturating_mul(cost) }
            })
        });
        splits.min_by_key(|split| split.cycles).expect("there are rows and columns")
    }

    /// # Safety
    /// As [`Frame`] says.
    pub unsafe fn run(&self, frame: &Frame, workspace: &mut Workspace) {
        let (Gemm { left, panels, .. }, Split { blocks, groups, .. }) = (&self.plain, self.split);
        let all_blocks = left.extent(Role::Batch) * blocks;
        let first_block = unique_numbers(all_blocks);
        // SAFETY: the caller's promise; each block of results belongs to one task.
        unsafe {
            self.plain.pack_right(frame, workspace);
            frame.pool.run(all_blocks * groups, workspace, &|task, workspace| {
                let (block, group) = (task / groups, task % groups);
                let number = first_block + block as u64;
                let is_staged = std::mem::replace(&mut workspace.staged_block, number) == number
                    && self.split.slab_steps == self.steps.len();
                let rows = part(left.extent(Role::Row), SIDE, block % blocks, blocks);
                let columns = part(panels.columns, STRIP, group, groups);
                Block { kernel: self, frame, batch: block / blocks, rows, columns, is_staged }
                    .compute(workspace);
            });
        }
    }

    /// # Safety
    /// As [`Gemm::run_rows`] says.
    pub unsafe fn run_rows(&self, frame: &Frame, workspace: &mut Workspace, rows: Range<usize>) {
        let blocks = rows.len().div_ceil(TALLEST);
        for block in 0..blocks {
            let part = part(rows.len(), SIDE, block, blocks);
            let (rows, columns) =
                (rows.start + part.start..rows.start + part.end, 0..self.plain.panels.columns);
            // SAFETY: the caller's promise.
            unsafe {
                Block { kernel: self, frame, batch: 0, rows, columns, is_staged: false }
                    .compute(workspace)
            };
        }
    }
}
