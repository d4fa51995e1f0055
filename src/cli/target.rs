//! The flags that say where and how to compile.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::Result;

use super::load::Model;
use super::quantization::QuantizationFlags;
use super::{console, environment};
use crate::exec::Executable;
use crate::gemm::Overrides;
use crate::ir::{Program, Sizes};
use crate::target::gpu::driver::Device;
use crate::target::tuning::TuningOptions;
use crate::target::{CompileOptions, Precision, Quantization, Target};

#[derive(clap::Args)]
#[command(next_help_heading = "Target (by default the best one present)")]
pub struct TargetFlags {
    /// Run on an AMD or NVIDIA GPU
    #[arg(long, group = "target")]
    pub gpu: bool,
    /// Run on any GPU, through Vulkan, Metal or DirectX 12
    #[arg(long, group = "target")]
    wgpu: bool,
    /// Run on the CPU, with SIMD and threads
    #[arg(long, group = "target")]
    cpu: bool,
    /// Run on the slow reference interpreter
    #[arg(long = "ref", group = "target")]
    reference: bool,
    /// Run on this GPU, as `devices` numbers them
    #[arg(long, value_name = "N", conflicts_with_all = ["cpu", "reference"])]
    device: Option<usize>,
    /// CPU threads [default: the cores that the process may use]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// Do f32 matrix products, convolutions and attention in f16
    #[arg(long, conflicts_with_all = ["bf16", "reference"])]
    fp16: bool,
    /// Do them in bf16
    #[arg(long, conflicts_with = "reference")]
    bf16: bool,
    #[command(flatten)]
    pub quantization: QuantizationFlags,
    /// Make the copies to and from the GPU a part of each run
    #[arg(long)]
    enable_offload_copy: bool,
    /// Search all GPU kernels with the autotuner before choosing
    #[arg(long)]
    exhaustive_tune: bool,
    /// Start no more of that search after this long [default: 300]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    tune_budget: Option<Duration>,
    /// Take the solutions of GEMMs from this override file
    #[arg(long, value_name = "FILE")]
    gemm_overrides: Option<PathBuf>,
    /// Launch GPU kernels one by one instead of replaying a graph
    #[arg(long)]
    pub plain_launches: bool,
    /// Keep each GPU kernel's source and code object in this folder
    #[arg(long, value_name = "DIR", conflicts_with_all = ["cpu", "reference"])]
    dump_kernels: Option<PathBuf>,
    /// Accepted for MIGraphX's scripts: there is no fast math to disable
    #[arg(long, hide = true)]
    disable_fast_math: bool,
}

impl TargetFlags {
    /// The target that was asked for, or else the best one, which is then named on stderr.
    pub fn choose(&self) -> Target {
        self.requested().unwrap_or_else(|| {
            let best = Target::best();
            tracing::info!("using the {best} target; `hipwright devices` lists them all");
            best
        })
    }

    fn requested(&self) -> Option<Target> {
        let flags = [
            (self.wgpu, Target::Wgpu),
            (self.gpu || self.device.is_some(), Target::Gpu),
            (self.cpu, Target::Cpu),
            (self.reference, Target::Ref),
        ];
        flags.into_iter().find_map(|(given, target)| given.then_some(target))
    }

    pub fn options(&self) -> Result<CompileOptions> {
        let overrides = self.gemm_overrides.as_deref().map(Overrides::read).transpose()?;
        Ok(CompileOptions {
            precision: match self {
                Self { fp16: true, .. } => Precision::F16,
                Self { bf16: true, .. } => Precision::BF16,
                _ => Precision::Original,
            },
            quantization: self.quantization.uncalibrated(),
            offload_copy: self.enable_offload_copy,
            device: self.device.unwrap_or(0),
            exhaustive_tune: self.exhaustive_tune,
            skip_tuning: environment::is_on(environment::SKIP_BENCHMARKING),
            threads: self.threads.map(NonZeroUsize::get),
            dump_kernels: self.dump_kernels.clone(),
            plain_launches: self.plain_launches,
            tuning: TuningOptions {
                overrides: overrides.map(Arc::new),
                budget: self.tune_budget,
                ..TuningOptions::default()
            },
            ..CompileOptions::default()
        })
    }

