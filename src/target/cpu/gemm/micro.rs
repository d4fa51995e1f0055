//! The micro-kernel: a few rows of the left operand times one panel of the right, in registers.

use fearless_simd::prelude::*;

use crate::target::cpu::epilogue::{Finish, Matrix};
use crate::target::cpu::simd::{self, Isa, dispatch};
use crate::target::cpu::tile::Size;

/// The most rows that one call handles.
pub const STRIP: usize = 6;

/// The longest [`Run`] that may meet padding.
pub const LONGEST_RUN: usize = 1024;

static ZEROS: [f32; LONGEST_RUN] = [0.0; LONGEST_RUN];

/// How many registers wide a panel is: as many as leave room for a strip's sums and the operands.
const fn panel_vectors(lanes: usize) -> usize {
    if lanes == 16 || cfg!(target_arch = "aarch64") { 4 } else { 2 }
}

/// The most columns that one call handles.
pub fn panel_width(isa: Isa) -> usize {
    panel_vectors(isa.lanes()) * isa.lanes()
}

/// Contiguous values of the left operand, at one offset from the start of each row.
///
/// A matrix has a single run, and a channels-last convolution one for each tap.
#[derive(Clone, Copy)]
pub struct Run {
    pub offset: isize,
    pub length: usize,
}

#[derive(Clone, Copy)]
pub struct Product<'a> {
    /// Where each row starts. Those past `size.rows` repeat a row, and their results are dropped.
    pub rows: &'a [*const f32; STRIP],
    pub runs: &'a [Run],
    /// For each run, a bit for each row that reads zeros there. Empty if none does.
    pub padding: &'a [u8],
    /// One row for each value of the runs, readable up to a whole register.
    pub panel: Matrix,
    /// Memory that is wanted soon. One cache line of it is fetched for each row of the panel.
    pub upcoming: *const u8,
    pub size: Size,
    pub finish: &'a Finish,
}

impl Product<'_> {
    /// # Safety
    /// The operands and the finish's matrices are valid as the fields describe them.
    #[inline]
    pub unsafe fn compute(&self, isa: Isa, lanes: usize) {
        const fn widths<const ROWS: usize>() -> [unsafe fn(Isa, &Product); 4] {
            [kernel::<ROWS, 1>, kernel::<ROWS, 2>, kernel::<ROWS, 3>, kernel::<ROWS, 4>]
        }
        const KERNELS: [[unsafe fn(Isa, &Product); 4]; STRIP] = [
            widths::<1>(),
            widths::<2>(),
            widths::<4>(),
            widths::<4>(),
            widths::<6>(),
            widths::<6>(),
        ];
        // SAFETY: the caller's promise.
        unsafe {
            KERNELS[self.size.rows - 1][(self.size.lanes - 1) >> lanes.trailing_zeros()](isa, self)
        }
    }
}

unsafe fn kernel<const ROWS: usize, const VECTORS: usize>(isa: Isa, product: &Product) {
    #[inline(always)]
    unsafe fn if_it_fits<S: Simd, const ROWS: usize, const VECTORS: usize>(
        simd: S,
        product: &Product,
    ) {
        if const { VECTORS <= panel_vectors(S::f32s::LEN) } {
            // SAFETY: the caller's promise.
            unsafe { multiply::<S, ROWS, VECTORS>(simd, product) }
        }
    }
    // SAFETY: the caller's promise.
    dispatch!(isa, simd => unsafe { if_it_fits::<_, ROWS, VECTORS>(simd, product) });
}

#[inline(always)]
unsafe fn multiply<S: Simd, const ROWS: usize, const VECTORS: usize>(simd: S, product: &Product) {
    let zero = S::f32s::splat(simd, 0.0);
    let mut sums = [[zero; VECTORS]; ROWS];
    let (mut panel, mut upcoming) = (product.panel.start.cast_const(), product.upcoming);
    for (position, run) in product.runs.iter().enumerate() {
        let mut rows = [ZEROS.as_ptr(); ROWS];
        let padding = product.padding.get(position).copied().unwrap_or(0);
        for (row, start) in rows.iter_mut().enumerate() {
            if padding >> row & 1 == 0 {
                *start = product.rows[row].wrapping_offset(run.offset);
            }
        }
        for step in 0..run.length {
            let mut right = [zero; VECTORS];
            for (vector, right) in right.iter_mut().enumerate() {
                // SAFETY: the caller's promise.
                *right = unsafe { panel.cast::<S::f32s>().add(vector).read_unaligned() };
            }
            for (sums, row) in sums.iter_mut().zip(rows) {
                // SAFETY: the caller's promise.
                let left = S::f32s::splat(simd, unsafe { *row.add(step) });
                for (sum, right) in sums.iter_mut().zip(right) {
                    *sum = left.mul_add(right, *sum);
                }
            }
            simd::prefetch(upcoming);
            upcoming = upcoming.wrapping_add(64);
            panel = panel.wrapping_offset(product.panel.stride);
        }
    }
    // SAFETY: the caller's promise.
    unsafe { product.finish.apply(simd, sums, product.size) }
}
