//! Conversions between real numbers and their quantised codes.

use super::Lowering::{Items, Many, One};
use super::activation::plus;
use super::convert::{decoded, encoded};
use super::{Item, Node, Table};
use crate::ir::{Builder, IntoValue, ReduceKind, Value};
use crate::onnx::element::ElementType;
use crate::{DType, Result};

pub const OPERATORS: Table = &[
    ("DequantizeLinear", One(dequantize_linear)),
    ("DynamicQuantizeLinear", Many(|b, node| Ok(dynamic_quantize(b, node.input(0)?)?.into()))),
    ("QuantizeLinear", Items(quantize_linear)),
    ("com.microsoft.DequantizeLinear", One(dequantize_linear)),
    ("com.microsoft.QuantizeLinear", Items(quantize_linear)),
];

/// `real = (code - zero) * scale`
#[derive(Clone, Copy)]
pub struct Quantization {
    pub scale: Value,
    pub zero: Option<Value>,
}

impl Quantization {
    /// The scale at an input position, and the zero point after it.
    pub fn at(b: &Builder, node: &Node, position: usize) -> Result<Self> {
        let scale = single(b, b.widen(decoded(b, node.item(position)))?)?;
        Ok(Self { scale, zero: zero_point(b, node, position + 1)? })
    }

    /// Lays out those parameters that are not scalars.
    pub fn arranged(self, b: &Builder, arrange: &dyn Fn(Value) -> Result<Value>) -> Result<Self> {
        let arrange = |x| if b.rank(x) == 0 { Ok(x) } else { arrange(x) };
        Ok(Self { scale: arrange(self.scale)?, zero: self.zero.map(arrange).transpose()? })
    }

    /// Lays the parameters along the node's `axis` of `x`, or over its blocks.
    fn over(self, b: &Builder, node: &Node, x: Value) -> Result<Self> {
        self.arranged(b, &|parameter| {
            let axis = node.axis(i64::from(b.rank(x) > 1), x)?;
            let spread = match node.int("block_size", 0) {
                0 => b.along(parameter, axis, b.rank(x)),
                _ => per_element(b, parameter, axis, node.count("block_size", None)?, x),
            };
            b.broadcast(spread, &b.shape(x))
        })
    }

    pub fn dequantize(self, b: &Builder, codes: &Item) -> Result<Value> {
        let real = |x| b.cast(x, b.dtype(self.scale));
        let codes = real(decoded(b, codes)?)?;
        b.mul(self.zero.map_or(Ok(codes), |zero| b.sub(codes, real(zero))), self.scale)
    }

    pub fn quantize(
        self,
        b: &Builder,
        node: &Node,
        x: impl IntoValue,
        to: ElementType,
    ) -> Result<Item> {
        self.encode(b, node, b.div(b.cast(x, b.dtype(self.scale)), self.scale)?, to)
    }

    /// The codes of numbers that have been divided by the scale.
    pub fn encode(self, b: &Builder, node: &Node, steps: Value, to: ElementType) -> Result<Item> {
        if to.narrow().is_some_and(|narrow| !narrow.is_integer()) {
            return encoded(b, node, plus(b, steps, self.zero)?, to);
        }
        let count = 2f64.powi(to.bits() as i32);
        let lowest = if to.storage().is_signed_integer() { -count / 2.0 } else { 0.0 };
        let codes = plus(b, b.round(steps), self.zero);
        Ok(Item::Tensor(
            b.cast(b.clamp(codes, lowest, lowest + count - 1.0), to.storage())?,
            to.narrow(),
        ))
    }
}

/// A tensor of one element as a scalar, and any other as it is.
fn single(b: &Builder, x: Value) -> Result<Value> {
    if b.ty(x).elements() == 1 { b.reshape(x, &[]) } else { Ok(x) }
}

/// An optional zero point, left out if it is known to be zero.
pub fn zero_point(b: &Builder, node: &Node, position: usize) -> Result<Option<Value>> {
    let Some(stored) = node.optional(position) else { return Ok(None) };
    if node.scope.constant(stored)?.is_some_and(|zero| zero.bytes().iter().all(|&byte| byte == 0)) {
        return Ok(None);
    }
    single(b, decoded(b, node.item(position))?).map(Some)
}

/// Repeats each block's parameter over the block's elements of `x`.
pub fn per_element(
    b: &Builder,
    parameter: Value,
    axis: usize,
    block: usize,
    x: Value,
) -> Result<Value> {
    b.narrow(b.repeat(parameter, axis, block), axis, 0, b.length(x, axis)?)
}

fn dequantize_linear(b: &Builder, node: &Node) -> Result<Value> {
    let real =
        Quantization::at(b, node, 1)?.over(b, node, node.input(0)?)?.dequantize(b, node.item(0));
    b.cast(real, node.dtype("output_dtype", b.dtype(decoded(b, node.item(1))?))?)
}

fn quantize_linear(b: &Builder, node: &Node) -> Result<Vec<Item>> {
    let x = node.input(0)?;
    let to = match (node.optional(2), node.int("output_dtype", 0)) {
        (Some(_), _) => node.element_type(2)?,
        (None, 0) => ElementType::Plain(DType::U8),
        (None, code) => ElementType::from_code(code)?,
    };
    let quantization = Quantization::at(b, node, 1)?.over(b, node, x)?;
    let precision = node.dtype("precision", DType::F32)?;
    let steps = b.div(b.cast(x, precision), b.cast(quantization.scale, precision));
    Ok(vec![quantization.encode(b, node, b.cast(steps, DType::F32)?, to)?])
}

/// The u8 codes of `x` over its own range, with their scale and zero point.
pub fn dynamic_quantize(b: &Builder, x: Value) -> Result<[Value; 3]> {
    let axes = Vec::from_iter(0..b.rank(x));
    let extreme = |kind| b.reshape(b.reduce(kind, x, &axes), &[]);
    let (low, high) = (b.min(extreme(ReduceKind::Min), 0)?, b.max(extreme(ReduceKind::Max), 0)?);
    let scale = b.select(b.equal(low, high), 1, b.div(b.sub(high, low), 255))?;
    let zero = b.round(b.clamp(b.neg(b.div(low, scale)), 0, 255))?;
    let codes = b.clamp(b.add(b.round(b.div(x, scale)), zero), 0, 255);
    Ok([b.cast(codes, DType::U8)?, scale, b.cast(zero, DType::U8)?])
}
