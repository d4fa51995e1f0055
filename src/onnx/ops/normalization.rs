//! Normalisations. Their statistics are in f32 or wider, whatever the input's type.

use super::Lowering::{Many, One};
use super::activation::{plus, swish};
use super::pooling::image_axes;
use super::quantize::{Quantization, zero_point};
use super::reduction::sum_of_squares;
use super::{Node, Table};
use crate::ir::{Builder, IntoValue, Op, ReduceKind, Sliding, Value};
use crate::onnx::node::axes;
use crate::{DType, Error, Result};

pub const OPERATORS: Table = &[
    ("BatchNormalization", Many(batch_norm)),
    ("GroupNormalization", One(group_norm)),
    ("InstanceNormalization", One(instance_norm)),
    ("LRN", One(local_response_norm)),
    ("LayerNormalization", Many(layer_norm)),
    ("LpNormalization", One(lp_norm)),
    ("MeanVarianceNormalization", One(mean_variance_norm)),
    ("RMSNormalization", Many(rms_norm)),
    ("SimplifiedLayerNormalization", Many(rms_norm)),
    (
        "com.microsoft.BiasAdd",
        One(|b, node| b.add(b.add(node.input(0), node.input(1)), node.input(2))),
    ),
    ("com.microsoft.EmbedLayerNormalization", Many(embed_layer_norm)),
    ("com.microsoft.GroupNorm", One(|b, node| contrib_group_norm(b, node, node.input(0)?))),
    ("com.microsoft.QEmbedLayerNormalization", Many(quantized_embed_layer_norm)),
    ("com.microsoft.SimplifiedLayerNormalization", Many(rms_norm)),
    ("com.microsoft.SkipGroupNorm", Many(skip_group_norm)),
    ("com.microsoft.SkipLayerNormalization", Many(|b, node| skip_norm(b, node, true))),
    ("com.microsoft.SkipSimplifiedLayerNormalization", Many(|b, node| skip_norm(b, node, false))),
];

/// A tensor scaled to unit variance, with its statistics, all widened.
struct Normalized {
    value: Value,
    mean: Value,
    variance: Value,
    inverse_deviation: Value,
}

/// Unless `centred`, the mean is taken to be zero.
fn normalize(
    b: &Builder,
    x: Value,
    axes: &[usize],
    epsilon: f64,
    centred: bool,
) -> Result<Normalized> {
    let x = b.widen(x)?;
    let mean = if centred { b.mean(x, axes)? } else { b.zeros(b.dtype(x), &[])? };
    let offset = if centred { b.sub(x, mean)? } else { x };
    let variance = b.mean(b.mul(offset, offset), axes)?;
    let inverse_deviation = b.div(1.0, b.sqrt(b.add(variance, epsilon)))?;
    Ok(Normalized { value: b.mul(offset, inverse_deviation)?, mean, variance, inverse_deviation })
}

/// `x * scale + bias`, rounded once, to `dtype`.
fn affine(
    b: &Builder,
    x: Value,
    scale: impl IntoValue,
    bias: Option<Value>,
    dtype: DType,
) -> Result<Value> {
    b.cast(plus(b, b.mul(x, b.cast(scale, b.dtype(x))), bias), dtype)
}

fn epsilon(node: &Node) -> f64 {
    node.float("epsilon", 1e-5)
}

fn trailing_axes(b: &Builder, node: &Node, x: Value) -> Result<Vec<usize>> {
    Ok((node.axis(-1, x)?..b.rank(x)).collect())
}

fn layer_norm(b: &Builder, node: &Node) -> Result<Vec<Value>> {
    let [x, scale] = node.first()?;
    let norm = normalize(b, x, &trailing_axes(b, node, x)?, epsilon(node), true)?;
    let stash = node.dtype("stash_type", DType::F32)?;
    let y = affine(b, norm.value, scale, node.optional(2), b.dtype(x))?;
    Ok(vec![y, b.cast(norm.mean, stash)?, b.cast(norm.inverse_deviation, stash)?])
}

fn rms_norm(b: &Builder, node: &Node) -> Result<Vec<Value>> {
    let [x, scale] = node.first()?;
    let norm = normalize(b, x, &trailing_axes(b, node, x)?, epsilon(node), false)?;
    Ok(vec![affine(b, norm.value, scale, None, b.dtype(scale))?, norm.inverse_deviation])
}

