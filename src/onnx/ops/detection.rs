//! The operators of object detectors: boxes and regions of interest.

use super::sampling::{Taps, linear_taps, weighted_terms};
use super::{Lowering::One, Node, Table};
use crate::error::require;
use crate::ir::ReduceKind::{Max, Sum};
use crate::ir::{Builder, Dim, Op, ScalarOp, Value};
use crate::tensor::Scalar;
use crate::{DType, Result};

pub const OPERATORS: Table = &[
    ("MaxRoiPool", One(max_roi_pool)),
    ("NonMaxSuppression", One(non_max_suppression)),
    ("RoiAlign", One(roi_align)),
];

fn non_max_suppression(b: &Builder, node: &Node) -> Result<Value> {
    let [boxes, scores] = node.first()?;
    let (_, [images, _, length]): ([_; 3], _) = (node.dims(boxes)?, node.dims(scores)?);
    let given = |position| {
        node.optional(position).filter(|&x| b.ty(x).elements() != 0).map(|x| b.reshape(x, &[]))
    };
    let mut ranks = b.neg(b.cast(scores, DType::F32))?;
    if let Some(least) = given(4) {
        ranks = b.select(b.less(least, scores), ranks, f64::NAN)?;
    }
    let overlap = b.cast(given(3).unwrap_or_else(|| b.zeros(DType::F32, &[])), DType::F32)?;
    let boxes = b.conform(b.cast(boxes, DType::F32), &[images, length.clone(), 4.into()]);
    let [first, second] = b.chunks(boxes, 2)?;
    let corners = match node.flag("center_point_box") {
        true => [b.sub(first, b.div(second, 2))?, b.add(first, b.div(second, 2))?],
        false => [b.min(first, second)?, b.max(first, second)?],
    };
    let most = given(2).unwrap_or_else(|| b.size(&Dim::ZERO));
    let count = node.scope.size(b.clamp(most, 0, b.size(&length))?)?;
    let picks = b.instruction(Op::Suppress { count }, &[b.concat(&corners, 2)?, ranks, overlap])?;
    let found = node.scope.nonzero(b.less_equal(0, picks)?)?;
    let [image, class, turn] =
        [b.index(found, 0, 0)?, b.index(found, 0, 1)?, b.index(found, 0, 2)?];
    b.stack(&[image, class, b.gather(picks, 0, &[image, class, turn])?], 1)
}

/// The greatest of some counts, as a size of at least 1.
fn greatest_count(b: &Builder, node: &Node, counts: Value) -> Result<Dim> {
    let greatest = b.reduce(Max, b.flatten(b.cast(counts, DType::I64)), &[0]);
    node.scope.size(b.max(greatest, 1)?)
}

