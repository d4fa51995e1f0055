//! Makes the messages of a model, for callers that have a graph and no file.

use bytes::Bytes;
use prost::Message;

use super::proto::{
    DimensionProto, GraphProto, ModelProto, OperatorSetIdProto, TensorProto, TensorShapeProto,
    TensorTypeProto, TypeProto, ValueInfoProto,
};
use crate::Tensor;

impl TensorProto {
    pub fn new(name: &str, tensor: &Tensor) -> Self {
        super::tensor::encode(name, tensor)
    }
}

impl ValueInfoProto {
    /// A value whose type is left to the importer.
    pub fn named(name: &str) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    /// A tensor with one of ONNX's type codes. Without `dims` its rank is unknown.
    pub fn tensor(name: &str, elem_type: i32, dims: Option<Vec<DimensionProto>>) -> Self {
        let shape = dims.map(|dim| TensorShapeProto { dim });
        let tensor_type = Some(TensorTypeProto { elem_type, shape });
        Self { name: name.into(), r#type: TypeProto { tensor_type, ..TypeProto::default() } }
    }
}

impl GraphProto {
    /// The bytes of a model with this graph.
    pub fn into_model(self, opset_import: Vec<OperatorSetIdProto>) -> Bytes {
        let model =
            ModelProto { ir_version: 10, graph: Some(self), opset_import, ..Default::default() };
        model.encode_to_vec().into()
    }
}
