//! Resize: a view where it repeats elements, and weighted gathers otherwise.

use super::indexing::gather_axes;
use super::pad::listed_axes;
use super::{Lowering::One, Node, Table};
use crate::error::require;
use crate::ir::{Builder, Dim, ReduceKind, Value};
use crate::tensor::Scalar;
use crate::{DType, Result};

pub const OPERATORS: Table = &[("Resize", One(resize)), ("Upsample", One(resize))];

/// Up to this many taps, over one axis or several, are separate gathers that fuse into one pass. More
/// on one axis are a reduction.
const UNROLLED_TAPS: usize = 4;

/// A position this near a half is a tie that rounding has moved: a scale such as 0.7 is not exact.
const TIE_WIDTH: f64 = 1e-6;

/// How one axis changes.
struct Stretch {
    axis: usize,
    input: Dim,
    output: Dim,
    /// `None` stands for `output / input`.
    scale: Option<f32>,
    /// Where the axis's two entries lie in `roi`.
    region: [usize; 2],
}

/// What each output along one axis is made of.
struct Taps {
    axis: usize,
    count: usize,
    /// `[outputs, count]`, as are the weights.
    indices: Value,
    weights: Option<Value>,
}

fn resize(b: &Builder, node: &Node) -> Result<Value> {
    let input = node.input(0)?;
    let mut stretches = stretches(b, node, input)?;
    let crops = coordinate_mode(node) == "tf_crop_and_resize";
    stretches.retain(|each| {
        crops || each.input != each.output || each.scale.is_some_and(|scale| scale != 1.0)
    });
    let (dtype, mode) = (b.dtype(input), node.text("mode", "nearest"));
    let mut x = input;
    let (mut outside, mut pass) = (Vec::new(), Vec::<Taps>::new());
    // The last axis goes first: its gather is the dearest, so it should see the fewest rows.
    for stretch in stretches.iter().rev() {
        let source = source_coordinates(b, node, stretch)?;
        let taps = match mode {
            "nearest" if let Some(factor) = repeats(node, stretch) => {
                x = b.repeat(x, stretch.axis, factor)?;
                None
            }
            "nearest" => Some(nearest(b, node, stretch, source)?),
            "linear" | "bilinear" | "cubic" => Some(interpolating(b, node, stretch, source)?),
            _ => return Err(node.unknown("mode")),
        };
        if pass.iter().chain(&taps).map(|taps| taps.count).product::<usize>() > UNROLLED_TAPS {
            x = resample(b, x, &std::mem::take(&mut pass))?;
        }
        pass.extend(taps);
        if crops {
            let beyond = b
                .or(b.less(source, 0), b.less(b.number(&(&stretch.input - 1), DType::F32), source));
            outside.push(b.along(beyond, stretch.axis, b.rank(x))?);
        }
    }
    let fill = node.float("extrapolation_value", 0.0);
    let x = resample(b, x, &pass)?;
    let x = if mode == "nearest" { x } else { real(b, x)? };
    let x = outside.into_iter().try_fold(x, |x, outside| b.select(outside, fill, x))?;
    b.cast(if dtype.is_float() || mode == "nearest" { x } else { b.round(x)? }, dtype)
}

fn coordinate_mode<'a>(node: &'a Node) -> &'a str {
    node.text(
        "coordinate_transformation_mode",
        if node.opset < 11 { "asymmetric" } else { "half_pixel" },
    )
}

fn stretches(b: &Builder, node: &Node, x: Value) -> Result<Vec<Stretch>> {
    let shape = b.shape(x);
    let axes = listed_axes(node.ints("axes"), shape.len())?;
    let given = |position| node.optional(position).filter(|&value| b.ty(value).elements() != 0);
    let targets: Vec<(Dim, Option<f32>)> = match given(3) {
        Some(sizes) => {
            sized(node, &node.scope.sizes(sizes)?, axes.iter().map(|&axis| &shape[axis]).collect())?
        }
        None => {
            let scales = stated_scales(node)?;
            require!(
                scales.len() == axes.len(),
                "the scales {scales:?} do not fit {} axes",
                axes.len()
            );
            let target = |(&axis, scale): (&usize, f32)| {
                Ok((scaled_size(b, node, &shape[axis], scale)?, Some(scale)))
            };
            axes.iter().zip(scales).map(target).collect::<Result<_>>()?
        }
    };
    let stretch = |(position, (output, scale)): (usize, (Dim, Option<f32>))| {
        let (axis, region) = (axes[position], [position, position + axes.len()]);
        Stretch { axis, input: shape[axis].clone(), output, scale, region }
    };
    Ok(targets.into_iter().enumerate().map(stretch).collect())
}

fn stated_scales(node: &Node) -> Result<Vec<f32>> {
    if node.opset < 7 && node.attribute("width_scale").is_some() {
        return Ok(vec![
            1.0,
            1.0,
            node.float("height_scale", 1.0) as f32,
            node.float("width_scale", 1.0) as f32,
        ]);
    }
    match node.attribute("scales") {
        Some(listed) => Ok(listed.floats.clone()),
        None => {
            let scales = node.scope.demand(node.input(if node.opset < 11 { 1 } else { 2 })?)?;
            Ok(scales.scalars().map(|scale| scale.to_f64() as f32).collect())
        }
    }
}

