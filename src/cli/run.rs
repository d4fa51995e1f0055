//! `run` and `time`.

use std::fs;
use std::io::Write;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;

use super::figures::{milliseconds, significant};
use super::inputs::InputFlags;
use super::load::{Model, ModelFlags};
use super::target::{self, TargetFlags};
use crate::exec::{Context, Executable, ParameterMap, fill_param_map};
use crate::ir::Port;
use crate::target::CompileOptions;
use crate::tensor::{Scalar, npy};
use crate::{Error, Tensor, onnx};

/// The flags of every command that runs one model.
#[derive(clap::Args)]
pub struct RunFlags {
    #[command(flatten)]
    pub model: ModelFlags,
    #[command(flatten)]
    pub target: TargetFlags,
    #[command(flatten)]
    pub inputs: InputFlags,
}

impl RunFlags {
    /// The compiled model, and its inputs in the memory where it expects them.
    pub fn prepare(&self) -> Result<(Executable, ParameterMap)> {
        let model = self.target.while_starting(|| self.model.load())?;
        self.prepare_from(model).map(|(executable, map, _)| (executable, map))
    }

    /// As [`Self::prepare`], and the options that it was compiled with.
    pub fn prepare_from(&self, model: Model) -> Result<(Executable, ParameterMap, CompileOptions)> {
        let inputs = self.inputs.gather(&model)?;
        let (target, options) = self.target.settings(&model, &inputs.sizes)?;
        let executable = target::compile(model.program, target, options.clone())?;
        let mut map =
            inputs.tensors.into_iter().map(|(name, tensor)| (name, tensor.into())).collect();
        fill_param_map(&mut map, &executable)?;
        Ok((executable, map, options))
    }
}

#[derive(clap::Args)]
pub struct Run {
    /// Write the outputs to this folder, as output_0, output_1 and so on
    #[arg(long, value_name = "DIR")]
    outputs: Option<PathBuf>,
    /// The format of those files
    #[arg(long, value_name = "FORMAT", default_value = "pb", requires = "outputs")]
    output_format: OutputFormat,
    #[command(flatten)]
    flags: RunFlags,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum OutputFormat {
    /// ONNX's TensorProto
    Pb,
    /// NumPy's array file
    Npy,
}

impl Run {
    pub fn execute(&self, out: &mut dyn Write) -> Result<()> {
        let (executable, inputs) = self.flags.prepare()?;
        let mut context = executable.context()?;
        let mut results = context.run(&inputs)?.into_iter().map(|result| result.to_host());
        for (position, port) in context.executable().ports().outputs.iter().enumerate() {
            let tensors = results.by_ref().take(port.tensors).collect::<Result<Vec<_>, _>>()?;
            match &self.outputs {
                Some(folder) => self.output_format.write(folder, position, port, &tensors)?,
                None => tensors.iter().enumerate().try_for_each(|(element, tensor)| {
                    let name = port.tensor_name(element);
                    writeln!(out, "{}: {}", name.escape_debug(), summary(tensor))
                })?,
            }
        }
        Ok(())
    }
}

impl OutputFormat {
    /// A sequence is one `.pb` file, or a `.npy` file for each element.
    fn write(
        self,
        folder: &Path,
        position: usize,
        port: &Port,
        tensors: &[Tensor],
    ) -> crate::Result<()> {
        fs::create_dir_all(folder).map_err(|cause| Error::io(folder, cause))?;
        let path = |ending: &str| folder.join(format!("output_{position}{ending}"));
        match (self, tensors) {
            (Self::Pb, _) => onnx::write_port(&path(".pb"), port, tensors),
            (Self::Npy, [only]) if !port.is_sequence => npy::write(&path(".npy"), only),
            (Self::Npy, _) => (tensors.iter().enumerate()).try_for_each(|(element, tensor)| {
                npy::write(&path(&format!("_{element}.npy")), tensor)
            }),
        }
    }
}

/// The type, the shape and the first values; for a longer tensor, statistics too.
fn summary(tensor: &Tensor) -> String {
    const SHOWN: usize = 10;
    let first: Vec<_> = tensor.scalars().take(SHOWN).map(|value| value.to_string()).collect();
    let start = format!("{} {:?}\n  {}", tensor.dtype(), tensor.shape(), first.join(", "));
    if tensor.len() <= SHOWN {
        return start.trim_end().into();
    }
    let (mut least, mut greatest) = ((f64::INFINITY, 0), (f64::NEG_INFINITY, 0));
    // Shares of the mean cannot overflow, as a sum could.
    let (mut count, mut shares, share) = (0, 0.0, 1.0 / tensor.len() as f64);
    for (value, position) in
        tensor.scalars().map(Scalar::to_f64).zip(0..).filter(|it| it.0.is_finite())
    {
        least = if value < least.0 { (value, position) } else { least };
        greatest = if value > greatest.0 { (value, position) } else { greatest };
        (count, shares) = (count + 1, shares + value * share);
    }
    let mut notes = Vec::new();
    if count > 0 {
        let (min, max) = (tensor.get(least.1), tensor.get(greatest.1));
        let mean = shares / (count as f64 * share);
        notes.push(format!("min {min}, max {max}, mean {}", significant(mean)));
    }
    if count < tensor.len() {
        notes.push(format!("{} NaN or infinite", tensor.len() - count));
    }
    format!("{start}, ...\n  {}", notes.join(", "))
}

#[derive(clap::Args)]
pub struct Time {
    /// How many runs to time
    #[arg(short = 'n', long, value_name = "N", default_value = "100")]
    iterations: NonZeroU32,
    #[command(flatten)]
    flags: RunFlags,
}

impl Time {
    pub fn execute(&self, out: &mut dyn Write) -> Result<()> {
        let (executable, inputs) = self.flags.prepare()?;
        let mut context = executable.context()?;
        warm_up(&mut context, &inputs)?;
        let began = Instant::now();
        for _ in 0..self.iterations.get() {
            context.enqueue(&inputs)?;
        }
        context.wait()?;
        let mean = began.elapsed() / self.iterations.get();
        Ok(writeln!(out, "Total time: {}", milliseconds(mean))?)
    }
}

#[derive(clap::Args)]
pub struct Ranges {
    #[command(flatten)]
    flags: RunFlags,
}

impl Ranges {
    /// With plain launches, a vendor's profiler sees each kernel under its own name.
    pub fn execute(mut self, out: &mut dyn Write) -> Result<()> {
        self.flags.target.plain_launches = true;
        let (executable, inputs) = self.flags.prepare()?;
        let mut context = executable.context()?;
        let (profile, steps) = (context.profile(&inputs)?, context.executable().steps());
        for range in profile {
            let [start, end] = [range.start, range.start + range.duration].map(milliseconds);
            writeln!(out, "{start} to {end}: {}", steps[range.step].text)?;
        }
        Ok(())
    }
}

/// The first run allocates, and a GPU records its graph when it meets the same sizes again.
pub fn warm_up(context: &mut Context, inputs: &ParameterMap) -> Result<()> {
    for _ in 0..3 {
        context.run(inputs)?;
    }
    Ok(())
}
