//! One task of a product on tiles: a block of rows against some panels.

use std::marker::PhantomData;
use std::ops::Range;

use fearless_simd::prelude::*;

use super::parts::{Feeder, PART, products, stage_rows, step_words};
use super::tiles::{Processor, Tiles};
use super::{Amx, PANEL, SIDE, STRIP, Split};
use crate::target::cpu::finish::{Finish, Matrix};
use crate::target::cpu::gemm::Operation;
use crate::target::cpu::gemm::epilogue::{Corner, Epilogue};
use crate::target::cpu::memory::{Frame, Workspace};
use crate::target::cpu::simd::Unit;
use crate::target::cpu::simd::{self, dispatch_wide};
use crate::target::cpu::tile::Size;

/// The words of weights that are laid out at a time.
const BATCH: usize = 18 << 10;

/// The rows of sums that are finished together in registers.
const FINISHED: usize = 4;

pub struct Block<'a> {
    pub kernel: &'a Amx,
    pub frame: &'a Frame<'a>,
    pub batch: usize,
    pub rows: Range<usize>,
    /// They start at a multiple of [`STRIP`].
    pub columns: Range<usize>,
    /// Whether the workspace holds all steps of the rows, from the task before.
    pub is_staged: bool,
}

/// Some steps of [`STRIP`] columns, which every strip of rows passes by.
#[derive(Clone)]
struct Stint {
    column: usize,
    steps: Range<usize>,
    /// The steps of the rows that are staged meanwhile.
    slab: Range<usize>,
}

/// Cuts a range into even parts, none longer than `most`.
fn even_parts(range: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    let length = range.len().div_ceil(range.len().div_ceil(most));
    range.clone().step_by(length).map(move |start| start..range.end.min(start + length))
}

impl Block<'_> {
    /// # Safety
    /// As [`Frame`] says. No other thread works on this block.
    pub unsafe fn compute(&self, workspace: &mut Workspace) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.kernel.unit {
                Unit::Processor(permit) => self.compute_on(Processor::new(permit), workspace),
                #[cfg(test)]
                Unit::Twin => self.compute_on(super::twin::Twin::default(), workspace),
            }
        }
    }

    unsafe fn compute_on<T: Tiles>(&self, mut tiles: T, workspace: &mut Workspace) {
        use Operation::*;
        let sweep = match self.kernel.plain.operation {
            Floats => Sweep::<T, { Floats as u8 }>::all,
            Halves => Sweep::<T, { Halves as u8 }>::all,
            Brains => Sweep::<T, { Brains as u8 }>::all,
            _ => Sweep::<T, { Bytes as u8 }>::all,
        };
        // SAFETY: the caller's promise.
        unsafe { sweep(self, &mut tiles, workspace) }
    }

    fn stints(&self, most_steps: usize) -> impl Iterator<Item = Stint> {
        even_parts(0..self.kernel.steps.len(), self.kernel.split.slab_steps).flat_map(move |slab| {
            self.columns.clone().step_by(STRIP).flat_map(move |column| {
                let slab = slab.clone();
                even_parts(slab.clone(), most_steps).map(move |steps| Stint {
                    column,
                    steps,
                    slab: slab.clone(),
                })
            })
        })
    }

    fn panel_of(&self, column: usize) -> Matrix {
        self.kernel.plain.panel(self.frame, self.batch, column / PANEL)
    }

    /// Without a stint, it has nothing to do.
    fn feeder(&self, stint: Option<&Stint>, to: *mut f32) -> Feeder<'_> {
        let Stint { column, steps, slab } =
            stint.cloned().unwrap_or(Stint { column: 0, steps: 0..0, slab: 0..0 });
        let (panel, first) = (self.panel_of(column), column % PANEL / SIDE);
        // The two halves of a panel each fetch half of the next one's slab.
        let before =
            slab.start * STRIP + (first / 2 * slab.len() + steps.start - slab.start) * SIDE;
        let next = Matrix { start: self.panel_of(column + PANEL).start, ..panel };
        Feeder {
            steps: &self.kernel.steps[steps],
            panel,
            vectors: first
                ..first + (self.kernel.plain.panels.columns - column).div_ceil(SIDE).min(2),
            to,
            done: 0,
            upcoming: next.at(before, 0).cast(),
        }
    }

    /// Runs the epilogue on the sums of some columns, and reports any that is not finite.
    unsafe fn finish(&self, workspace: &mut Workspace, columns: Range<usize>, sums: Matrix) {
        let (&Self { frame, batch, .. }, epilogue) = (self, &self.kernel.plain.epilogue);
        let Workspace { registers, counters, .. } = workspace;
        let corner = Corner { batch, row: self.rows.start, column: columns.start };
        let (finish, size) = (
            epilogue.finish(frame, counters, corner, sums),
            Size { rows: self.rows.len(), lanes: columns.len() },
        );
        // SAFETY: the caller vouches for the sums, which fill whole tiles.
        unsafe {
            let is_finite =
                dispatch_wide!(frame.isa, simd => finish_sums(simd, sums, finish, size));
            if !is_finite && self.kernel.plain.operation != Operation::Bytes {
                frame.doubt();
            }
            epilogue.complete(frame, registers, counters, corner, size, sums);
        }
    }
}

