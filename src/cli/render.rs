//! Programs as JSON, as Graphviz graphs, and as files for Netron.

use serde_json::{Value as Json, json};

use crate::ir::{Dim, Module, Op, Origins, Program, Type, Value};
use crate::onnx::proto::{
    AttributeProto, DimensionProto, GraphProto, NodeProto, OperatorSetIdProto, ValueInfoProto,
};
use crate::onnx::{Bytes, ElementType};
use crate::target::StepInfo;

pub fn program_json(program: &Program) -> Json {
    let metadata = &program.metadata;
    json!({
        "producer": metadata.producer,
        "graph_name": metadata.graph_name,
        "properties": metadata.properties,
        "output_names": program.output_names,
        "main": module_json(&program.main),
    })
}

fn module_json(module: &Module) -> Json {
    let names = |values: &[Value]| Vec::from_iter(values.iter().map(|&it| module.value_name(it)));
    let instructions = module.instructions().map(|(node, instruction)| {
        let submodules = instruction.op.submodules().into_iter().map(|inner| module_json(inner));
        json!({
            "name": module.value_name(node.into()),
            "op": instruction.op.name(),
            "text": instruction.op.to_string(),
            "inputs": names(&instruction.inputs),
            "types": Vec::from_iter(instruction.types.iter().map(type_json)),
            "onnx_nodes": origins_json(&instruction.origins),
            "modules": Vec::from_iter(submodules),
        })
    });
    json!({ "instructions": Vec::from_iter(instructions), "outputs": names(module.outputs()) })
}

pub fn step_json(step: &StepInfo) -> Json {
    json!({
        "name": step.name,
        "text": step.text,
        "onnx_nodes": origins_json(&step.origins),
        "flops": size_json(&step.flops),
        "bytes": size_json(&step.bytes),
    })
}

pub fn origins_json(origins: &Origins) -> Json {
    origins.iter().map(|name| &**name).collect()
}

fn type_json(ty: &Type) -> Json {
    json!({ "type": ty.dtype.name(), "shape": Vec::from_iter(ty.shape.iter().map(size_json)) })
}

/// A number, or a formula in a string.
fn size_json(size: &Dim) -> Json {
    size.constant().map_or_else(|| size.to_string().into(), Json::from)
}

/// The main module's data flow.
pub fn graphviz(program: &Program, brief: bool) -> String {
    let module = &program.main;
    let mut lines = vec!["digraph {".to_owned(), "  node [shape=box];".to_owned()];
    for (node, instruction) in module.instructions() {
        let types = instruction.types.iter().map(|ty| format!("{} {:?}", ty.dtype, ty.shape));
        let label = match brief {
            true => vec![instruction.op.name()],
            false => [instruction.op.to_string()].into_iter().chain(types).collect(),
        };
        lines.push(format!("  n{} [label={}];", node.index(), quoted(&label)));
        let edge = |input: &Value| format!("  n{} -> n{};", input.node.index(), node.index());
        lines.extend(instruction.inputs.iter().map(edge));
    }
    for (position, (name, value)) in program.output_names.iter().zip(module.outputs()).enumerate() {
        let label = quoted(&[name.escape_debug().to_string()]);
        lines.push(format!("  output{position} [shape=oval, label={label}];"));
        lines.push(format!("  n{} -> output{position};", value.node.index()));
    }
    lines.join("\n") + "\n}\n"
}

/// A dot string that shows these lines as they are.
fn quoted(lines: &[String]) -> String {
    let escape =
        |line: &String| line.replace('\\', r"\\").replace('"', "\\\"").replace('&', "&amp;");
    format!("\"{}\"", Vec::from_iter(lines.iter().map(escape)).join(r"\n"))
}

/// An ONNX model whose operators are the main module's primitives. It can be drawn, but not run.
pub fn netron(program: &Program) -> Bytes {
    const DOMAIN: &str = "hipwright";
    const STRING_ATTRIBUTE: i32 = 3;
    let (module, mut graph) = (&program.main, GraphProto::default());
    let declare = |value: Value| {
        let Type { dtype, shape } = module.ty(value);
        let dim = |size: &Dim| match size.constant() {
            None => DimensionProto { dim_param: size.to_string(), dim_value: None },
            dim_value => DimensionProto { dim_value, ..Default::default() },
        };
        let (name, code) = (module.value_name(value), ElementType::Plain(*dtype).code());
        ValueInfoProto::tensor(&name, code, Some(shape.iter().map(dim).collect()))
    };
    graph.input = module.parameters().map(|(value, ..)| declare(value)).collect();
    graph.output = module.outputs().iter().copied().map(declare).collect();
    let computed = module.instructions().filter(|(_, it)| !matches!(it.op, Op::Parameter { .. }));
    for (node, instruction) in computed {
        let results = (0..instruction.types.len()).map(|result| Value { node, result });
        let (name, s) = ("text".into(), module.line(node).into());
        graph.node.push(NodeProto {
            name: instruction.origins.join(", "),
            op_type: instruction.op.name(),
            domain: DOMAIN.into(),
            input: instruction.inputs.iter().map(|&it| module.value_name(it)).collect(),
            output: results.map(|it| module.value_name(it)).collect(),
            attribute: vec![AttributeProto {
                name,
                s,
                r#type: STRING_ATTRIBUTE,
                ..Default::default()
            }],
            ..Default::default()
        });
    }
    graph.into_model(vec![OperatorSetIdProto { domain: DOMAIN.into(), version: 1 }])
}
