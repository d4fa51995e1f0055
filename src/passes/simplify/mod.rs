//! Local rewrites, applied as each instruction is added, so that one sweep reaches a normal form.
//!
//! In that form a broadcast comes last among views, and work is done at the smallest shape.

mod algebra;
mod gather;
mod reshape;
mod roll;
#[cfg(test)]
mod tests;
mod views;

use std::cell::Cell;

use super::query::Query;
use super::rewrite::{Outcome, Rewrite, Skip, settle};
use crate::Result;
use crate::ir::{Builder, Dim, Module, Op, ScalarOp, Value};
use crate::target::Backend;
use crate::tensor::Scalar;

/// How many rewrites may lead to one another. It bounds the stack and the time for an instruction.
const DEPTH_LIMIT: usize = 10;

pub(super) fn run(module: &Module, _: &dyn Backend) -> Result<Option<Module>> {
    Rewrite::new(module).sweep(&|rewrite, node| {
        let simplifier = Simplifier { b: &rewrite.b, depth: Cell::new(0) };
        Ok(vec![(node, simplifier.add(module[node].op.clone(), &rewrite.inputs(node))?)])
    })
}

/// Replaces an operation on inputs that are already simplified.
type Rule = fn(&Simplifier, &Op, &[Value]) -> Outcome<Value>;

fn rules_for(op: &Op) -> &'static [Rule] {
    match op {
        Op::Literal(_) => &[views::shrink_literal],
        Op::Reshape(_) => &[
            views::drop_identity,
            views::merge,
            views::sink_broadcast,
            reshape::split_before_permute,
        ],
        Op::Permute(_) => &[
            views::drop_identity,
            views::merge,
            views::sink_broadcast,
            reshape::permute_of_ones,
            reshape::merge_permutes_across,
        ],
        Op::Slice(_) => &[
            views::drop_identity,
            views::merge,
            views::sink_broadcast,
            views::slice_before_permute,
            views::slice_one_part,
        ],
        Op::Broadcast(_) => &[views::drop_identity, views::merge],
        Op::Pad { .. } => &[views::drop_identity],
        Op::Concat { .. } => {
            &[views::drop_empty_parts, views::join_adjoining_parts, roll::as_gather]
        }
        Op::Gather { .. } => &[gather::as_view],
        Op::Convolution { .. } => &[views::absorb_padding],
        Op::Pointwise(_) => &[
            algebra::drop_neutral,
            algebra::expand_power,
            algebra::choose,
            algebra::decide_comparison,
            algebra::skip_lossless_cast,
            algebra::skip_saturated_bound,
            algebra::join_integer_offsets,
            algebra::compute_before_broadcast,
        ],
        _ => &[],
    }
}

struct Simplifier<'a> {
    b: &'a Builder,
    depth: Cell<usize>,
}

impl Simplifier<'_> {
    /// Adds an instruction, or something simpler that gives the same value.
    fn add(&self, op: Op, inputs: &[Value]) -> Result<Value> {
        let depth = self.depth.get();
        for rule in if depth < DEPTH_LIMIT { rules_for(&op) } else { &[] } {
            self.depth.set(depth + 1);
            let outcome = rule(self, &op, inputs);
            self.depth.set(depth);
            if let Some(value) = settle(outcome, || op.to_string())? {
                return Ok(value);
            }
        }
        self.b.instruction(op, inputs)
    }

    fn reshape(&self, x: Value, shape: &[Dim]) -> Result<Value> {
        self.add(Op::Reshape(shape.to_vec()), &[x])
    }

    fn broadcast(&self, x: Value, shape: &[Dim]) -> Result<Value> {
        self.add(Op::Broadcast(shape.to_vec()), &[x])
    }

    fn apply(&self, op: ScalarOp, operands: &[Value]) -> Result<Value> {
        self.add(Op::Pointwise(op), operands)
    }

    /// The operation that makes a value from one input, and that input.
    fn source(&self, value: Value) -> Outcome<(Op, Value)> {
        let module = self.b.module();
        match module[value.node].inputs[..] {
            [input] => Ok((module[value.node].op.clone(), input)),
            _ => Err(Skip::Unrelated),
        }
    }

    fn splat(&self, value: Value) -> Option<Scalar> {
        self.b.module().splat(value)
    }
}
