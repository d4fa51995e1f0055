//! The attention operators that ONNX Runtime's optimiser and model builders write.

use super::Lowering::{Many, One};
use super::activation::plus;
use super::attention::{Heads, angles, appended, capped, join_heads, places, rotate, split_heads};
use super::quantized_products::{codes, real_product};
use super::slice::split_into;
use super::{Node, Table};
use crate::ir::{Builder, Dim, ReduceKind, Value, shape};
use crate::{DType, Error, Result};

pub const OPERATORS: Table = &[
    ("com.microsoft.Attention", Many(attention)),
    ("com.microsoft.GroupQueryAttention", Many(group_query_attention)),
    ("com.microsoft.MultiHeadAttention", Many(multi_head_attention)),
    ("com.microsoft.QAttention", Many(quantized_attention)),
    ("com.microsoft.RelativePositionBias", One(relative_position_bias)),
];

/// Refuses the flags and inputs that are not implemented, so that none is silently ignored.
fn refuse(node: &Node, flags: &[&str], inputs_from: usize) -> Result<()> {
    if let Some(flag) = flags.iter().find(|flag| node.flag(flag)) {
        return Err(Error::unsupported(format!("the attribute `{flag}` is not supported")));
    }
    match (inputs_from..node.inputs.len()).find(|&position| node.optional(position).is_some()) {
        Some(position) => Err(Error::unsupported(format!("input {position} is not supported"))),
        None => Ok(()),
    }
}

fn attention(b: &Builder, node: &Node) -> Result<Vec<Value>> {
    let projected = plus(b, b.matmul(node.input(0), node.input(1)), node.optional(2))?;
    refuse(node, &[], 6)?;
    self_attention(b, node, projected, [3, 4, 5].map(|position| node.optional(position)))
}

fn quantized_attention(b: &Builder, node: &Node) -> Result<Vec<Value>> {
    let (x, w) = (codes(b, node, 0, 6)?, codes(b, node, 1, 7)?);
    let projected = real_product(b, x, w, b.mul(node.input(3), node.input(4))?, node.optional(2))?;
    self_attention(b, node, projected, [node.optional(5), node.optional(8), None])
}

fn self_attention(
    b: &Builder,
    node: &Node,
    projected: Value,
    [mask, past, bias]: [Option<Value>; 3],
) -> Result<Vec<Value>> {
    refuse(node, &["do_rotary", "past_present_share_buffer"], usize::MAX)?;
    let parts = match node.ints("qkv_hidden_sizes") {
        Some(sizes @ [_, _, _]) => split_into(b, projected, 2, &shape(sizes.iter().copied()))?,
        _ => b.chunks::<3>(projected, 2)?.into(),
    };
    let part = |position: usize| split_heads(b, node, parts[position], "num_heads");
    let earlier = |position: usize| past.map(|past| b.index(past, 0, position)).transpose();
    let (k, v) = (appended(b, earlier(0)?, part(1)?)?, appended(b, earlier(1)?, part(2)?)?);
    let y = masked(b, node, Heads::new(b, node, [part(0)?, k, v])?, mask, bias)?.fused(b);
    let present = node.wants_output(1).then(|| b.stack(&[k, v], 0));
    [join_heads(b, y)].into_iter().chain(present).collect()
}

/// Applies `unidirectional`, a mask of any of the documented layouts, and a bias.
fn masked(
    b: &Builder,
    node: &Node,
    mut heads: Heads,
    mask: Option<Value>,
    bias: Option<Value>,
) -> Result<Heads> {
    let (batch, queries, keys) =
        (b.length(heads.q, 0)?, b.length(heads.q, 2)?, b.length(heads.k, 2)?);
    if let Some(mask) = mask {
        let (mask, key) = (b.cast(mask, DType::I64)?, heads.key_positions(b)?);
        let limit = |start: &Dim| b.along(b.narrow(mask, 0, start, &batch), 0, 4);
        let allowed = match b.rank(mask) {
            1 if b.length(mask, 0)? == &batch * 2 => {
                b.and(b.less(key, limit(&Dim::ZERO)), b.less_equal(limit(&batch), key))
            }
            1 => b.less(key, limit(&Dim::ZERO)),
            2 => b.less(0, b.regroup(mask, 1..1, &[Dim::ONE, Dim::ONE])),
            3 => b.less(0, b.unsqueeze(mask, 1)),
            _ => b.less(0, b.narrow(b.narrow(mask, 2, &keys - &queries, &queries), 3, 0, &keys)),
        };
        heads.mask(b, allowed, node.float("mask_filter_value", -10000.0))?;
    }
    if node.flag("unidirectional") {
        heads.mask(
            b,
            b.less_equal(0, heads.distance(b, b.size(&(keys - queries)))),
            f64::NEG_INFINITY,
        )?;
    }
    bias.map_or(Ok(()), |bias| heads.add_bias(b, bias))?;
    Ok(heads)
}

