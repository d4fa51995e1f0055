//! The library's error: a kind to match on, the cause, the place and the fix.

use std::fmt;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Returns an invalid-model error unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err($crate::Error::invalid_model(format!($($message)*)));
        }
    };
}
pub(crate) use require;

/// What went wrong, coarsely enough to act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A file could not be read or written.
    Io,
    /// The model or program breaks the rules of its format.
    InvalidModel,
    /// The model is valid but uses something that is not implemented.
    Unsupported,
    /// An argument of a run is missing, misshapen, in the wrong memory or out of range.
    InvalidInput,
    /// Two sizes that the model takes to be equal are not, in this run.
    SizeMismatch,
    /// The target's driver, device or compiler library is not on this machine.
    Unavailable,
    /// The device compiler rejected a kernel.
    Compile,
    /// The device or its driver failed.
    Device,
    /// The device faulted, hung or went away. It fails every call until the process is restarted.
    DeviceLost,
    /// The deadline of a [`crate::interrupt::Limit`] passed, or its work was cancelled.
    Interrupted,
    /// Host or device memory ran out, or a size is past a stated limit.
    OutOfMemory,
    /// A result differs from the one that a test case expects.
    Mismatch,
    /// A fault in hipwright itself.
    Internal,
}

#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    help: Option<String>,
    has_place: bool,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), help: None, has_place: false }
    }

    pub fn io(path: &Path, cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Io, format!("{}: {cause}", path.display()))
    }

    pub fn invalid_model(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidModel, message)
    }

    pub fn unsupported(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unsupported, message)
    }

    pub fn invalid_input(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub fn internal(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Internal, message)
            .help("this is a fault in hipwright: please report it")
    }

    /// Says how to fix the problem.
    pub fn help(mut self, help: impl Into<String>) -> Self {
        self.help = Some(help.into());
        self
    }

    /// Names the place (a file, a node, a parameter) in front of the cause.
    pub fn at(mut self, place: impl fmt::Display) -> Self {
        self.message = format!("{place}: {}", self.message);
        self.has_place = true;
        self
    }

    /// Names the ONNX nodes that an instruction came from, if it has any.
    pub fn at_nodes(self, origins: &[std::sync::Arc<str>]) -> Self {
        match origins {
            [] => self,
            _ => self.at(origins.join(", ").escape_debug()),
        }
    }

    pub(crate) fn has_place(&self) -> bool {
        self.has_place
    }

    /// The cause, without the fix.
    pub fn message(&self) -> &str {
        &self.message
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        self.help.iter().try_for_each(|help| write!(f, "\n help: {help}"))
    }
}

impl std::error::Error for Error {}

/// Turns a fault of ours into an error, at a boundary that no panic may cross.
pub fn contain_panic<T, E: From<Error>>(work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    panic::catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(Error::internal("stopped by an internal fault").into()))
}
