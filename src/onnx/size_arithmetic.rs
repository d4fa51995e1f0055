//! Element-wise operations on symbolic sizes.
//!
//! Where the sign of a size decides the result and cannot be proven, the likely sign is assumed.
//! Each run checks that, and imports the model again for sizes at which it is wrong.

use crate::DType;
use crate::ir::{Atom, Builder, Dim, ScalarOp};
use crate::tensor::Scalar;

/// Sizes with more factors than this are left to run time, which bounds the cost of import.
const FACTOR_LIMIT: usize = 100;

/// The result, of type `dtype`, if it can be written as a size. Booleans are 0 and 1.
pub fn apply(b: &Builder, op: ScalarOp, dtype: DType, operands: &[Dim]) -> Option<Dim> {
    let flag = |x: Dim| x.greatest(0).least(1);
    let nonzero = |x: &Dim| match x.differs_from(&Dim::ZERO) {
        true => Dim::ONE,
        false => flag(x.greatest(-x)),
    };
    let result = match (op, operands) {
        (ScalarOp::Neg, [x]) => -x,
        (ScalarOp::Abs, [x]) => x.greatest(-x),
        (ScalarOp::Add, [x, y]) => x + y,
        (ScalarOp::Sub, [x, y]) => x - y,
        (ScalarOp::Mul, [x, y]) => x * y,
        (ScalarOp::Div, [x, y]) => truncated_quotient(b, x, y)?,
        (ScalarOp::Rem, [x, y]) if y.bounds().0 > 0 => x - truncated_quotient(b, x, y)? * y,
        (ScalarOp::Min, [x, y]) => x.least(y),
        (ScalarOp::Max, [x, y]) => x.greatest(y),
        (ScalarOp::Cast(DType::Bool), [x]) => nonzero(x),
        (ScalarOp::Cast(_), [x]) => x.clone(),
        (ScalarOp::Not, [x]) if dtype == DType::Bool => Dim::ONE - x,
        (ScalarOp::And, [x, y]) if dtype == DType::Bool => x.least(y),
        (ScalarOp::Or, [x, y]) if dtype == DType::Bool => x.greatest(y),
        (ScalarOp::Xor, [x, y]) if dtype == DType::Bool => nonzero(&(x - y)),
        (ScalarOp::Equal, [x, y]) if *y == -1 && !is_negative(b, x)? => Dim::ZERO,
        (ScalarOp::Equal, [x, y]) => Dim::ONE - nonzero(&(x - y)),
        (ScalarOp::Less, [x, y]) => flag(y - x),
        (ScalarOp::LessEqual, [x, y]) => flag(y - x + 1),
        (ScalarOp::Select, [condition, x, y]) => condition * x + (Dim::ONE - condition) * y,
        _ => return None,
    };
    // Sizes saturate where integers wrap, and a symbolic one is taken to fit 32 bits but no fewer.
    let fits = match result.constant() {
        Some(value) => Scalar::new(value).cast(dtype).to_i128() == value.into(),
        None => matches!(dtype, DType::I64 | DType::I32 | DType::Bool),
    };
    (fits && factors(&result) <= FACTOR_LIMIT).then_some(result)
}

/// Whether `x < 0`, by proof or by assumption.
pub fn is_negative(b: &Builder, x: &Dim) -> Option<bool> {
    let negative = x.bounds().1 <= 0 && *x != 0;
    let kept = if negative { x.least(-1) } else { x.greatest(0) };
    b.assume_equal(&kept, x).ok().map(|()| negative)
}

fn truncated_quotient(b: &Builder, x: &Dim, y: &Dim) -> Option<Dim> {
    if y.constant().is_some()
        && let Some(quotient) = x.exact_div(y)
    {
        return Some(quotient);
    }
    let sign = |x| is_negative(b, x).map(|negative| if negative { -1 } else { 1 });
    let (sign_x, sign_y) = (sign(x)?, sign(y)?);
    Some((x * sign_x).floor_div(y * sign_y) * (sign_x * sign_y))
}

fn factors(size: &Dim) -> usize {
    let weight = |atom: &Atom| match atom {
        Atom::Symbol(_) => 1,
        Atom::FloorDiv(x, y) | Atom::Min(x, y) | Atom::Max(x, y) => 1 + factors(x) + factors(y),
    };
    size.terms().iter().flat_map(|term| &term.atoms).map(weight).sum()
}
