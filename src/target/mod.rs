//! The places where a program can run.

mod argument;
mod artifacts;
mod backend;
pub mod cpu;
pub mod gpu;
pub mod kernels;
mod options;
mod quantization;
pub mod reference;
mod repetition;
mod room;
pub mod tuning;
#[cfg(feature = "wgpu")]
pub mod wgpu;

use std::fmt;
use std::sync::Arc;

pub use crate::plan::Caches;
pub use argument::{Argument, DeviceMemory, DeviceTensor, NativeStream};
pub use artifacts::Artifacts;
pub use backend::{Backend, Compiled, Runner, StepInfo, StepTime, index_error};
pub use options::{CompileOptions, KernelFilter, MathMode, Precision};
pub use quantization::{EightBit, Quantization, Ranges};
pub use repetition::{Feed, Repetition};
pub use room::Room;

use crate::Result;
pub use crate::logging::{Progress, ProgressCallback};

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
