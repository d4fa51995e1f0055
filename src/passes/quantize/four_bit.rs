//! dot(x, w)  =>  packed_dot(x, codes, scales), with a scale for each block of a column

use rayon::prelude::*;

use super::super::channels::Layer;
use super::super::query::Query;
use super::super::rewrite::{Outcome, Rewrite, Skip, require};
use super::dequantized::Dequantized;
use crate::ir::{Dim, Module, Op, ScalarOp, Sizes, Value};
use crate::target::Backend;
use crate::target::reference::evaluate;
use crate::{DType, Result, Tensor};

const BLOCK: usize = 32;

pub(super) fn fits(layer: &Layer) -> bool {
    *layer.op == Op::Dot
        && layer.weight_shape()[layer.weight_axis - 1].exact_div(&BLOCK.into()).is_some()
}

pub(super) fn quantize(rewrite: &Rewrite, layer: &Layer) -> Outcome<Value> {
    let (b, x, columns) = (&rewrite.b, rewrite.value(layer.input), layer.channels);
    let widen = Op::Pointwise(ScalarOp::Cast(DType::F32));
    let weights = evaluate(&widen, &[layer.weights()?], &Sizes::new())?.remove(0);
    let (weights, blocks) = (weights.as_slice::<f32>()?, weights.len() / columns / BLOCK);
    require(weights.iter().all(|weight| weight.is_finite()), "a weight is not finite")?;

    let mut codes = Tensor::zeros(DType::U8, &[columns, blocks, BLOCK / 2])?;
    let mut scales = Tensor::zeros(DType::F32, &[columns, blocks])?;
    let slots = codes.bytes_mut().par_chunks_mut(BLOCK / 2).zip(scales.as_slice_mut::<f32>()?);
    slots.enumerate().for_each(|(number, (codes, scale))| {
        let first = number % blocks * BLOCK * columns + number / blocks;
        *scale = encode(std::array::from_fn(|row| weights[first + row * columns]), codes);
    });
    let scales = b.cast(b.literal(scales), b.dtype(x))?;
    Ok(b.instruction(Op::PackedDot, &[x, b.literal(codes)?, scales])?)
}

/// Gives the block's scale. Codes reach from -8 to 7, so its sign puts the extreme weight at -8.
fn encode(block: [f32; BLOCK], codes: &mut [u8]) -> f32 {
    let extreme = block.into_iter().fold(0.0, |a: f32, b| if b.abs() > a.abs() { b } else { a });
    let scale = extreme / -8.0;
    let code = |weight: f32| ((weight / scale + 8.5) as u8).min(15);
    for (byte, pair) in codes.iter_mut().zip(block.chunks(2)) {
        *byte = code(pair[0]) | code(pair[1]) << 4;
    }
    scale
}

/// The same for weights that come as one code of 4 bits to a byte, with scales by block.
pub(super) fn repack(
    rewrite: &Rewrite,
    x: Value,
    weights: &Dequantized,
    backend: &dyn Backend,
) -> Outcome<Value> {
    let (module, b, rank) = (rewrite.old, &rewrite.b, rewrite.old.ty(x).rank());
    let stored =
        module.literal(weights.codes).filter(|it| it.shape().len() == 2 && !weights.is_float8);
    let stored = stored.ok_or(Skip::Guard("the weights are no constant matrix of integers"))?;
    let depth_axis = (0..2).find(|&axis| {
        [axis, 1 - axis].map(|it| weights.follow(module, it)) == [Some(rank - 2), Some(rank - 1)]
    });
    let depth_axis = depth_axis.ok_or(Skip::Guard("the weights are rearranged"))?;
    let [depth, columns] = [depth_axis, 1 - depth_axis].map(|axis| stored.shape()[axis]);
    let by_block = |spread| {
        by_block(module, spread, depth_axis, columns).ok_or(Skip::Guard("there are no blocks"))
    };
    let (scales, blocks) = by_block(weights.scale.ok_or(Skip::Unrelated)?)?;
    let shape = [columns, blocks, depth / blocks / 2];
    let dtype = module.ty(x).dtype;
    let has_kernel = 2 * blocks * shape[2] == depth && backend.has_packed_dot(dtype, shape);
    require(has_kernel, "the target has no kernel")?;
    let bias = if stored.dtype() == DType::I8 { 8_u8 } else { 0 };
    let fit = |codes: &Tensor| codes.bytes().iter().all(|code| code.wrapping_add(bias) < 16);
    require(fit(stored), "the codes take more than 4 bits")?;

    // Flattened, the transpose is folded into a constant of its own.
    let by_column = |parameter| {
        let matrix = b.squeeze(rewrite.value(parameter), &[depth_axis + 1]);
        b.split_axis(b.flatten(b.move_axis(matrix, depth_axis, 1)), 0, columns)
    };
    let zeros = match weights.zero.map(by_block).transpose()? {
        None => b.literal(Tensor::from_fn(&[columns, blocks], |_| bias)?)?,
        Some((zeros, count)) => {
            let is_small = module.constant(zeros).is_some_and(|zeros| fit(&zeros));
            require(count == blocks && is_small, "the zero points do not suit the codes")?;
            b.cast(b.add(by_column(zeros), i64::from(bias)), DType::U8)?
        }
    };
    let [along, across] = if depth_axis == 0 { [columns, 1] } else { [1, depth] };
    let code =
        |at: usize| stored.bytes()[at % depth * along + at / depth * across].wrapping_add(bias);
    let codes = Tensor::from_fn(&shape, |at| code(2 * at) | code(2 * at + 1) << 4)?;
    let inputs = [rewrite.value(x), b.literal(codes)?, b.cast(by_column(scales), dtype)?, zeros];
    Ok(b.instruction(Op::PackedDot, &inputs)?)
}

/// What a parameter of a matrix repeats over blocks along `axis`, and how many blocks there are. It
/// has a further axis of length 1 after that one.
fn by_block(module: &Module, spread: Value, axis: usize, columns: usize) -> Option<(Value, usize)> {
    let spread = module.before_cast(DType::F32, spread);
    let (Op::Reshape(_), &[repeated]) = (&module[spread.node].op, &module[spread.node].inputs[..])
    else {
        return None;
    };
    let source = module.before_broadcast(repeated);
    let mut whole = module.ty(repeated).shape.clone();
    *whole.get_mut(axis + 1)? = Dim::ONE;
    let sizes = module.ty(source).static_shape()?;
    let fits =
        module.ty(source).shape == whole && sizes.len() == 3 && sizes[2 - 2 * axis] == columns;
    (fits && sizes[axis] > 0).then(|| (source, sizes[axis]))
}

/// Takes apart the packed dots that the target has no kernel for.
pub(in crate::passes) fn decompose(
    module: &Module,
    backend: &dyn Backend,
) -> Result<Option<Module>> {
    Rewrite::new(module).sweep(&|rewrite, node| {
        let (Op::PackedDot, &[x, codes, ..]) = (&module[node].op, &module[node].inputs[..]) else {
            return Err(Skip::Unrelated);
        };
        let shape = module.ty(codes).static_shape().and_then(|shape| shape.try_into().ok());
        let has_kernel = shape.is_some_and(|it| backend.has_packed_dot(module.ty(x).dtype, it));
        require(!has_kernel, "the target has a kernel")?;
        Ok(vec![(node, rewrite.b.decomposed_packed_dot(&rewrite.inputs(node))?)])
    })
}
