//! `read` and `compile`.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::json;

use super::inputs::InputFlags;
use super::load::{ModelFlags, WholeFile};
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
    /// Save the program, as -o does unless another format is asked for
    #[arg(long, group = "format", requires = "output")]
    binary: bool,
    /// Print JSON
    #[arg(long, group = "format")]
    json: bool,
    /// Print the primitives as a graph in Graphviz's dot language
    #[arg(short, long, group = "format")]
    graphviz: bool,
    /// In that graph, show only the names of operations
    #[arg(long)]
    brief: bool,
    /// Write the primitives as a file that Netron draws
    #[arg(long, group = "format", requires = "output")]
    netron: bool,
}

impl OutputFlags {
    /// Where to save the program, if that is what was asked for.
    fn saves_to(&self) -> Option<&Path> {
        self.output.as_deref().filter(|_| !(self.text || self.is_json() || self.draws()))
    }

    fn is_json(&self) -> bool {
        let suffix = self.output.as_deref().and_then(Path::extension);
        self.json
            || (suffix.is_some_and(|it| it == "json")
                && !(self.text || self.binary || self.draws()))
    }

    fn draws(&self) -> bool {
        self.graphviz || self.netron
    }

    fn drawing(&self, program: &Program) -> Vec<u8> {
        match self.netron {
            true => render::netron(program).into(),
            false => render::graphviz(program, self.brief).into(),
        }
    }

    fn write(&self, out: &mut dyn Write, contents: &[u8]) -> Result<()> {
        match &self.output {
            Some(path) => Ok(file::replace(path, |file| file.write_all(contents))?),
            None => Ok(out.write_all(contents)?),
        }
    }
}

fn text_of(program: &dyn std::fmt::Display, model: &ModelFlags) -> Vec<u8> {
    if model.debug_symbols { format!("{program:#}") } else { program.to_string() }.into()
}

#[derive(clap::Args)]
pub struct Read {
    #[command(flatten)]
    output: OutputFlags,
    /// Show the program as it is after this pass
    #[arg(long, value_name = "PASS")]
    stop_after: Option<String>,
    #[command(flatten)]
    model: ModelFlags,
}

impl Read {
    pub fn execute(&self, out: &mut dyn Write) -> Result<()> {
        self.model.protect_from(self.output.output.as_deref())?;
        let model = self.model.load()?;
        let is_saveable =
            self.output.binary || (model.whole.is_some() && self.stop_after.is_none());
        if let Some(path) = self.output.saves_to().filter(|_| is_saveable) {
            return WholeFile::save(model.whole, model.compiled.unwrap_or_default(), path);
        }
        let mut program = model.program;
        if self.model.optimize || self.stop_after.is_some() {
            program.main = self.optimized(&program)?;
        }
        let contents = match (self.output.draws(), self.output.is_json()) {
            (true, _) => self.output.drawing(&program),
            (_, true) => format!("{:#}\n", render::program_json(&program)).into(),
            _ => text_of(&program, &self.model),
        };
        self.output.write(out, &contents)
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
        if self.output.draws() {
            let main =
                passes::optimize(&model.program.main, &*target.open(&options)?, &mut |_, _| {})?;
            return self
                .output
                .write(out, &self.output.drawing(&Program { main, ..model.program }));
        }
        let is_pending = model.program.pending.is_some();
        let executable = target::compile(model.program, target, options.clone())?;
        if let Some(path) = self.output.saves_to() {
            if is_pending && target == Target::Gpu {
                tracing::warn!(
                    "the model's structure depends on its inputs, so runs will need a compiler"
                );
            }
            return WholeFile::save(model.whole, (Some(target), options), path);
        }
        let text = match self.output.is_json() {
            true => {
                let steps: Vec<_> = executable.steps().iter().map(render::step_json).collect();
                format!("{:#}\n", json!({ "target": target.to_string(), "steps": steps })).into()
            }
            false => text_of(&executable, &self.model),
        };
        self.output.write(out, &text)
    }
}
