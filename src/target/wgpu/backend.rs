//! The opened target.

use std::sync::Arc;

use super::adapter::Adapter;
use super::allocation::Allocation;
use super::families;
use super::pipelines::Pipelines;
use super::program::{Program, Wgpu};
use super::runner::WgpuRunner;
use crate::ir::Module;
use crate::target::kernels::choice::Tuning;
use crate::target::{
    Backend, CompileOptions, Compiled, DeviceMemory, Precision, Quantization, Runner, StepInfo,
};
use crate::{DType, Error, Result};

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

    fn reduces_in_stages(&self) -> bool {
        true
    }

    fn has_device_memory(&self) -> bool {
        true
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn DeviceMemory>> {
        Ok(Arc::new(Allocation::new(self.device, bytes)?))
    }
}

impl Compiled for Program {
    fn steps(&self) -> Vec<StepInfo> {
        self.infos.clone()
    }

    fn runner(self: Arc<Self>) -> Result<Box<dyn Runner>> {
        Ok(Box::new(WgpuRunner::new(self)?))
    }
}
