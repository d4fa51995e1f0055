//! layer(x, w)  =>  layer(codes(x / a), codes(w / s)) * (a * s)
//!
//! `s` has a number for each output channel. `a` is one number from calibration, or else is measured
//! in each run for each row or image. Codes are symmetric, so there are no zero points to correct for.

use super::super::channels::Layer;
use super::super::rewrite::{Outcome, Rewrite, require};
use crate::ir::{Builder, Dim, Op, ReduceKind, Value};
use crate::target::{Backend, EightBit};
use crate::tensor::{Float8, Narrow};
use crate::{DType, Result, Tensor};

/// Below this, as in a first or a depthwise convolution, errors do not average out and there is
/// little time to save.
const FEWEST_CHANNELS: i64 = 8;
/// The longest sum of products of symmetric codes that an i32 is sure to hold.
const DEEPEST: i64 = i32::MAX as i64 / (127 * 127);
/// Stands in for a range of zero. Its reciprocal is far from overflowing.
const TINY: f64 = 1e-30;
/// No channel counts as smaller than this share of the greatest, so that one which calibration found
/// idle is not clipped when it wakes.
const LEAST_SHARE: f64 = 1.0 / 8.0;
/// How much of an input's unevenness goes into the weights, whose scales by channel bear it better.
const MIGRATION: f64 = 0.75;
/// Room for inputs beyond the calibrated range, which costs a float no precision.
const INT8_HEADROOM: f64 = 1.75;
const FP8_HEADROOM: f64 = 4.0;

pub(super) fn admit(layer: &Layer) -> Outcome<()> {
    let (shape, axis) = (layer.weight_shape(), input_axis_of_weights(layer));
    require(shape[axis].bounds().0 >= FEWEST_CHANNELS, "the layer has few input channels")?;
    let depth = Dim::product(shape).floor_div(layer.channels);
    require(depth.bounds().1 <= DEEPEST, "its sums could overflow")
}

/// A tensor as `steps * scale`, with the steps in the range of the codes.
struct Scaled {
    steps: Value,
    scale: Value,
}

pub(super) fn quantize(
    rewrite: &Rewrite,
    layer: &Layer,
    format: EightBit,
    range: Option<&[f32]>,
    backend: &dyn Backend,
) -> Result<Value> {
    let (b, dtype) = (&rewrite.b, rewrite.old.ty(layer.input).dtype);
    let (x, mut w) = (b.widen(rewrite.value(layer.input))?, b.widen(rewrite.value(layer.weights))?);
    let (rank, is_dot) = (b.rank(x), *layer.op == Op::Dot);
    let limit = if format == EightBit::Int8 { 127.0 } else { Float8::MAX };
    let is_usable = |range: &&[f32]| {
        b.shape(x)[layer.axis] == Dim::from(range.len()) && range.iter().any(|&it| it > 0.0)
    };
    let x = match range.filter(is_usable) {
        None => measured(b, x, &Vec::from_iter(layer.axis..rank), limit)?,
        Some(range) => {
            let range = b.literal(Tensor::from_slice(&[range.len()], range)?)?;
            let has_groups = matches!(layer.op, Op::Convolution { groups: 2.., .. });
            let (limit, shares) = match format {
                EightBit::Int8 if has_groups => (limit / INT8_HEADROOM, None),
                EightBit::Int8 => (limit / INT8_HEADROOM, Some(shares(b, layer, range, w)?)),
                EightBit::Fp8 => (limit / FP8_HEADROOM, None),
            };
            let evened = shares.map_or(Ok(range), |shares| b.div(range, shares))?;
            let mut unit = b.div(b.max(b.reduce(ReduceKind::Max, evened, &[0]), TINY), limit)?;
            let scale = unit;
            if let Some(shares) = shares {
                w = b.mul(w, b.along(shares, input_axis_of_weights(layer), rank))?;
                unit = b.along(b.mul(scale, shares), layer.axis, rank)?;
            }
            Scaled { steps: b.mul(x, b.div(1, unit))?, scale }
        }
    };
    let w = measured(b, w, &other_axes(rank, layer.weight_axis), limit)?;

    let apply = |encode: &dyn Fn(&Scaled) -> Result<Value>| match is_dot {
        true => b.matmul(encode(&x), encode(&w)),
        false => b.instruction(layer.op.clone(), &[encode(&x)?, encode(&w)?]),
    };
    let sums = match format {
        EightBit::Int8 => apply(&|it| int8_codes(b, it.steps))?,
        EightBit::Fp8 if backend.has_float8_products() => apply(&|it| b.cast(it.steps, DType::F8))?,
        EightBit::Fp8 => {
            return apply(&|it| b.cast(b.mul(nearest_float8(b, it.steps), it.scale), dtype));
        }
    };
    let scale = b.mul(b.move_axis(w.scale, layer.weight_axis, layer.axis), x.scale);
    b.cast(b.mul(b.cast(sums, DType::F32), scale), dtype)
}

fn input_axis_of_weights(layer: &Layer) -> usize {
    if *layer.op == Op::Dot { layer.weight_axis - 1 } else { 1 }
}

fn other_axes(rank: usize, axis: usize) -> Vec<usize> {
    (0..rank).filter(|&other| other != axis).collect()
}

/// Scales `x` so that its greatest magnitude along these axes is `limit`.
fn measured(b: &Builder, x: Value, axes: &[usize], limit: f64) -> Result<Scaled> {
    let greatest = b.max(b.reduce(ReduceKind::Max, b.abs(x), axes), TINY)?;
    Ok(Scaled { steps: b.mul(x, b.div(limit, greatest))?, scale: b.mul(greatest, 1.0 / limit)? })
}

/// Factors to move from each input channel into its weights. A few large channels, as transformers
/// have, would otherwise leave the rest almost no codes.
fn shares(b: &Builder, layer: &Layer, range: Value, w: Value) -> Result<Value> {
    let relative =
        |x: Value| b.max(b.div(x, b.max(b.reduce(ReduceKind::Max, x, &[0]), TINY)), LEAST_SHARE);
    let others = other_axes(b.rank(w), input_axis_of_weights(layer));
    let weights = b.flatten(b.reduce(ReduceKind::Max, b.abs(w), &others))?;
    b.div(b.pow(relative(range), MIGRATION), b.pow(relative(weights), 1.0 - MIGRATION))
}

/// Adding 1.5 * 2^23 rounds to an integer, and leaves it in the lowest bits. On a GPU that takes a
/// fraction of the time of rounding and converting.
fn int8_codes(b: &Builder, steps: Value) -> Result<Value> {
    let shifted = b.add(b.clamp(steps, -127, 127), 3 << 22);
    b.cast(b.bitcast(shifted, DType::I32), DType::I8)
}

/// What converting f32 to [`DType::F8`] and back would give.
fn nearest_float8(b: &Builder, x: Value) -> Result<Value> {
    let format = Narrow::Float8E4M3.minifloat().expect("it is a float");
    b.minifloat_value(b.minifloat_code(x, format, 8, true)?, Narrow::Float8E4M3)
}
