//! Finds what a module demands of its parameters' values, by following each use backwards.

use rustc_hash::FxHashMap;

use crate::ir::{Dim, Instruction, Module, Op, ScalarOp, Value};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Demand {
    /// Any value will do.
    #[default]
    Free,
    /// The value acts as a mask, a count or a size, for which one is always safe.
    Steers,
    /// The value indexes an axis of this length.
    Index(Dim),
}

impl Demand {
    pub fn and(&self, other: Self) -> Self {
        match (self, other) {
            (Self::Index(length), Self::Index(other)) => Self::Index(length.least(other)),
            (Self::Index(_), _) | (_, Self::Free) => self.clone(),
            (_, other) => other,
        }
    }

    /// The demand on an operand from which such a value is computed in some way.
    fn indirect(&self) -> Self {
        match self {
            Self::Free => Self::Free,
            _ => Self::Steers,
        }
    }
}

/// The demand on each parameter, given those on the first outputs.
pub fn on_parameters(module: &Module, on_outputs: &[Demand]) -> Vec<Demand> {
    let mut demands = FxHashMap::<Value, Demand>::default();
    let add = |demands: &mut FxHashMap<Value, Demand>, value: &Value, demand: Demand| {
        let known = demands.entry(*value).or_default();
        *known = known.and(demand);
    };
    for (output, demand) in module.outputs().iter().zip(on_outputs) {
        add(&mut demands, output, demand.clone());
    }
    let is_computed = |(_, it): &(_, &Instruction)| !matches!(it.op, Op::Parameter { .. });
    for (node, instruction) in module.instructions().rev().filter(is_computed) {
        let on_results: Vec<_> = (0..instruction.types.len())
            .map(|result| demands.remove(&Value { node, result }).unwrap_or_default())
            .collect();
        let on_inputs = on_inputs(module, instruction, &on_results);
        for (input, demand) in instruction.inputs.iter().zip(on_inputs) {
            add(&mut demands, input, demand);
        }
    }
    module.parameters().map(|(value, ..)| demands.remove(&value).unwrap_or_default()).collect()
}

fn on_inputs(module: &Module, instruction: &Instruction, on_results: &[Demand]) -> Vec<Demand> {
    let inputs = &instruction.inputs;
    let on_result = on_results.first().cloned().unwrap_or_default();
    let all = |demand: Demand| vec![demand; inputs.len()];
    let indexing = |axis: usize, data_inputs: usize| {
        let lengths = module.ty(inputs[0]).shape[axis..].iter().cloned().map(Demand::Index);
        vec![on_result.clone(); data_inputs].into_iter().chain(lengths).collect()
    };
    match &instruction.op {
        op if op.is_view() => all(on_result),
        Op::Concat { .. } | Op::Pad { .. } => all(on_result),
        Op::Gather { axis } => indexing(*axis, 1),
        Op::Scatter { axis, .. } => indexing(*axis, 2),
        Op::ScatterAlong { .. } => indexing(module.ty(inputs[0]).rank() - 1, 2),
        Op::Pointwise(ScalarOp::Select) => vec![Demand::Steers, on_result.clone(), on_result],
        Op::Pointwise(ScalarOp::Cast(to)) if to.is_integer() => all(on_result),
        Op::Pointwise(ScalarOp::Add) => {
            let shift = inputs.iter().find_map(|&input| uniform_integer(module, input));
            match (&on_result, shift) {
                (Demand::Index(length), Some(shift)) => all(Demand::Index(length - shift)),
                _ => all(on_result.indirect()),
            }
        }
        Op::If { then, otherwise, .. } => {
            let [then, otherwise] = [then, otherwise].map(|arm| on_parameters(arm, on_results));
            let arguments = then.iter().zip(otherwise).map(|(then, otherwise)| then.and(otherwise));
            [Demand::Steers].into_iter().chain(arguments).collect()
        }
        Op::Loop { body, .. } => {
            let arguments = on_parameters(body, &[]).into_iter().skip(2);
            [Demand::Steers, Demand::Steers].into_iter().chain(arguments).collect()
        }
        Op::BindSizes(_) => all(Demand::Steers),
        _ if instruction.types.iter().all(|ty| ty.dtype.is_integer()) => all(on_result.indirect()),
        _ => all(Demand::Steers),
    }
}

/// The value of a one-element integer literal, seen through views.
fn uniform_integer(module: &Module, mut value: Value) -> Option<i64> {
    while module[value.node].op.is_view() {
        value = module[value.node].inputs[0];
    }
    let literal = module.literal(value).filter(|it| it.len() == 1 && it.dtype().is_integer())?;
    literal.get(0).to_i128().try_into().ok()
}