/// `floor(size * scale)` in f32, as ONNX's shape inference has it.
fn scaled_size(b: &Builder, node: &Node, size: &Dim, scale: f32) -> Result<Dim> {
    require!(scale > 0.0 && scale.is_finite(), "a scale must be positive, not {scale}");
    match (scale * 256.0).fract() == 0.0 {
        true => Ok((size * (scale * 256.0) as i64).floor_div(256)),
        false => node
            .scope
            .size(b.cast(b.mul(b.number(size, DType::F32), f64::from(scale)), DType::I64)?),
    }
}

fn sized(node: &Node, sizes: &[Dim], inputs: Vec<&Dim>) -> Result<Vec<(Dim, Option<f32>)>> {
    require!(sizes.len() == inputs.len(), "the sizes {sizes:?} do not fit {} axes", inputs.len());
    let pick = match node.text("keep_aspect_ratio_policy", "stretch") {
        "stretch" => return Ok(sizes.iter().map(|size| (size.clone(), None)).collect()),
        "not_larger" => f32::min,
        "not_smaller" => f32::max,
        _ => return Err(node.unknown("keep_aspect_ratio_policy")),
    };
    let fixed = |size: &Dim| node.scope.demand_size(size).map(|size| size as f32);
    let inputs = inputs.into_iter().map(fixed).collect::<Result<Vec<_>>>()?;
    let ratios = sizes.iter().zip(&inputs).map(|(size, input)| Ok(fixed(size)? / input));
    let scale = ratios.collect::<Result<Vec<_>>>()?.into_iter().reduce(pick).unwrap_or(1.0);
    Ok(inputs.iter().map(|input| (((input * scale).round() as i64).into(), Some(scale))).collect())
}

/// Where each output lies on the input's axis.
fn source_coordinates(b: &Builder, node: &Node, stretch: &Stretch) -> Result<Value> {
    let (input, output) =
        (b.number(&stretch.input, DType::F32)?, b.number(&stretch.output, DType::F32)?);
    let scale =
        stretch.scale.map_or_else(|| b.div(output, input), |scale| b.scalar(Scalar::new(scale)))?;
    let position = b.cast(b.positions(&stretch.output, 0, 1), DType::F32)?;
    let centre = b.div(b.add(position, 0.5), scale)?;
    let (last, several) = (b.sub(input, 1)?, b.less(1, output)?);
    match coordinate_mode(node) {
        "asymmetric" => b.div(position, scale),
        "half_pixel" => b.sub(centre, 0.5),
        "tf_half_pixel_for_nn" => Ok(centre),
        "pytorch_half_pixel" => b.select(several, b.sub(centre, 0.5), 0),
        "half_pixel_symmetric" => {
            let offset = b.mul(b.div(input, 2), b.sub(1, b.div(output, b.mul(scale, input))));
            // In f64, so that positions which are exactly whole or half stay so.
            let wide = |x| b.cast(x, DType::F64);
            let centre = b.div(wide(b.add(position, 0.5)), wide(Ok(scale)));
            b.cast(b.sub(b.add(wide(offset), centre), 0.5), DType::F32)
        }
        "align_corners" => b.select(several, b.div(b.mul(position, last), b.sub(output, 1)), 0),
        "tf_crop_and_resize" => {
            let [start, end] =
                stretch.region.map(|entry| b.cast(b.index(node.input(1), 0, entry), DType::F32));
            let start = start?;
            let span = b.mul(b.sub(end, start), last)?;
            let within =
                b.select(several, b.div(b.mul(position, span), b.sub(output, 1)), b.div(span, 2));
            b.add(b.mul(start, last), within)
        }
        _ => Err(node.unknown("coordinate_transformation_mode")),
    }
}

fn rounding<'a>(node: &'a Node, stretch: &Stretch) -> &'a str {
    match node.opset {
        ..11 if stretch.scale.is_some_and(|scale| scale < 1.0) => "ceil",
        ..11 => "floor",
        _ => node.text("nearest_mode", "round_prefer_floor"),
    }
}

/// How often each element is repeated, if taking the nearest does only that.
fn repeats(node: &Node, stretch: &Stretch) -> Option<i64> {
    let repeats = match coordinate_mode(node) {
        "asymmetric" | "tf_half_pixel_for_nn" => rounding(node, stretch) == "floor",
        "half_pixel" | "pytorch_half_pixel" | "half_pixel_symmetric" => {
            rounding(node, stretch).starts_with("round")
        }
        _ => false,
    };
    let factor = stretch.output.exact_div(&stretch.input)?.constant()?;
    (repeats && stretch.scale.is_none_or(|scale| scale == factor as f32)).then_some(factor)
}

