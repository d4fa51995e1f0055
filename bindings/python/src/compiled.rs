//! A compiled model, which any number of Python threads may run at once.

use std::sync::Arc;
use std::time::Duration;

use hipwright::exec::ParameterMap;
use hipwright::ir::Port;
use hipwright::onnx::ElementType;
use hipwright::session::{Results, RunOptions, Session, output_position, within};
use hipwright::target::{Argument, DeviceTensor, NativeStream};
use numpy::PyUntypedArray;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};

use crate::arrays;
use crate::background::interruptibly;
use crate::device::{self, DeviceArray};
use crate::dlpack::Elements;
use crate::errors::raise;

#[pyclass(frozen, module = "hipwright._native")]
pub struct Compiled {
    pub session: Arc<Session>,
    /// For the runs that name none.
    pub timeout: Option<Duration>,
}

#[pymethods]
impl Compiled {
    /// A sequence is a list of arrays, and an optional without an element is `None`. A key such as
    /// `main:#output_0` gives a result's buffer. By default results lie where any input does,
    /// but for those at the positions `on_host`.
    #[pyo3(signature = (inputs, timeout=None, on_device=None, stream=None, on_host=Vec::new()))]
    fn run<'py>(
        &self,
        inputs: &Bound<'py, PyDict>,
        timeout: Option<f64>,
        on_device: Option<bool>,
        stream: Option<usize>,
        on_host: Vec<usize>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let mut options = RunOptions {
            stream: stream.map(device::stream_at),
            results_on_host: on_host,
            grows_caches: true,
            ..Default::default()
        };
        let arguments = self.arguments(inputs, &mut options)?;
        options.results_on_device =
            on_device.unwrap_or_else(|| arguments.values().any(Argument::is_on_device));
        let timeout = timeout.map(Duration::try_from_secs_f64).transpose();
        let timeout = timeout.map_err(|cause| PyValueError::new_err(cause.to_string()))?;
        let run = || within(timeout.or(self.timeout), || self.session.run(&arguments, &options));
        let results = inputs.py().detach(run).map_err(raise)?;
        self.outputs(inputs.py(), results, options.stream)
    }

    /// Waits for the runs that were put on streams.
    fn wait(&self, py: Python) -> PyResult<()> {
        py.detach(|| self.session.wait()).map_err(raise)
    }

    fn warm_up(&self, py: Python, samples: Vec<Bound<PyDict>>) -> PyResult<()> {
        // The work may go on after Ctrl-C, when the arrays are the user's again.
        let own = |(name, argument): (String, Argument)| (name, argument.into_owned());
        let convert = |sample| {
            Ok(self.arguments(sample, &mut RunOptions::default())?.into_iter().map(own).collect())
        };
        let samples = samples.iter().map(convert).collect::<PyResult<Vec<_>>>()?;
        let session = self.session.clone();
        interruptibly(py, move || session.warm_up(&samples))
    }

    /// The GPU's number, if it runs on one.
    #[getter]
    fn device(&self) -> Option<usize> {
        self.session.device()
    }
}

impl Compiled {
    fn arguments(
        &self,
        inputs: &Bound<PyDict>,
        options: &mut RunOptions,
    ) -> PyResult<ParameterMap> {
        let (ports, mut arguments) =
            (&self.session.executable().ports().inputs, ParameterMap::new());
        for (name, value) in inputs.iter().filter(|(_, value)| !value.is_none()) {
            let name: String = name.extract()?;
            let named = |error| naming(inputs.py(), &name, error);
            match (ports.iter().find(|port| port.name == name), output_position(&name)) {
                (Some(port), _) if port.is_sequence => {
                    for (position, element) in value.try_iter()?.enumerate() {
                        let element = self.argument(&element?, Some(port), options.stream);
                        arguments.insert(port.tensor_name(position), element.map_err(named)?);
                    }
                }
                (None, Some(position)) => {
                    device::make_dense(&value)?;
                    let on_host = || PyValueError::new_err("it must be an array on the GPU");
                    let buffer = self
                        .borrow(&value, options.stream)
                        .and_then(|lent| lent.ok_or_else(on_host)?.writable().cloned());
                    options.set_output(position, buffer.map_err(named)?);
                }
                (port, _) => {
                    let argument = self.argument(&self.typed(&name, value)?, port, options.stream);
                    let argument = argument.map_err(named)?;
                    arguments.insert(name, argument);
                }
            }
        }
        Ok(arguments)
    }

    /// A list has no element type of its own, and so takes its parameter's.
    fn typed<'py>(&self, name: &str, value: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let mut parameters = self.session.executable().parameters().iter();
        match parameters.find(|(known, _)| value.is_instance_of::<PyList>() && known == name) {
            Some((_, ty)) => {
                let dtype = arrays::dtype(value.py(), ElementType::Plain(ty.dtype))?;
                value.py().import("numpy")?.call_method1("asarray", (&value, dtype))
            }
            None => Ok(value),
        }
    }

    fn argument(
        &self,
        value: &Bound<PyAny>,
        port: Option<&Port>,
        stream: Option<NativeStream>,
    ) -> PyResult<Argument> {
        let (format, argument) = match self.borrow(value, stream)? {
            Some(lent) => (lent.element.narrow(), lent.tensor.into()),
            None => {
                let tensor = arrays::view(value)?;
                (tensor.narrow(), tensor.into())
            }
        };
        // Narrow formats all travel as bytes, so the run itself cannot tell one from another.
        match (port, format) {
            (Some(port), Some(found)) if port.narrow != format => {
                Err(PyValueError::new_err(format!("it does not take {found:?}")))
            }
            _ => Ok(argument),
        }
    }

    /// Nothing for an array on the host.
    fn borrow(
        &self,
        value: &Bound<PyAny>,
        stream: Option<NativeStream>,
    ) -> PyResult<Option<Elements>> {
        if value.is_instance_of::<PyUntypedArray>() {
            return Ok(None);
        }
        let Some(found) = device::exchange_of(value)? else { return Ok(None) };
        let own = self.session.exchange().map_err(raise)?;
        if found.number() != own.number() {
            let (found, own) = (found.number(), own.number());
            return Err(PyValueError::new_err(format!("it is on GPU {found}, not on GPU {own}")));
        }
        device::borrow(value, own, stream.unwrap_or(own.stream())).map(Some)
    }

    fn outputs<'py>(
        &self,
        py: Python<'py>,
        Results { executable, values }: Results,
        stream: Option<NativeStream>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let on_device = |tensor: DeviceTensor, port: &Port| {
            let (element, exchange) =
                (ElementType::new(tensor.dtype(), port.narrow), self.session.exchange());
            DeviceArray::new((tensor, element), exchange.map_err(raise)?, stream)
                .into_bound_py_any(py)
        };
        let mut values = values.into_iter();
        let output = |port: &Port| {
            let mut own = values.by_ref().take(port.tensors).map(|value| match value {
                Argument::Host(tensor) => arrays::to_array(py, tensor.with_narrow(port.narrow)),
                Argument::Device(tensor) => on_device(tensor, port),
            });
            match port.is_sequence && !(port.is_optional && port.tensors == 0) {
                true => own.collect::<PyResult<Vec<_>>>()?.into_bound_py_any(py),
                false => own.next().transpose()?.into_bound_py_any(py),
            }
        };
        executable.ports().outputs.iter().map(output).collect()
    }
}

fn naming(py: Python, parameter: &str, error: PyErr) -> PyErr {
    match error.is_instance_of::<PyValueError>(py) {
        true => PyValueError::new_err(format!("parameter `{parameter}`: {}", error.value(py))),
        false => error,
    }
}
