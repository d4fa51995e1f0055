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
    /// `main:#output_0` gives a result's buffer. By default results lie where any input does.
    #[pyo3(signature = (inputs, timeout=None, on_device=None, stream=None))]
    fn run<'py>(
        &self,
        inputs: &Bound<'py, PyDict>,
        timeout: Option<f64>,
        on_device: Option<bool>,
        stream: Option<usize>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let mut options =
            RunOptions { stream: stream.map(device::stream_at), ..Default::default() };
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
        let convert = |sample| self.arguments(sample, &mut RunOptions::default());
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
            let convert = |value: &Bound<PyAny>| {
                self.argument(value, options.stream)
                    .map_err(|error| naming(value.py(), &name, error))
            };
            match (ports.iter().find(|port| port.name == name), output_position(&name)) {
                (Some(port), _) if port.is_sequence => {
                    for (position, element) in value.try_iter()?.enumerate() {
                        arguments.insert(port.tensor_name(position), convert(&element?)?);
                    }
                }
                (None, Some(position)) => {
                    let buffer = convert(&value)?.as_device().cloned();
                    options.set_output(position, buffer.map_err(|error| raise(error.at(&name)))?);
                }
                (port, _) => {
                    let argument = convert(&self.typed(&name, value)?)?;
                    check_format(port, &argument)?;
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

    fn argument(&self, value: &Bound<PyAny>, stream: Option<NativeStream>) -> PyResult<Argument> {
        if !value.is_instance_of::<PyUntypedArray>()
            && let Some(found) = device::exchange_of(value)?
        {
            let own = self.session.exchange().map_err(raise)?;
            if found.number() != own.number() {
                let (found, own) = (found.number(), own.number());
                return Err(PyValueError::new_err(format!(
                    "it is on GPU {found}, not on GPU {own}"
                )));
            }
            return device::borrow(value, own, stream.unwrap_or(own.stream())).map(Argument::from);
        }
        arrays::to_tensor(value).map(Argument::from)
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
                Argument::Host(tensor) => arrays::to_array(py, &tensor.with_narrow(port.narrow)),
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

/// Narrow formats all travel as bytes, so the run itself cannot tell one from another.
fn check_format(port: Option<&Port>, argument: &Argument) -> PyResult<()> {
    match (port, argument.as_host().ok().and_then(|tensor| tensor.narrow())) {
        (Some(port), Some(found)) if port.narrow != Some(found) => Err(PyValueError::new_err(
            format!("parameter `{}`: it does not take {found:?}", port.name),
        )),
        _ => Ok(()),
    }
}

fn naming(py: Python, parameter: &str, error: PyErr) -> PyErr {
    match error.is_instance_of::<PyValueError>(py) {
        true => PyValueError::new_err(format!("parameter `{parameter}`: {}", error.value(py))),
        false => error,
    }
}
