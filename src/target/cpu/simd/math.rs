//! Elementary functions of f32 vectors, good to a few units in the last place.
//!
//! The polynomials are minimax fits, lowest power first. NaN passes through every function.
//! Each function takes several registers and steps through them together: one alone would leave
//! the processor waiting on a long chain of dependent operations.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, FRAC_PI_2, LOG2_E};
use std::f64::consts::FRAC_1_PI;

#[cfg(target_arch = "x86_64")]
use fearless_simd::Level;
use fearless_simd::prelude::*;

use super::scale;

/// ln 2 in two parts. The first has so few bits that its multiples are exact.
const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];

type Registers<S, const N: usize> = [<S as Simd>::f32s; N];

/// Evaluates a formula for each position of some arrays of registers.
macro_rules! each {
    ($first:ident $(, $other:ident)* => $formula:expr) => {{
        let mut results = $first;
        for (_position, result) in results.iter_mut().enumerate() {
            let $first = *result;
            $(let $other = $other[_position];)*
            *result = $formula;
        }
        results
    }};
}

#[inline(always)]
fn polynomial<S: Simd, const N: usize>(
    simd: S,
    x: Registers<S, N>,
    coefficients: &[f32],
) -> Registers<S, N> {
    let highest = coefficients.len() - 1;
    let mut sum = [S::f32s::splat(simd, coefficients[highest]); N];
    for power in (0..highest).rev() {
        sum = each!(sum, x => sum.mul_add(x, coefficients[power]));
    }
    sum
}

/// The greater of two values, or `x` if either is NaN.
#[inline(always)]
fn raise<S: Simd>(simd: S, x: S::f32s, least: S::f32s) -> S::f32s {
    match simd.level() {
        // On x86 this gives its second operand if either is NaN.
        #[cfg(target_arch = "x86_64")]
        Level::Avx512(_) | Level::Avx2(_) => least.max(x),
        _ => x.simd_lt(least).select(least, x),
    }
}

/// The lesser of two values, or `x` if either is NaN.
#[inline(always)]
fn lower<S: Simd>(simd: S, x: S::f32s, greatest: S::f32s) -> S::f32s {
    match simd.level() {
        #[cfg(target_arch = "x86_64")]
        Level::Avx512(_) | Level::Avx2(_) => greatest.min(x),
        _ => x.simd_gt(greatest).select(greatest, x),
    }
}

/// `x` held within two bounds that are not NaN.
#[inline(always)]
pub fn clamp<S: Simd>(simd: S, x: S::f32s, least: f32, greatest: f32) -> S::f32s {
    lower(simd, raise(simd, x, S::f32s::splat(simd, least)), S::f32s::splat(simd, greatest))
}

#[inline(always)]
pub fn max<S: Simd>(simd: S, a: S::f32s, b: S::f32s) -> S::f32s {
    b.is_nan().select(b, raise(simd, a, b))
}

#[inline(always)]
pub fn min<S: Simd>(simd: S, a: S::f32s, b: S::f32s) -> S::f32s {
    b.is_nan().select(b, lower(simd, a, b))
}

/// Adding this to a small number rounds it, and leaves the whole number in the low bits.
pub const SHIFT: f32 = (3 << 22) as f32;

/// The nearest whole number to a small `x`, by addition, which every instruction set has.
#[inline(always)]
fn nearest<S: Simd>(x: S::f32s) -> S::f32s {
    (x + SHIFT) - SHIFT
}

