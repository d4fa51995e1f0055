//! Kernels on the matrix cores that a wave feeds from its registers: AMD's MFMA and WMMA, NVIDIA's
//! `mma.sync`, and packed dot products where a card has none.

pub mod contraction;
pub mod trial;

use crate::DType;
use crate::target::gpu::driver::{Architecture, DeviceFacts, Family};

const COMMON: &str = include_str!("../../../../../kernels/cores.hip");
const AMD: &str = include_str!("../../../../../kernels/cores_amd.hip");
const NVIDIA: &str = include_str!("../../../../../kernels/cores_nvidia.hip");

/// What the device code moves at once.
const CHUNK_BYTES: usize = 16;

/// What the host knows of the device code's `Core`.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Core {
    name: &'static str,
    file: &'static str,
    /// The threads that share a tile.
    wave: usize,
    /// The neighbouring columns that a lane holds.
    lane_columns: usize,
    /// How many sums a lane can hold without spilling.
    most_sums: usize,
    /// Its peak rate over that of f32 multiply-adds, from the vendors' figures.
    speedup: f64,
}

impl Core {
    fn of(device: &DeviceFacts, dtype: DType) -> Option<Self> {
        use DType::{BF16, F16, F32, I8};
        let architecture = device.architecture;
        let core = |name, wave, lane_columns, most_sums, speedup: f64| {
            let file = if name == "mma" { NVIDIA } else { AMD };
            let speedup = speedup * 2.0 / dtype.size() as f64;
            Some(Self { name, file, wave, lane_columns, most_sums, speedup })
        };
        let has_dot_products = matches!(
            architecture,
            Architecture::Gfx(0x906 | 0x908 | 0x1011 | 0x1012 | 0x1030..=0x1036)
        );
        match (architecture.family(), dtype) {
            _ if device.distrusts_matrix_cores => None,
            (Family::Cdna2 | Family::Cdna3 | Family::Cdna4, F16 | BF16 | I8) => {
                core("mfma", 64, 4, 128, 12.0)
            }
            (Family::Cdna2 | Family::Cdna3 | Family::Cdna4, F32) => core("mfma", 64, 4, 128, 4.0),
            (Family::Rdna3 | Family::Rdna4, F16 | BF16 | I8) => core("wmma", 32, 8, 64, 4.0),
            (Family::Ampere | Family::Hopper, F16 | BF16 | I8) => core("mma", 32, 4, 128, 6.0),
            (_, F16 | I8) if has_dot_products => core("dot", 32, 4, 64, 2.0),
            _ => None,
        }
    }
}
