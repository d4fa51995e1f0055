//! Operators with subgraphs.

use super::Lowering::{Items, Many};
use super::{Item, Node, Table};
use crate::error::require;
use crate::ir::{Builder, Dim, Value};
use crate::onnx::element::ElementType;
use crate::onnx::graph::lower_graph;
use crate::onnx::nested::{Iteration, Loop};
use crate::onnx::node::axis;
use crate::onnx::order::captures;
use crate::onnx::proto::GraphProto;
use crate::onnx::scope::Scope;
use crate::tensor::Scalar;
use crate::{DType, Result};

pub const OPERATORS: Table =
    &[("If", Items(branch)), ("Loop", Items(repeat)), ("Scan", Many(scan))];

impl Node<'_, '_> {
    fn captured_names(&self) -> impl Iterator<Item = &str> {
        self.proto
            .subgraphs()
            .flat_map(captures)
            .collect::<std::collections::BTreeSet<_>>()
            .into_iter()
    }

    /// What the node's subgraphs read from outside: named values, then the indices of the loops.
    pub fn captured(&self) -> Vec<Item> {
        self.captured_names()
            .map(|name| self.names.get(name).cloned().unwrap_or(Item::Absent))
            .chain(self.frame.iterations.iter().copied().map(Item::from))
            .collect()
    }

    /// The same for one round of a loop that the importer unrolls.
    pub fn captured_in_round(&self, round: usize) -> Result<Vec<Item>> {
        Ok([self.captured(), vec![self.scope.builder.size(&round.into())?.into()]].concat())
    }

    /// Lowers one of the node's subgraphs into `scope`, where `captured` stands for [`Self::captured`].
    /// A loop appends its own index to those.
    pub fn call(
        &self,
        scope: &Scope,
        graph: &GraphProto,
        inputs: Vec<Item>,
        captured: &[Item],
    ) -> Result<Vec<Item>> {
        let stored: Vec<_> = graph.initializer_names().collect();
        let required =
            graph.input.iter().skip(inputs.len()).all(|input| stored.contains(&&*input.name));
        require!(
            inputs.len() <= graph.input.len() && required,
            "the subgraph takes {} inputs, not {}",
            graph.input.len(),
            inputs.len()
        );
        let own = captures(graph);
        let outer = self
            .captured_names()
            .zip(captured.iter().cloned())
            .filter(|(name, _)| own.contains(name));
        let inner = graph.input.iter().map(|input| input.name.as_str()).zip(inputs);
        let names = outer.chain(inner).map(|(name, item)| (name.into(), item)).collect();
        let mut frame = self.frame.deeper()?;
        let indices = &captured[self.captured_names().count()..];
        frame.iterations = indices.iter().map(Item::value).collect::<Result<_>>()?;
        let results = lower_graph(scope, &frame, graph, names);
        scope.builder.set_origins(self.frame.origins(self.proto));
        results
    }
}

fn branch(_: &Builder, node: &Node) -> Result<Vec<Item>> {
    let (then, otherwise) = (node.graph("then_branch")?, node.graph("else_branch")?);
    require!(
        then.output.len() == otherwise.output.len(),
        "the branches differ in their number of outputs"
    );
    node.scope.branch(
        node.input(0)?,
        &node.captured(),
        [&|scope, captured| node.call(scope, then, Vec::new(), captured), &|scope, captured| {
            node.call(scope, otherwise, Vec::new(), captured)
        }],
    )
}

