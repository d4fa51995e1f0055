//! Integer functions of a region's loop counters.

use crate::ir::Dim;

/// `offset + strides[0] * i0 + strides[1] * i1 + ..`, with one stride for each loop of its region.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Affine {
    pub offset: Dim,
    pub strides: Vec<Dim>,
}

impl Affine {
    pub fn constant(offset: impl Into<Dim>, loops: usize) -> Self {
        Self { offset: offset.into(), strides: vec![Dim::ZERO; loops] }
    }

    /// The counter of one loop.
    pub fn counter(position: usize, loops: usize) -> Self {
        let mut counter = Self::constant(0, loops);
        counter.strides[position] = Dim::ONE;
        counter
    }

    /// `self + other * factor`
    pub fn plus(&self, other: &Affine, factor: &Dim) -> Self {
        let strides =
            self.strides.iter().zip(&other.strides).map(|(a, b)| a + b * factor).collect();
        Self { offset: &self.offset + &other.offset * factor, strides }
    }

    pub fn depends_on(&self, position: usize) -> bool {
        self.strides[position] != 0
    }
}
