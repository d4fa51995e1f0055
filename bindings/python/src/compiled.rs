//! A compiled model, which any number of Python threads may run at once.

use std::sync::{Mutex, MutexGuard, PoisonError};

use hipwright::exec::{Context, Executable, ParameterMap};
use hipwright::target::Argument;
use hipwright::{Result, Tensor};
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
    fn run<'py>(&self, inputs: &Bound<'py, PyDict>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let (py, mut arguments) = (inputs.py(), ParameterMap::new());
        let numpy = NumPy::get(py)?;
        for pair in inputs.items() {
            let (name, value): (String, Bound<PyAny>) = pair.extract()?;
            let tensor = numpy.tensor(&name, &value)?;
            arguments.insert(name, tensor.into());
        }
        let results = py.detach(|| self.run_on_idle_context(&arguments)).map_err(raise)?;
        results.iter().map(|tensor| numpy.array(py, tensor)).collect()
    }

    fn __str__(&self) -> String {
        self.executable.to_string()
    }
}

impl Compiled {
    pub fn new(executable: Executable) -> Self {
        Self { executable, idle: Mutex::default() }
    }

    fn run_on_idle_context(&self, arguments: &ParameterMap) -> Result<Vec<Tensor>> {
        let idle = self.idle().pop();
        let mut context = idle.map_or_else(|| self.executable.context(), Ok)?;
        let results = context.run(arguments);
        self.idle().push(context);
        results?.iter().map(Argument::to_host).collect()
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Context>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
