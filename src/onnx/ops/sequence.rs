//! Sequences and optionals. Their lengths and presence are known at import.

use super::Lowering::{Items, One};
use super::{Item, Node, Table};
use crate::error::require;
use crate::ir::{Builder, Dim, Value};
use crate::onnx::limits::{NODE_LIMIT, too_many_nodes};
use crate::onnx::node::axis;
use crate::tensor::Scalar;
use crate::{DType, Error, Result};

pub const OPERATORS: Table = &[
    ("ConcatFromSequence", One(concat)),
    ("Optional", Items(|_, node| Ok(vec![node.item(0).clone()]))),
    ("OptionalGetElement", Items(get_element)),
    (
        "OptionalHasElement",
        One(|b, node| {
            b.scalar(Scalar::from_i128(DType::Bool, (*node.item(0) != Item::Absent).into()))
        }),
    ),
    ("SequenceAt", Items(at)),
    ("SequenceConstruct", Items(|_, node| Ok(vec![Item::Sequence(node.inputs.clone())]))),
    ("SequenceEmpty", Items(|_, _| Ok(vec![Item::Sequence(Vec::new())]))),
    ("SequenceErase", Items(erase)),
    ("SequenceInsert", Items(insert)),
    ("SequenceLength", One(|b, node| b.size(&elements(node)?.len().into()))),
    ("SequenceMap", Items(map)),
    ("SplitToSequence", Items(split)),
];

fn elements(node: &Node) -> Result<Vec<Item>> {
    match node.item(0) {
        Item::Sequence(items) => Ok(items.clone()),
        _ => Err(Error::invalid_model("input 0 must be a sequence")),
    }
}

/// The position that an input gives in a sequence of `length`, or else the last one below `limit`.
fn position(node: &Node, input: usize, length: usize, limit: usize) -> Result<usize> {
    let (length, limit) = (length as i128, limit as i128);
    let given = node.scalar(input)?.map_or(limit - 1, Scalar::to_i128);
    require!(
        (-length..limit).contains(&given),
        "the position {given} is out of range for a sequence of {length}"
    );
    Ok(if given < 0 { given + length } else { given } as usize)
}

fn at(_: &Builder, node: &Node) -> Result<Vec<Item>> {
    let mut items = elements(node)?;
    Ok(vec![items.swap_remove(position(node, 1, items.len(), items.len())?)])
}

fn erase(_: &Builder, node: &Node) -> Result<Vec<Item>> {
    let mut items = elements(node)?;
    items.remove(position(node, 1, items.len(), items.len())?);
    Ok(vec![Item::Sequence(items)])
}

fn insert(_: &Builder, node: &Node) -> Result<Vec<Item>> {
    let mut items = elements(node)?;
    node.input(1)?;
    items.insert(position(node, 2, items.len(), items.len() + 1)?, node.item(1).clone());
    Ok(vec![Item::Sequence(items)])
}

fn get_element(_: &Builder, node: &Node) -> Result<Vec<Item>> {
    require!(*node.item(0) != Item::Absent, "the optional has no element");
    Ok(vec![node.item(0).clone()])
}

fn concat(b: &Builder, node: &Node) -> Result<Value> {
    let parts = Item::Sequence(elements(node)?).values();
    require!(!parts.is_empty(), "the sequence is empty");
    match node.flag("new_axis") {
        true => b.stack(&parts, axis(node.int("axis", 0), b.rank(parts[0]) + 1)?),
        false => b.concat(&parts, node.axis(0, parts[0])?),
    }
}

fn split(b: &Builder, node: &Node) -> Result<Vec<Item>> {
    let x = node.input(0)?;
    let axis = node.axis(0, x)?;
    let lengths = match node.optional(1) {
        Some(listed) if b.rank(listed) > 0 => node.scope.sizes(listed)?,
        _ => {
            let (whole, each) =
                (b.length(x, axis)?, node.scalar(1)?.map_or(1, Scalar::to_i128) as i64);
            require!(each > 0, "cannot split into parts of length {each}");
            let count = node.scope.demand_size(&whole.ceil_div(each))?;
            if count > NODE_LIMIT {
                return Err(too_many_nodes());
            }
            let length = |part: usize| {
                if part + 1 < count || each == 1 {
                    each.into()
                } else {
                    &whole - Dim::from(part) * each
                }
            };
            (0..count).map(length).collect()
        }
    };
    let keeps_axis = node.optional(1).is_some() || node.int("keepdims", 1) != 0;
    let item = |part| if keeps_axis { Ok(part) } else { b.squeeze(part, &[axis]) }.map(Item::from);
    let parts = super::slice::split_into(b, x, axis, &lengths)?.into_iter().map(item);
    Ok(vec![Item::Sequence(parts.collect::<Result<_>>()?)])
}

fn map(_: &Builder, node: &Node) -> Result<Vec<Item>> {
    let (graph, length) = (node.graph("body")?, elements(node)?.len());
    let agrees = |input: &Item| !matches!(input, Item::Sequence(items) if items.len() != length);
    require!(node.inputs.iter().all(agrees), "the sequences differ in length");
    let mut columns = vec![Vec::new(); graph.output.len()];
    for position in 0..length {
        let inputs = node.inputs.iter().map(|input| match input {
            Item::Sequence(items) => items[position].clone(),
            other => other.clone(),
        });
        let results =
            node.call(node.scope, graph, inputs.collect(), &node.captured_in_round(position)?)?;
        columns.iter_mut().zip(results).for_each(|(column, item)| column.push(item));
    }
    Ok(columns.into_iter().map(Item::Sequence).collect())
}
