//! A decoded model, checked as a whole before any of it is lowered.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use rustc_hash::FxHashMap;

use super::external::DataFiles;
use super::proto::{FunctionProto, GraphProto, NodeProto, OperatorSetIdProto};
use super::{file, ops, order};
use crate::ir::Metadata;
use crate::{Error, Result};

const LATEST_OPSET: i64 = 29;

/// How deep subgraphs and function calls may nest.
pub const NESTING_LIMIT: usize = 30;

/// How many nodes a model may have, once functions are inlined and loops unrolled.
pub const NODE_LIMIT: usize = 2_000_000;

pub struct Model {
    pub graph: GraphProto,
    pub opsets: Vec<OperatorSetIdProto>,
    pub metadata: Metadata,
    pub ir_version: i64,
    /// Absent for a model in memory.
    pub data: Option<Arc<DataFiles>>,
    functions: FxHashMap<(String, String, String), FunctionProto>,
}

impl Model {
    pub fn decode(bytes: Bytes, data: Option<Arc<DataFiles>>) -> Result<Self> {
        let proto = file::decode_model(bytes)?;
        if proto.opset_import.is_empty() && proto.ir_version >= 3 {
            return Err(Error::invalid_model(
                "the model names no operator set, so it may be cut off",
            )
            .help("download or export it again"));
        }
        let is_newer = |set: &&OperatorSetIdProto| {
            ops::domain(&set.domain).is_empty() && set.version > LATEST_OPSET
        };
        if let Some(set) = proto.opset_import.iter().find(is_newer) {
            tracing::warn!(
                "the model has opset {}, and is read as opset {LATEST_OPSET}",
                set.version
            );
        }
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let graph = proto.graph.unwrap_or_default();
        let properties = proto.metadata_props.into_iter();
        let metadata = Metadata {
            producer: format!("{} {}", proto.producer_name, proto.producer_version).trim().into(),
            graph_name: graph.name.clone(),
            domain: proto.domain,
            description: text(&proto.doc_string),
            version: proto.model_version,
            properties: properties.map(|entry| (entry.key, text(&entry.value))).collect(),
        };
        let functions = proto.functions.into_iter().map(|function| {
            ((function.domain.clone(), function.name.clone(), function.overload.clone()), function)
        });
        let model = Self {
            graph,
            opsets: proto.opset_import,
            metadata,
            ir_version: proto.ir_version,
            data,
            functions: functions.collect(),
        };
        model.check_operators()?;
        Ok(model)
    }

    /// The model's own definition of a node's operator.
    pub fn function(&self, node: &NodeProto) -> Option<&FunctionProto> {
        if self.functions.is_empty() {
            return None;
        }
        self.functions.get(&(node.domain.clone(), node.op_type.clone(), node.overload.clone()))
    }

    fn check_operators(&self) -> Result<()> {
        let mut survey =
            Survey { model: self, missing: BTreeSet::new(), sizes: FxHashMap::default() };
        let nodes = survey.count(&self.graph.node, 0)?;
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

pub fn too_deep() -> Error {
    Error::unsupported(format!(
        "subgraphs and function calls nest deeper than the limit of {NESTING_LIMIT}, or a function calls itself"
    ))
}

pub fn too_many_nodes() -> Error {
    Error::unsupported(format!("the model expands to more than the limit of {NODE_LIMIT} nodes"))
}
