//! The Winograd transforms along one axis.
//!
//! With `n` points, `m` outputs of a filter of `r = n + 1 - m` taps take `n` products. The points
//! are 0, one or two pairs `±p`, and infinity.

use fearless_simd::prelude::*;

/// The pairs for six points. They lose less precision than the usual 1 and 2.
const PAIRS: [f32; 2] = [0.625, 1.5];

/// The weight of a tap in the transformed filter at a point.
pub fn filter_weight(points: usize, taps: usize, point: usize, tap: usize) -> f64 {
    let [a, b] = PAIRS.map(f64::from);
    let finite: &[f64] = match points {
        1 => &[],
        4 => &[0.0, 1.0, -1.0],
        _ => &[0.0, a, -a, b, -b],
    };
    match finite.get(point) {
        Some(&p) => {
            p.powi(tap as i32) / finite.iter().filter(|&&q| q != p).map(|q| p - q).product::<f64>()
        }
        None => f64::from(tap + 1 == taps),
    }
}

/// Transforms `N` neighbouring inputs.
#[inline(always)]
pub fn inputs<S: Simd, const N: usize>(d: [S::f32s; N]) -> [S::f32s; N] {
    let mut out = d;
    if const { N == 4 } {
        (out[0], out[1], out[2], out[3]) = (d[2] - d[0], d[2] + d[1], d[2] - d[1], d[3] - d[1]);
    } else if const { N == 6 } {
        let [a, b] = PAIRS;
        let (product, sum) = (a * a * b * b, a * a + b * b);
        out[0] = d[0].mul_add(product, d[2].mul_add(-sum, d[4]));
        out[5] = d[1].mul_add(product, d[3].mul_add(-sum, d[5]));
        for (at, own, other) in [(1, a, b), (3, b, a)] {
            let (even, odd) =
                (d[2].mul_add(-other * other, d[4]), d[1].mul_add(-other * other, d[3]));
            (out[at], out[at + 1]) = (odd.mul_add(own, even), odd.mul_add(-own, even));
        }
    }
    out
}

/// Turns `N` products into the first `count` of up to four outputs.
#[inline(always)]
pub fn outputs<S: Simd, const N: usize>(m: [S::f32s; N], count: usize) -> [S::f32s; 4] {
    let mut out = [m[0]; 4];
    if const { N == 4 } {
        (out[0], out[1]) = (m[0] + m[1] + m[2], m[1] - m[2] + m[3]);
    } else if const { N == 6 } {
        let [a, b] = PAIRS;
        let (even, odd) = ([m[1] + m[2], m[3] + m[4]], [m[1] - m[2], m[3] - m[4]]);
        out[0] = m[0] + even[0] + even[1];
        out[1] = odd[0].mul_add(a, odd[1] * b);
        out[2] = even[0].mul_add(a * a, even[1] * (b * b));
        out[3] = odd[0].mul_add(a * a * a, odd[1] * (b * b * b));
        match count {
            2 => out[1] += m[5],
            3 => out[2] += m[5],
            _ => out[3] += m[5],
        }
    }
    out
}
