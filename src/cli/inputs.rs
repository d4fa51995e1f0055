//! The flags that supply inputs. Whatever they leave out is generated.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::lists;
use super::load::Model;
use super::usage::Misuse;
use crate::inputs::{self, Generator};
use crate::ir::{Pending, Program, Sizes};
use crate::tensor::{msgpack, npy};
use crate::{Error, Tensor, check, file, onnx};

#[derive(clap::Args)]
#[command(next_help_heading = "Inputs (those not given are generated)")]
pub struct InputFlags {
    /// Read one input from a .npy or TensorProto .pb file
    #[arg(long, value_name = "NAME=FILE")]
    input: Vec<String>,
    /// Read NAME.npy files, or input_0.pb, input_1.pb and so on as in ONNX test data
    #[arg(long, value_name = "DIR")]
    inputs: Option<PathBuf>,
    /// Read inputs from the files that `argument.save` writes, or from those above: @x x.msgpack
    #[arg(long, num_args = 1.., value_name = "@NAME FILE")]
    load_arg: Vec<String>,
    /// Fill these inputs with zeros
    #[arg(long, num_args = 1.., value_name = "NAME")]
    fill0: Vec<String>,
    /// Fill these inputs with ones
    #[arg(long, num_args = 1.., value_name = "NAME")]
    fill1: Vec<String>,
}

/// Parameters' values in host memory, and the sizes that go with them.
pub struct Inputs {
    pub tensors: HashMap<String, Tensor>,
    pub sizes: Sizes,
}

impl InputFlags {
    /// A value for every parameter.
    pub fn gather(&self, model: &Model) -> Result<Inputs> {
        let (program, generators) = (&model.program, Generator::for_program(&model.program));
        let Inputs { mut tensors, mut sizes } = self.given(model)?;
        if program.pending == Some(Pending::Inputs) && tensors.is_empty() {
            tracing::warn!(
                "the model leaves its inputs' structure open: give --inputs or --input-dim"
            );
        }
        for symbol in inputs::unknown_sizes(&generators, &sizes) {
            let size = inputs::default_size(program, &symbol);
            tracing::info!("running with {symbol} = {size}; --input-dim or --batch sets it");
            sizes.insert(symbol, size.try_into().unwrap_or(i64::MAX));
        }
        for (flag, names, value) in [("--fill0", &self.fill0, 0.0), ("--fill1", &self.fill1, 1.0)] {
            for name in names {
                let generator = generators.iter().find(|generator| generator.name() == name);
                let generator = generator.ok_or_else(|| unknown_input(flag, name, program))?;
                tensors.insert(name.clone(), generator.constant(&sizes, value)?);
            }
        }
        for generator in &generators {
            if !tensors.contains_key(generator.name()) {
                tensors.insert(generator.name().into(), generator.generate(&sizes)?);
            }
        }
        Ok(Inputs { tensors, sizes })
    }

    /// Only the inputs from files, and the sizes that they and the flags give.
    pub fn given(&self, model: &Model) -> Result<Inputs> {
        let (tensors, mut sizes) = (self.read(&model.program)?, model.sizes.clone());
        let generators = Generator::for_program(&model.program);
        sizes.extend(inputs::sizes_from_shapes(&generators, |name| {
            Some(tensors.get(name)?.shape())
        }));
        for (symbol, range) in &model.program.ranges {
            if let [only] = range.optimals[..] {
                sizes.entry(symbol.clone()).or_insert(only.try_into().unwrap_or(i64::MAX));
            }
        }
        Ok(Inputs { tensors, sizes })
    }

    fn read(&self, program: &Program) -> Result<HashMap<String, Tensor>> {
        let names = || program.main.parameters().map(|(_, name, _)| name);
        let mut tensors = HashMap::new();
        if let Some(folder) = &self.inputs {
            tensors = read_folder(folder, program)?;
        }
        for word in &self.input {
            // A name and a path may both hold `=`, so the model's names decide where to split.
            let splits = names()
                .filter_map(|name| Some((name, word.strip_prefix(name)?.strip_prefix('=')?)));
            let (name, path) =
                splits.max_by_key(|(name, _)| name.len()).ok_or_else(|| {
                    match word.split_once('=') {
                        Some((name, _)) => unknown_input("--input", name, program),
                        None => Misuse(format!(
                            "--input {word}: write NAME=FILE, with a name from {:?}",
                            Vec::from_iter(names())
                        )),
                    }
                })?;
            tensors.insert(name.into(), read_file(Path::new(path))?);
        }
        let one_file = |words: &[String]| match words {
            [path] => Ok(PathBuf::from(path)),
            _ => Err("give one file".into()),
        };
        for (name, path) in lists::named("--load-arg", &self.load_arg, one_file)? {
            if !names().any(|known| known == name) {
                return Err(unknown_input("--load-arg", &name, program).into());
            }
            let is_plain = path.extension().is_some_and(|it| it == "npy" || it == "pb");
            tensors.insert(name, if is_plain { read_file(&path) } else { msgpack::read(&path) }?);
        }
        Ok(tensors)
    }
}

pub const FOLDER_LAYOUT: &str =
    "give each input as NAME.npy, or all as input_0.pb, input_1.pb and so on";

/// The inputs that a folder has files for.
pub fn read_folder(folder: &Path, program: &Program) -> crate::Result<HashMap<String, Tensor>> {
    let numbered = check::read_numbered(folder, "input", &program.ports.inputs)?;
    let has_numbered = !numbered.is_empty();
    let mut tensors: HashMap<_, _> = numbered.into_iter().flatten().collect();
    // A name never becomes a path, since it may hold `/` or `..`.
    let mut strays = Vec::new();
    for path in file::entries(folder)? {
        let stem = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".npy"));
        match program.main.parameters().find(|it| Some(it.1) == stem) {
            Some((_, name, _)) => _ = tensors.insert(name.into(), npy::read(&path)?),
            None => strays.extend(stem.map(|stem| format!("{stem}.npy"))),
        }
    }
    if !has_numbered && tensors.is_empty() && !program.ports.inputs.is_empty() {
        return Err(Error::io(folder, "there is no data for any input").help(FOLDER_LAYOUT));
    }
    let names = program.main.parameters().map(|(_, name, _)| name);
    let missing = Vec::from_iter(names.filter(|&name| !tensors.contains_key(name)));
    if !missing.is_empty() && !strays.is_empty() {
        tracing::warn!(
            "{} has no file for {missing:?}, and no input is named as {strays:?}",
            folder.display()
        );
    }
    Ok(tensors)
}

fn read_file(path: &Path) -> crate::Result<Tensor> {
    match path.extension().and_then(|extension| extension.to_str()) {
        Some("npy") => npy::read(path),
        Some("pb") => onnx::read_tensor(path),
        _ => Err(Error::io(path, "an input file's name ends in .npy or .pb")
            .help("write it with `numpy.save` or `onnx.save_tensor`")),
    }
}

fn unknown_input(flag: &str, name: &str, program: &Program) -> Misuse {
    let known: Vec<_> = program.main.parameters().map(|(_, name, _)| name).collect();
    Misuse(format!("{flag}: the model has no input {name:?}; its inputs are {known:?}"))
}
