//! Imports ONNX models: every operator is lowered, once, onto the primitives of [`crate::ir`].

mod build;
mod element;
mod external;
mod facts;
mod file;
mod float_sizes;
mod frame;
mod graph;
mod inline;
mod interface;
mod item;
mod limits;
mod model;
mod nested;
mod node;
mod ops;
mod options;
mod order;
mod ports;
pub mod proto;
mod scope;
mod size_arithmetic;
mod source;
mod survey;
mod tensor;
#[cfg(test)]
mod tests;

use std::path::Path;

pub use bytes::Bytes;
pub use element::ElementType;
pub use ops::operators;
pub use options::{Extent, ImportOptions};
pub use ports::{read_port, write_port};
pub use source::ModelFile;
pub use tensor::{read_tensor, write_tensor};

use crate::Result;
use crate::ir::Program;

/// Imports a model file, with any external data beside it.
pub fn load(path: &Path, options: &ImportOptions) -> Result<Program> {
    ModelFile::open(path)?.import(options).map_err(|error| error.at(path.display()))
}

/// Imports a model in memory, which cannot have external data.
pub fn parse(bytes: impl Into<Bytes>, options: &ImportOptions) -> Result<Program> {
    ModelFile::from(bytes.into()).import(options)
}
