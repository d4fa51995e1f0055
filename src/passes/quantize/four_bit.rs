//! dot(x, w)  =>  packed_dot(x, codes, scales), with a scale for each block of a column

use rayon::prelude::*;

use super::super::channels::Layer;
use super::super::rewrite::{Outcome, Rewrite, Skip, require};
use crate::ir::{Module, Op, ScalarOp, Sizes, Value};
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
