//! The flags that say which model to load.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::edit::EditFlags;
use super::sizes::SizeFlags;
use super::usage::Misuse;
use crate::ir::{Builder, Program, Sizes, Type};
use crate::saved::SavedProgram;
use crate::target::{CompileOptions, Target};
use crate::{DType, Error, onnx};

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
    /// Accepted for MIGraphX's scripts: an unknown operator is still an error
    #[arg(long, hide = true)]
    skip_unknown_operators: bool,
    /// Accepted for MIGraphX's scripts: a saved program holds no device state
    #[arg(long, hide = true)]
    strip_context: bool,
    /// With `read`, apply the passes that the cpu target would. A compile always applies them
    #[arg(short = 'O', long)]
    pub optimize: bool,
    /// In program text, name each instruction's ONNX nodes
    #[arg(long)]
    pub debug_symbols: bool,
    #[command(flatten)]
    edits: EditFlags,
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
            Some(path) => {
                (onnx::load(path, &import).map_err(|error| by_suffix(path, error))?, None)
            }
            None => (matrix_product()?, None),
        };
        let sizes = self.sizes.run_sizes(&program)?;
        Ok(Model { program: self.edits.apply(program)?, sizes, compiled })
    }

    /// What reports call the model.
    pub fn name(&self) -> String {
        self.model.as_ref().map_or("--test".into(), |path| path.display().to_string())
    }

    /// Whether [`Self::to_save`] has something to save.
    pub fn is_whole_file(&self) -> bool {
        self.model.is_some() && self.edits.keeps_meaning()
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
        let (Some(path), true) = (&self.model, self.edits.keeps_meaning()) else {
            return Err(Misuse("only a whole model file can be saved: add --text".into()).into());
        };
        if SavedProgram::is_at(path) {
            return Ok(SavedProgram { target, options, ..SavedProgram::load(path)? });
        }
        let (model, import) = (onnx::self_contained(path)?, self.sizes.import_options()?);
        Ok(SavedProgram { model, import, target, options })
    }
}

/// Gives the way round for a file that is no ONNX model, and whose suffix MIGraphX would know.
fn by_suffix(path: &Path, error: Error) -> Error {
    match path.extension().and_then(|suffix| suffix.to_str()) {
        _ if !error.message().contains("ONNX model") => error,
        Some("pb") => error.help(super::usage::NO_TENSORFLOW),
        Some("json" | "py") => error.help(super::usage::NO_TEXT_PROGRAMS),
        _ => error,
    }
}

fn matrix_product() -> Result<Program> {
    let b = Builder::new();
    let left = b.parameter("a", Type::new(DType::F32, [4, 5]))?;
    let right = b.parameter("b", Type::new(DType::F32, [5, 3]))?;
    let product = b.matmul(left, right)?;
    Ok(b.finish(vec![product]).into())
}