#[inline(always)]
pub fn exp<S: Simd, const N: usize>(simd: S, x: Registers<S, N>) -> Registers<S, N> {
    const ZERO_BELOW: f32 = -104.0;
    let held = each!(x => clamp(simd, x, ZERO_BELOW, 89.0));
    let power = each!(held => nearest::<S>(held * LOG2_E));
    let rest = each!(power, held => power.mul_add(-LN_2[1], power.mul_add(-LN_2[0], held)));
    let near_one = polynomial(
        simd,
        rest,
        &[1.0, 1.0, 0.49999994, 0.16666521, 0.041668266, 0.008368676, 0.0013820743],
    );
    // A zero is scaled, since underflow is slow on some processors and masked scores are common.
    let zero = S::f32s::splat(simd, 0.0);
    each!(x, near_one, power => scale(simd, x.simd_lt(ZERO_BELOW).select(zero, near_one), power))
}

/// `2^x` for an `x` within ±126.
#[inline(always)]
fn exp2<S: Simd, const N: usize>(simd: S, x: Registers<S, N>) -> Registers<S, N> {
    let power = each!(x => nearest::<S>(x));
    let ln_2 = std::f32::consts::LN_2;
    let series = [1.0, ln_2, 0.24022648, 0.055503596, 0.009618499, 0.001339097, 0.0001532931];
    let near_one = polynomial(simd, each!(x, power => x - power), &series);
    each!(near_one, power => scale(simd, near_one, power))
}

#[inline(always)]
pub fn log<S: Simd, const N: usize>(simd: S, x: Registers<S, N>) -> Registers<S, N> {
    // x = 2^power * (1 + rest), where 1 + rest lies between the square roots of 1/2 and 2.
    let (mut power, mut rest) = (x, x);
    for ((x, power), rest) in x.into_iter().zip(&mut power).zip(&mut rest) {
        let subnormal = x.simd_lt(f32::MIN_POSITIVE);
        let bits: S::i32s = subnormal.select(x * (1 << 23) as f32, x).bitcast();
        let exponent = (bits - FRAC_1_SQRT_2.to_bits() as i32) >> 23;
        *rest = (bits - (exponent << 23)).bitcast::<S::f32s>() - 1.0;
        *power = subnormal.select(exponent - 23, exponent).to_float();
    }
    let series = [
        -0.5,
        0.3333333,
        -0.2500082,
        0.20001239,
        -0.166234,
        0.14201671,
        -0.13159855,
        0.12761572,
        -0.07634768,
    ];
    let curve = polynomial(simd, rest, &series);
    each!(x, power, rest, curve => {
        let small = (rest * rest).mul_add(curve, power * LN_2[1]) + rest;
        let result = x.simd_lt(f32::INFINITY).select(power.mul_add(LN_2[0], small), x);
        let result = x.simd_eq(0.0).select(S::f32s::splat(simd, f32::NEG_INFINITY), result);
        x.simd_lt(0.0).select(S::f32s::splat(simd, f32::NAN), result)
    })
}

#[inline(always)]
pub fn expm1<S: Simd, const N: usize>(simd: S, x: Registers<S, N>) -> Registers<S, N> {
    let factorials = [2.0, 6.0, 24.0, 120.0, 720.0, 5040.0, 40320.0, 362880.0, 3628800.0_f32];
    let (curve, far) = (polynomial(simd, x, &factorials.map(f32::recip)), exp(simd, x));
    each!(x, curve, far => x.abs().simd_lt(1.0).select((curve * x).mul_add(x, x), far - 1.0).copysign(x))
}

#[inline(always)]
pub fn log1p<S: Simd, const N: usize>(simd: S, x: Registers<S, N>) -> Registers<S, N> {
    let sum = each!(x => x + 1.0);
    let rough = log(simd, sum);
    // The slope of the logarithm carries over what rounding took from the sum.
    each!(x, sum, rough => {
        let corrected = (rough + (x - (sum - 1.0)) / sum).copysign(x);
        rough.abs().simd_lt(f32::INFINITY).select(corrected, rough)
    })
}

