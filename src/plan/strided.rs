//! Tensors placed in buffers.

use super::coordinates::{matching_runs, permute, unpermute};
use super::{Access, Affine, BufferId, Load};
use crate::DType;
use crate::ir::{Dim, Shape, row_major_strides};

/// A tensor within a buffer: its element at an index lies at `offset + index . strides`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Strided {
    pub buffer: BufferId,
    pub shape: Shape,
    pub offset: Dim,
    pub strides: Vec<Dim>,
}

impl Strided {
    pub fn row_major(buffer: BufferId, shape: &[Dim]) -> Self {
        Self { buffer, shape: shape.to_vec(), offset: Dim::ZERO, strides: row_major_strides(shape) }
    }

    /// A dense tensor whose axes lie in `order`, outermost first.
    pub fn dense(buffer: BufferId, shape: &[Dim], order: &[usize]) -> Self {
        Self::row_major(buffer, &permute(shape, order)).unpermuted(order)
    }

    /// The element at `at`, in a region of `loops` loops.
    pub fn access(&self, at: &[Affine], loops: usize) -> Access {
        let start = Affine::constant(&self.offset, loops);
        let at = at
            .iter()
            .zip(&self.strides)
            .fold(start, |address, (index, stride)| address.plus(index, stride));
        Access { buffer: self.buffer, at }
    }

    pub(super) fn load(&self, at: &[Affine], loops: usize, dtype: DType) -> Load {
        Load::plain(self.access(at, loops), dtype)
    }

    /// Whether neighbours along `axis` are neighbours in memory.
    pub fn is_contiguous_along(&self, axis: usize) -> bool {
        self.shape[axis] == 1 || self.strides[axis] == 1
    }

    pub(super) fn is_row_major(&self) -> bool {
        let dense = row_major_strides(&self.shape);
        self.offset == 0
            && (0..dense.len())
                .all(|axis| self.shape[axis] == 1 || self.strides[axis] == dense[axis])
    }

    pub(super) fn is_broadcast(&self) -> bool {
        self.shape.iter().zip(&self.strides).any(|(size, stride)| *size != 1 && *stride == 0)
    }

    /// The place of a permutation's input, given that of its result.
    pub(super) fn unpermuted(&self, axes: &[usize]) -> Self {
        Self {
            shape: unpermute(&self.shape, axes),
            strides: unpermute(&self.strides, axes),
            ..self.clone()
        }
    }

    pub(super) fn narrowed(&self, axis: usize, start: &Dim, length: &Dim) -> Self {
        let mut part = self.clone();
        part.offset = &self.offset + start * &self.strides[axis];
        part.shape[axis] = length.clone();
        part
    }

    /// An order for a copy of this under another shape: row-major, except that an axis which takes in
    /// the contiguous one goes last. So a shuffle of channels leaves them last.
    pub(super) fn order_reshaped(&self, shape: &[Dim]) -> Vec<usize> {
        let mut order: Vec<_> = (0..shape.len()).collect();
        for (sources, targets) in matching_runs(&self.shape, shape) {
            if let [target] = targets[..]
                && sources.iter().any(|&axis| self.strides[axis] == 1)
            {
                order.sort_by_key(|&axis| axis == target);
            }
        }
        order
    }

    /// The same elements under another shape, if strides can express that.
    pub(super) fn reshaped(&self, shape: &[Dim]) -> Option<Self> {
        let mut strides = vec![Dim::ZERO; shape.len()];
        for (sources, targets) in matching_runs(&self.shape, shape) {
            let adjacent = |pair: &[usize]| {
                self.strides[pair[0]] == &self.strides[pair[1]] * &self.shape[pair[1]]
            };
            if !sources.windows(2).all(adjacent) {
                return None;
            }
            let mut stride = sources.last().map_or(Dim::ZERO, |&axis| self.strides[axis].clone());
            for &axis in targets.iter().rev() {
                strides[axis] = stride.clone();
                stride = stride * &shape[axis];
            }
        }
        Some(Self { shape: shape.to_vec(), strides, ..self.clone() })
    }
}

/// Positions from the widest stride to the narrowest. One with no stride follows its predecessor.
pub fn outermost_first(strides: impl IntoIterator<Item = Dim>) -> Vec<usize> {
    let mut previous = u64::MAX;
    let keys = strides.into_iter().map(|stride| {
        if stride != 0 {
            previous = stride.estimate().unsigned_abs();
        }
        std::cmp::Reverse(previous)
    });
    let keys: Vec<_> = keys.collect();
    let mut order: Vec<_> = (0..keys.len()).collect();
    order.sort_by_key(|&position| keys[position]);
    order
}
