//! The steps of a random graph that passes and planning look for, and near misses of them.

use std::f64::consts::SQRT_2;

use hipwright::ir::{Dim, Op, Sliding, Value, shape};
use hipwright::{DType, Result};

use super::graph::Graph;
use super::steps::{axis_of, reduction};

/// A constant along `axis` of `x`, or now and then along the wrong one.
fn by_channel(g: &mut Graph, x: Value, axis: usize) -> Result<Value> {
    let axis = if g.one_in(8) { axis_of(g, x) } else { axis };
    let mut shape = vec![Dim::ONE; g.b.rank(x)];
    shape[axis] = g.b.shape(x)[axis].clone();
    g.weights(g.b.dtype(x), &shape)
}

/// Adds any of a bias, a scale, a residual and an activation.
fn epilogue(g: &mut Graph, mut y: Value, axis: usize) -> Result<Value> {
    let b = g.b;
    for _ in 0..g.rng.usize(..4) {
        y = match g.rng.u8(..7) {
            0 | 1 => b.add(y, by_channel(g, y, axis)),
            2 => b.mul(by_channel(g, y, axis), y),
            3 => b.add(y, g.like(b.dtype(y), &b.shape(y))),
            4 => b.max(y, 0.0),
            _ => b.div(y, 4.0),
        }?;
    }
    Ok(y)
}

pub fn dot(g: &mut Graph) -> Result<Value> {
    let (b, x) = (g.b, g.number(2..=5)?);
    let (dtype, left) = (b.dtype(x), b.shape(x));
    let (batch, k, n) = (&left[..left.len() - 2], left[left.len() - 1].clone(), g.dim());
    let right = match g.rng.u8(..5) {
        0 | 1 => g.weights(dtype, &[k, n]),
        2 => b.transpose(g.weights(dtype, &[n, k])),
        3 => g.like(dtype, &[batch, &[k, n]].concat()),
        _ => b.transpose(g.like(dtype, &[batch, &[n, k]].concat())),
    }?;
    let y = if g.one_in(8) {
        b.matmul(b.transpose(right), b.transpose(x))
    } else {
        b.matmul(x, right)
    }?;
    epilogue(g, y, left.len() - 1)
}

/// The sizes of a window that mostly fits these axes, and how it moves.
fn window(g: &mut Graph, spatial: &[Dim]) -> (Vec<usize>, Vec<Sliding>) {
    let is_pointwise = g.one_in(4);
    let axis = |size: &Dim| {
        let (length, dilation) =
            (if is_pointwise { 1 } else { g.pick(&[1, 2, 3, 3, 3, 5]) }, g.pick(&[1, 1, 1, 2]));
        let span = (length - 1) * dilation + 1;
        let fits = size.constant().is_some_and(|size| size >= span as i64);
        let (before, after) = match g.rng.u8(..3) {
            0 if fits => (0, 0),
            1 if fits => (g.rng.usize(..length), g.rng.usize(..length)),
            _ => ((span - 1) / 2, span / 2),
        };
        (
            length,
            Sliding {
                stride: g.pick(&[1, 1, 2, 3]),
                dilation,
                before: before.into(),
                after: after.into(),
            },
        )
    };
    spatial.iter().map(axis).unzip()
}

fn image(g: &mut Graph) -> Result<Value> {
    let x = if g.one_in(4) { g.number(3..=5) } else { g.number(4..=4) }?;
    let mut shape = g.b.shape(x);
    if shape[1].constant().is_some() {
        return Ok(x);
    }
    shape[1] = g.pick(&[3, 8, 16]).into();
    g.fresh(g.dtype, &shape)
}

pub fn convolution(g: &mut Graph) -> Result<Value> {
    let (b, x) = (g.b, image(g)?);
    let input = b.shape(x);
    let channels = input[1].bounds().0 as usize;
    let groups = Some(g.pick(&[1, 1, 1, 2, 4, channels]))
        .filter(|&groups| groups > 0 && channels.is_multiple_of(groups));
    let groups = groups.unwrap_or(1);
    let outputs =
        if groups == 1 { g.pick(&[1, 3, 8, 16, 20, 32]) } else { groups * g.pick(&[1, 1, 2, 8]) };
    let (window, sliding) = window(g, &input[2..]);
    let weight_shape = shape([outputs, channels / groups].into_iter().chain(window));
    let weights = if g.one_in(6) {
        g.like(b.dtype(x), &weight_shape)
    } else {
        g.weights(b.dtype(x), &weight_shape)
    }?;
    epilogue(g, b.instruction(Op::Convolution { sliding, groups }, &[x, weights])?, 1)
}