#[inline(always)]
pub fn atan<S: Simd, const N: usize>(simd: S, x: Registers<S, N>) -> Registers<S, N> {
    let series = [
        -0.33333233,
        0.1999547,
        -0.14223836,
        0.10713275,
        -0.07647862,
        0.04429216,
        -0.017007409,
        0.0030752998,
    ];
    let small =
        each!(x => x.abs().simd_gt(1.0).select(S::f32s::splat(simd, 1.0) / x.abs(), x.abs()));
    let curve = polynomial(simd, each!(small => small * small), &series);
    each!(x, small, curve => {
        let angle = (curve * (small * small)).mul_add(small, small);
        x.abs().simd_gt(1.0).select(-angle + FRAC_PI_2, angle).copysign(x)
    })
}

/// `sin(x + half_turns * pi)`, for `half_turns` of 0 or 1/2. It works in f64, in loops that the
/// compiler vectorises, and leaves huge angles to the standard library.
#[inline(always)]
pub fn sine<const N: usize>(x: [f32; N], half_turns: f64) -> [f32; N] {
    /// Pi in two parts. The first has so few bits that its multiples are exact.
    const PI: [f64; 2] = [f64::from_bits(0x4009_21fb_5440_0000), 1.215_420_101_301_238_4e-10];
    const SHIFT: f64 = (3_u64 << 51) as f64;
    const FACTORIALS: [f64; 6] = [6227020800.0, -39916800.0, 362880.0, -5040.0, 120.0, -6.0];
    if x.iter().fold(false, |is_huge, x| is_huge | (x.abs() > 1e6)) {
        return x.map(if half_turns == 0.0 { f32::sin } else { f32::cos });
    }
    each!(x => {
        let shifted = (f64::from(x) * FRAC_1_PI + half_turns) + SHIFT;
        let turns = (shifted - SHIFT) - half_turns;
        let rest = (f64::from(x) - turns * PI[0]) - turns * PI[1];
        let curve = FACTORIALS.iter().fold(0.0, |sum, factorial| (sum + 1.0 / factorial) * (rest * rest));
        f64::from_bits((rest * (curve + 1.0)).to_bits() ^ shifted.to_bits() << 63) as f32
    })
}

#[inline(always)]
pub fn sigmoid<S: Simd, const N: usize>(simd: S, x: Registers<S, N>) -> Registers<S, N> {
    let small = exp(simd, each!(x => -x.abs()));
    each!(x, small => x.simd_lt(0.0).select(small, S::f32s::splat(simd, 1.0)) / (small + 1.0))
}

#[inline(always)]
pub fn tanh<S: Simd, const N: usize>(simd: S, x: Registers<S, N>) -> Registers<S, N> {
    let series = [-0.33333284, 0.13331486, -0.053743172, 0.020649709, -0.005716203];
    let curve = polynomial(simd, each!(x => x * x), &series);
    let large = exp(simd, each!(x => x.abs() * 2.0));
    each!(x, curve, large => {
        let near = (curve * (x * x)).mul_add(x.abs(), x.abs());
        let far = S::f32s::splat(simd, -2.0) / (large + 1.0) + 1.0;
        x.abs().simd_lt(0.625).select(near, far).copysign(x)
    })
}

#[inline(always)]
pub fn erf<S: Simd, const N: usize>(simd: S, x: Registers<S, N>) -> Registers<S, N> {
    let series = [
        FRAC_2_SQRT_PI,
        -0.37612203,
        0.11278641,
        -0.026642423,
        0.0047798725,
        -0.000437358,
        -4.284887e-5,
    ];
    let slope = polynomial(simd, each!(x => x * x), &series);
    let log2_erfc = [
        -2.6684167,
        -3.8072214,
        -1.2164017,
        -0.059698768,
        0.0139460135,
        -0.0023766863,
        0.0001954663,
    ];
    let past_one = each!(x => clamp(simd, x.abs() - 1.0, 0.0, 3.1));
    let erfc = exp2(simd, polynomial(simd, past_one, &log2_erfc));
    each!(x, slope, erfc => x.abs().simd_lt(1.0).select(slope * x, (-erfc + 1.0).copysign(x)))
}

