//! Operators that give the same elements another shape or order.

use super::Lowering::{Items, One};
use super::{Node, Table};
use crate::error::require;
use crate::ir::{Builder, Dim, ReduceKind, Shape, Value, broadcast_shapes};
use crate::onnx::node::{axes, axis};
use crate::onnx::size_arithmetic::is_negative;
use crate::{DType, Result};

pub const OPERATORS: Table = &[
    ("Concat", One(concat)),
    ("DepthToSpace", One(depth_to_space)),
    ("Expand", One(expand)),
    ("Flatten", One(flatten)),
    ("Identity", Items(|_, node| Ok(vec![node.item(0).clone()]))),
    ("Reshape", One(reshape)),
    ("SpaceToDepth", One(space_to_depth)),
    ("Squeeze", One(squeeze)),
    ("Tile", One(tile)),
    ("Transpose", One(transpose)),
    ("Unsqueeze", One(unsqueeze)),
];

fn concat(b: &Builder, node: &Node) -> Result<Value> {
    let mut parts = node.all()?;
    // Exporters write an empty vector for "nothing yet", whatever the rank of the rest.
    if parts.iter().any(|&part| b.rank(part) > 1) {
        parts.retain(|&part| b.shape(part) != [Dim::ZERO]);
    }
    b.concat(&parts, node.axis(1, parts[0])?)
}

fn expand(b: &Builder, node: &Node) -> Result<Value> {
    let (x, requested) = (node.input(0)?, node.scope.sizes(node.input(1)?)?);
    let shape = broadcast_shapes(&requested, &b.shape(x))?;
    let mut pairs =
        requested.iter().rev().zip(shape.iter().rev()).filter(|(asked, _)| **asked != 1);
    pairs.try_for_each(|(asked, size)| b.assume_equal(asked, size))?;
    b.broadcast(x, &shape)
}

fn flatten(b: &Builder, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    let shape = b.shape(x);
    let split = match node.int("axis", 1) {
        all if all == shape.len() as i64 => shape.len(),
        other => axis(other, shape.len())?,
    };
    b.reshape(x, &[Dim::product(&shape[..split]), Dim::product(&shape[split..])])
}

fn reshape(b: &Builder, node: &Node) -> Result<Value> {
    let (x, request) = (node.input(0)?, node.list_value("shape", 1)?);
    let (own, copies_zero) = (b.shape(x), !node.flag("allowzero"));
    let known = node.scope.elements(request).unwrap_or_default();
    let requested = match known.iter().all(Option::is_some) {
        true => node.scope.signed_sizes(request)?,
        false if node.scope.import.exact => crate::ir::shape(node.scope.demand_integers(request)?),
        false => return b.reshape(x, &shape_at_run_time(b, node, request, &known)?),
    };
    let negative: Vec<_> = requested.iter().filter(|size| size.bounds().1 < 0).collect();
    require!(
        negative.is_empty() || negative == [&Dim::from(-1)],
        "{requested:?} may have one -1, and no other negative size"
    );
    let mut shape = requested.clone();
    for (axis, size) in shape.iter_mut().enumerate() {
        if *size == 0 && copies_zero {
            *size = b.length(x, axis)?;
        } else if size.constant().is_none() && own.get(axis) != Some(size) {
            require!(is_negative(b, size) == Some(false), "the size {size} must not be negative");
        }
    }
    if copies_zero {
        assume_no_zero_copies(b, &own, &shape)?;
    }
    if let Some(free) = shape.iter().position(|size| *size == -1) {
        shape[free] = Dim::ONE;
        let rest = Dim::product(&shape);
        let total = Dim::product(&own);
        shape[free] =
            if rest == 0 { free_size_of_empty(&own, &shape) } else { total.floor_div(&rest) };
        let fits = !total.differs_from(&Dim::product(&shape));
        require!(fits, "cannot reshape {own:?} to {requested:?}");
    }
    b.reshape(x, &shape)
}

/// A symbolic size that comes to 0 copies the input's size too. Where that changes the result, the
/// assumption fails and a variant does it. Where it would be an error, the 0 stays, as exporters mean.
fn assume_no_zero_copies(b: &Builder, own: &[Dim], shape: &[Dim]) -> Result<()> {
    let is_zero = |size: &Dim| Dim::ONE - size.least(1);
    let copied = |(axis, size): (usize, &Dim)| match own.get(axis) {
        Some(own) if size.constant().is_none() && size != own => is_zero(size) * own,
        _ => Dim::ZERO,
    };
    let copies: Vec<_> = shape.iter().enumerate().map(copied).collect();
    let mut change = copies.iter().fold(Dim::ZERO, |sum, copy| sum + copy);
    if change != 0 && !shape.contains(&Dim::from(-1)) {
        // Only an empty input fits both readings. With any other, the reshape's own check fails.
        let read = shape.iter().zip(&copies).map(|(size, copy)| size + copy);
        change = change * read.fold(Dim::ZERO, |zeros, size| zeros + is_zero(&size));
    }
    b.assume_equal(&change, &Dim::ZERO)
}

