//! Softmax and its logarithm as three loops over each row, in place of five to eight instructions.

use fearless_simd::prelude::*;

use super::{Size, View};
use crate::DType;
use crate::ir::ReduceKind::{self, Max, Sum};
use crate::ir::ScalarOp::{self, Add, Div, Exp, Floor, Log1p, Sub};
use crate::plan::{Expr, ExprId, Region};
use crate::target::cpu::simd::{self, Isa, dispatch, math};

/// Shorter rows wait on their own totals, and do better a tile at a time.
pub const SHORTEST_ROW: usize = 96;

/// The registers that go through a formula together.
const GROUP: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Softmax {
    Plain,
    Logarithmic,
}

impl Softmax {
    /// The one that an expression spells as the builder's formulas do, and its operand.
    pub fn of(region: &Region, id: ExprId) -> Option<(Self, ExprId)> {
        let body = Body(region);
        let (softmax, shifted) = match body.applied(Div, id) {
            Some([power, total]) if body.reduced(Sum, total) == Some(power) => {
                (Self::Plain, body.applied::<1>(Exp, power)?[0])
            }
            _ => {
                let [shifted, logarithm] = body.applied(Sub, id)?;
                body.log_sum_exp(logarithm).filter(|&operand| operand == shifted)?;
                (Self::Logarithmic, shifted)
            }
        };
        let [x, greatest] = body.applied(Sub, shifted)?;
        let is_whole = body.reduced(Max, greatest) == Some(x);
        (is_whole && region.body[id].dtype == DType::F32).then_some((softmax, x))
    }

    /// # Safety
    /// Both views cover `size`, and change along the lanes.
    pub(super) unsafe fn apply(self, isa: Isa, x: &View, out: &View, size: Size) {
        dispatch!(isa, simd => for row in 0..size.rows {
            // SAFETY: the caller's promise.
            unsafe { self.row(simd, [x.at(row, 0), x.at(row + 1, 0)], out.at(row, 0), size.lanes) }
        })
    }

    /// Memory would idle during the exponentials, so the `next` row is asked for then.
    #[inline(always)]
    unsafe fn row<S: Simd>(self, simd: S, [x, next]: [*const f32; 2], out: *mut f32, count: usize) {
        let zero = S::f32s::splat(simd, 0.0);
        // SAFETY: the caller vouches for `count` values in `x` and in `out`.
        unsafe {
            // Whatever the maximum makes of a NaN, it reaches the sum.
            let mut maxima = [S::f32s::splat(simd, f32::NEG_INFINITY); GROUP];
            for_groups(
                simd,
                x,
                count,
                #[inline(always)]
                |_, values| {
                    for (maximum, value) in maxima.iter_mut().zip(values) {
                        *maximum = maximum.max(value);
                    }
                },
            );
            let maximum = maxima[0].max(maxima[1]).max(maxima[2].max(maxima[3])).reduce_max();
            if self == Self::Plain {
                let total = sum_exponentials(
                    simd,
                    x,
                    count,
                    maximum,
                    #[inline(always)]
                    |at, _, power| {
                        simd::prefetch(next.wrapping_add(at));
                        simd::store(simd, out.add(at), count - at, power);
                        power
                    },
                );
                let factor = 1.0 / total;
                return map_row(
                    simd,
                    out,
                    out,
                    count,
                    #[inline(always)]
                    |power| power * factor,
                );
            }
            let mut ones = zero;
            let rest = sum_exponentials(
                simd,
                x,
                count,
                maximum,
                #[inline(always)]
                |at, shifted, power| {
                    simd::prefetch(next.wrapping_add(at));
                    simd::prefetch(out.add(at));
                    let is_greatest = shifted.simd_eq(zero);
                    ones += is_greatest.select(power, zero);
                    is_greatest.select(zero, power)
                },
            );
            let [logarithm] = math::log1p(simd, [zero + (ones.reduce_sum() - 1.0 + rest)]);
            map_row(
                simd,
                x,
                out,
                count,
                #[inline(always)]
                |x| x - maximum - logarithm,
            )
        }
    }
}

