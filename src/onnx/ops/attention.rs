//! The standard's attention operators, and the pieces that all attention operators share.
//!
//! Heads are laid out as `[batch, heads, length, size]`.

use super::Lowering::{Many, One};
use super::activation::plus;
use super::{Node, Table};
use crate::error::require;
use crate::ir::{Builder, Dim, IntoValue, Op, Value};
use crate::tensor::Scalar;
use crate::{DType, Result};

pub const OPERATORS: Table = &[
    ("Attention", Many(attention)),
    ("RotaryEmbedding", One(rotary_embedding)),
    ("ai.onnx.preview.FlexAttention", One(flex_attention)),
    ("com.microsoft.RotaryEmbedding", One(contrib_rotary_embedding)),
];

/// Splits `[batch, length, heads * size]` into heads. Four axes are heads already.
pub fn split_heads(b: &Builder, node: &Node, x: Value, attribute: &str) -> Result<Value> {
    if b.rank(x) == 4 {
        return Ok(x);
    }
    let _: [_; 3] = node.dims(x)?;
    b.move_axis(b.split_axis(x, 2, node.count(attribute, None)?), 2, 1)
}

pub fn join_heads(b: &Builder, x: impl IntoValue) -> Result<Value> {
    b.merge(b.move_axis(x, 1, 2), 2..4)
}

/// Puts new keys or values after the earlier ones.
pub fn appended(b: &Builder, past: Option<Value>, new: Value) -> Result<Value> {
    past.map_or(Ok(new), |past| b.concat(&[past, new], 2))
}

/// The attribute `scale`, which by default is the inverse root of the head size.
pub fn scale(b: &Builder, node: &Node, q: Value) -> Result<f64> {
    match node.float("scale", 0.0) {
        0.0 => Ok((node.scope.demand_size(&b.length(q, 3)?)? as f64).sqrt().recip()),
        stated => Ok(stated),
    }
}

/// Attention in which several query heads may share one head of keys and values.
pub struct Heads {
    pub q: Value,
    pub k: Value,
    pub v: Value,
    pub scale: f64,
    /// Added to the scores.
    pub bias: Option<Value>,
}

impl Heads {
    pub fn new(b: &Builder, node: &Node, [q, k, v]: [Value; 3]) -> Result<Self> {
        [q, k, v].into_iter().try_for_each(|x| node.dims::<4>(x).map(drop))?;
        Ok(Self { q, k, v, scale: scale(b, node, q)?, bias: None })
    }

    pub fn add_bias(&mut self, b: &Builder, bias: impl IntoValue) -> Result<()> {
        self.bias = Some(plus(b, b.cast(bias, b.dtype(self.q)), self.bias)?);
        Ok(())
    }

    /// Adds `penalty` to the scores that are not allowed.
    pub fn mask(&mut self, b: &Builder, allowed: impl IntoValue, penalty: f64) -> Result<()> {
        let penalty = b.scalar(Scalar::from_f64(b.dtype(self.q), penalty));
        self.add_bias(b, b.select(allowed, 0, penalty))
    }

    /// How far each key lies behind each query, where the first query is at `offset`.
    pub fn distance(&self, b: &Builder, offset: impl IntoValue) -> Result<Value> {
        let query = b.add(b.positions(&b.length(self.q, 2)?, 2, 4), b.along(offset, 0, 4));
        b.sub(query, self.key_positions(b))
    }

    pub fn key_positions(&self, b: &Builder) -> Result<Value> {
        b.positions(&b.length(self.k, 2)?, 3, 4)
    }

    fn scores_shape(&self, b: &Builder) -> Vec<Dim> {
        [&b.shape(self.q)[..3], &b.shape(self.k)[2..3]].concat()
    }

    /// Query heads as `[batch, key heads, queries of each, ..]`.
    fn grouped(&self, b: &Builder, x: impl IntoValue) -> Result<Value> {
        b.split_axis(x, 1, b.length(self.k, 1)?)
    }

