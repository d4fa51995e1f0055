//! Transposes 32-bit values in registers.

use fearless_simd::prelude::*;

use super::{Isa, Size, dispatch, load, store};

/// Copies lane `l` of row `r` to lane `r` of row `l`. Each row written is `length` long, and
/// whatever part of that `size.rows` does not fill becomes zero.
///
/// # Safety
/// `from` gives each row of `size`, and `to` gives room for each of the results.
#[inline]
pub unsafe fn transpose(
    isa: Isa,
    size: Size,
    from: impl Fn(usize) -> *const f32,
    length: usize,
    to: impl Fn(usize) -> *mut f32,
) {
    // SAFETY: the caller's promise.
    dispatch!(isa, simd => unsafe { in_squares(simd, size, &from, length, &to) });
}

#[inline(always)]
unsafe fn in_squares<S: Simd>(
    simd: S,
    size: Size,
    from: &impl Fn(usize) -> *const f32,
    length: usize,
    to: &impl Fn(usize) -> *mut f32,
) {
    let (side, zero) = (S::f32s::LEN, S::f32s::splat(simd, 0.0));
    for first_row in (0..length).step_by(side) {
        for first_lane in (0..size.lanes).step_by(side) {
            let mut square = [zero; 16];
            for (row, values) in (first_row..).zip(&mut square[..side]) {
                if row < size.rows {
                    // SAFETY: the caller's promise.
                    *values =
                        unsafe { load(simd, from(row).add(first_lane), size.lanes - first_lane) };
                }
            }
            // Each shuffle of the halves rotates the bits of a position by one.
            for _ in 0..side.ilog2() {
                let before = square;
                for row in 0..side / 2 {
                    (square[2 * row], square[2 * row + 1]) =
                        before[row].interleave(before[row + side / 2]);
                }
            }
            for (lane, values) in (first_lane..).zip(&square[..side]) {
                if lane < size.lanes {
                    // SAFETY: the caller's promise.
                    unsafe { store(simd, to(lane).add(first_row), length - first_row, *values) };
                }
            }
        }
    }
}
