//! Operators that read an image at computed coordinates.

use super::convolution::with_channel_bias;
use super::pooling::tap_positions;
use super::resize::{clamped_index, cubic_weight};
use super::window::{spatial, stated_sliding};
use super::{Lowering::One, Node, Table};
use crate::error::require;
use crate::ir::{Builder, Dim, ReduceKind, Value, row_major_strides};
use crate::{DType, Result};

pub const OPERATORS: Table = &[
    ("AffineGrid", One(affine_grid)),
    ("Col2Im", One(col2im)),
    ("DeformConv", One(deform_conv)),
    ("GridSample", One(grid_sample)),
    ("com.microsoft.GridSample", One(grid_sample)),
];

/// The positions along one axis that a sample is made of, each with its weight.
pub type Taps = Vec<(Value, Value)>;

pub fn linear_taps(b: &Builder, coordinate: Value) -> Result<Taps> {
    let below = b.floor(coordinate)?;
    let fraction = b.sub(coordinate, below)?;
    Ok(vec![(below, b.sub(1, fraction)?), (b.add(below, 1)?, fraction)])
}

/// One weighted term for each combination of taps. `leading` indexes the axes before the sampled
/// ones, and taps outside the image count as zero.
pub fn weighted_terms(
    b: &Builder,
    image: Value,
    leading: &[Value],
    taps: &[Taps],
) -> Result<Vec<Value>> {
    let dtype = b.dtype(image).arithmetic();
    let one = b.number(&Dim::ONE, dtype)?;
    let mut terms = vec![(leading.to_vec(), one, b.cast(one, DType::Bool)?)];
    require!(taps.len() <= 5, "cannot sample in more than 5 dimensions");
    for (axis, choices) in taps.iter().enumerate() {
        let length = b.length(image, leading.len() + axis)?;
        for (indices, product, all_inside) in std::mem::take(&mut terms) {
            for &(position, weight) in choices {
                let index = clamped_index(b, position, &length)?;
                let inside =
                    b.and(all_inside, b.equal(b.cast(index, b.dtype(position)), position))?;
                terms.push((
                    [&indices[..], &[index]].concat(),
                    b.mul(product, b.cast(weight, dtype))?,
                    inside,
                ));
            }
        }
    }
    let term = |(indices, weight, inside): (Vec<Value>, Value, Value)| {
        b.select(inside, b.mul(b.widen(b.gather(image, 0, &indices)), weight), 0)
    };
    terms.into_iter().map(term).collect()
}

fn sample(b: &Builder, image: Value, leading: &[Value], taps: &[Taps]) -> Result<Value> {
    let terms = weighted_terms(b, image, leading, taps)?;
    super::elementwise::fold(b, terms, crate::ir::ScalarOp::Add)
}

fn grid_sample(b: &Builder, node: &Node) -> Result<Value> {
    let [x, grid] = node.first()?;
    let (shape, rank, corners) = (b.shape(x), b.rank(x), node.flag("align_corners"));
    require!(b.rank(grid) == rank, "the grid {:?} does not fit the input {shape:?}", b.shape(grid));
    let taps = |(axis, size): (usize, &Dim)| {
        let unit = b.unsqueeze(b.widen(b.index(grid, rank - 1, rank - 3 - axis)), 1)?;
        let size = b.number(size, b.dtype(unit))?;
        let last = b.sub(size, 1)?;
        let coordinate = match corners {
            true => b.mul(b.div(b.add(unit, 1), 2), last)?,
            false => b.div(b.sub(b.mul(b.add(unit, 1), size), 1), 2)?,
        };
        let padded = |position: Value| match node.text("padding_mode", "zeros") {
            "zeros" => Ok(position),
            "border" => b.clamp(position, 0, last),
            "reflection" => {
                let (margin, span) = if corners { (0.0, b.max(last, 1)?) } else { (0.5, size) };
                let within = b.rem(b.abs(b.add(position, margin)), b.mul(span, 2));
                b.clamp(b.sub(b.sub(span, b.abs(b.sub(within, span))), margin), 0, last)
            }
            _ => Err(node.unknown("padding_mode")),
        };
        let taps = match node.text("mode", "linear") {
            "nearest" => vec![(b.round(coordinate)?, b.number(&Dim::ONE, b.dtype(unit))?)],
            "linear" | "bilinear" => linear_taps(b, coordinate)?,
            "cubic" | "bicubic" => cubic_taps(b, coordinate)?,
            _ => return Err(node.unknown("mode")),
        };
        taps.into_iter().map(|(position, weight)| Ok((padded(position)?, weight))).collect()
    };
    let taps = spatial(&shape)?.iter().enumerate().map(taps).collect::<Result<Vec<Taps>>>()?;
    let leading = [b.positions(&shape[0], 0, rank)?, b.positions(&shape[1], 1, rank)?];
    let image = super::elementwise::real(b, x)?;
    b.cast(sample(b, image, &leading, &taps), b.dtype(x))
}

fn cubic_taps(b: &Builder, coordinate: Value) -> Result<Taps> {
    let tap = |offset: i32| {
        let position = b.add(b.floor(coordinate), offset)?;
        Ok((position, cubic_weight(b, b.abs(b.sub(position, coordinate))?, -0.75)?))
    };
    (-1..=2).map(tap).collect()
}

