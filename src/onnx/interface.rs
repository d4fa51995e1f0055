//! Gives the main graph its parameters and outputs.

use std::collections::{BTreeMap, BTreeSet};

use super::element::ElementType;
use super::frame::Frame;
use super::graph::lower_graph;
use super::item::{Item, Names};
use super::model::Model;
use super::options::{Extent, ImportOptions};
use super::proto::{DimensionProto, TensorTypeProto, TypeProto, ValueInfoProto};
use super::scope::{Import, Scope};
use crate::error::require;
use crate::ir::{Dim, Findings, Pending, Port, Program, Shape, SizeRange, Symbol, Type};
use crate::{Error, Result};

pub fn import(model: &Model, options: &ImportOptions, findings: &Findings) -> Result<Program> {
    let graph = &model.graph;
    let stored: BTreeSet<_> = graph.initializer_names().collect();
    // Before version 4, every constant had to be listed among the inputs.
    let has_defaults = model.ir_version >= 4;
    let is_fed = |name| findings.shapes.as_ref().is_some_and(|shapes| shapes.contains_key(name));
    let (inputs, defaults): (Vec<_>, Vec<_>) = (graph.input.iter())
        .partition(|input| !stored.contains(&*input.name) || has_defaults && is_fed(&input.name));
    check_names(&inputs, options)?;
    require!(!graph.output.is_empty(), "the graph has no outputs");

    let import = Import::new(model, &findings.answers, findings.is_exact);
    let scope = Scope::main(&import);
    let mut parameters = Parameters { options, findings, ranges: BTreeMap::new(), open: false };
    let mut program = Program { metadata: model.metadata.clone(), ..Program::default() };
    let mut names = Names::default();
    for input in inputs {
        let declared = parameters.declare(&scope, input);
        let (port, item) = declared.map_err(|error| error.at(format!("input {:?}", input.name)))?;
        program.ports.inputs.push(port);
        require!(
            names.insert(input.name.clone(), item).is_none(),
            "the input {:?} is listed twice",
            input.name
        );
    }
    program.ports.defaults =
        defaults.into_iter().filter(|_| has_defaults).filter_map(default).collect();
    program.ports.outputs = graph.output.iter().map(|output| port(output).0).collect();
    program.output_names = graph.output.iter().map(|output| output.name.clone()).collect();
    program.ranges = parameters.ranges;

    let lowered =
        (!parameters.open).then(|| lower_graph(&scope, &Frame::new(&model.opsets), graph, names));
    let outputs = match (lowered, scope.question()) {
        (None, _) => {
            program.pending = Some(Pending::Inputs);
            Vec::new()
        }
        (Some(_), Some(question)) => {
            program.pending = Some(Pending::Answer);
            vec![question]
        }
        (Some(outputs), None) => {
            let outputs = outputs?;
            graph
                .output
                .iter()
                .zip(&outputs)
                .try_for_each(|(declared, item)| check_type(&scope, declared, item))?;
            describe_outputs(&mut program, &outputs);
            Item::Sequence(outputs).values()
        }
    };
    Ok(Program { main: scope.builder.finish(outputs), ..program })
}

/// Declared shapes are often stale, so only the element type is held against the computed one.
fn check_type(scope: &Scope, output: &ValueInfoProto, item: &Item) -> Result<()> {
    let declared = port(output).1.and_then(|ty| ElementType::from_code(ty.elem_type).ok());
    if let (Some(declared), Ok((value, _))) = (declared.map(ElementType::storage), item.tensor()) {
        let found = scope.builder.dtype(value);
        require!(
            found == declared,
            "the output {:?} is declared as {declared}, but is {found}",
            output.name
        );
    }
    Ok(())
}

fn describe_outputs(program: &mut Program, outputs: &[Item]) {
    program.output_names.clear();
    for (port, item) in program.ports.outputs.iter_mut().zip(outputs) {
        port.tensors = item.values().len();
        port.is_sequence |= matches!(item, Item::Sequence(_));
        port.is_optional |= *item == Item::Absent;
        port.narrow = item.clone().into_list().first().and_then(|first| first.tensor().ok()?.1);
        program.output_names.extend((0..port.tensors).map(|position| port.tensor_name(position)));
    }
}

/// An input or output as it is declared, and the type of the tensors in it.
fn port(info: &ValueInfoProto) -> (Port, Option<&TensorTypeProto>) {
    let ty: &TypeProto = &info.r#type;
    let present = ty.optional_type.as_ref().map_or(ty, |optional| &optional.elem_type);
    let element = present.sequence_type.as_ref().map_or(present, |sequence| &sequence.elem_type);
    let (is_optional, is_sequence) = (ty.optional_type.is_some(), present.sequence_type.is_some());
    (
        Port { name: info.name.clone(), is_optional, is_sequence, ..Port::default() },
        element.tensor_type.as_ref(),
    )
}

fn default(input: &ValueInfoProto) -> Option<(Port, Type)> {
    let (port, ty) = port(input);
    let element = ElementType::from_code(ty?.elem_type).ok()?;
    let size = |dim: &DimensionProto| dim.dim_value.map_or(Dim::symbol(&dim.dim_param), Dim::from);
    let shape = ty?.shape.iter().flat_map(|shape| &shape.dim).map(size);
    Some((
        Port { tensors: 1, narrow: element.narrow(), ..port },
        Type::new(element.storage(), shape),
    ))
}

