//! Conversions between element types, the narrow formats included.

use super::Lowering::Items;
use super::{Item, Node, Table};
use crate::ir::{Builder, IntoValue, ScalarOp, Value};
use crate::onnx::element::ElementType;
use crate::tensor::{Minifloat, Narrow};
use crate::{DType, Result, Tensor};

pub const OPERATORS: Table = &[
    ("BitCast", Items(bit_cast)),
    ("Cast", Items(|b, node| cast(b, node, target_type(node)?))),
    ("CastLike", Items(|b, node| cast(b, node, node.element_type(1)?))),
];

fn target_type(node: &Node) -> Result<ElementType> {
    match node.required("to")?.i {
        Some(code) => ElementType::from_code(code),
        None => ElementType::from_name(node.text("to", "")),
    }
}

fn cast(b: &Builder, node: &Node, to: ElementType) -> Result<Vec<Item>> {
    Ok(vec![encoded(b, node, decoded(b, node.item(0))?, to)?])
}

fn bit_cast(b: &Builder, node: &Node) -> Result<Vec<Item>> {
    let (from, to) = (node.element_type(0)?, target_type(node)?);
    crate::error::require!(from.bits() == to.bits(), "{from:?} and {to:?} differ in width");
    let bits = reinterpret(b, node.input(0), to.storage())?;
    Ok(vec![Item::Tensor(
        if to.bits() < 8 { low_bits(b, bits, to.bits())? } else { bits },
        to.narrow(),
    )])
}

pub fn reinterpret(b: &Builder, x: impl IntoValue, to: DType) -> Result<Value> {
    b.pointwise(ScalarOp::Bitcast(to), vec![x.into()])
}

/// Keeps the low bits of a byte, and extends their sign if it has one.
fn low_bits(b: &Builder, x: Value, bits: usize) -> Result<Value> {
    let spare = 8 - bits as i64;
    b.shift_right(b.shift_left(x, spare), spare)
}

/// The numbers that a tensor stands for: narrow floats become f32.
pub fn decoded(b: &Builder, item: &Item) -> Result<Value> {
    match item.tensor()? {
        (codes, Some(narrow)) if !narrow.is_integer() => {
            let table = Tensor::from_fn(&[256], |code| narrow.decode(code as u8) as f32)?;
            b.gather(b.literal(table), 0, &[b.cast(codes, DType::I32)?])
        }
        (value, _) => Ok(value),
    }
}

/// Converts numbers to any type, as the node's `saturate` and `round_mode` say.
pub fn encoded(b: &Builder, node: &Node, x: Value, to: ElementType) -> Result<Item> {
    let saturate = node.int("saturate", 1) != 0;
    let value = match (to.narrow(), to.narrow().and_then(Narrow::minifloat)) {
        (None, _) => b.cast(x, to.storage())?,
        (_, Some(format)) => {
            minifloat_code(b, b.cast(x, DType::F32)?, format, to.bits(), saturate)?
        }
        (Some(Narrow::Float8E8M0), _) => exponent_code(b, node, b.cast(x, DType::F32)?, saturate)?,
        (Some(_), _) => small_integer(b, x, to)?,
    };
    Ok(Item::Tensor(value, to.narrow()))
}

/// Integers wrap. ONNX leaves floats out of range undefined, and its own cases make them zero.
fn small_integer(b: &Builder, x: Value, to: ElementType) -> Result<Value> {
    let whole = b.cast(x, DType::I32)?;
    let wrapped = low_bits(b, b.cast(whole, to.storage())?, to.bits())?;
    match b.dtype(x).is_float() {
        true => b.select(b.equal(b.cast(wrapped, DType::I32), whole), wrapped, 0),
        false => Ok(wrapped),
    }
}

/// Rounds f32 to the nearest value of a small float format, halves to even.
fn minifloat_code(
    b: &Builder,
    x: Value,
    format: Minifloat,
    width: usize,
    saturate: bool,
) -> Result<Value> {
    let Minifloat { mantissa_bits, bias, largest, infinity, nan } = format;
    let (mantissa_bits, bias, largest) =
        (i64::from(mantissa_bits), i64::from(bias), i64::from(largest));
    let sign_bit = 1 << (width - 1);
    let bits = reinterpret(b, x, DType::I32)?;
    let magnitude = b.and(bits, 0x7fff_ffff)?;

    // Normal values drop mantissa bits; a carry into the exponent is the right result.
    let dropped = 23 - mantissa_bits;
    let half = b.add(b.and(b.shift_right(magnitude, dropped), 1), (1 << (dropped - 1)) - 1);
    let normal =
        b.sub(b.shift_right(b.add(magnitude, half), dropped), (127 - bias) << mantissa_bits);
    let steps_per_unit = 2f64.powi((bias - 1 + mantissa_bits) as i32);
    let subnormal = b.cast(b.round(b.mul(b.abs(x), steps_per_unit)), DType::I32);
    let code = b.select(b.less(magnitude, (128 - bias) << 23), subnormal, normal)?;

    let overflow = infinity.or(nan).filter(|_| !saturate).map_or(largest, i64::from);
    let code = b.select(b.less(largest, code), overflow, code)?;
    let code = b.select(b.is_nan(x), nan.map_or(sign_bit, i64::from), code)?;
    let mut negative = b.less(bits, 0)?;
    if nan.map(i64::from) == Some(sign_bit) {
        negative = b.and(negative, b.less(0, code))?;
    }
    b.cast(b.select(negative, b.or(code, sign_bit), code), DType::U8)
}

/// The biased exponent of a power of two near `x`.
fn exponent_code(b: &Builder, node: &Node, x: Value, saturate: bool) -> Result<Value> {
    let magnitude = b.and(reinterpret(b, x, DType::I32), 0x7fff_ffff)?;
    let carry = match node.text("round_mode", "up") {
        "up" => (1 << 23) - 1,
        "nearest" => 1 << 22,
        "down" => 0,
        _ => return Err(node.unknown("round_mode")),
    };
    let code = b.min(b.shift_right(b.add(magnitude, carry), 23), if saturate { 254 } else { 255 });
    let is_too_small = b.less(b.abs(x), if saturate { 0.0 } else { 2f64.powi(-127) });
    b.cast(b.select(b.or(b.is_nan(x), is_too_small), 255, code), DType::U8)
}
