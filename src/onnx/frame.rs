//! Where in a model some nodes lie.

use std::sync::Arc;

use super::limits::{NESTING_LIMIT, too_deep};
use super::proto::{self, NodeProto, OperatorSetIdProto};
use crate::Result;
use crate::ir::{Origins, Value};

#[derive(Clone, Default)]
pub struct Frame<'a> {
    pub opsets: &'a [OperatorSetIdProto],
    /// The calling nodes, for the names of nodes inside functions.
    pub prefix: String,
    pub depth: usize,
    /// The index of each loop around them, the outermost first. Random numbers depend on these.
    pub iterations: Vec<Value>,
}

impl<'a> Frame<'a> {
    pub fn new(opsets: &'a [OperatorSetIdProto]) -> Self {
        Self { opsets, ..Self::default() }
    }

    pub fn deeper(&self) -> Result<Self> {
        match self.depth < NESTING_LIMIT {
            true => Ok(Self { depth: self.depth + 1, ..self.clone() }),
            false => Err(too_deep()),
        }
    }

    pub fn opset(&self, domain: &str) -> i64 {
        let matches =
            |set: &&OperatorSetIdProto| proto::domain(&set.domain) == proto::domain(domain);
        self.opsets.iter().rfind(matches).map_or(1, |set| set.version)
    }

    pub fn origins(&self, node: &NodeProto) -> Origins {
        Arc::new([format!("{}{}", self.prefix, node.label()).into()])
    }
}
