//! Moves a layer norm or an RMS norm behind the product that reads it.
//!
//! `((x - mean) * r * gamma + beta) W  =  r * (x W') + beta W`, where `W'` is `gamma * W` with each
//! column centred, which subtracts the mean. The normalised tensor is then never stored, and only
//! the rows' statistics remain, which a target can gather while it makes `x`.

mod pattern;
mod weights;

use self::pattern::Norm;
use super::channels::Layer;
use super::query::Query;
use super::rewrite::{Outcome, Patch, Rewrite, Skip, require};
use crate::ir::{Builder, Dim, Module, NodeId, Op, ReduceKind, ScalarOp, Value};
use crate::target::Backend;
use crate::tensor::f16;
use crate::{DType, Result, Tensor};

pub(super) fn run(module: &Module, backend: &dyn Backend) -> Result<Option<Module>> {
    // A decoder's runs mostly have one row, and its kernels for that gather no moments.
    if crate::plan::has_caches(module) {
        return Ok(None);
    }
    Rewrite::new(module).sweep(&|rewrite, node| defer(rewrite, node, backend))
}

/// The rule starts at the norm's result, since it also rewrites that for its other readers.
fn defer(rewrite: &Rewrite, node: NodeId, backend: &dyn Backend) -> Outcome<Patch> {
    let (old, b, y) = (rewrite.old, &rewrite.b, Value::from(node));
    if !matches!(old[node].op, Op::Pointwise(_)) || old.ty(y).dtype != DType::F16 {
        return Err(Skip::Unrelated);
    }
    let width = old.ty(y).shape.last().and_then(Dim::constant).ok_or(Skip::Unrelated)? as usize;
    let dots = dots_reading(old, y);
    let &[dot] = &dots[..] else { return Err(Skip::Unrelated) };
    let norm = Norm::ending_at(old, y, width).ok_or(Skip::Unrelated)?;
    require(
        backend.gathers_moments(width),
        "the target would still need a kernel for the statistics",
    )?;
    require(!rewrite.is_output(node), "the normalised values are an output")?;
    require(old.users(node).count() <= 2, "the normalised values have several other readers")?;
    let layer = Layer::of(old, dot)?;
    let (end, bias) = following_bias(rewrite, &layer, dot);
    let (weights, shift) = norm.fold_into(&layer.weights()?, layer.channels)?;
    let bias: Vec<_> =
        shift.iter().zip(bias).map(|(shift, bias)| f16::from_f64(shift + bias)).collect();
    require(bias.iter().all(|term| term.is_finite()), "the bias overflows")?;

    let result = norm.rebuild(rewrite)?;
    let factor = norm.row_factor(rewrite)?;
    rewrite.credit(&[dot, end]);
    let (left, right) = (&old.ty(layer.input).shape, &old.ty(old[dot].inputs[1]).shape);
    let x = same_views(rewrite, layer.input, y, rewrite.value(norm.x))?;
    let rows = [&left[..left.len() - 1], &[Dim::ONE]].concat();
    let factor = same_views(rewrite, layer.input, y, b.broadcast(factor, &old.ty(y).shape)?)?;
    let factor = b.conform(b.narrow(factor, left.len() - 1, 0, 1), &rows);
    // Widened operands keep the product from being rounded before it is scaled.
    let product =
        b.instruction(Op::Dot, &[b.widen(x)?, b.widen(b.broadcast(b.literal(weights), right))?])?;
    let bias = b.widen(
        b.broadcast(b.literal(Tensor::from_slice(&[bias.len()], &bias)?), &b.shape(product)),
    );
    Ok(vec![(node, result), (end, b.cast(b.add(b.mul(product, factor), bias), DType::F16)?)])
}

/// Whether a view moves whole rows.
fn keeps_rows(module: &Module, view: NodeId) -> bool {
    match &module[view].op {
        Op::Reshape(shape) => shape.last() == module.ty(module[view].inputs[0]).shape.last(),
        Op::Permute(axes) => axes.last() == Some(&(axes.len() - 1)),
        _ => false,
    }
}

/// The dots whose left operand has the rows of `value`.
fn dots_reading(module: &Module, value: Value) -> Vec<NodeId> {
    let (mut dots, mut pending) = (Vec::new(), vec![value.node]);
    while let Some(node) = pending.pop() {
        pending.extend(module.users(node).filter(|&user| keeps_rows(module, user)));
        dots.extend(
            module
                .users(node)
                .filter(|&user| module[user].op == Op::Dot && module[user].inputs[0].node == node),
        );
    }
    dots
}

/// Applies to `new` the views that lead from `source` to `viewed` in the old module.
fn same_views(rewrite: &Rewrite, viewed: Value, source: Value, new: Value) -> Result<Value> {
    let views: Vec<_> =
        rewrite.old.through_views(viewed).take_while(|&view| view != source).collect();
    views
        .iter()
        .rev()
        .try_fold(new, |x, view| rewrite.b.instruction(rewrite.old[view.node].op.clone(), &[x]))
}

/// The addition of a bias that alone reads the dot, or else the dot and zeros.
fn following_bias(rewrite: &Rewrite, layer: &Layer, dot: NodeId) -> (NodeId, Vec<f64>) {
    let added = rewrite.sole_reader(dot).and_then(|sum| {
        let [a, b] = rewrite.old.applied(ScalarOp::Add, sum.into())?;
        Some((sum, layer.per_channel(if a.node == dot { b } else { a })?))
    });
    added.unwrap_or((dot, vec![0.0; layer.channels]))
}

