//! What is known about values before a run: constants, and small integer tensors as lists of sizes.
//!
//! Both are worked out on the primitives, so no operator needs a second, symbolic definition.

use std::collections::BTreeMap;

use super::{float_sizes, size_arithmetic};
use crate::ir::{Builder, Dim, Instruction, NodeId, Op, ScalarOp, Sizes, Type, Value};
use crate::target::reference::evaluate;
use crate::{DType, Result, Tensor};

/// Longer tensors are data, not lists of sizes.
const TRACKED_LENGTH: usize = 64;

/// Each element's value, where it is known.
pub type Elements = Vec<Option<Dim>>;

enum Fact {
    /// A constant that has not been asked for. Weights stay so, and are never copied.
    Foldable,
    Constant(Tensor),
    Elements(Elements),
}

#[derive(Default)]
pub struct Facts {
    known: BTreeMap<Value, Fact>,
    /// How many of the builder's instructions have been looked at.
    seen: usize,
}

impl Facts {
    pub fn constant(&mut self, b: &Builder, value: Value) -> Result<Option<Tensor>> {
        self.catch_up(b);
        self.fold(b, value)
    }

    /// The elements of a small integer tensor; `None` for any other.
    pub fn elements(&mut self, b: &Builder, value: Value) -> Option<Elements> {
        self.catch_up(b);
        self.listed(b, value)
    }

    /// Whether the value is computed from symbolic sizes.
    pub fn follows_sizes(&mut self, b: &Builder, value: Value) -> bool {
        self.catch_up(b);
        matches!(self.known.get(&value), Some(Fact::Elements(_)))
    }

    pub fn learn_constant(&mut self, value: Value, tensor: Tensor) {
        self.known.insert(value, Fact::Constant(tensor));
    }

    pub fn learn_elements(&mut self, value: Value, elements: &[Dim]) {
        self.known.insert(value, Fact::Elements(elements.iter().cloned().map(Some).collect()));
    }

    fn catch_up(&mut self, b: &Builder) {
        let count = b.module().len();
        for index in std::mem::replace(&mut self.seen, count)..count {
            let node = NodeId::new(index);
            let instruction = b.producer(node.into());
            if let Op::Literal(tensor) = instruction.op {
                self.known.insert(node.into(), Fact::Constant(tensor));
            } else if self.is_foldable(&instruction) {
                let results = (0..instruction.types.len()).map(|result| Value { node, result });
                self.known.extend(results.map(|value| (value, Fact::Foldable)));
            } else if let Some(elements) = self.track(b, &instruction) {
                self.known.insert(node.into(), Fact::Elements(elements));
            }
        }
    }

    fn is_foldable(&self, instruction: &Instruction) -> bool {
        let constant =
            |input| matches!(self.known.get(input), Some(Fact::Foldable | Fact::Constant(_)));
        let closed = match &instruction.op {
            Op::Parameter { .. } | Op::Size(_) => false,
            Op::Slice(ranges) => ranges.iter().all(|range| range.start.constant().is_some()),
            op => !op.binds_sizes(),
        };
        closed
            && instruction.inputs.iter().all(constant)
            && instruction.types.iter().all(|ty| ty.static_shape().is_some())
    }

    pub(super) fn fold(&mut self, b: &Builder, value: Value) -> Result<Option<Tensor>> {
        let mut pending = vec![value];
        while let Some(&next) = pending.last() {
            if !matches!(self.known.get(&next), Some(Fact::Foldable)) {
                pending.pop();
                continue;
            }
            let Instruction { op, inputs, .. } = b.producer(next);
            let evaluated = |input: &Value| self.evaluated(*input);
            let Some(tensors) = inputs.iter().map(evaluated).collect::<Option<Vec<_>>>() else {
                pending.extend(inputs);
                continue;
            };
            for (result, tensor) in evaluate(&op, &tensors, &Sizes::new())?.into_iter().enumerate()
            {
                self.learn_constant(Value { node: next.node, result }, tensor);
            }
        }
        Ok(self.evaluated(value))
    }

