//! An opened GPU, with its compiler.

use std::sync::Arc;

use super::code::Code;
use super::compiler::Compiler;
use super::driver::{Device, DeviceFacts, Stream};
use super::trial;
use crate::Result;
use crate::target::CompileOptions;
use crate::target::kernels::choice::Tuning;

pub struct Gpu {
    pub facts: DeviceFacts,
    /// Absent when compiling for a named architecture.
    pub device: Option<Device>,
    pub options: CompileOptions,
    pub tuning: Tuning,
    pub code: Code,
    /// For the copies that callers wait for.
    pub transfers: Option<Arc<Stream>>,
}

impl Gpu {
    pub fn open(options: &CompileOptions) -> Result<Self> {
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
        facts.math = options.math;
        let code = Code::new(compiler, device.clone(), options.clone());
        if let Some(device) = &device
            && let Some(fault) = trial::fault_of_matrix_cores(device, &code)?
        {
            tracing::warn!("using slower kernels, without matrix instructions: {fault}");
            facts.distrusts_matrix_cores = true;
        }
        Ok(Self {
            facts,
            transfers: device.as_ref().map(Device::stream).transpose()?.map(Arc::new),
            code,
            device,
            options: options.clone(),
            tuning: Tuning::new(options)?,
        })
    }
}
