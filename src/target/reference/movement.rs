//! Operations that move elements without looking at them. Most are one strided copy.

use rayon::prelude::*;

use super::number;
use crate::Tensor;
use crate::ir::{Dim, Range};
use crate::tensor::Scalar;

/// Where each index of a shape lies within a tensor.
pub(super) struct Layout {
    offset: isize,
    strides: Vec<isize>,
}

impl Layout {
    pub(super) fn dense(shape: &[usize]) -> Self {
        let after = |axis: usize| shape[axis + 1..].iter().product::<usize>() as isize;
        Self { offset: 0, strides: (0..shape.len()).map(after).collect() }
    }

    /// Stays in place along the axes of length 1.
    pub(super) fn repeating(shape: &[usize]) -> Self {
        let mut layout = Self::dense(shape);
        layout
            .strides
            .iter_mut()
            .zip(shape)
            .filter(|(_, size)| **size == 1)
            .for_each(|(s, _)| *s = 0);
        layout
    }

    fn starting_at(mut self, index: impl Iterator<Item = isize>) -> Self {
        self.offset += index.zip(&self.strides).map(|(at, stride)| at * stride).sum::<isize>();
        self
    }

    /// The distance between neighbours in a row.
    pub(super) fn step(&self) -> isize {
        self.strides.last().copied().unwrap_or(1)
    }

    /// Where each row of `shape` starts, in row-major order.
    pub(super) fn rows<'a>(&'a self, shape: &'a [usize]) -> impl Iterator<Item = isize> + 'a {
        let outer = &shape[..shape.len().saturating_sub(1)];
        (0..outer.iter().product()).map(move |mut row: usize| {
            outer.iter().zip(&self.strides).rev().fold(self.offset, |start, (size, stride)| {
                let at = row % size;
                row /= size;
                start + at as isize * stride
            })
        })
    }
}

fn copy(shape: &[usize], x: &Tensor, from: &Layout, out: &mut Tensor, to: &Layout) {
    /// The rows of `to` are contiguous.
    fn sized<const N: usize>(
        shape: &[usize],
        x: &[u8],
        from: &Layout,
        out: &mut [u8],
        to: &Layout,
    ) {
        let (x, out) = (x.as_chunks::<N>().0, out.as_chunks_mut::<N>().0);
        let length = shape.last().copied().unwrap_or(1);
        for (source, target) in from.rows(shape).zip(to.rows(shape)) {
            let row = &mut out[target as usize..][..length];
            match from.step() {
                0 => row.fill(x[source as usize]),
                1 => row.copy_from_slice(&x[source as usize..][..length]),
                step => {
                    let slots = row.iter_mut().zip(0..);
                    slots.for_each(|(slot, at)| *slot = x[(source + at * step) as usize]);
                }
            }
        }
    }
    match x.dtype().size() {
        _ if shape.contains(&0) => {}
        1 => sized::<1>(shape, x.bytes(), from, out.bytes_mut(), to),
        2 => sized::<2>(shape, x.bytes(), from, out.bytes_mut(), to),
        4 => sized::<4>(shape, x.bytes(), from, out.bytes_mut(), to),
        _ => sized::<8>(shape, x.bytes(), from, out.bytes_mut(), to),
    }
}

/// Fills `out` from a view of `x`.
fn read(x: &Tensor, from: &Layout, out: &mut Tensor) {
    let (mut shape, mut strides) = (Vec::<usize>::new(), Vec::<isize>::new());
    // Axes that continue each other merge, so that rows are long.
    for (&size, &stride) in out.shape().iter().zip(&from.strides).filter(|(size, _)| **size != 1) {
        match (shape.last_mut(), strides.last_mut()) {
            (Some(outer), Some(step)) if *step == stride * size as isize => {
                (*outer, *step) = (*outer * size, stride);
            }
            _ => {
                shape.push(size);
                strides.push(stride);
            }
        }
    }
    copy(&shape, x, &Layout { offset: from.offset, strides }, out, &Layout::dense(&shape));
}

pub(super) fn permute(x: &Tensor, axes: &[usize], out: &mut Tensor) {
    let strides = Layout::dense(x.shape()).strides;
    read(x, &Layout { offset: 0, strides: axes.iter().map(|&axis| strides[axis]).collect() }, out);
}

pub(super) fn broadcast(x: &Tensor, out: &mut Tensor) {
    read(x, &Layout::repeating(x.shape()), out);
}

pub(super) fn slice(x: &Tensor, ranges: &[Range], out: &mut Tensor) {
    let mut from = Layout::dense(x.shape()).starting_at(ranges.iter().map(|r| number(&r.start)));
    for (stride, range) in from.strides.iter_mut().zip(ranges) {
        // A range of one element may have any step at all.
        *stride = stride.saturating_mul(range.step as isize);
    }
    read(x, &from, out);
}

pub(super) fn pad(x: &Tensor, amounts: &[(Dim, Dim)], fill: Scalar, out: &mut Tensor) {
    read(&Tensor::scalar(fill), &Layout { offset: 0, strides: vec![0; amounts.len()] }, out);
    let to =
        Layout::dense(out.shape()).starting_at(amounts.iter().map(|(before, _)| number(before)));
    copy(x.shape(), x, &Layout::dense(x.shape()), out, &to);
}

pub(super) fn concat(parts: &[Tensor], axis: usize, out: &mut Tensor) {
    const LEAST_SHARE_BYTES: usize = 1 << 18;
    let rows: usize = out.shape()[..axis].iter().product();
    let row_bytes = out.bytes().len() / rows;
    let join = |(row, mut to): (usize, &mut [u8])| {
        for part in parts {
            let length = part.bytes().len() / rows;
            to[..length].copy_from_slice(&part.bytes()[row * length..][..length]);
            to = &mut to[length..];
        }
    };
    let joined = out.bytes_mut().par_chunks_mut(row_bytes).enumerate();
    joined.with_min_len(LEAST_SHARE_BYTES / row_bytes).for_each(join);
}
