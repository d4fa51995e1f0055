//! Joins two pointwise convolutions whose results are added, as where a residual block changes its
//! width. One of the two large results is then never stored.

use super::channels::{ALIGNMENT, Layer};
use super::query::{Query, static_elements};
use super::rewrite::{Outcome, Patch, Rewrite, Skip, require};
use crate::Result;
use crate::ir::{Dim, Module, NodeId, Op, Range, ScalarOp, Sizes, Sliding, Value};
use crate::target::Backend;
use crate::target::reference::evaluate;

/// A smaller result stays in the cache, and its two layers can run side by side.
const LEAST_ELEMENTS: usize = if cfg!(test) { 256 } else { 4 << 20 };

/// A convolution with the bias that follows it.
struct Term<'a> {
    layer: Layer<'a>,
    sliding: &'a [Sliding],
    inputs: usize,
    bias: Vec<f64>,
    nodes: Vec<NodeId>,
}

pub(super) fn run(module: &Module, _: &dyn Backend) -> Result<Option<Module>> {
    Rewrite::new(module).sweep(&join)
}

/// (x * v + a) + (y * w + b)  =>  [x y] * [v w] + (a + b)
fn join(rewrite: &Rewrite, node: NodeId) -> Outcome<Patch> {
    let (old, b) = (rewrite.old, &rewrite.b);
    let [first, second] = old.applied(ScalarOp::Add, node.into()).ok_or(Skip::Unrelated)?;
    let terms = [term(rewrite, first)?, term(rewrite, second)?];
    let covered = [&terms[0].nodes[..], &terms[1].nodes, &[node]].concat();
    require(first != second && rewrite.is_closed(&covered, node), "a term is read elsewhere")?;
    require(static_elements(old, first) >= Some(LEAST_ELEMENTS), "the result is small")?;
    let inputs = terms[0].inputs + terms[1].inputs;
    require(inputs <= terms[0].layer.channels, "joining the inputs would cost more")?;
    let weights = [terms[0].layer.weights()?, terms[1].layer.weights()?];
    let weights = evaluate(&Op::Concat { axis: 1 }, &weights, &Sizes::new())?.remove(0);

    rewrite.credit(&covered);
    let positions = &old.ty(first).shape[2..];
    let read = |Term { layer, sliding, .. }: &Term| {
        let whole = old.ty(layer.input).shape[..2].iter().map(|size| Range::new(0, size));
        let strided = (sliding.iter().zip(positions))
            .map(|(each, size)| Range { step: each.stride as i64, ..Range::new(0, size) });
        b.slice(rewrite.value(layer.input), whole.chain(strided).collect())
    };
    let joined = b.concat(&[read(&terms[0])?, read(&terms[1])?], 1)?;
    let dense = Sliding { stride: 1, dilation: 1, before: Dim::ZERO, after: Dim::ZERO };
    let op = Op::Convolution { sliding: vec![dense; positions.len()], groups: 1 };
    let product = b.instruction(op, &[joined, b.literal(weights)?])?;
    let bias = terms[0].bias.iter().zip(&terms[1].bias).map(|(a, b)| a + b).collect();
    Ok(vec![(node, terms[0].layer.add_bias(b, product, bias)?)])
}

fn term<'a>(rewrite: &Rewrite<'a>, value: Value) -> Outcome<Term<'a>> {
    let old = rewrite.old;
    let added = old.applied(ScalarOp::Add, value);
    let product = added.map_or(value, |[product, _]| product);
    let Op::Convolution { sliding, groups: 1 } = &old[product.node].op else {
        return Err(Skip::Unrelated);
    };
    let layer = Layer::of(old, product.node)?;
    let is_padded = sliding.iter().any(|each| each.before != 0 || each.after != 0);
    let is_pixel = layer.weight_shape()[2..].iter().all(|size| *size == 1);
    require(is_pixel && !is_padded, "the window is not one pixel")?;
    let inputs = layer.weight_shape()[1].bounds().0 as usize;
    require(inputs.is_multiple_of(ALIGNMENT), "the parts would be misaligned")?;
    let bias = match added {
        Some([_, bias]) => layer.per_channel(bias).ok_or(Skip::Guard("the addend is no bias"))?,
        None => vec![-0.0; layer.channels],
    };
    Ok(Term { layer, sliding, inputs, bias, nodes: vec![product.node, value.node] })
}

#[cfg(test)]
mod tests {
    use super::super::testing::*;
    use crate::ir::Sliding;

    /// How many convolutions remain of a layer and a strided shortcut to `width` channels.
    fn convolutions([batch, width, window, padding]: [usize; 4], is_shared: bool) -> usize {
        let ops = optimized(|g| {
            let x = g.input(F32, &[batch, 8, 2 + window, 2 + window])?;
            let main = g.add(
                g.convolution(x, &[width, 8, window, window]),
                g.weights(F32, &[width, 1, 1]),
            )?;
            let [before, after] = [padding.into(), padding.into()];
            let sliding = vec![Sliding { stride: 2, dilation: 1, before, after }; 2];
            let y = g.input(F32, &[batch, 16, 6 - 2 * padding, 5 - 2 * padding])?;
            let inputs = [y, g.weights(F32, &[width, 16, 1, 1])?];
            let sum = g.add(main, g.instruction(Op::Convolution { sliding, groups: 1 }, &inputs));
            if is_shared { g.mul(sum, main) } else { sum }
        });
        ops.matches("convolution").count()
    }

    #[test]
    fn a_strided_shortcut_joins_its_layer() {
        assert_eq!(convolutions([2, 24, 1, 0], false), 1);
    }

    #[test]
    fn small_narrow_windowed_padded_and_shared_terms_stay_apart() {
        for sizes in [[1, 24, 1, 0], [2, 16, 1, 0], [2, 24, 3, 0], [2, 24, 1, 1]] {
            assert_eq!(convolutions(sizes, false), 2, "{sizes:?}");
        }
        assert_eq!(convolutions([2, 24, 1, 0], true), 2);
    }
}
