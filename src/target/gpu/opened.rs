//! An opened GPU, with its compiler.

use std::sync::Arc;

use super::code::Code;
use super::compiler::Compiler;
use super::driver::{Device, DeviceFacts, Family, Stream};
use super::trial;
use crate::target::CompileOptions;
use crate::target::kernels::choice::Tuning;
use crate::{Error, Result};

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
        if options.math.f8_is_fnuz && facts.architecture.family() != Family::Cdna3 {
            return Err(Error::unsupported(format!("{} has no FNUZ numbers", facts.architecture)));
        }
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
