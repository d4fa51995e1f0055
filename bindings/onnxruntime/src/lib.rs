//! hipwright as a plugin execution provider for ONNX Runtime 1.23 and later.
//!
//! A shared library that links this crate exports `CreateEpFactories`, as the Python extension and
//! the C library both do. ONNX Runtime asks a `factory` for devices and a `provider` for each
//! session. That reads the `graph`, takes a `partition` of it, and compiles a `kernel` for each part.

mod abi;
mod api;
mod factory;
mod graph;
mod kernel;
mod partition;
mod provider;
mod translate;
