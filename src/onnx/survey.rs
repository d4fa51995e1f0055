//! Checks a model as a whole, before any of it is lowered.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::limits::{NESTING_LIMIT, NODE_LIMIT, too_deep, too_many_nodes};
use super::model::Model;
use super::proto::{FunctionProto, NodeProto};
use super::{ops, order};
use crate::{Error, Result};

/// Refuses a model with unknown operators, or past the limits.
pub fn check(model: &Model) -> Result<()> {
    let mut survey = Survey { model, missing: BTreeSet::new(), sizes: FxHashMap::default() };
    let nodes = survey.count(&model.graph.node, 0)?;
    if !survey.missing.is_empty() {
        let names = Vec::from_iter(survey.missing).join(", ");
        let help = match names.contains("com.microsoft.nchwc.") {
            true => "ONNX Runtime laid this model out for one CPU: use the original file",
            false => "`hipwright onnx --list` prints the supported ones",
        };
        return Err(Error::unsupported(format!("unsupported operators: {names}")).help(help));
    }
    if nodes > NODE_LIMIT { Err(too_many_nodes()) } else { Ok(()) }
}

/// Walks every node that a model can reach.
struct Survey<'a> {
    model: &'a Model,
    missing: BTreeSet<String>,
    /// The inlined size of each function that has been walked.
    sizes: FxHashMap<*const FunctionProto, usize>,
}

impl Survey<'_> {
    fn count(&mut self, nodes: &[NodeProto], depth: usize) -> Result<usize> {
        if depth > NESTING_LIMIT {
            return Err(too_deep());
        }
        let mut total = nodes.len();
        for node in nodes {
            for graph in node.subgraphs() {
                // A branch may be lowered only when a run takes it, but a cycle is refused now.
                order::schedule(&graph.node, &[], &|_| true)
                    .map_err(|error| error.at(node.place()))?;
                total = total.saturating_add(self.count(&graph.node, depth + 1)?);
            }
            if let Some(function) = self.model.function(node) {
                let size = match self.sizes.get(&std::ptr::from_ref(function)) {
                    Some(&size) => size,
                    None => self.count(&function.node, depth + 1)?,
                };
                self.sizes.insert(function, size);
                total = total.saturating_add(size);
            } else if ops::find(node).is_none() {
                self.missing.insert(ops::qualified_name(node).escape_debug().to_string());
            }
        }
        Ok(total)
    }
}
