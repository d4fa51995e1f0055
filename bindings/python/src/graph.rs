//! Graphs as lists: one that Python builds, and the instructions of one that was imported.

use std::collections::BTreeMap;

use hipwright::ir::{Op, Program};
use hipwright::onnx::ElementType;
use hipwright::onnx::proto::{
    AttributeProto, DimensionProto, GraphProto, NodeProto, OperatorSetIdProto, TensorProto,
    ValueInfoProto,
};
use hipwright::session::Interface;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::arrays;
use crate::model::{Described, describe};

const OPSET: i64 = 21;

#[derive(FromPyObject)]
pub enum Attribute {
    Integer(i64),
    Float(f32),
    Integers(Vec<i64>),
}

/// An ONNX operator, its inputs, its output and its attributes.
type Node = (String, Vec<String>, String, BTreeMap<String, Attribute>);

fn node((op_type, input, output, attributes): Node) -> NodeProto {
    let attribute = |(name, value)| match value {
        Attribute::Integer(i) => AttributeProto { name, i: Some(i), ..Default::default() },
        Attribute::Float(f) => AttributeProto { name, f: Some(f), ..Default::default() },
        Attribute::Integers(ints) => AttributeProto { name, ints, ..Default::default() },
    };
    let attribute = attributes.into_iter().map(attribute).collect();
    NodeProto { op_type, input, output: vec![output], attribute, ..Default::default() }
}

/// An ONNX model. An input is a name, a dtype and lengths, of which the unknown ones are `None`.
#[pyfunction]
pub fn encode_graph<'py>(
    py: Python<'py>,
    inputs: Vec<(String, Bound<'py, PyAny>, Vec<Option<i64>>)>,
    literals: Vec<(String, Bound<'py, PyAny>)>,
    nodes: Vec<Node>,
    outputs: Vec<String>,
) -> PyResult<Bound<'py, PyBytes>> {
    let mut graph =
        GraphProto { node: nodes.into_iter().map(node).collect(), ..Default::default() };
    for (name, dtype, lengths) in inputs {
        let dims =
            lengths.into_iter().map(|dim_value| DimensionProto { dim_value, ..Default::default() });
        let code = arrays::element_type(&dtype)?.code();
        graph.input.push(ValueInfoProto::tensor(&name, code, Some(dims.collect())));
    }
    for (name, array) in literals {
        graph.initializer.push(TensorProto::new(&name, &arrays::to_tensor(&array)?));
    }
    graph.output = outputs.iter().map(|name| ValueInfoProto::named(name)).collect();
    let opset = OperatorSetIdProto { domain: String::new(), version: OPSET };
    Ok(PyBytes::new(py, &graph.into_model(vec![opset])))
}

/// An imported program, whose instructions are known by their positions.
#[pyclass(frozen, module = "hipwright._native")]
pub struct Listing(Program);

impl Listing {
    pub fn new(program: Program) -> Self {
        Self(program)
    }
}

#[pymethods]
impl Listing {
    /// Each one's operation, text, inputs and first result's type.
    #[expect(clippy::type_complexity)]
    fn instructions<'py>(
        &self,
        py: Python<'py>,
    ) -> PyResult<Vec<(String, String, Vec<usize>, Option<Described<'py>>)>> {
        let (interface, mut rows) = (Interface::of(&self.0), Vec::new());
        for (_, it) in self.0.main.instructions() {
            let inputs = it.inputs.iter().map(|input| input.node.index()).collect();
            let ty = it
                .types
                .first()
                .map(|ty| describe(py, &interface, ElementType::Plain(ty.dtype), &ty.shape));
            rows.push((it.op.name(), it.op.to_string(), inputs, ty.transpose()?));
        }
        Ok(rows)
    }

    fn outputs(&self) -> Vec<usize> {
        self.0.main.outputs().iter().map(|output| output.node.index()).collect()
    }

    fn literal<'py>(
        &self,
        py: Python<'py>,
        position: usize,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        match self.0.main.instructions().nth(position).map(|(_, it)| &it.op) {
            Some(Op::Literal(tensor)) => arrays::to_array(py, tensor.clone()).map(Some),
            _ => Ok(None),
        }
    }
}
