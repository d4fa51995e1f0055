//! `devices`.

use std::io::Write;

use anyhow::Result;

use crate::target::gpu::compiler::Compiler;
use crate::target::gpu::driver::{Device, DeviceFacts};
use crate::target::{CompileOptions, Target};

pub fn list(out: &mut dyn Write) -> Result<()> {
    let devices = Device::all();
    if let Err(error) = &devices {
        writeln!(out, "gpu: unavailable: {error}")?;
    }
    for (number, device) in devices.unwrap_or_default().iter().enumerate() {
        let DeviceFacts { name, architecture, multiprocessors, memory_bytes, .. } = device.facts();
        let size = format!("{multiprocessors} multiprocessors, {} MiB", memory_bytes >> 20);
        writeln!(out, "gpu {number}: {name} ({architecture}, {size})")?;
        let compiler = Compiler::for_device(device).describe();
        writeln!(out, " compiler: {}", compiler.unwrap_or_else(|error| error.to_string()))?;
    }
    for target in [Target::Cpu, Target::Ref] {
        writeln!(out, "{target}: {}", target.open(&CompileOptions::default())?.description())?;
    }
    Ok(())
}
