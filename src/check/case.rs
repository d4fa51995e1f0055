//! ONNX test-data folders: a model, and numbered sets of inputs and expected outputs.

use std::fs;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::{Tolerance, require_close};
use crate::exec::{Context, Executable, ParameterMap, fill_param_map};
use crate::file::entries;
use crate::ir::Port;
use crate::onnx::{self, ImportOptions};
use crate::target::{CompileOptions, Target};
use crate::{DType, Error, ErrorKind, Result, Tensor};

pub struct TestCase {
    pub model: PathBuf,
    pub data_sets: Vec<PathBuf>,
    /// From the folder's `data.json`, if it has one.
    pub tolerance: Tolerance,
}

impl TestCase {
    pub fn open(folder: &Path) -> Result<Self> {
        const LAYOUT: &str = "a case is a folder with model.onnx and test_data_set_0; \
            `hipwright verify` checks a model that has no expected outputs";
        let entries = entries(folder).map_err(|error| error.help(LAYOUT))?;
        let model =
            model_among(&entries).ok_or_else(|| Error::io(folder, "no model.onnx").help(LAYOUT))?;
        let data_sets: Vec<_> =
            numbered(&entries, "test_data_set", "").into_iter().map(|(_, path)| path).collect();
        if data_sets.is_empty() {
            return Err(Error::io(folder, "no test_data_set_N folder").help(LAYOUT));
        }
        let settings = folder.join("data.json");
        let tolerance = match entries.contains(&settings) {
            true => {
                let text = fs::read(&settings).map_err(|cause| Error::io(&settings, cause))?;
                serde_json::from_slice(&text).map_err(|cause| Error::io(&settings, cause))?
            }
            false => Tolerance::default(),
        };
        Ok(Self { model: model.clone(), data_sets, tolerance })
    }

    /// Compiles the model once, and checks every data set on it in order.
    pub fn run(&self, target: Target, options: &CompileOptions) -> Result<()> {
        self.check(&self.compile(target, options)?)
    }

    /// As [`Self::run`], and then the mean time of `runs` queued runs of the last data set: the best
    /// of five such means. Threads take turns to compile, which times kernels too, and to be timed.
    pub fn time(
        &self,
        target: Target,
        options: &CompileOptions,
        runs: NonZeroU32,
    ) -> Result<Duration> {
        static TURN: Mutex<()> = Mutex::new(());
        let executable = {
            let _turn = TURN.lock();
            self.compile(target, options)?
        };
        let mut context = executable.context()?;
        let inputs = self.check_in(&executable, &mut context)?;
        let (_turn, mut best) = (TURN.lock(), Duration::MAX);
        for _ in 0..5 {
            let began = Instant::now();
            (0..runs.get()).try_for_each(|_| context.enqueue(&inputs).map(drop))?;
            context.wait()?;
            best = best.min(began.elapsed() / runs.get());
        }
        Ok(best)
    }

    fn compile(&self, target: Target, options: &CompileOptions) -> Result<Executable> {
        let program = onnx::load(&self.model, &ImportOptions::default())?;
        Executable::compile_owned(program, target, options)
    }

    /// Checks every data set, in order, on a program that was compiled from the model.
    pub fn check(&self, executable: &Executable) -> Result<()> {
        self.check_in(executable, &mut executable.context()?).map(drop)
    }

    /// Gives the last data set's inputs.
    fn check_in(&self, executable: &Executable, context: &mut Context) -> Result<ParameterMap> {
        self.data_sets.iter().try_fold(ParameterMap::new(), |_, data| {
            let name = data.file_name().unwrap_or_default().display();
            self.check_data_set(data, executable, context).map_err(|error| error.at(name))
        })
    }

    /// As in ONNX's own runner, bfloat16 gets two units in its last place: 1e-3 is less than one.
    fn tolerance_for(&self, expected: &Tensor) -> Tolerance {
        let least = if expected.dtype() == DType::BF16 { 2f64.powi(-6) } else { 0.0 };
        Tolerance { rtol: self.tolerance.rtol.max(least), ..self.tolerance }
    }

