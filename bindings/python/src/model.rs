//! A model before it is compiled, and the settings that are saved with it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hipwright::ir::{Dim, SizeRange};
use hipwright::onnx::{Bytes, ElementType, Extent, ImportOptions};
use hipwright::session::{self, Interface, Settings};
use hipwright::target::{EightBit, Precision, Target};
use numpy::PyArrayDescr;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::sync::MutexExt;
use pyo3::types::PyBytes;

use crate::arrays;
use crate::background::interruptibly;
use crate::compiled::Compiled;
use crate::errors::{raise, raise_misuse};
use crate::graph::Listing;

#[pyclass(frozen, module = "hipwright._native")]
pub struct Model(Arc<Mutex<session::Model>>);

#[derive(FromPyObject)]
pub enum Source<'py> {
    Memory(Bound<'py, PyBytes>),
    File(PathBuf),
}

impl Source<'_> {
    /// A way to read the model that needs no interpreter.
    fn reader(self, folder: Option<PathBuf>, import: ImportOptions) -> Reader {
        match self {
            Self::File(path) => Box::new(move || session::Model::open(&path, import)),
            Self::Memory(bytes) => {
                // Python's bytes never change, so they are shared and not copied.
                let bytes = Bytes::from_owner(pyo3::pybacked::PyBackedBytes::from(bytes));
                Box::new(move || session::Model::from_bytes(bytes, folder.as_deref(), import))
            }
        }
    }
}

type Reader = Box<dyn FnOnce() -> hipwright::Result<session::Model> + Send>;

/// The one of `known` that prints as `name`.
fn named<T: ToString, const N: usize>(name: &str, known: [T; N]) -> PyResult<T> {
    let found = known.into_iter().find(|it| it.to_string() == name);
    found.ok_or_else(|| PyValueError::new_err(format!("{name:?} is no precision")))
}

/// A least size, a greatest and the optimal ones.
type Bounds = (usize, usize, Vec<usize>);

fn extent((min, max, optimals): Bounds) -> PyResult<Extent> {
    Extent::between(min, max, optimals).map_err(raise)
}

#[derive(IntoPyObject)]
pub enum Size {
    Fixed(i64),
    Symbolic(String),
}

/// A NumPy dtype, and for each axis its length or formula and its bounds.
pub type Described<'py> = (Bound<'py, PyArrayDescr>, Vec<Size>, Vec<Bounds>);

/// A name, and a type if it is one tensor whose type is known before a run.
type Signature<'py> = (String, Option<Described<'py>>);

pub fn describe<'py>(
    py: Python<'py>,
    interface: &Interface,
    element: ElementType,
    shape: &[Dim],
) -> PyResult<Described<'py>> {
    let size =
        |dim: &Dim| dim.constant().map_or_else(|| Size::Symbolic(dim.to_string()), Size::Fixed);
    let bounds = shape.iter().map(|dim| interface.range_of(dim));
    let bounds = bounds.map(|SizeRange { min, max, optimals }| (min, max, optimals));
    Ok((arrays::dtype(py, element)?, shape.iter().map(size).collect(), bounds.collect()))
}

fn signature<'py>(
    py: Python<'py>,
    interface: &Interface,
    (name, it): (String, &session::Signature),
) -> PyResult<Signature<'py>> {
    let described = it
        .ty
        .as_ref()
        .map(|ty| describe(py, interface, ElementType::new(ty.dtype, it.port.narrow), &ty.shape));
    Ok((name, described.transpose()?))
}

#[pymethods]
impl Model {
    /// Reads an ONNX model or a saved program, from a path or from bytes.
    #[new]
    #[pyo3(signature = (source, input_dims=BTreeMap::new(), dim_params=BTreeMap::new(), default_dim=None, data_folder=None))]
    fn new(
        py: Python,
        source: Source,
        input_dims: BTreeMap<String, Vec<Bounds>>,
        dim_params: BTreeMap<String, Bounds>,
        default_dim: Option<Bounds>,
        data_folder: Option<PathBuf>,
    ) -> PyResult<Self> {
        let extents = |(name, dims): (_, Vec<_>)| {
            Ok((name, dims.into_iter().map(extent).collect::<PyResult<_>>()?))
        };
        let import = ImportOptions {
            input_dims: input_dims.into_iter().map(extents).collect::<PyResult<_>>()?,
            dim_params: dim_params
                .into_iter()
                .map(|(name, it)| Ok((name, extent(it)?)))
                .collect::<PyResult<_>>()?,
            default_dim: default_dim.map(extent).transpose()?,
        };
        interruptibly(py, source.reader(data_folder, import)).map(Self::from)
    }

