//! A compiled model, which any number of Python threads may run at once.

use std::sync::{Mutex, MutexGuard, PoisonError};

use hipwright::exec::{Context, Executable, ParameterMap};
use hipwright::ir::Port;
use hipwright::target::Argument;
use hipwright::{Result, Tensor};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::convert::{NumPy, raise};

#[pyclass(frozen, module = "hipwright._native")]
pub struct Compiled {
    executable: Executable,
    /// A run takes one, or makes one if all are in use.
    idle: Mutex<Vec<Context>>,
}

#[pymethods]
impl Compiled {
    /// A sequence is a list of arrays, and an optional without an element is `None`.
    fn run<'py>(&self, inputs: &Bound<'py, PyDict>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let (py, arguments) = (inputs.py(), self.arguments(inputs)?);
        let (ran, results) = py.detach(|| self.run_on_idle_context(&arguments)).map_err(raise)?;
        let numpy = NumPy::get(py)?;
        let mut arrays = results.iter().map(|tensor| numpy.array(py, tensor));
        let output = |port: &Port| {
            let mut own = arrays.by_ref().take(port.tensors).collect::<PyResult<Vec<_>>>()?;
            match port.is_sequence && !(port.is_optional && own.is_empty()) {
                true => own.into_bound_py_any(py),
                false => own.pop().into_bound_py_any(py),
            }
        };
        ran.ports().outputs.iter().map(output).collect()
    }

    fn __str__(&self) -> String {
        self.executable.to_string()
    }
}

impl Compiled {
    pub fn new(executable: Executable) -> Self {
        Self { executable, idle: Mutex::default() }
    }

    fn arguments(&self, inputs: &Bound<PyDict>) -> PyResult<ParameterMap> {
        let (numpy, mut arguments) = (NumPy::get(inputs.py())?, ParameterMap::new());
        let mut add = |name: String, value: &Bound<PyAny>| {
            numpy.tensor(&name, value).map(|tensor| drop(arguments.insert(name, tensor.into())))
        };
        for pair in inputs.items() {
            let (name, value): (String, Bound<PyAny>) = pair.extract()?;
            let ports = &self.executable.ports().inputs;
            match ports.iter().find(|port| port.name == name) {
                _ if value.is_none() => {}
                Some(port) if port.is_sequence => {
                    for (position, element) in value.try_iter()?.enumerate() {
                        add(port.tensor_name(position), &element?)?;
                    }
                }
                _ => add(name, &value)?,
            }
        }
        Ok(arguments)
    }

    /// The results, and the variant of the program that gave them.
    fn run_on_idle_context(&self, arguments: &ParameterMap) -> Result<(Executable, Vec<Tensor>)> {
        let idle = self.idle().pop();
        let mut context = idle.map_or_else(|| self.executable.context(), Ok)?;
        let (results, ran) = (context.run(arguments), context.executable().clone());
        self.idle().push(context);
        Ok((ran, results?.iter().map(Argument::to_host).collect::<Result<_>>()?))
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Context>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
