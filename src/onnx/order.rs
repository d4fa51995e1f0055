//! Finds what a graph reads, and an order in which its nodes can be lowered.

use std::collections::BTreeSet;

use rustc_hash::{FxHashMap, FxHashSet};

use super::proto::{GraphProto, NodeProto};
use crate::{Error, Result};

/// The names that a graph takes from the graphs around it.
pub fn captures(graph: &GraphProto) -> BTreeSet<&str> {
    let inputs = graph.input.iter().map(|input| input.name.as_str());
    let computed = graph.node.iter().flat_map(|node| &node.output).map(String::as_str);
    let own: FxHashSet<_> = inputs.chain(graph.initializer_names()).chain(computed).collect();
    let read = graph.node.iter().flat_map(reads).chain(graph.output_names());
    read.filter(|name| !own.contains(name)).collect()
}

/// A node's inputs, and what its subgraphs capture.
fn reads(node: &NodeProto) -> Vec<&str> {
    let inputs = node.input.iter().map(String::as_str).filter(|name| !name.is_empty());
    inputs.chain(node.subgraphs().flat_map(captures)).collect()
}

/// The nodes that `outputs` need, each after those that it reads, and otherwise in file order.
pub fn schedule<'a>(
    nodes: &'a [NodeProto],
    outputs: &[&str],
    is_given: &dyn Fn(&str) -> bool,
) -> Result<Vec<&'a NodeProto>> {
    let mut producers = FxHashMap::default();
    for (position, node) in nodes.iter().enumerate() {
        for name in node.output.iter().filter(|name| !name.is_empty()) {
            if producers.insert(name.as_str(), position).is_some() {
                let message = format!("the value {name:?} is defined twice");
                return Err(Error::invalid_model(message).at(node.place()));
            }
        }
    }
    let producers_of = |names: &[&str]| -> Result<Vec<usize>> {
        match names.iter().find(|name| !producers.contains_key(**name) && !is_given(name)) {
            Some(name) => Err(Error::invalid_model(format!("the value {name:?} is not defined"))),
            None => Ok(names.iter().filter_map(|name| producers.get(name).copied()).collect()),
        }
    };
    let sources =
        nodes.iter().map(|node| producers_of(&reads(node)).map_err(|e| e.at(node.place())));
    let sources = sources.collect::<Result<Vec<_>>>()?;
    let order = sorted(&sources).map_err(|position| {
        Error::invalid_model("the graph has a cycle: this node depends on its own output")
            .at(nodes[position].place())
    })?;
    let mut needed = vec![false; nodes.len()];
    let results = producers_of(outputs).map_err(|error| error.at("graph output"))?;
    results.into_iter().for_each(|position| needed[position] = true);
    for &position in order.iter().rev() {
        if needed[position] {
            sources[position].iter().for_each(|&source| needed[source] = true);
        }
    }
    Ok(order
        .into_iter()
        .filter(|&position| needed[position])
        .map(|position| &nodes[position])
        .collect())
}

/// A depth-first order that leaves a sorted list as it is, or a member of a cycle.
fn sorted(sources: &[Vec<usize>]) -> Result<Vec<usize>, usize> {
    let (mut entered, mut done) = (vec![false; sources.len()], vec![false; sources.len()]);
    let mut order = Vec::new();
    let mut stack: Vec<_> = (0..sources.len()).rev().map(|position| (position, false)).collect();
    while let Some((position, leaving)) = stack.pop() {
        if leaving {
            done[position] = true;
            order.push(position);
        } else if !done[position] {
            if std::mem::replace(&mut entered[position], true) {
                return Err(position);
            }
            stack.push((position, true));
            stack.extend(sources[position].iter().map(|&source| (source, false)));
        }
    }
    Ok(order)
}