    /// The inputs, and those outputs that a compiled program takes buffers for.
    #[getter]
    fn parameters<'py>(&self, py: Python<'py>) -> PyResult<Vec<Signature<'py>>> {
        let model = self.lock(py);
        let parameters = model.interface().parameters(model.takes_device_buffers());
        parameters.into_iter().map(|it| signature(py, model.interface(), it)).collect()
    }

    #[getter]
    fn defaults<'py>(&self, py: Python<'py>) -> PyResult<Vec<Signature<'py>>> {
        let model = self.lock(py);
        let defaults = model.interface().defaults.iter().map(|it| (it.port.name.clone(), it));
        defaults.map(|it| signature(py, model.interface(), it)).collect()
    }

    #[getter]
    fn outputs<'py>(&self, py: Python<'py>) -> PyResult<Vec<Signature<'py>>> {
        let model = self.lock(py);
        let outputs = model.interface().outputs.iter().map(|it| (it.port.name.clone(), it));
        outputs.map(|it| signature(py, model.interface(), it)).collect()
    }

    #[getter]
    fn metadata(
        &self,
        py: Python,
    ) -> (String, String, String, String, i64, BTreeMap<String, String>) {
        let it = self.lock(py).interface().metadata.clone();
        (it.producer, it.graph_name, it.domain, it.description, it.version, it.properties)
    }

    #[getter]
    fn takes_device_buffers(&self, py: Python) -> bool {
        self.lock(py).takes_device_buffers()
    }

    #[getter]
    fn compiled(&self, py: Python) -> Option<Compiled> {
        Some(Compiled { session: self.lock(py).session().ok()?.clone(), timeout: None })
    }

    fn set_precision(&self, py: Python, name: &str) -> PyResult<()> {
        let precision = named(name, Precision::ALL)?;
        self.lock(py).options_before_compiling().map_err(raise_misuse)?.precision = precision;
        Ok(())
    }

    fn quantize(
        &self,
        py: Python,
        format: &str,
        target: &str,
        batches: Vec<BTreeMap<String, Bound<PyAny>>>,
    ) -> PyResult<()> {
        let (format, target) = (named(format, EightBit::ALL)?, target.parse().map_err(raise)?);
        let entry =
            |(name, array): (String, Bound<PyAny>)| Ok((name, arrays::to_tensor(&array)?.into()));
        let batches = batches.into_iter().map(|batch| batch.into_iter().map(entry).collect());
        let batches = batches.collect::<PyResult<_>>()?;
        self.lock(py).options_before_compiling().map_err(raise_misuse)?;
        self.change(py, move |model| model.quantize(format, target, batches))
    }

    fn quantize_int4_weights(&self, py: Python) -> PyResult<()> {
        self.lock(py).options_before_compiling().map_err(raise_misuse)?.quantization.int4_weights =
            true;
        Ok(())
    }

    fn compile(
        &self,
        py: Python,
        target: &str,
        device: usize,
        offload_copy: bool,
        exhaustive_tune: bool,
    ) -> PyResult<()> {
        let target = target.parse().map_err(raise)?;
        self.change(py, move |model| {
            let options = &mut model.options;
            (options.device, options.offload_copy, options.exhaustive_tune) =
                (device, offload_copy, exhaustive_tune);
            model.compile(target).map(drop)
        })
    }

    /// Compiles a saved program as it was compiled before, if it was.
    fn restore(&self, py: Python) -> PyResult<()> {
        self.change(py, session::Model::restore)
    }

    fn listing(&self, py: Python) -> PyResult<Listing> {
        self.change(py, |model| model.program()).map(Listing::new)
    }

    fn clone(&self, py: Python) -> Self {
        self.lock(py).clone().into()
    }

    fn save(&self, py: Python, path: PathBuf) -> PyResult<()> {
        self.change(py, move |model| model.to_saved().save(&path))
    }

    fn to_bytes(&self, py: Python) -> PyResult<Vec<u8>> {
        self.change(py, |model| model.to_saved().to_bytes())
    }

    fn __str__(&self, py: Python) -> String {
        self.lock(py).to_string()
    }
}

impl From<session::Model> for Model {
    fn from(model: session::Model) -> Self {
        Self(Arc::new(Mutex::new(model)))
    }
}

impl Model {
    /// A compile that was interrupted may still hold the lock for a moment.
    fn lock(&self, py: Python) -> MutexGuard<'_, session::Model> {
        self.0.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner)
    }

    fn change<T: Send + 'static>(
        &self,
        py: Python,
        work: impl FnOnce(&mut session::Model) -> hipwright::Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let model = self.0.clone();
        interruptibly(py, move || work(&mut model.lock().unwrap_or_else(PoisonError::into_inner)))
    }
}

/// Reads and compiles a model with an ONNX Runtime provider's options.
#[pyfunction]
pub fn open_session(
    py: Python,
    source: Source,
    target: &str,
    options: Vec<(String, String)>,
    dim_params: BTreeMap<String, usize>,
) -> PyResult<(Model, Compiled)> {
    let target: Target = target.parse().map_err(raise)?;
    let settings = py.detach(|| Settings::new(target, &options)).map_err(raise)?;
    let mut import = settings.import.clone();
    import
        .dim_params
        .extend(dim_params.into_iter().map(|(name, size)| (name, Extent::Fixed(size))));
    let read = source.reader(None, import);
    interruptibly(py, move || {
        for key in &settings.unknown {
            tracing::warn!("the option `{key}` has no effect");
        }
        let mut model = read()?;
        model.options = settings.applied_to(model.options);
        let session = model.compile(settings.target)?;
        if settings.warms_up {
            session.warm_up(&[])?;
        }
        Ok((model.into(), Compiled { session, timeout: settings.timeout }))
    })
}
