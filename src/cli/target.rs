//! The flags that say where and how to compile.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;
use hipwright::exec::Executable;
use hipwright::ir::{Program, Sizes};
use hipwright::target::{CompileOptions, Target};

use super::console;

#[derive(clap::Args)]
#[command(next_help_heading = "Target (by default the best one present)")]
pub struct TargetFlags {
    /// Run on an AMD or NVIDIA GPU
    #[arg(long, group = "target")]
    gpu: bool,
    /// Run on the CPU, with SIMD and threads
    #[arg(long, group = "target")]
    cpu: bool,
    /// Run on the slow reference interpreter
    #[arg(long = "ref", group = "target")]
    reference: bool,
    /// CPU threads [default: the cores that the process may use]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// Make the copies to and from the GPU a part of each run
    #[arg(long)]
    enable_offload_copy: bool,
    /// Launch GPU kernels one by one instead of replaying a graph
    #[arg(long)]
    plain_launches: bool,
    /// Keep each GPU kernel's source and code object in this folder
    #[arg(long, value_name = "DIR")]
    dump_kernels: Option<PathBuf>,
    /// Accepted for MIGraphX's scripts: there is no fast math to disable
    #[arg(long, hide = true)]
    disable_fast_math: bool,
}

impl TargetFlags {
    /// The target that was asked for, or else the best one, which is then named on stderr.
    pub fn choose(&self) -> Target {
        match self {
            Self { gpu: true, .. } => Target::Gpu,
            Self { cpu: true, .. } => Target::Cpu,
            Self { reference: true, .. } => Target::Ref,
            _ => {
                let best = Target::best();
                tracing::info!("using the {best} target; `hipwright devices` lists them all");
                best
            }
        }
    }

    pub fn options(&self, expected_sizes: Sizes) -> CompileOptions {
        CompileOptions {
            offload_copy: self.enable_offload_copy,
            threads: self.threads.map(NonZeroUsize::get),
            dump_kernels: self.dump_kernels.clone(),
            plain_launches: self.plain_launches,
            expected_sizes,
            ..CompileOptions::default()
        }
    }
}

/// Compiles, with progress on a terminal.
pub fn compile(program: &Program, target: Target, options: CompileOptions) -> Result<Executable> {
    let options = CompileOptions { progress: Some(console::progress()), ..options };
    Ok(Executable::compile(program, target, &options)?)
}
