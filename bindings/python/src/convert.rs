//! Errors, types and arrays, between Rust and Python.

use hipwright::ir::{Dim, Port, Type};
use hipwright::{DType, Error, ErrorKind, Tensor};
use pyo3::buffer::PyBuffer;
use pyo3::exceptions::{PyMemoryError, PyOSError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyByteArray;
use pyo3::{create_exception, intern};

create_exception!(hipwright, HipwrightError, PyRuntimeError, "A model or a target failed.");

pub fn raise(error: Error) -> PyErr {
    let message = error.to_string();
    match error.kind() {
        ErrorKind::Io => PyOSError::new_err(message),
        ErrorKind::InvalidInput | ErrorKind::SizeMismatch => PyValueError::new_err(message),
        ErrorKind::OutOfMemory => PyMemoryError::new_err(message),
        _ => HipwrightError::new_err(message),
    }
}

/// The one of `known` that prints as `name`.
pub fn named<T: ToString, const N: usize>(name: &str, known: [T; N]) -> PyResult<T> {
    let names = known.each_ref().map(T::to_string);
    let found = known.into_iter().find(|it| it.to_string() == name);
    found.ok_or_else(|| PyValueError::new_err(format!("{name:?} is none of {names:?}")))
}

const NUMPY_NAMES: [(DType, &str); 13] = [
    (DType::F32, "float32"),
    (DType::I64, "int64"),
    (DType::F16, "float16"),
    (DType::I32, "int32"),
    (DType::Bool, "bool"),
    (DType::U8, "uint8"),
    (DType::I8, "int8"),
    (DType::F64, "float64"),
    (DType::BF16, "bfloat16"),
    (DType::I16, "int16"),
    (DType::U16, "uint16"),
    (DType::U32, "uint32"),
    (DType::U64, "uint64"),
];

/// What is needed of NumPy, looked up once.
pub struct NumPy {
    asarray: Py<PyAny>,
    ndarray: Py<PyAny>,
    dtypes: Vec<(DType, Py<PyAny>)>,
}

#[derive(IntoPyObject)]
pub enum Size {
    Fixed(i64),
    Symbolic(String),
}

/// A name, with a NumPy dtype and a shape if it is one tensor whose type is known before a run.
pub type Signature<'py> = (String, Option<(Bound<'py, PyAny>, Vec<Size>)>);

impl NumPy {
    pub fn get(py: Python<'_>) -> PyResult<&'static Self> {
        static NUMPY: PyOnceLock<NumPy> = PyOnceLock::new();
        NUMPY.get_or_try_init(py, || {
            // Importing it teaches NumPy the name "bfloat16".
            py.import("ml_dtypes")?;
            let numpy = py.import("numpy")?;
            let dtype =
                |&(dtype, name)| Ok((dtype, numpy.call_method1("dtype", (name,))?.unbind()));
            Ok(Self {
                asarray: numpy.getattr("asarray")?.unbind(),
                ndarray: numpy.getattr("ndarray")?.unbind(),
                dtypes: NUMPY_NAMES.iter().map(dtype).collect::<PyResult<_>>()?,
            })
        })
    }

    fn dtype<'py>(&self, py: Python<'py>, dtype: DType) -> &Bound<'py, PyAny> {
        let found = self.dtypes.iter().find(|(known, _)| *known == dtype);
        found.expect("every type has a name").1.bind(py)
    }

    /// `types` are those of the ports' tensors, in order.
    pub fn signatures<'a, 'py>(
        &self,
        py: Python<'py>,
        ports: &[Port],
        mut types: impl Iterator<Item = &'a Type>,
    ) -> Vec<Signature<'py>> {
        let size =
            |dim: &Dim| dim.constant().map_or_else(|| Size::Symbolic(dim.to_string()), Size::Fixed);
        let describe =
            |ty: &Type| (self.dtype(py, ty.dtype).clone(), ty.shape.iter().map(size).collect());
        let signature = |port: &Port| {
            let ty = types.by_ref().take(port.tensors).last().filter(|_| !port.is_sequence);
            (port.name.clone(), ty.map(describe))
        };
        ports.iter().map(signature).collect()
    }

    /// Copies anything that NumPy can view as an array, whatever its strides.
    pub fn tensor(&self, name: &str, value: &Bound<PyAny>) -> PyResult<Tensor> {
        let py = value.py();
        let array = self.asarray.bind(py).call1((value,))?;
        let found = array.getattr(intern!(py, "dtype"))?;
        let known = self.dtypes.iter().find(|(_, known)| found.eq(known).unwrap_or(false));
        let Some(&(dtype, _)) = known else {
            let message = format!("parameter `{name}`: arrays of type {found} cannot be used");
            return Err(PyValueError::new_err(message));
        };
        let shape: Vec<usize> = array.getattr(intern!(py, "shape"))?.extract()?;
        let mut tensor = Tensor::zeros(dtype, &shape).map_err(raise)?;
        let elements = array.call_method0(intern!(py, "ravel"))?;
        let bytes = elements.call_method1(intern!(py, "view"), (self.dtype(py, DType::U8),))?;
        PyBuffer::get(&bytes)?.copy_to_slice(py, tensor.bytes_mut())?;
        if dtype == DType::Bool {
            tensor.bytes_mut().iter_mut().for_each(|byte| *byte = (*byte).min(1));
        }
        Ok(tensor)
    }

    /// A writable array that owns a copy of the elements.
    pub fn array<'py>(&self, py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyAny>> {
        let bytes = PyByteArray::new(py, tensor.bytes());
        self.ndarray.bind(py).call1((tensor.shape(), self.dtype(py, tensor.dtype()), bytes))
    }
}
