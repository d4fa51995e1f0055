//! hipwright compiles an ONNX model into fused, tuned kernels and runs it.

pub mod error;
pub mod ir;
pub mod plan;
pub mod target;
pub mod tensor;

pub use error::{Error, ErrorKind, Result};
pub use tensor::{DType, Tensor};
