//! Recurrent layers: one product for the inputs of all steps, then a loop over the steps.
//! The two directions are a batch in one loop, where they can be.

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
    layer(b, node, kind, [node.input(1)?, node.input(2)?], None)
}

/// The whole input, and the state at each step, are rounded to 8 bits over their own ranges.
fn quantized_lstm(b: &Builder, node: &Node) -> Result<Vec<Value>> {
    let weights = |position: usize, scale: usize| {
        // There is a parameter for each direction, or for each of its columns.
        let spread = |x| if b.rank(x) == 1 { b.along(x, 0, 3) } else { b.unsqueeze(x, 1) };
        b.transpose(
            Quantization::at(b, node, scale)?
                .arranged(b, &spread)?
                .dequantize(b, node.item(position)),
        )
    };
    let round: Rounding = |b, x| {
        let [codes, scale, zero] = dynamic_quantize(b, x)?;
        Quantization { scale, zero: Some(zero) }.dequantize(b, &codes.into())
    };
    layer(b, node, Kind::Lstm, [weights(1, 8)?, weights(2, 10)?], Some(round))
}

fn layer(
    b: &Builder,
    node: &Node,
    kind: Kind,
    [w, r]: [Value; 2],
    round: Option<Rounding>,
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
    let oriented = |direction: usize, x: Value| match (backwards[direction], lengths) {
        (false, _) => Ok(x),
        (true, None) => b.reverse(x, 0),
        (true, Some(lengths)) => reverse_prefixes(b, x, lengths),
    };
    let (directions, each) = (backwards.len(), activations.len() / backwards.len());
    let biases = node
        .optional(3)
        .map_or_else(|| b.zeros(b.dtype(x), &[directions.into(), b.length(r, 1)? * 2]), Ok);
    let [input_bias, state_bias] = b.chunks(biases, 1)?;
    // A state that is rounded has a range of its own.
    let are_alike =
        round.is_none() && activations[..each] == activations[activations.len() - each..];
    let (together, round) = (if are_alike { directions } else { 1 }, round.unwrap_or(|_, x| Ok(x)));

    let mut columns = [Vec::new(), Vec::new(), Vec::new()];
    for first in (0..directions).step_by(together) {
        let own = |x: Value| b.narrow(x, 0, first, together);
        let inputs = (first..first + together).map(|direction| {
            let product = b.matmul(round(b, x), b.transpose(b.index(w, 0, direction)));
            oriented(direction, b.add(product, b.index(input_bias, 0, direction))?)
        });
        let inputs = b.stack(&inputs.collect::<Result<Vec<_>>>()?, 1)?;
        let by_row = |x: Value| b.unsqueeze(own(x), 1);
        let peepholes = node.optional(7).map(by_row).transpose()?;
        let captured = [inputs, b.transpose(own(r))?, by_row(state_bias)?];
        let captured: Vec<_> = captured.into_iter().chain(peepholes).chain(lengths).collect();
        let shape = [together.into(), batch.clone(), hidden.clone()];
        let initial = |position| match node.optional(position) {
            Some(state) => b.conform(own(time_first(state)?), &shape),
            None => b.zeros(b.dtype(x), &shape),
        };
        let state =
            (5..if kind == Kind::Lstm { 7 } else { 6 }).map(initial).collect::<Result<Vec<_>>>()?;
        let activations = &activations[first * each..];

        let step = |scope: &Scope, index, state: &[Value], captured: &[Value]| {
            let b = &scope.builder;
            let (weights, bias, peepholes) =
                (captured[1], captured[2], peepholes.map(|_| captured[3]));
            let cell = Cell { b, node, activations, round, weights, bias, peepholes };
            let mut next = cell.advance(kind, captured[0], &|x| scope.pick(x, 0, index), state)?;
            next.push(next[0]);
            let Some(&lengths) = lengths.and(captured.last()) else { return Ok(next) };
            // Past its length an entry keeps its state, and puts out zeros.
            let running = b.less(index, b.along(lengths, 1, 3))?;
            let idle = state.iter().copied().chain([b.zeros(b.dtype(state[0]), &[])?]);
            next.into_iter().zip(idle).map(|(new, old)| b.select(running, new, old)).collect()
        };
        let results = node.scope.steps(&steps, &state, &captured, 1, &step)?;
        for at in 0..together {
            columns[0].push(oriented(first + at, b.index(results[state.len()], 1, at)?)?);
        }
        columns[1..]
            .iter_mut()
            .zip(&results[..state.len()])
            .for_each(|(column, &y)| column.push(y));
    }
    let y = b.stack(&columns[0], 1);
    let states = columns[1..].iter().filter(|column| !column.is_empty());
    let states = states.map(|column| {
        let last = b.concat(column, 0)?;
        // As in ONNX Runtime, an entry of no steps ends with zeros, whatever it began with.
        let zeroed = |lengths| b.select(b.less(0, b.along(lengths, 1, 3)), last, 0);
        time_first(lengths.map_or(Ok(last), zeroed)?)
    });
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

/// The recurrence of one direction or both. States are `[direction, batch, hidden]`.
struct Cell<'a, 'm> {
    b: &'a Builder,
    node: &'a Node<'a, 'm>,
    activations: &'a [Activation],
    round: Rounding,
    /// `[direction, hidden, gates * hidden]`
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

    /// The next state, given the input's share of each gate at all steps, and a way to take this step's.
    fn advance(
        &self,
        kind: Kind,
        x: Value,
        now: &dyn Fn(Value) -> Result<Value>,
        state: &[Value],
    ) -> Result<Vec<Value>> {
        let (b, h) = (self.b, state[0]);
        let recurrent = b.add(b.matmul((self.round)(b, h), self.weights), self.bias)?;
        match kind {
            Kind::Rnn => Ok(vec![self.activate(0, b.add(now(x), recurrent))?]),
            // Each gate takes its own share, which then needs no kernel.
            Kind::Gru => Ok(vec![self.gru(b.chunks(x, 3)?.map(now), h, recurrent)?]),
            Kind::Lstm => self.lstm(b.add(now(x), recurrent)?, state[1]),
        }
    }

    fn gru(&self, x: [Result<Value>; 3], h: Value, recurrent: Value) -> Result<Value> {
        let b = self.b;
        let ([x_update, x_reset, x_new], [update, reset, new]) = (x, b.chunks(recurrent, 2)?);
        let update = self.activate(0, b.add(x_update, update))?;
        let reset = self.activate(0, b.add(x_reset, reset))?;
        let new = if self.node.flag("linear_before_reset") {
            b.mul(reset, new)
        } else {
            let ([_, _, weights], [_, _, bias]) =
                (b.chunks(self.weights, 2)?, b.chunks(self.bias, 2)?);
            b.add(b.matmul(b.mul(reset, h), weights), bias)
        };
        let new = self.activate(1, b.add(x_new, new));
        b.add(b.mul(b.sub(1.0, update), new), b.mul(update, h))
    }

    fn lstm(&self, gates: Value, cell: Value) -> Result<Vec<Value>> {
        let b = self.b;
        let [input, output, forget, new] = b.chunks(gates, 2)?;
        let peepholes = self.peepholes.map(|all| b.chunks::<3>(all, 2)).transpose()?;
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
