//! Sequence layers that carry a state of fixed size in place of a growing cache.

use super::activation::swish;
use super::attention::{join_heads, scale, split_heads};
use super::convolution::{convolution, with_channel_bias};
use super::{Lowering::Many, Node, Table};
use crate::Result;
use crate::ir::{Builder, Dim, ReduceKind, Sliding, Value};
use crate::onnx::scope::Scope;

pub const OPERATORS: Table =
    &[("CausalConvWithState", Many(causal_conv)), ("LinearAttention", Many(linear_attention))];

fn causal_conv(b: &Builder, node: &Node) -> Result<Vec<Value>> {
    let [x, w] = node.first()?;
    let ([_, _, length], [channels, _, taps]) = (node.dims(x)?, node.dims(w)?);
    let dilation = node.count("dilation", Some(1))?;
    let history = (taps - 1) * dilation;
    let whole = node
        .optional(3)
        .map_or_else(|| b.pad_axis(x, 2, &history, 0), |past| b.concat(&[past, x], 2))?;
    let sliding = vec![Sliding { stride: 1, dilation, before: Dim::ZERO, after: Dim::ZERO }];
    let y = convolution(
        b,
        node,
        b.widen(whole)?,
        b.widen(w)?,
        sliding,
        node.scope.demand_size(&channels)?,
    )?;
    let y = with_channel_bias(b, y, node.optional(2))?;
    let y = match node.text("activation", "none") {
        "none" => y,
        "silu" | "swish" => swish(b, y, 1.0)?,
        _ => return Err(node.unknown("activation")),
    };
    Ok(vec![b.cast(y, b.dtype(x))?, b.narrow(whole, 2, length, history)?])
}

/// The state is `[batch, heads, key size, value size]`.
fn linear_attention(b: &Builder, node: &Node) -> Result<Vec<Value>> {
    let (gated, corrected) = match node.text("update_rule", "gated_delta") {
        "linear" => (false, false),
        "gated" => (true, false),
        "delta" => (false, true),
        "gated_delta" => (true, true),
        _ => return Err(node.unknown("update_rule")),
    };
    let by_value = if node.flag("v_num_heads") { "v_num_heads" } else { "kv_num_heads" };
    let heads =
        |position, attribute| split_heads(b, node, b.widen(node.input(position))?, attribute);
    let copies = node.count(by_value, None)? / node.count("kv_num_heads", None)?;
    let (q, k) = (
        b.repeat(heads(0, "q_num_heads"), 1, copies)?,
        b.repeat(heads(1, "kv_num_heads"), 1, copies)?,
    );
    let v = heads(2, by_value)?;
    let [batch, count, steps, size] = node.dims(v)?;
    let shape = [batch, count, b.length(k, 3)?, size];
    let state = node
        .optional(3)
        .map_or_else(|| b.zeros(b.dtype(v), &shape), |past| b.conform(b.widen(past), &shape))?;
    let mut captured = vec![b.mul(q, scale(b, node, q)?)?, k, v];
    captured.extend(gated.then(|| b.exp(heads(4, by_value))).transpose()?);
    captured.extend(
        corrected.then(|| b.unsqueeze(b.transpose(b.widen(node.input(5))), 3)).transpose()?,
    );

    let keeps_states = node.wants_output(2);
    let step = |scope: &Scope, index, state: &[Value], captured: &[Value]| {
        let b = &scope.builder;
        let now = |position: usize| scope.pick(captured[position], 2, index);
        let (key, mut value) = (b.unsqueeze(now(1), 3)?, b.unsqueeze(now(2), 2)?);
        let mut state = if gated { b.mul(state[0], b.unsqueeze(now(3), 3))? } else { state[0] };
        if corrected {
            let stored = b.reduce(ReduceKind::Sum, b.mul(state, key), &[2]);
            value = b.mul(b.sub(value, stored), b.unsqueeze(now(captured.len() - 1), 3))?;
        }
        state = b.add(state, b.mul(key, value))?;
        let read = b.merge(b.matmul(b.split_axis(now(0), 1, &shape[1]), state), 1..3)?;
        Ok([state, read].into_iter().chain(keeps_states.then_some(state)).collect())
    };
    let results =
        node.scope.steps(&steps, &[state], &captured, 1 + usize::from(keeps_states), &step)?;
    let dtype = b.dtype(node.input(0)?);
    let stored = |x| b.cast(x, node.optional(3).map_or(dtype, |past| b.dtype(past)));
    let states = results.get(2).map(|&states| stored(b.move_axis(states, 0, 1)?));
    [b.cast(join_heads(b, b.move_axis(results[1], 0, 2)), dtype), stored(results[0])]
        .into_iter()
        .chain(states)
        .collect()
}