impl Norm {
    /// The factor of each row, in f32, with a last axis of length 1.
    fn factor(&self, rewrite: &Rewrite) -> Result<Value> {
        let factor = rewrite.b.widen(rewrite.value(rewrite.old.before_broadcast(self.factor)));
        if self.divides { rewrite.b.div(1.0, factor) } else { factor }
    }

    /// The factor for the product. A row of equal values has a vast one, and a product that is only
    /// nearly zero, so it gets zero.
    fn row_factor(&self, rewrite: &Rewrite) -> Result<Value> {
        let (b, factor) = (&rewrite.b, self.factor(rewrite)?);
        let Some([centred, _]) = self.centred else { return Ok(factor) };
        let centred = rewrite.value(centred);
        let spread =
            b.reduce(ReduceKind::Sum, b.widen(b.mul(centred, centred)), &[b.rank(centred) - 1]);
        b.mul(factor, b.select(b.equal(spread, 0.0), b.zeros(DType::F32, &[]), 1.0))
    }

    /// The norm's result in a form that shares no whole tensor with its statistics, so that a
    /// residual connection computes it from `x`.
    fn rebuild(&self, rewrite: &Rewrite) -> Result<Value> {
        let (b, mut y) = (&rewrite.b, rewrite.b.widen(rewrite.value(self.x)));
        if let Some([_, mean]) = self.centred {
            y = b.add(y, b.neg(b.widen(rewrite.value(rewrite.old.before_broadcast(mean)))));
        }
        let shape = &rewrite.old.ty(self.x).shape;
        let [gamma, beta] =
            [&self.gamma, &self.beta].map(|numbers| row_constant(b, numbers, shape));
        b.cast(b.add(b.mul(b.mul(y, self.factor(rewrite)), gamma), beta), DType::F16)
    }
}

/// An f32 tensor of `shape` with these numbers in each row, stored as f16 if that loses nothing.
fn row_constant(b: &Builder, numbers: &[f64], shape: &[Dim]) -> Result<Value> {
    let row = match numbers.iter().all(|&number| f16::from_f64(number).to_f64() == number) {
        true => Tensor::from_fn(&[numbers.len()], |at| f16::from_f64(numbers[at])),
        false => Tensor::from_fn(&[numbers.len()], |at| numbers[at] as f32),
    };
    b.widen(b.broadcast(b.literal(row?), shape))
}

#[cfg(test)]
mod tests {
    use super::super::testing::*;

    /// A norm of rows that lie around `offset`, `spread` wide.
    fn norm(g: &Graph, width: usize, [spread, offset]: [f64; 2], centres: bool) -> Result<Value> {
        let x = g.widen(g.add(g.mul(g.input(F16, &[2, 5, width])?, spread), offset))?;
        let x = if centres { g.sub(x, g.mean(x, &[2]))? } else { x };
        let scaled = g.div(x, g.sqrt(g.add(g.mean(g.mul(x, x), &[2]), 1e-12)));
        let [gamma, beta] = [(); 2].map(|()| g.widen(g.weights(F16, &[width])));
        g.cast(g.add(g.mul(scaled, gamma), beta), F16)
    }

    fn project(g: &Graph, y: Value) -> Result<Value> {
        let width = g.shape(y)[2].bounds().0 as usize;
        g.add(g.matmul(y, g.weights(F16, &[width, 70])), g.weights(F16, &[70]))
    }

    /// Whether the product no longer waits for the norm. Results are checked either way.
    fn is_deferred(g: Graph, outputs: Vec<Result<Value>>) -> bool {
        let module = g.checked(outputs.into_iter().map(Result::unwrap).collect());
        module.instructions().any(|(_, found)| found.op == Op::Dot && found.types[0].dtype == F32)
    }

    #[test]
    fn layer_and_rms_norms_move_behind_their_product() {
        for centres in [true, false] {
            let g = Graph::new();
            let y = norm(&g, 32, [1.0, 0.5], centres).unwrap();
            let outputs = vec![project(&g, y), g.neg(y)];
            assert!(is_deferred(g, outputs));
        }
    }

    #[test]
    fn a_vast_mean_and_a_constant_row_cancel() {
        for rows in [[2.0, 1000.0], [0.0, 1000.0]] {
            let g = Graph::new();
            let outputs = vec![project(&g, norm(&g, 32, rows, true).unwrap())];
            assert!(is_deferred(g, outputs));
        }
    }

    #[test]
    fn a_norm_that_must_be_stored_or_has_another_width_stays() {
        let g = Graph::new();
        let y = norm(&g, 32, [1.0, 0.0], true).unwrap();
        let outputs = vec![project(&g, y), Ok(y)];
        assert!(!is_deferred(g, outputs));

        let g = Graph::new();
        let outputs = vec![project(&g, norm(&g, 24, [1.0, 0.0], true).unwrap())];
        assert!(!is_deferred(g, outputs));
    }

    #[test]
    fn a_norm_across_the_product_or_before_varying_weights_stays() {
        let g = Graph::new();
        let y = g.transpose(norm(&g, 32, [1.0, 0.0], true)).unwrap();
        let outputs = vec![project(&g, y)];
        assert!(!is_deferred(g, outputs));

        let g = Graph::new();
        let outputs = vec![g.matmul(norm(&g, 32, [1.0, 0.0], true), g.input(F16, &[32, 3]))];
        assert!(!is_deferred(g, outputs));
    }
}
