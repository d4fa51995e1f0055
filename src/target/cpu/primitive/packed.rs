//! Products with 4-bit weights, which stay as the model has them.
//!
//! A few rows meet each weight as it is unpacked in registers. Many rows share a panel of unpacked
//! weights, and run on the kernel of other products.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::Dense;
use crate::target::cpu::finish::{Finish, Matrix};
use crate::target::cpu::gemm::{STRIP, multiply, panel_width};
use crate::target::cpu::memory::{Frame, Workspace};
use crate::target::cpu::pool::part;
use crate::target::cpu::simd::{self, Size, dispatch, transpose};

/// The codes in a word, and in the widest register.
const WORD: usize = 8;
const REGISTER: usize = 16;
const CODES: usize = 16;

/// Up to this many rows, unpacking again for each four costs less than a panel does.
const FEW_ROWS: usize = 12;
/// The columns that those meet together.
const TOGETHER: usize = 4;
/// The least number of multiply-adds worth a task: a few microseconds.
const TASK: usize = 1 << 17;

/// The most terms in a panel, which then stays in the second-level cache.
const SLAB: usize = 1024;

pub fn takes_blocks_of(bytes: usize) -> bool {
    bytes > 0 && (2 * bytes).is_multiple_of(REGISTER)
}

struct Product<'a> {
    x: Matrix,
    out: Matrix,
    /// For each column, its words and then its blocks' parameters.
    codes: &'a [u32],
    scales: &'a [f32],
    zeros: Option<&'a [u8]>,
    blocks: usize,
    /// The terms in a block.
    block: usize,
}

// SAFETY: tasks only read `x`, and each writes its own part of `out`.
unsafe impl Sync for Product<'_> {}

/// # Safety
/// As [`Frame`] says. The floats are f32, and the blocks are ones that it takes.
pub unsafe fn run(
    frame: &Frame,
    workspace: &mut Workspace,
    [x, codes, scales]: [&Dense; 3],
    zeros: Option<&Dense>,
    out: &Dense,
) {
    let (columns, blocks, block) = (codes.shape[0], codes.shape[1], 2 * codes.shape[2]);
    let (rows, depth) = (out.len() / columns, blocks * block);
    let matrix = |of: &Dense, stride| Matrix { start: frame.element(of.buffer, 0), stride };
    // SAFETY: a step does not write its inputs, and tensors are aligned for words.
    let product = unsafe {
        Product {
            x: matrix(x, depth as isize),
            out: matrix(out, columns as isize),
            codes: bytemuck::cast_slice(codes.elements::<u8>(frame)),
            scales: scales.elements(frame),
            zeros: zeros.map(|zeros| zeros.elements(frame)),
            blocks,
            block,
        }
    };
    if rows <= FEW_ROWS {
        let width = TASK.div_ceil(depth * rows).next_multiple_of(REGISTER);
        return frame.pool.run(columns.div_ceil(width), workspace, &|task, _| {
            let columns = task * width..columns.min((task + 1) * width);
            // SAFETY: the caller's promise; each column belongs to one task.
            dispatch!(frame.isa, simd => unsafe { product.in_registers(simd, rows, columns) })
        });
    }
    let width = panel_width(frame.isa);
    let panels = columns.div_ceil(width);
    let parts = (4 * frame.pool.threads()).div_ceil(panels).min(rows.div_ceil(16 * STRIP));
    frame.pool.run(parts * panels, workspace, &|task, workspace| {
        let (rows, first) = (part(rows, STRIP, task / panels, parts), task % panels * width);
        // SAFETY: the caller's promise; each block of results belongs to one task.
        unsafe { product.by_panel(frame, workspace, rows, first..columns.min(first + width)) }
    });
}

/// Every difference of a code and a zero point.
static DIFFERENCES: [f32; 255 + CODES] = {
    let (mut all, mut at) = ([0.0; 255 + CODES], 0);
    while at < all.len() {
        (all[at], at) = (at as f32 - 255.0, at + 1);
    }
    all
};

/// The weights whose codes are the low bits of `codes`, given what a code of zero stands for.
#[inline(always)]
fn weights<S: Simd>(codes: S::u32s, lowest: S::f32s, scale: S::f32s) -> S::f32s {
    ((codes & 15).bitcast::<S::i32s>().to_float::<S::f32s>() + lowest) * scale
}

