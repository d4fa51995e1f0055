//! A decoded model.

use std::sync::Arc;

use bytes::Bytes;
use rustc_hash::FxHashMap;

use super::external::DataFiles;
use super::file;
use super::proto::{FunctionProto, GraphProto, NodeProto, OperatorSetIdProto, domain};
use crate::ir::Metadata;
use crate::{Error, Result};

const LATEST_OPSET: i64 = 29;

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
        let mut proto = file::decode_model(bytes)?;
        if proto.opset_import.is_empty() && proto.ir_version >= 3 {
            return Err(Error::invalid_model(
                "the model names no operator set, so it may be cut off",
            )
            .help("download or export it again"));
        }
        if proto.ir_version < 3 {
            proto.opset_import.push(OperatorSetIdProto { domain: String::new(), version: 1 });
        }
        // Of a domain's entries the last counts, and ONNX wants that to be the highest.
        let lists = proto.functions.iter_mut().map(|function| &mut function.opset_import);
        lists.chain([&mut proto.opset_import]).for_each(|list| list.sort_by_key(|set| set.version));
        let is_newer = |set: &&OperatorSetIdProto| {
            domain(&set.domain).is_empty() && set.version > LATEST_OPSET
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
        Ok(Self {
            graph,
            opsets: proto.opset_import,
            metadata,
            ir_version: proto.ir_version,
            data,
            functions: functions.collect(),
        })
    }

    /// The model's own definition of a node's operator.
    pub fn function(&self, node: &NodeProto) -> Option<&FunctionProto> {
        if self.functions.is_empty() {
            return None;
        }
        self.functions.get(&(node.domain.clone(), node.op_type.clone(), node.overload.clone()))
    }
}
