//! Takes the mean and variance of a large part of an image from those of its rows.
//!
//! A group or instance norm has few, long rows. As written, it reads its input once for the mean,
//! stores the differences, and reads those twice. Short rows need one kernel, and no store.

use super::query::Query;
use super::rewrite::{Outcome, Patch, Rewrite, Skip, require};
use crate::Result;
use crate::ir::{Dim, Module, NodeId, Op, ReduceKind, ScalarOp, Value};
use crate::target::Backend;

/// With fewer elements to a mean, the whole norm is one kernel that stays in the cache.
const LONG: i64 = 1 << 14;
/// Shorter rows would leave nearly as much to merge.
const SHORTEST_ROW: i64 = 16;
const FEWEST_ROWS: i64 = 8;

pub(super) fn run(module: &Module, _: &dyn Backend) -> Result<Option<Module>> {
    Rewrite::new(module).sweep(&by_rows)
}

/// sum((x - mean)^2)  =>  the sum over rows of sum((x - row's mean)^2) + width * (row's mean - mean)^2
fn by_rows(rewrite: &Rewrite, node: NodeId) -> Outcome<Patch> {
    let (old, b) = (rewrite.old, &rewrite.b);
    let (Op::Reduce { kind: ReduceKind::Sum, axes }, &[x]) = (&old[node].op, &old[node].inputs[..])
    else {
        return Err(Skip::Unrelated);
    };
    let (ty, kept) = (old.ty(x), old.ty(x).rank() - axes.len());
    let count = Dim::product(&ty.shape[kept..]);
    if axes[0] != kept || count.estimate() < LONG {
        return Err(Skip::Unrelated);
    }
    let squares = sum_of_squares(old, node).ok_or(Skip::Unrelated)?;
    require(ty.dtype == ty.dtype.arithmetic(), "the rows' results would be rounded")?;
    let image = before_reshapes(old, x);
    let width = old.ty(image).shape.last().ok_or(Skip::Unrelated)?;
    let rows = count.exact_div(width).ok_or(Skip::Guard("it is not made of whole rows"))?;
    require(width.estimate() >= SHORTEST_ROW, "the rows are short")?;
    require(rows.estimate() >= FEWEST_ROWS, "there are few rows")?;

    let image = b.cast(rewrite.value(image), ty.dtype)?;
    let (along, across) = ([b.rank(image) - 1], [kept]);
    let sum = |x: Result<Value>, axes: &[usize]| b.reduce(ReduceKind::Sum, x, axes);
    let square = |x: Result<Value>| x.and_then(|x| b.mul(x, x));
    let by_row =
        |x: Result<Value>| b.reshape(x, &[&ty.shape[..kept], std::slice::from_ref(&rows)].concat());
    let (width, count) = (b.number(width, ty.dtype)?, b.number(&count, ty.dtype)?);

    let sums = sum(Ok(image), &along)?;
    let within = by_row(sum(square(b.sub(image, b.div(sums, width))), &along))?;
    let sums = by_row(Ok(sums))?;
    let total = sum(Ok(sums), &across)?;
    let between = b.mul(square(b.sub(b.div(sums, width), b.div(total, count))), width);
    let spread = sum(b.add(within, between), &across);
    let shape = &old[node].types[0].shape;
    Ok(vec![(node, b.reshape(total, shape)?), (squares, b.reshape(spread, shape)?)])
}

/// The sum of the squared differences from the mean that `sum` makes, along the same axes.
fn sum_of_squares(module: &Module, sum: NodeId) -> Option<NodeId> {
    let x = module[sum].inputs[0];
    let count = module.ty(x).elements().exact_div(&module[sum].types[0].elements())?;
    let is_centred = |&node: &NodeId| {
        module.applied(ScalarOp::Sub, node.into()).is_some_and(|[minuend, mean]| {
            minuend == x && is_quotient(module, module.before_broadcast(mean), sum.into(), &count)
        })
    };
    let centred = Value::from(module.users(x.node).find(is_centred)?);
    let is_square =
        |&node: &NodeId| module.applied(ScalarOp::Mul, node.into()) == Some([centred; 2]);
    let square = module.users(centred.node).find(is_square)?;
    module.users(square).find(|&node| module[node].op == module[sum].op)
}

fn is_quotient(module: &Module, value: Value, sum: Value, count: &Dim) -> bool {
    if let Some(count) = count.constant() {
        return module.divided_by(value, count as f64) == Some(sum);
    }
    module.applied(ScalarOp::Div, value).is_some_and(|[dividend, divisor]| {
        dividend == sum
            && module[before_reshapes(module, divisor).node].op == Op::Size(count.clone())
    })
}

/// Looks through reshapes, widening, and the broadcast of one number.
fn before_reshapes(module: &Module, value: Value) -> Value {
    module.before(value, |op, from, to| match op {
        Op::Reshape(_) => true,
        Op::Broadcast(_) => from.elements() == 1,
        Op::Pointwise(ScalarOp::Cast(_)) => {
            from.elements() == 1 || from.dtype.arithmetic() == to.dtype
        }
        _ => false,
    })
}

#[cfg(test)]
mod tests {
    use super::super::testing::*;

    /// Whether a norm over `axes` of the image, reshaped to `groups` if any, goes by rows.
    fn is_staged(image: &[Dim], groups: Option<usize>, axes: &[usize], divisor: f64) -> bool {
        let ops = optimized(|g| {
            // The rows' means differ, and all lie far from zero.
            let ramp = g.cast(g.iota(image, image.len() - 2), F32);
            let mut x = g.add(g.add(g.symbolic(F32, image), 3.0), g.mul(ramp, 0.01))?;
            if let Some(groups) = groups {
                let length = Dim::product(&image[1..]).floor_div(groups);
                x = g.reshape(x, &[image[0].clone(), groups.into(), length])?;
            }
            let centred = g.sub(x, g.div(g.mean(x, axes), divisor))?;
            g.div(centred, g.sqrt(g.add(g.mean(g.mul(centred, centred), axes), 1e-5)))
        });
        ops.matches("reduce").count() == 4
    }

    #[test]
    fn group_and_instance_norms_go_by_rows() {
        assert!(is_staged(&shape([2, 6, 80, 70]), Some(2), &[2], 1.0));
        assert!(is_staged(&shape([1, 2, 130, 127]), None, &[2, 3], 1.0));
        let image = [2.into(), 8.into(), Dim::symbol("height"), Dim::symbol("width")];
        assert!(is_staged(&image, Some(2), &[2], 1.0));
    }

    #[test]
    fn other_norms_stay_whole() {
        assert!(!is_staged(&shape([2, 6, 20, 70]), Some(2), &[2], 1.0), "it is short");
        assert!(!is_staged(&shape([2, 2, 20000]), None, &[2], 1.0), "it has one row");
        assert!(!is_staged(&shape([1, 2, 6000, 3]), None, &[2, 3], 1.0), "its rows are short");
        assert!(!is_staged(&shape([130, 2, 130]), None, &[0, 2], 1.0), "it skips an axis");
        assert!(!is_staged(&shape([1, 2, 130, 127]), None, &[2, 3], 2.0), "that is not the mean");
    }
}
