//! Identities of pointwise operations. None of them assumes that floats are finite or associative.

use super::Simplifier;
use crate::DType;
use crate::ir::{Dim, Op, ScalarOp, Shape, Value};
use crate::passes::query::Query;
use crate::passes::rewrite::{Outcome, Skip, require};
use crate::tensor::Scalar;

/// x * 1, x / 1, x - 0, x and true, and the like  =>  x
pub(super) fn drop_neutral(s: &Simplifier, op: &Op, inputs: &[Value]) -> Outcome<Value> {
    use ScalarOp::*;
    let (&Op::Pointwise(op), &[a, b]) = (op, inputs) else { return Err(Skip::Unrelated) };
    let dtype = s.b.dtype(a);
    let (neutral, commutes) = match op {
        Mul => (1.0, true),
        Div | Pow => (1.0, false),
        // Adding a positive zero would turn a negative one positive.
        Add => (-0.0, true),
        Sub => (0.0, false),
        Or | Xor => (0.0, true),
        And if dtype == DType::Bool => (1.0, true),
        _ => return Err(Skip::Unrelated),
    };
    let is_neutral = |x| s.splat(x) == Some(Scalar::from_f64(dtype, neutral));
    match () {
        () if is_neutral(b) => Ok(a),
        () if commutes && is_neutral(a) => Ok(b),
        () => Err(Skip::Unrelated),
    }
}

/// x ^ 2  =>  x * x,  x ^ 3  =>  x * x * x,  x ^ 0.5  =>  sqrt(x)
pub(super) fn expand_power(s: &Simplifier, op: &Op, inputs: &[Value]) -> Outcome<Value> {
    let (Op::Pointwise(ScalarOp::Pow), &[x, exponent]) = (op, inputs) else {
        return Err(Skip::Unrelated);
    };
    Ok(match s.splat(exponent).map(Scalar::to_f64) {
        Some(2.0) => s.apply(ScalarOp::Mul, &[x, x])?,
        Some(3.0) => s.apply(ScalarOp::Mul, &[s.apply(ScalarOp::Mul, &[x, x])?, x])?,
        Some(0.5) => {
            // Unlike the root, the power is positive at negative zero and at negative infinity.
            let root = s.b.abs(s.b.sqrt(x));
            s.b.select(s.b.equal(x, f64::NEG_INFINITY), f64::INFINITY, root)?
        }
        _ => return Err(Skip::Guard("the exponent has no shorter form")),
    })
}

/// select(true, a, b)  =>  a,  select(not c, a, b)  =>  select(c, b, a)
pub(super) fn choose(s: &Simplifier, op: &Op, inputs: &[Value]) -> Outcome<Value> {
    let (Op::Pointwise(ScalarOp::Select), &[condition, a, b]) = (op, inputs) else {
        return Err(Skip::Unrelated);
    };
    if let Some(holds) = s.splat(condition) {
        return Ok(if holds.bits() != 0 { a } else { b });
    }
    let (Op::Pointwise(ScalarOp::Not), opposite) = s.source(condition)? else {
        return Err(Skip::Unrelated);
    };
    Ok(s.apply(ScalarOp::Select, &[opposite, b, a])?)
}

/// A comparison of positions and whole numbers whose ranges do not overlap  =>  true or false
pub(super) fn decide_comparison(s: &Simplifier, op: &Op, inputs: &[Value]) -> Outcome<Value> {
    let gap = match op {
        Op::Pointwise(ScalarOp::Less) => 1,
        Op::Pointwise(ScalarOp::LessEqual) => 0,
        _ => return Err(Skip::Unrelated),
    };
    let bounds = |x: Value| {
        let module = s.b.module();
        match &module[module.through_views(x).last()?.node].op {
            Op::Iota(length) => Some((0, i128::from(length.bounds().1) - 1)),
            _ => module
                .splat(x)
                .filter(|c| c.dtype().is_integer())
                .map(|c| (c.to_i128(), c.to_i128())),
        }
    };
    let (a, b) = bounds(inputs[0]).zip(bounds(inputs[1])).ok_or(Skip::Unrelated)?;
    let (always, never) = (a.1 + gap <= b.0, a.0 + gap > b.1);
    require(always || never, "the outcome varies")?;
    Ok(s.b.full(Scalar::from_i128(DType::Bool, always.into()), &s.b.shape(inputs[0]))?)
}

