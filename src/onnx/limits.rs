//! The limits on a model's structure.

use crate::Error;

/// How deep subgraphs and function calls may nest.
pub const NESTING_LIMIT: usize = 30;

/// How many nodes a model may have, once functions are inlined and loops unrolled.
pub const NODE_LIMIT: usize = 2_000_000;

pub fn too_deep() -> Error {
    Error::unsupported(format!(
        "subgraphs and function calls nest deeper than the limit of {NESTING_LIMIT}, or a function calls itself"
    ))
}

pub fn too_many_nodes() -> Error {
    Error::unsupported(format!("the model expands to more than the limit of {NODE_LIMIT} nodes"))
}
