//! Recognises an operand that `DequantizeLinear` made.

use super::super::query::Query;
use super::super::rewrite::Rewrite;
use crate::ir::{Module, Op, ScalarOp, Value};
use crate::tensor::{Narrow, Scalar};
use crate::{DType, Result};

/// Views of `(codes - zero) * scale`.
pub(super) struct Dequantized {
    pub codes: Value,
    /// Whether the codes are bytes that hold E4M3.
    pub is_float8: bool,
    pub zero: Option<Value>,
    pub scale: Option<Value>,
    /// In the order in which they apply.
    views: Vec<Value>,
}

impl Dequantized {
    pub fn find(module: &Module, operand: Value) -> Option<Self> {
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
            let (source, byte) = (module.through_views(zero).last(), module.ty(codes).dtype);
            let fits = |number: Scalar| number.cast(byte).to_f64() == number.to_f64();
            source.and_then(integers).is_some_and(|it| module.ty(it).dtype == byte)
                || source.and_then(|it| module.literal(it)).is_some_and(|it| it.scalars().all(fits))
        };
        zero.is_none_or(is_code).then_some(Self { codes, is_float8, zero, scale, views })
    }

    pub fn codes(&self, rewrite: &Rewrite) -> Result<Value> {
        let (b, mut codes) = (&rewrite.b, rewrite.value(self.codes));
        if self.is_float8 {
            codes = b.bitcast(codes, DType::F8)?;
        }
        let view = |x, old: &Value| b.instruction(rewrite.old[old.node].op.clone(), &[x]);
        self.views.iter().try_fold(codes, view)
    }

    /// Whether the scale and the zero point are each one number, or follow `axis` of the operand.
    pub fn varies_only_along(&self, module: &Module, axis: Option<usize>) -> bool {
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
    pub fn follow(&self, module: &Module, axis: usize) -> Option<usize> {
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
