//! How a kernel counts through a region's loops, and which points one access can take together.

use crate::ir::Dim;
use crate::plan::{Affine, Guard, Region};

/// The greatest power of two, up to `limit`, that provably divides a size.
pub fn power_of_two_factor(dim: &Dim, limit: usize) -> usize {
    let zeros = dim.terms().into_iter().map(|term| term.coefficient.trailing_zeros());
    1 << zeros.fold(limit.ilog2(), u32::min)
}

/// Consecutive points of one loop. It must be the innermost of its group, and `count` must divide it.
#[derive(Clone, Copy, Debug)]
pub struct Lanes {
    pub position: Option<usize>,
    pub count: usize,
}

impl Lanes {
    pub const ONE: Self = Self { position: None, count: 1 };

    /// As many lanes as divide the last of these loops, up to a power of two.
    pub fn along(region: &Region, loops: &[usize], limit: usize) -> Self {
        loops.last().map_or(Self::ONE, |&position| Self {
            position: Some(position),
            count: power_of_two_factor(&region.loops[position].extent, limit),
        })
    }

    /// For each expression of a region, whether it may differ between lanes.
    pub fn varying(self, region: &Region) -> Vec<bool> {
        region.varies_along(self.position.filter(|_| self.count > 1).map_or(0..0, |at| at..at + 1))
    }

    /// How far an index moves from one lane to the next.
    pub fn stride(self, affine: &Affine) -> Dim {
        let position = self.position.filter(|_| self.count > 1);
        position.map_or(Dim::ZERO, |position| affine.strides[position].clone())
    }

    /// How many consecutive lanes, up to `limit`, have consecutive values from a multiple of that many.
    pub fn run(self, affine: &Affine, limit: usize) -> usize {
        if self.stride(affine) != 1 {
            return 1;
        }
        let others = affine.strides.iter().enumerate().filter(|(at, _)| Some(*at) != self.position);
        let terms = others.map(|(_, stride)| stride).chain([&affine.offset]);
        terms.fold(limit.min(self.count), |run, term| power_of_two_factor(term, run))
    }

    /// Whether a guard holds in all lanes or in none.
    pub fn agree_on(self, guard: &Guard) -> bool {
        self.stride(&guard.index) == 0
            || self.run(&guard.index, power_of_two_factor(&guard.bound, self.count)) == self.count
    }
}

/// How a skeleton counts through a region's loops. Each list is a group, outermost first.
#[derive(Clone, Debug, Default)]
pub struct Loops {
    /// With a batch group, even an empty one, `locate` takes a batch number too.
    pub batch: Option<Vec<usize>>,
    pub rows: Vec<usize>,
    pub columns: Vec<usize>,
}
