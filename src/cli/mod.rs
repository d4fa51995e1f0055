//! The command line, which the binary and the Python package share.

mod console;
mod devices;
mod edit;
mod emit;
mod environment;
mod figures;
mod gemm;
mod inputs;
mod lists;
mod load;
mod perf;
mod primitives;
mod quantization;
mod render;
mod report;
mod run;
mod sizes;
mod target;
mod test;
mod timeline;
mod tune;
mod usage;
mod verify;

use std::ffi::OsString;
use std::io::Write;
use std::panic;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use crate::error::contain_panic;
use console::Stdout;

/// Compile ONNX models to fused GPU and CPU kernels, then run, time and check them.
#[derive(Parser)]
#[command(
    version,
    disable_version_flag = true,
    arg_required_else_help = true,
    subcommand_precedence_over_arg = true
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print the version
    #[arg(short = 'v', short_alias = 'V', long, action = clap::ArgAction::Version)]
    version: (),
    #[command(flatten)]
    log: console::LogFlags,
}

#[derive(Subcommand)]
enum Command {
    /// Run a model once, and summarise or save its outputs
    Run(run::Run),
    /// Print the mean time of a run
    Time(run::Time),
    /// Report where the time goes, kernel by kernel
    Perf(perf::Perf),
    /// Run a model once, kernel by kernel, and print when each ran
    Roctx(run::Ranges),
    /// Compare a target's results with the reference interpreter's
    Verify(verify::Verify),
    /// Run ONNX test-data folders against their expected outputs
    Test(test::Test),
    /// Compile a model, and print or save the result
    Compile(emit::Compile),
    /// Print a model as a program of primitives
    Read(emit::Read),
    /// List a model's parameters with their types and shapes
    Params(load::ModelFlags),
    /// Check and time GEMMs and other contractions, or a rocblas-bench or hipblaslt-bench line
    Gemm(Box<gemm::Gemm>),
    /// Search for a model's or a file's fastest kernels, and write or show override files
    Tune(tune::Tune),
    /// List the devices with their properties, and what each target lacks on this machine
    Devices {
        /// Run every kernel family on each GPU against the reference, and print a report
        #[arg(long)]
        check: bool,
        /// Check the wgpu target, on its first adapter
        #[arg(long, requires = "check")]
        wgpu: bool,
        /// Print the list as JSON
        #[arg(long, conflicts_with = "check")]
        json: bool,
    },
    /// List the primitives, or show one's attributes
    Op(primitives::Primitives),
    /// List the ONNX operators that can be imported
    Onnx {
        /// Print the list, as is done without this flag too
        #[arg(short, long)]
        list: bool,
    },
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

impl Command {
    fn execute(self, out: &mut dyn Write) -> Result<()> {
        match self {
            Self::Run(command) => command.execute(out)?,
            Self::Time(command) => command.execute(out)?,
            Self::Perf(command) => command.execute(out)?,
            Self::Roctx(command) => command.execute(out)?,
            Self::Op(command) => command.execute(out)?,
            Self::Verify(command) => command.execute(out)?,
            Self::Test(command) => command.execute(out)?,
            Self::Compile(command) => command.execute(out)?,
            Self::Read(command) => command.execute(out)?,
            Self::Gemm(command) => command.execute(out)?,
            Self::Tune(command) => command.execute(out)?,
            Self::Params(model) => {
                for (_, name, ty) in model.load()?.program.main.parameters() {
                    writeln!(out, "{}: {ty}", name.escape_debug())?;
                }
            }
            Self::Devices { check: true, wgpu, .. } => devices::check(out, wgpu)?,
            Self::Devices { json: true, .. } => devices::list_as_json(out)?,
            Self::Devices { .. } => devices::list(out)?,
            Self::Onnx { list: _ } => writeln!(out, "{}", crate::onnx::operators().join("\n"))?,
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "hipwright", &mut script);
                out.write_all(&script)?;
            }
        }
        Ok(out.flush()?)
    }
}

/// Serves as a process's `main`: it sets the logger and the panic hook, and gives the exit status.
pub fn main(arguments: Vec<OsString>) -> u8 {
    let Ok(arguments) = gemm::expand(arguments).inspect_err(console::report) else { return 1 };
    let cli =
        Cli::try_parse_from(arguments).unwrap_or_else(|error| usage::with_advice(error).exit());
    panic::set_hook(Box::new(|fault| tracing::error!("{fault}")));
    let outcome = cli.log.start().and_then(|()| contain_panic(|| cli.command.execute(&mut Stdout)));
    environment::warn_of_unused();
    let Err(error) = outcome else { return 0 };
    console::report(&error);
    if error.is::<usage::Misuse>() { 2 } else { 1 }
}
