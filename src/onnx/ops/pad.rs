//! Padding and cropping.

use super::indexing::gather_axes;
use super::{Lowering::One, Node, Table};
use crate::error::require;
use crate::ir::{Builder, Dim, Range, Value};
use crate::onnx::node::axes;
use crate::onnx::size_arithmetic::is_negative;
use crate::tensor::Scalar;
use crate::{DType, Result};

pub const OPERATORS: Table = &[("CenterCropPad", One(center_crop_pad)), ("Pad", One(pad))];

type Amounts = Vec<(Dim, Dim)>;

fn pad(b: &Builder, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    let listed = node.list_value(if node.opset < 2 { "paddings" } else { "pads" }, 1)?;
    let pads = node.scope.signed_sizes(listed)?;
    let padded = listed_axes(node.list("axes", 3)?.as_deref(), b.rank(x))?;
    require!(pads.len() == 2 * padded.len(), "the pads {pads:?} do not fit {} axes", padded.len());
    let mut amounts = vec![(Dim::ZERO, Dim::ZERO); b.rank(x)];
    for (position, &axis) in padded.iter().enumerate() {
        amounts[axis] = (pads[position].clone(), pads[position + padded.len()].clone());
    }
    // An amount worked out from other sizes is far more likely to pad than to crop.
    let only_pads = node.scope.known(listed).is_some()
        && pads.iter().all(|pad| is_negative(b, pad) == Some(false));
    let (crops, amounts) = if only_pads { (Vec::new(), amounts) } else { by_sign(&amounts) };
    if node.text("mode", "constant") != "constant" {
        let x = crop(b, x, &crops)?;
        let padded =
            amounts.iter().enumerate().filter(|(_, (before, after))| *before != 0 || *after != 0);
        let sources =
            padded.map(|(axis, ends)| Ok((axis, sources(b, node, b.length(x, axis)?, ends)?)));
        return gather_axes(b, x, &sources.collect::<Result<Vec<_>>>()?);
    }
    let padded = match node.optional(2).filter(|&fill| b.ty(fill).elements() != 0) {
        Some(fill) => pad_with(b, node, x, amounts, b.reshape(fill, &[])?)?,
        None => b.pad(x, amounts, Scalar::new(node.float("value", 0.0)))?,
    };
    crop(b, padded, &crops)
}

/// Pads with a scalar that need not be constant.
pub fn pad_with(
    b: &Builder,
    node: &Node,
    x: Value,
    amounts: Amounts,
    fill: Value,
) -> Result<Value> {
    match node.scope.constant(fill)? {
        Some(fill) => b.pad(x, amounts, fill.get(0)),
        None => b.pad_with(x, amounts, fill),
    }
}

/// The listed axes, or all of them.
pub fn listed_axes(listed: Option<&[i64]>, rank: usize) -> Result<Vec<usize>> {
    listed.map_or_else(|| Ok((0..rank).collect()), |listed| axes(listed, rank))
}

/// What to crop, and what to pad.
fn by_sign(amounts: &[(Dim, Dim)]) -> (Amounts, Amounts) {
    let part = |sign: i64| {
        amounts
            .iter()
            .map(|(before, after)| ((before * sign).greatest(0), (after * sign).greatest(0)))
            .collect()
    };
    (part(-1), part(1))
}

fn crop(b: &Builder, x: Value, amounts: &[(Dim, Dim)]) -> Result<Value> {
    amounts.iter().enumerate().try_fold(x, |x, (axis, (before, after))| {
        b.slice_axis(x, axis, Range::new(before, b.length(x, axis)? - before - after))
    })
}

/// The position on an axis that each position of the padded axis repeats.
fn sources(b: &Builder, node: &Node, size: Dim, (before, after): &(Dim, Dim)) -> Result<Value> {
    let index = b.sub(b.iota(&[&size + before + after], 0), b.size(before))?;
    let last = b.size(&(&size - 1))?;
    let source = match node.text("mode", "") {
        "edge" => b.clamp(index, 0, last),
        "wrap" => b.rem(index, b.size(&size)),
        "reflect" => b.sub(last, b.abs(b.sub(b.rem(b.abs(index), b.mul(last, 2)), last))),
        _ => Err(node.unknown("mode")),
    };
    b.cast(source, if size.bounds().1 <= i32::MAX.into() { DType::I32 } else { DType::I64 })
}

fn center_crop_pad(b: &Builder, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    let (shape, targets) = (b.shape(x), node.scope.sizes(node.input(1)?)?);
    let changed = listed_axes(node.ints("axes"), shape.len())?;
    require!(
        targets.len() == changed.len(),
        "the sizes {targets:?} do not fit the axes {changed:?}"
    );
    let mut amounts = vec![(Dim::ZERO, Dim::ZERO); shape.len()];
    for (&axis, target) in changed.iter().zip(&targets) {
        let growth = target - &shape[axis];
        let before = growth.greatest(0).floor_div(2) - (-&growth).greatest(0).floor_div(2);
        amounts[axis] = (before.clone(), growth - before);
    }
    let (crops, amounts) = by_sign(&amounts);
    b.pad(crop(b, x, &crops), amounts, Scalar::new(0i64))
}
