//! product((p - a) * s, (q - b) * t)  =>  product(p - a, q - b) * (s * t), on the 8-bit codes p and q
//!
//! This is how a model in ONNX's QDQ form asks for a quantised dot or convolution.

use rustc_hash::FxHashSet;

use super::super::query::Query;
use super::super::rewrite::{Outcome, Patch, Rewrite, Skip, require};
use super::dequantized::Dequantized;
use super::four_bit;
use crate::ir::{Codes, Dim, Module, NodeId, Op, ScalarOp, Value};
use crate::target::Backend;
use crate::{DType, Result};

/// The longest sum of products of codes less their zero points that an i32 is sure to hold.
const DEEPEST: i64 = i32::MAX as i64 / (255 * 255);

/// For layers, before their weights' codes are folded into floats.
pub(in crate::passes) fn run_on_layers(
    module: &Module,
    backend: &dyn Backend,
) -> Result<Option<Module>> {
    let varies = varying(module);
    Rewrite::new(module).sweep(&|rewrite, node| {
        let is_layer = module[node].inputs.iter().any(|input| !varies.contains(&input.node));
        if is_layer { on_codes(rewrite, node, backend) } else { Err(Skip::Unrelated) }
    })
}

/// The instructions whose results depend on a parameter.
fn varying(module: &Module) -> FxHashSet<NodeId> {
    let mut all = FxHashSet::default();
    for (node, instruction) in module.instructions() {
        let is_parameter = matches!(instruction.op, Op::Parameter { .. });
        if is_parameter || instruction.inputs.iter().any(|input| all.contains(&input.node)) {
            all.insert(node);
        }
    }
    all
}

/// For the other products, once attention has taken those that it fuses: storing the scores would cost
/// more than 8-bit products save.
pub(in crate::passes) fn run(module: &Module, backend: &dyn Backend) -> Result<Option<Module>> {
    Rewrite::new(module).sweep(&|rewrite, node| on_codes(rewrite, node, backend))
}

fn on_codes(rewrite: &Rewrite, node: NodeId, backend: &dyn Backend) -> Outcome<Patch> {
    let (module, b, instruction) = (rewrite.old, &rewrite.b, &rewrite.old[node]);
    let (op @ (Op::Dot | Op::Convolution { .. }), &[left, right]) =
        (&instruction.op, &instruction.inputs[..])
    else {
        return Err(Skip::Unrelated);
    };
    let (ty, shape) = (&instruction.types[0], &module.ty(right).shape);
    let (axis, weight_axis, depth) = match op {
        Op::Dot => (ty.rank() - 1, ty.rank() - 1, shape[ty.rank() - 2].clone()),
        _ => (1, 0, Dim::product(&shape[1..])),
    };
    // A dot broadcasts its operands again. Sums over the weights then stay small constants.
    let bare = |x| if *op == Op::Dot { module.before_broadcast(x) } else { x };
    let [left, right] = [left, right].map(|x| {
        let keeps_matrix = module.ty(bare(x)).shape.ends_with(&module.ty(x).shape[ty.rank() - 2..]);
        Dequantized::find(module, if keeps_matrix { bare(x) } else { x })
    });
    let w = right.ok_or(Skip::Unrelated)?;
    let Some(x) = left else {
        require(*op == Op::Dot, "only the weights are quantised")?;
        return Ok(vec![(node, four_bit::repack(rewrite, instruction.inputs[0], &w, backend)?)]);
    };
    require(x.varies_only_along(module, None), "the input has several scales")?;
    require(w.varies_only_along(module, Some(weight_axis)), "a scale varies within a sum")?;
    require(x.is_float8 == w.is_float8, "the codes are of two kinds")?;
    let is_depthwise = matches!(op, Op::Convolution { groups: 2.., .. }) && shape[1] == 1;
    require(!is_depthwise || x.scale.or(w.scale).is_some(), "it multiplies bare codes already")?;

    let sums = if x.is_float8 {
        require(backend.has_float8_products(), "the target has no fp8 products")?;
        require(x.zero.or(w.zero).is_none(), "fp8 codes have a zero point")?;
        let (x, w) = (x.codes(rewrite)?, w.codes(rewrite)?);
        match op {
            Op::Dot => b.matmul(x, w)?,
            _ => b.instruction(op.clone(), &[x, w])?,
        }
    } else {
        require(depth.bounds().1 <= DEEPEST, "its sums could overflow")?;
        let codes = |it: &Dequantized| {
            let zero = it.zero.map(|zero| parameter(rewrite, zero)).transpose()?;
            Codes::new(b, it.codes(rewrite)?, zero)
        };
        match op {
            Op::Convolution { sliding, groups } => {
                b.integer_convolution(codes(&x)?, codes(&w)?, sliding.clone(), *groups)?
            }
            _ => b.integer_matmul(codes(&x)?, codes(&w)?)?,
        }
    };
    let mut real = b.cast(sums, DType::F32)?;
    let scales = [x.scale, w.scale].into_iter().flatten().map(|it| b.widen(parameter(rewrite, it)));
    if let Some(scale) = scales.reduce(|a, other| b.mul(a, other)) {
        real = b.mul(real, b.along(scale, axis, ty.rank()))?;
    }
    Ok(vec![(node, b.broadcast(b.cast(real, ty.dtype), &ty.shape)?)])
}

/// A scale or a zero point as a scalar, or as a vector if it varies.
fn parameter(rewrite: &Rewrite, spread: Value) -> Result<Value> {
    let (module, b) = (rewrite.old, &rewrite.b);
    let source = module.before_broadcast(spread);
    let cast = ScalarOp::Cast(module.ty(source).dtype);
    let uncast = module.through_views(source).last().and_then(|it| module.applied(cast, it));
    match module.splat(uncast.map_or(source, |[number]| number)) {
        Some(number) => b.scalar(number.cast(module.ty(source).dtype)),
        None if module.ty(source).elements() == 1 => b.reshape(rewrite.value(source), &[]),
        None => b.flatten(rewrite.value(source)),
    }
}
