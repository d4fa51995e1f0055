//! Reductions and running reductions along axes.

use super::around;
use super::movement::Layout;
use super::wide::Wide;
use crate::Tensor;
use crate::ir::{ReduceKind, ScalarOp};

/// Reduces the axes that have length 1 in `out`.
pub(super) fn reduce<W: Wide>(kind: ReduceKind, x: &Tensor, out: &mut Tensor) {
    let (op, dtype) = (kind.combiner(), x.dtype());
    let mut totals = vec![W::identity(kind, dtype); out.len()];
    let to = Layout::repeating(out.shape());
    let (length, step) = (x.shape().last().copied().unwrap_or(1), to.step() as usize);
    for (row, start) in to.rows(x.shape()).enumerate() {
        let values = W::read(x, row * length..(row + 1) * length).into_iter().enumerate();
        let mut combine = |op, (at, value): (usize, W)| {
            let total = &mut totals[start as usize + at * step];
            *total = W::apply(op, dtype, *total, value);
        };
        // Folding sums whole weights, so that loop is compiled apart.
        match op {
            ScalarOp::Add => values.for_each(|each| combine(ScalarOp::Add, each)),
            _ => values.for_each(|each| combine(op, each)),
        }
    }
    W::write(&totals, dtype, out.bytes_mut());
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