    fn check_data_set(
        &self,
        data: &Path,
        executable: &Executable,
        context: &mut Context,
    ) -> Result<ParameterMap> {
        let ports = executable.ports();
        let inputs = read_numbered(data, "input", &ports.inputs)?;
        let expected = read_numbered(data, "output", &ports.outputs)?;
        for (side, files, needed) in [
            ("input", inputs.len(), ports.inputs.len()),
            ("output", expected.len(), ports.outputs.len()),
        ] {
            if files != needed {
                let message = format!("{files} {side}_N.pb files for {needed} {side}s");
                return Err(Error::invalid_input(message));
            }
        }
        let mut map: ParameterMap =
            inputs.into_iter().flatten().map(|(name, tensor)| (name, tensor.into())).collect();
        fill_param_map(&mut map, executable)?;
        let mut results = context.run(&map)?.into_iter();
        for (port, expected) in context.executable().ports().outputs.iter().zip(expected) {
            let mismatch = |name: &str, why| {
                Error::new(ErrorKind::Mismatch, format!("output {name:?}: {why}"))
            };
            if port.tensors != expected.len() {
                let why = format!("expected {} tensors, found {}", expected.len(), port.tensors);
                return Err(mismatch(&port.name, why));
            }
            for ((name, expected), found) in expected.iter().zip(&mut results) {
                require_close(expected, &found.to_host()?, self.tolerance_for(expected))
                    .map_err(|why| mismatch(name, why))?;
            }
        }
        Ok(map)
    }
}

/// Checks one test-data folder on a target.
pub fn run_folder(folder: &Path, target: Target, options: &CompileOptions) -> Result<()> {
    TestCase::open(folder)?.run(target, options)
}

/// The cases directly inside a folder; or, if it is a case or holds none, the folder itself.
pub fn find_cases(folder: &Path) -> Vec<PathBuf> {
    let is_case = |folder: &Path| {
        entries(folder).is_ok_and(|found| !numbered(&found, "test_data_set", "").is_empty())
    };
    let mut inside = entries(folder).unwrap_or_default();
    inside.retain(|path| is_case(path) || path.join("model.onnx").exists());
    if inside.is_empty() || is_case(folder) { vec![folder.into()] } else { inside }
}

/// Reads `PREFIX_0.pb`, `PREFIX_1.pb` and so on, as the named tensors of one port each. A gap in
/// the numbers, or a file past the last port, is an error.
pub fn read_numbered(
    folder: &Path,
    prefix: &str,
    ports: &[Port],
) -> Result<Vec<Vec<(String, Tensor)>>> {
    let files = numbered(&entries(folder)?, prefix, ".pb");
    if files.len() > ports.len() {
        let counts = format!("{} {prefix}_N.pb files for {} {prefix}s", files.len(), ports.len());
        return Err(Error::io(folder, counts));
    }
    let read = |(position, (number, path)): (usize, (usize, PathBuf))| match position == number {
        true => onnx::read_port(&path, &ports[position]),
        false => Err(Error::io(folder, format!("{prefix}_{position}.pb is missing"))),
    };
    files.into_iter().enumerate().map(read).collect()
}

/// `model.onnx`, or else the only ONNX file, as in the ONNX model zoo's archives.
fn model_among(entries: &[PathBuf]) -> Option<&PathBuf> {
    let models: Vec<_> =
        entries.iter().filter(|it| it.extension() == Some("onnx".as_ref())).collect();
    match models[..] {
        [only] => Some(only),
        _ => models.into_iter().find(|path| path.ends_with("model.onnx")),
    }
}

/// The entries named `PREFIX_N` and then `suffix`, in the order of their numbers.
fn numbered(entries: &[PathBuf], prefix: &str, suffix: &str) -> Vec<(usize, PathBuf)> {
    let number = |path: &PathBuf| {
        let name = path.file_name()?.to_str()?;
        name.strip_prefix(prefix)?.strip_prefix('_')?.strip_suffix(suffix)?.parse().ok()
    };
    let mut found: Vec<_> =
        entries.iter().filter_map(|it| Some((number(it)?, it.clone()))).collect();
    found.sort();
    found
}