    /// The result as one composite, which targets have kernels for.
    pub fn fused(&self, b: &Builder) -> Result<Value> {
        let (heads, shared) = (b.length(self.q, 1)?, b.length(self.k, 1)?);
        let sharers = if heads.differs_from(&shared) { heads.floor_div(&shared) } else { Dim::ONE };
        let batch = &b.shape(self.q)[..2];
        let common = |x: Value, size: Dim| {
            b.broadcast(b.repeat(x, 1, &sharers), &[batch, &[b.length(self.k, 2)?, size]].concat())
        };
        let (k, v) = (common(self.k, b.length(self.q, 3)?)?, common(self.v, b.length(self.v, 3)?)?);
        let mut inputs = vec![self.q, k, v];
        if let Some(bias) = self.bias {
            inputs.push(b.broadcast(bias, &self.scores_shape(b))?);
        }
        let op =
            Op::Attention { scale: Scalar::new(self.scale), zero_empty_rows: self.bias.is_some() };
        b.instruction(op, &inputs)
    }

    /// The scaled products of queries and keys, widened.
    pub fn scores(&self, b: &Builder) -> Result<Value> {
        let keys = b.transpose(b.unsqueeze(b.widen(self.k), 2));
        b.mul(b.merge(b.matmul(self.grouped(b, b.widen(self.q)), keys), 1..3), self.scale)
    }

    pub fn mix(&self, b: &Builder, weights: Value) -> Result<Value> {
        let values = b.unsqueeze(b.cast(self.v, b.dtype(weights)), 2);
        b.cast(b.merge(b.matmul(self.grouped(b, weights), values), 1..3), b.dtype(self.q))
    }
}

/// Squashes scores smoothly into the range that `softcap` gives, if it is set.
pub fn capped(b: &Builder, node: &Node, scores: Value) -> Result<Value> {
    match node.float("softcap", 0.0) {
        0.0 => Ok(scores),
        cap => b.mul(b.tanh(b.div(scores, cap)), cap),
    }
}

fn attention(b: &Builder, node: &Node) -> Result<Vec<Value>> {
    let [q, k, v] = node.first()?;
    let keys = appended(b, node.optional(4), split_heads(b, node, k, "kv_num_heads")?)?;
    let values = appended(b, node.optional(5), split_heads(b, node, v, "kv_num_heads")?)?;
    let mut heads = Heads::new(b, node, [split_heads(b, node, q, "q_num_heads")?, keys, values])?;
    add_masks(b, node, &mut heads)?;
    let finish = |y| if b.rank(q) == 3 { join_heads(b, y) } else { y };
    let is_plain = node.float("softcap", 0.0) == 0.0 && b.dtype(q) == b.dtype(v);
    if is_plain && !node.wants_output(3) {
        return Ok(vec![finish(heads.fused(b))?, keys, values]);
    }
    let scores = heads.scores(b)?;
    let capped = capped(b, node, scores)?;
    let biased = plus(b, capped, heads.bias)?;
    let weights = b.softmax(biased, &[3])?;
    let weights = b.select(b.is_nan(weights), 0, weights)?;
    let stages = [scores, capped, biased, weights];
    let stage = node.int("qk_matmul_output_mode", 0);
    require!((0..4).contains(&stage), "`qk_matmul_output_mode` cannot be {stage}");
    Ok(vec![
        finish(heads.mix(b, weights))?,
        keys,
        values,
        b.cast(stages[stage as usize], b.dtype(q))?,
    ])
}

fn add_masks(b: &Builder, node: &Node, heads: &mut Heads) -> Result<()> {
    const NEVER: f64 = f64::NEG_INFINITY;
    if let Some(mask) = node.optional(3) {
        // A mask that is too short hides the keys after it.
        let (last, keys) = (crate::onnx::node::axis(-1, b.rank(mask))?, b.length(heads.k, 2)?);
        let mut amounts = vec![(Dim::ZERO, Dim::ZERO); last + 1];
        let length = b.length(mask, last)?;
        if length.differs_from(&keys) {
            amounts[last].1 = keys - length;
        }
        match b.dtype(mask) {
            DType::Bool => heads.mask(b, b.pad(mask, amounts, Scalar::new(0)), NEVER)?,
            _ => heads
                .add_bias(b, b.pad(b.cast(mask, b.dtype(heads.q)), amounts, Scalar::new(NEVER)))?,
        }
    }
    let offset = match (node.optional(4), node.optional(6)) {
        (Some(past), _) => b.size(&b.length(past, 2)?),
        (None, Some(lengths)) => b.sub(lengths, b.size(&b.length(heads.q, 2)?)),
        (None, None) => b.size(&Dim::ZERO),
    };
    let distance = heads.distance(b, offset)?;
    let ahead = if node.flag("is_causal") { 0 } else { node.int("right_window_size", -1) };
    if ahead >= 0 {
        heads.mask(b, b.less_equal(-ahead, distance), NEVER)?;
    }
    if let behind @ 0.. = node.int("left_window_size", -1) {
        heads.mask(b, b.less_equal(distance, behind), NEVER)?;
    }
    match node.optional(6) {
        Some(lengths) => {
            heads.mask(b, b.less(heads.key_positions(b), b.along(lengths, 0, 4)), NEVER)
        }
        None => Ok(()),
    }
}

