//! Cuts a run of instructions out of a module, so that a fault can be narrowed down.

use std::collections::BTreeSet;
use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::ir::{Builder, Dim, Module, Op, Program, Symbol, Type, Value};
use crate::{DType, Result};

/// A program of the instructions at the positions in `range`.
///
/// What they read from before it becomes a parameter, literals aside. The outputs are the last
/// instruction's results, then whatever else the instructions after it would have read.
pub fn excerpt(program: &Program, range: Range<usize>) -> Result<Program> {
    let (module, b) = (&program.main, Builder::new());
    let mut copies = FxHashMap::<Value, Value>::default();
    let mut outputs = Vec::new();
    for (node, instruction) in module.instructions().take(range.end).skip(range.start) {
        let mut inputs = Vec::new();
        for &input in &instruction.inputs {
            let copy = match copies.get(&input) {
                Some(&copy) => copy,
                None => stand_in(&b, module, input)?,
            };
            copies.insert(input, copy);
            inputs.push(copy);
        }
        b.set_origins(instruction.origins.clone());
        outputs = b.instruction_results(instruction.op.clone(), &inputs)?;
        let results = (0..).map(|result| Value { node, result });
        copies.extend(results.zip(outputs.iter().copied()));
    }

    let later = module.instructions().skip(range.end).flat_map(|(_, it)| &it.inputs);
    let computed_here = |value: &&Value| {
        range.contains(&value.node.index()) && !module[value.node].inputs.is_empty()
    };
    let live: BTreeSet<_> = later.chain(module.outputs()).filter(computed_here).collect();
    let others: Vec<_> =
        live.iter().map(|it| copies[it]).filter(|it| !outputs.contains(it)).collect();
    outputs.extend(others);

    let mut unbound = symbols_before(module, range.start);
    for (_, _, ty) in b.module().parameters() {
        unbound.retain(|symbol| ty.shape.iter().all(|dim| dim.as_symbol() != Some(symbol)));
    }
    if !unbound.is_empty() {
        // An empty tensor whose shape gives a value to each size that the earlier part would have.
        let sizes = unbound.iter().map(|symbol| Dim::symbol(symbol.name()));
        b.parameter("@sizes", Type::new(DType::U8, [Dim::ZERO].into_iter().chain(sizes)))?;
    }
    for assumption in module.assumptions() {
        b.set_origins(assumption.origins.clone());
        b.assume_equal(&assumption.left, &assumption.right)?;
    }
    Ok(Program { ranges: program.ranges.clone(), ..b.finish(outputs).into() })
}

fn stand_in(b: &Builder, module: &Module, value: Value) -> Result<Value> {
    match &module[value.node].op {
        op @ (Op::Literal(_) | Op::Parameter { .. }) => b.instruction(op.clone(), &[]),
        _ => b.parameter(&module.value_name(value), module.ty(value).clone()),
    }
}

fn symbols_before(module: &Module, position: usize) -> BTreeSet<Symbol> {
    let mut symbols = BTreeSet::new();
    for (_, instruction) in module.instructions().take(position) {
        symbols.extend(Dim::symbols(instruction.types.iter().flat_map(|ty| &ty.shape)));
        if let Op::BindSizes(bound) = &instruction.op {
            symbols.extend(bound.iter().cloned());
        }
    }
    symbols
}
