//! Recognises a norm, however its casts and its division are written.

use crate::DType::{F16, F32};
use crate::ir::{Dim, Module, Op, ReduceKind, ScalarOp, Value};
use crate::passes::query::Query;

/// `(x - mean) * factor * gamma + beta` over the last axis, as values of the old module.
pub struct Norm {
    pub x: Value,
    /// The widened `x` less its mean, and that mean, broadcast.
    pub centred: Option<[Value; 2]>,
    /// Broadcast over the row. With `divides`, it is the reciprocal of the factor.
    pub factor: Value,
    pub divides: bool,
    pub gamma: Vec<f64>,
    pub beta: Vec<f64>,
}

impl Norm {
    pub fn ending_at(module: &Module, y: Value, width: usize) -> Option<Self> {
        // The other operand, and the numbers of one that is the same in every row.
        let by_column = |op, value| {
            let [a, b] = module.applied(op, before_casts(module, value))?;
            [[a, b], [b, a]].into_iter().find_map(|[rest, constant]| {
                let numbers = module.constant(module.before_broadcast(constant))?;
                let is_row = numbers.len() == width && numbers.shape().last() == Some(&width);
                is_row.then(|| (rest, numbers.scalars().map(|number| number.to_f64()).collect()))
            })
        };
        let is_by_row =
            |value| module.ty(module.before_broadcast(value)).shape.last() == Some(&Dim::ONE);
        let (rest, beta) = by_column(ScalarOp::Add, y).unwrap_or((y, vec![0.0; width]));
        let (rest, gamma) = by_column(ScalarOp::Mul, rest).unwrap_or((rest, vec![1.0; width]));
        let scaled = before_casts(module, rest);
        let (divides, [rest, factor]) = match module.applied(ScalarOp::Mul, scaled) {
            Some([a, b]) => (false, if is_by_row(a) { [b, a] } else { [a, b] }),
            None => (true, module.applied(ScalarOp::Div, scaled)?),
        };
        let centred =
            module.applied(ScalarOp::Sub, rest).map(|[x, mean]| (module.before_cast(F32, x), mean));
        let centred = centred.filter(|&(x, mean)| is_mean_of(module, mean, x, width));
        let x = centred.map_or(module.before_cast(F32, rest), |(x, _)| x);
        let is_norm =
            is_by_row(factor) && module.splat(factor).is_none() && module.ty(x).dtype == F16;
        is_norm.then(|| Self {
            x,
            centred: centred.map(|(_, mean)| [rest, mean]),
            factor,
            divides,
            gamma,
            beta,
        })
    }
}

fn before_casts(module: &Module, value: Value) -> Value {
    module.before(value, |op, from, _| {
        matches!(op, Op::Pointwise(ScalarOp::Cast(F16 | F32))) && matches!(from.dtype, F16 | F32)
    })
}

fn is_mean_of(module: &Module, mean: Value, x: Value, width: usize) -> bool {
    let quotient = before_casts(module, module.before_broadcast(mean));
    let Some(sum) = module.divided_by(quotient, width as f64) else { return false };
    let over_rows = Op::Reduce { kind: ReduceKind::Sum, axes: vec![module.ty(x).rank() - 1] };
    module[sum.node].op == over_rows && module.before_cast(F32, module[sum.node].inputs[0]) == x
}