fn flex_attention(b: &Builder, node: &Node) -> Result<Value> {
    let heads = Heads::new(b, node, node.first()?)?;
    let precision = node.dtype("softmax_precision", b.dtype(heads.q).arithmetic())?;
    let modified = |name, x: Value| match node.attribute(name) {
        Some(_) => {
            let results =
                node.call(node.scope, node.graph(name)?, vec![x.into()], &node.captured())?;
            results.first().unwrap_or(&super::Item::Absent).value()
        }
        None => Ok(x),
    };
    let scores = modified("score_mod", b.cast(heads.scores(b), precision)?);
    heads.mix(b, modified("prob_mod", b.softmax(scores, &[3])?)?)
}

/// Turns pairs of the first elements of each head by angles `[batch, length, pairs]`.
pub fn rotate(b: &Builder, x: Value, [cos, sin]: [Value; 2], interleaved: bool) -> Result<Value> {
    let (size, pairs) = (b.length(x, 3)?, b.length(cos, 2)?);
    // An axis of length 2 runs through a pair, so that a reversed view holds each one's partner.
    let (axis, split) = if interleaved { (4, pairs.clone()) } else { (3, 2.into()) };
    let own = b.widen(b.split_axis(b.narrow(x, 3, 0, &pairs * 2), 3, split))?;
    let [cos, sin] = [cos, sin].map(|table| b.unsqueeze(b.unsqueeze(b.widen(table), 1), axis));
    let partner = b.negate_first(b.reverse(own, axis)?, axis);
    let turned = b.cast(b.merge(b.add(b.mul(own, cos), b.mul(partner, sin)), 3..5), b.dtype(x))?;
    match size - &pairs * 2 {
        rest if rest == 0 => Ok(turned),
        rest => b.concat(&[turned, b.narrow(x, 3, pairs * 2, rest)?], 3),
    }
}

/// The rows of two tables, at the inputs from `position` on, for the given places.
pub fn angles(b: &Builder, node: &Node, position: usize, places: Value) -> Result<[Value; 2]> {
    Ok([
        b.gather(node.input(position), 0, &[places])?,
        b.gather(node.input(position + 1), 0, &[places])?,
    ])
}

/// The places `[batch, length]` of a step whose `positions` may be just the first of them.
pub fn places(b: &Builder, positions: Value, length: &Dim) -> Result<Value> {
    match b.rank(positions) {
        2 => Ok(positions),
        _ => b.add(b.along(positions, 0, 2), b.positions(length, 1, 2)),
    }
}

fn rotary_embedding(b: &Builder, node: &Node) -> Result<Value> {
    let [x, cos, sin] = node.first()?;
    let angles = node.optional(3).map_or(Ok([cos, sin]), |places| angles(b, node, 1, places))?;
    let y = rotate(b, split_heads(b, node, x, "num_heads")?, angles, node.flag("interleaved"));
    if b.rank(x) == 3 { join_heads(b, y) } else { y }
}

fn contrib_rotary_embedding(b: &Builder, node: &Node) -> Result<Value> {
    let [x, positions, cos] = node.first()?;
    let heads = match (b.rank(x), node.int("num_heads", 0)) {
        (3, 0) => {
            b.move_axis(b.split_axis(x, 2, b.length(x, 2)?.floor_div(b.length(cos, 1)? * 2)), 2, 1)?
        }
        _ => split_heads(b, node, x, "num_heads")?,
    };
    let mut angles = angles(b, node, 2, places(b, positions, &b.length(heads, 2)?)?)?;
    if let rotated @ 1.. = node.int("rotary_embedding_dim", 0) {
        angles = [b.narrow(angles[0], 2, 0, rotated / 2)?, b.narrow(angles[1], 2, 0, rotated / 2)?];
    }
    let y = rotate(b, heads, angles, node.flag("interleaved"));
    if b.rank(x) == 3 { join_heads(b, y) } else { y }
}
