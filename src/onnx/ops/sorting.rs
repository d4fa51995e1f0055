//! Operators built on sorting.

use super::{Lowering::Many, Node, Table};
use crate::ir::{Builder, Dim, Op, ReduceKind, Value};
use crate::onnx::scope::Scope;
use crate::{DType, Result};

pub const OPERATORS: Table = &[("TopK", Many(top_k)), ("Unique", Many(unique))];

fn top_k(b: &Builder, node: &Node) -> Result<Vec<Value>> {
    let x = node.input(0)?;
    let axis = node.axis(-1, x)?;
    let k = node.optional(1).map_or_else(|| Ok(node.int("k", 1).into()), |k| node.scope.size(k))?;
    let op = Op::Sort { axis, descending: node.int("largest", 1) != 0, count: k.clone() };
    let results = b.instruction_results(op, &[x])?;
    b.assume_equal(&k.least(b.length(x, axis)?), &k)?;
    Ok(results)
}

/// The positions of a vector's elements, in their ascending order.
fn ranking(b: &Builder, x: Value) -> Result<Value> {
    Ok(b.sort(x, 0, false)?[1])
}

fn unique(b: &Builder, node: &Node) -> Result<Vec<Value>> {
    let (x, axis) = super::indexing::along_axis_or_flat(b, node, node.input(0)?)?;
    let rows = b.merge(b.move_axis(x, axis, 0), 1..b.rank(x))?;
    let [count, columns] = node.dims(rows)?;
    // Stable sorts from the last column to the first leave the rows in lexicographic order.
    let by_column = |scope: &Scope, column, order: &[Value], reversed: &[Value]| {
        let b = &scope.builder;
        let keys = b.gather(scope.pick(reversed[0], 1, column), 0, order)?;
        Ok(vec![b.gather(order[0], 0, &[ranking(b, keys)?])?])
    };
    let position = b.positions(&count, 0, 1)?;
    let order = node.scope.steps(&columns, &[position], &[b.reverse(rows, 1)?], 0, &by_column)?[0];

    let sorted = b.gather(rows, 0, &[order])?;
    let previous = b.gather(sorted, 0, &[b.sub(position, 1)?])?;
    let mut same = b.equal(sorted, previous)?;
    if b.dtype(x).is_float() {
        same = b.or(same, b.and(b.is_nan(sorted), b.is_nan(previous)))?;
    }
    let is_first =
        b.or(b.equal(position, 0), b.not(b.flatten(b.reduce(ReduceKind::Min, same, &[1]))))?;
    let starts = b.flatten(node.scope.nonzero(is_first)?)?;
    let ends = b.concat(&[starts, node.scope.vector(std::slice::from_ref(&count))?], 0);
    let mut counts = b.sub(b.narrow(ends, 0, Dim::ONE, b.length(starts, 0)?), starts)?;
    let mut firsts = b.gather(order, 0, &[starts])?;
    let seen = b
        .instruction(Op::Scan { kind: ReduceKind::Sum, axis: 0 }, &[b.cast(is_first, DType::I64)?]);
    let mut classes = b.gather(b.sub(seen, 1), 0, &[ranking(b, order)?])?;
    if node.int("sorted", 1) == 0 {
        let appearance = ranking(b, firsts)?;
        (firsts, counts) =
            (b.gather(firsts, 0, &[appearance])?, b.gather(counts, 0, &[appearance])?);
        classes = b.gather(ranking(b, appearance), 0, &[classes])?;
    }
    Ok(vec![b.gather(x, axis, &[firsts])?, firsts, classes, counts])
}
