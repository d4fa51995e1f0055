//! product((p - a) * s, (q - b) * t)  =>  product(p - a, q - b) * (s * t), on the 8-bit codes p and q
//!
//! This is how a model in ONNX's QDQ form asks for a quantised dot or convolution.

use super::super::query::Query;
use super::super::rewrite::{Outcome, Patch, Rewrite, Skip, require};
use crate::ir::{Codes, Dim, Module, NodeId, Op, ScalarOp, Value};
use crate::target::Backend;
use crate::tensor::Narrow;
use crate::{DType, Result};

/// The longest sum of products of codes less their zero points that an i32 is sure to hold.
const DEEPEST: i64 = i32::MAX as i64 / (255 * 255);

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
    let (x, w) = left.zip(right).ok_or(Skip::Unrelated)?;
    require(x.varies_only_along(module, None), "the input has several scales")?;
    require(w.varies_only_along(module, Some(weight_axis)), "a scale varies within a sum")?;
    require(x.is_float8 == w.is_float8, "the codes are of two kinds")?;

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
    let uncast = module.applied(ScalarOp::Cast(module.ty(source).dtype), source);
    match module.splat(uncast.map_or(source, |[number]| number)) {
        Some(number) => b.scalar(number.cast(module.ty(source).dtype)),
        None if module.ty(source).elements() == 1 => b.reshape(rewrite.value(source), &[]),
        None => b.flatten(rewrite.value(source)),
    }
}

/// Views of `(codes - zero) * scale`.
struct Dequantized {
    codes: Value,
    /// Whether the codes are bytes that hold E4M3.
    is_float8: bool,
    zero: Option<Value>,
    scale: Option<Value>,
    /// In the order in which they apply.
    views: Vec<Value>,
}

impl Dequantized {
    fn find(module: &Module, operand: Value) -> Option<Self> {
        let mut views: Vec<_> = module.through_views(operand).collect();
        let mut real = views.pop()?;
        views.reverse();
        let dtype = module.ty(real).dtype;
        (dtype.arithmetic() == DType::F32).then_some(())?;
        if let Some([wide]) = module.applied(ScalarOp::Cast(dtype), real)
            && module.ty(wide).dtype == DType::F32
        {
            real = wide;
        }
        let peel = |op, x| module.applied(op, x).map_or((x, None), |[x, other]| (x, Some(other)));
        let (centred, scale) = peel(ScalarOp::Mul, real);
        let (numbers, zero) = peel(ScalarOp::Sub, centred);
        let is_byte = |x: &Value| matches!(module.ty(*x).dtype, DType::I8 | DType::U8);
        let integers =
            |x| Some(module.applied::<1>(ScalarOp::Cast(DType::F32), x)?[0]).filter(is_byte);
        let (codes, is_float8) = match integers(numbers) {
            Some(codes) => (codes, false),
            None => (float8_bytes(module, numbers)?, true),
        };
        // Any other zero point might not be a whole number, or not fit in a byte.
        let is_code = |zero| {
            let source = module.through_views(zero).last().and_then(integers);
            source.is_some_and(|source| module.ty(source).dtype == module.ty(codes).dtype)
        };
        zero.is_none_or(is_code).then_some(Self { codes, is_float8, zero, scale, views })
    }

    fn codes(&self, rewrite: &Rewrite) -> Result<Value> {
        let (b, mut codes) = (&rewrite.b, rewrite.value(self.codes));
        if self.is_float8 {
            codes = b.instruction(Op::Pointwise(ScalarOp::Bitcast(DType::F8)), &[codes])?;
        }
        let view = |x, old: &Value| b.instruction(rewrite.old[old.node].op.clone(), &[x]);
        self.views.iter().try_fold(codes, view)
    }

    /// Whether the scale and the zero point are each one number, or follow `axis` of the operand.
    fn varies_only_along(&self, module: &Module, axis: Option<usize>) -> bool {
        self.scale.into_iter().chain(self.zero).all(|spread| {
            let shape = &module.ty(module.before_broadcast(spread)).shape;
            match (0..shape.len()).filter(|&own| shape[own] != 1).collect::<Vec<_>>()[..] {
                [] => true,
                [own] => axis.is_some() && self.follow(module, own) == axis,
                _ => false,
            }
        })
    }

    /// Where the views take a whole axis.
    fn follow(&self, module: &Module, axis: usize) -> Option<usize> {
        self.views.iter().try_fold(axis, |axis, view| {
            let from = &module.ty(module[view.node].inputs[0]).shape;
            match &module[view.node].op {
                Op::Permute(axes) => axes.iter().position(|&moved| moved == axis),
                Op::Broadcast(_) => Some(axis),
                Op::Reshape(to) if to.ends_with(from) => Some(axis + to.len() - from.len()),
                _ => None,
            }
        })
    }
}

/// The bytes that a value looks up in the table of E4M3.
fn float8_bytes(module: &Module, numbers: Value) -> Option<Value> {
    let (Op::Gather { .. }, &[table, indices]) =
        (&module[numbers.node].op, &module[numbers.node].inputs[..])
    else {
        return None;
    };
    let [bytes] = module.applied(ScalarOp::Cast(DType::I32), indices)?;
    let is_table = *module.literal(table)? == Narrow::Float8E4M3.table().ok()?;
    (is_table && module.ty(bytes).dtype == DType::U8).then_some(bytes)
}
