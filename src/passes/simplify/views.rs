//! Rules that merge, cancel and reorder views.

use super::Simplifier;
use super::reshape::shape_before_broadcast;
use crate::ir::{Dim, Op, Range, Sizes, Sliding, Type, Value};
use crate::passes::rewrite::{Outcome, Skip, require};
use crate::target::reference::evaluate;

/// The most parts of a concatenation that each slice of it looks through.
const SEARCHED_PARTS: usize = 16;

/// A view or a padding that changes nothing  =>  its input
pub(super) fn drop_identity(s: &Simplifier, op: &Op, inputs: &[Value]) -> Outcome<Value> {
    let own = s.b.shape(inputs[0]);
    let is_identity = match op {
        Op::Reshape(shape) | Op::Broadcast(shape) => *shape == own,
        Op::Permute(axes) => axes.is_sorted(),
        Op::Slice(ranges) => ranges.iter().zip(&own).all(|(range, size)| {
            range.start == 0 && range.length == *size && (range.step == 1 || *size == 1)
        }),
        Op::Pad { amounts, .. } => {
            amounts.iter().all(|(before, after)| *before == 0 && *after == 0)
        }
        _ => false,
    };
    if is_identity { Ok(inputs[0]) } else { Err(Skip::Unrelated) }
}

/// Two views of one kind  =>  one
pub(super) fn merge(s: &Simplifier, op: &Op, inputs: &[Value]) -> Outcome<Value> {
    let (inner, x) = s.source(inputs[0])?;
    let merged = match (op, inner) {
        (Op::Reshape(_), Op::Reshape(_)) | (Op::Broadcast(_), Op::Broadcast(_)) => op.clone(),
        (Op::Permute(outer), Op::Permute(inner)) => {
            Op::Permute(outer.iter().map(|&axis| inner[axis]).collect())
        }
        (Op::Slice(outer), Op::Slice(inner)) => {
            let compose = |(outer, inner): (&Range, Range)| {
                let step =
                    outer.step.checked_mul(inner.step).ok_or(Skip::Guard("the step overflows"))?;
                let start = inner.start + &outer.start * inner.step;
                Ok(Range { start, step, length: outer.length.clone() })
            };
            let ranges = outer.iter().zip(inner).map(compose).collect::<Outcome<Vec<_>>>()?;
            // A run checks each slice against its input, and would lose the check in between.
            require(
                is_proven_inside(outer, &s.b.shape(inputs[0])),
                "the slice may be out of range",
            )?;
            Op::Slice(ranges)
        }
        _ => return Err(Skip::Unrelated),
    };
    Ok(s.add(merged, &[x])?)
}

fn is_proven_inside(ranges: &[Range], shape: &[Dim]) -> bool {
    ranges.iter().zip(shape).all(|(Range { start, step, length }, size)| {
        let last = start + (length - 1) * *step;
        let (low, high) = if *step > 0 { (start, &last) } else { (&last, start) };
        Dim::ZERO.at_most(low) && high.at_most(&(size - 1))
    })
}

/// view(broadcast(x))  =>  broadcast(view(x))
pub(super) fn sink_broadcast(s: &Simplifier, op: &Op, inputs: &[Value]) -> Outcome<Value> {
    let (Op::Broadcast(wide), x) = s.source(inputs[0])? else { return Err(Skip::Unrelated) };
    let narrow = s.b.shape(x);
    let (view, shape) = match op {
        Op::Reshape(shape) => {
            (Op::Reshape(shape_before_broadcast(&narrow, &wide, shape)?), shape.clone())
        }
        Op::Permute(axes) => (op.clone(), axes.iter().map(|&axis| wide[axis].clone()).collect()),
        Op::Slice(ranges) => {
            let kept = |(range, size): (&Range, &Dim)| {
                if *size == 1 { Range::new(0, 1) } else { range.clone() }
            };
            let lengths = ranges.iter().map(|range| range.length.clone()).collect();
            (Op::Slice(ranges.iter().zip(&narrow).map(kept).collect()), lengths)
        }
        _ => return Err(Skip::Unrelated),
    };
    Ok(s.broadcast(s.add(view, &[x])?, &shape)?)
}

/// slice(permute(x))  =>  permute(slice(x)), so that permutations meet and merge
pub(super) fn slice_before_permute(s: &Simplifier, op: &Op, inputs: &[Value]) -> Outcome<Value> {
    let (Op::Slice(ranges), (Op::Permute(axes), x)) = (op, s.source(inputs[0])?) else {
        return Err(Skip::Unrelated);
    };
    let mut moved = ranges.clone();
    axes.iter().zip(ranges).for_each(|(&axis, range)| moved[axis] = range.clone());
    Ok(s.add(Op::Permute(axes), &[s.add(Op::Slice(moved), &[x])?])?)
}

