//! Fourier transforms, windows and mel filters.

use std::f64::consts::{LN_10, TAU};

use super::{Lowering::One, Node, Table};
use crate::error::require;
use crate::ir::{Builder, Dim, Range, Sliding, Value};
use crate::{DType, Result};

pub const OPERATORS: Table = &[
    ("BlackmanWindow", One(|b, node| cosine_window(b, node, &[0.42, -0.5, 0.08]))),
    ("DFT", One(dft)),
    ("HammingWindow", One(hamming_window)),
    ("HannWindow", One(|b, node| cosine_window(b, node, &[0.5, -0.5]))),
    ("MelWeightMatrix", One(mel_weight_matrix)),
    ("STFT", One(stft)),
];

/// A transform up to this long is one matrix product. A longer one is factored.
const DIRECT_LENGTH: i64 = 512;

fn hamming_window(b: &Builder, node: &Node) -> Result<Value> {
    match node.opset {
        ..29 => cosine_window(b, node, &[25.0 / 46.0, -21.0 / 46.0]),
        _ => cosine_window(b, node, &[node.float("alpha", 0.54), -node.float("beta", 0.46)]),
    }
}

fn cosine_window(b: &Builder, node: &Node, coefficients: &[f64]) -> Result<Value> {
    let size = node.scope.size(node.input(0)?)?;
    let period = b.number(&(&size - i64::from(node.int("periodic", 1) == 0)), DType::F64);
    let turn = b.div(b.cast(b.iota(&[size], 0), DType::F64), period)?;
    let term =
        |harmonic: usize| b.mul(b.cos(b.mul(turn, TAU * harmonic as f64)), coefficients[harmonic]);
    let sum = (1..coefficients.len()).fold(term(0), |sum, harmonic| b.add(sum, term(harmonic)));
    b.cast(sum, node.dtype("output_datatype", DType::F32)?)
}

/// A signal along the last axis. A real one has no imaginary part.
#[derive(Clone, Copy)]
struct Complex(Value, Option<Value>);

impl Complex {
    /// Reads the layout in which a last axis of 1 or 2 holds the parts.
    fn from_parts(b: &Builder, node: &Node, x: Value) -> Result<Self> {
        let last = crate::onnx::node::axis(-1, b.rank(x))?;
        let parts = node.scope.demand_size(&b.length(x, last)?)?;
        require!(matches!(parts, 1 | 2), "the last axis must hold 1 or 2 parts, not {parts}");
        let part = |position: usize| b.widen(b.index(x, last, position));
        Ok(Self(part(0)?, (parts == 2).then(|| part(1)).transpose()?))
    }

    fn into_parts(self, b: &Builder, dtype: DType) -> Result<Value> {
        b.cast(b.stack(&Vec::from_iter([self.0].into_iter().chain(self.1)), b.rank(self.0)), dtype)
    }

    fn map(self, change: &dyn Fn(Value) -> Result<Value>) -> Result<Self> {
        Ok(Self(change(self.0)?, self.1.map(change).transpose()?))
    }

    /// The complex product, where `times` multiplies real parts.
    fn product(
        self,
        b: &Builder,
        [cos, sin]: [Value; 2],
        times: &dyn Fn(Value, Value) -> Result<Value>,
    ) -> Result<Self> {
        let (real, imaginary) = (times(self.0, cos)?, times(self.0, sin)?);
        Ok(match self.1 {
            None => Self(real, Some(imaginary)),
            Some(other) => {
                Self(b.sub(real, times(other, sin))?, Some(b.add(imaginary, times(other, cos))?))
            }
        })
    }

    /// The first `kept` terms of the unscaled transform. `sign` is that of the exponent.
    fn transform(self, b: &Builder, kept: &Dim, sign: f64) -> Result<Self> {
        let last = b.rank(self.0) - 1;
        let length = b.length(self.0, last)?;
        // exp(sign 2 pi i row column / length)
        let roots = |rows: &Dim, columns: &Dim| -> Result<[Value; 2]> {
            let power =
                b.rem(b.mul(b.positions(rows, 0, 2), b.positions(columns, 1, 2)), b.size(&length));
            let angle =
                b.div(b.mul(b.cast(power, DType::F64), sign * TAU), b.number(&length, DType::F64))?;
            Ok([b.cast(b.cos(angle), b.dtype(self.0))?, b.cast(b.sin(angle), b.dtype(self.0))?])
        };
        let long = length.constant().filter(|&length| length > DIRECT_LENGTH);
        let Some(factor) =
            long.and_then(|length| (2..=DIRECT_LENGTH).rfind(|factor| length % factor == 0))
        else {
            return self.product(b, roots(&length, kept)?, &|x, roots| b.matmul(x, roots));
        };
        let (factor, rest) = (Dim::from(factor), length.floor_div(factor));
        let columns = self
            .map(&|x| b.transpose(b.split_axis(x, last, &factor)))?
            .transform(b, &factor, sign)?;
        let twisted = columns.product(b, roots(&rest, &factor)?, &|x, roots| b.mul(x, roots))?;
        let rows = twisted.map(&|x| b.transpose(x))?.transform(b, &rest, sign)?;
        rows.map(&|x| b.narrow(b.merge(b.transpose(x), last..last + 2), last, 0, kept))
    }
}

