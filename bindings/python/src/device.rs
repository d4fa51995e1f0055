//! Arrays in a GPU's memory.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use hipwright::onnx::ElementType;
use hipwright::target::gpu::driver::Device;
use hipwright::target::gpu::interop::Exchange;
use hipwright::target::{DeviceTensor, NativeStream};
use numpy::PyArrayDescr;
use pyo3::exceptions::{PyBufferError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyTuple};

use crate::dlpack::Elements;
use crate::errors::raise;
use crate::{arrays, dlpack};

/// A dense array on a GPU. `torch.from_dlpack` shares it, and `numpy.asarray` downloads it.
#[pyclass(frozen, module = "hipwright")]
pub struct DeviceArray(Arc<Shared>);

struct Shared {
    elements: Elements,
    /// Takes the place of a cache with spare room, once someone has needed it dense.
    dense: OnceLock<Elements>,
    exchange: &'static Exchange,
    /// The caller's stream on which a run makes it, unless that run has been waited for.
    producer: Option<NativeStream>,
    /// The streams to which it has been lent.
    consumers: Mutex<Vec<NativeStream>>,
}

impl Shared {
    fn current(&self) -> &Elements {
        self.dense.get().unwrap_or(&self.elements)
    }

    /// The elements as other libraries expect them.
    fn dense(&self) -> PyResult<&Elements> {
        if self.current().tensor.room().is_none() {
            return Ok(self.current());
        }
        let dense = self.copy()?;
        Ok(self.dense.get_or_init(|| dense))
    }

    /// A dense copy, which is ready for any stream.
    fn copy(&self) -> PyResult<Elements> {
        let (&Elements { ref tensor, element, .. }, exchange) = (self.current(), self.exchange);
        let copy = exchange.allocate(tensor.dtype(), tensor.shape()).and_then(|copy| {
            self.ready_for(exchange.stream())?;
            exchange.copy(exchange.stream(), tensor, &copy)?;
            exchange.wait_for(exchange.stream()).map(|()| copy)
        });
        Ok(Elements { tensor: copy.map_err(raise)?, element, is_read_only: false })
    }

    fn consumers(&self) -> std::sync::MutexGuard<'_, Vec<NativeStream>> {
        self.consumers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Holds `stream` back until everyone else's work on the array has run.
    fn ready_for(&self, stream: NativeStream) -> hipwright::Result<()> {
        let users = self.consumers();
        users.iter().chain(&self.producer).try_for_each(|&user| self.exchange.order(user, stream))
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // A later run will write this memory, perhaps before a consumer's queued kernels have read it.
        for &consumer in self.consumers().iter().filter(|&&it| Some(it) != self.producer) {
            // It fails only with the device, which the next run reports.
            _ = self.exchange.order(consumer, self.exchange.stream());
        }
    }
}

/// The stream that a Python caller names by its address.
pub fn stream_at(handle: usize) -> NativeStream {
    // SAFETY: as with `ctypes`, the caller vouches for an address.
    unsafe { NativeStream::new(handle) }
}

/// The GPU that holds `value`, if it is an array on one.
pub fn exchange_of(value: &Bound<PyAny>) -> PyResult<Option<&'static Exchange>> {
    if let Ok(own) = value.cast::<DeviceArray>() {
        return Ok(Some(own.get().0.exchange));
    }
    let Some(locate) = value.getattr_opt(intern!(value.py(), "__dlpack_device__"))? else {
        return Ok(None);
    };
    let place = match locate.call0()?.extract()? {
        (dlpack::CUDA | dlpack::CUDA_MANAGED, ordinal) => (dlpack::CUDA, ordinal),
        place @ (dlpack::ROCM, _) => place,
        _ => return Ok(None),
    };
    let number = Device::all().map_err(raise)?.iter().position(|it| dlpack::device_of(it) == place);
    let unknown = || PyValueError::new_err("the array is on a GPU that hipwright cannot use");
    Exchange::of(number.ok_or_else(unknown)?).map(Some).map_err(raise)
}

/// Borrows an array on `exchange`'s GPU for work that will be queued behind `stream`.
pub fn borrow(
    value: &Bound<PyAny>,
    exchange: &Exchange,
    stream: NativeStream,
) -> PyResult<Elements> {
    let Ok(own) = value.cast::<DeviceArray>() else {
        return dlpack::import(value, exchange, stream);
    };
    own.get().0.ready_for(stream).map_err(raise)?;
    Ok(own.get().0.current().clone())
}

/// Readies an array for being written by a run.
pub fn make_dense(value: &Bound<PyAny>) -> PyResult<()> {
    value.cast::<DeviceArray>().map_or(Ok(()), |own| own.get().0.dense().map(drop))
}

impl DeviceArray {
    pub fn new(
        (tensor, element): (DeviceTensor, ElementType),
        exchange: &'static Exchange,
        producer: Option<NativeStream>,
    ) -> Self {
        Self::of(Elements { tensor, element, is_read_only: false }, exchange, producer)
    }

    fn of(elements: Elements, exchange: &'static Exchange, producer: Option<NativeStream>) -> Self {
        Self(Arc::new(Shared {
            elements,
            dense: OnceLock::new(),
            exchange,
            producer,
            consumers: Mutex::default(),
        }))
    }

    fn make(
        py: Python,
        (device, element): (usize, ElementType),
        make: impl FnOnce(&Exchange) -> hipwright::Result<DeviceTensor> + Send,
    ) -> PyResult<Self> {
        let made = py.detach(|| Exchange::of(device).and_then(|it| Ok((it, make(it)?))));
        made.map(|(exchange, tensor)| Self::new((tensor, element), exchange, None)).map_err(raise)
    }
}

