//! Recognises attention in the forms that exporters write, and takes it apart for targets that have
//! no kernel for it.

mod scores;
#[cfg(test)]
mod tests;

use scores::Scores;

use super::query::Query;
use super::rewrite::{Outcome, Patch, Rewrite, Skip, require};
use crate::ir::{Dim, Module, NodeId, Op, ReduceKind, ScalarOp, Value};
use crate::target::Backend;
use crate::tensor::Scalar;
use crate::{DType, Result};

/// The most instructions looked through between two pieces of the pattern.
const REACH: usize = 12;

/// Matrix cores take heads whose width is a multiple of this.
const HEAD_MULTIPLE: usize = 8;
/// With fewer keys, the scores cost less to store than heads do to pad.
const FEWEST_PADDED_KEYS: i64 = 128;

/// Whether the target has a kernel, once the heads are padded to a `multiple`.
fn has_kernel(backend: &dyn Backend, module: &Module, [q, v]: [Value; 2], multiple: usize) -> bool {
    let width = |x| usize::try_from(module.ty(x).shape.last()?.constant()?).ok();
    width(q).zip(width(v)).is_some_and(|(d, e)| {
        let dtype = backend.precision().in_place_of(module.ty(v).dtype);
        backend.has_attention_kernel(
            dtype,
            d.next_multiple_of(multiple),
            e.next_multiple_of(multiple),
        )
    })
}

pub(super) fn decompose(module: &Module, backend: &dyn Backend) -> Result<Option<Module>> {
    Rewrite::new(module).sweep(&|rewrite, node| {
        let Op::Attention { scale, zero_empty_rows } = module[node].op else {
            return Err(Skip::Unrelated);
        };
        let inputs = &module[node].inputs;
        require(
            !has_kernel(backend, module, [inputs[0], inputs[2]], 1),
            "the target has a kernel",
        )?;
        Ok(vec![(
            node,
            rewrite.b.decomposed_attention(&rewrite.inputs(node), scale, zero_empty_rows)?,
        )])
    })
}

pub(super) fn recognize(module: &Module, backend: &dyn Backend) -> Result<Option<Module>> {
    Rewrite::new(module).sweep(&|rewrite, node| fuse(rewrite, node, backend))
}

/// dot(softmax(dot(q, k^T) * scale + bias), v)  =>  attention(q, k, v, bias)
fn fuse(rewrite: &Rewrite, node: NodeId, backend: &dyn Backend) -> Outcome<Patch> {
    let (module, b) = (rewrite.old, &rewrite.b);
    let (Op::Dot, &[weights, v]) = (&module[node].op, &module[node].inputs[..]) else {
        return Err(Skip::Unrelated);
    };
    let dtype = module.ty(v).dtype;
    let mut covered = vec![node];
    let weights = before_adapters(module, weights, dtype, &mut covered);
    let guarded = before_nan_guard(module, weights, &mut covered);
    let weights = before_adapters(module, guarded.unwrap_or(weights), dtype, &mut covered);
    let logits = before_softmax(module, weights, &mut covered).ok_or(Skip::Unrelated)?;
    let scores = Scores::find(module, logits, dtype)
        .ok_or(Skip::Guard("the softmax is not of a product"))?;
    covered.extend(&scores.covered);
    require(rewrite.is_closed(&covered, node), "the scores or the weights are read elsewhere")?;
    let [q, k] = [scores.q, scores.k].map(|operand| Operand::of(module, operand, dtype));
    require([&q, &k].iter().all(|x| module.ty(x.source).dtype == dtype), "the types differ")?;
    let is_long = matrix(&module.ty(v).shape)[0].estimate() >= FEWEST_PADDED_KEYS;
    let mut multiples = [1].into_iter().chain(is_long.then_some(HEAD_MULTIPLE));
    let multiple = multiples
        .find(|&multiple| has_kernel(backend, module, [scores.q, v], multiple))
        .ok_or(Skip::Guard("the target has no kernel"))?;
    let scale = Scalar::from_f64(dtype.arithmetic(), scores.scale * q.scale * k.scale);
    require(
        scale.to_f64().is_normal() && scale.to_f64() > 0.0,
        "the scale is not positive and finite",
    )?;
    scores.check_masks(module, dtype)?;

    rewrite.credit(&covered);
    let shape = scores.finest_shape(module, logits);
    let batched =
        |x: Value| b.reshape(x, &[&shape[..shape.len() - 2], matrix(&b.shape(x))].concat());
    let q = scores.masked_queries(rewrite, batched(q.build(rewrite)?)?, &shape, dtype)?;
    let q = scores.scaled_queries(rewrite, q, &shape)?;
    let (last, result) = (shape.len() - 1, &module[node].types[0].shape);
    let padded = |heads: Value| {
        let width = b.length(heads, last)?;
        b.pad_axis(heads, last, 0, width.ceil_div(multiple) * multiple - &width)
    };
    let operands = [q, b.transpose(batched(k.build(rewrite)?))?, batched(rewrite.value(v))?];
    let mut inputs: Vec<_> = operands.into_iter().map(padded).collect::<Result<_>>()?;
    inputs.extend(scores.bias(rewrite, &shape, dtype)?);
    let attention =
        b.instruction(Op::Attention { scale, zero_empty_rows: guarded.is_some() }, &inputs);
    Ok(vec![(node, b.reshape(b.narrow(attention, last, 0, &matrix(result)[1]), result)?)])
}

