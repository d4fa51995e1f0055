//! Merges layers that read one input, such as the query, key and value projections, into one.

use rustc_hash::FxHashMap;

use super::channels::{ALIGNMENT, Layer};
use super::query::Query;
use super::rewrite::{Outcome, Patch, Rewrite, Skip, require, settle};
use crate::Result;
use crate::ir::{Module, NodeId, Op, Operand, Range, ScalarOp, Sizes, Value};
use crate::target::Backend;
use crate::target::reference::evaluate;
use crate::tensor::Scalar;

/// The most layers in one. The merged result lives until its last part has been read.
const MOST: usize = 4;

/// An operation on the result alone, or on it and a number.
type Activation = (ScalarOp, Option<Scalar>);

/// A layer with the bias and the activation that follow it.
struct Sibling<'a> {
    layer: Layer<'a>,
    bias: Option<Vec<f64>>,
    activation: Option<Activation>,
    nodes: Vec<NodeId>,
}

pub(super) fn run(module: &Module, _: &dyn Backend) -> Result<Option<Module>> {
    let rewrite = Rewrite::new(module);
    let mut families = FxHashMap::<_, Vec<_>>::default();
    for (node, _) in module.instructions() {
        if let Some(found) = settle(sibling(&rewrite, node), || module.line(node))? {
            families
                .entry((found.layer.op, found.layer.input, found.activation))
                .or_default()
                .push(found);
        }
    }
    let groups = families.values().flat_map(|family| family.chunks(MOST));
    let by_first: FxHashMap<_, _> =
        groups.filter(|group| group.len() > 1).map(|group| (group[0].nodes[0], group)).collect();
    rewrite.sweep(&|rewrite, node| merge(rewrite, by_first.get(&node).ok_or(Skip::Unrelated)?))
}

fn sibling<'a>(rewrite: &Rewrite<'a>, node: NodeId) -> Outcome<Sibling<'a>> {
    let (module, layer) = (rewrite.old, Layer::of(rewrite.old, node)?);
    if let Op::Convolution { groups, .. } = layer.op {
        require(*groups == 1, "the convolution has groups")?;
        require(
            layer.weight_shape()[2..].iter().all(|size| *size == 1),
            "the window is not one pixel",
        )?;
    }
    require(layer.channels.is_multiple_of(ALIGNMENT), "the parts would be misaligned")?;
    let mut nodes = vec![node];
    let reader = |nodes: &[NodeId]| rewrite.sole_reader(nodes[nodes.len() - 1]);
    let bias = reader(&nodes).and_then(|add| {
        let [a, b] = module.applied(ScalarOp::Add, add.into())?;
        layer.per_channel(if a.node == node { b } else { a }).inspect(|_| nodes.push(add))
    });
    let activation =
        reader(&nodes).and_then(|next| activation(module, next).inspect(|_| nodes.push(next)));
    // What follows a layer alone runs in its kernel, but cannot follow a slice there.
    let last = nodes[nodes.len() - 1];
    let would_fuse = |user: NodeId| matches!(module[user].op, Op::Pointwise(_) | Op::Concat { .. });
    require(!module.users(last).any(would_fuse), "the layer would lose its epilogue")?;
    require(!rewrite.is_output(last), "an output would have to be copied")?;
    Ok(Sibling { layer, bias, activation, nodes })
}

fn activation(module: &Module, node: NodeId) -> Option<Activation> {
    match (&module[node].op, &module[node].inputs[..]) {
        (&Op::Pointwise(op), [_]) => Some((op, None)),
        (&Op::Pointwise(op), &[_, number]) => Some((op, Some(module.splat(number)?))),
        _ => None,
    }
}

/// f(layer(x, v) + a), f(layer(x, w) + b)  =>  slices of f(layer(x, [v w]) + [a b])
fn merge(rewrite: &Rewrite, group: &[Sibling]) -> Outcome<Patch> {
    let (b, first) = (&rewrite.b, &group[0].layer);
    let weights = group.iter().map(|each| each.layer.weights()).collect::<Outcome<Vec<_>>>()?;
    let weights =
        evaluate(&Op::Concat { axis: first.weight_axis }, &weights, &Sizes::new())?.remove(0);
    let bias_of =
        |each: &Sibling| each.bias.clone().unwrap_or_else(|| vec![-0.0; each.layer.channels]);
    let bias = group
        .iter()
        .any(|each| each.bias.is_some())
        .then(|| group.iter().flat_map(bias_of).collect());
    rewrite.credit(&group.iter().flat_map(|each| each.nodes.clone()).collect::<Vec<_>>());
    let mut merged: Value = first.build(b, rewrite.value(first.input), weights, bias)?;
    if let Some((op, number)) = group[0].activation {
        merged = b.pointwise(
            op,
            [merged.into()].into_iter().chain(number.map(Operand::Number)).collect(),
        )?;
    }
    let mut start = 0;
    let part = |Sibling { layer, nodes, .. }: &Sibling| {
        rewrite.credit(nodes);
        start += layer.channels;
        let range = Range::new(start - layer.channels, layer.channels);
        Ok((nodes[nodes.len() - 1], b.slice_axis(merged, layer.axis, range)?))
    };
    group.iter().map(part).collect()
}

#[cfg(test)]
mod tests {
    use super::super::testing::*;

    /// How many dots or convolutions remain of two layers whose results are multiplied.
    fn layers(input: &[usize], layer: impl Fn(&Graph, Value, usize) -> Result<Value>) -> usize {
        let ops = optimized(|g| {
            let x = g.input(F32, input)?;
            g.matmul(layer(g, x, 0), g.transpose(layer(g, x, 1)))
        });
        ops.split(' ').filter(|op| ["dot", "convolution"].contains(op)).count() - 1
    }

    #[test]
    fn projections_merge_with_their_biases_and_activations() {
        let projection = |g: &Graph, x, which| {
            let y = g.matmul(x, g.weights(F32, &[4, 8]));
            if which == 0 { g.add(g.weights(F32, &[8]), y) } else { y }
        };
        assert_eq!(layers(&[2, 3, 4], projection), 1);
        let branch = |g: &Graph, x, _| {
            g.max(g.add(g.convolution(x, &[8, 3, 1, 1]), g.weights(F32, &[8, 1, 1])), 0.0)
        };
        assert_eq!(layers(&[1, 3, 4, 4], branch), 1);
    }

    #[test]
    fn layers_that_would_lose_by_it_stay_apart() {
        let dot = |g: &Graph, x, columns| g.matmul(x, g.weights(F32, &[4, columns]));
        assert_eq!(layers(&[3, 4], |g, x, _| dot(g, x, 6)), 2);
        assert_eq!(layers(&[3, 4], |g, x, _| g.matmul(x, g.input(F32, &[4, 8]))), 2);
        assert_eq!(layers(&[3, 4], |g, x, which| g.max(dot(g, x, 8), which as f64)), 2);
        assert_eq!(layers(&[3, 4], |g, x, _| g.add(dot(g, x, 8), g.input(F32, &[3, 8]))), 2);
        assert_eq!(layers(&[2, 3, 4], |g, x, _| g.matmul(x, g.weights(F32, &[2, 4, 8]))), 2);
        assert_eq!(layers(&[1, 3, 4, 4], |g, x, _| g.convolution(x, &[8, 3, 3, 3])), 2);
    }
}
