//! GELU from a short polynomial for each of 16 pieces, for registers that hold a table of 16.

use fearless_simd::prelude::*;

use super::look_up;

const PIECES_PER_UNIT: f32 = 2.5;

/// The normal distribution's tail around `piece / PIECES_PER_UNIT`, by the distance from there in
/// pieces. Each is a least-squares fit at Chebyshev points, lowest power first.
const TAIL: [[f32; 6]; 16] = [
    [5.0e-1, -1.5957691e-1, -7.475486e-8, 4.255983e-3, -2.0542623e-6, -9.938572e-5],
    [3.4457827e-1, -1.4730805e-1, 1.1784252e-2, 3.2996472e-3, -4.4204926e-4, -6.4486136e-5],
    [2.1185541e-1, -1.1587662e-1, 1.8539844e-2, 1.112456e-3, -5.789647e-4, 1.0315894e-5],
    [1.1506967e-1, -7.7674426e-2, 1.8641736e-2, -9.113055e-4, -3.8641933e-4, 5.8501206e-5],
    [5.479929e-2, -4.4368334e-2, 1.4198009e-2, -1.8456859e-3, -8.481266e-5, 5.4664655e-5],
    [2.275013e-2, -2.1596387e-2, 8.638748e-3, -1.7277213e-3, 1.1311572e-4, 2.3119252e-5],
    [8.197535e-3, -8.957812e-3, 4.299851e-3, -1.1370697e-3, 1.5714989e-4, -2.8935294e-6],
    [2.5551303e-3, -3.16618e-3, 1.7730702e-3, -5.7752576e-4, 1.14326525e-4, -1.1655003e-5],
    [6.871383e-4, -9.536352e-4, 6.103002e-4, -2.3497804e-4, 5.9198843e-5, -9.424918e-6],
    [1.5910891e-4, -2.4476086e-4, 1.762043e-4, -7.8059944e-5, 2.365344e-5, -4.8860356e-6],
    [3.1671407e-5, -5.3532163e-5, 4.2813754e-5, -2.1410555e-5, 7.5501594e-6, -1.879753e-6],
    [5.4126044e-6, -9.977023e-6, 8.7754115e-6, -4.883626e-6, 1.9613499e-6, -5.657557e-7],
    [7.93345e-7, -1.5845313e-6, 1.5199249e-6, -9.308997e-7, 4.1935883e-7, -1.367223e-7],
    [9.964802e-8, -2.1444443e-7, 2.2274936e-7, -1.4881164e-7, 7.4350076e-8, -2.6933554e-8],
    [1.0718265e-8, -2.4731094e-8, 2.764968e-8, -2.0002267e-8, 1.0987721e-8, -4.36727e-9],
    [0.0, 0.0, 0.0, 0.0, 0.0, 0.0],
];

const BY_POWER: [[f32; 16]; 6] = {
    let (mut table, mut at) = ([[0.0; 16]; 6], 0);
    while at < 16 * 6 {
        table[at % 6][at / 6] = TAIL[at / 6][at % 6];
        at += 1;
    }
    table
};

#[inline(always)]
pub fn gelu<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    // Adding this leaves the nearest whole number in the low bits.
    let shift = S::f32s::splat(simd, (3 << 22) as f32);
    let size = x.abs().min(15.0 / PIECES_PER_UNIT);
    let piece = size.mul_add(PIECES_PER_UNIT, shift);
    let distance = size.mul_add(PIECES_PER_UNIT, shift - piece);
    let mut tail = S::f32s::splat(simd, 0.0);
    for power in (0..6).rev() {
        let table = S::f32s::from_slice(simd, &BY_POWER[power]);
        let coefficient = look_up(simd, table, piece.bitcast()).expect("the set is AVX-512");
        tail = if power == 5 { coefficient } else { tail.mul_add(distance, coefficient) };
    }
    x * x.simd_gt(0.0).select(S::f32s::splat(simd, 1.0) - tail, tail)
}
