//! Descriptions of tensors for Hopper's copy engine (TMA).

use super::DeviceAddress;
use crate::{DType, Error, Result};

/// An encoded tensor map: opaque bytes for [`super::Arguments::push_tensor_map`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorMap(pub(super) [u64; 16]);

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
    pub address: DeviceAddress,
    pub sizes: Vec<u64>,
    /// Multiples of 16, for every dimension but the innermost, which is dense.
    pub byte_strides: Vec<u64>,
    pub tile: TensorBox,
    pub swizzle: Swizzle,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TensorBox {
    /// At most 256 elements along each dimension.
    Tiled { sizes: Vec<u32> },
    /// A run of a convolution's input pixels, from a tensor with sizes `[C, W, H, N]`. The lists
    /// cover the spatial dimensions only, width first.
    Im2col {
        /// Where the first window starts: minus the padding before.
        lower: Vec<i32>,
        /// Where the last window may start, from the last pixel: the padding after, less
        /// `(filter - 1) * dilation`.
        upper: Vec<i32>,
        /// The convolution's strides, at most 8.
        steps: Vec<u32>,
        channels: u32,
        pixels: u32,
    },
}

impl TensorMapLayout {
    pub const MAX_RANK: usize = 5;

    /// Checks the lengths of the lists. The driver checks their values.
    pub(super) fn check_ranks(&self) -> Result<()> {
        let rank = self.sizes.len();
        let tile_fits = match &self.tile {
            TensorBox::Tiled { sizes } => sizes.len() == rank,
            TensorBox::Im2col { lower, upper, steps, .. } => {
                [lower.len(), upper.len(), steps.len()].iter().all(|spatial| spatial + 2 == rank)
            }
        };
        if tile_fits && self.byte_strides.len() + 1 == rank && rank <= Self::MAX_RANK {
            Ok(())
        } else {
            Err(Error::internal(format!("the ranks within a tensor map disagree: {self:?}")))
        }
    }
}