/// Cuts or pads an axis to a length.
fn fitted(b: &Builder, x: Value, axis: usize, length: &Dim) -> Result<Value> {
    let padded = b.pad_axis(x, axis, 0, (length - b.length(x, axis)?).greatest(0));
    b.slice_axis(padded, axis, Range::new(0, length))
}

fn dft(b: &Builder, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    let (inverse, onesided) = (node.flag("inverse"), node.flag("onesided"));
    let axis =
        node.scalar(2)?.map_or(node.int("axis", if node.opset < 20 { 1 } else { -2 }), |axis| {
            axis.to_i128() as i64
        });
    let axis = crate::onnx::node::axis(axis, b.rank(x))?;
    require!(axis + 1 < b.rank(x), "the last axis holds the parts, and cannot be transformed");
    let (given, last) = (b.length(x, axis)?, b.rank(x) - 2);
    let length = match node.optional(1) {
        Some(length) => node.scope.size(length)?,
        None if inverse && onesided => (given - 1) * 2,
        None => given,
    };
    let half = length.floor_div(2) + 1;
    let mut signal = Complex::from_parts(b, node, x)?.map(&|x| b.move_axis(x, axis, last))?;
    let dtype = b.dtype(signal.0);
    if inverse && onesided {
        // Each term but the first and the middle one stands for its conjugate too.
        let twice = b.mul(b.positions(&half, 0, 1), 2)?;
        let paired = b.and(b.less(0, twice), b.less(twice, b.size(&length)));
        let weight = b.add(b.cast(paired, dtype), 1)?;
        signal = signal.map(&|x| b.mul(fitted(b, x, last, &half), weight))?;
    }
    let signal = signal.map(&|x| fitted(b, x, last, &length))?;
    let spectrum = match inverse {
        true => signal.transform(b, &length, 1.0)?.map(&|x| b.div(x, b.number(&length, dtype)))?,
        false => signal.transform(b, if onesided { &half } else { &length }, -1.0)?,
    };
    let spectrum = Complex(spectrum.0, spectrum.1.filter(|_| !(inverse && onesided)));
    spectrum.map(&|x| b.move_axis(x, last, axis))?.into_parts(b, b.dtype(x))
}

fn stft(b: &Builder, node: &Node) -> Result<Value> {
    let (x, window) = (node.input(0)?, node.optional(2));
    let samples = b.length(x, 1)?;
    let step = node.scope.demand_integers(b.reshape(node.input(1), &[])?)?[0];
    require!(step > 0, "the frame step must be positive, not {step}");
    let length = match (window, node.optional(3)) {
        (Some(window), _) => b.length(window, 0)?,
        (None, Some(length)) => node.scope.size(length)?,
        (None, None) => samples.clone(),
    };
    let sliding =
        Sliding { stride: step as usize, dilation: 1, before: Dim::ZERO, after: Dim::ZERO };
    let taps =
        super::pooling::tap_positions(b, &sliding, &sliding.positions(&samples, &length), &length)?;
    let signal = Complex::from_parts(b, node, if b.rank(x) == 2 { b.unsqueeze(x, 2)? } else { x })?;
    let frames = signal.map(&|x| {
        let frames = b.gather(x, 1, &[taps])?;
        window.map_or(Ok(frames), |window| b.mul(frames, b.widen(window)))
    })?;
    let kept = if node.int("onesided", 1) != 0 { length.floor_div(2) + 1 } else { length };
    frames.transform(b, &kept, -1.0)?.into_parts(b, b.dtype(x))
}

fn mel_weight_matrix(b: &Builder, node: &Node) -> Result<Value> {
    let (filters, length) = (node.scope.size(node.input(0)?)?, node.scope.size(node.input(1)?)?);
    let number = |position| b.cast(b.reshape(node.input(position), &[]), DType::F64);
    let mel = |hertz| b.mul(b.log1p(b.div(hertz, 700)), 2595.0 / LN_10);
    let (lowest, points) = (mel(number(3))?, &filters + 2);
    let step = b.div(b.sub(mel(number(4)), lowest), b.number(&points, DType::F64));
    let mels = b.add(b.mul(b.cast(b.iota(&[points], 0), DType::F64), step), lowest);
    let hertz = b.mul(b.expm1(b.mul(mels, LN_10 / 2595.0)), 700);
    let edges = b.floor(b.div(b.mul(hertz, b.number(&(&length + 1), DType::F64)), number(2)))?;
    let (low, centre, high) = (
        b.narrow(edges, 0, 0, &filters)?,
        b.narrow(edges, 0, 1, &filters)?,
        b.narrow(edges, 0, 2, &filters)?,
    );
    let bin = b.cast(b.positions(&(length.floor_div(2) + 1), 0, 2), DType::F64)?;
    let rising = b.div(b.sub(bin, low), b.max(b.sub(centre, low), 1));
    let falling = b.div(b.sub(high, bin), b.max(b.sub(high, centre), 1));
    let slope = b.max(b.select(b.less(bin, centre), rising, falling), 0);
    b.cast(b.select(b.equal(bin, centre), 1, slope), node.dtype("output_datatype", DType::F32)?)
}
