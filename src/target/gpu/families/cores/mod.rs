//! Kernels on the matrix cores that a wave feeds from its registers: AMD's MFMA and WMMA, NVIDIA's
//! `mma.sync`, and packed dot products where a card has none.

pub mod contraction;
mod tile;
pub mod trial;

use crate::DType;
use crate::target::gpu::driver::{Architecture, DeviceFacts, Family};

pub const COMMON: &str = include_str!("../../../../../kernels/cores.hip");
const AMD: &str = include_str!("../../../../../kernels/cores_amd.hip");
const NVIDIA: &str = include_str!("../../../../../kernels/cores_nvidia.hip");

/// What the device code moves at once.
pub const CHUNK_BYTES: usize = 16;

/// What the host knows of the device code's `Core`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Core {
    pub name: &'static str,
    pub file: &'static str,
    /// The threads that share a tile.
    pub wave: usize,
    /// The depth of one product.
    pub chunks: usize,
    /// The neighbouring columns that a lane holds.
    pub lane_columns: usize,
    /// How many sums a lane can hold without spilling.
    pub most_sums: usize,
    /// Its rate over that of f32 multiply-adds: roughly, from the vendors' peak figures.
    pub speedup: f64,
}

const MFMA: Core = Core {
    name: "mfma",
    file: AMD,
    wave: 64,
    chunks: 4,
    lane_columns: 4,
    most_sums: 128,
    speedup: 12.0,
};
const WMMA: Core = Core {
    name: "wmma",
    file: AMD,
    wave: 32,
    chunks: 2,
    lane_columns: 8,
    most_sums: 64,
    speedup: 4.0,
};
const DOT: Core = Core {
    name: "dot",
    file: AMD,
    wave: 32,
    chunks: 1,
    lane_columns: 4,
    most_sums: 64,
    speedup: 2.0,
};
const MMA: Core = Core {
    name: "mma",
    file: NVIDIA,
    wave: 32,
    chunks: 2,
    lane_columns: 4,
    most_sums: 128,
    speedup: 6.0,
};

impl Core {
    pub const ALL: [Self; 4] = [MFMA, WMMA, DOT, MMA];

    pub fn of(device: &DeviceFacts, dtype: DType) -> Option<Self> {
        use DType::{BF16, F8, F16, F32, F64, I8};
        use Family::{Ampere, Cdna2, Cdna3, Cdna4, Hopper, Rdna3, Rdna4};
        let has_dot_products = matches!(
            device.architecture,
            Architecture::Gfx(0x906 | 0x908 | 0x1011 | 0x1012 | 0x1030..=0x1036)
        );
        let core = match (device.architecture.family(), dtype) {
            _ if device.distrusts_matrix_cores => return None,
            (Cdna4, F16 | BF16 | I8) => Self { speedup: 2.0 * MFMA.speedup, ..MFMA },
            (Cdna2 | Cdna3, F16 | BF16 | I8) | (Cdna3 | Cdna4, F8) => MFMA,
            (Cdna2 | Cdna3 | Cdna4, F32) => Self { speedup: 2.0, ..MFMA },
            (Rdna3 | Rdna4, F16 | BF16 | I8) | (Rdna4, F8) => WMMA,
            (Ampere | Hopper, F16 | BF16 | I8) => MMA,
            (Ampere | Hopper, F64) => Self { chunks: 4, most_sums: 32, speedup: 1.0, ..MMA },
            (_, F8) if matches!(device.architecture, Architecture::Sm(89..)) => MMA,
            (_, F16 | I8) if has_dot_products => DOT,
            _ => return None,
        };
        Some(if dtype.size() == 1 { Self { speedup: 2.0 * core.speedup, ..core } } else { core })
    }

    /// For f32 that is truncated to ten bits of mantissa, where that has instructions of its own.
    pub fn of_xf32(device: &DeviceFacts) -> Option<Self> {
        let has_it =
            matches!(device.architecture.family(), Family::Cdna3 | Family::Ampere | Family::Hopper);
        let half = Self::of(device, DType::F16).filter(|_| has_it)?;
        Some(Self { speedup: half.speedup / 2.0, ..half })
    }

    pub fn is_matrix(self) -> bool {
        self.name != DOT.name
    }

    /// Given more than 256 registers, LLVM keeps MFMA's sums in a second register file and copies
    /// them back and forth in every turn of a loop.
    pub fn resident_blocks(self) -> Option<u32> {
        (self.name == MFMA.name).then_some(2)
    }
}
