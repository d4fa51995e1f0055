//! Rules that carry other views across a reshape.
//!
//! Exporters merge the batch and head axes only to transpose and split them again. The merged
//! tensor has no strides, so it would be copied; these rules remove it.

use super::Simplifier;
use crate::ir::{Dim, Op, Shape, Value};
use crate::passes::rewrite::{Outcome, Skip, require};

/// An axis of the coarsest shape that splits each of two shapes, and its axis in each.
struct Factor {
    size: Dim,
    from: usize,
    to: usize,
}

/// Splits two shapes of one tensor into common factors, leaving out those of size 1.
fn common_factors(from: &[Dim], to: &[Dim]) -> Outcome<Vec<Factor>> {
    require(!from.contains(&Dim::ZERO), "the tensor is empty")?;
    let long = |shape: &[Dim]| {
        shape.iter().cloned().enumerate().filter(|(_, size)| *size != 1).rev().collect::<Vec<_>>()
    };
    let (mut sources, mut targets, mut factors) = (long(from), long(to), Vec::new());
    let irregular = || Skip::Guard("the shapes have no common factors");
    while let Some((from, a)) = sources.pop() {
        let (to, b) = targets.pop().ok_or_else(irregular)?;
        let size = if a == b {
            a
        } else if let Some(rest) = a.exact_div(&b) {
            sources.push((from, rest));
            b
        } else {
            targets.push((to, b.exact_div(&a).ok_or_else(irregular)?));
            a
        };
        factors.push(Factor { size, from, to });
    }
    if targets.is_empty() { Ok(factors) } else { Err(irregular()) }
}

/// The shape that stretches to `target`, as `narrow` does to `wide`, which reshapes to `target`.
pub(super) fn shape_before_broadcast(
    narrow: &[Dim],
    wide: &[Dim],
    target: &[Dim],
) -> Outcome<Shape> {
    let mut shape = vec![Dim::ONE; target.len()];
    if narrow.iter().all(|size| *size == 1) {
        return Ok(shape);
    }
    for Factor { size, from, to } in common_factors(wide, target)? {
        if narrow[from] != 1 {
            shape[to] = &shape[to] * size;
        }
    }
    let stretches = shape.iter().zip(target).all(|(size, whole)| *size == 1 || size == whole);
    require(stretches, "a stretched axis merges with one that is not")?;
    Ok(shape)
}

/// A tensor of `shape` whose axes lie in `x` in the order of their `places`.
fn rearrange(s: &Simplifier, x: Value, shape: &[Dim], places: &[impl Ord]) -> Outcome<Value> {
    let mut in_x: Vec<_> = (0..shape.len()).collect();
    in_x.sort_by_key(|&axis| &places[axis]);
    let split: Shape = in_x.iter().map(|&axis| shape[axis].clone()).collect();
    let axes = (0..shape.len()).filter_map(|axis| in_x.iter().position(|&other| other == axis));
    Ok(s.add(Op::Permute(axes.collect()), &[s.reshape(x, &split)?])?)
}

/// reshape(permute(x))  =>  permute(reshape(x)), if the reshape only splits axes
pub(super) fn split_before_permute(s: &Simplifier, op: &Op, inputs: &[Value]) -> Outcome<Value> {
    let (Op::Reshape(shape), (Op::Permute(axes), x)) = (op, s.source(inputs[0])?) else {
        return Err(Skip::Unrelated);
    };
    let factors = common_factors(&s.b.shape(inputs[0]), shape)?;
    require(factors.is_sorted_by(|a, b| a.to < b.to), "the reshape merges axes")?;
    // Axes of length 1 may go anywhere; they go first.
    let mut places = vec![None; shape.len()];
    factors.iter().for_each(|factor| places[factor.to] = Some(axes[factor.from]));
    rearrange(s, x, shape, &places)
}

/// permute(reshape(permute(x)))  =>  reshape(permute(reshape(x)))
pub(super) fn merge_permutes_across(s: &Simplifier, op: &Op, inputs: &[Value]) -> Outcome<Value> {
    let (Op::Permute(outer), (Op::Reshape(shape), permuted)) = (op, s.source(inputs[0])?) else {
        return Err(Skip::Unrelated);
    };
    let (Op::Permute(inner), x) = s.source(permuted)? else { return Err(Skip::Unrelated) };
    let mut factors: Vec<_> =
        common_factors(&s.b.shape(permuted), &shape)?.into_iter().zip(0..).collect();
    factors.sort_by_key(|(factor, _)| outer.iter().position(|&axis| axis == factor.to));
    let placed = factors
        .into_iter()
        .map(|(factor, rank): (_, usize)| (factor.size, (inner[factor.from], rank)));
    let (sizes, places): (Shape, Vec<_>) = placed.unzip();
    let result: Shape = outer.iter().map(|&axis| shape[axis].clone()).collect();
    Ok(s.reshape(rearrange(s, x, &sizes, &places)?, &result)?)
}

/// A permutation that moves only axes of length 1  =>  a reshape
pub(super) fn permute_of_ones(s: &Simplifier, op: &Op, inputs: &[Value]) -> Outcome<Value> {
    let (Op::Permute(axes), own) = (op, s.b.shape(inputs[0])) else { return Err(Skip::Unrelated) };
    if !axes.iter().filter(|&&axis| own[axis] != 1).is_sorted() {
        return Err(Skip::Unrelated);
    }
    Ok(s.reshape(inputs[0], &axes.iter().map(|&axis| own[axis].clone()).collect::<Shape>())?)
}
