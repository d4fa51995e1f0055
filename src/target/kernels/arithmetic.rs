//! Where a region's arithmetic may take a faster, rougher form.

use crate::DType;
use crate::ir::{ReduceKind, ScalarOp};
use crate::plan::{Expr, ExprId, Region, Role};

/// The type in which products of this type are summed.
pub fn accumulator(operand: DType) -> DType {
    match operand {
        DType::I8 | DType::U8 => DType::I32,
        other => other.arithmetic(),
    }
}

fn is_short(dtype: DType) -> bool {
    dtype.arithmetic() != dtype
}

/// Chooses how to compute each operation of a region.
pub struct Arithmetic<'a> {
    pub region: &'a Region,
    /// Whether a value reaches a step such as `floor` unrounded, where a tiny error would show.
    is_delicate: Vec<bool>,
    /// Whether a value comes from a sum over the row.
    is_from_sum: Vec<bool>,
    varies_in_row: Vec<bool>,
    /// Whether all results are 16-bit floats, in which f32's last bits cannot show.
    has_short_results: bool,
}

impl<'a> Arithmetic<'a> {
    pub fn new(region: &'a Region) -> Self {
        use ScalarOp::*;
        let mut is_delicate = vec![false; region.body.len()];
        for (id, typed) in region.body.iter().enumerate().rev() {
            let passes_on = match typed.expr {
                Expr::Apply(Floor | Ceil | Round | Rem | Equal | Less | LessEqual, _) => true,
                Expr::Apply(Cast(to), ref operands) if !to.is_float() => {
                    is_delicate[id] || region.body[operands[0]].dtype.is_float()
                }
                _ => is_delicate[id],
            };
            typed.expr.operands().into_iter().for_each(|operand| is_delicate[operand] |= passes_on);
        }
        let varies_in_row = region.varies_along(region.loops_of(Role::Reduced));
        let mut is_from_sum = Vec::with_capacity(region.body.len());
        for typed in &region.body {
            let inherited = typed.expr.operands().iter().any(|&operand| is_from_sum[operand]);
            is_from_sum.push(inherited || matches!(typed.expr, Expr::Reduce(ReduceKind::Sum, _)));
        }
        let has_short_results =
            region.stores.iter().all(|store| is_short(region.body[store.value].dtype));
        Self { region, is_delicate, is_from_sum, varies_in_row, has_short_results }
    }

    /// The function of f32 values, if any, that takes the place of the general form of `op`.
    pub fn special_function(
        &self,
        id: ExprId,
        op: ScalarOp,
        operands: &[ExprId],
    ) -> Option<&'static str> {
        use ScalarOp::*;
        let dtype = self.region.body[operands[operands.len() - 1]].dtype;
        let is_single = dtype.arithmetic() == DType::F32;
        let is_rough = is_short(dtype) && !self.is_delicate[id];
        // Whether an error of two or three units in f32's last place is harmless.
        let is_loose = is_rough || (is_single && self.has_short_results && !self.is_delicate[id]);
        Some(match op {
            Exp if is_loose => "fast_exp",
            Sqrt if is_loose => "approximate_sqrt",
            Sigmoid if is_rough => "fast_sigmoid",
            Tanh if is_rough => "fast_tanh",
            Gelu if is_rough => "fast_gelu",
            // A mean must be exact where all terms are equal, or it would leave them a variance.
            Div if is_single && self.is_from_sum[operands[0]] && self.is_plain(operands[1]) => {
                "divide_by_plain"
            }
            // bf16 has values that count as zero in the approximate instruction.
            Div if is_rough && dtype == DType::F16 => "fast_divide",
            Div if is_single && self.is_plain(operands[1]) => "divide_by_plain",
            Div if is_loose || (is_single && self.normalises(id, operands)) => {
                "divide_by_reciprocal"
            }
            Mul if is_single && self.is_compared(id) => "rounded_product",
            _ => return None,
        })
    }

    /// Skips a last conversion to a narrow float, as storing rounds in the same way.
    pub fn unrounded(&self, id: ExprId) -> ExprId {
        let body = &self.region.body;
        match &body[id].expr {
            Expr::Apply(ScalarOp::Cast(DType::F8 | DType::F16 | DType::BF16), operands)
                if body[operands[0]].dtype.arithmetic() == DType::F32 =>
            {
                operands[0]
            }
            _ => id,
        }
    }

    /// Whether an f32 division scales a whole row by something that was summed from it. The sum's
    /// own rounding then outweighs that of multiplying by a reciprocal.
    fn normalises(&self, id: ExprId, operands: &[ExprId]) -> bool {
        let [dividend, divisor] = [operands[0], operands[1]];
        !self.is_delicate[id]
            && self.varies_in_row[dividend]
            && !self.varies_in_row[divisor]
            && self.is_from_sum[divisor]
    }

    /// Whether a divisor is a count, or a constant of ordinary size.
    fn is_plain(&self, id: ExprId) -> bool {
        match &self.region.body[id].expr {
            Expr::Constant(value) => (1e-9..1e18).contains(&value.to_f64().abs()),
            Expr::Index(_) => true,
            Expr::Apply(ScalarOp::Cast(DType::F32), operands) => self.is_plain(operands[0]),
            _ => false,
        }
    }

    /// Whether a row's maximum of this value is taken. A softmax subtracts the two, and for huge
    /// values overflows if only one of them was rounded.
    fn is_compared(&self, id: ExprId) -> bool {
        self.region.body.iter().any(|typed| typed.expr == Expr::Reduce(ReduceKind::Max, id))
    }
}
