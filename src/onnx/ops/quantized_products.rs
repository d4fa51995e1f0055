//! Matrix products and convolutions on 8-bit codes.
//!
//! The product itself stays in 8 bits. Zero points become corrections to its i32 result:
//! `sum((x - a)(y - b)) = sum(x y) - b sum(x) - a sum(y - b)`.

use super::Lowering::{Items, One};
use super::activation::{plus, scaled};
use super::convolution::{convolution, with_channel_bias};
use super::matrix::oriented;
use super::quantize::{Quantization, dynamic_quantize, zero_point};
use super::window::{sliding, spatial};
use super::{Item, Node, Table};
use crate::ir::{Builder, Dim, ReduceKind::Sum, Sliding, Value};
use crate::tensor::Scalar;
use crate::{DType, Error, Result};

pub const OPERATORS: Table = &[
    (
        "ConvInteger",
        One(|b, node| integer_conv(b, node, Codes::at(b, node, 0, 2)?, Codes::at(b, node, 1, 3)?)),
    ),
    (
        "MatMulInteger",
        One(|b, node| integer_matmul(b, Codes::at(b, node, 0, 2)?, Codes::at(b, node, 1, 3)?)),
    ),
    ("QLinearConv", Items(linear_conv)),
    ("QLinearMatMul", Items(linear_matmul)),
    ("com.microsoft.DynamicQuantizeMatMul", One(dynamic_matmul)),
    ("com.microsoft.MatMulIntegerToFloat", One(matmul_to_float)),
    ("com.microsoft.QGemm", Items(gemm)),
    ("com.microsoft.QLinearConv", Items(linear_conv)),
];

/// Codes as i8, with their i32 zero point.
#[derive(Clone, Copy)]
pub struct Codes {
    values: Value,
    zero: Option<Value>,
}

impl Codes {
    pub fn at(b: &Builder, node: &Node, values: usize, zero: usize) -> Result<Self> {
        Self::new(b, node.input(values)?, zero_point(b, node, zero)?)
    }

    fn new(b: &Builder, values: Value, zero: Option<Value>) -> Result<Self> {
        let zero = zero.map(|zero| b.cast(zero, DType::I32)).transpose()?;
        match b.dtype(values) {
            DType::I8 => Ok(Self { values, zero }),
            DType::U8 => Ok(Self {
                values: b.cast(b.sub(b.cast(values, DType::I32), 128), DType::I8)?,
                zero: Some(plus(b, b.scalar(Scalar::new(-128i32)), zero)?),
            }),
            other => Err(Error::invalid_model(format!("expected 8-bit integers, found {other}"))),
        }
    }

    fn wide(self, b: &Builder) -> Result<Value> {
        b.cast(self.values, DType::I32)
    }

    fn centred(self, b: &Builder) -> Result<Value> {
        self.zero.map_or(self.wide(b), |zero| b.sub(self.wide(b), zero))
    }
}

/// A parameter of a product's left operand, which has one value for each row if it is a vector.
fn per_row(b: &Builder, parameter: Value) -> Result<Value> {
    if b.rank(parameter) == 1 { b.unsqueeze(parameter, 1) } else { Ok(parameter) }
}

pub fn integer_matmul(b: &Builder, x: Codes, y: Codes) -> Result<Value> {
    let shape = b.shape(b.matmul(x.values, y.values)?);
    let matrix = |codes: Codes, axis| match b.rank(codes.values) {
        1 => b.unsqueeze(codes.values, axis).map(|values| Codes { values, ..codes }),
        _ => Ok(codes),
    };
    let (x, y) = (matrix(x, 0)?, matrix(y, 1)?);
    let mut product = b.matmul(x.values, y.values)?;
    if let Some(zero) = y.zero {
        product = b.sub(product, b.mul(b.reduce(Sum, x.wide(b), &[b.rank(x.values) - 1]), zero))?;
    }
    if let Some(zero) = x.zero {
        let columns = b.reduce(Sum, y.centred(b), &[b.rank(y.values) - 2]);
        product = b.sub(product, b.mul(columns, per_row(b, zero)))?;
    }
    b.reshape(product, &shape)
}