/// Samples are `[region, channel, row, column, sample row, sample column]`.
fn roi_align(b: &Builder, node: &Node) -> Result<Value> {
    let [x, regions, images] = node.first()?;
    let [_, channels, height, width] = node.dims(x)?;
    let default_mode = if node.opset < 16 { "output_half_pixel" } else { "half_pixel" };
    let centred = node.text("coordinate_transformation_mode", default_mode) == "half_pixel";
    let corners = b.mul(b.widen(regions), node.float("spatial_scale", 1.0));
    let corners = b.sub(corners, if centred { 0.5 } else { 0.0 })?;
    let dtype = b.dtype(corners);
    let mut taps: Vec<Taps> = Vec::new();
    let (mut used, mut count) =
        (b.scalar(Scalar::from_i128(DType::Bool, 1))?, b.number(&Dim::ONE, dtype)?);
    for (axis, (name, size)) in
        [("output_height", height), ("output_width", width)].into_iter().enumerate()
    {
        let (bins, size) = (node.count(name, Some(1))?, b.number(&size, dtype)?);
        let corner = |column: usize| b.along(b.index(corners, 1, column), 0, 6);
        let extent = b.sub(corner(3 - axis), corner(1 - axis));
        let bin = b.div(if centred { extent } else { b.max(extent, 1) }, bins as f64)?;
        let (samples, most) = match node.int("sampling_ratio", 0) {
            fixed @ 1.. => (b.number(&fixed.into(), dtype)?, fixed.into()),
            _ => (b.ceil(bin)?, greatest_count(b, node, b.ceil(bin)?)?),
        };
        let sample = b.cast(b.positions(&most, 4 + axis, 6), dtype)?;
        let start = b.add(
            corner(1 - axis),
            b.mul(b.cast(b.positions(&bins.into(), 2 + axis, 6), dtype), bin),
        );
        let coordinate = b.add(start, b.div(b.mul(b.add(sample, 0.5), bin), b.max(samples, 1)))?;
        let near = b.and(b.less_equal(-1, coordinate), b.less_equal(coordinate, size));
        taps.push(linear_taps(b, b.select(near, b.clamp(coordinate, 0, b.sub(size, 1)), -2)?)?);
        (used, count) = (b.and(used, b.less(sample, samples))?, b.mul(count, b.max(samples, 1))?);
    }
    let terms =
        weighted_terms(b, x, &[b.along(images, 0, 6)?, b.positions(&channels, 1, 6)?], &taps)?;
    let combined = |op| super::elementwise::fold(b, terms.clone(), op);
    let pooled = match node.text("mode", "avg") {
        "avg" => {
            b.div(b.reduce(Sum, b.select(used, combined(ScalarOp::Add), 0), &[4, 5]), count)?
        }
        "max" => {
            zero_if_empty(b, b.select(used, combined(ScalarOp::Max), f64::NEG_INFINITY)?, used)?
        }
        _ => return Err(node.unknown("mode")),
    };
    b.cast(b.squeeze(pooled, &[4, 5]), b.dtype(x))
}

/// The greatest sample of each bin, or zero where none is used.
fn zero_if_empty(b: &Builder, samples: Value, used: Value) -> Result<Value> {
    let used = b.broadcast(used, &b.shape(samples));
    b.select(b.reduce(Max, used, &[4, 5]), b.reduce(Max, samples, &[4, 5]), 0)
}

fn max_roi_pool(b: &Builder, node: &Node) -> Result<Value> {
    let [x, regions] = node.first()?;
    let ([_, channels, height, width], bins) = (node.dims(x)?, node.counts("pooled_shape", 2)?);
    require!(
        b.length(regions, 1)? == 5,
        "each region must be an image's index and four coordinates"
    );
    let column = |column: usize| b.along(b.cast(b.index(regions, 1, column), DType::F32), 0, 6);
    let corner =
        |position| b.floor(b.add(b.mul(column(position), node.float("spatial_scale", 1.0)), 0.5));
    let mut indices = vec![b.cast(column(0), DType::I64)?, b.positions(&channels, 1, 6)?];
    let mut used = b.scalar(Scalar::from_i128(DType::Bool, 1))?;
    for (axis, size) in [height, width].iter().enumerate() {
        let extent = b.max(b.add(b.sub(corner(4 - axis), corner(2 - axis)), 1), 1);
        let (step, bin) = (
            b.div(extent, bins[axis] as f64)?,
            b.cast(b.positions(&bins[axis].into(), 2 + axis, 6), DType::F32)?,
        );
        let edge =
            |offset| b.clamp(b.cast(b.add(offset, corner(2 - axis)), DType::I64), 0, b.size(size));
        let (start, end) =
            (edge(b.floor(b.mul(bin, step)))?, edge(b.ceil(b.mul(b.add(bin, 1), step)))?);
        let position =
            b.add(start, b.positions(&greatest_count(b, node, b.sub(end, start)?)?, 4 + axis, 6))?;
        used = b.and(used, b.less(position, end))?;
        indices.push(b.min(position, b.size(&(size - 1)))?);
    }
    b.squeeze(
        zero_if_empty(b, b.select(used, b.gather(x, 0, &indices), f64::NEG_INFINITY)?, used),
        &[4, 5],
    )
}
