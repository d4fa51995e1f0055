//! The flags that say which model to load.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::sizes::SizeFlags;
use super::usage::Misuse;
use crate::ir::{Builder, Program, Sizes, Type};
use crate::saved::SavedProgram;
use crate::target::{CompileOptions, Target};
use crate::{DType, check, onnx};

#[derive(clap::Args)]
pub struct ModelFlags {
    /// An ONNX file or a saved program. Put it before any flag that takes a list
    #[arg(required_unless_present = "test")]
    model: Option<PathBuf>,
    /// Use a built-in matrix product instead of a file
    #[arg(long, conflicts_with = "model")]
    test: bool,
    /// Accepted for MIGraphX's scripts: files are told apart by their contents
    #[arg(long, alias = "migraphx", hide = true)]
    onnx: bool,
    /// Drop the last N instructions
    #[arg(short = 't', long, value_name = "N")]
    trim: Option<usize>,
    /// Keep only the M instructions before the cut, with their inputs as parameters
    #[arg(short = 's', long, value_name = "M", value_parser = clap::value_parser!(u32).range(1..))]
    trim_size: Option<u32>,
    #[command(flatten)]
    pub sizes: SizeFlags,
}

pub struct Model {
    pub program: Program,
    /// The values that the flags give to sizes that are still symbolic.
    pub sizes: Sizes,
    /// What a saved program was compiled for.
    pub compiled: Option<(Option<Target>, CompileOptions)>,
}

impl ModelFlags {
    pub fn load(&self) -> Result<Model> {
        let import = self.sizes.import_options()?;
        let (program, compiled) = match &self.model {
            Some(path) if SavedProgram::is_at(path) => {
                let saved = SavedProgram::load(path)?;
                let program = saved.program().map_err(|error| error.at(path.display()))?;
                (program, Some((saved.target, saved.options)))
            }
            Some(path) => (onnx::load(path, &import)?, None),
            None => (matrix_product()?, None),
        };
        let sizes = self.sizes.run_sizes(&program)?;
        Ok(Model { program: self.trimmed(program)?, sizes, compiled })
    }

    /// Refuses to write over the ONNX file, which nothing that is written could stand in for.
    pub fn protect_from(&self, output: Option<&Path>) -> Result<(), Misuse> {
        let real = |path: Option<&Path>| path?.canonicalize().ok();
        match real(output).filter(|output| real(self.model.as_deref()).as_ref() == Some(output)) {
            Some(model) if !SavedProgram::is_at(&model) => {
                Err(Misuse(format!("-o would replace the model {}", model.display())))
            }
            _ => Ok(()),
        }
    }

    /// The model as a program to save, with the given settings.
    pub fn to_save(&self, target: Option<Target>, options: CompileOptions) -> Result<SavedProgram> {
        let (Some(path), None, None) = (&self.model, self.trim, self.trim_size) else {
            return Err(Misuse("only a whole model file can be saved: add --text".into()).into());
        };
        if SavedProgram::is_at(path) {
            return Ok(SavedProgram { target, options, ..SavedProgram::load(path)? });
        }
        let (model, import) = (onnx::self_contained(path)?, self.sizes.import_options()?);
        Ok(SavedProgram { model, import, target, options })
    }

    fn trimmed(&self, program: Program) -> Result<Program> {
        if (self.trim, self.trim_size) == (None, None) {
            return Ok(program);
        }
        let (length, trim) = (program.main.len(), self.trim.unwrap_or(0));
        if trim >= length {
            return Err(
                Misuse(format!("--trim {trim} leaves none of {length} instructions")).into()
            );
        }
        let end = length - trim;
        let start = self.trim_size.map_or(0, |size| end.saturating_sub(size as usize));
        Ok(check::excerpt(&program, start..end)?)
    }
}

fn matrix_product() -> Result<Program> {
    let b = Builder::new();
    let left = b.parameter("a", Type::new(DType::F32, [4, 5]))?;
    let right = b.parameter("b", Type::new(DType::F32, [5, 3]))?;
    let product = b.matmul(left, right)?;
    Ok(b.finish(vec![product]).into())
}
