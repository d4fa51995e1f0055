//! Interpolates an enlarged image along its lines first, so that the lines which it repeats share that work.

use super::query::Query;
use super::rewrite::{Outcome, Patch, Rewrite, Skip, require};
use crate::Result;
use crate::ir::{Module, NodeId, Op, ScalarOp, Value};
use crate::target::Backend;

pub(super) fn run(module: &Module, backend: &dyn Backend) -> Result<Option<Module>> {
    if !backend.resamples_by_axis() {
        return Ok(None);
    }
    Rewrite::new(module).sweep(&separate)
}

/// `image[lines, places] * weights`, where the lines and the places each vary along their own axis.
#[derive(Clone, Copy)]
struct Tap {
    image: Value,
    axis: usize,
    lines: Value,
    places: Value,
    weights: Value,
}

impl Tap {
    fn of(module: &Module, value: Value) -> Outcome<Self> {
        let [picked, weights] = module.applied(ScalarOp::Mul, value).ok_or(Skip::Unrelated)?;
        let gather = &module[module.before_cast(module.ty(picked).dtype, picked).node];
        let (&Op::Gather { axis }, &[image, lines, places]) = (&gather.op, &gather.inputs[..])
        else {
            return Err(Skip::Unrelated);
        };
        let [lines, places, weights] =
            [lines, places, weights].map(|it| module.before_broadcast(it));
        let are_apart = matches!(
            (&module.ty(lines).shape[..], &module.ty(places).shape[..]),
            ([_, across], [down, _]) if *across == 1 && *down == 1
        );
        require(are_apart, "the indices do not each follow one axis")?;
        require(module.ty(weights).shape[axis] == 1, "the weights differ between lines")?;
        Ok(Self { image, axis, lines, places, weights })
    }
}

/// x[y, a] * u + x[y, b] * v  =>  (x[:, a] * u + x[:, b] * v)[y]
fn separate(rewrite: &Rewrite, node: NodeId) -> Outcome<Patch> {
    let (old, b) = (rewrite.old, &rewrite.b);
    let [first, second] = old.applied(ScalarOp::Add, node.into()).ok_or(Skip::Unrelated)?;
    let (first, second) = (Tap::of(old, first)?, Tap::of(old, second)?);
    let (Tap { image, axis, lines, .. }, ty) = (first, &old[node].types[0]);
    require((second.image, second.axis, second.lines) == (image, axis, lines), "the lines differ")?;
    let enlarges = old.ty(image).shape[axis].estimate() < ty.shape[axis].estimate();
    require(enlarges, "it would interpolate more lines than it does now")?;

    let along = |indices: Value, extent| {
        b.broadcast(b.merge(rewrite.value(indices), 0..2), std::slice::from_ref(extent))
    };
    let weighted = |tap: &Tap| {
        let picked =
            b.gather(rewrite.value(image), axis + 1, &[along(tap.places, &ty.shape[axis + 1])?]);
        b.mul(b.cast(picked, ty.dtype), rewrite.value(tap.weights))
    };
    let sum = b.add(weighted(&first), weighted(&second));
    Ok(vec![(node, b.gather(sum, axis, &[along(lines, &ty.shape[axis])?])?)])
}

#[cfg(test)]
mod tests {
    use super::super::testing::*;

    /// Two taps of a 3x4 image, at lines and places of these shapes.
    fn is_separated(lines: [&[i64]; 2], places: [usize; 2], weights: [usize; 2]) -> bool {
        let g = Graph::new();
        let image = g.input(F16, &[2, 3, 4]).unwrap();
        let tap = |number: usize| {
            let lines = g.unsqueeze(g.integers(lines[number]), 1)?;
            let places =
                g.literal(Tensor::from_fn(&places, |at| ((at * at / 5 + number) % 4) as i64)?)?;
            g.mul(g.cast(g.gather(image, 1, &[lines, places]), F32), g.input(F32, &weights))
        };
        let sum = g.add(tap(0), tap(1)).unwrap();
        let module = g.checked(vec![sum]);
        matches!(module[module.outputs()[0].node].op, Op::Gather { .. })
    }

    const MORE: &[i64] = &[0, 0, 1, 2, -1];

    #[test]
    fn repeated_lines_are_interpolated_once() {
        assert!(is_separated([MORE; 2], [1, 6], [1, 6]));
    }

    #[test]
    fn other_samples_stay() {
        assert!(!is_separated([&[2, 2]; 2], [1, 6], [1, 6]), "it shrinks");
        assert!(!is_separated([MORE, &[0, 1, 1, 2, 2]], [1, 6], [1, 6]), "the lines differ");
        assert!(!is_separated([MORE; 2], [5, 6], [1, 6]), "each line has its own places");
        assert!(!is_separated([MORE; 2], [1, 6], [5, 6]), "each line has its own weights");
    }
}