/// slice(concat(a, b))  =>  slice(a), if it lies within that part
pub(super) fn slice_one_part(s: &Simplifier, op: &Op, inputs: &[Value]) -> Outcome<Value> {
    let module = s.b.module();
    let joined = &module[inputs[0].node];
    let (Op::Slice(ranges), &Op::Concat { axis }) = (op, &joined.op) else {
        return Err(Skip::Unrelated);
    };
    let mut ranges = ranges.clone();
    let holds_slice = |&part: &Value| {
        let length = &module.ty(part).shape[axis..=axis];
        let is_inside = is_proven_inside(&ranges[axis..=axis], length);
        if !is_inside {
            ranges[axis].start = &ranges[axis].start - &length[0];
        }
        is_inside
    };
    let part = joined.inputs.iter().take(SEARCHED_PARTS).copied().find(holds_slice);
    drop(module);
    Ok(s.add(Op::Slice(ranges), &[part.ok_or(Skip::Guard("the slice may span parts"))?])?)
}

/// A literal that repeats along some axes  =>  a broadcast of a smaller one
pub(super) fn shrink_literal(s: &Simplifier, op: &Op, _: &[Value]) -> Outcome<Value> {
    let Op::Literal(tensor) = op else { return Err(Skip::Unrelated) };
    let (shape, bytes) = (tensor.shape(), tensor.bytes());
    let needed = |axis: usize| {
        let item = shape[axis + 1..].iter().product::<usize>() * tensor.dtype().size();
        let repeats = |line: &[u8]| line[item..] == line[..line.len() - item];
        if shape[axis] > 1 && !bytes.is_empty() && bytes.chunks(shape[axis] * item).all(repeats) {
            1
        } else {
            shape[axis]
        }
    };
    let small: Vec<_> = (0..shape.len()).map(needed).collect();
    if small == shape {
        return Err(Skip::Unrelated);
    }
    let first = Op::Slice(small.into_iter().map(|length| Range::new(0, length)).collect());
    let small = evaluate(&first, std::slice::from_ref(tensor), &Sizes::new())?.remove(0);
    Ok(s.broadcast(s.b.literal(small)?, &Type::of(tensor).shape)?)
}

/// concat(x, empty)  =>  x
pub(super) fn drop_empty_parts(s: &Simplifier, op: &Op, inputs: &[Value]) -> Outcome<Value> {
    let &Op::Concat { axis } = op else { return Err(Skip::Unrelated) };
    let parts: Vec<_> = inputs.iter().copied().filter(|&part| s.b.shape(part)[axis] != 0).collect();
    match parts[..] {
        [] => Ok(inputs[0]),
        [only] => Ok(only),
        _ if parts.len() == inputs.len() => Err(Skip::Unrelated),
        _ => Ok(s.add(op.clone(), &parts)?),
    }
}

/// concat(x[a..b], x[b..c], ..)  =>  concat(x[a..c], ..)
pub(super) fn join_adjoining_parts(s: &Simplifier, op: &Op, inputs: &[Value]) -> Outcome<Value> {
    let &Op::Concat { axis } = op else { return Err(Skip::Unrelated) };
    let joined = |[first, second]: [Value; 2]| {
        let ((Op::Slice(mut ranges), x), (Op::Slice(next), y)) =
            (s.source(first).ok()?, s.source(second).ok()?)
        else {
            return None;
        };
        let mut following = ranges.clone();
        following[axis] =
            Range::new(&ranges[axis].start + &ranges[axis].length, &next[axis].length);
        // A run checks each slice, and would not see a negative length in the sum.
        let are_lengths = [&ranges, &next].iter().all(|it| Dim::ZERO.at_most(&it[axis].length));
        ranges[axis].length = &ranges[axis].length + &next[axis].length;
        (x == y && ranges[axis].step == 1 && following == next && are_lengths)
            .then_some((ranges, x))
    };
    let mut parts: Vec<Value> = Vec::new();
    for &part in inputs {
        match parts.last_mut().and_then(|last| Some((joined([*last, part])?, last))) {
            Some(((ranges, x), last)) => *last = s.add(Op::Slice(ranges), &[x])?,
            None => parts.push(part),
        }
    }
    if parts.len() == inputs.len() { Err(Skip::Unrelated) } else { Ok(s.add(op.clone(), &parts)?) }
}

/// convolution(pad(x), w)  =>  a convolution of `x` with more padding of its own
pub(super) fn absorb_padding(s: &Simplifier, op: &Op, inputs: &[Value]) -> Outcome<Value> {
    let (Op::Convolution { sliding, groups }, (Op::Pad { amounts, fill }, x)) =
        (op, s.source(inputs[0])?)
    else {
        return Err(Skip::Unrelated);
    };
    require(fill.bits() == 0, "the padding is not zero")?;
    require(
        amounts[..2].iter().all(|(before, after)| *before == 0 && *after == 0),
        "images or channels are padded",
    )?;
    let is_cropping = |axis: &Sliding| axis.before.bounds().0 < 0 || axis.after.bounds().0 < 0;
    require(!sliding.iter().any(is_cropping), "the convolution may crop")?;
    let widened = sliding.iter().zip(&amounts[2..]).map(|(axis, (before, after))| Sliding {
        before: &axis.before + before,
        after: &axis.after + after,
        ..*axis
    });
    let op = Op::Convolution { sliding: widened.collect(), groups: *groups };
    Ok(s.add(op, &[&[x], &inputs[1..]].concat())?)
}
