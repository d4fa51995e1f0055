//! A model through all its life: read, given options, compiled, run and saved.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;

use super::{Interface, Session};
use crate::exec::{Executable, ParameterMap, calibrate};
use crate::file::Held;
use crate::ir::Program;
use crate::onnx::{self, ImportOptions};
use crate::saved::SavedProgram;
use crate::target::{CompileOptions, EightBit, Target};
use crate::{Error, Result, logging};

/// An ONNX model or a saved program. Its weights are in memory once: as imported, or as compiled.
#[derive(Clone)]
pub struct Model {
    /// The ONNX model's bytes.
    source: Held,
    /// The file beside which its external data lies.
    path: Option<PathBuf>,
    import: ImportOptions,
    interface: Arc<Interface>,
    state: State,
    /// The target that it was last compiled for, here or before it was saved.
    pub target: Option<Target>,
    /// They take effect at the next compile.
    pub options: CompileOptions,
}

#[derive(Clone)]
enum State {
    Imported(Box<Program>),
    /// A compile took the weights and failed.
    Spent,
    Compiled(Arc<Session>),
}

impl Model {
    /// Reads an ONNX file with `import`, or a saved program with the options that it holds.
    pub fn open(path: &Path, import: ImportOptions) -> Result<Self> {
        Self::open_with_data(path, None, import)
    }

    /// As [`Self::open`], with any external data in `folder` instead of beside the file.
    pub fn open_with_data(
        path: &Path,
        folder: Option<&Path>,
        import: ImportOptions,
    ) -> Result<Self> {
        let anchor = folder.map_or(path.into(), in_folder);
        Self::new(Held::open(path)?, Some(&anchor), import)
            .map_err(|error| error.at(path.display()))
    }

    /// As [`Self::open`], with any external data in `folder`.
    pub fn from_bytes(bytes: Bytes, folder: Option<&Path>, import: ImportOptions) -> Result<Self> {
        Self::new(bytes.into(), folder.map(in_folder).as_deref(), import)
    }

    fn new(held: Held, path: Option<&Path>, import: ImportOptions) -> Result<Self> {
        let bytes = held.read()?;
        let (source, path, import, target, options) = if SavedProgram::is_in(&bytes) {
            let SavedProgram { model, import, target, options } =
                SavedProgram::from_bytes(bytes.clone())?;
            (held.part(&bytes, &model), None, import, target, options)
        } else {
            let path = path.and_then(|path| std::path::absolute(path).ok());
            (held, path, import, None, CompileOptions::default())
        };
        drop(bytes);
        let program = onnx::import(source.clone(), path.as_deref(), &import)?;
        let (interface, state) = (Interface::of(&program).into(), State::Imported(program.into()));
        Ok(Self { source, path, import, interface, state, target, options })
    }

    pub fn interface(&self) -> &Interface {
        &self.interface
    }

    /// The model as it was imported.
    pub fn program(&self) -> Result<Program> {
        match &self.state {
            State::Imported(program) => Ok((**program).clone()),
            _ => onnx::import(self.source.clone(), self.path.as_deref(), &self.import),
        }
    }

    pub fn compile(&mut self, target: Target) -> Result<Arc<Session>> {
        let program = self.program()?;
        // The target frees each weight once it has its own copy, unless we still hold it.
        if let State::Imported(_) = self.state {
            self.state = State::Spent;
        }
        // Only the gpu target has buffers that a caller can pass.
        let offload_copy = self.options.offload_copy || target != Target::Gpu;
        let progress = self.options.progress.clone().or_else(|| Some(logging::progress()));
        let options = CompileOptions { offload_copy, progress, ..self.options.clone() };
        let executable = Executable::compile_owned(program, target, &options)?;
        let session = Arc::new(Session::new(executable, options.device));
        (self.target, self.state) = (Some(target), State::Compiled(session.clone()));
        Ok(session)
    }

    /// Makes a program that was compiled when it was saved ready to run. If its target is absent
    /// here, the best one present stands in.
    pub fn restore(&mut self) -> Result<()> {
        let Some(mut target) = self.target else { return Ok(()) };
        if let Err(absent) = target.open(&self.options)
            && self.options.device == 0
        {
            let best = Target::best();
            tracing::warn!("the program was saved for {target}; using {best}, as {absent}");
            target = best;
        }
        self.compile(target).map(drop)
    }

    pub fn session(&self) -> Result<&Arc<Session>> {
        match &self.state {
            State::Compiled(session) => Ok(session),
            _ => Err(Error::invalid_input("the program is not compiled").help("compile it first")),
        }
    }

    /// The options, for a change that a compiled program would not notice.
    pub fn options_before_compiling(&mut self) -> Result<&mut CompileOptions> {
        match self.state {
            State::Compiled(_) => {
                Err(Error::invalid_input("the program is compiled already")
                    .help("quantise it first"))
            }
            _ => Ok(&mut self.options),
        }
    }

    /// Makes the next compile do its layers in 8 bits. `target` runs the calibration batches;
    /// without any, each run measures its own scales.
    pub fn quantize(
        &mut self,
        format: EightBit,
        target: Target,
        batches: Vec<ParameterMap>,
    ) -> Result<()> {
        self.options_before_compiling()?;
        if !batches.is_empty() {
            let batches = batches.into_iter().map(Ok);
            let ranges = calibrate(&self.program()?, target, &self.options, batches)?;
            self.options.quantization.ranges = ranges.into();
        }
        self.options.quantization.layers = Some(format);
        Ok(())
    }

    /// Whether runs take and give device buffers.
    pub fn takes_device_buffers(&self) -> bool {
        self.session().is_ok() && self.target == Some(Target::Gpu) && !self.options.offload_copy
    }

    pub fn to_saved(&self) -> Result<SavedProgram> {
        Ok(SavedProgram {
            model: onnx::with_data_inside(self.source.read()?, self.path.as_deref())?,
            import: self.import.clone(),
            target: self.target,
            options: self.options.clone(),
        })
    }
}

/// The importer looks for external data beside a file, which need not exist.
fn in_folder(folder: &Path) -> PathBuf {
    folder.join("model.onnx")
}

impl fmt::Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.state {
            State::Compiled(session) => session.executable().fmt(f),
            _ => self.program().map_or_else(|error| error.to_string(), |it| it.to_string()).fmt(f),
        }
    }
}
