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

/// Chooses how to compute each operation of a region.
pub(super) struct Arithmetic<'a> {
    region: &'a Region,
    /// Whether a value reaches a step such as `floor` unrounded, where a tiny error would show.
    is_delicate: Vec<bool>,
    varies_in_row: Vec<bool>,
}

impl<'a> Arithmetic<'a> {
    pub fn new(region: &'a Region) -> Self {
        use ScalarOp::*;
        let mut is_delicate = vec![false; region.body.len()];
        for (id, typed) in region.body.iter().enumerate().rev() {
            let passes_on = match typed.expr {
                Expr::Apply(Floor | Ceil | Round | Rem | Equal | Less | LessEqual, _) => true,
                Expr::Apply(Cast(to), _) if !to.is_float() => true,
                _ => is_delicate[id],
            };
            typed.expr.operands().into_iter().for_each(|operand| is_delicate[operand] |= passes_on);
        }
        let varies_in_row = region.varies_along(region.loops_of(Role::Reduced));
        Self { region, is_delicate, varies_in_row }
    }

    /// Expression `id`, which applies `op` to the variables of its operands.
    pub fn apply(&self, id: ExprId, op: ScalarOp, operands: &[ExprId]) -> String {
        use ScalarOp::*;
        let dtype = self.region.body[operands[operands.len() - 1]].dtype;
        let names: Vec<_> = operands.iter().map(|operand| format!("v{operand}")).collect();
        let (a, b) = (&names[0], &names[names.len() - 1]);
        let call = |function: &str| format!("{function}({})", names.join(", "));
        let libm =
            |name: &str| call(&format!("{name}{}", if dtype == DType::F64 { "" } else { "f" }));
        let infix = |sign: &str| format!("{a} {sign} {b}");
        let is_rough = dtype.arithmetic() != dtype && !self.is_delicate[id];
        match op {
            Exp | Sigmoid | Tanh | Gelu if is_rough => call(&format!("fast_{}", op.name())),
            // bf16 has values that count as zero in the approximate instructions.
            Div if is_rough && dtype == DType::F16 => call("fast_divide"),
            Sqrt if is_rough && dtype == DType::F16 => call("approximate_sqrt"),
            Div if is_rough || self.normalises(id, operands) => call("divide_by_reciprocal"),
            Mul if dtype.arithmetic() == DType::F32 && self.is_compared(id) => {
                call("rounded_product")
            }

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
        let is_sum =
            |id: usize| matches!(self.region.body[id].expr, Expr::Reduce(ReduceKind::Sum, _));
        let mut is_used = vec![false; operands[1] + 1];
        is_used[operands[1]] = true;
        for user in (0..is_used.len()).rev() {
            if is_used[user] {
                self.region.body[user]
                    .expr
                    .operands()
                    .into_iter()
                    .for_each(|used| is_used[used] = true);
            }
        }
        self.region.body[id].dtype == DType::F32
            && !self.is_delicate[id]
            && self.varies_in_row[operands[0]]
            && !self.varies_in_row[operands[1]]
            && (0..is_used.len()).any(|used| is_used[used] && is_sum(used))
    }

    /// Whether a row's maximum of this value is taken. A softmax subtracts the two, and for huge
    /// values overflows if only one of them was rounded.
    fn is_compared(&self, id: ExprId) -> bool {
        self.region.body.iter().any(|typed| typed.expr == Expr::Reduce(ReduceKind::Max, id))
    }
}
