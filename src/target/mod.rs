//! The places where a program can run.

mod argument;
mod artifacts;
mod backend;
pub mod cpu;
pub mod gpu;
mod quantization;
pub mod reference;
pub mod tuning;
#[cfg(feature = "wgpu")]
pub mod wgpu;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

pub use argument::{Argument, DeviceMemory, DeviceTensor, NativeStream};
pub use artifacts::Artifacts;
pub use backend::{Backend, Compiled, Runner, StepInfo, StepTime, index_error};
pub use quantization::{EightBit, Quantization, Ranges};

use crate::ir::Sizes;
use crate::{DType, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    /// Plain loops over the program as it was imported: the oracle for the others.
    Ref,
    Cpu,
    Gpu,
    /// Any GPU, through Vulkan, Metal or DirectX 12. It needs the `wgpu` feature.
    Wgpu,
}

impl Target {
    pub const ALL: [Self; 4] = [Self::Gpu, Self::Wgpu, Self::Cpu, Self::Ref];

    /// The fastest target that works on this machine. A software adapter of `wgpu` is never that.
    pub fn best() -> Self {
        match Self::Gpu.open(&CompileOptions::default()) {
            Ok(_) => Self::Gpu,
            #[cfg(feature = "wgpu")]
            Err(_) if wgpu::has_hardware() => Self::Wgpu,
            Err(_) => Self::Cpu,
        }
    }

    /// Readies this target, or says what it lacks. No other target ever takes its place.
    pub fn open(self, options: &CompileOptions) -> Result<Arc<dyn Backend>> {
        match self {
            Self::Ref => Ok(Arc::new(reference::Reference)),
            Self::Cpu => cpu::open(options),
            Self::Gpu => gpu::open(options),
            #[cfg(feature = "wgpu")]
            Self::Wgpu => wgpu::open(options),
            #[cfg(not(feature = "wgpu"))]
            Self::Wgpu => Err(crate::Error::new(
                crate::ErrorKind::Unavailable,
                "this build has no wgpu target",
            )
            .help("build hipwright with `--features wgpu`")),
        }
    }
}

/// MIGraphX's choice between two targets: the GPU, or else the CPU.
pub fn get_target(gpu: bool) -> Target {
    if gpu { Target::Gpu } else { Target::Cpu }
}

impl std::str::FromStr for Target {
    type Err = crate::Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|target| target.to_string() == name).ok_or_else(|| {
            let names = Self::ALL.map(|target| target.to_string()).join(", ");
            crate::Error::invalid_input(format!("{name:?} is none of the targets {names}"))
        })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ref => "ref",
            Self::Cpu => "cpu",
            Self::Gpu => "gpu",
            Self::Wgpu => "wgpu",
        })
    }
}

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

/// How far one stage of a compile has come.
#[derive(Clone, Copy, Debug)]
pub struct Progress<'a> {
    pub stage: &'a str,
    pub done: usize,
    pub total: usize,
}

/// Hears of a compile's progress, possibly from several threads.
pub type ProgressCallback = Arc<dyn Fn(Progress<'_>) + Send + Sync>;

/// Narrows the choice of a GPU step's kernel, by removing from the names of the legal ones, which
/// come with the likeliest to be fastest first. Removing all leaves the choice open.
pub type KernelFilter = Arc<dyn Fn(&mut Vec<String>) + Send + Sync>;

#[derive(Clone, Default)]
pub struct CompileOptions {
    pub precision: Precision,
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