fn multi_head_attention(b: &Builder, node: &Node) -> Result<Vec<Value>> {
    refuse(node, &[], 8)?;
    let query = node.input(0)?;
    // A packed input is [batch, length, heads, parts, size].
    let unpacked = |x: Value, part: usize| b.merge(b.index(x, 3, part), 2..4);
    let parts = match (node.optional(1), node.optional(2)) {
        (Some(key), Some(value)) => [query, key, value],
        (Some(packed), None) => [query, unpacked(packed, 0)?, unpacked(packed, 1)?],
        (None, _) => [unpacked(query, 0)?, unpacked(query, 1)?, unpacked(query, 2)?],
    };
    let hidden = b.length(parts[0], 2)?;
    let part = |position: usize| {
        let x = parts[position];
        let bias = node.optional(3).filter(|_| b.rank(x) == 3);
        let bias =
            bias.map(|bias| b.narrow(bias, 0, &hidden * position, b.length(x, 2)?)).transpose()?;
        split_heads(b, node, plus(b, x, bias)?, "num_heads")
    };
    let (k, v) =
        (appended(b, node.optional(6), part(1)?)?, appended(b, node.optional(7), part(2)?)?);
    let heads = masked(
        b,
        node,
        Heads::new(b, node, [part(0)?, k, v])?,
        node.optional(4),
        node.optional(5),
    )?;
    Ok(vec![join_heads(b, heads.fused(b))?, k, v])
}

fn group_query_attention(b: &Builder, node: &Node) -> Result<Vec<Value>> {
    refuse(node, &["kv_cache_bit_width", "qk_output", "sliding_window_cache"], 12)?;
    let [mut q, mut k, v] = grouped_heads(b, node)?;
    let (new, total) = (b.length(q, 2)?, node.scope.size(node.input(6)?)?);
    let lengths = b.add(b.flatten(b.cast(node.input(5), DType::I64)), 1)?;
    // A first prompt is padded on the right, so an entry may be shorter than the step.
    let earlier = b.max(b.sub(lengths, b.size(&new)), 0)?;
    let slots = places(b, earlier, &new)?;
    if node.flag("do_rotary") {
        let given = node.optional(9).map(|given| given_places(b, given, &new, &total));
        let angles = angles(b, node, 7, given.unwrap_or(Ok(slots))?)?;
        q = rotate(b, q, angles, node.flag("rotary_interleaved"))?;
        k = rotate(b, k, angles, node.flag("rotary_interleaved"))?;
    }
    let cached = |past: Option<Value>, x: Value| {
        let Some(past) = past else { return Ok(x) };
        let cache = b.pad_axis(past, 2, 0, (&total - b.length(past, 2)?).greatest(0))?;
        let shape = &b.shape(x)[..3];
        super::indexing::scatter(
            b,
            cache,
            0,
            &[b.iota(shape, 0)?, b.iota(shape, 1)?, b.unsqueeze(slots, 1)?],
            x,
            None,
        )
    };
    let (k, v) = (cached(node.optional(3), k)?, cached(node.optional(4), v)?);
    // A buffer that the past and the present share is longer than what it holds.
    let held = if node.optional(3).is_some() { total.clone() } else { b.length(k, 2)? };
    let used = |x, axis| b.narrow(x, axis, 0, &held);
    let mut heads = Heads::new(b, node, [q, used(k, 2)?, used(v, 2)?])?;
    let distance = heads.distance(b, earlier)?;
    let mut allowed = b.less(heads.key_positions(b), b.along(lengths, 0, 4));
    if node.int("causal", 1) != 0 {
        allowed = b.and(allowed, b.less_equal(0, distance));
    }
    heads.mask(b, allowed, f64::NEG_INFINITY)?;
    if let window @ 0.. = node.int("local_window_size", -1) {
        heads.mask(b, b.less(distance, window), f64::NEG_INFINITY)?;
    }
    if let Some(bias) = node.optional(10) {
        heads
            .add_bias(b, used(b.pad_axis(bias, 3, 0, b.length(k, 2)? - b.length(bias, 3)?)?, 3))?;
    }
    Ok(vec![join_heads(b, with_sinks(b, node, &heads))?, k, v])
}

