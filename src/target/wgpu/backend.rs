//! The opened target, and its device memory.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::adapter::{Adapter, Facts};
use super::device::Device;
use super::families;
use super::pipelines::Pipelines;
use super::program::Program;
use crate::ir::Module;
use crate::target::argument::require_room;
use crate::target::gpu::tuning::Tuning;
use crate::target::{
    Backend, CompileOptions, Compiled, DeviceMemory, DeviceTensor, Precision, Quantization,
};
use crate::{DType, Error, Result};

pub struct Wgpu {
    pub device: &'static Device,
    pub facts: &'static Facts,
    pub pipelines: Arc<Pipelines>,
    pub options: CompileOptions,
    pub tuning: Tuning,
}

/// Whether a real GPU can be opened.
pub fn has_hardware() -> bool {
    // Loading Vulkan's drivers takes time, and Mesa's print errors where there is no display.
    let nodes = ["/dev/dri", "/dev/nvidiactl", "/dev/dxg", "/dev/mali0"];
    let has_node = nodes.iter().any(|node| std::path::Path::new(node).exists());
    (has_node || !cfg!(target_os = "linux"))
        && Adapter::get(0)
            .is_ok_and(|adapter| !adapter.facts.is_software && adapter.device().is_ok())
}

pub fn open(options: &CompileOptions) -> Result<Arc<dyn Backend>> {
    if options.arch.is_some() {
        return Err(Error::invalid_input(
            "the wgpu target compiles only for an adapter that is present",
        ));
    }
    let adapter = Adapter::get(options.device)?;
    let (device, facts) = (adapter.device()?, adapter.trusted_facts()?);
    let tuning = match Tuning::new(options)? {
        Tuning::Quick if facts.is_software => Tuning::Off,
        Tuning::Quick | Tuning::Exhaustive(_) if !device.has_timer() => Tuning::Off,
        tuning => tuning,
    };
    Ok(Arc::new(Wgpu {
        device,
        facts,
        pipelines: Pipelines::new(device).into(),
        options: options.clone(),
        tuning,
    }))
}

impl Backend for Wgpu {
    fn description(&self) -> String {
        self.facts.describe()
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

    fn has_attention_kernel(&self, dtype: DType, key_width: usize, value_width: usize) -> bool {
        families::has_attention_kernel(self.facts, dtype, [key_width, value_width])
    }

    fn channel_multiple(&self, dtype: DType) -> usize {
        if dtype == DType::F16 && self.facts.matrices.is_some() { 8 } else { 4 }
    }

    fn has_device_memory(&self) -> bool {
        true
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn DeviceMemory>> {
        static ALLOCATIONS: AtomicU64 = AtomicU64::new(1);
        let (device, number) = (self.device, ALLOCATIONS.fetch_add(1, Ordering::Relaxed));
        Ok(Arc::new(Allocation { device, buffer: device.allocate(bytes)?, bytes, number }))
    }
}

struct Allocation {
    device: &'static Device,
    buffer: wgpu::Buffer,
    bytes: usize,
    number: u64,
}

/// The buffer of a tensor, which must be on this device.
pub fn buffer_of<'t>(tensor: &'t DeviceTensor, device: &Device) -> Result<&'t wgpu::Buffer> {
    let memory: &dyn Any = &**tensor.memory();
    let own = memory.downcast_ref::<Allocation>().filter(|it| std::ptr::eq(it.device, device));
    own.map(|allocation| &allocation.buffer).ok_or_else(|| {
        Error::invalid_input(format!("a device buffer is not on {}", device.facts.name))
            .help("upload the tensor with the program that is to read it")
    })
}

impl DeviceMemory for Allocation {
    fn address(&self) -> u64 {
        self.number
    }

    fn capacity(&self) -> usize {
        self.bytes
    }

    fn read(&self, to: &mut [u8]) -> Result<()> {
        require_room(self, to.len())?;
        self.device.read(&self.buffer, 0, to)
    }

    fn write(&self, from: &[u8]) -> Result<()> {
        require_room(self, from.len())?;
        if from.len() == self.bytes || from.len().is_multiple_of(4) {
            return self.device.write(&self.buffer, from);
        }
        // Copies move whole words, and the rest of the last one has to stay.
        let mut last = [0; 4];
        self.device.read(&self.buffer, from.len() / 4 * 4, &mut last)?;
        self.device.write(&self.buffer, &[from, &last[from.len() % 4..]].concat())
    }
}
