//! Writes some of a graph's nodes as an ONNX model, which the importer then reads like any other.

use std::collections::HashSet;

use hipwright::Result;
use hipwright::onnx::Bytes;
use hipwright::onnx::proto::{AttributeProto, GraphProto, NodeProto, ValueInfoProto};
use ort_sys::OrtOpAttrType as Kind;

use crate::graph::{Attribute, Graph, Node, Value};

/// Which constants a model holds. The others become its inputs.
#[derive(Clone, Copy, PartialEq)]
pub enum Constants {
    All,
    /// Those that could be shapes or axes, which is enough to try the import.
    Small,
}

/// The graph of `nodes`, whose inputs are whatever they read from outside.
pub fn excerpt(nodes: &[Node], outputs: &[Value], constants: Constants) -> Result<GraphProto> {
    let (mut graph, mut known) = (GraphProto::default(), HashSet::new());
    for &node in nodes {
        for value in node.reads()? {
            if !known.insert(value.name()?) {
                continue;
            }
            if value.is_constant()? && (constants == Constants::All || is_small(value)?) {
                graph.initializer.push(value.constant()?);
            } else {
                graph.input.push(declare(value)?);
            }
        }
        graph.node.push(translate_node(node)?);
        known.extend(graph.node.last().into_iter().flat_map(|it| it.output.clone()));
    }
    graph.output = named(outputs)?;
    Ok(graph)
}

fn is_small(value: Value) -> Result<bool> {
    const MOST_ELEMENTS: i64 = 256;
    let dims = value.tensor_type()?.1.unwrap_or_default();
    Ok(dims.iter().map(|dim| dim.dim_value.unwrap_or(1)).fold(1, i64::saturating_mul)
        <= MOST_ELEMENTS)
}

fn declare(value: Value) -> Result<ValueInfoProto> {
    let (code, dims) = value.tensor_type()?;
    Ok(ValueInfoProto::tensor(&value.name()?, code, dims))
}

fn named(values: &[Value]) -> Result<Vec<ValueInfoProto>> {
    values.iter().map(|value| Ok(ValueInfoProto::named(&value.name()?))).collect()
}

/// The body of a branch or a loop.
fn subgraph(graph: Graph) -> Result<GraphProto> {
    let declared =
        |value: Value| declare(value).or_else(|_| Ok(ValueInfoProto::named(&value.name()?)));
    let all = |values: Vec<Value>| values.into_iter().map(declared).collect::<Result<_>>();
    let mut body = GraphProto {
        node: graph.nodes()?.into_iter().map(translate_node).collect::<Result<_>>()?,
        input: all(graph.inputs()?)?,
        output: all(graph.outputs()?)?,
        ..GraphProto::default()
    };
    for value in graph.initializers()? {
        if !value.is_captured()? {
            body.initializer.push(value.constant()?);
        }
    }
    Ok(body)
}

fn translate_node(node: Node) -> Result<NodeProto> {
    let names = |values: Vec<Option<Value>>| {
        values
            .into_iter()
            .map(|it| it.map_or(Ok(String::new()), Value::name))
            .collect::<Result<_>>()
    };
    let mut attribute = Vec::new();
    for each in node.attributes()? {
        attribute.extend(translate_attribute(each)?);
    }
    for (name, graph) in node.subgraphs()? {
        attribute.push(AttributeProto {
            name,
            g: Some(subgraph(graph)?.into()),
            ..Default::default()
        });
    }
    Ok(NodeProto {
        name: node.name()?,
        op_type: node.operator()?,
        domain: node.domain()?,
        input: names(node.inputs()?)?,
        output: names(node.outputs()?)?,
        attribute,
        ..NodeProto::default()
    })
}

/// Any attribute but a graph.
fn translate_attribute(attribute: Attribute) -> Result<Option<AttributeProto>> {
    let mut proto = AttributeProto { name: attribute.name()?, ..AttributeProto::default() };
    let integers = || numbers(attribute, i64::from_ne_bytes);
    let floats = || numbers(attribute, f32::from_ne_bytes);
    let strings = || -> Result<Vec<Bytes>> {
        let bytes = attribute.bytes()?;
        let pieces = bytes.split_inclusive(|&byte| byte == 0);
        Ok(pieces.map(|it| Bytes::copy_from_slice(it.strip_suffix(&[0]).unwrap_or(it))).collect())
    };
    match attribute.kind()? {
        Kind::ORT_OP_ATTR_INT => proto.i = integers()?.pop(),
        Kind::ORT_OP_ATTR_INTS => proto.ints = integers()?,
        Kind::ORT_OP_ATTR_FLOAT => proto.f = floats()?.pop(),
        Kind::ORT_OP_ATTR_FLOATS => proto.floats = floats()?,
        Kind::ORT_OP_ATTR_STRING => proto.s = strings()?.pop().unwrap_or_default(),
        Kind::ORT_OP_ATTR_STRINGS => proto.strings = strings()?,
        Kind::ORT_OP_ATTR_TENSOR => proto.t = Some(attribute.tensor()?.into()),
        Kind::ORT_OP_ATTR_GRAPH | Kind::ORT_OP_ATTR_UNDEFINED => return Ok(None),
    }
    Ok(Some(proto))
}

fn numbers<T, const BYTES: usize>(
    attribute: Attribute,
    decode: fn([u8; BYTES]) -> T,
) -> Result<Vec<T>> {
    Ok(attribute.bytes()?.as_chunks().0.iter().copied().map(decode).collect())
}
