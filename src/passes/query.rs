//! What rules ask about values. No question looks far, so that a sweep takes linear time.

use crate::ir::{Module, Op, ScalarOp, Sizes, Type, Value};
use crate::target::reference::evaluate;
use crate::tensor::Scalar;
use crate::{DType, Tensor};

/// The longest chain of views that is looked through.
pub(super) const VIEW_DEPTH: usize = 12;

/// A constant may have this many elements, however few it is computed from.
pub(super) const SMALL_CONSTANT: usize = 1 << 20;

pub(super) trait Query {
    /// The operands, if `op` makes the value.
    fn applied<const N: usize>(&self, op: ScalarOp, value: Value) -> Option<[Value; N]>;
    /// The value, then each view's input, up to the first that is no view.
    fn through_views(&self, value: Value) -> impl Iterator<Item = Value>;
    fn before_broadcast(&self, value: Value) -> Value;
    /// The operand of a cast to `dtype`, or else the value itself.
    fn before_cast(&self, dtype: DType, value: Value) -> Value;
    /// Goes back through instructions of one input, while `skips(op, input's type, own type)`.
    fn before(&self, value: Value, skips: impl Fn(&Op, &Type, &Type) -> bool) -> Value;
    /// The one number that a constant holds throughout.
    fn splat(&self, value: Value) -> Option<Scalar>;
    /// `x` and `c`, if the value is the float `x * c` or `x / (1 / c)` for a number `c`.
    fn scaled(&self, value: Value) -> Option<(Value, f64)>;
    /// `x`, if the value is the float `x / count` or `x * (1 / count)`.
    fn divided_by(&self, value: Value, count: f64) -> Option<Value>;
    /// Whether the value is a view of a literal, and no vast broadcast.
    fn is_constant(&self, value: Value) -> bool;
    /// The elements of a value that [`Self::is_constant`].
    fn constant(&self, value: Value) -> Option<Tensor>;
}

impl Query for Module {
    fn applied<const N: usize>(&self, op: ScalarOp, value: Value) -> Option<[Value; N]> {
        let instruction = &self[value.node];
        instruction.inputs[..].try_into().ok().filter(|_| instruction.op == Op::Pointwise(op))
    }

    fn through_views(&self, value: Value) -> impl Iterator<Item = Value> {
        let input = |view: &Value| self[view.node].op.is_view().then(|| self[view.node].inputs[0]);
        std::iter::successors(Some(value), input).take(VIEW_DEPTH + 1)
    }

    fn before_broadcast(&self, value: Value) -> Value {
        match self[value.node].op {
            Op::Broadcast(_) => self[value.node].inputs[0],
            _ => value,
        }
    }

    fn before_cast(&self, dtype: DType, value: Value) -> Value {
        self.applied(ScalarOp::Cast(dtype), value).map_or(value, |[operand]| operand)
    }

    fn before(&self, value: Value, skips: impl Fn(&Op, &Type, &Type) -> bool) -> Value {
        let input = |&later: &Value| {
            let &[input] = &self[later.node].inputs[..] else { return None };
            skips(&self[later.node].op, self.ty(input), self.ty(later)).then_some(input)
        };
        std::iter::successors(Some(value), input).take(VIEW_DEPTH + 1).last().unwrap_or(value)
    }

    fn splat(&self, value: Value) -> Option<Scalar> {
        let literal = self.literal(self.through_views(value).last()?)?;
        (literal.len() == 1).then(|| literal.get(0))
    }

    fn scaled(&self, value: Value) -> Option<(Value, f64)> {
        let number = |x| self.splat(x).filter(|c| c.dtype().is_float()).map(Scalar::to_f64);
        if let Some([x, divisor]) = self.applied(ScalarOp::Div, value) {
            return Some((x, 1.0 / number(divisor)?));
        }
        let [a, b] = self.applied(ScalarOp::Mul, value)?;
        [(a, b), (b, a)].into_iter().find_map(|(x, factor)| Some((x, number(factor)?)))
    }

    fn divided_by(&self, value: Value, count: f64) -> Option<Value> {
        let (x, scale) = self.scaled(value)?;
        ((scale * count - 1.0).abs() < 1e-7).then_some(x)
    }

    fn is_constant(&self, value: Value) -> bool {
        let literal = self.through_views(value).last().and_then(|source| self.literal(source));
        literal.is_some_and(|literal| {
            let limit = literal.len().max(SMALL_CONSTANT);
            self.through_views(value)
                .all(|view| static_elements(self, view).is_some_and(|count| count <= limit))
        })
    }

    fn constant(&self, value: Value) -> Option<Tensor> {
        self.is_constant(value).then_some(())?;
        let chain: Vec<_> = self.through_views(value).collect();
        let apply =
            |inputs: Vec<_>, view: &Value| evaluate(&self[view.node].op, &inputs, &Sizes::new());
        chain.iter().rev().try_fold(Vec::new(), apply).ok()?.pop()
    }
}

pub(super) fn static_elements(module: &Module, value: Value) -> Option<usize> {
    module.ty(value).static_shape()?.into_iter().try_fold(1, usize::checked_mul)
}
