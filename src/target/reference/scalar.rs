//! What each scalar operation means. Every target answers to these definitions.

use std::f64::consts::FRAC_1_SQRT_2;

use crate::DType;
use crate::ir::ScalarOp;
use crate::tensor::Scalar;

/// Applies an operation to operands of the number and types that it accepts.
pub fn apply(op: ScalarOp, operands: &[Scalar]) -> Scalar {
    let (first, last) = (operands[0], operands[operands.len() - 1]);
    let result = op.result(last.dtype());
    match op {
        ScalarOp::Select => operands[if first.bits() != 0 { 1 } else { 2 }],
        ScalarOp::Bitcast(to) => Scalar::from_bytes(to, first.bytes()),
        _ if last.dtype().is_float() => {
            Scalar::from_f64(result, on_floats(op, first.to_f64(), last.to_f64()))
        }
        _ => {
            let value = on_integers(op, last.dtype(), first.to_i128(), last.to_i128());
            Scalar::from_i128(result, value)
        }
    }
}

/// The result before it is rounded to its type. Unary operations ignore `b`.
#[inline]
pub(super) fn on_floats(op: ScalarOp, a: f64, b: f64) -> f64 {
    use ScalarOp::*;
    match op {
        Cast(_) => a,
        Neg => -a,
        Abs => a.abs(),
        Floor => a.floor(),
        Ceil => a.ceil(),
        Round => a.round_ties_even(),
        Sqrt => a.sqrt(),
        Exp => a.exp(),
        Expm1 => a.exp_m1(),
        Log => a.ln(),
        Log1p => a.ln_1p(),
        Sin => a.sin(),
        Cos => a.cos(),
        Tan => a.tan(),
        Asin => a.asin(),
        Acos => a.acos(),
        Atan => a.atan(),
        Sinh => a.sinh(),
        Cosh => a.cosh(),
        Tanh => a.tanh(),
        Asinh => libm::asinh(a),
        // For some negative numbers libm misses the domain error.
        Acosh if a < 1.0 => f64::NAN,
        Acosh => libm::acosh(a),
        Atanh => libm::atanh(a),
        Erf => libm::erf(a),
        Sigmoid => 1.0 / (1.0 + (-a).exp()),
        Gelu => a / 2.0 * libm::erfc(-a * FRAC_1_SQRT_2),
        Add => a + b,
        Sub => a - b,
        Mul => a * b,
        Div => a / b,
        Rem => a % b,
        Pow => a.powf(b),
        Min | Max if a.is_nan() || b.is_nan() => f64::NAN,
        Min => a.min(b),
        Max => a.max(b),
        Equal => (a == b).into(),
        Less => (a < b).into(),
        LessEqual => (a <= b).into(),
        Not | And | Or | Xor | ShiftLeft | ShiftRight | Select | Bitcast(_) => {
            unreachable!("{op:?} is no arithmetic on floats")
        }
    }
}

/// The result before it is wrapped to its type. Unary operations ignore `b`.
#[inline(always)]
pub(super) fn on_integers(op: ScalarOp, dtype: DType, a: i128, b: i128) -> i128 {
    use ScalarOp::*;
    let shift = || if (0..64).contains(&b) { b } else { 64 };
    match op {
        Cast(_) => a,
        Neg => -a,
        Abs => a.abs(),
        Not if dtype == DType::Bool => a ^ 1,
        Not => !a,
        Add => a.wrapping_add(b),
        Sub => a.wrapping_sub(b),
        Mul => a.wrapping_mul(b),
        Div => a.checked_div(b).unwrap_or(0),
        Rem => a.checked_rem(b).unwrap_or(0),
        Pow => power(a, b),
        Min => a.min(b),
        Max => a.max(b),
        And => a & b,
        Or => a | b,
        Xor => a ^ b,
        ShiftLeft => a << shift(),
        ShiftRight => a >> shift(),
        Equal => (a == b).into(),
        Less => (a < b).into(),
        LessEqual => (a <= b).into(),
        _ => unreachable!("{op:?} is no arithmetic on integers"),
    }
}

fn power(base: i128, exponent: i128) -> i128 {
    if exponent < 0 && base.abs() != 1 {
        return 0;
    }
    (0..64).rev().fold(1_i128, |result, bit| {
        let squared = result.wrapping_mul(result);
        if (exponent >> bit) & 1 == 1 { squared.wrapping_mul(base) } else { squared }
    })
}