/// The last two axes of a shape.
fn matrix(shape: &[Dim]) -> &[Dim] {
    &shape[shape.len().saturating_sub(2)..]
}

/// The input of a reshape of the batch axes, or of a cast between `dtype` and a wider float.
fn before_adapter(module: &Module, value: Value, dtype: DType) -> Option<Value> {
    let &[input] = &module[value.node].inputs[..] else { return None };
    let (from, to) = (module.ty(input), module.ty(value));
    let is_wide =
        |other: DType| other == dtype || (other.is_float() && other.size() > dtype.size());
    let adapts = match module[value.node].op {
        Op::Reshape(_) => matrix(&from.shape) == matrix(&to.shape),
        Op::Pointwise(ScalarOp::Cast(_)) => is_wide(from.dtype) && is_wide(to.dtype),
        _ => false,
    };
    adapts.then_some(input)
}

fn before_adapters(
    module: &Module,
    mut value: Value,
    dtype: DType,
    covered: &mut Vec<NodeId>,
) -> Value {
    for _ in 0..REACH {
        let Some(input) = before_adapter(module, value, dtype) else { break };
        covered.push(std::mem::replace(&mut value, input).node);
    }
    value
}

/// `x` of `select(x == x, x, 0)`
fn before_nan_guard(module: &Module, value: Value, covered: &mut Vec<NodeId>) -> Option<Value> {
    let [is_number, x, zero] = module.applied(ScalarOp::Select, value)?;
    let guards = module.applied(ScalarOp::Equal, is_number)? == [x, x]
        && module.splat(zero)?.to_f64() == 0.0;
    guards.then_some(x).inspect(|_| covered.extend([value.node, is_number.node]))
}

/// `x` of `e / sum(e)` along the last axis, where `e = exp(x - max(x))`
fn before_softmax(module: &Module, value: Value, covered: &mut Vec<NodeId>) -> Option<Value> {
    let last = module.ty(value).rank().checked_sub(1)?;
    let statistic = |kind, stretched: Value, of: Value| {
        let row = module.before_broadcast(stretched);
        let reduces = module[row.node].op == Op::Reduce { kind, axes: vec![last] };
        (reduces && module[row.node].inputs == [of]).then_some(row)
    };
    let [exponentials, sums] = module.applied(ScalarOp::Div, value)?;
    let [shifted] = module.applied(ScalarOp::Exp, exponentials)?;
    let [x, maxima] = module.applied(ScalarOp::Sub, shifted)?;
    let (sum, maximum) =
        (statistic(ReduceKind::Sum, sums, exponentials)?, statistic(ReduceKind::Max, maxima, x)?);
    covered
        .extend([value, exponentials, sums, sum, shifted, maxima, maximum].map(|piece| piece.node));
    Some(x)
}

/// The queries or the keys: views of `source`, times `scale`.
struct Operand {
    source: Value,
    /// Outermost first.
    views: Vec<NodeId>,
    scale: f64,
}

impl Operand {
    fn of(module: &Module, value: Value, dtype: DType) -> Self {
        let mut operand = Self { source: value, views: Vec::new(), scale: 1.0 };
        for _ in 0..REACH {
            let instruction = &module[operand.source.node];
            if let Some((input, factor)) = module.scaled(operand.source) {
                (operand.source, operand.scale) = (input, operand.scale * factor);
            } else if let Some([input, term]) = module.applied(ScalarOp::Add, operand.source)
                && module.splat(term).is_some_and(|term| term.to_f64() == 0.0)
            {
                // Paddle's scales add a zero, whose only effect, on a zero's sign, no softmax shows.
                operand.source = input;
            } else if instruction.op.is_view() {
                operand.views.push(operand.source.node);
                operand.source = instruction.inputs[0];
            } else if module.ty(operand.source).dtype != dtype
                && let Some(input) = before_adapter(module, operand.source, dtype)
            {
                operand.source = input;
            }
        }
        operand
    }

    fn build(&self, rewrite: &Rewrite) -> Result<Value> {
        let view = |x, &node: &NodeId| rewrite.b.instruction(rewrite.old[node].op.clone(), &[x]);
        self.views.iter().rev().try_fold(rewrite.value(self.source), view)
    }
}
