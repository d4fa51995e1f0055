//! Reductions and running reductions.

use super::elementwise::real;
use super::{Lowering::One, Node, Table};
use crate::error::require;
use crate::ir::ReduceKind::{self, Max, Min, Product, Sum};
use crate::ir::{Builder, Dim, IntoValue, Op, Range, SYMBOL_LIMIT, Value};
use crate::onnx::node;
use crate::onnx::scope::Scope;
use crate::{DType, Result};

pub const OPERATORS: Table = &[
    ("ArgMax", One(|b, node| arg_extreme(b, node, Max))),
    ("ArgMin", One(|b, node| arg_extreme(b, node, Min))),
    ("CumProd", One(|b, node| cumulative(b, node, Product))),
    ("CumSum", One(|b, node| cumulative(b, node, Sum))),
    ("LogCumSumExp", One(log_cumulative_sum_exp)),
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
    // Narrow positions take half the registers.
    let is_short = b.length(x, axis)?.bounds().1 <= i32::MAX.into();
    let (dtype, end) =
        if is_short { (DType::I32, i32::MAX.into()) } else { (DType::I64, i64::MAX) };
    let (pick, never) = if last { (Max, 0) } else { (Min, end) };
    let positions = b.cast(b.positions(&b.length(x, axis)?, axis, b.rank(x)), dtype);
    b.cast(b.reduce(pick, b.select(wins, positions, never), &[axis]), DType::I64)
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

/// Each round doubles the stretch that a position has summed. One common shift would underflow.
fn log_cumulative_sum_exp(b: &Builder, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    let axis = node.axis(0, x)?;
    let length = b.length(x, axis)?;
    let bits = (0..SYMBOL_LIMIT.ilog2()).map(|bit| b.less(1i64 << bit, b.size(&length)));
    let rounds = bits.fold(b.size(&Dim::ZERO), |sum, more| b.add(sum, b.cast(more, DType::I64)))?;
    let round = |scope: &Scope, index: Value, state: &[Value], _: &[Value]| {
        let (b, sums) = (&scope.builder, state[0]);
        let source = b.sub(b.positions(&length, 0, 1), b.shift_left(1, index))?;
        let earlier = b.gather(sums, axis, &[b.max(source, 0)?])?;
        let (high, low) = (b.max(sums, earlier)?, b.min(sums, earlier)?);
        let joined = b.add(high, b.log1p(b.exp(b.select(b.equal(low, high), 0, b.sub(low, high)))));
        Ok(vec![b.select(b.along(b.less(source, 0), axis, b.rank(sums)), sums, joined)?])
    };
    b.cast(
        node.scope.steps(&node.scope.size(rounds)?, &[b.widen(x)?], &[], 0, &round)?[0],
        b.dtype(x),
    )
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
