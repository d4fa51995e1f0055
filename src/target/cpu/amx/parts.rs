//! Cuts operands into the parts that tiles multiply, and lays them out tile after tile.
//!
//! A *step* is two pieces of 16 words along the sums. For 32 rows or columns, each of its parts
//! fills two tiles.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::{SIDE, STRIP};
use crate::target::cpu::finish::Matrix;
use crate::target::cpu::gemm::{Operation, Rows, Run};
use crate::target::cpu::memory::LINE;
use crate::target::cpu::simd;

/// The words in the two tiles of one part.
pub const PART: usize = STRIP * SIDE;

/// Up to 16 words of one run. Zeros fill the rest.
#[derive(Clone, Copy, Default)]
pub struct Piece {
    run: usize,
    /// From the start of a row of the left operand.
    offset: isize,
    /// The first of its rows in a panel.
    term: usize,
    count: usize,
}

pub type Step = [Piece; 2];

/// `term` is the row of a panel that the first run meets.
pub fn steps(runs: &[Run], mut term: usize) -> Vec<Step> {
    let mut pieces = Vec::new();
    for (run, &Run { offset, length }) in runs.iter().enumerate() {
        pieces.extend((0..length).step_by(SIDE).map(|first| Piece {
            run,
            offset: offset + first as isize,
            term: term + first,
            count: SIDE.min(length - first),
        }));
        term += length;
    }
    pieces.chunks(2).map(|pair| [pair[0], pair.get(1).copied().unwrap_or_default()]).collect()
}

/// The parts of the left and of the right operand that are multiplied. Neighbours share one, which
/// stays in its registers. Those left out are together below `2^-23` of an f32 term, and `2^-16` of an f16 one.
pub const fn products(operation: Operation) -> &'static [[usize; 2]] {
    match operation {
        Operation::Floats => &[[2, 0], [1, 0], [1, 1], [0, 1], [0, 2], [0, 0]],
        Operation::Halves => &[[1, 0], [0, 0], [0, 1]],
        Operation::Bytes => &[[0, 0], [1, 1]],
        _ => &[[0, 0]],
    }
}

/// The words that a step has for a strip.
pub const fn step_words(operation: Operation) -> usize {
    PART * match operation {
        Operation::Floats => 3,
        Operation::Halves | Operation::Bytes => 2,
        _ => 1,
    }
}

/// Writes a row of a tile for each part. Floats become bf16 values that add up to them exactly,
/// with one from each piece in a word. Bytes stay as they are, a piece to a part.
#[inline(always)]
unsafe fn cut<S: Simd>(simd: S, operation: Operation, mut pieces: [S::f32s; 2], to: *mut f32) {
    let (upper, half) = (S::u32s::splat(simd, 0xffff_0000), S::u32s::splat(simd, 0x8000));
    for part in 0..step_words(operation) / PART {
        let words = if operation == Operation::Bytes {
            pieces[part]
        } else {
            let mut leading = [upper; 2];
            for (leading, rest) in leading.iter_mut().zip(&mut pieces) {
                let bits = rest.bitcast::<S::u32s>();
                // Rounding the first part gives the others either sign, so what is left out cancels.
                let rounds = part == 0 && operation != Operation::Brains;
                *leading &= if rounds { bits + half } else { bits };
                *rest -= leading.bitcast::<S::f32s>();
            }
            (leading[0] >> 16 | leading[1]).bitcast()
        };
        // SAFETY: the caller vouches for the room.
        unsafe { simd::store(simd, to.add(part * PART), SIDE, words) };
    }
}

/// Lays out some steps of the located rows: strip after strip, and within each step after step.
///
/// # Safety
/// `count` rows are located, and `to` has room for whole strips.
#[inline(always)]
pub unsafe fn stage_rows<S: Simd>(
    simd: S,
    operation: Operation,
    (rows, count): (&Rows, usize),
    steps: &[Step],
    to: *mut f32,
) {
    /// Rows are fetched this far ahead, as they often lie in another core's cache.
    const AHEAD: usize = 4;
    let words = step_words(operation);
    for (row, start) in rows.starts()[..count].iter().enumerate() {
        let mut to = to.wrapping_add(row / STRIP * steps.len() * words + row % STRIP * SIDE);
        let (is_padding, later) =
            (rows.padding_of(row), rows.starts()[(row + AHEAD).min(count - 1)]);
        for step in steps {
            let mut pieces = [S::f32s::splat(simd, 0.0); 2];
            // SAFETY: the caller's promise; a run is read only where its guards hold.
            unsafe {
                for (values, piece) in pieces.iter_mut().zip(step) {
                    simd::prefetch(later.wrapping_offset(piece.offset));
                    if !is_padding(piece.run) {
                        *values =
                            simd::load(simd, start.wrapping_offset(piece.offset), piece.count);
                    }
                }
                cut(simd, operation, pieces, to);
                to = to.add(words);
            }
        }
    }
}

/// Lays out some steps of half a panel, a little at a time, while the tiles work on the ones before.
pub struct Feeder<'a> {
    pub steps: &'a [Step],
    pub panel: Matrix,
    /// The panel's registers that are taken: one or two.
    pub vectors: Range<usize>,
    pub to: *mut f32,
    /// How many rows of tiles are written.
    pub done: usize,
    /// Weights that are wanted soon, and are fetched along the way.
    pub upcoming: *const u8,
}

impl Feeder<'_> {
    /// Writes up to `count` more rows.
    ///
    /// # Safety
    /// The panel has the steps' terms, and `to` has room for the steps.
    #[inline(always)]
    pub unsafe fn advance<S: Simd>(&mut self, simd: S, operation: Operation, count: usize) {
        let end = (self.steps.len() * SIDE).min(self.done.saturating_add(count));
        for position in self.done..end {
            let (step, row) = (&self.steps[position / SIDE], position % SIDE);
            let to = self.to.wrapping_add(position / SIDE * step_words(operation) + row * SIDE);
            for _ in 0..2 * STRIP * operation.weight_bytes() / LINE {
                simd::prefetch(self.upcoming);
                self.upcoming = self.upcoming.wrapping_add(LINE);
            }
            for side in 0..2 {
                let (vector, mut pieces) =
                    (self.vectors.start + side, [S::f32s::splat(simd, 0.0); 2]);
                // SAFETY: the caller's promise.
                unsafe {
                    for (values, piece) in pieces.iter_mut().zip(step) {
                        if row < piece.count && vector < self.vectors.end {
                            let from = self.panel.at(piece.term + row, 0);
                            *values = operation.load_weights(simd, from, vector);
                        }
                    }
                    cut(simd, operation, pieces, to.add(side * SIDE * SIDE));
                }
            }
        }
        self.done = end;
    }
}