/// cast(cast(x))  =>  cast(x), if the first loses nothing
pub(super) fn skip_lossless_cast(s: &Simplifier, op: &Op, inputs: &[Value]) -> Outcome<Value> {
    let &Op::Pointwise(ScalarOp::Cast(to)) = op else { return Err(Skip::Unrelated) };
    if s.b.dtype(inputs[0]) == to {
        return Ok(inputs[0]);
    }
    let (Op::Pointwise(ScalarOp::Cast(through)), x) = s.source(inputs[0])? else {
        return Err(Skip::Unrelated);
    };
    let from = s.b.dtype(x);
    require(holds_all(through, from), "the first cast changes values")?;
    let saturates =
        from.is_integer() && through.is_float() && to.is_integer() && !holds_all(to, from);
    require(!saturates, "a float saturates where an integer would wrap")?;
    Ok(s.add(op.clone(), &[x])?)
}

/// cast(max(x, c))  =>  cast(x), if the cast of a float to an integer saturates at `c` anyway
pub(super) fn skip_saturated_bound(s: &Simplifier, op: &Op, inputs: &[Value]) -> Outcome<Value> {
    let &Op::Pointwise(ScalarOp::Cast(to)) = op else { return Err(Skip::Unrelated) };
    let bounded = |op| s.b.module().applied::<2>(op, inputs[0]);
    let ends = [(ScalarOp::Max, Scalar::lowest(to)), (ScalarOp::Min, Scalar::highest(to))];
    let found = ends.into_iter().find_map(|(op, end)| Some((bounded(op)?, end)));
    let ([x, bound], end) = found
        .filter(|_| to.is_integer() && s.b.dtype(inputs[0]).is_float())
        .ok_or(Skip::Unrelated)?;
    let bound = s.splat(bound).filter(|bound| !bound.to_f64().is_nan());
    require(bound.is_some_and(|bound| bound.cast(to) == end), "the bound is within the type")?;
    Ok(s.add(op.clone(), &[x])?)
}

/// (x - a) + b  =>  x + (b - a), for integers and constants, with either sign
pub(super) fn join_integer_offsets(s: &Simplifier, op: &Op, inputs: &[Value]) -> Outcome<Value> {
    use ScalarOp::{Add, Sub};
    let (&Op::Pointwise(outer @ (Add | Sub)), &[sum, b]) = (op, inputs) else {
        return Err(Skip::Unrelated);
    };
    let module = s.b.module();
    let found = [Add, Sub].into_iter().find_map(|inner| Some((inner, module.applied(inner, sum)?)));
    let (inner, [x, a]) =
        found.filter(|_| module.ty(sum).dtype.is_integer()).ok_or(Skip::Unrelated)?;
    let offsets = [a, b].map(|offset| module.before_broadcast(offset));
    require(offsets.iter().all(|&offset| module.is_constant(offset)), "an offset varies")?;
    let [first, second] = offsets.map(|offset| module.ty(offset));
    let are_alike = first.shape == second.shape || first.elements() == 1 || second.elements() == 1;
    require(are_alike, "the joined offset would be larger than either")?;
    drop(module);
    let joined = s.apply(if inner == outer { Add } else { Sub }, &[a, b])?;
    Ok(s.apply(inner, &[x, joined])?)
}

/// Whether `wide` represents every value of `narrow`.
fn holds_all(wide: DType, narrow: DType) -> bool {
    match narrow {
        _ if wide == narrow || narrow == DType::Bool => true,
        _ if wide.size() <= narrow.size() => false,
        _ if narrow.is_float() => wide.is_float(),
        // A float of twice an integer's width has enough digits for it.
        _ => wide.is_float() || wide.is_signed_integer() || !narrow.is_signed_integer(),
    }
}

/// f(broadcast(a), broadcast(b))  =>  broadcast(f(a, b)), along the axes that all operands stretch
pub(super) fn compute_before_broadcast(
    s: &Simplifier,
    op: &Op,
    inputs: &[Value],
) -> Outcome<Value> {
    let sources: Vec<_> =
        inputs.iter().map(|&input| s.b.module().before_broadcast(input)).collect();
    if sources.iter().zip(inputs).any(|(source, input)| source == input) {
        return Err(Skip::Unrelated);
    }
    let (whole, shapes) =
        (s.b.shape(inputs[0]), sources.iter().map(|&x| s.b.shape(x)).collect::<Vec<_>>());
    let needed = |axis: usize| match shapes.iter().all(|shape| shape[axis] == 1) {
        true => Dim::ONE,
        false => whole[axis].clone(),
    };
    let small: Shape = (0..whole.len()).map(needed).collect();
    require(small != whole, "each axis varies in some operand")?;
    let operands =
        sources.iter().map(|&x| s.broadcast(x, &small)).collect::<Result<Vec<_>, _>>()?;
    Ok(s.broadcast(s.add(op.clone(), &operands)?, &whole)?)
}
