//! The target's side of the `Backend` interface.

use std::sync::Arc;

use super::allocation::{Allocation, queue_copy};
use super::code::no_device;
use super::driver::{DeviceFacts, Family};
use super::families;
use super::opened::Gpu;
use super::program::Program;
use super::runner::GpuRunner;
use crate::ir::Module;
use crate::target::{
    Backend, Caches, CompileOptions, Compiled, DeviceMemory, DeviceTensor, Precision, Quantization,
    Runner, StepInfo,
};
use crate::{DType, Result, Tensor};

pub fn open(options: &CompileOptions) -> Result<Arc<dyn Backend>> {
    Ok(Arc::new(Gpu::open(options)?))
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

    fn has_fnuz_products(&self) -> bool {
        self.facts.architecture.family() == Family::Cdna3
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

    fn queues_loops(&self) -> bool {
        true
    }

    fn has_device_memory(&self) -> bool {
        true
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn DeviceMemory>> {
        let stream = self.transfers.clone().ok_or_else(no_device)?;
        Ok(Arc::new(Allocation::new(stream, bytes)?))
    }

    fn dense_copy(&self, cache: &DeviceTensor) -> Result<DeviceTensor> {
        let stream = self.transfers.as_ref().ok_or_else(no_device)?;
        let copy = DeviceTensor::new(cache.dtype(), cache.shape(), self.allocate(cache.bytes())?)?;
        queue_copy(stream, cache, &copy)?;
        stream.synchronize().map(|()| copy)
    }

    fn pinned_tensor(&self, dtype: DType, shape: &[usize]) -> Option<Tensor> {
        let pinned = self.device.as_ref()?.pinned_tensor(dtype, shape);
        pinned.inspect_err(|error| tracing::debug!("copying through a stage: {error}")).ok()
    }
}

impl Compiled for Program {
    fn steps(&self) -> Vec<StepInfo> {
        self.infos.clone()
    }

    fn caches(&self) -> &[Caches] {
        &self.caches
    }

    fn runner(self: Arc<Self>) -> Result<Box<dyn Runner>> {
        let device = self.device.clone().ok_or_else(no_device)?;
        Ok(Box::new(GpuRunner::new(self, &device)?))
    }
}
