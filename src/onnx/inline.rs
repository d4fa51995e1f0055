//! Folds a model's external data into the model.

use bytes::Bytes;
use prost::Message;

use super::external::DataFiles;
use super::proto::{AttributeProto, GraphProto, NodeProto, SparseTensorProto, TensorProto};
use super::{file, tensor};
use crate::Result;

/// The same bytes, unless the model has external data.
pub fn with_data_inside(bytes: Bytes, data: Option<&DataFiles>) -> Result<Bytes> {
    let mut model = file::decode_model(bytes.clone())?;
    let mut tensors = Vec::new();
    model.graph.iter_mut().for_each(|graph| in_graph(graph, &mut tensors));
    for function in &mut model.functions {
        in_nodes(&mut function.node, &mut tensors);
        in_attributes(&mut function.attribute_proto, &mut tensors);
    }
    tensors.retain(|proto| proto.data_location == 1);
    if tensors.is_empty() {
        return Ok(bytes);
    }
    for proto in tensors {
        *proto = tensor::encode(&proto.name, &tensor::decode(proto, data)?);
    }
    Ok(model.encode_to_vec().into())
}

type Found<'a> = Vec<&'a mut TensorProto>;

fn in_graph<'a>(graph: &'a mut GraphProto, found: &mut Found<'a>) {
    found.extend(&mut graph.initializer);
    found.extend(graph.sparse_initializer.iter_mut().flat_map(parts));
    in_nodes(&mut graph.node, found);
}

fn in_nodes<'a>(nodes: &'a mut [NodeProto], found: &mut Found<'a>) {
    nodes.iter_mut().for_each(|node| in_attributes(&mut node.attribute, found));
}

fn in_attributes<'a>(attributes: &'a mut [AttributeProto], found: &mut Found<'a>) {
    for attribute in attributes {
        found.extend(attribute.t.as_deref_mut());
        found.extend(attribute.sparse_tensor.as_deref_mut().into_iter().flat_map(parts));
        attribute.g.iter_mut().for_each(|graph| in_graph(graph, found));
    }
}

fn parts(sparse: &mut SparseTensorProto) -> [&mut TensorProto; 2] {
    [&mut sparse.values, &mut sparse.indices]
}
