//! The library's errors as Python's exceptions.

use hipwright::{Error, ErrorKind};
use pyo3::exceptions::{PyMemoryError, PyOSError, PyRuntimeError, PyTimeoutError, PyValueError};
use pyo3::{PyErr, create_exception};

create_exception!(hipwright, HipwrightError, PyRuntimeError, "A model or a target failed.");
create_exception!(
    hipwright,
    DeviceLostError,
    HipwrightError,
    "The GPU faulted or went away. Only a new process can use it again."
);

pub fn raise(error: Error) -> PyErr {
    let message = error.to_string();
    match error.kind() {
        ErrorKind::Io => PyOSError::new_err(message),
        ErrorKind::InvalidInput | ErrorKind::SizeMismatch => PyValueError::new_err(message),
        ErrorKind::OutOfMemory => PyMemoryError::new_err(message),
        ErrorKind::Interrupted => PyTimeoutError::new_err(message),
        ErrorKind::DeviceLost => DeviceLostError::new_err(message),
        _ => HipwrightError::new_err(message),
    }
}

/// For steps taken out of order, which are no fault of an argument's.
pub fn raise_misuse(error: Error) -> PyErr {
    HipwrightError::new_err(error.to_string())
}
