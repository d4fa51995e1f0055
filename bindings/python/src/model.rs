//! A model before it is compiled, and the settings that are saved with it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use hipwright::exec::Executable;
use hipwright::ir::{Program, SizeRange};
use hipwright::onnx::{self, Bytes, Extent, ImportOptions};
use hipwright::saved::SavedProgram;
use hipwright::target::{CompileOptions, Precision, Target};
use pyo3::prelude::*;

use crate::compiled::Compiled;
use crate::convert::{HipwrightError, NumPy, Signature, named, raise};

#[pyclass(module = "hipwright._native")]
pub struct Model {
    saved: SavedProgram,
    program: Arc<Program>,
    /// Whether it came from a saved program, whose target is then a default.
    #[pyo3(get)]
    was_saved: bool,
}

#[derive(FromPyObject)]
enum Source<'py> {
    Memory(Bound<'py, pyo3::types::PyBytes>),
    File(PathBuf),
}

/// A least size, a greatest and the optimal ones.
type Bounds = (usize, usize, Vec<usize>);

fn extent((min, max, optimals): Bounds) -> Extent {
    if min == max { Extent::Fixed(min) } else { Extent::Range(SizeRange { min, max, optimals }) }
}

#[pymethods]
impl Model {
    /// Reads an ONNX model or a saved program, from a path or from bytes.
    #[new]
    #[pyo3(signature = (source, input_dims=BTreeMap::new(), dim_params=BTreeMap::new(), default_dim=None))]
    fn new(
        py: Python,
        source: Source,
        input_dims: BTreeMap<String, Vec<Bounds>>,
        dim_params: BTreeMap<String, Bounds>,
        default_dim: Option<Bounds>,
    ) -> PyResult<Self> {
        let extents = |(name, dims): (_, Vec<_>)| (name, dims.into_iter().map(extent).collect());
        let import = ImportOptions {
            input_dims: input_dims.into_iter().map(extents).collect(),
            dim_params: dim_params.into_iter().map(|(name, it)| (name, extent(it))).collect(),
            default_dim: default_dim.map(extent),
        };
        // Files are copied and not kept mapped, since they may be rewritten while the model lives.
        let bytes = match source {
            Source::Memory(bytes) => Bytes::copy_from_slice(bytes.as_bytes()),
            Source::File(path) if SavedProgram::is_at(&path) => std::fs::read(path)?.into(),
            Source::File(path) => {
                Bytes::copy_from_slice(&onnx::self_contained(&path).map_err(raise)?)
            }
        };
        py.detach(|| Self::from_bytes(bytes, import)).map_err(raise)
    }

    #[getter]
    fn inputs<'py>(&self, py: Python<'py>) -> PyResult<Vec<Signature<'py>>> {
        let types = self.program.main.parameters().map(|(.., ty)| ty);
        Ok(NumPy::get(py)?.signatures(py, &self.program.ports.inputs, types))
    }

    #[getter]
    fn outputs<'py>(&self, py: Python<'py>) -> PyResult<Vec<Signature<'py>>> {
        let Program { main, ports, pending, .. } = &*self.program;
        let types = main.outputs().iter().filter(|_| pending.is_none()).map(|&it| main.ty(it));
        Ok(NumPy::get(py)?.signatures(py, &ports.outputs, types))
    }

    #[getter]
    fn metadata(&self) -> (&str, &str, &str, &str, i64, &BTreeMap<String, String>) {
        let it = &self.program.metadata;
        (&it.producer, &it.graph_name, &it.domain, &it.description, it.version, &it.properties)
    }

    #[getter]
    fn target(&self) -> String {
        self.saved.target.to_string()
    }

    fn set_precision(&mut self, name: &str) -> PyResult<()> {
        self.saved.options.precision = named(name, Precision::ALL)?;
        Ok(())
    }

    #[pyo3(signature = (target, threads=None, device=0, exhaustive_tune=false))]
    fn compile(
        &mut self,
        py: Python,
        target: &str,
        threads: Option<usize>,
        device: usize,
        exhaustive_tune: bool,
    ) -> PyResult<Compiled> {
        let (program, target) = (self.program.clone(), named(target, Target::ALL)?);
        let saved = self.saved.options.clone();
        let options =
            CompileOptions { offload_copy: true, threads, device, exhaustive_tune, ..saved };
        let executable =
            interruptibly(py, move || Executable::compile(&program, target, &options))?;
        let compiled = Compiled::new(executable.map_err(raise)?);
        (self.saved.target, self.saved.options.offload_copy) = (target, true);
        Ok(compiled)
    }

    fn save(&self, py: Python, path: PathBuf) -> PyResult<()> {
        py.detach(|| self.saved.save(&path)).map_err(raise)
    }

    fn to_bytes(&self) -> PyResult<Vec<u8>> {
        let mut bytes = Vec::new();
        self.saved.write(&mut bytes)?;
        Ok(bytes)
    }

    fn __str__(&self) -> String {
        self.program.to_string()
    }
}

impl Model {
    fn from_bytes(bytes: Bytes, import: ImportOptions) -> hipwright::Result<Self> {
        let was_saved = SavedProgram::is_in(&bytes);
        let saved = match was_saved {
            true => SavedProgram::from_bytes(bytes)?,
            false => SavedProgram {
                model: bytes,
                import,
                target: Target::Cpu,
                options: Default::default(),
            },
        };
        Ok(Self { program: saved.program()?.into(), saved, was_saved })
    }
}

/// Does `work` on a thread of its own, so that Ctrl-C ends the wait. The thread then runs on to its
/// end, and its result is dropped.
fn interruptibly<T: Send + 'static>(
    py: Python,
    work: impl FnOnce() -> T + Send + 'static,
) -> PyResult<T> {
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new().stack_size(STACK_BYTES).spawn(move || sender.send(work()).is_ok())?;
    let receiver = Mutex::new(receiver);
    loop {
        let wait = || {
            receiver.lock().expect("waiting cannot panic").recv_timeout(Duration::from_millis(50))
        };
        match py.detach(wait) {
            Ok(result) => return Ok(result),
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(RecvTimeoutError::Disconnected) => {
                return Err(HipwrightError::new_err("stopped by an internal fault"));
            }
        }
    }
}

/// As much as a main thread has.
const STACK_BYTES: usize = 8 << 20;
