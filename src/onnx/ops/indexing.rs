//! Operators that read or write at computed positions.

use super::{Lowering::One, Node, Table};
use crate::error::require;
use crate::ir::{Builder, Dim, Op, ReduceKind, Value};
use crate::{DType, Error, Result};

pub const OPERATORS: Table = &[
    ("Compress", One(compress)),
    ("Gather", One(gather)),
    (
        "GatherElements",
        One(|b, node| {
            let [x, indices] = node.first()?;
            gather_along(b, x, node.axis(0, x)?, indices)
        }),
    ),
    ("GatherND", One(gather_nd)),
    ("NonZero", One(nonzero)),
    ("ReverseSequence", One(reverse_sequence)),
    ("Scatter", One(scatter_elements)),
    ("ScatterElements", One(scatter_elements)),
    ("ScatterND", One(scatter_nd)),
    ("TensorScatter", One(tensor_scatter)),
    ("Trilu", One(trilu)),
    ("com.microsoft.GatherND", One(gather_nd)),
    ("com.microsoft.Trilu", One(trilu)),
];

fn gather(b: &Builder, node: &Node) -> Result<Value> {
    let [x, indices] = node.first()?;
    let axis = node.axis(0, x)?;
    let size = b.length(x, axis)?;
    // One constant index is a view.
    if let Some([index]) = node.scope.known(indices).as_deref()
        && let Some(index) = index.constant()
    {
        let (position, needed) = match index {
            ..0 => (&size + index, -&Dim::from(index)),
            _ => (index.into(), Dim::from(index) + 1),
        };
        let outside = size.at_most(&(&needed - 1));
        require!(!outside, "the index {index} is out of range for an axis of length {size}");
        b.assume_equal(&needed.least(&size), &needed)?;
        return b.regroup(b.narrow(x, axis, position, 1), axis..axis + 1, &b.shape(indices));
    }
    b.gather(x, axis, &[indices])
}

/// The coordinates of each index's element, with the index itself in place of that along `axis`.
fn coordinates(b: &Builder, x: Value, axis: usize, indices: Value) -> Result<Vec<Value>> {
    let shape = b.shape(indices);
    require!(
        shape.len() == b.rank(x),
        "the indices {shape:?} and the data {:?} differ in rank",
        b.shape(x)
    );
    (0..shape.len())
        .map(|each| if each == axis { Ok(indices) } else { b.iota(&shape, each) })
        .collect()
}

/// NumPy's `take_along_axis`, without broadcasting.
pub fn gather_along(b: &Builder, x: Value, axis: usize, indices: Value) -> Result<Value> {
    b.gather(x, 0, &coordinates(b, x, axis, indices)?)
}

/// Gathers along several axes in one pass, each by a vector of its own.
pub fn gather_axes(b: &Builder, x: Value, vectors: &[(usize, Value)]) -> Result<Value> {
    let axes = vectors.iter().map(|(axis, _)| *axis);
    let Some((first, last)) = axes.clone().min().zip(axes.max()) else { return Ok(x) };
    let index = |axis: usize| {
        let given = vectors.iter().find(|(other, _)| *other == axis).map(|(_, vector)| Ok(*vector));
        let vector = given.unwrap_or_else(|| b.positions(&b.length(x, axis)?, 0, 1));
        b.along(vector, axis - first, last - first + 1)
    };
    b.gather(x, first, &(first..=last).map(index).collect::<Result<Vec<_>>>()?)
}

/// The entries of the last axis, each of which indexes one axis.
fn index_columns(b: &Builder, node: &Node, indices: Value) -> Result<Vec<Value>> {
    let last = crate::onnx::node::axis(-1, b.rank(indices))?;
    let count = node.scope.demand_size(&b.length(indices, last)?)?;
    require!(count <= b.rank(node.input(0)?), "the data has fewer than {count} axes");
    (0..count)
        .map(|column| {
            b.squeeze(b.slice_axis(indices, last, crate::ir::Range::new(column, 1)), &[last])
        })
        .collect()
}

