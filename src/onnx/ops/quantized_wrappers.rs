//! ONNX Runtime's `QLinear` operators: a float operator between dequantisation and quantisation.

use super::activation::leaky_relu;
use super::pooling::{average_pool, global_average_pool};
use super::quantize::Quantization;
use super::{Item, Lowering::Items, Node, Table};
use crate::Result;
use crate::ir::{Builder, Value};

pub const OPERATORS: Table = &[
    (
        "com.microsoft.QLinearAdd",
        Items(|b, node| coded(b, node, b.add(real(b, node, 0), real(b, node, 3)), 0, 6)),
    ),
    (
        "com.microsoft.QLinearAveragePool",
        Items(|b, node| pool(b, node, &|x| average_pool(b, node, x))),
    ),
    ("com.microsoft.QLinearConcat", Items(concat)),
    (
        "com.microsoft.QLinearGlobalAveragePool",
        Items(|b, node| pool(b, node, &|x| global_average_pool(b, x))),
    ),
    (
        "com.microsoft.QLinearLeakyRelu",
        Items(|b, node| {
            coded(b, node, leaky_relu(b, real(b, node, 0)?, node.float("alpha", 0.01)), 0, 3)
        }),
    ),
    (
        "com.microsoft.QLinearMul",
        Items(|b, node| coded(b, node, b.mul(real(b, node, 0), real(b, node, 3)), 0, 6)),
    ),
    (
        "com.microsoft.QLinearSigmoid",
        Items(|b, node| coded(b, node, b.sigmoid(real(b, node, 0)), 0, 3)),
    ),
    ("com.microsoft.QLinearSoftmax", Items(softmax)),
    (
        "com.microsoft.QLinearWhere",
        Items(|b, node| {
            coded(b, node, b.select(node.input(0), real(b, node, 1), real(b, node, 4)), 1, 7)
        }),
    ),
];

/// An input that is followed by its scale and zero point.
fn real(b: &Builder, node: &Node, position: usize) -> Result<Value> {
    Quantization::at(b, node, position + 1)?.dequantize(b, node.item(position))
}

/// The result in the type of the input `like`, with the scale at `scale`.
fn coded(
    b: &Builder,
    node: &Node,
    y: Result<Value>,
    like: usize,
    scale: usize,
) -> Result<Vec<Item>> {
    Ok(vec![Quantization::at(b, node, scale)?.quantize(b, node, y, node.element_type(like)?)?])
}

fn pool(b: &Builder, node: &Node, pool: &dyn Fn(Value) -> Result<Value>) -> Result<Vec<Item>> {
    let x = real(b, node, 0)?;
    let channels = if node.flag("channels_last") { node.axis(-1, x)? } else { 1 };
    coded(b, node, b.move_axis(pool(b.move_axis(x, channels, 1)?), 1, channels), 0, 3)
}

fn concat(b: &Builder, node: &Node) -> Result<Vec<Item>> {
    let parts = (2..node.inputs.len()).step_by(3).map(|position| real(b, node, position));
    coded(
        b,
        node,
        b.concat(&parts.collect::<Result<Vec<_>>>()?, node.axis(0, node.input(2)?)?),
        2,
        0,
    )
}

fn softmax(b: &Builder, node: &Node) -> Result<Vec<Item>> {
    let x = real(b, node, 0)?;
    let axis = node.axis(-1, x)?;
    let end = if node.int("opset", 13) < 13 { b.rank(x) } else { axis + 1 };
    coded(b, node, b.softmax(x, &Vec::from_iter(axis..end)), 0, 3)
}
