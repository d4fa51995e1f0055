//! The micro-kernel: a staged strip of rows against one panel after another, in registers.

use fearless_simd::prelude::*;

use super::rows::Strip;
use super::weights::Balanced;
use super::{HEIGHT, LANES, WIDTH};
use crate::target::cpu::finish::Finish;
use crate::target::cpu::memory::LINE;
use crate::target::cpu::simd::{self, Isa, dispatch_wide};
use crate::target::cpu::tile::Size;

/// The prefetches in each step: enough for two strips to fetch the next sweep between them.
const FETCHES: usize = 3;

pub struct Sweep<'a> {
    pub strip: Strip,
    pub weights: &'a Balanced,
    /// The first column, at which a panel starts.
    pub column: usize,
    pub size: Size,
    /// Memory that is wanted soon, and is fetched along the way. It need not be readable.
    pub upcoming: *const [f32],
    pub finish: Finish,
}

impl Sweep<'_> {
    /// # Safety
    /// The strip is staged, and the finish's matrices cover `size`.
    #[inline]
    pub unsafe fn compute(&self, isa: Isa) {
        // SAFETY: the caller's promise.
        unsafe {
            match (self.size.rows, (*self.strip.header()).unbalanced) {
                (1, 0) => self.across::<1, true>(isa, 0),
                (2, 0) => self.across::<2, true>(isa, 0),
                (3 | 4, 0) => self.across::<4, true>(isa, 0),
                (_, 0) => self.across::<HEIGHT, true>(isa, 0),
                // Each row goes its own way, so that its bits do not depend on its neighbours. The
                // whole strip goes the way of most rows, and the others are then done again.
                (rows, unbalanced) => {
                    let is_plain = |row: &usize| unbalanced >> row & 1 != 0;
                    let (plain, crossed) =
                        ((0..rows).filter(is_plain), (0..rows).filter(|row| !is_plain(row)));
                    if 2 * plain.clone().count() < rows {
                        self.across::<HEIGHT, true>(isa, 0);
                        plain.for_each(|row| self.across::<1, false>(isa, row));
                    } else {
                        self.across::<HEIGHT, false>(isa, 0);
                        crossed.for_each(|row| self.across::<1, true>(isa, row));
                    }
                }
            }
        }
    }

    unsafe fn across<const ROWS: usize, const CROSSES: bool>(&self, isa: Isa, row: usize) {
        dispatch_wide!(isa, simd => {
            let steps = self.size.lanes.div_ceil(WIDTH) * self.weights.third();
            let step = (4 * self.upcoming.len()).div_ceil(FETCHES * steps).min(LINE);
            let mut upcoming = self.upcoming.cast::<u8>();
            for column in (0..self.size.lanes).step_by(WIDTH) {
                // SAFETY: the caller's promise.
                unsafe {
                    match self.size.lanes - column > LANES {
                        true => self.panel::<_, ROWS, 2, CROSSES>(simd, row, column, upcoming, step),
                        false => self.panel::<_, ROWS, 1, CROSSES>(simd, row, column, upcoming, step),
                    }
                }
                upcoming = upcoming.wrapping_add(FETCHES * step * self.weights.third());
            }
        })
    }

    /// Each step along the panel fetches several times, `step` bytes apart.
    #[inline(always)]
    unsafe fn panel<S: Simd, const ROWS: usize, const VECTORS: usize, const CROSSES: bool>(
        &self,
        simd: S,
        row: usize,
        column: usize,
        mut upcoming: *const u8,
        step: usize,
    ) {
        let (third, zero) = (self.weights.third(), S::f32s::splat(simd, 0.0));
        let panel = self.weights.panel((self.column + column) / WIDTH);
        // SAFETY: the caller's promise; a panel has three thirds, then its offsets and its scales.
        unsafe {
            let header = &*self.strip.header();
            let mut sums = [[zero; VECTORS]; ROWS];
            if CROSSES {
                let offsets = read::<S, VECTORS>(panel.add(3 * third * WIDTH));
                for (sums, &own) in sums.iter_mut().zip(&header.offsets[row..row + ROWS]) {
                    sums.iter_mut().zip(offsets).for_each(|(sum, offset)| *sum = offset + own);
                }
            }
            let mut right = panel;
            for group in 0..third.div_ceil(LANES) {
                let mut left = self.strip.groups().add(group).cast::<f32>().add(3 * row * LANES);
                for _ in 0..LANES.min(third - group * LANES) {
                    let y0 = read::<S, VECTORS>(right);
                    let y1 = read::<S, VECTORS>(right.add(third * WIDTH));
                    let y2 = read::<S, VECTORS>(right.add(2 * third * WIDTH));
                    for (row, sums) in sums.iter_mut().enumerate() {
                        let x0 = S::f32s::splat(simd, *left.add(3 * row * LANES));
                        let x1 = S::f32s::splat(simd, *left.add((3 * row + 1) * LANES));
                        let x2 = S::f32s::splat(simd, *left.add((3 * row + 2) * LANES));
                        for (at, sum) in sums.iter_mut().enumerate() {
                            let (x, y) = ([x0, x1, x2], [y0[at], y1[at], y2[at]]);
                            *sum = match CROSSES {
                                true => simd::add_crossed_products(simd, *sum, x, y),
                                false => x0.mul_add(y[0], x1.mul_add(y[1], x2.mul_add(y[2], *sum))),
                            };
                        }
                    }
                    (0..FETCHES)
                        .for_each(|fetch| simd::prefetch(upcoming.wrapping_add(fetch * step)));
                    upcoming = upcoming.wrapping_add(FETCHES * step);
                    (left, right) = (left.add(1), right.add(WIDTH));
                }
            }
            let scales = read::<S, VECTORS>(panel.add((3 * third + 1) * WIDTH));
            for (sums, &own) in sums.iter_mut().zip(&header.scales[row..row + ROWS]) {
                sums.iter_mut().zip(scales).for_each(|(sum, scale)| *sum = *sum * scale * own);
            }
            let size = Size { lanes: self.size.lanes - column, ..self.size };
            self.finish.from(row, column).apply(simd, sums, size);
        }
    }
}

#[inline(always)]
unsafe fn read<S: Simd, const VECTORS: usize>(from: *const f32) -> [S::f32s; VECTORS] {
    // SAFETY: the caller vouches for the values, and holds the token that the vectors carry.
    unsafe { from.cast::<[S::f32s; VECTORS]>().read_unaligned() }
}
