//! Lowers graphs and function bodies, a node at a time.

use std::sync::Arc;

use super::frame::Frame;
use super::item::{Item, Names};
use super::limits::{NODE_LIMIT, too_many_nodes};
use super::node::Node;
use super::proto::{AttributeProto, FunctionProto, GraphProto, NodeProto};
use super::scope::Scope;
use super::{ops, order, tensor};
use crate::error::require;
use crate::ir::Type;
use crate::{Error, ErrorKind, Result};

const TENSOR_GIB_LIMIT: i64 = 256;

/// Lowers a graph whose inputs and captured values are in `names`, and returns its outputs.
pub fn lower_graph(
    scope: &Scope,
    frame: &Frame,
    graph: &GraphProto,
    mut names: Names,
) -> Result<Vec<Item>> {
    let outputs = graph.output_names();
    let stored: rustc_hash::FxHashSet<_> = graph.initializer_names().collect();
    let is_given = |name: &str| names.contains_key(name) || stored.contains(name);
    let nodes = order::schedule(&graph.node, &outputs, &is_given)?;
    let data = scope.import.model.data.as_deref();
    let dense = graph.initializer.iter().map(|proto| tensor::decode(proto, data));
    let sparse = graph.sparse_initializer.iter().map(|proto| tensor::decode_sparse(proto, data));
    for (name, decoded) in graph.initializer_names().zip(dense.chain(sparse)) {
        let decoded = decoded.map_err(|error| error.at(format!("initializer {name:?}")))?;
        if !names.contains_key(name) {
            scope.builder.set_origins(Arc::new([name.into()]));
            names.insert(name.into(), scope.literal(decoded)?);
        }
    }
    lower_nodes(scope, frame, &nodes, names, &outputs)
}

fn lower_nodes(
    scope: &Scope,
    frame: &Frame,
    nodes: &[&NodeProto],
    mut names: Names,
    outputs: &[&str],
) -> Result<Vec<Item>> {
    let lowered = &scope.import.lowered_nodes;
    lowered.set(lowered.get() + nodes.len() + 1);
    if lowered.get() > NODE_LIMIT {
        return Err(too_many_nodes());
    }
    let item = |names: &Names, name: &str| names.get(name).cloned().unwrap_or(Item::Absent);
    for proto in nodes {
        let inputs = proto.input.iter().map(|name| item(&names, name)).collect();
        let opset = frame.opset(&proto.domain).map_err(|error| error.at(proto.place()))?;
        let node = Node { proto, scope, frame, names: &names, inputs, opset };
        let results = lower_node(&node).map_err(|error| error.at(proto.place()))?;
        let named = proto.output.iter().cloned().zip(results);
        names.extend(named.filter(|(name, _)| !name.is_empty()));
    }
    Ok(outputs.iter().map(|name| item(&names, name)).collect())
}

fn lower_node(node: &Node) -> Result<Vec<Item>> {
    let scope = node.scope;
    scope.builder.set_origins(node.frame.origins(node.proto));
    let results = match scope.import.model.function(node.proto) {
        Some(function) => call(node, function)?,
        None => ops::lower(node)?,
    };
    let surplus = (results.len()..node.proto.output.len()).any(|output| node.wants_output(output));
    require!(!surplus, "the node lists more than the operator's {} outputs", results.len());
    let mut finish =
        |value| check_size(&scope.builder.ty(value)).and_then(|()| scope.simplified(value));
    results.iter().map(|item| item.map(&mut finish)).collect()
}

/// Fusion may never store such a tensor, and would then spend hours where it should refuse.
fn check_size(ty: &Type) -> Result<()> {
    match (ty.elements() * ty.dtype.size()).constant() {
        Some(bytes) if bytes > TENSOR_GIB_LIMIT << 30 => Err(Error::new(
            ErrorKind::OutOfMemory,
            format!(
                "a {} tensor of shape {:?} does not fit in memory: the limit is {TENSOR_GIB_LIMIT} GiB",
                ty.dtype, ty.shape
            ),
        )),
        _ => Ok(()),
    }
}

fn call(node: &Node, function: &FunctionProto) -> Result<Vec<Item>> {
    let mut body = function.node.clone();
    let argument = |name: &str| {
        let default = function.attribute_proto.iter().find(|default| default.name == name);
        node.attribute(name).or(default).cloned()
    };
    resolve_references(&mut body, &argument);
    let inputs = function.input.iter().enumerate();
    let names: Names =
        inputs.map(|(position, name)| (name.clone(), node.item(position).clone())).collect();
    let outputs: Vec<_> = function.output.iter().map(String::as_str).collect();
    let nodes = order::schedule(&body, &outputs, &|name| names.contains_key(name))?;
    let opsets = [node.frame.opsets, &function.opset_import].concat();
    let prefix = format!("{}{}/", node.frame.prefix, node.proto.label());
    let frame = Frame { opsets: &opsets, prefix, ..node.frame.deeper()? };
    lower_nodes(node.scope, &frame, &nodes, names, &outputs)
}

/// Replaces each attribute that refers to one of the caller's, and drops it if there is none.
fn resolve_references(nodes: &mut [NodeProto], argument: &dyn Fn(&str) -> Option<AttributeProto>) {
    for node in nodes {
        let resolve = |mut attribute: AttributeProto| {
            if !attribute.ref_attr_name.is_empty() {
                let given = argument(&attribute.ref_attr_name)?;
                return Some(AttributeProto { name: attribute.name, ..given });
            }
            if let Some(graph) = &mut attribute.g {
                resolve_references(&mut graph.node, argument);
            }
            Some(attribute)
        };
        node.attribute =
            std::mem::take(&mut node.attribute).into_iter().filter_map(resolve).collect();
    }
}