    /// Does `work` while the GPU's driver starts, unless the flags rule a GPU out.
    pub fn while_starting<T>(&self, work: impl FnOnce() -> T) -> T {
        thread::scope(|scope| {
            if matches!(self.requested(), None | Some(Target::Gpu)) {
                // A failure shows again when the target is opened.
                let start =
                    || Device::open(self.device.unwrap_or(0)).and_then(|it| it.stream().map(drop));
                let _ = thread::Builder::new().spawn_scoped(scope, start);
            }
            work()
        })
    }

    /// Where and how to compile a model. A saved program's settings stand in for absent flags.
    pub fn settings(&self, model: &Model, sizes: &Sizes) -> Result<(Target, CompileOptions)> {
        let (target, mut options) = self.with_saved(model, sizes)?;
        let for_gpus = [
            ("--gemm-overrides", self.gemm_overrides.is_some()),
            ("--exhaustive-tune", self.exhaustive_tune),
            ("--dump-kernels", self.dump_kernels.is_some()),
        ];
        for (flag, is_given) in for_gpus {
            if is_given && matches!(target, Target::Cpu | Target::Ref) {
                tracing::warn!("{flag} has no effect: the {target} target compiles no kernels");
            }
        }
        if self.quantization.calibrates() {
            let ranges = self.quantization.calibrate(&model.program, target, &options)?;
            options.quantization.ranges = ranges.into();
        }
        Ok((target, options))
    }

    fn with_saved(
        &self,
        model: &Model,
        expected_sizes: &Sizes,
    ) -> Result<(Target, CompileOptions)> {
        let flags = CompileOptions { expected_sizes: expected_sizes.clone(), ..self.options()? };
        let Some((saved_target, saved)) = &model.compiled else {
            return Ok((self.choose(), flags));
        };
        let is_present = |target: &Target| target.open(&flags).is_ok();
        let target = self.requested().or_else(|| saved_target.filter(is_present));
        let target = target.unwrap_or_else(|| self.choose());
        let precision = match flags.precision {
            Precision::Original => saved.precision,
            given => given,
        };
        // A program that was saved without being compiled has nothing to disagree with.
        let hint = |what: String| {
            if saved_target.is_some() {
                tracing::warn!("the program was saved {what}");
            }
        };
        if let Some(saved_target) = saved_target.filter(|saved| *saved != target) {
            hint(format!("for the {saved_target} target; compiling it again for {target}"));
        }
        if precision != saved.precision {
            hint(format!("at {} precision; compiling it again at {precision}", saved.precision));
        }
        let quantization = match &flags.quantization {
            given if given.is_off() => saved.quantization.clone(),
            given => Quantization { ranges: saved.quantization.ranges.clone(), ..given.clone() },
        };
        if quantization != saved.quantization {
            hint("with other quantisation flags; compiling it again with these".into());
        }
        if flags.offload_copy && !saved.offload_copy {
            hint("without --enable-offload-copy; adding the copies".into());
        }
        let options = CompileOptions {
            precision,
            quantization,
            offload_copy: flags.offload_copy || saved.offload_copy,
            // These decided the choice of the saved kernels.
            expected_sizes: saved.expected_sizes.clone(),
            artifacts: saved.artifacts.clone(),
            ..flags
        };
        Ok((target, options))
    }
}

fn seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

/// Compiles, with progress on a terminal.
pub fn compile(program: Program, target: Target, options: CompileOptions) -> Result<Executable> {
    let options = CompileOptions { progress: Some(console::progress()), ..options };
    Ok(Executable::compile_owned(program, target, &options)?)
}