/// With no elements any size would do for -1, so the other sizes' ratio decides.
fn free_size_of_empty(own: &[Dim], shape: &[Dim]) -> Dim {
    let product = |shape: &[Dim]| Dim::product(shape.iter().filter(|size| **size != 0));
    product(own).floor_div(product(shape))
}

/// Resolves 0 and -1 in the program, and binds the sizes that are not known.
fn shape_at_run_time(
    b: &Builder,
    node: &Node,
    request: Value,
    known: &[Option<Dim>],
) -> Result<Shape> {
    let mut own = b.shape(node.input(0)?);
    let total = b.size(&Dim::product(&own))?;
    own.resize(known.len(), Dim::ZERO);
    let mut sizes = b.flatten(b.cast(request, DType::I64))?;
    if !node.flag("allowzero") {
        sizes = b.select(b.equal(sizes, 0), node.scope.vector(&own), sizes)?;
    }
    let rest = b.reduce(ReduceKind::Product, b.abs(sizes), &[0]);
    node.scope.sizes(b.select(b.equal(sizes, -1), b.div(total, rest), sizes)?).map(|bound| {
        let plain = |known: &Option<Dim>| known.clone().filter(|size| size.bounds().0 > 0);
        bound.into_iter().zip(known).map(|(bound, known)| plain(known).unwrap_or(bound)).collect()
    })
}

fn squeeze(b: &Builder, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    if let Some(listed) = node.list("axes", 1)?.filter(|listed| !listed.is_empty()) {
        return b.squeeze(x, &axes(&listed, b.rank(x))?);
    }
    let mut kept = b.shape(x);
    kept.retain(|size| *size != 1);
    for size in kept.iter().filter(|size| !size.differs_from(&Dim::ONE)) {
        let distance = (size - 1).greatest(Dim::ONE - size);
        b.assume_equal(&distance.least(1), &Dim::ONE)?;
    }
    b.reshape(x, &kept)
}

fn unsqueeze(b: &Builder, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    let listed = node.scope.demand_integers(node.list_value("axes", 1)?)?;
    let mut added = axes(&listed, b.rank(x) + listed.len())?;
    added.sort_unstable();
    require!(added.is_sorted_by(|a, b| a < b), "the axes {listed:?} repeat");
    let mut shape = b.shape(x);
    added.into_iter().for_each(|axis| shape.insert(axis, Dim::ONE));
    b.reshape(x, &shape)
}

fn transpose(b: &Builder, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    match node.ints("perm").filter(|listed| !listed.is_empty()) {
        Some(listed) => b.permute(x, &axes(listed, b.rank(x))?),
        None => b.permute(x, &Vec::from_iter((0..b.rank(x)).rev())),
    }
}

fn tile(b: &Builder, node: &Node) -> Result<Value> {
    let mut x = node.input(0)?;
    let mut counts = node.scope.sizes(b.cast(node.input(1), DType::I64)?)?;
    if let (Some(only), [count]) = (node.scalar(2)?, &counts[..]) {
        let only = axis(only.to_i128() as i64, b.rank(x))?;
        counts = (0..b.rank(x))
            .map(|axis| if axis == only { count.clone() } else { Dim::ONE })
            .collect();
    }
    require!(
        counts.len() == b.rank(x),
        "{counts:?} are not repeats for each axis of {:?}",
        b.shape(x)
    );
    for (axis, count) in counts.iter().enumerate().filter(|(_, count)| **count != 1) {
        x = b.merge(b.repeat(b.unsqueeze(x, axis), axis, count), axis..axis + 2)?;
    }
    Ok(x)
}

/// Whether the channel varies slowest within the depth (`CRD`), not fastest (`DCR`).
fn channel_first(node: &Node) -> Result<bool> {
    match node.text("mode", "DCR") {
        "DCR" => Ok(false),
        "CRD" => Ok(true),
        _ => Err(node.unknown("mode")),
    }
}

fn depth_to_space(b: &Builder, node: &Node) -> Result<Value> {
    let (x, block) = (node.input(0)?, Dim::from(node.count("blocksize", None)?));
    let [n, depth, h, w] = node.dims(x)?;
    let c = depth.floor_div(&block * &block);
    let (parts, order) = match channel_first(node)? {
        true => ([c.clone(), block.clone(), block.clone()], [0, 1, 4, 2, 5, 3]),
        false => ([block.clone(), block.clone(), c.clone()], [0, 3, 4, 1, 5, 2]),
    };
    b.reshape(b.permute(b.regroup(x, 1..2, &parts), &order), &[n, c, h * &block, w * &block])
}

fn space_to_depth(b: &Builder, node: &Node) -> Result<Value> {
    let (x, block) = (node.input(0)?, Dim::from(node.count("blocksize", None)?));
    let [_, _, h, w] = node.dims(x)?;
    let blocks =
        b.regroup(x, 2..4, &[h.floor_div(&block), block.clone(), w.floor_div(&block), block]);
    let order = if channel_first(node)? { [0, 1, 3, 5, 2, 4] } else { [0, 3, 5, 1, 2, 4] };
    b.merge(b.permute(blocks, &order), 1..4)
}
