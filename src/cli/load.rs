//! The flags that say which model to load.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::edit::EditFlags;
use super::sizes::SizeFlags;
use super::usage::Misuse;
use crate::ir::{Builder, Program, Sizes, Type};
use crate::onnx::{ImportOptions, ModelFile};
use crate::saved::SavedProgram;
use crate::target::{CompileOptions, Target};
use crate::{DType, Error};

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
    /// What to save, unless the program is built in or has been edited.
    pub whole: Option<WholeFile>,
}

pub struct WholeFile(ModelFile, ImportOptions);

impl WholeFile {
    pub fn save(
        whole: Option<Self>,
        (target, options): (Option<Target>, CompileOptions),
        path: &Path,
    ) -> Result<()> {
        let edited = || Misuse("only a whole model file can be saved: add --text".into());
        let Self(model, import) = whole.ok_or_else(edited)?;
        Ok(SavedProgram { model, import, target, options }.save(path)?)
    }
}

impl ModelFlags {
    pub fn load(&self) -> Result<Model> {
        let import = self.sizes.import_options()?;
        let (program, compiled, whole) = match &self.model {
            Some(path) => {
                let (file, located) =
                    (ModelFile::open(path)?, |error: Error| error.at(path.display()));
                let (file, import, compiled) = match SavedProgram::within(&file).map_err(located)? {
                    Some(saved) => (saved.model, saved.import, Some((saved.target, saved.options))),
                    None => (file, import, None),
                };
                let program =
                    file.import(&import).map_err(|error| by_suffix(path, located(error)))?;
                (program, compiled, self.edits.keeps_meaning().then_some(WholeFile(file, import)))
            }
            None => (matrix_product()?, None, None),
        };
        let sizes = self.sizes.run_sizes(&program)?;
        if compiled.is_some() {
            self.sizes.warn_of_unused(&program)?;
        }
        Ok(Model { program: self.edits.apply(program)?, sizes, compiled, whole })
    }

    /// What reports call the model.
    pub fn name(&self) -> String {
        self.model.as_ref().map_or("--test".into(), |path| path.display().to_string())
    }

    /// Refuses to write over the ONNX file, which nothing that is written could stand in for.
    pub fn protect_from(&self, output: Option<&Path>) -> Result<(), Misuse> {
        let real = |path: Option<&Path>| path?.canonicalize().ok();
        match real(output).filter(|output| real(self.model.as_deref()).as_ref() == Some(output)) {
            Some(model) if SavedProgram::load(&model).is_err() => {
                Err(Misuse(format!("-o would replace the model {}", model.display())))
            }
            _ => Ok(()),
        }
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
