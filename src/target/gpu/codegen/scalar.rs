//! Types, literals and scalar operations as device code. `kernels/math.hip` has the functions.

use crate::DType;
use crate::ir::{ReduceKind, ScalarOp};
use crate::plan::{Expr, ExprId};
use crate::target::kernels::{Arithmetic, stored_type};
use crate::tensor::Scalar;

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

/// Expression `id` in C++, which applies `op` to the variables of its operands.
pub(super) fn apply(
    arithmetic: &Arithmetic,
    id: ExprId,
    op: ScalarOp,
    operands: &[ExprId],
) -> String {
    use ScalarOp::*;
    let dtype = arithmetic.region.body[operands[operands.len() - 1]].dtype;
    let names: Vec<_> = operands.iter().map(|operand| format!("v{operand}")).collect();
    let (a, b) = (&names[0], &names[names.len() - 1]);
    let call = |function: &str| format!("{function}({})", names.join(", "));
    let libm = |name: &str| call(&format!("{name}{}", if dtype == DType::F64 { "" } else { "f" }));
    let infix = |sign: &str| format!("{a} {sign} {b}");
    if let Some(function) = arithmetic.special_function(id, op, operands) {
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
        Pow if dtype.is_float() => match arithmetic.region.body[operands[1]].expr {
            Expr::Constant(power) if [2.0, 3.0].contains(&power.to_f64()) => {
                vec![a.as_str(); power.to_i128() as usize].join(" * ")
            }
            _ => libm("pow"),
        },
        Round => libm("rint"),
        Floor | Ceil | Sqrt | Exp | Expm1 | Log | Log1p | Sin | Cos | Tan | Asin | Acos | Atan
        | Sinh | Cosh | Tanh | Asinh | Acosh | Atanh | Erf => libm(&op.name()),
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
