//! Recurrent layers: one product for the inputs of all steps, then a loop over the steps.

use super::activation::{named, plus};
use super::indexing::reverse_prefixes;
use super::quantize::{Quantization, dynamic_quantize};
use super::{Lowering::Many, Node, Table};
use crate::error::require;
use crate::ir::{Builder, IntoValue, Value};
use crate::onnx::scope::Scope;
use crate::{DType, Result};

pub const OPERATORS: Table = &[
    ("GRU", Many(|b, node| plain_layer(b, node, Kind::Gru))),
    ("LSTM", Many(|b, node| plain_layer(b, node, Kind::Lstm))),
    ("RNN", Many(|b, node| plain_layer(b, node, Kind::Rnn))),
    ("com.microsoft.DynamicQuantizeLSTM", Many(quantized_lstm)),
];

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Rnn,
    Gru,
    Lstm,
}

/// A function's name, alpha and beta.
type Activation = (String, f64, f64);

/// What becomes of the input and the state before they meet the weights.
type Rounding = fn(&Builder, Value) -> Result<Value>;

fn plain_layer(b: &Builder, node: &Node, kind: Kind) -> Result<Vec<Value>> {
    layer(b, node, kind, [node.input(1)?, node.input(2)?], |_, x| Ok(x))
}

/// The whole input, and the state at each step, are rounded to 8 bits over their own ranges.
fn quantized_lstm(b: &Builder, node: &Node) -> Result<Vec<Value>> {
    let weights = |position: usize, scale: usize| {
        let spread = |x| b.unsqueeze(x, 1);
        b.transpose(
            Quantization::at(b, node, scale)?
                .arranged(b, &spread)?
                .dequantize(b, node.item(position)),
        )
    };
    layer(b, node, Kind::Lstm, [weights(1, 8)?, weights(2, 10)?], |b, x| {
        let [codes, scale, zero] = dynamic_quantize(b, x)?;
        Quantization { scale, zero: Some(zero) }.dequantize(b, &codes.into())
    })
}

fn layer(
    b: &Builder,
    node: &Node,
    kind: Kind,
    [w, r]: [Value; 2],
    round: Rounding,
) -> Result<Vec<Value>> {
    let backwards: &[bool] = match node.text("direction", "forward") {
        "forward" => &[false],
        "reverse" => &[true],
        "bidirectional" => &[false, true],
        _ => return Err(node.unknown("direction")),
    };
    let batch_first = node.flag("layout");
    let time_first = |x| if batch_first { b.move_axis(x, 1, 0) } else { Ok(x) };
    let x = time_first(node.input(0)?)?;
    let ([steps, batch, _], [_, _, hidden]) = (node.dims(x)?, node.dims(r)?);
    let activations = activations(node, kind, backwards.len())?;
    let lengths = node.optional(4).map(|lengths| b.cast(lengths, DType::I64)).transpose()?;
    let mut columns = [Vec::new(), Vec::new(), Vec::new()];
    for (direction, &backward) in backwards.iter().enumerate() {
        let own = |position| node.optional(position).map(|x| b.index(x, 0, direction)).transpose();
        let oriented = |x: Value| match (backward, lengths) {
            (false, _) => Ok(x),
            (true, None) => b.reverse(x, 0),
            (true, Some(lengths)) => reverse_prefixes(b, x, lengths),
        };
        let initial = |position| match node.optional(position) {
            Some(state) => b.conform(
                b.index(time_first(state), 0, direction),
                &[batch.clone(), hidden.clone()],
            ),
            None => b.zeros(b.dtype(x), &[batch.clone(), hidden.clone()]),
        };
        let r = b.transpose(b.index(r, 0, direction))?;
        let biases = own(3)?.map_or_else(|| b.zeros(b.dtype(x), &[b.length(r, 1)? * 2]), Ok);
        let [input_bias, state_bias] = b.chunks(biases, 0)?;
        let inputs =
            b.add(b.matmul(round(b, x), b.transpose(b.index(w, 0, direction))), input_bias)?;
        let peepholes = own(7)?;
        let captured =
            [oriented(inputs)?, r, state_bias].into_iter().chain(peepholes).chain(lengths);
        let state =
            (5..if kind == Kind::Lstm { 7 } else { 6 }).map(initial).collect::<Result<Vec<_>>>()?;
        let activations = &activations[direction * activations.len() / backwards.len()..];

        let step = |scope: &Scope, index, state: &[Value], captured: &[Value]| {
            let b = &scope.builder;
            let peepholes = peepholes.map(|_| captured[3]);
            let cell = Cell {
                b,
                node,
                activations,
                round,
                weights: captured[1],
                bias: captured[2],
                peepholes,
            };
            let mut next = cell.advance(kind, scope.pick(captured[0], 0, index)?, state)?;
            next.push(next[0]);
            let Some(&lengths) = lengths.and(captured.last()) else { return Ok(next) };
            // Past its length an entry keeps its state, and puts out zeros.
            let running = b.less(index, b.along(lengths, 0, 2))?;
            let idle = state.iter().copied().chain([b.zeros(b.dtype(state[0]), &[])?]);
            next.into_iter().zip(idle).map(|(new, old)| b.select(running, new, old)).collect()
        };
        let mut results = node.scope.steps(&steps, &state, &Vec::from_iter(captured), 1, &step)?;
        results.rotate_right(1);
        results[0] = oriented(results[0])?;
        columns.iter_mut().zip(results).for_each(|(column, y)| column.push(y));
    }
    let y = b.stack(&columns[0], 1);
    let states = columns[1..].iter().filter(|column| !column.is_empty());
    let states = states.map(|column| b.stack(column, usize::from(batch_first)));
    [if batch_first { b.move_axis(y, 2, 0) } else { y }].into_iter().chain(states).collect()
}

