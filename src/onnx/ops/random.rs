//! Random operators. Each number is a hash of the node's `seed` (or else its name), the iterations
//! of the loops around it, and its position. It is thus the same in every run and on every target.

use std::f64::consts::TAU;

use super::Lowering::{Many, One};
use super::{Node, Table};
use crate::ir::{Builder, Dim, Op, ReduceKind, Value, shape};
use crate::tensor::Scalar;
use crate::{DType, Result};

pub const OPERATORS: Table = &[
    ("Bernoulli", One(bernoulli)),
    ("Dropout", Many(dropout)),
    ("Multinomial", One(multinomial)),
    ("RandomNormal", One(normal)),
    ("RandomNormalLike", One(normal)),
    ("RandomUniform", One(uniform)),
    ("RandomUniformLike", One(uniform)),
];

/// f32 values in `[0, 1)`. Each `stream` of a node is independent of its others.
fn draw(b: &Builder, node: &Node, shape: &[Dim], stream: u64) -> Result<Value> {
    let key = match node.attribute("seed") {
        Some(_) => node.float("seed", 0.0).to_string(),
        None => format!("{:?} {:?}", node.frame.origins(node.proto), node.proto.output),
    };
    let seed = xxhash_rust::xxh3::xxh3_64_with_seed(key.as_bytes(), stream);
    let half = |bits: u64| b.scalar(Scalar::new(bits as u32));
    let key = node.frame.iterations.iter().try_fold(half(seed >> 32)?, |key, &iteration| {
        scramble(b, b.add(key, b.cast(iteration, DType::U32)))
    })?;
    let position = b.cast(b.reshape(b.iota(&[Dim::product(shape)], 0), shape), DType::U32);
    let bits = scramble(b, b.xor(scramble(b, b.add(position, half(seed))), key));
    b.mul(b.cast(b.shift_right(bits, 8), DType::F32), 0.5f64.powi(24))
}

/// A bijection of u32 in which each bit of `x` flips about half of the result's: the finaliser of
/// MurmurHash3. It keeps to 32 bits, which every target has.
fn scramble(b: &Builder, x: Result<Value>) -> Result<Value> {
    let fold = |x: Value, shift: i32| b.xor(x, b.shift_right(x, shift));
    let x = b.mul(fold(x?, 16), 0x85EB_CA6B_i64)?;
    let x = b.mul(fold(x, 13), 0xC2B2_AE35_i64)?;
    fold(x, 16)
}

/// The shape and type of the result: the attributes', or else the input's.
fn result_type(b: &Builder, node: &Node) -> Result<(Vec<Dim>, DType)> {
    Ok(match node.optional(0) {
        Some(like) => (b.shape(like), node.dtype("dtype", b.dtype(like))?),
        None => {
            (shape(node.required("shape")?.ints.iter().copied()), node.dtype("dtype", DType::F32)?)
        }
    })
}

fn uniform(b: &Builder, node: &Node) -> Result<Value> {
    let ((shape, dtype), low) = (result_type(b, node)?, node.float("low", 0.0));
    b.cast(b.add(b.mul(draw(b, node, &shape, 0), node.float("high", 1.0) - low), low), dtype)
}

/// By the Box-Muller transform.
fn normal(b: &Builder, node: &Node) -> Result<Value> {
    let (shape, dtype) = result_type(b, node)?;
    let radius = b.sqrt(b.mul(b.log(b.sub(1, draw(b, node, &shape, 0))), -2));
    let standard = b.mul(radius, b.cos(b.mul(draw(b, node, &shape, 1), TAU)));
    b.cast(b.add(b.mul(standard, node.float("scale", 1.0)), node.float("mean", 0.0)), dtype)
}

fn bernoulli(b: &Builder, node: &Node) -> Result<Value> {
    let (shape, dtype) = result_type(b, node)?;
    b.cast(b.less(draw(b, node, &shape, 0), b.cast(node.input(0), DType::F32)), dtype)
}

fn multinomial(b: &Builder, node: &Node) -> Result<Value> {
    let logits = b.cast(node.input(0), DType::F32)?;
    let [batch, classes] = node.dims(logits)?;
    let below =
        b.instruction(Op::Scan { kind: ReduceKind::Sum, axis: 1 }, &[b.softmax(logits, &[1])?])?;
    let below = b.unsqueeze(b.div(below, b.narrow(below, 1, classes - 1, 1)), 1);
    let drawn = draw(b, node, &[batch, node.count("sample_size", Some(1))?.into(), Dim::ONE], 0);
    let passed = b.cast(b.less_equal(below, drawn), node.dtype("dtype", DType::I32)?);
    b.squeeze(b.reduce(ReduceKind::Sum, passed, &[2]), &[2])
}

fn dropout(b: &Builder, node: &Node) -> Result<Vec<Value>> {
    let x = node.input(0)?;
    if node.scalar(2)?.is_none_or(|training| training.to_i128() == 0) {
        let mask = if node.opset < 10 { b.dtype(x) } else { DType::Bool };
        return Ok(vec![x, b.full(Scalar::from_i128(mask, 1), &b.shape(x))?]);
    }
    let ratio = node
        .optional(1)
        .map_or_else(|| b.scalar(Scalar::new(0.5f32)), |ratio| b.cast(ratio, DType::F32))?;
    let kept = b.less_equal(ratio, draw(b, node, &b.shape(x), 0))?;
    Ok(vec![b.select(kept, b.div(x, b.cast(b.sub(1, ratio), b.dtype(x))), 0)?, kept])
}
