//! Descriptions of tensors for Hopper's copy engine (TMA).

use crate::{DType, Error, Result};

/// The span within which 16-byte chunks are permuted in shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Swizzle {
    None,
    Bytes32,
    Bytes64,
    Bytes128,
}

/// A tensor in device memory and the box that one copy moves. Lists run from the innermost
/// dimension outwards. Loads from outside the tensor give zeros; stores there are dropped.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TensorMapLayout {
    pub dtype: DType,
    /// A multiple of 16.
    pub address: u64,
    pub sizes: Vec<u64>,
    /// Multiples of 16, for every dimension but the innermost, which is dense.
    pub byte_strides: Vec<u64>,
    /// At most 256 elements along each dimension.
    pub tile: Vec<u32>,
    pub swizzle: Swizzle,
}

impl TensorMapLayout {
    pub const MAX_RANK: usize = 5;

    /// Checks the lengths of the lists. The driver checks their values.
    pub(crate) fn check_ranks(&self) -> Result<()> {
        let rank = self.sizes.len();
        if self.tile.len() == rank && self.byte_strides.len() + 1 == rank && rank <= Self::MAX_RANK
        {
            Ok(())
        } else {
            Err(Error::internal(format!("the ranks within a tensor map disagree: {self:?}")))
        }
    }
}