#[inline(always)]
unsafe fn finish_sums<S: Simd>(simd: S, sums: Matrix, finish: Finish, size: Size) -> bool {
    let zero = S::f32s::splat(simd, 0.0);
    // Each stays zero until it meets NaN or an infinity.
    let mut poisons = [zero; FINISHED];
    for first in (0..size.rows).step_by(FINISHED) {
        for column in (0..size.lanes).step_by(SIDE) {
            let (mut values, rows) = ([[zero]; FINISHED], size.rows - first);
            // SAFETY: the caller's promise.
            unsafe {
                for (row, ([value], poison)) in values.iter_mut().zip(&mut poisons).enumerate() {
                    *value = simd::load(simd, sums.at(first + row.min(rows - 1), column), SIDE);
                    *poison = value.mul_add(zero, *poison);
                }
                let size = Size { rows, lanes: size.lanes - column };
                finish.from(first, column).apply(simd, values, size);
            }
        }
    }
    !((poisons[0] + poisons[1]) + (poisons[2] + poisons[3])).is_nan().any_true()
}

/// Tiles 0 to 3 hold sums, 4 and 5 a part of the rows, and 6 and 7 a part of the columns.
struct Sweep<T, const OPERATION: u8>(PhantomData<T>);

impl<T: Tiles, const OPERATION: u8> Sweep<T, OPERATION> {
    const OPERATION: Operation = Operation::numbered(OPERATION);
    const STEP: usize = step_words(Self::OPERATION);
    /// After every other product of parts, the vector units get some work to do meanwhile.
    const PAUSES: usize = products(Self::OPERATION).len().div_ceil(2);
    const IS_BYTES: bool = matches!(Self::OPERATION, Operation::Bytes);

    unsafe fn all(block: &Block, tiles: &mut T, workspace: &mut Workspace) {
        // SAFETY: the caller's promise.
        dispatch_wide!(block.frame.isa, simd => unsafe { Self::sweep(simd, block, tiles, workspace) })
    }

    #[inline(always)]
    unsafe fn sweep<S: Simd>(simd: S, block: &Block, tiles: &mut T, workspace: &mut Workspace) {
        let Block {
            kernel: Amx { plain, steps, split: Split { slab_steps, .. }, .. },
            frame,
            batch,
            ..
        } = *block;
        let (rows, columns) = (block.rows.len(), &block.columns);
        let strips = rows.div_ceil(STRIP);
        let staged = workspace.staged.reserve::<f32>(2 * BATCH + strips * slab_steps * Self::STEP);
        let (mut weights, left) =
            ([staged, staged.wrapping_add(BATCH)], staged.wrapping_add(2 * BATCH));
        // Unless partial sums wait for the next slab, each panel's take the place of the one before.
        let room = Epilogue::room(strips * STRIP, PANEL);
        let apart = if steps.len() > *slab_steps { room } else { 0 };
        let sums = workspace.sums.reserve::<f32>(room + columns.len() / PANEL * apart);

        let mut stints = block.stints(BATCH / Self::STEP).peekable();
        // SAFETY: the caller's promise, and the room that was just reserved.
        unsafe {
            let Workspace { counters, rows: located, .. } = workspace;
            if !block.is_staged {
                plain.left.locate(frame, counters, batch, block.rows.clone(), located);
            }
            let mut feeder = block.feeder(stints.peek(), weights[0]);
            while let Some(Stint { column, steps: taken, slab }) = stints.next() {
                if (column, taken.start) == (columns.start, slab.start) && !block.is_staged {
                    let located = (&workspace.rows, rows);
                    stage_rows(simd, Self::OPERATION, located, &steps[slab.clone()], left);
                }
                feeder.advance(simd, Self::OPERATION, usize::MAX);
                feeder = block.feeder(stints.peek(), weights[1]);
                let share =
                    (feeder.steps.len() * SIDE).div_ceil(strips * taken.len() * Self::PAUSES);

                let (within, end) =
                    ((column - columns.start) % PANEL, columns.end.min(column + STRIP));
                let start = sums.add((column - columns.start) / PANEL * apart);
                let sums = Matrix { start, stride: PANEL as isize };
                let is_last = taken.end == steps.len();
                let corner = Corner { batch, row: block.rows.start, column };
                let streams = plain.epilogue.streams(frame, &mut workspace.counters, corner);
                for first in (0..rows).step_by(STRIP) {
                    let sums = sums.from(first, within);
                    match taken.start {
                        0 if Self::IS_BYTES => {
                            // A panel of only 16 columns has a next row to stand in for the others.
                            let offsets = block.panel_of(column).from(0, column % PANEL);
                            Self::load_sums(tiles, offsets.every(0))
                        }
                        0 => Self::zero_sums(tiles),
                        _ => Self::load_sums(tiles, sums),
                    }
                    let left = left
                        .add((first / STRIP * slab.len() + taken.start - slab.start) * Self::STEP);
                    for step in 0..taken.len() {
                        let [left, right] = [left, weights[0]].map(|at| at.add(step * Self::STEP));
                        match rows - first > SIDE {
                            true => {
                                Self::step(simd, tiles, [left, right], true, &mut feeder, share)
                            }
                            false => {
                                Self::step(simd, tiles, [left, right], false, &mut feeder, share)
                            }
                        }
                    }
                    if is_last {
                        streams.prefetch(
                            first,
                            Size { rows: STRIP.min(rows - first), lanes: end - column },
                        );
                    }
                    Self::store_sums(tiles, sums);
                }
                if is_last && (within > 0 || end == columns.end) {
                    block.finish(workspace, column - within..end, sums);
                }
                weights.swap(0, 1);
            }
        }
    }

