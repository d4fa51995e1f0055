//! `devices`.

use std::collections::{BTreeMap, BTreeSet};
use std::env::{self, consts};
use std::io::Write;

use anyhow::{Result, ensure};
use serde::Serialize;

use crate::check::Sample;
use crate::target::gpu::compiler::Compiler;
use crate::target::gpu::driver::{Device, DeviceFacts, DeviceProperties};
use crate::target::gpu::opencl;
use crate::target::tuning::engine_of;
use crate::target::{CompileOptions, Target};

/// One device of one target.
#[derive(Serialize)]
struct Entry {
    target: &'static str,
    index: usize,
    description: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    compiler: Option<String>,
    #[serde(flatten)]
    properties: Option<DeviceProperties>,
}

impl Entry {
    fn new(target: &'static str, index: usize, description: String) -> Self {
        Self { target, index, description, compiler: None, properties: None }
    }

    fn of_gpu(index: usize, device: &Device) -> crate::Result<Self> {
        let DeviceFacts { name, architecture, multiprocessors, memory_bytes, .. } = device.facts();
        let size = format!("{multiprocessors} multiprocessors, {} MiB", memory_bytes >> 20);
        let (major, minor) = device.driver_version();
        let compiler = Compiler::for_device(device).describe();
        Ok(Self {
            compiler: Some(compiler.unwrap_or_else(|error| error.to_string())),
            properties: Some(device.properties()?),
            ..Self::new(
                "gpu",
                index,
                format!("{name} ({architecture}, {size}, driver API {major}.{minor})"),
            )
        })
    }

    fn of_opencl(index: usize, device: opencl::Device) -> crate::Result<Self> {
        let properties = device.properties()?;
        let entry =
            Self::new("opencl", index, format!("{}, for code objects only", properties.name));
        Ok(Self { properties: Some(properties), ..entry })
    }

    fn write(&self, out: &mut dyn Write) -> Result<()> {
        let Self { target, index, description, .. } = self;
        match *target {
            "cpu" | "ref" => writeln!(out, "{target}: {description}")?,
            _ => writeln!(out, "{target} {index}: {description}")?,
        }
        self.compiler.iter().try_for_each(|compiler| writeln!(out, " compiler: {compiler}"))?;
        let properties = serde_json::to_value(&self.properties)?;
        for (name, value) in
            properties.as_object().into_iter().flatten().filter(|it| !it.1.is_null())
        {
            writeln!(
                out,
                " {name}: {}",
                value.as_str().map_or_else(|| value.to_string(), String::from)
            )?;
        }
        Ok(())
    }
}

/// Each target's devices, or the reason that it has none.
fn survey() -> Vec<(&'static str, crate::Result<Vec<Entry>>)> {
    let host = |name, target: Target| {
        let backend = target.open(&CompileOptions::default());
        (name, backend.map(|it| vec![Entry::new(name, 0, it.description())]))
    };
    let gpus = Device::all()
        .and_then(|all| (0..).zip(all).map(|(at, it)| Entry::of_gpu(at, it)).collect());
    let others = opencl::Device::all()
        .and_then(|all| (0..).zip(all).map(|(at, it)| Entry::of_opencl(at, it)).collect());
    vec![
        ("gpu", gpus),
        #[cfg(feature = "wgpu")]
        (
            "wgpu",
            crate::target::wgpu::describe_adapters()
                .map(|all| (0..).zip(all).map(|(at, it)| Entry::new("wgpu", at, it)).collect()),
        ),
        host("cpu", Target::Cpu),
        host("ref", Target::Ref),
        ("opencl", others),
    ]
}

pub fn list(out: &mut dyn Write) -> Result<()> {
    for (target, entries) in survey() {
        match entries {
            Ok(entries) => entries.iter().try_for_each(|entry| entry.write(out))?,
            Err(error) => writeln!(out, "{target}: unavailable: {error}")?,
        }
    }
    Ok(())
}

pub fn list_as_json(out: &mut dyn Write) -> Result<()> {
    let (mut devices, mut unavailable) = (Vec::new(), BTreeMap::new());
    for (target, entries) in survey() {
        match entries {
            Ok(entries) => devices.extend(entries),
            Err(error) => drop(unavailable.insert(target, error.to_string())),
        }
    }
    Ok(writeln!(
        out,
        "{:#}",
        serde_json::json!({ "devices": devices, "unavailable": unavailable })
    )?)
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
            Entry::of_gpu(number, device)?.write(out)?;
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
    let (mut outcomes, mut main_loops) = (Vec::new(), BTreeSet::new());
    for sample in samples {
        let (mut solutions, mut families) = (sample.solutions(options)?, BTreeSet::new());
        solutions.retain(|name| {
            // These knobs choose another main loop, for which one sample is enough.
            let main_loop =
                ["ping-pong", "direct", "splitting", "ranks"].map(|knob| name.contains(knob));
            families.insert(engine_of(name).to_owned())
                | main_loops.insert((engine_of(name).to_owned(), main_loop))
        });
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