#[pymethods]
impl DeviceArray {
    /// Shares a GPU array of another library, or uploads anything else to `device`.
    #[new]
    #[pyo3(signature = (array, device=0))]
    fn from_array(array: &Bound<PyAny>, device: usize) -> PyResult<Self> {
        if let Ok(own) = array.cast::<Self>() {
            return Ok(Self(own.get().0.clone()));
        }
        if let Some(exchange) = exchange_of(array)? {
            let elements = dlpack::import(array, exchange, exchange.stream())?;
            return Ok(Self::of(elements, exchange, Some(exchange.stream())));
        }
        let tensor = arrays::view(array)?;
        let element = ElementType::new(tensor.dtype(), tensor.narrow());
        Self::make(array.py(), (device, element), |exchange| exchange.upload(&tensor))
    }

    #[staticmethod]
    #[pyo3(signature = (shape, dtype, device=0))]
    fn empty(shape: Vec<usize>, dtype: &Bound<PyAny>, device: usize) -> PyResult<Self> {
        let element = arrays::element_type(dtype)?;
        Self::make(dtype.py(), (device, element), |it| it.allocate(element.storage(), &shape))
    }

    /// Memory that the caller keeps alive. Its use follows the work on the default stream.
    #[staticmethod]
    #[pyo3(signature = (address, shape, dtype, device=0))]
    fn from_pointer(
        address: u64,
        shape: Vec<usize>,
        dtype: &Bound<PyAny>,
        device: usize,
    ) -> PyResult<Self> {
        let (element, exchange) =
            (arrays::element_type(dtype)?, Exchange::of(device).map_err(raise)?);
        // SAFETY: as with `ctypes`, the caller vouches for an address.
        let tensor = unsafe { exchange.borrow((element.storage(), &shape), address, Box::new(())) };
        Ok(Self::new((tensor.map_err(raise)?, element), exchange, Some(stream_at(0))))
    }

    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.elements.tensor.shape())
    }

    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArrayDescr>> {
        arrays::dtype(py, self.0.elements.element)
    }

    /// Its GPU's number, as `hipwright devices` gives it.
    #[getter]
    fn device(&self) -> usize {
        self.0.exchange.number()
    }

    fn data_ptr(&self) -> PyResult<u64> {
        Ok(self.0.dense()?.tensor.address())
    }

    /// A copy on the host.
    fn numpy<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let (Elements { tensor, element, .. }, exchange) = (self.0.current(), self.0.exchange);
        let download = || {
            self.0.ready_for(exchange.stream())?;
            exchange.wait_for(exchange.stream())?;
            tensor.download()
        };
        arrays::to_array(py, py.detach(download).map_err(raise)?.with_narrow(element.narrow()))
    }

    /// Overwrites the elements with those of a host array of the same type and shape.
    fn assign(&self, array: &Bound<PyAny>) -> PyResult<()> {
        let (exchange, from) = (self.0.exchange, arrays::view(array)?);
        let tensor = self.0.dense()?.writable()?;
        if (from.dtype(), from.shape()) != (tensor.dtype(), tensor.shape()) {
            return Err(PyValueError::new_err(format!("cannot assign {from:?} to {tensor:?}")));
        }
        let upload = || {
            self.0.ready_for(exchange.stream())?;
            exchange.wait_for(exchange.stream())?;
            tensor.memory().write(from.bytes())
        };
        array.py().detach(upload).map_err(raise)
    }

    /// NumPy converts the result to `dtype` itself.
    #[pyo3(signature = (dtype=None, copy=None))]
    fn __array__<'py>(
        &self,
        py: Python<'py>,
        dtype: Option<Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        if copy == Some(false) {
            return Err(PyValueError::new_err(
                "an array on the GPU cannot be viewed without a copy",
            ));
        }
        let array = self.numpy(py)?;
        dtype.map_or(Ok(array.clone()), |dtype| array.call_method1("astype", (dtype,)))
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        dlpack::device_of(self.0.exchange.device())
    }

    /// Lends or copies the array on its own GPU, or gives a copy on the host.
    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<isize>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let device = self.__dlpack_device__();
        if dl_device == Some((dlpack::CPU, 0)) && copy != Some(false) {
            let keywords = [("max_version", max_version)].into_py_dict(py)?;
            return self.numpy(py)?.call_method("__dlpack__", (), Some(&keywords));
        }
        if dl_device.is_some_and(|it| it != device) {
            return Err(PyBufferError::new_err("the array can go only to its own GPU or the host"));
        }
        if copy == Some(true) {
            return dlpack::export(py, (&self.0.copy()?, device), max_version, None);
        }
        // With -1 the consumer does the ordering.
        if let Ok(stream) = usize::try_from(stream.unwrap_or(0)).map(stream_at) {
            self.0.ready_for(stream).map_err(raise)?;
            let mut consumers = self.0.consumers();
            if !consumers.contains(&stream) {
                consumers.push(stream);
            }
        }
        dlpack::export(py, (self.0.dense()?, device), max_version, Some(Box::new(self.0.clone())))
    }

    fn __repr__(&self) -> String {
        format!("DeviceArray({:?})", self.0.current().tensor)
    }
}

/// Waits for the default stream and the copies of a GPU.
#[pyfunction]
#[pyo3(signature = (device=0))]
pub fn synchronize(py: Python, device: usize) -> PyResult<()> {
    let wait = |it: &Exchange| it.wait_for(stream_at(0)).and_then(|()| it.wait_for(it.stream()));
    py.detach(|| Exchange::of(device).and_then(wait)).map_err(raise)
}

/// The bytes that hipwright holds on a GPU.
#[pyfunction]
#[pyo3(signature = (device=0))]
pub fn device_memory(device: usize) -> PyResult<usize> {
    Ok(Device::open(device).map_err(raise)?.allocated_bytes())
}
