//! Computes at compile time whatever depends on no parameter.
//!
//! Views of literals stay as they are: targets pack weights through strides, and a broadcast costs
//! nothing. As in a fused kernel, 16-bit floats are not rounded between pointwise operations.

use super::query::{Query, SMALL_CONSTANT, static_elements};
use super::rewrite::{Outcome, Rewrite, Skip, require, settle};
use crate::ir::{Module, NodeId, Op, ScalarOp, Sizes, Value};
use crate::target::Backend;
use crate::target::reference::evaluate;
use crate::{DType, Result, Tensor};

pub(super) fn run(module: &Module, _: &dyn Backend) -> Result<Option<Module>> {
    let mut readers: Vec<_> =
        module.instructions().map(|(node, _)| module.users(node).count()).collect();
    module.outputs().iter().for_each(|output| readers[output.node.index()] += 1);
    let mut folder = Folder { module, folded: vec![None; module.len()], readers };
    for (node, instruction) in module.instructions() {
        if let Some(tensor) = settle(folder.compute(node), || module.line(node))? {
            folder.folded[node.index()] = Some(tensor);
            instruction.inputs.iter().for_each(|&input| folder.release(input));
        }
    }
    Rewrite::new(module).sweep(&|rewrite, node| {
        let tensor = folder.folded[node.index()].clone().ok_or(Skip::Unrelated)?;
        Ok(vec![(node, rewrite.b.literal(convert(tensor, module[node].types[0].dtype)?)?)])
    })
}

struct Folder<'a> {
    module: &'a Module,
    /// Results that something still reads. A 16-bit float may be held as f32.
    folded: Vec<Option<Tensor>>,
    /// How many readers of each instruction have not been folded.
    readers: Vec<usize>,
}

impl Folder<'_> {
    fn compute(&self, node: NodeId) -> Outcome<Tensor> {
        let (module, instruction) = (self.module, &self.module[node]);
        let (op, inputs) = (&instruction.op, &instruction.inputs);
        let is_copy = matches!(op, Op::CopyToDevice | Op::CopyToHost);
        if inputs.is_empty()
            || instruction.types.len() != 1
            || (op.is_view() && !self.gathers(node))
            || op.binds_sizes()
            || is_copy
        {
            return Err(Skip::Unrelated);
        }
        let stored = inputs.iter().map(|&input| self.stored_elements(input)).sum::<Option<usize>>();
        let limit = (2 * stored.ok_or(Skip::Unrelated)?).max(SMALL_CONSTANT);
        let views = inputs.iter().flat_map(|&input| self.chain(input));
        for value in views.chain([node.into()]) {
            let elements =
                static_elements(module, value).ok_or(Skip::Guard("a size is symbolic"))?;
            require(elements <= limit, "the constant would be much larger than its sources")?;
        }
        let is_arithmetic = matches!(op, Op::Pointwise(op) if !matches!(op, ScalarOp::Bitcast(_)));
        let operand = |&input: &Value| {
            let dtype = module.ty(input).dtype;
            self.read(input, if is_arithmetic { dtype.arithmetic() } else { dtype })
        };
        let results = inputs.iter().map(operand).collect::<Result<Vec<_>>>();
        let results = results.and_then(|operands| evaluate(op, &operands, &Sizes::new()));
        // A bad index is an error only if a run comes here.
        Ok(results.map_err(|_| Skip::Guard("evaluating it fails"))?.remove(0))
    }

    /// Whether a reshape joins axes of a permuted or sliced tensor, which strides cannot express.
    fn gathers(&self, view: NodeId) -> bool {
        let (module, input) = (self.module, self.module[view].inputs[0]);
        let long_axes = |value| module.ty(value).shape.iter().filter(|size| **size != 1).count();
        let is_scattered =
            |value: Value| matches!(module[value.node].op, Op::Permute(_) | Op::Slice(_));
        matches!(module[view].op, Op::Reshape(_))
            && long_axes(view.into()) < long_axes(input)
            && module.through_views(input).any(is_scattered)
    }

    /// The value, then each view's input, up to the first that is folded or no view.
    fn chain(&self, value: Value) -> Vec<Value> {
        let mut chain: Vec<_> = self.module.through_views(value).collect();
        let folded = chain.iter().position(|at| self.folded[at.node.index()].is_some());
        chain.truncate(folded.map_or(chain.len(), |position| position + 1));
        chain
    }

    /// The size of what a value is a view of, if that is known already.
    fn stored_elements(&self, value: Value) -> Option<usize> {
        let source = self.chain(value).pop()?;
        match &self.module[source.node].op {
            Op::Literal(tensor) => Some(tensor.len()),
            Op::Iota(_) | Op::Size(_) => Some(0),
            _ => self.folded[source.node.index()].as_ref().map(Tensor::len),
        }
    }

    fn read(&self, value: Value, dtype: DType) -> Result<Tensor> {
        let apply = |inputs: &[Tensor], at: Value| match &self.folded[at.node.index()] {
            Some(tensor) => Ok(tensor.clone()),
            None => Ok(evaluate(&self.module[at.node].op, inputs, &Sizes::new())?.remove(0)),
        };
        let chain = self.chain(value);
        let (&source, views) = chain.split_last().expect("the chain starts with the value");
        views
            .iter()
            .rev()
            .try_fold(convert(apply(&[], source)?, dtype)?, |x, &view| apply(&[x], view))
    }

    /// Frees an intermediate result after its last reader, so that a chain holds one tensor at a time.
    fn release(&mut self, value: Value) {
        for held in self.chain(value) {
            self.readers[held.node.index()] -= 1;
            if self.readers[held.node.index()] > 0 {
                return;
            }
            self.folded[held.node.index()] = None;
        }
    }
}

