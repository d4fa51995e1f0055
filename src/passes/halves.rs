//! Turns the concatenations of a rotary embedding into views, so that it is one pointwise kernel.

use super::query::Query;
use super::rewrite::{Outcome, Patch, Rewrite, Skip, require};
use crate::Result;
use crate::ir::{Dim, Module, NodeId, Op, Range, ScalarOp, Value};
use crate::target::Backend;

pub(super) fn run(module: &Module, _: &dyn Backend) -> Result<Option<Module>> {
    Rewrite::new(module).sweep(&|rewrite, node| {
        let (&Op::Concat { axis }, &[first, second]) = (&module[node].op, &module[node].inputs[..])
        else {
            return Err(Skip::Unrelated);
        };
        require(module.ty(first).dtype.is_float(), "the halves are not floats")?;
        match first == second {
            true => doubled(rewrite, node, axis, first),
            false => turned(rewrite, node, axis, [first, second]),
        }
    })
}

/// concat(x, x)  =>  a broadcast of x
fn doubled(rewrite: &Rewrite, node: NodeId, axis: usize, x: Value) -> Outcome<Patch> {
    let b = &rewrite.b;
    let twice = b.repeat(b.unsqueeze(rewrite.value(x), axis), axis, 2);
    Ok(vec![(node, b.merge(twice, axis..axis + 2)?)])
}

/// concat(-x[half:], x[:half])  =>  x with its halves reversed, times [-1, 1]
fn turned(rewrite: &Rewrite, node: NodeId, axis: usize, parts: [Value; 2]) -> Outcome<Patch> {
    let (module, b) = (rewrite.old, &rewrite.b);
    let [upper] = module.applied(ScalarOp::Neg, parts[0]).ok_or(Skip::Unrelated)?;
    let &x = module[upper.node].inputs.first().ok_or(Skip::Unrelated)?;
    let (shape, half) = (&module.ty(x).shape, &module.ty(upper).shape[axis]);
    require(*shape == module[node].types[0].shape, "the parts do not make up their source")?;
    let is_half = |part: Value, start: &Dim| {
        let mut ranges: Vec<_> = shape.iter().map(|size| Range::new(0, size)).collect();
        ranges[axis] = Range::new(start, half);
        module[part.node].op == Op::Slice(ranges) && module[part.node].inputs == [x]
    };
    require(is_half(upper, half) && is_half(parts[1], &Dim::ZERO), "the parts are not the halves")?;
    let swapped = b.reverse(b.split_axis(rewrite.value(x), axis, 2), axis)?;
    Ok(vec![(node, b.merge(b.negate_first(swapped, axis), axis..axis + 2)?)])
}

#[cfg(test)]
mod tests {
    use super::super::testing::*;

    /// Whether a concatenation remains of two stretches of 8 columns, the first negated.
    fn stays(stretches: [[usize; 2]; 2], is_one_source: bool) -> bool {
        let ops = optimized(|g| {
            let x = g.input(F32, &[2, 3, 8])?;
            let other = if is_one_source { x } else { g.input(F32, &[2, 3, 8])? };
            let [[start, length], [other_start, other_length]] = stretches;
            let first = g.neg(g.narrow(x, 2, start, length))?;
            g.concat(&[first, g.narrow(other, 2, other_start, other_length)?], 2)
        });
        ops.contains("concat")
    }

    #[test]
    fn turned_and_doubled_halves_become_views() {
        assert!(!stays([[4, 4], [0, 4]], true));
        let doubled = optimized(|g| g.concat(&[g.input(F16, &[2, 3, 4])?; 2], 1));
        assert!(!doubled.contains("concat"));
    }

    #[test]
    fn other_parts_stay_concatenated() {
        assert!(stays([[4, 4], [0, 4]], false));
        assert!(stays([[0, 4], [4, 4]], true));
        assert!(stays([[3, 5], [0, 3]], true));
        assert!(stays([[2, 2], [0, 2]], true));
    }
}
