//! Reductions and running reductions.

use super::elementwise::real;
use super::{Lowering::One, Node, Table};
use crate::Result;
use crate::error::require;
use crate::ir::ReduceKind::{self, Max, Min, Product, Sum};
use crate::ir::{Builder, Dim, IntoValue, Op, Range, Value};
use crate::onnx::node;

pub const OPERATORS: Table = &[
    ("ArgMax", One(|b, node| arg_extreme(b, node, Max))),
    ("ArgMin", One(|b, node| arg_extreme(b, node, Min))),
    ("CumProd", One(|b, node| cumulative(b, node, Product))),
    ("CumSum", One(|b, node| cumulative(b, node, Sum))),
    ("ReduceL1", One(|b, node| reduce(b, node, |b, x, axes| b.reduce(Sum, b.abs(x), axes)))),
    (
        "ReduceL2",
        One(|b, node| reduce(b, node, |b, x, axes| b.sqrt(sum_of_squares(b, real(b, x)?, axes)))),
    ),
    (
        "ReduceLogSum",
        One(|b, node| {
            reduce(b, node, |b, x, axes| b.log(b.reduce(Sum, b.widen(real(b, x)), axes)))
        }),
    ),
    ("ReduceLogSumExp", One(|b, node| reduce(b, node, log_sum_exp))),
    ("ReduceMax", One(|b, node| reduce(b, node, |b, x, axes| b.reduce(Max, x, axes)))),
    ("ReduceMean", One(|b, node| reduce(b, node, |b, x, axes| b.mean(x, axes)))),
    ("ReduceMin", One(|b, node| reduce(b, node, |b, x, axes| b.reduce(Min, x, axes)))),
    ("ReduceProd", One(|b, node| reduce(b, node, |b, x, axes| b.reduce(Product, x, axes)))),
    ("ReduceSum", One(|b, node| reduce(b, node, |b, x, axes| b.reduce(Sum, x, axes)))),
    ("ReduceSumSquare", One(|b, node| reduce(b, node, sum_of_squares))),
];

fn reduce(
    b: &Builder,
    node: &Node,
    formula: fn(&Builder, Value, &[usize]) -> Result<Value>,
) -> Result<Value> {
    let x = node.input(0)?;
    let no_axes = node.optional(1).is_some_and(|axes| b.ty(axes).elements() == 0);
    let listed = if no_axes { Vec::new() } else { node.list("axes", 1)?.unwrap_or_default() };
    let axes = match listed.is_empty() && !node.flag("noop_with_empty_axes") {
        true => (0..b.rank(x)).collect(),
        false => node::axes(&listed, b.rank(x))?,
    };
    finish(b, node, b.cast(formula(b, x, &axes), b.dtype(x))?, &axes)
}

fn finish(b: &Builder, node: &Node, reduced: Value, axes: &[usize]) -> Result<Value> {
    if node.int("keepdims", 1) != 0 { Ok(reduced) } else { b.squeeze(reduced, axes) }
}

pub fn sum_of_squares(b: &Builder, x: Value, axes: &[usize]) -> Result<Value> {
    let x = b.widen(x)?;
    b.reduce(Sum, b.mul(x, x), axes)
}

fn log_sum_exp(b: &Builder, x: Value, axes: &[usize]) -> Result<Value> {
    let x = b.widen(real(b, x))?;
    let shift = finite_or_zero(b, b.reduce(Max, x, axes))?;
    b.add(b.log(b.reduce(Sum, b.exp(b.sub(x, shift)), axes)), shift)
}

pub fn finite_or_zero(b: &Builder, x: impl IntoValue) -> Result<Value> {
    let x = x.into_value()?;
    b.select(b.less(b.abs(x), f64::INFINITY), x, 0)
}

fn arg_extreme(b: &Builder, node: &Node, kind: ReduceKind) -> Result<Value> {
    let x = node.input(0)?;
    let axis = node.axis(0, x)?;
    require!(b.length(x, axis)? != 0, "axis {axis} of {:?} is empty", b.shape(x));
    finish(b, node, position_of(b, kind, x, axis, node.flag("select_last_index"))?, &[axis])
}

/// The first or last position of the extreme along an axis, which stays with length 1. NaN wins.
pub fn position_of(
    b: &Builder,
    kind: ReduceKind,
    x: Value,
    axis: usize,
    last: bool,
) -> Result<Value> {
    let mut wins = b.equal(x, b.reduce(kind, x, &[axis]))?;
    if b.dtype(x).is_float() {
        wins = b.or(wins, b.is_nan(x))?;
    }
    let (pick, never) = if last { (Max, 0) } else { (Min, i64::MAX) };
    b.reduce(pick, b.select(wins, b.iota(&b.shape(x), axis), never), &[axis])
}

fn cumulative(b: &Builder, node: &Node, kind: ReduceKind) -> Result<Value> {
    let x = node.input(0)?;
    let axis = node.scope.demand_integers(b.reshape(node.input(1), &[])?)?[0];
    let axis = node::axis(axis, b.rank(x))?;
    let oriented = |x| if node.flag("reverse") { b.reverse(x, axis) } else { Ok(x) };
    let mut terms = oriented(x)?;
    if node.flag("exclusive") {
        terms = shifted(b, terms, axis, 1, kind.identity(b.dtype(x)))?;
    }
    oriented(b.instruction(Op::Scan { kind, axis }, &[terms])?)
}

/// Moves the elements of an axis later by `distance`, and fills the start.
pub fn shifted(
    b: &Builder,
    x: Value,
    axis: usize,
    distance: usize,
    fill: crate::tensor::Scalar,
) -> Result<Value> {
    let mut amounts = vec![(Dim::ZERO, Dim::ZERO); b.rank(x)];
    amounts[axis].0 = distance.into();
    b.slice_axis(b.pad(x, amounts, fill), axis, Range::new(0, b.length(x, axis)?))
}
