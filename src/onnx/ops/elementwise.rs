//! Arithmetic, comparisons and logic on single elements.

use super::{Lowering::One, Node, Table};
use crate::ir::{Builder, Dim, ScalarOp, Value};
use crate::{DType, Result};

pub const OPERATORS: Table = &[
    ("Abs", One(|b, node| b.abs(node.input(0)))),
    ("Acos", One(|b, node| unary(b, node, ScalarOp::Acos))),
    ("Acosh", One(|b, node| unary(b, node, ScalarOp::Acosh))),
    ("Add", One(|b, node| binary(b, node, ScalarOp::Add))),
    ("And", One(|b, node| binary(b, node, ScalarOp::And))),
    ("Asin", One(|b, node| unary(b, node, ScalarOp::Asin))),
    ("Asinh", One(|b, node| unary(b, node, ScalarOp::Asinh))),
    ("Atan", One(|b, node| unary(b, node, ScalarOp::Atan))),
    ("Atanh", One(|b, node| unary(b, node, ScalarOp::Atanh))),
    ("BitShift", One(bit_shift)),
    ("BitwiseAnd", One(|b, node| binary(b, node, ScalarOp::And))),
    ("BitwiseNot", One(|b, node| b.not(node.input(0)))),
    ("BitwiseOr", One(|b, node| binary(b, node, ScalarOp::Or))),
    ("BitwiseXor", One(|b, node| binary(b, node, ScalarOp::Xor))),
    ("Ceil", One(|b, node| b.ceil(node.input(0)))),
    ("Clip", One(clip)),
    ("Cos", One(|b, node| b.cos(node.input(0)))),
    ("Cosh", One(|b, node| unary(b, node, ScalarOp::Cosh))),
    ("Div", One(|b, node| binary(b, node, ScalarOp::Div))),
    ("Equal", One(|b, node| binary(b, node, ScalarOp::Equal))),
    ("Erf", One(|b, node| unary(b, node, ScalarOp::Erf))),
    ("Exp", One(|b, node| b.exp(node.input(0)))),
    ("Expm1", One(|b, node| b.expm1(node.input(0)))),
    ("Floor", One(|b, node| b.floor(node.input(0)))),
    ("Greater", One(|b, node| b.less(second_operand(b, node), node.input(0)))),
    ("GreaterOrEqual", One(|b, node| b.less_equal(node.input(1), node.input(0)))),
    ("IsInf", One(is_inf)),
    ("IsNaN", One(|b, node| b.is_nan(super::convert::decoded(b, node.item(0))))),
    ("Less", One(|b, node| binary(b, node, ScalarOp::Less))),
    ("LessOrEqual", One(|b, node| binary(b, node, ScalarOp::LessEqual))),
    ("Log", One(|b, node| super::activation::log(b, node.input(0)?))),
    ("Log1p", One(|b, node| b.log1p(node.input(0)))),
    ("Max", One(|b, node| fold(b, node.all()?, ScalarOp::Max))),
    ("Mean", One(mean)),
    ("Min", One(|b, node| fold(b, node.all()?, ScalarOp::Min))),
    ("Mod", One(modulo)),
    ("Mul", One(|b, node| binary(b, node, ScalarOp::Mul))),
    ("Neg", One(|b, node| b.neg(node.input(0)))),
    ("Not", One(|b, node| b.not(node.input(0)))),
    ("Or", One(|b, node| binary(b, node, ScalarOp::Or))),
    ("Pow", One(pow)),
    ("Reciprocal", One(|b, node| b.div(1.0, node.input(0)))),
    ("Round", One(|b, node| b.round(node.input(0)))),
    ("Sign", One(sign)),
    ("Sin", One(|b, node| b.sin(node.input(0)))),
    ("Sinh", One(|b, node| unary(b, node, ScalarOp::Sinh))),
    ("Sqrt", One(|b, node| b.sqrt(node.input(0)))),
    ("Sub", One(|b, node| binary(b, node, ScalarOp::Sub))),
    ("Sum", One(|b, node| fold(b, node.all()?, ScalarOp::Add))),
    ("Tan", One(|b, node| unary(b, node, ScalarOp::Tan))),
    ("Where", One(|b, node| b.select(node.input(0), node.input(1), node.input(2)))),
    ("Xor", One(|b, node| binary(b, node, ScalarOp::Xor))),
];

/// A function of real numbers, which some opsets also define on integers.
fn unary(b: &Builder, node: &Node, op: ScalarOp) -> Result<Value> {
    let x = node.input(0)?;
    b.cast(b.pointwise(op, vec![real(b, x).into()]), b.dtype(x))
}

