//! Matrix products and convolutions on 8-bit codes.

use super::Lowering::{Items, One};
use super::activation::{plus, scaled};
use super::convolution::{fitted, with_channel_bias};
use super::matrix::oriented;
use super::quantize::{Quantization, dynamic_quantize, zero_point};
use super::window::{sliding, spatial};
use super::{Item, Node, Table};
use crate::ir::{Builder, Codes, Value};
use crate::{DType, Result};

pub const OPERATORS: Table = &[
    (
        "ConvInteger",
        One(|b, node| integer_conv(b, node, codes(b, node, 0, 2)?, codes(b, node, 1, 3)?)),
    ),
    (
        "MatMulInteger",
        One(|b, node| b.integer_matmul(codes(b, node, 0, 2)?, codes(b, node, 1, 3)?)),
    ),
    ("QLinearConv", Items(linear_conv)),
    ("QLinearMatMul", Items(linear_matmul)),
    ("com.microsoft.DynamicQuantizeMatMul", One(dynamic_matmul)),
    ("com.microsoft.MatMulIntegerToFloat", One(matmul_to_float)),
    ("com.microsoft.QGemm", Items(gemm)),
    ("com.microsoft.QLinearConv", Items(linear_conv)),
];

/// The codes at an input position, with the zero point at another.
pub fn codes(b: &Builder, node: &Node, values: usize, zero: usize) -> Result<Codes> {
    Codes::new(b, node.input(values)?, zero_point(b, node, zero)?)
}

fn integer_conv(b: &Builder, node: &Node, mut x: Codes, mut w: Codes) -> Result<Value> {
    let groups = node.count("group", Some(1))?;
    let sliding = sliding(node, spatial(&b.shape(x.values))?, spatial(&b.shape(w.values))?)?;
    [x.values, w.values] = fitted(b, node, x.values, w.values, groups)?;
    b.integer_convolution(x, w, sliding, groups)
}

/// Requantises an i32 product with the scale `scale` as the inputs from `position` on say.
fn requantize(
    b: &Builder,
    node: &Node,
    product: Value,
    scale: Value,
    position: usize,
) -> Result<Item> {
    let output = Quantization::at(b, node, position)?;
    let to = node.element_type(position + 1).or(node.element_type(0))?;
    output.encode(b, node, b.mul(b.cast(product, DType::F32), b.div(scale, output.scale))?, to)
}

fn linear_conv(b: &Builder, node: &Node) -> Result<Vec<Item>> {
    let mut x = codes(b, node, 0, 2)?;
    let channels = if node.flag("channels_last") { node.axis(-1, x.values)? } else { 1 };
    x.values = b.move_axis(x.values, channels, 1)?;
    let product =
        with_channel_bias(b, integer_conv(b, node, x, codes(b, node, 3, 5)?)?, node.optional(8))?;
    let scale = b.mul(Quantization::at(b, node, 1)?.scale, Quantization::at(b, node, 4)?.scale);
    let y = requantize(b, node, product, b.along(scale, 1, b.rank(product))?, 6)?;
    Ok(vec![y.map(&mut |y| b.move_axis(y, 1, channels))?])
}

fn linear_matmul(b: &Builder, node: &Node) -> Result<Vec<Item>> {
    let x = Quantization::at(b, node, 1)?.arranged(b, &|x| b.per_row(x))?;
    let y = Quantization::at(b, node, 4)?;
    if node.element_type(0)?.narrow().or(node.element_type(3)?.narrow()).is_some() {
        let product = b.matmul(x.dequantize(b, node.item(0)), y.dequantize(b, node.item(3)));
        return Ok(vec![Quantization::at(b, node, 6)?.quantize(
            b,
            node,
            product,
            node.element_type(7)?,
        )?]);
    }
    let product = b.integer_matmul(codes(b, node, 0, 2)?, codes(b, node, 3, 5)?)?;
    Ok(vec![requantize(b, node, product, b.mul(x.scale, y.scale)?, 6)?])
}

fn gemm(b: &Builder, node: &Node) -> Result<Vec<Item>> {
    let operand = |flag, position| {
        Codes::new(
            b,
            oriented(b, node, flag, node.input(position)?)?,
            zero_point(b, node, position + 2)?,
        )
    };
    let product =
        plus(b, b.integer_matmul(operand("transA", 0)?, operand("transB", 3)?), node.optional(6))?;
    let scale = scaled(b, b.mul(node.input(1), node.input(4)), node.float("alpha", 1.0))?;
    Ok(vec![match node.optional(7) {
        Some(_) => requantize(b, node, product, scale, 7)?,
        None => b.mul(b.cast(product, DType::F32), scale)?.into(),
    }])
}

/// `(x y) * scale + bias` in the scale's type.
pub fn real_product(
    b: &Builder,
    x: Codes,
    y: Codes,
    scale: Value,
    bias: Option<Value>,
) -> Result<Value> {
    let product = b.mul(b.cast(b.integer_matmul(x, y), DType::F32), b.cast(scale, DType::F32));
    b.cast(plus(b, product, bias), b.dtype(scale))
}

fn matmul_to_float(b: &Builder, node: &Node) -> Result<Value> {
    let scale = b.mul(node.input(2), node.input(3))?;
    real_product(b, codes(b, node, 0, 4)?, codes(b, node, 1, 5)?, scale, node.optional(6))
}

fn dynamic_matmul(b: &Builder, node: &Node) -> Result<Value> {
    let [values, scale, zero] = dynamic_quantize(b, node.input(0)?)?;
    let (x, y) = (Codes::new(b, values, Some(zero))?, codes(b, node, 1, 3)?);
    real_product(b, x, y, b.mul(scale, node.input(2))?, node.optional(4))
}
