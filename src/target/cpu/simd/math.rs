//! Elementary functions of f32 vectors, good to a few units in the last place.
//!
//! The polynomials are minimax fits, lowest power first. NaN passes through every function.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

use fearless_simd::prelude::*;

use super::scale;

/// ln 2 in two parts. The first has so few bits that its multiples are exact.
const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];

#[inline(always)]
fn polynomial<S: Simd, const N: usize>(simd: S, x: S::f32s, coefficients: [f32; N]) -> S::f32s {
    let mut sum = S::f32s::splat(simd, coefficients[N - 1]);
    for power in (0..N - 1).rev() {
        sum = sum.mul_add(x, coefficients[power]);
    }
    sum
}

/// `x` held within two bounds that are not NaN.
#[inline(always)]
pub fn clamp<S: Simd>(simd: S, x: S::f32s, least: f32, greatest: f32) -> S::f32s {
    let x = x.simd_lt(least).select(S::f32s::splat(simd, least), x);
    x.simd_gt(greatest).select(S::f32s::splat(simd, greatest), x)
}

#[inline(always)]
pub fn max<S: Simd>(_: S, a: S::f32s, b: S::f32s) -> S::f32s {
    b.is_nan().select(b, a.simd_lt(b).select(b, a))
}

#[inline(always)]
pub fn min<S: Simd>(_: S, a: S::f32s, b: S::f32s) -> S::f32s {
    b.is_nan().select(b, a.simd_gt(b).select(b, a))
}

/// The nearest whole number to a small `x`, by addition, which every instruction set has.
#[inline(always)]
fn nearest<S: Simd>(x: S::f32s) -> S::f32s {
    const SHIFT: f32 = (3 << 22) as f32;
    (x + SHIFT) - SHIFT
}

#[inline(always)]
pub fn exp<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    const ZERO_BELOW: f32 = -104.0;
    let held = clamp(simd, x, ZERO_BELOW, 89.0);
    let power = nearest::<S>(held * LOG2_E);
    let rest = power.mul_add(-LN_2[1], power.mul_add(-LN_2[0], held));
    let series = [1.0, 1.0, 0.49999994, 0.16666521, 0.041668266, 0.008368676, 0.0013820743];
    // A zero is scaled, since underflow is slow on some processors and masked scores are common.
    let zero = S::f32s::splat(simd, 0.0);
    scale(simd, x.simd_lt(ZERO_BELOW).select(zero, polynomial(simd, rest, series)), power)
}

/// `2^x` for an `x` within ±126.
#[inline(always)]
fn exp2<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    let power = nearest::<S>(x);
    let ln_2 = std::f32::consts::LN_2;
    let series = [1.0, ln_2, 0.24022648, 0.055503596, 0.009618499, 0.001339097, 0.0001532931];
    scale(simd, polynomial(simd, x - power, series), power)
}

#[inline(always)]
pub fn log<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    let subnormal = x.simd_lt(f32::MIN_POSITIVE);
    let bits: S::i32s = subnormal.select(x * (1 << 23) as f32, x).bitcast();
    // x = 2^power * (1 + rest), where 1 + rest lies between the square roots of 1/2 and 2.
    let power = (bits - FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let rest = (bits - (power << 23)).bitcast::<S::f32s>() - 1.0;
    let power: S::f32s = power.to_float();
    let power = subnormal.select(power - 23.0, power);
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
    let small = (rest * rest).mul_add(polynomial(simd, rest, series), power * LN_2[1]) + rest;
    let finite = x.simd_lt(f32::INFINITY).select(power.mul_add(LN_2[0], small), x);
    let finite = x.simd_eq(0.0).select(S::f32s::splat(simd, f32::NEG_INFINITY), finite);
    x.simd_lt(0.0).select(S::f32s::splat(simd, f32::NAN), finite)
}

#[inline(always)]
pub fn sigmoid<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    let small = exp(simd, -x.abs());
    x.simd_lt(0.0).select(small, S::f32s::splat(simd, 1.0)) / (small + 1.0)
}

#[inline(always)]
pub fn tanh<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    let (size, square) = (x.abs(), x * x);
    let series = [-0.33333284, 0.13331486, -0.053743172, 0.020649709, -0.005716203];
    let near = (polynomial(simd, square, series) * square).mul_add(size, size);
    let far = S::f32s::splat(simd, -2.0) / (exp(simd, size + size) + 1.0) + 1.0;
    size.simd_lt(0.625).select(near, far).copysign(x)
}

#[inline(always)]
pub fn erf<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    let size = x.abs();
    let series = [
        1.1283791,
        -0.37612203,
        0.11278641,
        -0.026642423,
        0.0047798725,
        -0.000437358,
        -4.284887e-5,
    ];
    let near = polynomial(simd, x * x, series) * size;
    let log2_erfc = [
        -2.6684167,
        -3.8072214,
        -1.2164017,
        -0.059698768,
        0.0139460135,
        -0.0023766863,
        0.0001954663,
    ];
    let past_one = clamp(simd, size - 1.0, 0.0, 3.1);
    let far = S::f32s::splat(simd, 1.0) - exp2(simd, polynomial(simd, past_one, log2_erfc));
    size.simd_lt(1.0).select(near, far).copysign(x)
}

/// Takes the normal distribution's tail directly, so that nothing cancels for a negative `x`.
#[inline(always)]
pub fn gelu<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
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
    let within = x.abs().simd_lt(REACH);
    let size = within.select(x.abs(), S::f32s::splat(simd, REACH));
    let tail = exp2(simd, polynomial(simd, size, log2_tail));
    let tail = within.select(tail, S::f32s::splat(simd, 0.0));
    x * x.simd_gt(0.0).select(S::f32s::splat(simd, 1.0) - tail, tail)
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

    fn apply<S: Simd>(simd: S, x: f32, function: fn(S, S::f32s) -> S::f32s) -> f32 {
        function(simd, S::f32s::splat(simd, x))[0]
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
        check!(tanh, f64::tanh, least);
        check!(erf, libm::erf, least);
        check!(sigmoid, |x: f64| 1.0 / (1.0 + (-x).exp()), least);
        check!(gelu, |x: f64| x / 2.0 * libm::erfc(-x / 2f64.sqrt()), 5e-8);
    }
}
