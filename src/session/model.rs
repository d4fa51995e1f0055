//! A model through all its life: read, given options, compiled, run and saved.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;

use super::{Interface, Session};
use crate::exec::{Executable, ParameterMap, calibrate};
use crate::ir::Program;
use crate::onnx::{ImportOptions, ModelFile};
use crate::saved::SavedProgram;
use crate::target::{CompileOptions, EightBit, Target};
use crate::{Error, Result, logging};

/// An ONNX model or a saved program. Its weights are in memory once: as imported, or as compiled.
#[derive(Clone)]
pub struct Model {
    file: ModelFile,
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
        Self::new(ModelFile::open(path)?, folder, import).map_err(|error| error.at(path.display()))
    }

    /// As [`Self::open`], with any external data in `folder`.
    pub fn from_bytes(bytes: Bytes, folder: Option<&Path>, import: ImportOptions) -> Result<Self> {
        Self::new(bytes.into(), folder, import)
    }

    fn new(mut file: ModelFile, folder: Option<&Path>, import: ImportOptions) -> Result<Self> {
        if let Some(folder) = folder {
            file = file.with_data_in(folder);
        }
        let unsaved =
            |model| SavedProgram { model, import, target: None, options: Default::default() };
        let saved = SavedProgram::within(&file)?.unwrap_or_else(|| unsaved(file));
        let program = saved.program()?;
        let (interface, state) = (Interface::of(&program).into(), State::Imported(program.into()));
        let SavedProgram { model: file, import, target, options } = saved;
        Ok(Self { file, import, interface, state, target, options })
    }

    pub fn interface(&self) -> &Interface {
        &self.interface
    }

    /// The model as it was imported.
    pub fn program(&self) -> Result<Program> {
        match &self.state {
            State::Imported(program) => Ok((**program).clone()),
            _ => self.file.import(&self.import),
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
        self.session()
            .is_ok_and(|it| it.device().is_some() && !it.executable().is_offload_copy_set())
    }

    pub fn to_saved(&self) -> SavedProgram {
        SavedProgram {
            model: self.file.clone(),
            import: self.import.clone(),
            target: self.target,
            options: self.options.clone(),
        }
    }
}

impl fmt::Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.state {
            State::Compiled(session) => session.executable().fmt(f),
            _ => self.program().map_or_else(|error| error.to_string(), |it| it.to_string()).fmt(f),
        }
    }
}