/// The activations of all directions. Each takes its parameters from the lists only if it has any.
fn activations(node: &Node, kind: Kind, directions: usize) -> Result<Vec<Activation>> {
    let defaults: &[&str] = match kind {
        Kind::Rnn => &["tanh"],
        Kind::Gru => &["sigmoid", "tanh"],
        Kind::Lstm => &["sigmoid", "tanh", "tanh"],
    };
    let mut names: Vec<_> = match node.attribute("activations") {
        Some(listed) => {
            listed.strings.iter().map(|name| String::from_utf8_lossy(name).to_lowercase()).collect()
        }
        None => defaults.repeat(directions).into_iter().map(String::from).collect(),
    };
    require!(names.len() >= defaults.len() * directions, "{names:?} are too few activations");
    names.truncate(defaults.len() * directions);
    let listed = |name| {
        node.attribute(name).into_iter().flat_map(|found| &found.floats).map(|&x| f64::from(x))
    };
    let (mut alphas, mut betas) = (listed("activation_alpha"), listed("activation_beta"));
    let with_parameters = |name: String| {
        let (alpha, beta) = match name.as_str() {
            "affine" => (Some(1.0), Some(0.0)),
            "scaledtanh" => (Some(1.0), Some(1.0)),
            "hardsigmoid" => (Some(0.2), Some(0.5)),
            "leakyrelu" => (Some(0.01), None),
            "elu" | "thresholdedrelu" => (Some(1.0), None),
            _ => (None, None),
        };
        let alpha = alpha.map_or(0.0, |default| alphas.next().unwrap_or(default));
        (name, alpha, beta.map_or(0.0, |default| betas.next().unwrap_or(default)))
    };
    Ok(names.into_iter().map(with_parameters).collect())
}

/// One direction's recurrence.
struct Cell<'a, 'm> {
    b: &'a Builder,
    node: &'a Node<'a, 'm>,
    activations: &'a [Activation],
    round: Rounding,
    /// `[hidden, gates * hidden]`
    weights: Value,
    bias: Value,
    peepholes: Option<Value>,
}

impl Cell<'_, '_> {
    fn activate(&self, which: usize, x: impl IntoValue) -> Result<Value> {
        let (name, alpha, beta) = &self.activations[which];
        let limit = self.node.float("clip", f64::INFINITY);
        // An LSTM's third activation is applied to its cell, which is not clipped.
        let x = if limit.is_finite() && which < 2 {
            self.b.clamp(x, -limit, limit)
        } else {
            x.into_value()
        };
        named(self.b, name, x?, *alpha, *beta)
    }

    /// The next state, given the input's share of each gate.
    fn advance(&self, kind: Kind, x: Value, state: &[Value]) -> Result<Vec<Value>> {
        let (b, h) = (self.b, state[0]);
        let recurrent = b.add(b.matmul((self.round)(b, h), self.weights), self.bias)?;
        match kind {
            Kind::Rnn => Ok(vec![self.activate(0, b.add(x, recurrent))?]),
            Kind::Gru => Ok(vec![self.gru(x, h, recurrent)?]),
            Kind::Lstm => self.lstm(b.add(x, recurrent)?, state[1]),
        }
    }

    fn gru(&self, x: Value, h: Value, recurrent: Value) -> Result<Value> {
        let b = self.b;
        let ([x_update, x_reset, x_new], [update, reset, new]) =
            (b.chunks(x, 1)?, b.chunks(recurrent, 1)?);
        let update = self.activate(0, b.add(x_update, update))?;
        let reset = self.activate(0, b.add(x_reset, reset))?;
        let new = if self.node.flag("linear_before_reset") {
            b.mul(reset, new)
        } else {
            let ([_, _, weights], [_, _, bias]) =
                (b.chunks(self.weights, 1)?, b.chunks(self.bias, 0)?);
            b.add(b.matmul(b.mul(reset, h), weights), bias)
        };
        let new = self.activate(1, b.add(x_new, new));
        b.add(b.mul(b.sub(1.0, update), new), b.mul(update, h))
    }

    fn lstm(&self, gates: Value, cell: Value) -> Result<Vec<Value>> {
        let b = self.b;
        let [input, output, forget, new] = b.chunks(gates, 1)?;
        let peepholes = self.peepholes.map(|all| b.chunks::<3>(all, 0)).transpose()?;
        let gate = |sum: Value, which: usize, cell: Value| {
            self.activate(
                0,
                plus(b, sum, peepholes.map(|all| b.mul(all[which], cell)).transpose()?),
            )
        };
        let input = gate(input, 0, cell)?;
        let forget =
            if self.node.flag("input_forget") { b.sub(1.0, input) } else { gate(forget, 2, cell) };
        let cell = b.add(b.mul(forget, cell), b.mul(input, self.activate(1, new)))?;
        Ok(vec![b.mul(gate(output, 1, cell), self.activate(2, cell))?, cell])
    }
}