fn skip_norm(b: &Builder, node: &Node, centred: bool) -> Result<Vec<Value>> {
    let [x, skip, scale] = node.first()?;
    let (shift, bias) =
        if centred { (node.optional(3), node.optional(4)) } else { (None, node.optional(3)) };
    let sum = plus(b, b.add(b.widen(x), b.widen(skip)), bias)?;
    let norm =
        normalize(b, sum, &trailing_axes(b, node, x)?, node.float("epsilon", 1e-12), centred)?;
    let y = affine(b, norm.value, scale, shift, b.dtype(x))?;
    Ok(vec![y, norm.mean, norm.inverse_deviation, b.cast(sum, b.dtype(x))?])
}

fn embed_layer_norm(b: &Builder, node: &Node) -> Result<Vec<Value>> {
    embed_and_normalize(b, node, node.optional(8), &|_, stored| Ok(stored))
}

/// Inputs 2 to 6 are codes. Their scales start at input 8, and their zero points at 13.
fn quantized_embed_layer_norm(b: &Builder, node: &Node) -> Result<Vec<Value>> {
    embed_and_normalize(b, node, None, &|position, codes| {
        let (scale, zero) = (node.input(position + 6)?, zero_point(b, node, position + 11)?);
        Quantization { scale, zero }.dequantize(b, &codes.into())
    })
}

/// `real` gives the numbers that elements of the input at a position stand for.
fn embed_and_normalize(
    b: &Builder,
    node: &Node,
    positions: Option<Value>,
    real: &dyn Fn(usize, Value) -> Result<Value>,
) -> Result<Vec<Value>> {
    let ids = node.input(0)?;
    let [batch, length] = node.dims(ids)?;
    let positions = positions.map_or_else(|| b.iota(&[length], 0), Ok)?;
    let rows = |table: usize, ids: Value| real(table, b.gather(node.input(table), 0, &[ids])?);
    let segments = node.optional(1).map(|segments| rows(4, segments)).transpose()?;
    let sum = plus(b, b.add(rows(2, ids), rows(3, positions)), segments)?;
    let norm = normalize(b, sum, &[2], node.float("epsilon", 1e-12), true)?;
    let valid = match node.optional(7) {
        Some(mask) => {
            b.flatten(b.reduce(ReduceKind::Sum, b.cast(b.equal(mask, 1), DType::I32), &[1]))?
        }
        None => b.zeros(DType::I32, &[batch])?,
    };
    let (scale, bias) = (real(5, node.input(5)?), node.optional(6).map(|bias| real(6, bias)));
    Ok(vec![affine(b, norm.value, scale, bias.transpose()?, b.dtype(sum))?, valid, sum])
}

/// An input with a value for each channel, laid out to broadcast against `x`.
fn per_channel(b: &Builder, node: &Node, position: usize, x: Value) -> Result<Value> {
    let values = b.cast(node.input(position), b.dtype(x).arithmetic());
    b.along(values, usize::from(b.rank(x) > 1), b.rank(x))
}

fn channel_affine(b: &Builder, node: &Node, x: Value) -> Result<Value> {
    let (scale, bias) = (per_channel(b, node, 1, x)?, per_channel(b, node, 2, x)?);
    affine(b, x, scale, Some(bias), b.dtype(node.input(0)?))
}

fn batch_norm(b: &Builder, node: &Node) -> Result<Vec<Value>> {
    let x = node.input(0)?;
    let [scale, bias, mean, variance] =
        [1, 2, 3, 4].map(|position| per_channel(b, node, position, x));
    let trains = node.flag("training_mode") || (node.opset < 14 && node.wants_output(1));
    if !trains {
        // One product and one sum by constants, which can move into a convolution's weights.
        let factor = b.div(scale, b.sqrt(b.add(variance, epsilon(node))))?;
        let offset = b.sub(bias, b.mul(mean, factor))?;
        return Ok(vec![affine(b, b.widen(x)?, factor, Some(offset), b.dtype(x))?]);
    }
    let axes: Vec<_> = (0..b.rank(x)).filter(|&axis| axis != 1).collect();
    let norm = normalize(b, x, &axes, epsilon(node), true)?;
    let momentum = node.float("momentum", 0.9);
    let statistic = |value: Value| b.cast(b.flatten(value), b.dtype(node.input(3)?));
    let running = |old: Result<Value>, new: Value| {
        statistic(b.add(b.mul(old, momentum), b.mul(new, 1.0 - momentum))?)
    };
    Ok(vec![
        channel_affine(b, node, norm.value)?,
        running(mean, norm.mean)?,
        running(variance, norm.variance)?,
        statistic(norm.mean)?,
        statistic(norm.variance)?,
    ])
}