/// Sums what `term` makes of each register's place in a row, its `x - maximum`, and the exponential of that.
///
/// # Safety
/// `count` values at `x` are readable.
#[inline(always)]
pub unsafe fn sum_exponentials<S: Simd>(
    simd: S,
    x: *const f32,
    count: usize,
    maximum: f32,
    mut term: impl FnMut(usize, S::f32s, S::f32s) -> S::f32s,
) -> f32 {
    let (width, zero) = (S::f32s::LEN, S::f32s::splat(simd, 0.0));
    let (mut sum, grouped) = (zero, count - count % (GROUP * width));
    // SAFETY: the caller's promise.
    unsafe {
        for_groups(
            simd,
            x,
            grouped,
            #[inline(always)]
            |first, [a, b, c, d]| {
                let shifted = [a - maximum, b - maximum, c - maximum, d - maximum];
                let mut terms = math::exp(simd, shifted);
                for (at, each) in terms.iter_mut().enumerate() {
                    *each = term(first + at * width, shifted[at], *each);
                }
                sum += (terms[0] + terms[1]) + (terms[2] + terms[3]);
            },
        );
        for at in (grouped..count).step_by(width) {
            let shifted = padded(simd, x, at, count) - maximum;
            sum += term(at, shifted, math::exp(simd, [shifted])[0]);
        }
    }
    sum.reduce_sum()
}

/// A register of a row, with negative infinity past the end.
#[inline(always)]
unsafe fn padded<S: Simd>(simd: S, x: *const f32, at: usize, count: usize) -> S::f32s {
    let lowest = S::f32s::splat(simd, f32::NEG_INFINITY);
    // SAFETY: the caller vouches for the row.
    unsafe { simd::load_within(simd, x.wrapping_add(at), &(0..count.saturating_sub(at)), lowest) }
}

#[inline(always)]
unsafe fn for_groups<S: Simd>(
    simd: S,
    x: *const f32,
    count: usize,
    mut visit: impl FnMut(usize, [S::f32s; GROUP]),
) {
    let width = S::f32s::LEN;
    macro_rules! visit {
        ($first:expr, $end:expr) => {{
            let mut values = [S::f32s::splat(simd, 0.0); GROUP];
            for (at, value) in values.iter_mut().enumerate() {
                // SAFETY: the caller vouches for the row.
                *value = unsafe { padded(simd, x.add($first), at * width, $end) };
            }
            visit($first, values)
        }};
    }
    let (groups, rest) = (count / (GROUP * width), count % (GROUP * width));
    for group in 0..groups {
        visit!(group * GROUP * width, GROUP * width);
    }
    if rest > 0 {
        visit!(count - rest, rest);
    }
}

/// # Safety
/// `count` values are readable at `from` and writable at `to`, which may be the same place.
#[inline(always)]
pub unsafe fn map_row<S: Simd>(
    simd: S,
    from: *const f32,
    to: *mut f32,
    count: usize,
    formula: impl Fn(S::f32s) -> S::f32s,
) {
    for at in (0..count).step_by(S::f32s::LEN) {
        // SAFETY: the caller's promise.
        unsafe {
            let value = formula(simd::load(simd, from.add(at), count - at));
            simd::store(simd, to.add(at), count - at, value)
        };
    }
}

/// Takes a region's expressions apart.
struct Body<'a>(&'a Region);

impl Body<'_> {
    fn applied<const N: usize>(&self, op: ScalarOp, id: ExprId) -> Option<[ExprId; N]> {
        match &self.0.body[id].expr {
            Expr::Apply(found, operands) if *found == op => operands[..].try_into().ok(),
            _ => None,
        }
    }

    /// The first operand, if the second is this constant.
    fn beside(&self, op: ScalarOp, id: ExprId, constant: f64) -> Option<ExprId> {
        let [x, y] = self.applied(op, id)?;
        matches!(self.0.body[y].expr, Expr::Constant(it) if it.to_f64() == constant).then_some(x)
    }

    fn reduced(&self, kind: ReduceKind, id: ExprId) -> Option<ExprId> {
        match self.0.body[id].expr {
            Expr::Reduce(found, operand) if found == kind => Some(operand),
            _ => None,
        }
    }

    /// The operand of `Builder::log_sum_exp_of_shifted`.
    fn log_sum_exp(&self, id: ExprId) -> Option<ExprId> {
        let [ones, rest] = self.applied(Add, self.applied::<1>(Log1p, id)?[0])?;
        let is_greatest = self.reduced(Sum, self.beside(Sub, ones, 1.0)?)?;
        let floor = self.beside(Add, self.beside(ScalarOp::Max, is_greatest, 0.0)?, 1.0)?;
        let ([x], [power, one]) =
            (self.applied(Floor, floor)?, self.applied(Sub, self.reduced(Sum, rest)?)?);
        (one == is_greatest && self.applied(Exp, power) == Some([x])).then_some(x)
    }
}