/// The places of a step's tokens. A first prompt takes only the first of those that are given.
fn given_places(b: &Builder, given: Value, new: &Dim, total: &Dim) -> Result<Value> {
    let counted = places(b, b.index(b.flatten(given), 0, 0)?, new);
    b.select(b.equal(b.size(new), b.size(total)), counted, places(b, given, new))
}

fn grouped_heads(b: &Builder, node: &Node) -> Result<[Value; 3]> {
    let query = node.input(0)?;
    if node.optional(1).is_some() {
        let shared = |position| split_heads(b, node, node.input(position)?, "kv_num_heads");
        return Ok([split_heads(b, node, query, "num_heads")?, shared(1)?, shared(2)?]);
    }
    let (heads, shared) = (node.count("num_heads", None)?, node.count("kv_num_heads", None)?);
    let all = b.move_axis(b.split_axis(query, 2, heads + 2 * shared), 2, 1)?;
    Ok([
        b.narrow(all, 1, 0, heads)?,
        b.narrow(all, 1, heads, shared)?,
        b.narrow(all, 1, heads + shared, shared)?,
    ])
}

/// A sink is one more score in each head's softmax, which has no value to go with it.
fn with_sinks(b: &Builder, node: &Node, heads: &Heads) -> Result<Value> {
    let smooth = node.int("smooth_softmax", 0) == 1 || node.optional(11).is_some();
    if !smooth && node.float("softcap", 0.0) == 0.0 {
        return heads.fused(b);
    }
    let scores = plus(b, capped(b, node, heads.scores(b)?), heads.bias)?;
    let absent = if smooth { 0.0 } else { f64::NEG_INFINITY };
    let sink = match node.optional(11) {
        Some(sinks) => b.along(b.widen(sinks), 1, 4)?,
        None => b.scalar(crate::tensor::Scalar::from_f64(b.dtype(scores), absent))?,
    };
    let greatest = b.max(b.reduce(ReduceKind::Max, scores, &[3]), sink)?;
    let powers = b.exp(b.sub(scores, greatest))?;
    heads.mix(
        b,
        b.div(
            powers,
            b.add(b.reduce(ReduceKind::Sum, powers, &[3]), b.exp(b.sub(sink, greatest))),
        )?,
    )
}

/// T5's bias: near distances have a bucket each, and far ones share buckets of growing width.
fn relative_position_bias(b: &Builder, node: &Node) -> Result<Value> {
    let [table, queries, keys] = node.first()?;
    let lengths = [node.scope.size(queries)?, node.scope.size(keys)?];
    // The data is `[heads, buckets]`, whatever its shape says.
    let [buckets, heads] = node.dims(table)?;
    let table = b.reshape(table, &[Dim::ONE, heads, buckets.clone()])?;
    let both_ways = node.flag("is_bidirectional");
    let own = node.scope.demand_size(&buckets)? as i64 / if both_ways { 2 } else { 1 };
    let exact = own / 2;
    let ahead = b.sub(b.iota(&lengths, 1), b.iota(&lengths, 0))?;
    let distance = if both_ways { b.abs(ahead) } else { b.max(b.neg(ahead), 0) }?;
    let span = (node.count("max_distance", None)? as f64 / exact as f64).ln();
    // Powers of two lie on the buckets' edges, where the logarithm must not round down.
    let share = b.div(b.log(b.div(b.cast(distance, DType::F32), exact)), span);
    let far = b.add(b.cast(b.add(b.mul(share, own - exact), 1e-5), DType::I64), exact);
    let bucket = b.select(b.less(distance, exact), distance, b.min(far, own - 1))?;
    let side = b.mul(b.cast(b.less(0, ahead), DType::I64), if both_ways { own } else { 0 });
    b.gather(table, 2, &[b.add(bucket, side)?])
}
