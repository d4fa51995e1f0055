//! Types, literals and scalar operations in WGSL. Each operation is a function named for its type.

use crate::DType::{self, *};
use crate::ir::ScalarOp;
use crate::target::kernels::stored_type;
use crate::tensor::Scalar;

/// The type of an element in a register.
pub fn value_type(dtype: DType) -> &'static str {
    match dtype {
        Bool => "bool",
        I8 | I16 | I32 => "i32",
        U8 | U16 | U32 => "u32",
        I64 | U64 => "vec2<u32>",
        F64 => "f64",
        _ => "f32",
    }
}

/// A constant of its [`value_type`].
pub fn literal(scalar: Scalar) -> String {
    let value = scalar.cast(scalar.dtype().arithmetic());
    let (number, bits) = (value.to_f64(), value.bits());
    match value.dtype() {
        Bool => (bits != 0).to_string(),
        F32 if (number as f32).is_normal() => format!("{:?}f", number as f32),
        dtype if dtype.size() == 8 => {
            decode(dtype, &format!("vec2({:#x}u, {:#x}u)", bits as u32, bits >> 32))
        }
        F32 => decode(F32, &format!("{bits:#x}u")),
        dtype => format!("{}({number})", value_type(dtype)),
    }
}

/// The value of the element in the low end of `bits`.
pub fn decode(dtype: DType, bits: &str) -> String {
    format!("decode_{}({bits})", stored_type(dtype))
}

pub fn encode(dtype: DType, value: &str) -> String {
    format!("encode_{}({value})", stored_type(dtype))
}

/// Applies `op` to values of which the last has this type.
pub fn apply(op: ScalarOp, dtype: DType, operands: &[String]) -> String {
    match (op, operands) {
        (ScalarOp::Select, [condition, a, b]) => format!("select({b}, {a}, {condition})"),
        (ScalarOp::Cast(to), [x]) => cast(dtype.arithmetic(), to, x),
        (ScalarOp::Bitcast(to), [x]) => decode(to, &encode(dtype, x)),
        (ScalarOp::Sub, [a, b]) if a == b && dtype.is_float() => {
            format!("minus_itself_{}({a})", stored_type(dtype.arithmetic()))
        }
        _ => format!("{}_{}({})", op.name(), stored_type(dtype.arithmetic()), operands.join(", ")),
    }
}

fn cast(from: DType, to: DType, x: &str) -> String {
    let (source, name) = (stored_type(from), stored_type(to));
    match to {
        Bool => format!("is_set_{source}({x})"),
        _ if to.arithmetic() != to => decode(to, &encode(to, &format!("odd_of_{source}({x})"))),
        _ if !to.is_float() && !from.is_float() => format!("narrow_{name}(widen_{source}({x}))"),
        _ if to.size() < 4 => format!("saturate_{name}({}_of_{source}({x}))", value_type(to)),
        _ => format!("{name}_of_{source}({x})"),
    }
}