impl Product<'_> {
    /// Each code less its zero point, and the scale, for a block that exists.
    #[inline(always)]
    unsafe fn parameters(&self, column: usize, block: usize) -> (*const f32, f32) {
        let at = column * self.blocks + block;
        // SAFETY: the caller's promise.
        unsafe {
            let zero = self.zeros.map_or(8, |zeros| *zeros.get_unchecked(at));
            (DIFFERENCES.as_ptr().add(255 - usize::from(zero)), *self.scales.get_unchecked(at))
        }
    }

    #[inline(always)]
    fn words(&self, column: usize) -> *const u32 {
        self.codes.as_ptr().wrapping_add(column * self.blocks * self.block / WORD)
    }

    #[inline(always)]
    unsafe fn in_registers<S: Simd>(&self, simd: S, rows: usize, columns: Range<usize>) {
        for first in columns.clone().step_by(TOGETHER) {
            let columns = std::array::from_fn(|at| (first + at).min(columns.end - 1));
            for row in (0..rows).step_by(4) {
                let row = |at: usize| (row + at).min(rows - 1);
                // SAFETY: the caller's promise.
                unsafe {
                    match rows - row(0) {
                        1 => self.sum(simd, [row(0)], columns),
                        2 => self.sum(simd, [0, 1].map(row), columns),
                        _ => self.sum(simd, [0, 1, 2, 3].map(row), columns),
                    }
                }
            }
        }
    }

    /// Each lane takes other terms of the sums.
    #[inline(always)]
    unsafe fn sum<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        rows: [usize; ROWS],
        columns: [usize; TOGETHER],
    ) {
        let (lanes, zero) = (S::f32s::LEN, S::f32s::splat(simd, 0.0));
        // The widest register takes two words, whose codes alternate.
        let spread = lanes.div_ceil(WORD);
        let shifts = S::u32s::from_fn(simd, |lane| (lane / spread * 4) as u32);
        let (mut sums, words) = ([[zero; TOGETHER]; ROWS], columns.map(|it| self.words(it)));
        // SAFETY: the caller's promise, and a block is a whole number of registers.
        unsafe {
            for block in 0..self.blocks {
                let parameters = columns.map(|column| self.parameters(column, block));
                let mut tables = [zero; TOGETHER];
                for (table, (differences, scale)) in tables.iter_mut().zip(parameters) {
                    *table = simd::load(simd, differences, lanes) * scale;
                }
                for term in (block * self.block..(block + 1) * self.block).step_by(lanes) {
                    let mut x = [zero; ROWS];
                    for (x, row) in x.iter_mut().zip(rows) {
                        let run = simd::load(simd, self.x.at(row, term), lanes);
                        *x = S::f32s::from_fn(simd, |lane| {
                            run[lane % spread * WORD + lane / spread]
                        });
                    }
                    for at in 0..TOGETHER {
                        let word = words[at].add(term / WORD);
                        let codes: S::u32s = match spread {
                            2 => {
                                S::u64s::splat(simd, word.cast::<u64>().read_unaligned()).bitcast()
                            }
                            _ => S::u32s::splat(simd, *word >> (term % WORD * 4)),
                        };
                        let (codes, (lowest, scale)) = (codes >> shifts, parameters[at]);
                        let [lowest, scale] =
                            [S::f32s::splat(simd, *lowest), S::f32s::splat(simd, scale)];
                        let weights = simd::look_up(simd, tables[at], codes)
                            .unwrap_or(weights::<S>(codes, lowest, scale));
                        for (sums, x) in sums.iter_mut().zip(x) {
                            sums[at] = x.mul_add(weights, sums[at]);
                        }
                    }
                }
            }
        }
        for (sums, row) in sums.into_iter().zip(rows) {
            for (sum, column) in sums.into_iter().zip(columns) {
                // SAFETY: the caller's promise.
                unsafe { *self.out.at(row, column) = sum.reduce_sum() };
            }
        }
    }

    unsafe fn by_panel(
        &self,
        frame: &Frame,
        Workspace { sums, .. }: &mut Workspace,
        rows: Range<usize>,
        columns: Range<usize>,
    ) {
        let (depth, width) = (self.blocks * self.block, panel_width(frame.isa));
        let start = sums.reserve::<f32>((SLAB + SLAB / WORD) * width);
        let panel = Matrix { start, stride: width as isize };
        let (words, out) = (panel.from(SLAB, 0), self.out.from(rows.start, columns.start));
        let slabs = depth.div_ceil(SLAB);
        for terms in (0..slabs).map(|slab| part(depth, WORD, slab, slabs)) {
            let column =
                |at| self.words(columns.start + at).wrapping_add(terms.start / WORD).cast();
            let codes = Size { rows: columns.len(), lanes: terms.len() / WORD };
            let finish =
                Finish { addends: [(terms.start > 0).then_some(out), None], ..Finish::plain(out) };
            let (left, size) = (
                self.x.from(rows.start, terms.start),
                Size { rows: rows.len(), lanes: codes.rows },
            );
            // SAFETY: the caller's promise, and room for a slab was reserved.
            unsafe {
                transpose(frame.isa, codes, column, width, |word| words.at(word, 0));
                dispatch!(frame.isa, simd => self.unpack(simd, words, &terms, &columns, panel));
                multiply(frame.isa, left, terms.len(), panel, size, &finish, &mut || {});
            }
        }
    }

    /// `words` has a column in each lane.
    #[inline(always)]
    unsafe fn unpack<S: Simd>(
        &self,
        simd: S,
        words: Matrix,
        terms: &Range<usize>,
        columns: &Range<usize>,
        panel: Matrix,
    ) {
        let lanes = S::f32s::LEN;
        for first in (0..columns.len()).step_by(lanes) {
            let column = |lane: usize| (columns.start + first + lane).min(columns.end - 1);
            for block in terms.start / self.block..terms.end.div_ceil(self.block) {
                // SAFETY: the block exists.
                let parameters = |lane| unsafe { self.parameters(column(lane), block) };
                // SAFETY: it points into the differences.
                let lowest = S::f32s::from_fn(simd, |lane| unsafe { *parameters(lane).0 });
                let scale = S::f32s::from_fn(simd, |lane| parameters(lane).1);
                let [start, end] = [block, block + 1]
                    .map(|edge| (edge * self.block).clamp(terms.start, terms.end) - terms.start);
                for term in (start..end).step_by(WORD) {
                    // SAFETY: both matrices are whole registers wide.
                    unsafe {
                        let word: S::u32s =
                            simd::load(simd, words.at(term / WORD, first), lanes).bitcast();
                        for at in 0..WORD {
                            let weights = weights::<S>(word >> (4 * at as u32), lowest, scale);
                            simd::store(simd, panel.at(term + at, first), lanes, weights);
                        }
                    }
                }
            }
        }
    }
}
