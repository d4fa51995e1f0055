//! `libhipwright_c`: MIGraphX's C interface, which `include/migraphx/migraphx.h` declares.
//!
//! A handle is a `Box`, and a parameter's Rust type states what the header asks of it. Null is the
//! one invalid pointer that can be detected, so each pointer arrives as an `Option`.

mod argument;
mod call;
mod options;
mod program;
mod shape;

// The library is also ONNX Runtime's plugin.
use hipwright_onnxruntime as _;
