//! Balances a few rows of the left operand, and lays them out for the micro-kernel.

use fearless_simd::prelude::*;

use super::weights::Balanced;
use super::{HEIGHT, LANES};
use crate::target::cpu::simd::{self, Isa, dispatch_wide};

/// A balanced term of this size counts as large, and a smaller one counts in proportion.
const LARGE: f32 = 0.25;

/// The square of a row's offset, for each crossed pair, beyond which it would round the sums that
/// start from it. It is near 1 unless two outliers are crossed.
const VAST_OFFSET: f32 = 36.0;

/// A register's worth of steps: for each row, the terms from each third of it.
pub type Group = [[[f32; LANES]; 3]; HEIGHT];

#[repr(C, align(64))]
pub struct Header {
    /// What undoes each row's balancing.
    pub scales: [f32; HEIGHT],
    /// For each row, minus the sum of the products of its crossed terms.
    pub offsets: [f32; HEIGHT],
    /// A bit for each row that could not be balanced, being extreme, not finite, or ruled by a few
    /// terms, whose rounding would spoil the outputs that ignore them.
    pub unbalanced: u8,
}

/// A [`Header`], and then [`Group`]s.
#[derive(Clone, Copy)]
pub struct Strip(pub *mut f32);

impl Strip {
    pub fn words(weights: &Balanced) -> usize {
        (size_of::<Header>() + weights.third().div_ceil(LANES) * size_of::<Group>()) / 4
    }

    #[inline(always)]
    pub fn header(self) -> *mut Header {
        self.0.cast()
    }

    #[inline(always)]
    pub fn groups(self) -> *mut Group {
        self.header().wrapping_add(1).cast()
    }

    /// The last row stands in for any that the strip lacks.
    ///
    /// # Safety
    /// Each source is a whole row, and the strip is aligned and has [`Strip::words`].
    pub unsafe fn stage(self, isa: Isa, sources: &[*const f32], weights: &Balanced) {
        // SAFETY: the caller's promise.
        dispatch_wide!(isa, simd => unsafe { self.stage_with(simd, sources, weights) })
    }

    #[inline(always)]
    unsafe fn stage_with<S: Simd>(self, simd: S, sources: &[*const f32], weights: &Balanced) {
        let (third, zero) = (weights.third(), S::f32s::splat(simd, 0.0));
        let (rows, groups) = (sources.len().next_power_of_two(), third.div_ceil(LANES));
        // SAFETY: the caller's promise; loads stop at the end of each third, and of the row.
        unsafe {
            let place = |group: usize, row: usize| {
                (&raw mut (*self.groups().add(group))[row]).cast::<[S::f32s; 3]>()
            };
            let mut header =
                Header { scales: [0.0; HEIGHT], offsets: [0.0; HEIGHT], unbalanced: 0 };
            let mut factors = [0.0; HEIGHT];
            for row in 0..rows {
                let source = sources[row.min(sources.len() - 1)];
                let (mut squares, mut products) = (zero, zero);
                for group in 0..groups {
                    let mut terms = [zero; 3];
                    for (part, term) in terms.iter_mut().enumerate() {
                        let first = part * third + group * LANES;
                        let count = weights.terms.min((part + 1) * third).saturating_sub(first);
                        let factors = simd::load(simd, weights.factors.as_ptr().add(first), LANES);
                        *term = simd::load(simd, source.wrapping_add(first), count) * factors;
                    }
                    let [a, b, c] = terms;
                    squares += a.mul_add(a, b.mul_add(b, c * c));
                    products = a.mul_add(b, products);
                    place(group, row).write(terms);
                }
                let mean_square = squares.reduce_sum() * (1.0 / weights.terms as f32);
                (header.scales[row], factors[row]) = nearest_root(mean_square);
                header.offsets[row] = -products.reduce_sum() * factors[row] * factors[row];
                if !(1e-25..1e25).contains(&mean_square) {
                    match std::slice::from_raw_parts(source, weights.terms)
                        .iter()
                        .all(|&x| x == 0.0)
                    {
                        true => header.scales[row] = 0.0,
                        false => header.unbalanced |= 1 << row,
                    }
                }
            }
            for (row, &factor) in factors[..rows].iter().enumerate() {
                let mut large = zero;
                for group in 0..groups {
                    let [a, b, c] = &mut *place(group, row);
                    (*a, *b, *c) = (*a * factor, *b * factor, *c * factor);
                    large += a.abs().min(LARGE) + b.abs().min(LARGE) + c.abs().min(LARGE);
                }
                let is_sparse = large.reduce_sum() < LARGE * weights.least_large_terms;
                let has_vast_pair = header.offsets[row].powi(2) > VAST_OFFSET * third as f32;
                if header.scales[row] != 0.0 && (is_sparse || has_vast_pair) {
                    header.unbalanced |= 1 << row;
                }
            }
            self.header().write(header);
        }
    }
}

/// The power of two nearest to the square root of a value that is not negative, and its inverse.
/// Both are within `2^±64`, even for zero and NaN.
#[inline(always)]
pub fn nearest_root(value: f32) -> (f32, f32) {
    let exponent = ((value.to_bits() >> 23 & 255) as i32 - 126) >> 1;
    let power = |exponent: i32| f32::from_bits(((127 + exponent) as u32) << 23);
    (power(exponent), power(-exponent))
}
