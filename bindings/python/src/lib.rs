//! `hipwright._native`: the few calls on which the Python package builds its interfaces.

mod arrays;
mod background;
mod compiled;
mod device;
mod dlpack;
mod errors;
mod graph;
mod model;

// The extension is also ONNX Runtime's plugin.
use hipwright_onnxruntime as _;

#[pyo3::pymodule]
mod _native {
    use std::ffi::OsString;
    use std::path::PathBuf;

    use hipwright::target::Target;
    use hipwright::target::gpu::compiler;
    use hipwright::tensor::msgpack;
    use pyo3::prelude::*;

    use super::arrays;
    #[pymodule_export]
    use super::compiled::Compiled;
    #[pymodule_export]
    use super::device::{DeviceArray, device_memory, synchronize};
    use super::errors::raise;
    #[pymodule_export]
    use super::errors::{DeviceLostError, HipwrightError};
    #[pymodule_export]
    use super::graph::{Listing, encode_graph};
    #[pymodule_export]
    use super::model::{Model, open_session};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pyfunction]
    fn operators() -> Vec<&'static str> {
        hipwright::onnx::operators()
    }

    #[pyfunction]
    fn targets() -> Vec<String> {
        Target::ALL.iter().map(Target::to_string).collect()
    }

    #[pyfunction]
    fn best_target(py: Python) -> String {
        py.detach(Target::best).to_string()
    }

    #[pyfunction]
    fn random<'py>(
        dtype: &Bound<'py, PyAny>,
        shape: Vec<usize>,
        seed: u64,
    ) -> PyResult<Bound<'py, PyAny>> {
        let element = arrays::element_type(dtype)?;
        let tensor = hipwright::inputs::random(element.storage(), &shape, seed).map_err(raise)?;
        arrays::to_array(dtype.py(), tensor)
    }

    #[pyfunction]
    fn save_argument(array: &Bound<PyAny>, path: PathBuf) -> PyResult<()> {
        msgpack::write(&path, &arrays::to_tensor(array)?).map_err(raise)
    }

    #[pyfunction]
    fn load_argument(py: Python<'_>, path: PathBuf) -> PyResult<Bound<'_, PyAny>> {
        arrays::to_array(py, msgpack::read(&path).map_err(raise)?)
    }

    #[pyfunction]
    fn start_workers_with(command: Vec<OsString>) {
        compiler::start_workers_with(command);
    }

    #[pyfunction]
    fn serve_if_asked(arguments: Vec<OsString>) {
        compiler::serve_if_asked(&arguments);
    }

    #[pyfunction]
    fn main(py: Python, arguments: Vec<OsString>) -> u8 {
        py.detach(|| hipwright::cli::main(arguments))
    }
}
