//! Gives a convolution the multiple of input channels that its target reads at once.
//!
//! Padding an image's 3 channels to 8 would waste most of the arithmetic. So a stride first moves
//! into the channels: a 7x7 window with stride 2 over 3 channels becomes 4x4 over 2 * 2 * 4. Narrow
//! groups are joined under block-diagonal weights. The zero weights that either adds are marked as
//! gaps, or an infinite or NaN pixel would reach outputs that do not read it.

use super::query::Query;
use super::rewrite::{Outcome, Patch, Rewrite, Skip, require};
use crate::ir::{Builder, Dim, Module, NodeId, Op, Range, Shape, Sizes, Sliding, Value};
use crate::target::Backend;
use crate::target::reference::evaluate;
use crate::tensor::Scalar;
use crate::{DType, Result, Tensor};

/// Groups are joined up to this many of a target's reads.
const READS_IN_A_GROUP: usize = 4;

pub(super) fn run(module: &Module, backend: &dyn Backend) -> Result<Option<Module>> {
    Rewrite::new(module).sweep(&|rewrite, node| align(rewrite, node, backend))
}

fn align(rewrite: &Rewrite, node: NodeId, backend: &dyn Backend) -> Outcome<Patch> {
    let (old, b) = (rewrite.old, &rewrite.b);
    let (Op::Convolution { sliding, groups }, &[_, weights]) =
        (&old[node].op, &old[node].inputs[..])
    else {
        return Err(Skip::Unrelated);
    };
    let multiple = backend.channel_multiple(old.ty(weights).dtype);
    let shape = old.ty(weights).static_shape().ok_or(Skip::Unrelated)?;
    let (channels, window) = (shape[1], &shape[2..]);
    if *groups > 1 && multiple > 1 {
        return join_groups(rewrite, node, &shape, READS_IN_A_GROUP * multiple);
    }
    if channels.is_multiple_of(multiple) {
        return Err(Skip::Unrelated);
    }
    require(window.iter().any(|&taps| taps > 1), "the window is one element")?;
    let constant = old.constant(weights).ok_or(Skip::Guard("the weights vary"))?;

    let (mut blocks, mut taps, mut moved) = (Vec::new(), Vec::new(), Vec::new());
    let (mut margins, mut lengths) = (Vec::new(), Shape::new());
    for ((axis, &size), positions) in sliding.iter().zip(window).zip(&old[node].types[0].shape[2..])
    {
        let block = if axis.dilation == 1 && axis.stride <= size { axis.stride } else { 1 };
        let (count, stride) = (size.div_ceil(block), axis.stride / block);
        margins.push((axis.before.clone(), &axis.after + (count * block - size)));
        lengths.push((positions - 1) * stride + (count - 1) * axis.dilation + 1);
        moved.push(Sliding {
            stride,
            dilation: axis.dilation,
            before: Dim::ZERO,
            after: Dim::ZERO,
        });
        blocks.push(block);
        taps.push(count);
    }
    let volume: usize = blocks.iter().product();
    let added = (0..multiple)
        .find(|added| ((channels + added) * volume).is_multiple_of(multiple))
        .unwrap_or_default();
    let padding = |margins: &[(Dim, Dim)], fill| Op::Pad {
        amounts: [&[(Dim::ZERO, Dim::ZERO), (Dim::ZERO, added.into())], margins].concat(),
        fill,
    };
    let zero = Scalar::from_i128(constant.dtype(), 0);
    let image = b.instruction(padding(&margins, zero), &rewrite.inputs(node)[..1])?;
    let mut inputs = vec![into_channels(b, image, &lengths, &blocks)?];
    let margins: Vec<_> = (window.iter().zip(&blocks))
        .map(|(size, &block)| (Dim::ZERO, (size.next_multiple_of(block) - size).into()))
        .collect();
    let adds_taps = margins.iter().any(|(_, after)| *after != 0);
    for (own, fill) in with_gaps(constant, adds_taps)? {
        let padded = evaluate(&padding(&margins, fill), &[own], &Sizes::new())?.remove(0);
        let taps = crate::ir::shape(taps.iter().copied());
        inputs.push(into_channels(b, b.literal(padded)?, &taps, &blocks)?);
    }
    Ok(vec![(node, b.instruction(Op::Convolution { sliding: moved, groups: 1 }, &inputs)?)])
}

/// The weights, and marks for gaps if it takes any, each with the value that fills it up.
fn with_gaps(weights: Tensor, has_gaps: bool) -> Result<Vec<(Tensor, Scalar)>> {
    let (dtype, marks) = (weights.dtype(), Tensor::zeros(DType::Bool, weights.shape())?);
    let gaps = (has_gaps && dtype.is_float()).then(|| (marks, Scalar::from_i128(DType::Bool, 1)));
    Ok([(weights, Scalar::from_i128(dtype, 0))].into_iter().chain(gaps).collect())
}

