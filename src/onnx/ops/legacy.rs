//! Experimental operators that ONNX has dropped, and that old converters' models still hold.

use super::activation::{named, scaled};
use super::convolution::with_channel_bias;
use super::{Lowering::One, Node, Table};
use crate::ir::{Builder, Dim, Value};
use crate::tensor::Scalar;
use crate::{DType, Error, Result, Tensor};

pub const OPERATORS: Table = &[
    ("Affine", One(|b, node| with_parameters(b, node, "affine"))),
    ("ConstantFill", One(constant_fill)),
    ("Crop", One(crop)),
    ("DynamicSlice", One(super::slice::slice)),
    ("ImageScaler", One(image_scaler)),
    ("ParametricSoftplus", One(|b, node| with_parameters(b, node, "parametricsoftplus"))),
    ("Scale", One(|b, node| scaled(b, node.input(0), node.float("scale", 1.0)))),
    ("ScaledTanh", One(|b, node| with_parameters(b, node, "scaledtanh"))),
];

fn with_parameters(b: &Builder, node: &Node, activation: &str) -> Result<Value> {
    named(b, activation, node.input(0)?, node.float("alpha", 1.0), node.float("beta", 0.0))
}

fn constant_fill(b: &Builder, node: &Node) -> Result<Value> {
    let mut shape = match node.optional(0) {
        Some(input) if !node.flag("input_as_shape") => b.shape(input),
        _ => node.scope.sizes(node.list_value("shape", 0)?)?,
    };
    shape.extend(node.ints("extra_shape").unwrap_or_default().iter().copied().map(Dim::from));
    b.full(Scalar::from_f64(node.dtype("dtype", DType::F32)?, node.float("value", 0.0)), &shape)
}

/// `scale` is the result's height and width, and overrides the bottom and right borders.
fn crop(b: &Builder, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    let [_, _, height, width] = node.dims(x)?;
    let &[left, top, right, bottom] = &node.required("border")?.ints[..] else {
        return Err(Error::invalid_model("`border` must hold four numbers"));
    };
    let [height, width] = match node.ints("scale") {
        Some(&[height, width]) => [height.into(), width.into()],
        _ => [height - top - bottom, width - left - right],
    };
    b.narrow(b.narrow(x, 2, top, height), 3, left, width)
}

fn image_scaler(b: &Builder, node: &Node) -> Result<Value> {
    let x = b.mul(node.input(0), node.float("scale", 1.0))?;
    let bias = node
        .attribute("bias")
        .map(|bias| b.literal(Tensor::from_slice(&[bias.floats.len()], &bias.floats)?));
    with_channel_bias(b, x, bias.transpose()?)
}