    fn evaluated(&self, value: Value) -> Option<Tensor> {
        match self.known.get(&value)? {
            Fact::Constant(tensor) => Some(tensor.clone()),
            _ => None,
        }
    }

    pub(super) fn listed(&mut self, b: &Builder, value: Value) -> Option<Elements> {
        let length = tracked_length(&b.ty(value))?;
        if let Some(Fact::Elements(elements)) = self.known.get(&value) {
            return Some(elements.clone());
        }
        // A constant that fails to evaluate fails again, and is reported, where it is used.
        Some(match self.fold(b, value).ok().flatten() {
            Some(tensor) => {
                tensor.scalars().map(|x| i64::try_from(x.to_i128()).ok().map(Dim::from)).collect()
            }
            None => vec![None; length],
        })
    }

    fn track(&mut self, b: &Builder, instruction: &Instruction) -> Option<Elements> {
        let Instruction { op, inputs, types, .. } = instruction;
        let [ty] = &types[..] else { return None };
        let length = tracked_length(ty)?;
        if let Op::Size(size) = op {
            return Some(vec![Some(size.clone())]);
        }
        if let (Op::Pointwise(ScalarOp::Cast(DType::I32 | DType::I64)), &[x]) = (op, &inputs[..])
            && b.dtype(x).is_float()
        {
            let elements =
                Vec::from_iter((0..length).map(|at| float_sizes::truncated(self, b, x, at)));
            return elements.iter().any(Option::is_some).then_some(elements);
        }
        let lists =
            inputs.iter().map(|&input| self.listed(b, input)).collect::<Option<Vec<_>>>()?;
        let elements: Elements = match op {
            &Op::Pointwise(op) => (0..length)
                .map(|position| {
                    let operands = lists.iter().map(|list| list[position].clone());
                    size_arithmetic::apply(b, op, ty.dtype, &operands.collect::<Option<Vec<_>>>()?)
                })
                .collect(),
            Op::Reduce { kind, .. } if length == 1 => {
                let combine = |x: Option<Dim>, y: Option<Dim>| {
                    size_arithmetic::apply(b, kind.combiner(), ty.dtype, &[x?, y?])
                };
                vec![lists.concat().into_iter().reduce(combine)?]
            }
            Op::Reshape(_) => lists.concat(),
            Op::Concat { .. }
            | Op::Gather { .. }
            | Op::Scatter { combine: None, .. }
            | Op::ScatterAlong { combine: None } => rearranged(b, op, inputs, &lists)?,
            op if op.is_view() => rearranged(b, op, inputs, &lists)?,
            _ => return None,
        };
        elements.iter().any(Option::is_some).then_some(elements)
    }
}

fn tracked_length(ty: &Type) -> Option<usize> {
    let shape = ty.static_shape().filter(|_| !ty.dtype.is_float())?;
    let length = shape.iter().try_fold(1usize, |length, &size| length.checked_mul(size))?;
    (length <= TRACKED_LENGTH).then_some(length)
}

/// Follows elements through an operation that only moves them, by running it on their positions.
fn rearranged(b: &Builder, op: &Op, inputs: &[Value], lists: &[Elements]) -> Option<Elements> {
    let moved = match op {
        Op::Gather { .. } => 1,
        Op::Scatter { .. } | Op::ScatterAlong { .. } => 2,
        _ => inputs.len(),
    };
    let mut positions = 0..;
    let operand = |(place, (&input, list)): (usize, (&Value, &Elements))| {
        let numbers = list.iter().map(|element| match place < moved {
            true => positions.next(),
            false => element.as_ref()?.constant(),
        });
        Tensor::from_slice(&b.ty(input).static_shape()?, &numbers.collect::<Option<Vec<i64>>>()?)
            .ok()
    };
    let operands = inputs.iter().zip(lists).enumerate().map(operand).collect::<Option<Vec<_>>>()?;
    let result = evaluate(op, &operands, &Sizes::new()).ok()?.pop()?;
    let elements = lists.concat();
    Some(result.scalars().map(|position| elements[position.to_i128() as usize].clone()).collect())
}
