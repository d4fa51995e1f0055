//! Operators that cut a tensor up.

use super::Lowering::{Many, One};
use super::{Node, Table};
use crate::error::require;
use crate::ir::{Builder, Dim, Range, SYMBOL_LIMIT, Value};
use crate::onnx::node::axes;
use crate::onnx::size_arithmetic::is_negative;
use crate::{DType, Result};

pub const OPERATORS: Table = &[("Slice", One(slice)), ("Split", Many(split))];

pub fn slice(b: &Builder, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    let (starts, ends) = (node.list_value("starts", 1)?, node.list_value("ends", 2)?);
    let count = node.scope.demand_size(&b.ty(starts).elements())?;
    require!(count <= b.rank(x), "{count} starts do not fit the shape {:?}", b.shape(x));
    let sliced = node.list("axes", 3)?.unwrap_or_else(|| (0..count as i64).collect());
    let sliced = axes(&sliced, b.rank(x))?;
    let steps = node.list("steps", 4)?.unwrap_or_else(|| vec![1; count]);
    let agree = sliced.len() == count && steps.len() == count;
    require!(agree, "starts, axes and steps differ in length");

    let is_tracked = node.scope.known(starts).and(node.scope.known(ends)).is_some();
    let shape = b.shape(x);
    let lengths: Vec<_> = sliced.iter().map(|&axis| shape[axis].clone()).collect();
    let (starts, ends) =
        (from_start(b, node, starts, &lengths)?, from_start(b, node, ends, &lengths)?);
    let mut ranges: Vec<_> = shape.iter().map(|size| Range::new(0, size)).collect();
    for (position, &axis) in sliced.iter().enumerate() {
        require!(steps[position] != 0, "a step cannot be 0");
        ranges[axis] = clamped(
            b,
            is_tracked,
            &starts[position],
            &ends[position],
            steps[position],
            &shape[axis],
        );
    }
    b.slice(x, ranges)
}

/// Positions on axes of these lengths, with the negative ones counted from the end.
fn from_start(b: &Builder, node: &Node, positions: Value, lengths: &[Dim]) -> Result<Vec<Dim>> {
    let positions = b.reshape(b.cast(positions, DType::I64), &[lengths.len().into()])?;
    let resolve = |(position, length): (Dim, &Dim)| match position.constant() {
        // Exporters write the limits of int32 or int64 for "to the end".
        Some(far) if far >= i32::MAX.into() && length.constant().is_none() => Some(length.clone()),
        Some(far) if far <= (-i32::MAX).into() && length.constant().is_none() => Some((-1).into()),
        _ => Some(if is_negative(b, &position)? { position + length } else { position }),
    };
    let known = node.scope.known(positions);
    if let Some(known) =
        known.and_then(|known| known.into_iter().zip(lengths).map(resolve).collect())
    {
        return Ok(known);
    }
    let lengths = node.scope.vector(lengths)?;
    let wrapped = b.select(b.less(positions, 0), b.add(positions, lengths), positions);
    let above = node.scope.sizes(b.add(b.clamp(wrapped, -1, lengths), 1)?)?;
    Ok(above.into_iter().map(|position| position - 1).collect())
}

fn clamped(b: &Builder, is_tracked: bool, start: &Dim, end: &Dim, step: i64, size: &Dim) -> Range {
    let step = step.clamp(-SYMBOL_LIMIT, SYMBOL_LIMIT);
    let (start, span) = if step > 0 {
        let (first, end) = (start.greatest(0), end.least(size));
        // Written so, the last few elements are known to be at most that many.
        let few = (&end - start).constant().filter(|_| first != *start);
        (first.clone(), few.map_or_else(|| &end - first, |few| end.least(few)))
    } else {
        let start = start.greatest(0).least(size - 1);
        (start.clone(), start - end.greatest(-1))
    };
    // A span worked out from other sizes is seldom negative, and without `max` it stays comparable.
    let span =
        if is_tracked && is_negative(b, &span) == Some(false) { span } else { span.greatest(0) };
    match span.ceil_div(step.abs()) {
        length if length == 0 => Range::new(0, 0),
        length => Range { start, step, length },
    }
}

fn split(b: &Builder, node: &Node) -> Result<Vec<Value>> {
    let x = node.input(0)?;
    let (axis, count) = (node.axis(0, x)?, node.proto.output.len());
    let whole = b.length(x, axis)?;
    let listed = node.list_value("split", 1).ok().filter(|&listed| b.ty(listed).elements() != 0);
    let lengths = match listed {
        Some(listed) => node.scope.sizes(b.cast(listed, DType::I64)?)?,
        None => {
            let each = whole.ceil_div(count);
            let mut lengths = vec![each.clone(); count.saturating_sub(1)];
            lengths.push(&whole - each * lengths.len());
            lengths
        }
    };
    require!(lengths.len() == count, "{} lengths do not fit {count} outputs", lengths.len());
    split_into(b, x, axis, &lengths)
}

pub fn split_into(b: &Builder, x: Value, axis: usize, lengths: &[Dim]) -> Result<Vec<Value>> {
    let whole = b.length(x, axis)?;
    let total = lengths.iter().fold(Dim::ZERO, |total, length| total + length);
    require!(!total.differs_from(&whole), "the lengths {lengths:?} do not add up to {whole}");
    b.assume_equal(&total, &whole)?;
    let mut start = Dim::ZERO;
    let part = |length: &Dim| {
        let range = Range::new(&start, length);
        start = &start + length;
        b.slice_axis(x, axis, range)
    };
    lengths.iter().map(part).collect()
}