fn convert(tensor: Tensor, to: DType) -> Result<Tensor> {
    if tensor.dtype() == to {
        return Ok(tensor);
    }
    Ok(evaluate(&Op::Pointwise(ScalarOp::Cast(to)), &[tensor], &Sizes::new())?.remove(0))
}

#[cfg(test)]
mod tests {
    use super::super::testing::*;

    #[test]
    fn constant_chains_become_one_literal() {
        let ops = optimized(|g| {
            let weights = g.exp(g.transpose(g.weights(F32, &[3, 4])))?;
            g.add(g.input(F32, &[4, 3]), g.mul(weights, g.cast(g.iota(&shape([4, 3]), 1), F32)))
        });
        assert_eq!(ops, "add");
    }

    #[test]
    fn folding_goes_on_after_a_reshape_that_gathers() {
        let gathered =
            |g: &Graph| g.reshape(g.transpose(g.exp(g.weights(F32, &[3, 4]))), &shape([12]));
        assert_eq!(optimized(|g| g.neg(gathered(g))), "");
    }

    #[test]
    fn half_precision_chains_round_once() {
        let g = Graph::new();
        let small = g.scalar(Scalar::from_f64(F16, 1.0)).unwrap();
        let result = g.sub(g.add(small, 4096.0), 4096.0).unwrap();
        let module = g.optimize(vec![result]).1;
        assert_eq!(module.literal(module.outputs()[0]).unwrap().get(0).to_f64(), 1.0);
    }

    #[test]
    fn views_vast_results_and_bad_indices_are_not_folded() {
        assert_eq!(optimized(|g| g.transpose(g.weights(F32, &[3, 4]))), "transpose");
        let g = Graph::new();
        let outer = g.mul(g.weights(F32, &[2000, 1]), g.weights(F32, &[1, 2000])).unwrap();
        let bad = g.gather(g.weights(F32, &[3]), 0, &[g.integers(&[1, 7, 0])]).unwrap();
        assert_eq!(names(&g.optimize(vec![outer, bad]).1), "broadcast broadcast mul gather");
    }
}
