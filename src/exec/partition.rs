//! Cuts a module into straight-line segments, and compiles them.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::requirement::Requirements;
use super::schedule::{Action, Driven, Routine, Schedule, Slot, Stage, StageId};
use crate::Result;
use crate::ir::{Builder, Dim, Instruction, Module, NodeId, Op, Submodule, Symbol, Type, Value};
use crate::target::Backend;

pub(super) fn schedule(main: Module, backend: &dyn Backend) -> Result<Schedule> {
    let mut stages = Vec::new();
    let main = routine(main, &BTreeSet::new(), backend, &mut stages)?;
    Ok(Schedule::new(stages, main))
}

fn is_driven(op: &Op) -> bool {
    op.binds_sizes() || matches!(op, Op::CopyToDevice | Op::CopyToHost)
}

/// Whether each segment that reads the result repeats the instruction, so that a weight stays a
/// constant there and a broadcast is never stored.
fn is_repeated(op: &Op) -> bool {
    op.is_view() || matches!(op, Op::Literal(_) | Op::Size(_) | Op::Iota(_))
}

fn bare_symbols<'a>(types: impl IntoIterator<Item = &'a Type>) -> impl Iterator<Item = Symbol> {
    types.into_iter().flat_map(|ty| &ty.shape).filter_map(|dim| dim.as_symbol().cloned())
}

/// A segment in the making. It may be empty.
#[derive(Default)]
struct Segment {
    builder: Builder,
    /// The segment's own name for each value of the module that it holds.
    values: FxHashMap<Value, Value>,
    inputs: Vec<Slot>,
    outputs: Vec<(Value, Slot)>,
    requirements: Requirements,
}

/// Segment `i` runs before driven instruction `i`, and the last segment after them all.
struct Cutter<'a> {
    module: &'a Module,
    segments: Vec<Segment>,
    driven: Vec<(NodeId, Vec<Slot>, Vec<Slot>)>,
    /// The segment that computes each instruction.
    owners: Vec<usize>,
    slots: FxHashMap<Value, Slot>,
}

impl Cutter<'_> {
    fn cut(&mut self) -> Result<Vec<Slot>> {
        let module = self.module;
        for (parameter, ..) in module.parameters() {
            self.new_slot(parameter);
        }
        let mut copying_out = false;
        for (node, instruction) in module.instructions() {
            self.owners.push(self.driven.len());
            if instruction.op == Op::CopyToHost && !std::mem::replace(&mut copying_out, true) {
                // One segment makes all of the results, rather than one for each view among them.
                let copies = module.instructions().filter(|(_, each)| each.op == Op::CopyToHost);
                for input in copies.map(|(_, copy)| copy.inputs[0]).filter(|x| x.node < node) {
                    self.export(input)?;
                }
            }
            match &instruction.op {
                op if is_driven(op) => {
                    let inputs = instruction.inputs.iter().map(|&input| self.export(input));
                    let inputs = inputs.collect::<Result<_>>()?;
                    let results = (0..instruction.types.len()).map(|result| Value { node, result });
                    let outputs = results.map(|result| self.new_slot(result)).collect();
                    self.driven.push((node, inputs, outputs));
                    self.segments.push(Segment::default());
                }
                op if is_repeated(op) || matches!(op, Op::Parameter { .. }) => {}
                _ => {
                    instruction.inputs.iter().try_for_each(|&input| self.import(input))?;
                    self.copy(node)?;
                }
            }
        }
        module.outputs().iter().map(|&output| self.export(output)).collect()
    }

    fn new_slot(&mut self, value: Value) -> Slot {
        self.slots.insert(value, self.slots.len());
        self.slots.len() - 1
    }

    fn current(&mut self) -> &mut Segment {
        &mut self.segments[self.driven.len()]
    }

    /// Adds an instruction to the current segment, which holds its inputs.
    fn copy(&mut self, node: NodeId) -> Result<()> {
        let module = self.module;
        let (instruction, segment) = (&module[node], self.current());
        let inputs: Vec<_> = instruction.inputs.iter().map(|input| segment.values[input]).collect();
        segment.builder.set_origins(instruction.origins.clone());
        let results = segment.builder.instruction_results(instruction.op.clone(), &inputs)?;
        segment.values.extend((0..).map(|result| Value { node, result }).zip(results));
        segment.requirements.admit(module, instruction);
        Ok(())
    }

    /// Makes a value readable in the current segment.
    fn import(&mut self, value: Value) -> Result<()> {
        let module = self.module;
        let (mut missing, mut next) = (Vec::new(), Some(value));
        while let Some(value) = next.filter(|value| !self.current().values.contains_key(value)) {
            if !is_repeated(&module[value.node].op) {
                let slot = self.export(value)?;
                let name = match &module[value.node].op {
                    Op::Parameter { name, .. } => name.clone(),
                    _ => format!("%{slot}"),
                };
                let segment = self.current();
                let parameter = segment.builder.parameter(&name, module.ty(value).clone())?;
                segment.values.insert(value, parameter);
                segment.inputs.push(slot);
                break;
            }
            missing.push(value.node);
            next = module[value.node].inputs.first().copied();
        }
        missing.into_iter().rev().try_for_each(|node| self.copy(node))
    }

    /// The slot that holds a value once the current segment has run.
    fn export(&mut self, value: Value) -> Result<Slot> {
        if let Some(&slot) = self.slots.get(&value) {
            return Ok(slot);
        }
        let owner = match &self.module[value.node].op {
            Op::Literal(_) => return Ok(self.new_slot(value)),
            op if is_repeated(op) => self.import(value).map(|()| self.driven.len())?,
            _ => self.owners[value.node.index()],
        };
        let slot = self.new_slot(value);
        let segment = &mut self.segments[owner];
        segment.outputs.push((segment.values[&value], slot));
        Ok(slot)
    }
}

