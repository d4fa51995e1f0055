//! What a caller says about a compile.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use super::{Artifacts, Quantization, tuning};
use crate::DType;
use crate::ir::Sizes;
use crate::logging::{Progress, ProgressCallback};

/// The type in which a model's f32 matrix products, convolutions and attention are done.
/// The `ref` target always runs the original.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Precision {
    #[default]
    Original,
    F16,
    BF16,
}

impl Precision {
    pub const ALL: [Self; 3] = [Self::Original, Self::F16, Self::BF16];

    /// The type in which a product of this type is done.
    pub fn in_place_of(self, dtype: DType) -> DType {
        match (self, dtype) {
            (Self::F16, DType::F32) => DType::F16,
            (Self::BF16, DType::F32) => DType::BF16,
            _ => dtype,
        }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Original => "original",
            Self::F16 => "fp16",
            Self::BF16 => "bf16",
        })
    }
}

/// How the `gpu` target multiplies matrices. [Contraction problems](crate::gemm) set it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MathMode {
    /// The f32 factors of dots and convolutions lose all but ten bits of their mantissas: xf32.
    pub truncates_f32: bool,
    /// Hopper adds up fp8 products in f32 after each 128 terms, and not only in its matrix cores.
    pub promotes_f8: bool,
    /// Elements of type `F8` are in gfx942's own format, E4M3 FNUZ. Other cards refuse it.
    pub f8_is_fnuz: bool,
}

/// Narrows the choice of a GPU step's kernel, by removing from the names of the legal ones, which
/// come with the likeliest to be fastest first. Removing all leaves the choice open.
pub type KernelFilter = Arc<dyn Fn(&mut Vec<String>) + Send + Sync>;

#[derive(Clone, Default)]
pub struct CompileOptions {
    pub precision: Precision,
    pub math: MathMode,
    pub quantization: Quantization,
    /// On a GPU, take parameters from host memory and give results there.
    pub offload_copy: bool,
    /// CPU threads; by default, the cores that the process may use.
    pub threads: Option<usize>,
    /// Which GPU to use, in the order in which `hipwright devices` lists the target's.
    pub device: usize,
    /// Search all GPU kernels with the autotuner, and not only the cost model's best few.
    pub exhaustive_tune: bool,
    /// Take the cost model's best GPU kernels without timing any.
    pub skip_tuning: bool,
    /// Use matrix kernels without holding them against plain ones, as a caller may that checks results.
    pub skip_vetting: bool,
    pub tuning: tuning::TuningOptions,
    pub kernel_filter: Option<KernelFilter>,
    /// Compile for this GPU architecture, such as `gfx942`, without opening a device.
    pub arch: Option<String>,
    /// A folder in which to keep each kernel's source and code object.
    pub dump_kernels: Option<PathBuf>,
    /// Launch kernels one by one instead of replaying a graph.
    pub plain_launches: bool,
    /// Likely values of symbolic sizes. They guide the choice of kernels; any others still run.
    pub expected_sizes: Sizes,
    /// Kernels from an earlier compile, to which this one adds its own.
    pub artifacts: Artifacts,
    pub progress: Option<ProgressCallback>,
}

impl CompileOptions {
    pub(crate) fn report(&self, stage: &str, done: usize, total: usize) {
        if let Some(callback) = &self.progress {
            callback(Progress { stage, done, total });
        }
    }
}
