//! `hipwright._native`: the few calls on which the Python package builds its interfaces.

mod compiled;
mod convert;
mod model;

#[pyo3::pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use super::compiled::Compiled;
    #[pymodule_export]
    use super::convert::HipwrightError;
    #[pymodule_export]
    use super::model::Model;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pyfunction]
    fn operators() -> Vec<&'static str> {
        hipwright::onnx::operators()
    }

    #[pyfunction]
    fn best_target() -> String {
        hipwright::target::Target::best().to_string()
    }

    #[pyfunction]
    fn main(py: Python, arguments: Vec<OsString>) -> u8 {
        py.detach(|| hipwright::cli::main(arguments))
    }
}