/// Schedules a module in which the `enclosing` symbols have values, adding to `stages`.
fn routine(
    module: Module,
    enclosing: &BTreeSet<Symbol>,
    backend: &dyn Backend,
    stages: &mut Vec<Stage>,
) -> Result<Routine> {
    let mut cutter = Cutter {
        module: &module,
        segments: vec![Segment::default()],
        driven: Vec::new(),
        owners: Vec::new(),
        slots: FxHashMap::default(),
    };
    let outputs = cutter.cut()?;
    let Cutter { segments, driven, slots, .. } = cutter;
    let literals =
        slots.iter().filter_map(|(&at, &slot)| Some((slot, module.literal(at)?.clone())));
    let mut routine = Routine {
        parameters: module.parameters().map(|(_, name, ty)| (name.into(), ty.clone())).collect(),
        constants: literals.collect(),
        slots: slots.len(),
        stages: Vec::new(),
        outputs,
    };
    let mut known = enclosing.clone();
    known.extend(bare_symbols(module.parameters().map(|(.., ty)| ty)));
    let assumed = place_assumptions(&module, &known, driven.iter().map(|(node, ..)| *node));
    let own = |(node, inputs, outputs): (NodeId, _, _)| (module[node].clone(), inputs, outputs);
    let mut driven = driven.into_iter().map(own).collect::<Vec<_>>().into_iter();
    // The segments now hold the weights, and a target may free each as it packs it.
    drop(module);
    for (segment, assumed) in segments.into_iter().zip(assumed) {
        let Segment { builder, inputs, outputs, requirements, .. } = segment;
        let checks = [assumed, requirements].into_iter().filter(|each| !each.is_empty());
        let mut next: Vec<_> = checks
            .map(|each| Stage { action: Action::Require(each), inputs: vec![], outputs: vec![] })
            .collect();
        if !outputs.is_empty() {
            let (values, outputs): (Vec<_>, _) = outputs.into_iter().unzip();
            let results = values.iter().map(|&value| builder.ty(value)).collect();
            let compiled = backend.compile(builder.finish(values))?;
            next.push(Stage { action: Action::Segment { compiled, results }, inputs, outputs });
        }
        if let Some((instruction, inputs, outputs)) = driven.next() {
            let inner = instruction.op.submodules().into_iter();
            let routines =
                inner.map(|inner| self::routine(Module::clone(inner), &known, backend, stages));
            let routines = routines.collect::<Result<_>>()?;
            known.extend(bound_by(&instruction));
            let instruction = without_submodules(&instruction);
            let action = Action::Drive(Driven { instruction, routines, next_segment: None });
            next.push(Stage { action, inputs, outputs });
        }
        routine.stages.extend(stages.len()..stages.len() + next.len());
        stages.extend(next);
    }
    link_segments(&routine.stages, stages);
    Ok(routine)
}

/// The symbols that have values after a driven instruction, if not before it.
fn bound_by(instruction: &Instruction) -> Vec<Symbol> {
    match &instruction.op {
        Op::BindSizes(symbols) => symbols.clone(),
        _ => bare_symbols(instruction.types.iter()).collect(),
    }
}

/// For each segment, the assumptions whose last symbol gets its value just before it.
fn place_assumptions(
    module: &Module,
    known: &BTreeSet<Symbol>,
    driven: impl ExactSizeIterator<Item = NodeId>,
) -> Vec<Requirements> {
    let mut placed: Vec<_> = (0..=driven.len()).map(|_| Requirements::default()).collect();
    let mut ready = FxHashMap::default();
    for (position, node) in driven.enumerate() {
        for symbol in bound_by(&module[node]) {
            ready.entry(symbol).or_insert(position + 1);
        }
    }
    for assumption in module.assumptions() {
        let symbols = Dim::symbols([&assumption.left, &assumption.right]);
        let last = symbols.difference(known).filter_map(|symbol| ready.get(symbol)).max();
        placed[last.copied().unwrap_or(0)].assume(assumption);
    }
    placed
}

/// Dropping a sub-module frees the weights that the target has packed for itself.
fn without_submodules(instruction: &Instruction) -> Instruction {
    let empty = |_: &Submodule| Ok(Module::default());
    let op = instruction.op.map_submodules(empty).expect("emptying cannot fail");
    Instruction { op, ..instruction.clone() }
}

fn link_segments(order: &[StageId], stages: &mut [Stage]) {
    let mut next = None;
    for &id in order.iter().rev() {
        match &mut stages[id].action {
            Action::Segment { .. } => next = Some(id),
            Action::Drive(driven) => driven.next_segment = next,
            Action::Require(_) => {}
        }
    }
}