fn gather_nd(b: &Builder, node: &Node) -> Result<Value> {
    let [x, indices] = node.first()?;
    let columns = index_columns(b, node, indices)?;
    let mut shape = b.shape(indices);
    shape.pop();
    let batch = (0..node.int("batch_dims", 0) as usize).map(|axis| b.iota(&shape, axis));
    b.gather(x, 0, &[batch.collect::<Result<_>>()?, columns].concat())
}

pub fn scatter(
    b: &Builder,
    data: Value,
    axis: usize,
    indices: &[Value],
    updates: Value,
    combine: Option<ReduceKind>,
) -> Result<Value> {
    let expected = b.shape(b.gather(data, axis, indices)?);
    let inputs = [vec![data, b.conform(updates, &expected)?], b.broadcast_together(indices)?];
    b.instruction(Op::Scatter { axis, combine }, &inputs.concat())
}

/// Scatters some updates into some data, with or without a reduction.
type Placing<'a> = &'a dyn Fn(Value, Value, Option<ReduceKind>) -> Result<Value>;

/// Scatters as the node's `reduction` says.
fn scatter_reduced(
    b: &Builder,
    node: &Node,
    x: Value,
    updates: Value,
    place: Placing,
) -> Result<Value> {
    let is_logical = b.dtype(x) == DType::Bool;
    let combine = match node.text("reduction", "none") {
        "none" => None,
        "add" if is_logical => Some(ReduceKind::Max),
        "mul" if is_logical => Some(ReduceKind::Min),
        "add" => Some(ReduceKind::Sum),
        "mul" => Some(ReduceKind::Product),
        "max" => Some(ReduceKind::Max),
        "min" => Some(ReduceKind::Min),
        "mean" => return scatter_mean(b, x, updates, place),
        _ => return Err(node.unknown("reduction")),
    };
    place(x, updates, combine)
}

fn scatter_mean(b: &Builder, x: Value, updates: Value, place: Placing) -> Result<Value> {
    let dtype = b.dtype(x);
    let wide = if dtype.size() < 8 && !dtype.is_float() { DType::I64 } else { dtype.arithmetic() };
    let sum = |x, updates| place(x, updates, Some(ReduceKind::Sum));
    let ones = |like| b.broadcast(b.number(&Dim::ONE, wide), &b.shape(like));
    let (mut total, count) =
        (sum(b.cast(x, wide)?, b.cast(updates, wide)?)?, sum(ones(x)?, ones(updates)?)?);
    if !dtype.is_float() {
        total = b.sub(total, super::elementwise::floored_remainder(b, total, count))?;
    }
    b.cast(b.div(total, count), dtype)
}

fn scatter_elements(b: &Builder, node: &Node) -> Result<Value> {
    let [x, indices, updates] = node.first()?;
    let (axis, shape) = (node.axis(0, x)?, b.shape(indices));
    let (each, last) = (coordinates(b, x, axis, indices)?, shape.len() - 1);
    let covers = (0..=last).all(|other| other == axis || shape[other] == b.shape(x)[other]);
    let list = as_list(b, indices, axis).filter(|_| covers);
    scatter_reduced(b, node, x, b.conform(updates, &shape)?, &|x, updates, combine| match list {
        Some(list) => scatter(b, x, axis, &[list], updates, combine),
        None if covers && axis == last => {
            b.instruction(Op::ScatterAlong { combine }, &[x, updates, indices])
        }
        None => scatter(b, x, 0, &each, updates, combine),
    })
}

/// The vector along `axis` of which the indices are a broadcast, as when a graph network adds up the
/// messages of its edges. Whole rows can then move together.
fn as_list(b: &Builder, indices: Value, axis: usize) -> Option<Value> {
    let producer = b.producer(indices);
    let source = if matches!(producer.op, Op::Broadcast(_)) { producer.inputs[0] } else { indices };
    let length = b.length(indices, axis).ok()?;
    let is_list = b.length(source, axis).ok()? == length && b.ty(source).elements() == length;
    is_list.then(|| b.reshape(source, &[length]).ok())?
}