/// Makes groups of up to `widest` channels, for weights of this shape.
fn join_groups(rewrite: &Rewrite, node: NodeId, shape: &[usize], widest: usize) -> Outcome<Patch> {
    let (old, b) = (rewrite.old, &rewrite.b);
    let Op::Convolution { sliding, groups } = &old[node].op else { return Err(Skip::Unrelated) };
    require(shape[1] > 1 && !shape.contains(&0), "it is depthwise")?;
    let joined = (2..=widest / shape[1]).rfind(|&count| groups.is_multiple_of(count));
    let joined = joined.ok_or(Skip::Guard("the groups are wide, or do not divide evenly"))?;
    let weights = old.constant(old[node].inputs[1]).ok_or(Skip::Guard("the weights vary"))?;

    let wide_shape = [&[shape[0], joined * shape[1]], &shape[2..]].concat();
    let mut inputs = vec![rewrite.inputs(node)[0]];
    for (own, fill) in with_gaps(weights, true)? {
        let length = own.bytes().len() / shape[0];
        let mut wide = fill.bytes().repeat(joined * own.len());
        let filters = wide.chunks_mut(joined * length).zip(own.bytes().chunks(length));
        for (output, (wide, own)) in filters.enumerate() {
            let block = output / (shape[0] / groups) % joined;
            wide[block * length..][..length].copy_from_slice(own);
        }
        inputs.push(b.literal(Tensor::from_bytes(own.dtype(), &wide_shape, &wide)?)?);
    }
    let op = Op::Convolution { sliding: sliding.clone(), groups: groups / joined };
    Ok(vec![(node, b.instruction(op, &inputs)?)])
}

/// Keeps `lengths` blocks along each spatial axis of `[n, c, spatial..]`, and gives
/// `[n, (block.., c), lengths..]`.
fn into_channels(b: &Builder, padded: Value, lengths: &[Dim], blocks: &[usize]) -> Result<Value> {
    let leading = &b.shape(padded)[..2];
    let spatial = || lengths.iter().zip(blocks);
    let kept = leading.iter().cloned().chain(spatial().map(|(length, &block)| length * block));
    let kept = b.slice(padded, kept.map(|length| Range::new(0, length)).collect());
    let split: Shape = leading
        .iter()
        .cloned()
        .chain(spatial().flat_map(|(length, &block)| [length.clone(), block.into()]))
        .collect();
    let (within, across) = ((3..split.len()).step_by(2), (2..split.len()).step_by(2));
    let order: Vec<_> = [0].into_iter().chain(within).chain([1]).chain(across).collect();
    let channels = &leading[1] * blocks.iter().product::<usize>();
    b.reshape(
        b.permute(b.reshape(kept, &split), &order),
        &[&[leading[0].clone(), channels], lengths].concat(),
    )
}

#[cfg(test)]
mod tests {
    use super::super::testing::*;
    use crate::ir::Sliding;

    /// The shape of the weights after the passes.
    fn aligned(
        image: &[usize],
        weights: &[usize],
        stride: usize,
        dilation: usize,
        groups: usize,
    ) -> Vec<usize> {
        let g = Graph::new();
        let sliding =
            vec![Sliding { stride, dilation, before: 3.into(), after: 1.into() }; image.len() - 2];
        let inputs = [g.input(DType::F64, image).unwrap(), g.weights(DType::F64, weights).unwrap()];
        let y = g.instruction(Op::Convolution { sliding, groups }, &inputs).unwrap();
        let module = g.checked(vec![y]);
        let (_, convolution) = module
            .instructions()
            .find(|(_, found)| matches!(found.op, Op::Convolution { .. }))
            .unwrap();
        module.ty(convolution.inputs[1]).static_shape().unwrap()
    }

    #[test]
    fn strides_move_into_the_channels() {
        assert_eq!(aligned(&[2, 3, 13, 12], &[4, 3, 7, 7], 2, 1, 1), [4, 16, 4, 4]);
        assert_eq!(aligned(&[1, 3, 9, 9], &[4, 3, 4, 4], 4, 1, 1), [4, 48, 1, 1]);
        assert_eq!(aligned(&[1, 1, 40], &[4, 1, 10], 5, 1, 1), [4, 40, 2]);
    }

    #[test]
    fn other_windows_only_gain_channels() {
        assert_eq!(aligned(&[1, 3, 9, 9], &[4, 3, 3, 3], 2, 2, 1), [4, 8, 3, 3]);
        assert_eq!(aligned(&[1, 3, 9, 9], &[4, 3, 2, 2], 3, 1, 1), [4, 8, 2, 2]);
    }

    #[test]
    fn narrow_groups_are_joined() {
        assert_eq!(aligned(&[1, 48, 5, 5], &[24, 4, 3, 3], 2, 1, 12), [24, 24, 3, 3]);
    }

    #[test]
    fn aligned_wide_depthwise_and_pointwise_convolutions_stay() {
        assert_eq!(aligned(&[1, 8, 9, 9], &[4, 8, 3, 3], 2, 1, 1), [4, 8, 3, 3]);
        assert_eq!(aligned(&[1, 40, 9, 9], &[4, 20, 3, 3], 2, 1, 2), [4, 20, 3, 3]);
        assert_eq!(aligned(&[1, 6, 9, 9], &[6, 1, 3, 3], 2, 1, 6), [6, 1, 3, 3]);
        assert_eq!(aligned(&[1, 3, 9, 9], &[4, 3, 1, 1], 2, 1, 1), [4, 3, 1, 1]);
    }
}