    #[inline(always)]
    unsafe fn zero_sums(tiles: &mut T) {
        // SAFETY: it touches no memory.
        unsafe {
            tiles.zero::<0>();
            tiles.zero::<1>();
            tiles.zero::<2>();
            tiles.zero::<3>();
        }
    }

    #[inline(always)]
    unsafe fn load_sums(tiles: &mut T, from: Matrix) {
        // SAFETY: the caller vouches for four tiles.
        unsafe {
            tiles.load::<0>(from);
            tiles.load::<1>(from.from(0, SIDE));
            tiles.load::<2>(from.from(SIDE, 0));
            tiles.load::<3>(from.from(SIDE, SIDE));
        }
    }

    #[inline(always)]
    unsafe fn store_sums(tiles: &mut T, to: Matrix) {
        // SAFETY: the caller vouches for four tiles.
        unsafe {
            tiles.store::<0>(to);
            tiles.store::<1>(to.from(0, SIDE));
            tiles.store::<2>(to.from(SIDE, 0));
            tiles.store::<3>(to.from(SIDE, SIDE));
        }
    }

    /// Unless the strip `is_tall`, it has only the upper tiles.
    #[inline(always)]
    unsafe fn step<S: Simd>(
        simd: S,
        tiles: &mut T,
        [left, right]: [*mut f32; 2],
        is_tall: bool,
        feeder: &mut Feeder,
        share: usize,
    ) {
        let tile = |operand: *mut f32, part: usize, side: usize| Matrix {
            start: operand.wrapping_add(part * PART + side * SIDE * SIDE),
            stride: SIDE as isize,
        };
        let mut held = [usize::MAX; 2];
        for (position, &parts) in const { products(Self::OPERATION) }.iter().enumerate() {
            let (loads_left, loads_right) = (parts[0] != held[0], parts[1] != held[1]);
            held = parts;
            // SAFETY: the caller vouches for a step of each operand.
            unsafe {
                if loads_left {
                    tiles.load::<4>(tile(left, parts[0], 0));
                }
                if loads_right {
                    tiles.load::<6>(tile(right, parts[1], 0));
                }
                tiles.multiply::<0, 4, 6>(Self::IS_BYTES);
                if loads_right {
                    tiles.load::<7>(tile(right, parts[1], 1));
                }
                tiles.multiply::<1, 4, 7>(Self::IS_BYTES);
                if is_tall {
                    if loads_left {
                        tiles.load::<5>(tile(left, parts[0], 1));
                    }
                    tiles.multiply::<2, 5, 6>(Self::IS_BYTES);
                    tiles.multiply::<3, 5, 7>(Self::IS_BYTES);
                }
                if position % 2 == 0 {
                    feeder.advance(simd, Self::OPERATION, share);
                }
            }
        }
    }
}