fn scatter_nd(b: &Builder, node: &Node) -> Result<Value> {
    let [x, indices, updates] = node.first()?;
    let scatter_at = |x, indices: &[Value]| {
        scatter_reduced(b, node, x, updates, &|x, updates, combine| {
            scatter(b, x, 0, indices, updates, combine)
        })
    };
    let columns = index_columns(b, node, indices)?;
    if !columns.is_empty() {
        return scatter_at(x, &columns);
    }
    // An empty index stands for the whole tensor.
    let whole = b.zeros(DType::I64, &b.shape(indices)[..b.rank(indices) - 1])?;
    b.squeeze(scatter_at(b.unsqueeze(x, 0)?, &[whole]), &[0])
}

fn tensor_scatter(b: &Builder, node: &Node) -> Result<Value> {
    let [cache, update] = node.first()?;
    let axis = node.axis(-2, cache)?;
    b.length(update, axis)?;
    let shape = &b.shape(update)[..=axis];
    let mut position = b.iota(shape, axis)?;
    if let Some(first) = node.optional(2) {
        position = b.add(position, b.along(first, 0, axis + 1))?;
    }
    match node.text("mode", "linear") {
        "linear" => {}
        "circular" => position = b.rem(position, b.size(&b.length(cache, axis)?))?,
        _ => return Err(node.unknown("mode")),
    }
    let leading = (0..axis).map(|each| b.iota(shape, each)).chain([Ok(position)]);
    scatter(b, cache, 0, &leading.collect::<Result<Vec<_>>>()?, update, None)
}

fn nonzero(b: &Builder, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    match b.rank(x) {
        0 => b.narrow(node.scope.nonzero(b.flatten(x)?), 0, 0, 0),
        _ => node.scope.nonzero(x),
    }
}

fn compress(b: &Builder, node: &Node) -> Result<Value> {
    let [x, condition] = node.first()?;
    let (x, axis) = along_axis_or_flat(b, node, x)?;
    let length = b.ty(condition).elements().least(b.length(x, axis)?);
    let kept = node.scope.nonzero(b.narrow(b.flatten(condition), 0, 0, length)?);
    b.gather(x, axis, &[b.flatten(kept)?])
}

/// `x` and the node's `axis`; without that attribute, `x` as a vector.
pub fn along_axis_or_flat(b: &Builder, node: &Node, x: Value) -> Result<(Value, usize)> {
    match node.attribute("axis") {
        Some(_) => Ok((x, node.axis(0, x)?)),
        None => Ok((b.flatten(x)?, 0)),
    }
}

fn reverse_sequence(b: &Builder, node: &Node) -> Result<Value> {
    let [x, lengths] = node.first()?;
    match (node.int("time_axis", 0), node.int("batch_axis", 1)) {
        (0, 1) => reverse_prefixes(b, x, lengths),
        (1, 0) => b.move_axis(reverse_prefixes(b, b.move_axis(x, 1, 0)?, lengths), 0, 1),
        _ => Err(Error::invalid_model(
            "`time_axis` and `batch_axis` must be 0 and 1, in either order",
        )),
    }
}

/// Reverses the first `lengths[batch]` steps of `x[step, batch, ..]`.
pub fn reverse_prefixes(b: &Builder, x: Value, lengths: Value) -> Result<Value> {
    let shape = [b.length(x, 0)?, b.length(x, 1)?];
    let (step, lengths) = (b.iota(&shape, 0)?, b.cast(lengths, DType::I64)?);
    let source = b.select(b.less(step, lengths), b.sub(b.sub(lengths, 1), step), step)?;
    b.gather(x, 0, &[source, b.iota(&shape, 1)?])
}

fn trilu(b: &Builder, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    let shape = &b.shape(x)[node.axis(-2, x)?..];
    let diagonal = b.sub(b.iota(shape, 1), b.iota(shape, 0));
    let k = node.optional(1).map_or_else(|| b.size(&Dim::ZERO), |k| b.reshape(k, &[]));
    let upper = node.int("upper", 1) != 0;
    b.select(if upper { b.less_equal(k, diagonal) } else { b.less_equal(diagonal, k) }, x, 0)
}
