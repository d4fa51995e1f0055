//! Optimises branches and loop bodies, after moving into them the constants that they capture.

use super::query::Query;
use super::rewrite::{Outcome, Patch, Rewrite, Skip};
use crate::ir::{Module, NodeId, Op, Type};
use crate::target::Backend;
use crate::{Result, Tensor};

pub(super) fn run(module: &Module, backend: &dyn Backend) -> Result<Option<Module>> {
    Rewrite::new(module).sweep(&|rewrite, node| optimize(rewrite, node, backend))
}

fn optimize(rewrite: &Rewrite, node: NodeId, backend: &dyn Backend) -> Outcome<Patch> {
    let (module, instruction) = (rewrite.old, &rewrite.old[node]);
    // The inputs that are no parameter, and the first parameter that is the same in every call.
    let (own, first_captured) = match instruction.op {
        Op::If { .. } => (1, 0),
        Op::Loop { carried, .. } => (0, 2 + carried),
        _ => return Err(Skip::Unrelated),
    };
    let mut constants: Vec<_> = (0..)
        .zip(&instruction.inputs[own..])
        .map(|(position, &input)| module.constant(input).filter(|_| position >= first_captured))
        .collect();
    for inner in instruction.op.submodules() {
        for (constant, (.., ty)) in constants.iter_mut().zip(inner.parameters()) {
            // A parameter of symbolic size is there to bind its symbols.
            constant.take_if(|tensor| Type::of(tensor) != *ty);
        }
    }
    let op = instruction.op.map_submodules(|inner| {
        super::optimize(&with_constants(inner, &constants)?, backend, &mut |_, _| {})
    })?;
    let is_passed = |position: usize| position < own || constants[position - own].is_none();
    let inputs = rewrite.inputs(node).into_iter().enumerate();
    let inputs: Vec<_> =
        inputs.filter_map(|(position, input)| is_passed(position).then_some(input)).collect();
    Ok(vec![(node, rewrite.b.instruction(op, &inputs)?)])
}

/// The module with literals in place of some parameters.
fn with_constants(module: &Module, constants: &[Option<Tensor>]) -> Result<Module> {
    let mut rewrite = Rewrite::new(module);
    for ((parameter, ..), constant) in module.parameters().zip(constants) {
        if let Some(tensor) = constant {
            rewrite.rename(parameter.node, rewrite.b.literal(tensor.clone())?);
        }
    }
    Ok(rewrite.sweep(&|_, _| Err(Skip::Unrelated))?.unwrap_or_else(|| module.clone()))
}

#[cfg(test)]
mod tests {
    use super::super::testing::*;

    #[test]
    fn captured_weights_move_into_a_loop_and_carried_ones_do_not() {
        let body = Graph::new();
        body.input(DType::I64, &[]).unwrap();
        let go = body.input(DType::Bool, &[]).unwrap();
        let next = body.matmul(body.input(F32, &[2, 2]), body.input(F32, &[2, 2])).unwrap();
        let results = vec![body.ty(next)];
        let op = Op::Loop { body: body.optimize(vec![go, next]).0.into(), carried: 1, results };

        let g = Graph::new();
        let numbers =
            [Scalar::new(3_i64), Scalar::from_i128(DType::Bool, 1)].map(|x| g.scalar(x).unwrap());
        let matrices = [0, 1].map(|_| g.weights(F32, &[2, 2]).unwrap());
        let result = g.instruction(op, &[numbers, matrices].concat()).unwrap();
        let module = g.checked(vec![result]);
        assert_eq!(module[module.outputs()[0].node].inputs.len(), 3);
    }
}