fn integer_conv(b: &Builder, node: &Node, x: Codes, w: Codes) -> Result<Value> {
    let (rank, groups) = (b.rank(x.values), node.count("group", Some(1))?);
    let mut sliding = sliding(node, spatial(&b.shape(x.values))?, spatial(&b.shape(w.values))?)?;
    let mut input = x.values;
    if let Some(zero) = x.zero {
        // Padding stands for real zero.
        let take = |axis: &mut Sliding| {
            [&mut axis.before, &mut axis.after].map(|end| std::mem::replace(end, Dim::ZERO)).into()
        };
        let amounts =
            [vec![(Dim::ZERO, Dim::ZERO); 2], sliding.iter_mut().map(take).collect()].concat();
        input = super::pad::pad_with(b, node, input, amounts, b.cast(zero, DType::I8)?)?;
    }
    let mut product = convolution(b, node, input, w.values, sliding.clone(), groups)?;
    let w = Codes { zero: w.zero.map(|zero| b.along(zero, 0, rank)).transpose()?, ..w };
    if let Some(zero) = w.zero {
        let mut shape = b.shape(w.values);
        let per_group = std::mem::replace(&mut shape[0], groups.into()).floor_div(groups);
        let sums = convolution(b, node, input, b.full(Scalar::new(1i8), &shape)?, sliding, groups);
        product = b.sub(product, b.mul(b.repeat(sums, 1, per_group), b.move_axis(zero, 0, 1)))?;
    }
    if let Some(zero) = x.zero {
        let sums = b.reduce(Sum, w.centred(b), &Vec::from_iter(1..rank));
        product = b.sub(product, b.mul(b.move_axis(sums, 0, 1), zero))?;
    }
    Ok(product)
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
    let mut x = Codes::at(b, node, 0, 2)?;
    let channels = if node.flag("channels_last") { node.axis(-1, x.values)? } else { 1 };
    x.values = b.move_axis(x.values, channels, 1)?;
    let product = with_channel_bias(
        b,
        integer_conv(b, node, x, Codes::at(b, node, 3, 5)?)?,
        node.optional(8),
    )?;
    let scale = b.mul(Quantization::at(b, node, 1)?.scale, Quantization::at(b, node, 4)?.scale);
    let y = requantize(b, node, product, b.along(scale, 1, b.rank(product))?, 6)?;
    Ok(vec![y.map(&mut |y| b.move_axis(y, 1, channels))?])
}

fn linear_matmul(b: &Builder, node: &Node) -> Result<Vec<Item>> {
    let x = Quantization::at(b, node, 1)?.arranged(b, &|x| per_row(b, x))?;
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
    let product = integer_matmul(b, Codes::at(b, node, 0, 2)?, Codes::at(b, node, 3, 5)?)?;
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
        plus(b, integer_matmul(b, operand("transA", 0)?, operand("transB", 3)?), node.optional(6))?;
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
    let product = b.mul(b.cast(integer_matmul(b, x, y), DType::F32), b.cast(scale, DType::F32));
    b.cast(plus(b, product, bias), b.dtype(scale))
}

fn matmul_to_float(b: &Builder, node: &Node) -> Result<Value> {
    let scale = b.mul(node.input(2), node.input(3))?;
    real_product(b, Codes::at(b, node, 0, 4)?, Codes::at(b, node, 1, 5)?, scale, node.optional(6))
}

fn dynamic_matmul(b: &Builder, node: &Node) -> Result<Value> {
    let [codes, scale, zero] = dynamic_quantize(b, node.input(0)?)?;
    let (x, y) = (Codes::new(b, codes, Some(zero))?, Codes::at(b, node, 1, 3)?);
    real_product(b, x, y, b.mul(scale, node.input(2))?, node.optional(4))
}
