//! Matrix products, and attention.

use rayon::prelude::*;

use super::wide::Wide;
use crate::Tensor;

/// Rows of a product that one thread computes at a time.
const ROWS: usize = 64;

fn matrix_shape(x: &Tensor) -> (usize, usize) {
    let rank = x.shape().len();
    (x.shape()[rank - 2], x.shape()[rank - 1])
}

/// One matrix of a batch.
fn matrix<W: Wide>(x: &Tensor, item: usize) -> Vec<W> {
    let (rows, columns) = matrix_shape(x);
    W::read(x, item * rows * columns..(item + 1) * rows * columns)
}

pub(super) fn dot<W: Wide>(a: &Tensor, b: &Tensor, out: &mut Tensor) {
    let ((m, k), (_, n), dtype) = (matrix_shape(a), matrix_shape(b), out.dtype());
    let row_bytes = n * dtype.size();
    out.bytes_mut().par_chunks_mut(m * row_bytes).enumerate().for_each(|(item, to)| {
        let (left, right) = (matrix::<W>(a, item), matrix::<W>(b, item));
        to.par_chunks_mut(ROWS * row_bytes).enumerate().for_each(|(block, to)| {
            let rows = to.len() / row_bytes;
            let product = W::multiply(&left[block * ROWS * k..][..rows * k], &right, [rows, k, n]);
            W::write(&product, dtype, to);
        });
    });
}

pub(super) fn packed_dot(
    x: &Tensor,
    codes: &Tensor,
    scales: &Tensor,
    zeros: Option<&Tensor>,
    out: &mut Tensor,
) {
    let (n, blocks, block) = (codes.shape()[0], codes.shape()[1], 2 * codes.shape()[2]);
    let (k, scales, codes) = (blocks * block, f64::read(scales, 0..scales.len()), codes.bytes());
    let weight = |at: usize| {
        let code = (codes[at / 2] >> (at % 2 * 4)) & 15;
        let zero = zeros.map_or(8, |zeros| zeros.bytes()[at / block]);
        (f64::from(code) - f64::from(zero)) * scales[at / block]
    };
    let weights: Vec<_> =
        (0..k * n).into_par_iter().map(|at| weight(at % n * k + at / n)).collect();
    let product = f64::multiply(&f64::read(x, 0..x.len()), &weights, [out.len() / n, k, n]);
    f64::write(&product, out.dtype(), out.bytes_mut());
}

pub(super) fn attention(
    [q, k, v]: [&Tensor; 3],
    bias: Option<&Tensor>,
    scale: f64,
    zero_empty_rows: bool,
    out: &mut Tensor,
) {
    let ((m, d), (n, e), dtype) = (matrix_shape(q), matrix_shape(v), out.dtype());
    out.bytes_mut().par_chunks_mut(m * e * dtype.size()).enumerate().for_each(|(item, to)| {
        let keys = matrix::<f64>(k, item);
        let transposed: Vec<_> = (0..d * n).map(|at| keys[at % n * d + at / n]).collect();
        let mut scores = f64::multiply(&matrix(q, item), &transposed, [m, d, n]);
        let bias = bias.map_or_else(|| vec![0.0; m * n], |bias| matrix(bias, item));
        scores.iter_mut().zip(bias).for_each(|(score, bias)| *score = *score * scale + bias);
        for row in scores.chunks_mut(n.max(1)) {
            let greatest = row.iter().copied().fold(f64::NEG_INFINITY, f64::max);
            row.iter_mut().for_each(|score| *score = (*score - greatest).exp());
            match row.iter().sum::<f64>() {
                total if total.is_nan() && zero_empty_rows => row.fill(0.0),
                total => row.iter_mut().for_each(|weight| *weight /= total),
            }
        }
        f64::write(&f64::multiply(&scores, &matrix(v, item), [m, n, e]), dtype, to);
    });
}
