//! Types, literals and scalar operations as device code. `kernels/math.hip` has the functions.

use crate::DType;
use crate::ir::{ReduceKind, ScalarOp};
use crate::plan::{Expr, ExprId, Region, Role};
use crate::tensor::Scalar;

/// The type of an element in memory.
pub fn stored_type(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool => "bool",
        DType::I8 => "i8",
        DType::I16 => "i16",
        DType::I32 => "i32",
        DType::I64 => "i64",
        DType::U8 => "u8",
        DType::U16 => "u16",
        DType::U32 => "u32",
        DType::U64 => "u64",
        DType::F8 => "f8",
        DType::F16 => "f16",
        DType::BF16 => "bf16",
        DType::F32 => "f32",
        DType::F64 => "f64",
    }
}

/// The type of an element in a register.
pub fn value_type(dtype: DType) -> &'static str {
    stored_type(dtype.arithmetic())
}

/// A constant of its [`value_type`].
pub fn literal(scalar: Scalar) -> String {
    let value = scalar.cast(scalar.dtype().arithmetic());
    let (number, bits) = (value.to_f64(), value.bits());
    match value.dtype() {
        DType::Bool => (bits != 0).to_string(),
        DType::F32 if number.is_finite() => format!("{:?}f", number as f32),
        DType::F64 if number.is_finite() => format!("{number:?}"),
        DType::F32 => format!("reinterpret<f32>({bits:#x}u)"),
        DType::F64 => format!("reinterpret<f64>({bits:#x}ull)"),
        dtype if number.abs() < 1e9 => format!("{}({number})", stored_type(dtype)),
        dtype => format!("{}({bits:#x}ull)", stored_type(dtype)),
    }
}

/// The device function object that combines two values.
pub fn combiner(kind: ReduceKind) -> &'static str {
    match kind {
        ReduceKind::Sum => "Sum",
        ReduceKind::Product => "Product",
        ReduceKind::Max => "Max",
        ReduceKind::Min => "Min",
    }
}

fn is_short(dtype: DType) -> bool {
    dtype.arithmetic() != dtype
}

/// Chooses how to compute each operation of a region.
pub struct Arithmetic<'a> {
    region: &'a Region,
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

    /// Expression `id` in C++, which applies `op` to the variables of its operands.
    pub(super) fn apply(&self, id: ExprId, op: ScalarOp, operands: &[ExprId]) -> String {
        use ScalarOp::*;
        let dtype = self.region.body[operands[operands.len() - 1]].dtype;
        let names: Vec<_> = operands.iter().map(|operand| format!("v{operand}")).collect();
        let (a, b) = (&names[0], &names[names.len() - 1]);
        let call = |function: &str| format!("{function}({})", names.join(", "));
        let libm =
            |name: &str| call(&format!("{name}{}", if dtype == DType::F64 { "" } else { "f" }));
        let infix = |sign: &str| format!("{a} {sign} {b}");
        if let Some(function) = self.special_function(id, op, operands) {
            return call(function);
        }
        match op {
            Neg if dtype.is_float() => format!("-{a}"),
            Abs if dtype.is_float() => libm("fabs"),
            Add if dtype.is_float() => infix("+"),
            Sub if dtype.is_float() => infix("-"),
            Mul if dtype.is_float() => infix("*"),
            Div if dtype.is_float() => infix("/"),
            Rem if dtype.is_float() => libm("fmod"),
            Pow if dtype.is_float() => match self.region.body[operands[1]].expr {
                Expr::Constant(power) if [2.0, 3.0].contains(&power.to_f64()) => {
                    vec![a.as_str(); power.to_i128() as usize].join(" * ")
                }
                _ => libm("pow"),
            },
            Round => libm("rint"),
            Floor | Ceil | Sqrt | Exp | Expm1 | Log | Log1p | Sin | Cos | Tan | Asin | Acos
            | Atan | Sinh | Cosh | Tanh | Asinh | Acosh | Atanh | Erf => libm(&op.name()),
            Sigmoid | Gelu | Add | ShiftLeft | ShiftRight => call(&op.name()),

            Neg => call("negate"),
            Abs => call("magnitude"),
            Sub => call("subtract"),
            Mul => call("multiply"),
            Div => call("integer_divide"),
            Rem => call("integer_remainder"),
            Pow => call("integer_power"),
            Min => call("minimum"),
            Max => call("maximum"),
            Not => format!("{}{a}", if dtype == DType::Bool { "!" } else { "~" }),
            And => infix("&"),
            Or => infix("|"),
            Xor => infix("^"),
            Equal => infix("=="),
            Less => infix("<"),
            LessEqual => infix("<="),
            Select => format!("{a} ? {} : {b}", names[1]),
            Cast(to) => call(&format!("convert<{}>", stored_type(to))),
            Bitcast(to) => call(&format!("bitcast<{}, {}>", stored_type(to), stored_type(dtype))),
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