/// Takes the normal distribution's tail directly, so that nothing cancels for a negative `x`.
#[inline(always)]
pub fn gelu<S: Simd, const N: usize>(simd: S, x: Registers<S, N>) -> Registers<S, N> {
    #[cfg(target_arch = "x86_64")]
    if let Level::Avx512(_) = simd.level() {
        return each!(x => super::pieces::gelu(simd, x));
    }
    const REACH: f32 = 8.0;
    let log2_tail = [
        -0.9999999,
        -1.1511116,
        -0.4591522,
        -0.05267318,
        0.0073227896,
        -0.00033115863,
        -0.00011147907,
        2.6360021e-5,
        -2.3991133e-6,
        8.27065e-8,
    ];
    let tail = exp2(simd, polynomial(simd, each!(x => x.abs().min(REACH)), &log2_tail));
    each!(x, tail => {
        let tail = x.abs().simd_lt(REACH).select(tail, S::f32s::splat(simd, 0.0));
        x * x.simd_gt(0.0).select(S::f32s::splat(simd, 1.0) - tail, tail)
    })
}

#[cfg(test)]
mod tests {
    use super::super::{Isa, dispatch};
    use super::*;

    /// Values of every magnitude, a fine grid where the functions bend, and the special ones.
    fn samples() -> Vec<f32> {
        let special = [0.0, f32::INFINITY, f32::NAN, f32::MAX, 1e-45, 1.0, 88.72, 88.73, 103.9];
        let magnitudes = (0..0x7f80_0000).step_by(0x0017_7777).map(f32::from_bits);
        let grid = (0..1500).map(|step| step as f32 * 0.00731);
        special.into_iter().chain(magnitudes).chain(grid).flat_map(|x| [x, -x]).collect()
    }

    fn apply<S: Simd>(simd: S, x: f32, function: fn(S, [S::f32s; 1]) -> [S::f32s; 1]) -> f32 {
        function(simd, [S::f32s::splat(simd, x)])[0][0]
    }

    fn sin<S: Simd>(simd: S, [x]: [S::f32s; 1]) -> [S::f32s; 1] {
        [S::f32s::splat(simd, sine([x[0]], 0.0)[0])]
    }

    fn cos<S: Simd>(simd: S, [x]: [S::f32s; 1]) -> [S::f32s; 1] {
        [S::f32s::splat(simd, sine([x[0]], 0.5)[0])]
    }

    macro_rules! check {
        ($function:ident, $exact:expr, $floor:expr) => {
            for (isa, x) in Isa::available().into_iter().flat_map(|isa| samples().into_iter().map(move |x| (isa, x))) {
                let found = dispatch!(isa, simd => apply(simd, x, $function));
                let exact: f64 = $exact(f64::from(x));
                let agrees = match (exact as f32).is_finite() {
                    true => (f64::from(found) - exact).abs() <= 3e-7 * exact.abs() + $floor,
                    false => found == exact as f32 || (found.is_nan() && exact.is_nan()),
                };
                assert!(agrees, "{}({x:e}) on {}: {found:e}, not {exact:e}", stringify!($function), isa.name());
            }
        };
    }

    #[test]
    fn functions_are_accurate_everywhere() {
        let least = 1.5e-45;
        check!(exp, f64::exp, least);
        check!(log, f64::ln, least);
        check!(expm1, f64::exp_m1, least);
        check!(log1p, f64::ln_1p, least);
        check!(atan, f64::atan, least);
        check!(sin, f64::sin, least);
        check!(cos, f64::cos, least);
        check!(tanh, f64::tanh, least);
        check!(erf, libm::erf, least);
        check!(sigmoid, |x: f64| 1.0 / (1.0 + (-x).exp()), least);
        check!(gelu, |x: f64| x / 2.0 * libm::erfc(-x / 2f64.sqrt()), 5e-8);
    }
}