fn instance_norm(b: &Builder, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    channel_affine(b, node, normalize(b, x, &image_axes(b, x), epsilon(node), true)?.value)
}

/// Normalises `[n, c, ..]` as `[n, groups, c / groups, ..]`, and leaves it so.
fn normalize_groups(b: &Builder, node: &Node, x: Value, groups: usize) -> Result<Value> {
    let grouped = b.split_axis(x, 1, groups)?;
    Ok(normalize(b, grouped, &image_axes(b, grouped), epsilon(node), true)?.value)
}

fn group_norm(b: &Builder, node: &Node) -> Result<Value> {
    let [x, scale] = node.first()?;
    let groups = node.count("num_groups", None)?;
    let grouped = normalize_groups(b, node, x, groups)?;
    // Opset 18 has a scale and a bias for each group, and later ones for each channel.
    match b.shape(scale) == [crate::ir::Dim::from(groups)] {
        true => b.reshape(channel_affine(b, node, grouped), &b.shape(x)),
        false => channel_affine(b, node, b.reshape(grouped, &b.shape(x))?),
    }
}

fn channel_axis(node: &Node) -> usize {
    if node.int("channels_last", 1) != 0 { 3 } else { 1 }
}

fn skip_group_norm(b: &Builder, node: &Node) -> Result<Vec<Value>> {
    let (x, skip) = (node.input(0)?, node.input(3)?);
    // A skip of two axes, and the bias, are the same for all pixels.
    let spread = |x: Value| b.move_axis(b.along(x, 2 - b.rank(x).min(2), 4), 1, channel_axis(node));
    let skip = if b.rank(skip) == 2 { spread(skip)? } else { skip };
    let sum = plus(b, b.add(x, skip), node.optional(4).map(spread).transpose()?)?;
    Ok(vec![contrib_group_norm(b, node, sum)?, sum])
}

fn contrib_group_norm(b: &Builder, node: &Node, x: Value) -> Result<Value> {
    let channels = channel_axis(node);
    let x = b.move_axis(x, channels, 1)?;
    let grouped = normalize_groups(b, node, x, node.count("groups", None)?);
    let y = channel_affine(b, node, b.reshape(grouped, &b.shape(x))?)?;
    b.move_axis(if node.flag("activation") { swish(b, y, 1.0)? } else { y }, 1, channels)
}

fn mean_variance_norm(b: &Builder, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    let norm =
        normalize(b, x, &axes(node.ints("axes").unwrap_or(&[0, 2, 3]), b.rank(x))?, 0.0, true)?;
    let deviation = b.add(b.sqrt(norm.variance), node.float("epsilon", 1e-9));
    b.cast(b.div(b.sub(b.widen(x), norm.mean), deviation), b.dtype(x))
}

fn lp_norm(b: &Builder, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    let axis = [node.axis(-1, x)?];
    let norm = match node.int("p", 2) {
        1 => b.reduce(ReduceKind::Sum, b.abs(b.widen(x)), &axis)?,
        2 => b.sqrt(sum_of_squares(b, x, &axis))?,
        p => return Err(Error::invalid_model(format!("`p` must be 1 or 2, not {p}"))),
    };
    b.cast(b.select(b.equal(norm, 0), 0, b.div(b.widen(x), norm)), b.dtype(x))
}

fn local_response_norm(b: &Builder, node: &Node) -> Result<Value> {
    let (input, size) = (node.input(0)?, node.count("size", None)?);
    let (x, last) = (b.widen(input)?, node.axis(-1, input)?);
    let sliding = Sliding {
        stride: 1,
        dilation: 1,
        before: ((size - 1) / 2).into(),
        after: (size / 2).into(),
    };
    let window = Op::Window { kind: ReduceKind::Sum, window: vec![size], sliding: vec![sliding] };
    let sum = b.move_axis(b.instruction(window, &[b.move_axis(b.mul(x, x), 1, last)?]), last, 1);
    let base = b.add(b.mul(sum, node.float("alpha", 1e-4) / size as f64), node.float("bias", 1.0));
    let power = match node.float("beta", 0.75) {
        // The usual one, for which two roots are several times quicker.
        0.75 => b.sqrt(base).and_then(|root| b.mul(root, b.sqrt(root))),
        beta => b.pow(base, beta),
    };
    b.cast(b.div(x, power), b.dtype(input))
}
