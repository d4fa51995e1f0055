//! Slides windows in f32, for targets that would otherwise widen each narrow input once for every tap.

use super::query::{Query, static_elements};
use super::rewrite::{Outcome, Patch, Rewrite, Skip, require};
use crate::ir::{Module, NodeId, Op, ReduceKind};
use crate::target::Backend;
use crate::{DType, Result};

/// Larger weights stay narrow, as they are most of a large model's memory.
const MOST_WEIGHTS: usize = 3 << 20;

pub(super) fn run(module: &Module, backend: &dyn Backend) -> Result<Option<Module>> {
    if !backend.widens_windows() {
        return Ok(None);
    }
    Rewrite::new(module).sweep(&widen)
}

/// conv(x, w)  =>  narrow(conv(widen(x), widen(w))), and the same for pooling and packed dots
fn widen(rewrite: &Rewrite, node: NodeId) -> Outcome<Patch> {
    let (old, b, instruction) = (rewrite.old, &rewrite.b, &rewrite.old[node]);
    let is_narrow = |dtype| matches!(dtype, DType::F16 | DType::BF16);
    match (&instruction.op, &instruction.inputs[..]) {
        (Op::Window { .. }, &[image]) if is_narrow(old.ty(image).dtype) => {}
        (Op::Window { kind: ReduceKind::Max, .. }, &[image])
            if matches!(old.ty(image).dtype, DType::I8 | DType::U8) => {}
        (Op::PackedDot, &[x, ..]) if is_narrow(old.ty(x).dtype) => {}
        (Op::Convolution { .. }, &[image, weights]) if is_narrow(old.ty(image).dtype) => {
            let has_taps = old.ty(weights).shape[2..].iter().any(|size| *size != 1);
            require(has_taps, "each input is read once")?;
            require(old.is_constant(weights), "the weights vary")?;
            let is_small = static_elements(old, weights).is_some_and(|count| count <= MOST_WEIGHTS);
            require(is_small, "the weights are large")?;
        }
        _ => return Err(Skip::Unrelated),
    }
    let is_code = |input| instruction.op == Op::PackedDot && b.dtype(input) == DType::U8;
    let widened = |input| if is_code(input) { Ok(input) } else { b.cast(input, DType::F32) };
    let inputs = rewrite.inputs(node).into_iter().map(widened);
    let wide = b.instruction(instruction.op.clone(), &inputs.collect::<Result<Vec<_>>>()?);
    Ok(vec![(node, b.cast(wide, instruction.types[0].dtype)?)])
}
