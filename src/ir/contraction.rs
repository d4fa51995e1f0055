//! Contractions of two tensors of any rank, as one matrix product.

use super::{Builder, Dim, Value};
use crate::{DType, Result};

/// An index of one operand that the result keeps. The fields are its positions among the axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FreeIndex {
    /// Whether the operand is A and not B.
    pub is_a: bool,
    pub i: usize,
    pub c: usize,
    pub d: usize,
}

/// An index of both operands that the result keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BatchIndex {
    pub a: usize,
    pub b: usize,
    pub c: usize,
    pub d: usize,
}

/// An index of both operands that is summed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BoundIndex {
    pub a: usize,
    pub b: usize,
    /// Whether A, and whether B, is walked backwards along it.
    pub mirrored: [bool; 2],
}

/// How the axes of the operands A and B, an addend C and the result D correspond.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Indices {
    pub free: Vec<FreeIndex>,
    pub batch: Vec<BatchIndex>,
    pub bound: Vec<BoundIndex>,
}

impl Indices {
    /// The same contraction with A and B exchanged.
    pub fn swapped(mut self) -> Self {
        self.free.iter_mut().for_each(|index| index.is_a = !index.is_a);
        self.batch.iter_mut().for_each(|index| (index.a, index.b) = (index.b, index.a));
        for index in &mut self.bound {
            (index.a, index.b) = (index.b, index.a);
            index.mirrored.reverse();
        }
        self
    }
}

impl Builder {
    /// The sums of `a * b` over the bound indices, with D's axes. Batch axes of length 1 broadcast.
    ///
    /// The free indices of `a` become the product's rows and those of `b` its columns, the first
    /// listed outermost. Both are cast to `dtype`, and the result is typed as a dot's.
    pub fn contract(&self, a: Value, b: Value, indices: &Indices, dtype: DType) -> Result<Value> {
        let Indices { free, batch, bound } = indices;
        let free_of = |is_a: bool| free.iter().filter(move |index| index.is_a == is_a);
        let as_matrices = |mut x: Value, is_a: bool| {
            let side = usize::from(!is_a);
            for index in bound.iter().filter(|index| index.mirrored[side]) {
                x = self.reverse(x, [index.a, index.b][side])?;
            }
            let summed: Vec<_> = bound.iter().map(|index| [index.a, index.b][side]).collect();
            let kept: Vec<_> = free_of(is_a).map(|index| index.i).collect();
            let groups = if is_a { [kept, summed] } else { [summed, kept] };
            let batches = batch.iter().map(|index| [index.a, index.b][side]);
            let x = self.permute(x, &Vec::from_iter(batches.chain(groups.concat())))?;
            let shape = self.shape(x);
            let (first, second) = shape[batch.len()..].split_at(groups[0].len());
            // Planning sees through a cast of 16-bit floats only right before the product.
            self.cast(
                self.regroup(x, batch.len()..shape.len(), &[first, second].map(Dim::product)),
                dtype,
            )
        };
        let (left, right) = (as_matrices(a, true)?, as_matrices(b, false)?);
        let product = match bound.is_empty() && dtype.size() > 1 {
            true => self.mul(left, right),
            false => self.matmul(left, right),
        };
        let kept = || free_of(true).chain(free_of(false));
        let sizes = kept().map(|index| self.length(if index.is_a { a } else { b }, index.i));
        let sizes = sizes.collect::<Result<Vec<_>>>()?;
        let positions = batch.iter().map(|index| index.d).chain(kept().map(|index| index.d));
        let positions: Vec<_> = positions.collect();
        let mut axes: Vec<_> = (0..positions.len()).collect();
        axes.sort_by_key(|&axis| positions[axis]);
        self.permute(self.regroup(product, batch.len()..batch.len() + 2, &sizes), &axes)
    }
}