/// A misspelt name in an option would otherwise be ignored.
fn check_names(inputs: &[&ValueInfoProto], options: &ImportOptions) -> Result<()> {
    let check = |what: &str, given: Vec<&String>, present: BTreeSet<&String>| {
        given.iter().find(|name| !present.contains(**name)).map_or(Ok(()), |name| {
            Err(Error::invalid_input(format!("the model has no {what} named {name:?}"))
                .help(format!("it has {:?}", Vec::from_iter(&present))))
        })
    };
    let shapes =
        inputs.iter().filter_map(|input| input.r#type.tensor_type.as_ref()?.shape.as_ref());
    let params = shapes.flat_map(|shape| &shape.dim).map(|dim| &dim.dim_param);
    let params = params.filter(|name| !name.is_empty()).collect();
    let names = inputs.iter().map(|input| &input.name).collect();
    check("input", options.input_dims.keys().collect(), names)?;
    check("input dimension", options.dim_params.keys().collect(), params)
}

/// Makes parameters from what the model declares, the options, and what a run has found.
struct Parameters<'a> {
    options: &'a ImportOptions,
    findings: &'a Findings,
    ranges: BTreeMap<Symbol, SizeRange>,
    /// Whether only a run can tell the structure of some input.
    open: bool,
}

impl Parameters<'_> {
    fn declare(&mut self, scope: &Scope, input: &ValueInfoProto) -> Result<(Port, Item)> {
        let (mut port, ty) = port(input);
        let ty = ty.ok_or_else(|| {
            Error::unsupported("it is not a tensor, nor a sequence or an optional of tensors")
        })?;
        let element = ElementType::from_code(ty.elem_type)?;
        let shapes = self.findings.shapes.as_ref();
        let is_given = |position: &usize| {
            shapes.is_some_and(|shapes| shapes.contains_key(&port.tensor_name(*position)))
        };
        port.tensors = match (port.is_sequence, port.is_optional) {
            (true, _) => (0..).take_while(is_given).count(),
            (false, is_optional) => usize::from(!is_optional || is_given(&0)),
        };
        port.narrow = element.narrow();
        self.open |= (port.is_sequence || port.is_optional) && shapes.is_none();
        let declared = ty.shape.as_ref().filter(|_| !port.is_sequence).map(|shape| &shape.dim[..]);
        let mut items = Vec::new();
        for name in (0..port.tensors).map(|position| port.tensor_name(position)) {
            let ty = Type { dtype: element.storage(), shape: self.shape(&name, declared) };
            items.push(Item::Tensor(scope.builder.parameter(&name, ty)?, port.narrow));
        }
        let is_list = port.is_sequence && !(port.is_optional && items.is_empty());
        Ok((
            port,
            if is_list { Item::Sequence(items) } else { items.pop().unwrap_or(Item::Absent) },
        ))
    }

    fn shape(&mut self, input: &str, declared: Option<&[DimensionProto]>) -> Shape {
        let given = self.options.input_dims.get(input);
        let found = self.findings.shapes.as_ref().and_then(|shapes| shapes.get(input));
        let rank = given.map(Vec::len).or(declared.map(<[_]>::len)).or(found.map(Vec::len));
        self.open |= rank.is_none() && self.findings.shapes.is_none();
        let rank = rank.unwrap_or(0);
        let declared = declared.filter(|declared| declared.len() == rank);
        let size = |axis: usize| {
            let dim = declared.map(|declared| declared[axis].clone()).unwrap_or_default();
            let fixed = dim.dim_value.filter(|&size| size >= 0);
            let named = self.options.dim_params.get(&dim.dim_param);
            let default = self.options.default_dim.as_ref().filter(|_| fixed.is_none());
            let range = match (given.map(|given| &given[axis]).or(named).or(default), fixed) {
                (Some(&Extent::Fixed(size)), _) => return size.into(),
                (Some(Extent::Range(range)), _) if range.min == range.max => {
                    return range.min.into();
                }
                (Some(Extent::Range(range)), _) => Some(range),
                (None, Some(size)) => return Dim::from(size),
                (None, None) => None,
            };
            let mut symbol = Symbol::new(&dim.dim_param);
            // Each axis keeps the range that it was given, even if another has its name.
            let is_taken = |known: &SizeRange| range.is_some_and(|range| range != known);
            if matches!(&*dim.dim_param, "" | "?" | "None" | "-1")
                || self.ranges.get(&symbol).is_some_and(is_taken)
            {
                symbol = Symbol::new(&format!("{input}#{axis}"));
            }
            self.ranges.extend(range.map(|range| (symbol.clone(), range.clone())));
            symbol.into()
        };
        let actual = |(axis, size): (usize, Dim)| match found.and_then(|found| found.get(axis)) {
            Some(&found) if size.constant().is_none() => found.into(),
            _ => size,
        };
        (0..rank).map(size).enumerate().map(actual).collect()
    }
}
