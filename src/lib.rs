//! hipwright compiles an ONNX model into fused, tuned kernels and runs it.

pub mod autotune;
pub mod cache;
pub mod check;
pub mod cli;
pub mod error;
pub mod exec;
pub mod file;
mod fork;
pub mod gemm;
pub mod inputs;
pub mod interrupt;
pub mod ir;
pub mod logging;
pub mod onnx;
pub mod passes;
pub mod plan;
pub mod saved;
pub mod session;
pub mod target;
pub mod tensor;

pub use error::{Error, ErrorKind, Result};
pub use tensor::{DType, Tensor};

/// The README's example runs as a documentation test.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/library.md")]
#[doc = include_str!("../docs/decoding.md")]
struct LibraryPages;

#[cfg(doctest)]
#[doc = include_str!("../docs/gemm.md")]
#[doc = include_str!("../docs/tuning.md")]
#[doc = include_str!("../docs/code-objects.md")]
struct GemmPages;
