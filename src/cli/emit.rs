//! `read` and `compile`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;

use super::inputs::InputFlags;
use super::load::ModelFlags;
use super::render;
use super::target::{self, TargetFlags};
use super::usage::Misuse;
use crate::ir::{Module, Program};
use crate::target::{CompileOptions, Target};
use crate::{file, passes};

#[derive(clap::Args)]
struct OutputFlags {
    /// Write to this file instead of standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Print program text, as is the default on standard output
    #[arg(long, group = "format")]
    text: bool,
    /// Print JSON
    #[arg(long, group = "format")]
    json: bool,
    /// In program text, name each instruction's ONNX nodes
    #[arg(long)]
    debug_symbols: bool,
}

impl OutputFlags {
    fn write(&self, out: &mut dyn Write, text: &str) -> Result<()> {
        match &self.output {
            Some(path) => Ok(file::replace(path, |file| file.write_all(text.as_bytes()))?),
            None => Ok(out.write_all(text.as_bytes())?),
        }
    }

    fn text_of(&self, program: &dyn std::fmt::Display) -> String {
        if self.debug_symbols { format!("{program:#}") } else { program.to_string() }
    }
}

#[derive(clap::Args)]
pub struct Read {
    #[command(flatten)]
    output: OutputFlags,
    /// Print a graph in Graphviz's dot language
    #[arg(short, long, group = "format")]
    graphviz: bool,
    /// In that graph, show only the names of operations
    #[arg(long, requires = "graphviz")]
    brief: bool,
    /// Apply the passes that the cpu target would
    #[arg(short = 'O', long)]
    optimize: bool,
    /// Show the program as it is after this pass
    #[arg(long, value_name = "PASS", requires = "optimize")]
    stop_after: Option<String>,
    #[command(flatten)]
    model: ModelFlags,
}

impl Read {
    pub fn execute(&self, out: &mut dyn Write) -> Result<()> {
        self.model.protect_from(self.output.output.as_deref())?;
        let mut program = self.model.load()?.program;
        if self.optimize {
            program.main = self.optimized(&program)?;
        }
        let text = match (self.graphviz, self.output.json) {
            (true, _) => render::graphviz(&program, self.brief),
            (_, true) => format!("{:#}\n", render::program_json(&program)),
            _ => self.output.text_of(&program),
        };
        self.output.write(out, &text)
    }

    fn optimized(&self, program: &Program) -> Result<Module> {
        let backend = Target::Cpu.open(&CompileOptions::default())?;
        let (mut names, mut wanted) = (Vec::new(), None);
        let last = passes::optimize(&program.main, &*backend, &mut |name, module| {
            names.push(name.to_owned());
            if wanted.is_none() && self.stop_after.as_deref() == Some(name) {
                wanted = Some(module.clone());
            }
        })?;
        let Some(name) = &self.stop_after else { return Ok(last) };
        let unknown =
            || Misuse(format!("--stop-after {name}: the passes are {}", names.join(", ")));
        Ok(wanted.ok_or_else(unknown)?)
    }
}

#[derive(clap::Args)]
pub struct Compile {
    #[command(flatten)]
    output: OutputFlags,
    /// Save the program, as -o does unless another format is asked for
    #[arg(long, group = "format", requires = "output")]
    binary: bool,
    /// Compile for this GPU architecture, such as gfx942 or sm_90a, with no GPU present
    #[arg(long, conflicts_with_all = ["wgpu", "cpu", "reference"])]
    arch: Option<String>,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    target: TargetFlags,
    #[command(flatten)]
    inputs: InputFlags,
}

impl Compile {
    pub fn execute(mut self, out: &mut dyn Write) -> Result<()> {
        self.model.protect_from(self.output.output.as_deref())?;
        self.target.gpu |= self.arch.is_some();
        let model = self.model.load()?;
        let (target, options) = self.target.settings(&model, &self.inputs.given(&model)?.sizes)?;
        let options = CompileOptions { arch: self.arch.clone(), ..options };
        let is_pending = model.program.pending.is_some();
        let executable = target::compile(model.program, target, options.clone())?;
        if let OutputFlags { output: Some(path), text: false, json: false, .. } = &self.output {
            if is_pending && target == Target::Gpu {
                tracing::warn!(
                    "the model's structure depends on its inputs, so runs will need a compiler"
                );
            }
            return Ok(self.model.to_save(Some(target), options)?.save(path)?);
        }
        let text = match self.output.json {
            true => {
                let steps: Vec<_> = executable.steps().iter().map(render::step_json).collect();
                format!("{:#}\n", json!({ "target": target.to_string(), "steps": steps }))
            }
            false => self.output.text_of(&executable),
        };
        self.output.write(out, &text)
    }
}
