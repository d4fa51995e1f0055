//! Conversions between element types, the narrow formats included.

use super::Lowering::Items;
use super::{Item, Node, Table};
use crate::ir::{Builder, Value};
use crate::onnx::element::ElementType;
use crate::tensor::Narrow;
use crate::{DType, Result};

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
    let bits = b.bitcast(node.input(0), to.storage())?;
    Ok(vec![Item::Tensor(
        if to.bits() < 8 { low_bits(b, bits, to.bits())? } else { bits },
        to.narrow(),
    )])
}

/// Keeps the low bits of a byte, and extends their sign if it has one.
fn low_bits(b: &Builder, x: Value, bits: usize) -> Result<Value> {
    let spare = 8 - bits as i64;
    b.shift_right(b.shift_left(x, spare), spare)
}

/// The numbers that a tensor stands for: narrow floats become f32.
pub fn decoded(b: &Builder, item: &Item) -> Result<Value> {
    match item.tensor()? {
        (codes, Some(narrow)) if !narrow.is_integer() => b.minifloat_value(codes, narrow),
        (value, _) => Ok(value),
    }
}

/// Converts numbers to any type, as the node's `saturate` and `round_mode` say.
pub fn encoded(b: &Builder, node: &Node, x: Value, to: ElementType) -> Result<Item> {
    let saturate = node.int("saturate", 1) != 0;
    let value = match (to.narrow(), to.narrow().and_then(Narrow::minifloat)) {
        (None, _) => b.cast(x, to.storage())?,
        (_, Some(format)) => {
            b.minifloat_code(b.cast(x, DType::F32)?, format, to.bits(), saturate)?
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

/// The biased exponent of a power of two near `x`.
fn exponent_code(b: &Builder, node: &Node, x: Value, saturate: bool) -> Result<Value> {
    let magnitude = b.and(b.bitcast(x, DType::I32), 0x7fff_ffff)?;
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