fn nearest(b: &Builder, node: &Node, stretch: &Stretch, source: Value) -> Result<Taps> {
    // Adding a half would itself round, so the fraction is compared.
    let below = b.floor(source)?;
    let fraction = b.sub(source, below)?;
    let rounds_up = match rounding(node, stretch) {
        "floor" => b.less(1, fraction),
        "ceil" => b.less(0, fraction),
        "round_prefer_floor" => b.less(0.5 + TIE_WIDTH, fraction),
        "round_prefer_ceil" => b.less_equal(0.5 - TIE_WIDTH, fraction),
        _ => return Err(node.unknown("nearest_mode")),
    };
    let position = b.add(below, b.cast(rounds_up, DType::F32))?;
    let indices = b.unsqueeze(clamped_index(b, position, &stretch.input), 1)?;
    Ok(Taps { axis: stretch.axis, count: 1, indices, weights: None })
}

/// A whole number as an index into an axis, moved onto the axis if it lies outside.
pub fn clamped_index(b: &Builder, position: Value, length: &Dim) -> Result<Value> {
    b.clamp(b.cast(position, DType::I32), 0, b.number(&(length - 1), DType::I32))
}

/// Keys' cubic kernel with the parameter `a`, at a distance that is not negative.
pub fn cubic_weight(b: &Builder, distance: Value, a: f64) -> Result<Value> {
    let d = distance;
    let near = b.add(b.mul(b.mul(b.sub(b.mul(d, a + 2.0), a + 3.0), d), d), 1);
    let far = b.mul(b.sub(b.mul(b.add(b.mul(b.sub(d, 5), d), 8), d), 4), a);
    b.select(b.less_equal(d, 1), near, b.select(b.less(d, 2), far, 0))
}

fn interpolating(b: &Builder, node: &Node, stretch: &Stretch, source: Value) -> Result<Taps> {
    let (axis, cubic) = (stretch.axis, node.text("mode", "") == "cubic");
    let fixed = |size| node.scope.demand_size(size).map(|size| size.max(1) as f32);
    // Antialiasing widens the kernel by as much as the axis shrinks.
    let shrink = match (node.flag("antialias"), stretch.scale) {
        (false, _) => 1.0,
        (true, Some(scale)) => f64::from(scale.min(1.0)),
        (true, None) => f64::from((fixed(&stretch.output)? / fixed(&stretch.input)?).min(1.0)),
    };
    let radius = (if cubic { 2.0 } else { 1.0 } / shrink).ceil() as u32 as usize;
    let source = b.unsqueeze(source, 1)?;
    let offsets =
        b.cast(b.sub(b.positions(&(2 * radius).into(), 1, 2), radius as i64 - 1), DType::F32);
    let taps = b.add(b.floor(source), offsets)?;
    let distance = b.mul(b.abs(b.sub(taps, source)), shrink)?;
    let mut weights = match cubic {
        true => cubic_weight(b, distance, node.float("cubic_coeff_a", -0.75))?,
        false => b.max(b.sub(1, distance), 0)?,
    };
    let indices = clamped_index(b, taps, &stretch.input)?;
    if node.flag("exclude_outside") {
        weights = b.select(b.equal(b.cast(indices, DType::F32), taps), weights, 0)?;
    }
    if node.flag("exclude_outside") || shrink < 1.0 {
        weights = b.div(weights, b.reduce(ReduceKind::Sum, weights, &[1]))?;
    }
    Ok(Taps { axis, count: 2 * radius, indices, weights: Some(weights) })
}

/// One pass over the image, for these axes.
fn resample(b: &Builder, x: Value, axes: &[Taps]) -> Result<Value> {
    match *axes {
        [Taps { axis, count, indices, weights: Some(weights) }] if count > UNROLLED_TAPS => {
            let terms = weighted(b, b.gather(x, axis, &[indices])?, weights, axis);
            b.squeeze(b.reduce(ReduceKind::Sum, terms, &[axis + 1]), &[axis + 1])
        }
        _ => sum_of_taps(b, x, axes, &[]),
    }
}

/// Sums over the taps of `axes`, with those of other axes already `chosen`.
fn sum_of_taps(b: &Builder, x: Value, axes: &[Taps], chosen: &[(usize, Value)]) -> Result<Value> {
    let Some((&Taps { axis, count, indices, weights }, rest)) = axes.split_last() else {
        return gather_axes(b, x, chosen);
    };
    let tap = |tap: usize| {
        let picked =
            sum_of_taps(b, x, rest, &[chosen, &[(axis, b.index(indices, 1, tap)?)]].concat())?;
        weights.map_or(Ok(picked), |weights| weighted(b, picked, b.index(weights, 1, tap)?, axis))
    };
    (1..count).fold(tap(0), |sum, each| b.add(sum, tap(each)))
}

fn weighted(b: &Builder, x: Value, weights: Value, axis: usize) -> Result<Value> {
    let x = real(b, x)?;
    b.mul(x, b.along(b.cast(weights, b.dtype(x)), axis, b.rank(x)))
}

/// The type in which taps are summed. They are widened after they are gathered, which saves a pass.
fn real(b: &Builder, x: Value) -> Result<Value> {
    if b.dtype(x) == DType::F64 { Ok(x) } else { b.cast(x, DType::F32) }
}
