//! `devices`.

use std::collections::BTreeSet;
use std::env::{self, consts};
use std::io::Write;

use anyhow::{Result, ensure};

use crate::check::Sample;
use crate::target::gpu::compiler::Compiler;
use crate::target::gpu::driver::{Device, DeviceFacts};
use crate::target::{CompileOptions, Target};

pub fn list(out: &mut dyn Write) -> Result<()> {
    let devices = Device::all();
    if let Err(error) = &devices {
        writeln!(out, "gpu: unavailable: {error}")?;
    }
    for (number, device) in devices.unwrap_or_default().iter().enumerate() {
        describe(out, number, device)?;
    }
    #[cfg(feature = "wgpu")]
    match crate::target::wgpu::describe_adapters() {
        Err(error) => writeln!(out, "wgpu: unavailable: {error}")?,
        Ok(adapters) => {
            for (number, adapter) in adapters.iter().enumerate() {
                writeln!(out, "wgpu {number}: {adapter}")?;
            }
        }
    }
    for target in [Target::Cpu, Target::Ref] {
        writeln!(out, "{target}: {}", target.open(&CompileOptions::default())?.description())?;
    }
    Ok(())
}

/// Runs the best kernel of each family on each GPU, or on wgpu's first adapter, against `ref`.
pub fn check(out: &mut dyn Write, wgpu: bool) -> Result<()> {
    let (version, system) = (env!("CARGO_PKG_VERSION"), (consts::OS, consts::ARCH));
    writeln!(out, "hipwright {version} on {} {}", system.0, system.1)?;
    for (name, value) in env::vars_os() {
        let name = name.to_string_lossy();
        if name == "HSA_OVERRIDE_GFX_VERSION" || name.ends_with("_VISIBLE_DEVICES") {
            writeln!(out, "{name}={}", value.display())?;
        }
    }
    let mut outcomes = Vec::new();
    if wgpu {
        let options = CompileOptions::default();
        writeln!(out, "wgpu 0: {}", Target::Wgpu.open(&options)?.description())?;
        let samples = Sample::of_every_kind()?.into_iter().filter_map(Sample::on_wgpu);
        outcomes = check_families(out, &samples.collect::<Vec<_>>(), &options)?;
    } else {
        let (devices, samples) = (Device::all()?, Sample::of_every_kind()?);
        for (number, device) in devices.iter().enumerate() {
            describe(out, number, device)?;
            let options = CompileOptions { device: number, ..CompileOptions::default() };
            outcomes.extend(check_families(out, &samples, &options)?);
        }
    }
    let [failed, passed] =
        [false, true].map(|kind| outcomes.iter().filter(|&&it| it == kind).count());
    ensure!(
        failed == 0,
        "{failed} of {} checks failed\n help: please report this, with the lines above",
        passed + failed
    );
    Ok(writeln!(out, "All {passed} checks passed.")?)
}

/// Prints a line for each check, and gives whether it passed.
fn check_families(
    out: &mut dyn Write,
    samples: &[Sample],
    options: &CompileOptions,
) -> Result<Vec<bool>> {
    let mut outcomes = Vec::new();
    for sample in samples {
        let (mut solutions, mut families) = (sample.solutions(options)?, BTreeSet::new());
        solutions.retain(|name| families.insert(name.split(' ').next().map(str::to_owned)));
        for solution in solutions {
            let outcome = sample.check(options, &solution);
            match &outcome {
                Ok(()) => writeln!(out, " ok      {}: {solution}", sample.name)?,
                Err(error) => writeln!(out, " FAILED  {}: {solution}: {error}", sample.name)?,
            }
            outcomes.push(outcome.is_ok());
            out.flush()?;
        }
    }
    Ok(outcomes)
}

fn describe(out: &mut dyn Write, number: usize, device: &Device) -> Result<()> {
    let DeviceFacts { name, architecture, multiprocessors, memory_bytes, .. } = device.facts();
    let size = format!("{multiprocessors} multiprocessors, {} MiB", memory_bytes >> 20);
    let (major, minor) = device.driver_version();
    writeln!(out, "gpu {number}: {name} ({architecture}, {size}, driver API {major}.{minor})")?;
    let compiler = Compiler::for_device(device).describe();
    Ok(writeln!(out, " compiler: {}", compiler.unwrap_or_else(|error| error.to_string()))?)
}
