//! Reductions and running reductions along axes.

use super::around;
use super::movement::Layout;
use super::wide::Wide;
use crate::Tensor;
use crate::ir::ReduceKind;

/// Reduces the axes that have length 1 in `out`.
pub(super) fn reduce<W: Wide>(kind: ReduceKind, x: &Tensor, out: &mut Tensor) {
    let (op, dtype) = (kind.combiner(), x.dtype());
    let mut totals = vec![W::identity(kind, dtype); out.len()];
    let to = Layout::repeating(out.shape());
    let (length, step) = (x.shape().last().copied().unwrap_or(1), to.step() as usize);
    for (row, start) in to.rows(x.shape()).enumerate() {
        for (at, value) in W::read(x, row * length..(row + 1) * length).into_iter().enumerate() {
            let total = &mut totals[start as usize + at * step];
            *total = W::apply(op, dtype, *total, value);
        }
    }
    W::write(&totals, dtype, out.bytes_mut());
}

/// As [`reduce`], for sums of i32 values. Folding takes them over whole quantised weights.
pub(super) fn sum_words(x: &Tensor, out: &mut Tensor) {
    let (to, length) = (Layout::repeating(out.shape()), x.shape().last().copied().unwrap_or(1));
    let (words, totals): (&[i32], &mut [i32]) =
        (bytemuck::cast_slice(x.bytes()), bytemuck::cast_slice_mut(out.bytes_mut()));
    for (row, start) in words.chunks(length.max(1)).zip(to.rows(x.shape())) {
        let totals = &mut totals[start as usize..];
        match to.step() {
            0 => totals[0] = row.iter().fold(totals[0], |sum, &word| sum.wrapping_add(word)),
            _ => totals.iter_mut().zip(row).for_each(|(sum, &word)| *sum = sum.wrapping_add(word)),
        }
    }
}

pub(super) fn scan<W: Wide>(kind: ReduceKind, x: &Tensor, axis: usize, out: &mut Tensor) {
    let (_, length, inner) = around(x.shape(), axis);
    let mut values = W::read(x, 0..x.len());
    for block in values.chunks_mut(length * inner) {
        for at in inner..block.len() {
            block[at] = W::apply(kind.combiner(), x.dtype(), block[at - inner], block[at]);
        }
    }
    W::write(&values, x.dtype(), out.bytes_mut());
}
