//! The last thing that a kernel does with its sums, while they are still in registers.

use fearless_simd::prelude::*;

use super::memory::LINE;
use super::simd::{self, Size, math};

/// Rows of f32 values with contiguous columns.
#[derive(Clone, Copy)]
pub struct Matrix {
    pub start: *mut f32,
    pub stride: isize,
}

impl Matrix {
    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> *mut f32 {
        self.start.wrapping_offset(row as isize * self.stride).wrapping_add(column)
    }

    #[inline(always)]
    pub fn from(self, row: usize, column: usize) -> Self {
        Self { start: self.at(row, column), ..self }
    }

    /// The rows `0, step, 2 * step, ..`
    #[inline(always)]
    pub fn every(self, step: usize) -> Self {
        Self { stride: self.stride * step as isize, ..self }
    }

    /// Asks for a part to be brought to the second-level cache.
    #[inline]
    pub fn prefetch(self, size: Size) {
        for row in 0..size.rows {
            (0..size.lanes.div_ceil(LINE / 4))
                .for_each(|line| simd::prefetch(self.at(row, line * LINE / 4)));
        }
    }
}

/// `out = clamp(sum + addends[0] + addends[1])`, which a kernel applies from its registers.
#[derive(Clone, Copy)]
pub struct Finish {
    pub addends: [Option<Matrix>; 2],
    pub bounds: Option<(f32, f32)>,
    pub out: Matrix,
}

impl Finish {
    pub fn plain(out: Matrix) -> Self {
        Self { addends: [None; 2], bounds: None, out }
    }

    /// The part that starts at a row and a column.
    #[inline(always)]
    pub fn from(&self, row: usize, column: usize) -> Self {
        self.map(|matrix| matrix.from(row, column))
    }

    /// The rows `0, step, 2 * step, ..`
    #[inline(always)]
    pub fn every(&self, step: usize) -> Self {
        self.map(|matrix| matrix.every(step))
    }

    #[inline(always)]
    fn map(&self, change: impl Fn(Matrix) -> Matrix + Copy) -> Self {
        let [first, second] = self.addends;
        Self {
            addends: [first.map(change), second.map(change)],
            bounds: self.bounds,
            out: change(self.out),
        }
    }

    /// Finishes the first `size` of a block of registers. Only its last column may be partial.
    ///
    /// # Safety
    /// The matrices cover `size`.
    #[inline(always)]
    pub unsafe fn apply<S: Simd, const ROWS: usize, const VECTORS: usize>(
        self,
        simd: S,
        sums: [[S::f32s; VECTORS]; ROWS],
        size: Size,
    ) {
        let whole = Size { rows: ROWS, lanes: VECTORS * S::f32s::LEN };
        // SAFETY: the caller's promise. A whole block is compiled apart, to need no tests.
        unsafe {
            match size.rows >= whole.rows && size.lanes >= whole.lanes {
                true => self.apply_to(simd, sums, whole),
                false => self.apply_to(simd, sums, size),
            }
        }
    }

    #[inline(always)]
    unsafe fn apply_to<S: Simd, const ROWS: usize, const VECTORS: usize>(
        self,
        simd: S,
        mut sums: [[S::f32s; VECTORS]; ROWS],
        size: Size,
    ) {
        let lanes = S::f32s::LEN;
        let count = |vector| if vector + 1 < VECTORS { lanes } else { size.lanes - vector * lanes };
        for addend in &self.addends {
            let Some(addend) = addend else { break };
            if addend.stride == 0 {
                for vector in 0..VECTORS {
                    // SAFETY: the caller's promise.
                    let bias =
                        unsafe { simd::load(simd, addend.at(0, vector * lanes), count(vector)) };
                    sums.iter_mut().for_each(|sums| sums[vector] += bias);
                }
                continue;
            }
            for (row, sums) in sums.iter_mut().enumerate() {
                let start = addend.at(if row < size.rows { row } else { 0 }, 0);
                for (vector, sum) in sums.iter_mut().enumerate() {
                    let from = start.wrapping_add(vector * lanes);
                    // SAFETY: the caller's promise.
                    *sum += unsafe { simd::load(simd, from, count(vector)) };
                }
            }
        }
        if let Some((least, greatest)) = self.bounds {
            for sum in sums.as_flattened_mut() {
                *sum = math::clamp(simd, *sum, least, greatest);
            }
        }
        for (row, sums) in sums.iter().enumerate() {
            for (vector, sum) in sums.iter().enumerate() {
                if row < size.rows {
                    // SAFETY: the caller's promise.
                    unsafe {
                        simd::store(simd, self.out.at(row, vector * lanes), count(vector), *sum)
                    };
                }
            }
        }
    }
}