fn affine_grid(b: &Builder, node: &Node) -> Result<Value> {
    let theta = b.widen(node.input(0))?;
    let sizes = node.scope.sizes(node.input(1)?)?;
    let (sizes, dtype) = (spatial(&sizes)?, b.dtype(theta));
    let rank = sizes.len();
    let [batch, rows, _] = node.dims(theta)?;
    let spread = [vec![batch], vec![Dim::ONE; rank], vec![rows]].concat();
    let column = |position: usize| b.reshape(b.index(theta, 2, position), &spread);
    let grid = sizes.iter().enumerate().try_fold(column(rank)?, |grid, (axis, size)| {
        let twice = b.mul(b.cast(b.positions(size, axis + 1, rank + 2), dtype), 2);
        let unit = match node.flag("align_corners") {
            true => b.div(twice, b.number(&(size - 1).greatest(1), dtype)),
            false => b.div(b.add(twice, 1), b.number(size, dtype)),
        };
        b.add(grid, b.mul(b.sub(unit, 1), column(rank - 1 - axis)))
    });
    b.cast(grid, b.dtype(node.input(0)?))
}

/// For each axis, the position `[taps, outputs]` that each tap of each window reads, flattened over all axes.
fn window_coordinates(
    b: &Builder,
    node: &Node,
    image: &[Dim],
    window: &[Dim],
) -> Result<(Vec<Value>, Vec<Dim>)> {
    let rank = image.len();
    require!(window.len() == rank, "the window {window:?} does not fit the spatial axes {image:?}");
    let sliding = stated_sliding(node, rank)?;
    let outputs: Vec<_> =
        (0..rank).map(|axis| sliding[axis].positions(&image[axis], &window[axis])).collect();
    let coordinate = |axis: usize| {
        let mut shape = vec![Dim::ONE; 2 * rank];
        (shape[axis], shape[rank + axis]) = (window[axis].clone(), outputs[axis].clone());
        let taps = b.reshape(
            b.transpose(tap_positions(b, &sliding[axis], &outputs[axis], &window[axis])),
            &shape,
        );
        b.reshape(
            b.broadcast(taps, &[window, &outputs].concat()),
            &[Dim::product(window), Dim::product(&outputs)],
        )
    };
    Ok(((0..rank).map(coordinate).collect::<Result<_>>()?, outputs))
}

fn deform_conv(b: &Builder, node: &Node) -> Result<Value> {
    let [x, w, offsets] = node.first()?;
    let (shape, filters) = (b.shape(x), b.shape(w));
    let (coordinates, outputs) = window_coordinates(b, node, spatial(&shape)?, spatial(&filters)?)?;
    let (groups, offset_groups) =
        (node.count("group", Some(1))?, node.count("offset_group", Some(1))?);
    // Samples are [n, offset group, channel, tap, output].
    let (taps, places) = (Dim::product(&filters[2..]), Dim::product(&outputs));
    let layout = |x: Value, count: usize| {
        b.reshape(
            b.widen(x),
            &[
                shape[0].clone(),
                offset_groups.into(),
                Dim::ONE,
                taps.clone(),
                count.into(),
                places.clone(),
            ],
        )
    };
    let moved = coordinates.iter().enumerate().map(|(axis, &base)| {
        let offset = b.index(layout(offsets, outputs.len()), 4, axis)?;
        linear_taps(b, b.add(offset, b.cast(base, b.dtype(offset)))?)
    });
    let channels = b.along(b.split_axis(b.positions(&shape[1], 0, 1), 0, offset_groups), 1, 5)?;
    let mut columns = sample(
        b,
        x,
        &[b.positions(&shape[0], 0, 5)?, channels],
        &moved.collect::<Result<Vec<_>>>()?,
    )?;
    if let Some(mask) = node.optional(4) {
        columns = b.mul(columns, b.index(layout(mask, 1), 4, 0))?;
    }
    let columns = b.split_axis(b.merge(b.cast(columns, b.dtype(x)), 1..4), 1, groups);
    let y = b.matmul(b.split_axis(b.merge(w, 1..filters.len()), 0, groups), columns);
    with_channel_bias(b, b.regroup(b.merge(y, 1..3), 2..3, &outputs)?, node.optional(3))
}

fn col2im(b: &Builder, node: &Node) -> Result<Value> {
    let [x, image, window] = node.first()?;
    let (image, window) = (node.scope.sizes(image)?, node.scope.sizes(window)?);
    let ([batch, depth, places], area) = (node.dims(x)?, Dim::product(&image));
    let (taps, strides) = (Dim::product(&window), row_major_strides(&image));
    let columns = b.reshape(x, &[batch.clone(), depth.floor_div(&taps), taps.clone(), places])?;
    let coordinates = window_coordinates(b, node, &image, &window)?.0;
    // What falls on the padding is sent to a spare element after the image.
    let mut target = b.size(&Dim::ZERO)?;
    for ((coordinate, size), stride) in coordinates.into_iter().zip(&image).zip(&strides) {
        let inside = b.and(b.less_equal(0, coordinate), b.less(coordinate, b.size(size)));
        target =
            b.add(target, b.select(inside, b.mul(coordinate, b.size(stride)), b.size(&area)))?;
    }
    let empty = b.zeros(b.dtype(x), &[batch, depth.floor_div(taps), &area + 1])?;
    let target = b.min(target, b.size(&area))?;
    let sums = super::indexing::scatter(b, empty, 2, &[target], columns, Some(ReduceKind::Sum));
    b.regroup(b.narrow(sums, 2, 0, area), 2..3, &image)
}
