//! Tests on small models that are written here.

mod damage;
mod float_sizes;
mod growth;
mod malformed;
mod random;
mod variants;

use prost::Message;

use super::proto::*;
use super::{ImportOptions, parse, tensor};
use crate::ir::Program;
use crate::{Result, Tensor};

const FLOAT: i32 = 1;
const INT64: i32 = 7;
const BOOL: i32 = 9;

/// A value of a graph's interface. A size that is not a number is a name.
fn declared(name: &str, elem_type: i32, shape: &[&str]) -> ValueInfoProto {
    let size = |size: &&str| match size.parse() {
        Ok(fixed) => DimensionProto { dim_value: Some(fixed), ..Default::default() },
        Err(_) => DimensionProto { dim_param: (*size).into(), ..Default::default() },
    };
    let shape = Some(TensorShapeProto { dim: shape.iter().map(size).collect() });
    let tensor_type = Some(TensorTypeProto { elem_type, shape });
    ValueInfoProto { name: name.into(), r#type: TypeProto { tensor_type, ..Default::default() } }
}

/// A node from the words `output = Operator input..`.
fn node(text: &str) -> NodeProto {
    let words: Vec<_> = text.split(' ').map(String::from).collect();
    let (output, op_type) = (vec![words[0].clone()], words[2].clone());
    NodeProto { output, op_type, input: words[3..].into(), ..Default::default() }
}

/// A graph whose output is `y`.
fn graph(input: Vec<ValueInfoProto>, nodes: &[&str]) -> GraphProto {
    let output = vec![ValueInfoProto { name: "y".into(), ..Default::default() }];
    GraphProto {
        input,
        node: nodes.iter().map(|text| node(text)).collect(),
        output,
        ..Default::default()
    }
}

fn model(graph: GraphProto) -> ModelProto {
    let opset_import = vec![OperatorSetIdProto { domain: String::new(), version: 21 }];
    ModelProto { ir_version: 10, graph: Some(graph), opset_import, ..Default::default() }
}

fn integers(name: &str, values: &[i64]) -> TensorProto {
    tensor::encode(name, &Tensor::from_slice(&[values.len()], values).unwrap())
}

fn import(graph: GraphProto) -> Result<Program> {
    parse(model(graph).encode_to_vec(), &ImportOptions::default())
}
