//! Imports ONNX models: every operator is lowered, once, onto the primitives of [`crate::ir`].

mod element;
mod external;
mod facts;
mod file;
mod graph;
mod inline;
mod interface;
mod item;
mod model;
mod node;
mod ops;
mod options;
mod order;
mod proto;
mod scope;
mod size_arithmetic;
mod tensor;

use std::path::Path;

pub use bytes::Bytes;
pub use inline::self_contained;
pub use ops::operators;
pub use options::{Extent, ImportOptions};
pub use tensor::{read_tensor, write_tensor};

use crate::Result;
use crate::ir::Program;
use model::Model;

/// Imports a model file, with any external data beside it.
pub fn load(path: &Path, options: &ImportOptions) -> Result<Program> {
    let model = Model::decode(file::read(path)?, Some(path.into()));
    let program = model.and_then(|model| interface::import(&model, options));
    program.map_err(|error| error.at(path.display()))
}

/// Imports a model in memory, which cannot have external data.
pub fn parse(bytes: impl Into<Bytes>, options: &ImportOptions) -> Result<Program> {
    interface::import(&Model::decode(bytes.into(), None)?, options)
}
