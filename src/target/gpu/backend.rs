//! The opened target, and its device memory.

use std::any::Any;
use std::sync::Arc;

use super::code::Code;
use super::compiler::Compiler;
use super::driver::{Device, DeviceAddress, DeviceFacts, Stream};
use super::families;
use super::program::Program;
use super::trial;
use super::tuning::Tuning;
use crate::ir::Module;
use crate::target::argument::require_room;
use crate::target::{Backend, CompileOptions, Compiled, DeviceMemory, Precision, Quantization};
use crate::{DType, Error, ErrorKind, Result};

pub struct Gpu {
    pub facts: DeviceFacts,
    /// Absent when compiling for a named architecture.
    pub device: Option<Device>,
    pub options: CompileOptions,
    pub tuning: Tuning,
    pub code: Code,
    /// For the copies that callers wait for.
    transfers: Option<Arc<Stream>>,
}

pub fn open(options: &CompileOptions) -> Result<Arc<dyn Backend>> {
    let (mut facts, device, compiler) = match &options.arch {
        Some(name) => {
            let architecture = name.parse()?;
            (DeviceFacts::typical(architecture), None, Compiler::new(architecture))
        }
        None => {
            let device = Device::open(options.device)?;
            (device.facts().clone(), Some(device.clone()), Compiler::for_device(&device))
        }
    };
    let code = Code::new(compiler, device.clone(), options.clone());
    if let Some(device) = &device
        && let Some(fault) = trial::fault_of_matrix_cores(device, &code)?
    {
        tracing::warn!("using slower kernels, without matrix instructions: {fault}");
        facts.distrusts_matrix_cores = true;
    }
    Ok(Arc::new(Gpu {
        facts,
        transfers: device.as_ref().map(Device::stream).transpose()?.map(Arc::new),
        code,
        device,
        options: options.clone(),
        tuning: Tuning::new(options)?,
    }))
}

/// For whatever needs a device, after a compile without one.
pub fn no_device() -> Error {
    Error::new(ErrorKind::Unavailable, "a program compiled for a named architecture cannot run")
        .help("leave out `--arch` to compile for this machine's GPU")
}

impl Backend for Gpu {
    fn description(&self) -> String {
        let DeviceFacts { name, architecture, multiprocessors, .. } = &self.facts;
        match self.device {
            Some(_) => format!("{name} ({architecture}, {multiprocessors} multiprocessors)"),
            None => format!("{architecture} (compiling only)"),
        }
    }

    fn compile(&self, module: Module) -> Result<Arc<dyn Compiled>> {
        Ok(Arc::new(Program::compile(self, &module)?))
    }

    fn precision(&self) -> Precision {
        self.options.precision
    }

    fn quantization(&self) -> Quantization {
        self.options.quantization.clone()
    }

    fn has_float8_products(&self) -> bool {
        families::Core::of(&self.facts, DType::F8).is_some()
    }

    fn has_packed_dot(&self, dtype: DType, codes: [usize; 3]) -> bool {
        families::has_packed_kernel(dtype, codes)
    }

    fn has_attention_kernel(&self, dtype: DType, key_width: usize, value_width: usize) -> bool {
        families::has_attention_kernel(&self.facts, dtype, [key_width, value_width])
    }

    fn channel_multiple(&self, dtype: DType) -> usize {
        families::channel_multiple(&self.facts, dtype)
    }

    fn gathers_moments(&self, width: usize) -> bool {
        super::moments::fits(&self.facts, width)
    }

    fn has_device_memory(&self) -> bool {
        true
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn DeviceMemory>> {
        let stream = self.transfers.clone().ok_or_else(no_device)?;
        Ok(Arc::new(Allocation::new(stream, bytes)?))
    }
}

/// Device memory that `_owner` frees.
pub(super) struct Allocation {
    pub address: DeviceAddress,
    pub bytes: usize,
    pub stream: Arc<Stream>,
    pub _owner: Box<dyn Any + Send + Sync>,
}

impl Allocation {
    pub fn new(stream: Arc<Stream>, bytes: usize) -> Result<Self> {
        let buffer = stream.device().allocate(bytes)?;
        Ok(Self { address: buffer.address(), bytes, stream, _owner: Box::new(buffer) })
    }
}

impl DeviceMemory for Allocation {
    fn address(&self) -> u64 {
        self.address
    }

    fn capacity(&self) -> usize {
        self.bytes
    }

    fn read(&self, to: &mut [u8]) -> Result<()> {
        require_room(self, to.len())?;
        self.stream.download(to, self.address())
    }

    fn write(&self, from: &[u8]) -> Result<()> {
        require_room(self, from.len())?;
        self.stream.upload(self.address(), from)
    }
}
