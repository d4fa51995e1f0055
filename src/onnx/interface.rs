//! Gives the main graph its parameters and outputs.

use std::collections::{BTreeMap, BTreeSet};

use super::element::ElementType;
use super::graph::{Frame, lower_graph};
use super::item::{Item, Names};
use super::model::Model;
use super::options::{Extent, ImportOptions};
use super::proto::{DimensionProto, ValueInfoProto};
use super::scope::{Import, Scope};
use crate::ir::{Dim, Program, Shape, SizeRange, Symbol, Type};
use crate::{Error, Result};

pub fn import(model: &Model, options: &ImportOptions) -> Result<Program> {
    let graph = &model.graph;
    let stored: BTreeSet<_> = graph.initializer_names().collect();
    let inputs: Vec<_> =
        graph.input.iter().filter(|input| !stored.contains(&*input.name)).collect();
    check_names(&inputs, options)?;

    let import = Import::new(model, &[], false);
    let scope = Scope::main(&import);
    let mut sizes = InputSizes { options, ranges: BTreeMap::new() };
    let mut names = Names::default();
    for input in inputs {
        let item = parameter(&scope, input, &mut sizes);
        let item = item.map_err(|error| error.at(format!("input {:?}", input.name)))?;
        if names.insert(input.name.clone(), item).is_some() {
            return Err(Error::invalid_model(format!(
                "the input {:?} is listed twice",
                input.name
            )));
        }
    }
    let outputs = lower_graph(&scope, &Frame::new(&model.opsets), graph, names)?;
    Ok(Program {
        main: scope.builder.finish(outputs.iter().map(Item::value).collect::<Result<_>>()?),
        output_names: graph.output.iter().map(|output| output.name.clone()).collect(),
        metadata: model.metadata.clone(),
        ranges: sizes.ranges,
    })
}

fn parameter(scope: &Scope, input: &ValueInfoProto, sizes: &mut InputSizes) -> Result<Item> {
    let ty = input.r#type.tensor_type.as_ref();
    let ty = ty.ok_or_else(|| Error::unsupported("only tensors can be inputs"))?;
    let element = ElementType::from_code(ty.elem_type)?;
    let shape = sizes.shape(&input.name, ty.shape.as_ref().map(|shape| &shape.dim[..]))?;
    let value = scope.builder.parameter(&input.name, Type { dtype: element.storage(), shape })?;
    Ok(Item::Tensor(value, element.narrow()))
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

/// Applies the options to the shapes that a model declares.
struct InputSizes<'a> {
    options: &'a ImportOptions,
    ranges: BTreeMap<Symbol, SizeRange>,
}

impl InputSizes<'_> {
    fn shape(&mut self, input: &str, declared: Option<&[DimensionProto]>) -> Result<Shape> {
        let given = self.options.input_dims.get(input);
        let rank = given.map(Vec::len).or(declared.map(<[_]>::len)).ok_or_else(|| {
            Error::unsupported("the model does not say how many axes it has")
                .help(format!("give its shape with `--input-dim @{input} ...`"))
        })?;
        let declared = declared.filter(|declared| declared.len() == rank);
        let size = |axis: usize| {
            let dim = declared.map(|declared| declared[axis].clone()).unwrap_or_default();
            let fixed = dim.dim_value.filter(|&size| size >= 0);
            let named = self.options.dim_params.get(&dim.dim_param);
            let default = self.options.default_dim.as_ref().filter(|_| fixed.is_none());
            let symbol = match dim.dim_param.as_str() {
                "" | "?" | "None" | "-1" => Symbol::new(&format!("{input}#{axis}")),
                name => Symbol::new(name),
            };
            match given.map(|given| &given[axis]).or(named).or(default) {
                Some(&Extent::Fixed(size)) => size.into(),
                Some(Extent::Range(range)) if range.min == range.max => range.min.into(),
                Some(Extent::Range(range)) => {
                    self.ranges.insert(symbol.clone(), range.clone());
                    symbol.into()
                }
                None => fixed.map_or_else(|| symbol.into(), Dim::from),
            }
        };
        Ok((0..rank).map(size).collect())
    }
}
