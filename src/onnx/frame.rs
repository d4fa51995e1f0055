//! Where in a model some nodes lie.

use std::sync::Arc;

use super::limits::{NESTING_LIMIT, too_deep};
use super::proto::{self, NodeProto, OperatorSetIdProto};
use crate::ir::{Origins, Value};
use crate::{Error, Result};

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

    pub fn opset(&self, domain: &str) -> Result<i64> {
        let matches =
            |set: &&OperatorSetIdProto| proto::domain(&set.domain) == proto::domain(domain);
        let version = self.opsets.iter().rfind(matches).map(|set| set.version);
        // No operator that we have from another domain differs by version.
        version.or((!proto::domain(domain).is_empty()).then_some(1)).ok_or_else(|| {
            Error::invalid_model("the model names no version of ONNX's own operator set")
                .help("download or export it again")
        })
    }

    pub fn origins(&self, node: &NodeProto) -> Origins {
        Arc::new([format!("{}{}", self.prefix, node.label()).into()])
    }
}