fn repeat(b: &Builder, node: &Node) -> Result<Vec<Item>> {
    let graph = node.graph("body")?;
    let carried = node.inputs.get(2..).unwrap_or_default();
    require!(
        graph.output.len() > carried.len(),
        "the body must give a condition and {} values",
        carried.len()
    );
    let body = |scope: &Scope, now: Iteration| {
        // The body may declare its first two inputs as vectors of one element.
        let declared = |position: usize, value| {
            let shape = graph
                .input
                .get(position)
                .and_then(|input| input.r#type.tensor_type.as_ref()?.shape.as_ref());
            scope.builder.along(value, 0, shape.map_or(0, |shape| shape.dim.len())).map(Item::from)
        };
        let inputs = [vec![declared(0, now.index)?, declared(1, now.condition)?], now.carried];
        let captured = [&now.rest[..], &[now.index.into()]].concat();
        let results = node.call(scope, graph, inputs.concat(), &captured)?;
        let (carried, rest) = results[1..].split_at(carried.len());
        Ok(Iteration {
            condition: results[0].value()?,
            carried: carried.into(),
            rest: rest.into(),
            ..now
        })
    };
    let scalar = |position, default| {
        node.optional(position).map_or_else(|| b.scalar(default), |x| b.reshape(x, &[]))
    };
    let stacked = graph.output[1 + carried.len()..].iter().map(|output| {
        let element = output
            .r#type
            .tensor_type
            .as_ref()
            .and_then(|ty| ElementType::from_code(ty.elem_type).ok());
        element.map_or(DType::F32, ElementType::storage)
    });
    node.scope.repeat(&Loop {
        limit: b.cast(scalar(0, Scalar::new(i64::MAX)), DType::I64)?,
        condition: scalar(1, Scalar::from_i128(DType::Bool, 1))?,
        carried: carried.into(),
        captured: node.captured(),
        body: &body,
        stacked: stacked.collect(),
    })
}

fn scan(b: &Builder, node: &Node) -> Result<Vec<Value>> {
    if node.opset >= 9 {
        return scan_once(b, node, &node.all()?, "scan_input_directions", node.captured());
    }
    // Opset 8 scans each entry of a batch by itself, perhaps for fewer steps than there are.
    let inputs = (1..node.inputs.len().max(2))
        .map(|position| node.input(position))
        .collect::<Result<Vec<_>>>()?;
    let states = inputs.len().saturating_sub(node.count("num_scan_inputs", None)?);
    let steps = b.length(inputs[states], 1)?;
    let mut columns = vec![Vec::new(); node.graph("body")?.output.len()];
    for entry in 0..node.scope.demand_size(&b.length(inputs[0], 0)?)? {
        let length = node
            .optional(0)
            .map_or(Ok(steps.clone()), |lengths| node.scope.size(b.index(lengths, 0, entry)?))?;
        let own = inputs.iter().enumerate().map(|(position, &x)| match position < states {
            true => b.index(x, 0, entry),
            false => b.narrow(b.index(x, 0, entry), 0, 0, &length),
        });
        let own = own.collect::<Result<Vec<_>>>()?;
        let results = scan_once(b, node, &own, "directions", node.captured_in_round(entry)?)?;
        for (position, (column, y)) in columns.iter_mut().zip(results).enumerate() {
            column.push(if position < states {
                y
            } else {
                b.pad_axis(y, 0, Dim::ZERO, &steps - &length)?
            });
        }
    }
    columns.iter().map(|column| b.stack(column, 0)).collect()
}

fn scan_once(
    b: &Builder,
    node: &Node,
    inputs: &[Value],
    directions: &str,
    outer: Vec<Item>,
) -> Result<Vec<Value>> {
    let (graph, scanned) = (node.graph("body")?, node.count("num_scan_inputs", None)?);
    require!(scanned <= inputs.len(), "there are fewer than {scanned} inputs to scan");
    let (state, sources) = inputs.split_at(inputs.len() - scanned);
    require!(state.len() <= graph.output.len(), "the body must give {} states", state.len());
    let setting = |name, position: usize| {
        node.ints(name).and_then(|list| list.get(position).copied()).unwrap_or(0)
    };
    let oriented =
        |name, position, x| if setting(name, position) == 0 { Ok(x) } else { b.reverse(x, 0) };
    let source = |(position, &x): (usize, &Value)| {
        let x = b.move_axis(x, axis(setting("scan_input_axes", position), b.rank(x))?, 0)?;
        oriented(directions, position, x)
    };
    let sources = sources.iter().enumerate().map(source).collect::<Result<Vec<_>>>()?;
    let count = b.length(sources[0], 0)?;
    sources.iter().try_for_each(|&x| b.assume_equal(&b.length(x, 0)?, &count))?;

    let outer = Item::Sequence(outer);
    let step = |scope: &Scope, index: Value, state: &[Value], rest: &[Value]| {
        let slices = rest[..scanned].iter().map(|&x| scope.pick(x, 0, index));
        let inputs = state.iter().copied().map(Ok).chain(slices).map(|x| x.map(Item::from));
        let mut captured = outer.with_values(rest[scanned..].into())?.into_list();
        captured.push(index.into());
        node.call(scope, graph, inputs.collect::<Result<_>>()?, &captured)?
            .iter()
            .map(Item::value)
            .collect()
    };
    let (captured, stacked) =
        ([sources, outer.values()].concat(), graph.output.len() - state.len());
    let mut results = node.scope.steps(&count, state, &captured, stacked, &step)?;
    for (position, y) in results[state.len()..].iter_mut().enumerate() {
        let place = axis(setting("scan_output_axes", position), b.rank(*y))?;
        *y = b.move_axis(oriented("scan_output_directions", position, *y), 0, place)?;
    }
    Ok(results)
}
