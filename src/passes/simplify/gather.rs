//! Turns a gather at evenly spaced indices into a view.

use super::Simplifier;
use crate::Tensor;
use crate::ir::{Dim, Module, Op, Range, Value};
use crate::passes::query::Query;
use crate::passes::rewrite::{Outcome, Skip, require};

/// Indices that are `start + step * i` at position `i` of one axis, or `start` throughout.
struct Progression {
    start: Dim,
    /// The axis and the step.
    along: Option<(usize, i64)>,
}

/// gather(x, evenly spaced indices)  =>  broadcast(reshape(slice(x)))
pub(super) fn as_view(s: &Simplifier, op: &Op, inputs: &[Value]) -> Outcome<Value> {
    let &Op::Gather { axis } = op else { return Err(Skip::Unrelated) };
    let (data, indices) = (s.b.shape(inputs[0]), &inputs[1..]);
    let index_shape = s.b.shape(indices[0]);
    let mut ranges: Vec<_> = data.iter().map(|size| Range::new(0, size)).collect();
    let (mut picked, mut previous) = (vec![Dim::ONE; index_shape.len()], None);
    for (&index, range) in indices.iter().zip(&mut ranges[axis..]) {
        let found = progression(&s.b.module(), index);
        let Progression { start, along } = found.ok_or(Skip::Guard("the indices are uneven"))?;
        let size = range.length.clone();
        let counts_back = along.is_none() && start.bounds().1 < 0;
        *range = match along {
            None if counts_back => Range::new(start + &size, 1),
            None => Range::new(start, 1),
            Some((along, step)) => {
                require(
                    previous.replace(along) < Some(along),
                    "the indices cross or share an axis",
                )?;
                picked[along] = index_shape[along].clone();
                Range { start, step, length: picked[along].clone() }
            }
        };
        let last = &range.start + (&range.length - 1) * range.step;
        let (low, high) =
            if range.step > 0 { (&range.start, &last) } else { (&last, &range.start) };
        require(counts_back || Dim::ZERO.at_most(low), "an index may be negative")?;
        // Whatever is not proven here, each run checks of the slice.
        require(low.bounds().1 >= 0 && !size.at_most(high), "an index is out of range")?;
    }
    let around = |middle: &[Dim]| [&data[..axis], middle, &data[axis + indices.len()..]].concat();
    let sliced = s.add(Op::Slice(ranges), &inputs[..1])?;
    Ok(s.broadcast(s.reshape(sliced, &around(&picked))?, &around(&index_shape))?)
}

fn progression(module: &Module, index: Value) -> Option<Progression> {
    let chain: Vec<_> = module.through_views(index).collect();
    let is_known = |value: &Value| match module[value.node].op {
        Op::Iota(_) => true,
        Op::Broadcast(_) => false,
        _ => module.is_constant(*value),
    };
    let known = chain.iter().position(is_known)?;
    let found = match module[chain[known].node].op {
        Op::Iota(_) => Progression { start: Dim::ZERO, along: Some((0, 1)) },
        _ => of_constant(&module.constant(chain[known])?)?,
    };
    chain[..known].iter().rev().try_fold(found, |found, &view| after_view(module, view, found))
}

fn of_constant(indices: &Tensor) -> Option<Progression> {
    let (shape, at) = (indices.shape(), |position| indices.get(position).to_i128());
    let start = (!indices.is_empty()).then(|| at(0))?;
    let stride = |axis: usize| shape[axis + 1..].iter().product::<usize>();
    let axis = (0..shape.len()).find(|&axis| shape[axis] > 1 && at(stride(axis)) != start);
    let (length, stride, step) =
        axis.map_or((1, 1, 0), |axis| (shape[axis], stride(axis), at(stride(axis)) - start));
    let is_even = (0..indices.len()).all(|i| at(i) == start + step * (i / stride % length) as i128);
    let step = i64::try_from(step).ok().filter(|_| is_even)?;
    Some(Progression { start: (start as i64).into(), along: axis.map(|axis| (axis, step)) })
}

fn after_view(module: &Module, view: Value, before: Progression) -> Option<Progression> {
    let Progression { start, along: Some((axis, step)) } = before else { return Some(before) };
    let (from, to) = (&module.ty(module[view.node].inputs[0]).shape, &module.ty(view).shape);
    let (start, along) = match &module[view.node].op {
        _ if from[axis] == 1 => (start, None),
        Op::Permute(axes) => (start, Some((axes.iter().position(|&other| other == axis)?, step))),
        Op::Slice(ranges) => {
            (start + &ranges[axis].start * step, Some((axis, step.checked_mul(ranges[axis].step)?)))
        }
        Op::Reshape(_) => {
            let before = Dim::product(&from[..axis]);
            let is_same =
                |&other: &usize| to[other] == from[axis] && Dim::product(&to[..other]) == before;
            (start, Some(((0..to.len()).find(is_same)?, step)))
        }
        _ => (start, Some((axis, step))),
    };
    Some(Progression { start, along })
}