/// Integers as f64, and floats as they are.
pub fn real(b: &Builder, x: Value) -> Result<Value> {
    if b.dtype(x).is_float() { Ok(x) } else { b.cast(x, DType::F64) }
}

fn binary(b: &Builder, node: &Node, op: ScalarOp) -> Result<Value> {
    b.pointwise(op, vec![node.input(0).into(), second_operand(b, node).into()])
}

/// Before opset 7, `axis` says where the second operand's axes lie among those of the first.
fn second_operand(b: &Builder, node: &Node) -> Result<Value> {
    let [x, y] = node.first()?;
    match node.opset < 7 && node.flag("broadcast") && node.attribute("axis").is_some() {
        true => b.along(y, node.axis(0, x)?, b.rank(x)),
        false => Ok(y),
    }
}

pub fn fold(b: &Builder, operands: Vec<Value>, op: ScalarOp) -> Result<Value> {
    operands[1..].iter().try_fold(operands[0], |x, &y| b.pointwise(op, vec![x.into(), y.into()]))
}

fn mean(b: &Builder, node: &Node) -> Result<Value> {
    let operands = node.all()?.into_iter().map(|x| b.widen(x)).collect::<Result<Vec<_>>>()?;
    let count = operands.len() as f64;
    b.cast(b.div(fold(b, operands, ScalarOp::Add), count), b.dtype(node.input(0)?))
}

fn bit_shift(b: &Builder, node: &Node) -> Result<Value> {
    match node.text("direction", "") {
        "LEFT" => binary(b, node, ScalarOp::ShiftLeft),
        "RIGHT" => binary(b, node, ScalarOp::ShiftRight),
        _ => Err(node.unknown("direction")),
    }
}

fn clip(b: &Builder, node: &Node) -> Result<Value> {
    let mut x = node.input(0)?;
    for (name, position, op) in [("min", 1, ScalarOp::Max), ("max", 2, ScalarOp::Min)] {
        if let Some(limit) = node.optional(position) {
            x = b.pointwise(op, vec![x.into(), b.reshape(limit, &[]).into()])?;
        } else if node.attribute(name).is_some() {
            x = b.pointwise(op, vec![x.into(), node.float(name, 0.0).into()])?;
        }
    }
    Ok(x)
}

fn is_inf(b: &Builder, node: &Node) -> Result<Value> {
    let x = super::convert::decoded(b, node.item(0))?;
    // Nothing equals NaN.
    let wanted = |name, infinity| if node.int(name, 1) != 0 { infinity } else { f64::NAN };
    b.or(
        b.equal(x, wanted("detect_positive", f64::INFINITY)),
        b.equal(x, wanted("detect_negative", f64::NEG_INFINITY)),
    )
}

fn modulo(b: &Builder, node: &Node) -> Result<Value> {
    let [x, y] = node.first()?;
    if node.flag("fmod") {
        return b.rem(x, y);
    }
    if let (Some([size]), Some([by])) =
        (node.scope.known(x).as_deref(), node.scope.known(y).as_deref())
        && by.bounds().0 > 0
    {
        let rest: Dim = size - size.floor_div(by) * by;
        return node.scope.spelled(&[rest], &b.ty(b.sub(x, y)?));
    }
    floored_remainder(b, x, y)
}

/// The remainder with the divisor's sign.
pub fn floored_remainder(b: &Builder, x: Value, y: Value) -> Result<Value> {
    let rest = b.rem(x, y)?;
    let wrong_sign = b.select(b.less(y, 0), b.less(0, rest), b.less(rest, 0));
    let rest = b.select(wrong_sign, b.add(rest, y), rest)?;
    match b.dtype(x).is_float() {
        true => b.select(
            b.equal(rest, 0),
            b.select(b.less(y, 0), b.neg(b.abs(rest)), b.abs(rest)),
            rest,
        ),
        false => Ok(rest),
    }
}

fn pow(b: &Builder, node: &Node) -> Result<Value> {
    let (x, y) = (node.input(0)?, second_operand(b, node)?);
    let (base, exponent) = (b.dtype(x), b.dtype(y));
    let common = match (base.is_float(), exponent.is_float()) {
        _ if base == exponent => base,
        (false, false) => DType::I64,
        (true, _) if exponent != DType::F64 => base.arithmetic(),
        _ => DType::F64,
    };
    b.cast(b.pow(b.cast(x, common), b.cast(y, common)), base)
}

fn sign(b: &Builder, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    b.select(b.less(0, x), 1, b.select(b.less(x, 0), -1, x))
}