pub fn pool(g: &mut Graph) -> Result<Value> {
    let x = g.number(2..=5)?;
    let input = g.b.shape(x);
    let spatial = g.rng.usize(1..=2);
    let (window, sliding) = window(g, &input[input.len() - spatial..]);
    g.b.instruction(Op::Window { kind: reduction(g), window, sliding }, &[x])
}

/// A softmax or a layer norm, mostly over the last axis.
pub fn normalize(g: &mut Graph) -> Result<Value> {
    let (b, x) = (g.b, g.float(1..=6)?);
    let axes = if g.one_in(2) { vec![b.rank(x) - 1] } else { vec![axis_of(g, x), axis_of(g, x)] };
    if g.one_in(2) {
        return b.softmax(x, &axes);
    }
    let centred = b.sub(x, b.mean(x, &axes))?;
    let spread_axes = if g.one_in(6) { vec![axis_of(g, x)] } else { axes.clone() };
    let deviation = b.sqrt(b.add(b.mean(b.mul(centred, centred), &spread_axes), 0.1));
    b.add(b.mul(b.div(centred, deviation), by_channel(g, x, axes[0])), by_channel(g, x, axes[0]))
}

pub fn gelu(g: &mut Graph) -> Result<Value> {
    let (b, x) = (g.b, g.float(0..=6)?);
    let sum = b.add(b.erf(b.div(x, g.pick(&[SQRT_2, SQRT_2, 1.3]))), g.pick(&[1.0, 1.0, 2.0]));
    b.mul(b.mul(x, sum), g.pick(&[0.5, 0.5, 0.25]))
}

pub fn attention(g: &mut Graph) -> Result<Value> {
    let (b, x) = (g.b, g.float(2..=4)?);
    let (dtype, mut q) = (b.dtype(x), x);
    if let [batch, rows, _] = &b.shape(x)[..]
        && g.one_in(2)
    {
        let (heads, width) = (g.pick(&[1, 2, 3]), g.pick(&[8, 16, 32, 64]));
        let weights = g.weights(dtype, &[b.shape(x)[2].clone(), (heads * width).into()]);
        let split = [batch.clone(), rows.clone(), heads.into(), width.into()];
        q = b.permute(b.reshape(b.tanh(b.matmul(x, weights)), &split), &[0, 2, 1, 3])?;
    }
    let (mut keys, last) = (b.shape(q), b.rank(q) - 1);
    if g.one_in(2) {
        keys[last - 1] = g.dim();
    }
    // A selected mask becomes a bias, which is the same only on ordinary scores.
    let may_select = g.one_in(2);
    let tame = |x: Value| if may_select { b.select(b.less(b.abs(x), 4.0), x, 0.0) } else { Ok(x) };
    let k = b.mul(b.transpose(tame(g.like(dtype, &keys)?)), g.pick(&[1.0, 0.5]));
    let mut scores = b.matmul(tame(q), k)?;
    let shape = b.shape(scores);
    for _ in 0..g.rng.usize(..3) {
        scores = match g.rng.u8(..if may_select { 7 } else { 4 }) {
            0 | 1 => b.mul(scores, g.pick(&[0.25, 0.25, 0.125, -0.25])),
            2 | 3 => b.add(scores, tame(g.like(dtype, &shape)?)),
            _ => b.select(
                g.like(DType::Bool, &shape),
                scores,
                g.pick(&[f64::NEG_INFINITY, -1e4, -2.0]),
            ),
        }?;
    }
    let mut weights = b.softmax(scores, &[if g.one_in(10) { last - 1 } else { last }])?;
    if g.one_in(2) {
        weights = b.select(b.is_nan(weights), 0.0, weights)?;
    }
    if g.one_in(4) {
        keys[last] = g.dim();
    }
    b.matmul(weights, g.like(dtype, &keys))
}

/// Two layers on one input, multiplied together.
pub fn siblings(g: &mut Graph) -> Result<Value> {
    let (b, x) = (g.b, g.float(2..=4)?);
    let (input, is_image) = (b.shape(x), b.rank(x) == 4 && g.one_in(2));
    let (axis, width) =
        (if is_image { 1 } else { input.len() - 1 }, Dim::from(g.pick(&[8, 16, 6])));
    let mut layer = || {
        let y = if is_image {
            let sliding =
                vec![Sliding { stride: 1, dilation: 1, before: Dim::ZERO, after: Dim::ZERO }; 2];
            let weights =
                g.weights(b.dtype(x), &[width.clone(), input[1].clone(), Dim::ONE, Dim::ONE])?;
            b.instruction(Op::Convolution { sliding, groups: 1 }, &[x, weights])
        } else {
            b.matmul(x, g.weights(b.dtype(x), &[input[axis].clone(), width.clone()]))
        }?;
        if g.one_in(3) { epilogue(g, y, axis) } else { b.add(y, by_channel(g, y, axis)) }
    };
    b.matmul(b.transpose(layer()), layer())
}
