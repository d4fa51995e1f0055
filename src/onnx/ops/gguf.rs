//! `DequantizePacked`: the block formats of GGUF files, apart from those with large codebooks.

use super::convert::decoded;
use super::{Item, Lowering::One, Node, Table};
use crate::ir::{Builder, Dim, IntoValue, Value, shape};
use crate::tensor::Narrow;
use crate::{DType, Error, Result, Tensor};

pub const OPERATORS: Table = &[("DequantizePacked", One(dequantize_packed))];

/// Gives the f32 elements `[blocks, ..]` of blocks.
type Decoder = fn(&Blocks) -> Result<Value>;

/// Each format's name, its elements and bytes for each block, and its formula.
const FORMATS: &[(&str, usize, usize, Decoder)] = &[
    ("q4_0", 32, 18, |x| x.scaled(x.b.sub(x.codes(2, 16, 4, 16), 8), x.half(0))),
    ("q4_1", 32, 20, |x| x.b.add(x.scaled(x.codes(4, 16, 4, 16), x.half(0)), x.half(2))),
    ("q5_0", 32, 22, |x| x.scaled(x.b.sub(x.five_bits(2), 16), x.half(0))),
    ("q5_1", 32, 24, |x| x.b.add(x.scaled(x.five_bits(4), x.half(0)), x.half(2))),
    ("q8_0", 32, 34, |x| x.scaled(x.signed(2, 32), x.half(0))),
    ("q8_1", 32, 36, |x| x.scaled(x.signed(4, 32), x.half(0))),
    ("q2_k", 256, 84, q2_k),
    ("q3_k", 256, 110, q3_k),
    ("q4_k", 256, 144, |x| with_minima(x, x.codes(16, 128, 4, 32)?)),
    ("q5_k", 256, 176, |x| {
        with_minima(x, x.joined(x.codes(48, 128, 4, 32), 4, x.codes(16, 32, 1, 32))?)
    }),
    ("q6_k", 256, 210, q6_k),
    ("q8_k", 256, 292, |x| {
        x.scaled(x.signed(4, 256), x.b.bitcast(x.word(0, DType::U32), DType::F32))
    }),
    ("iq4_nl", 32, 18, |x| x.scaled(x.nonlinear(x.codes(2, 16, 4, 16)), x.half(0))),
    ("iq4_xs", 256, 136, iq4_xs),
    ("tq1_0", 256, 54, tq1_0),
    ("tq2_0", 256, 66, |x| x.scaled(x.b.sub(x.codes(0, 64, 2, 32), 1), x.half(64))),
    ("mxfp4", 32, 17, mxfp4),
    ("nvfp4", 64, 36, nvfp4),
    ("q1_0", 128, 18, |x| x.scaled(x.b.sub(x.b.mul(x.codes(2, 16, 1, 1), 2), 1), x.half(0))),
    ("q2_0", 64, 18, |x| x.scaled(x.b.sub(x.codes(2, 16, 2, 1), 1), x.half(0))),
];

fn dequantize_packed(b: &Builder, node: &Node) -> Result<Value> {
    let name = node.text("format", "");
    let format = FORMATS.iter().find(|format| name.strip_prefix("gguf:") == Some(format.0));
    let &(_, elements, bytes, decode) = format
        .ok_or_else(|| Error::unsupported(format!("the format {name:?} is not supported")))?;
    let shape = shape(node.required("shape")?.ints.iter().copied());
    let bytes =
        b.reshape(node.input(0), &[Dim::product(&shape).floor_div(elements), bytes.into()])?;
    b.cast(b.reshape(decode(&Blocks { b, bytes }), &shape), node.dtype("output_dtype", DType::F32)?)
}

/// Reads fields of all blocks at once, each as `[blocks, length]`.
struct Blocks<'a> {
    b: &'a Builder,
    bytes: Value,
}

impl Blocks<'_> {
    fn bytes(&self, start: usize, length: usize) -> Result<Value> {
        self.b.cast(self.b.narrow(self.bytes, 1, start, length), DType::I32)
    }

    fn signed(&self, start: usize, length: usize) -> Result<Value> {
        self.b.cast(self.bytes(start, length), DType::I8)
    }

    fn word(&self, start: usize, dtype: DType) -> Result<Value> {
        let join = |word, byte| self.joined(word, 8 * byte as i64, self.bytes(start + byte, 1));
        self.b.cast((1..dtype.size()).fold(self.bytes(start, 1), join), dtype)
    }

    fn half(&self, start: usize) -> Result<Value> {
        self.b.widen(self.b.bitcast(self.word(start, DType::U16), DType::F16))
    }

    /// Codes of `width` bits: each `run` bytes give all their lowest codes, then all the next.
    fn codes(&self, start: usize, length: usize, width: usize, run: usize) -> Result<Value> {
        let runs = self.b.split_axis(self.bytes(start, length), 1, length / run);
        self.b.merge(self.b.transpose(self.b.fields(runs, width, 8 / width)), 1..4)
    }

    fn joined(&self, low: Result<Value>, width: i64, high: Result<Value>) -> Result<Value> {
        self.b.or(low, self.b.shift_left(high, width))
    }

    fn five_bits(&self, start: usize) -> Result<Value> {
        self.joined(self.codes(start + 4, 16, 4, 16), 4, self.codes(start, 4, 1, 1))
    }

    fn nonlinear(&self, codes: Result<Value>) -> Result<Value> {
        let values = [-127i8, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
        self.b.gather(self.b.literal(Tensor::from_slice(&[16], &values)?), 0, &[codes?])
    }

    fn float(&self, codes: Result<Value>, format: Narrow) -> Result<Value> {
        decoded(self.b, &Item::Tensor(codes?, Some(format)))
    }

    /// Multiplies equal runs of the codes by one scale each.
    fn scaled(&self, codes: impl IntoValue, scales: impl IntoValue) -> Result<Value> {
        let codes = self.b.cast(codes, DType::F32)?;
        self.b.mul(codes, self.spread(scales.into_value()?, codes))
    }

    fn spread(&self, scales: Value, over: Value) -> Result<Value> {
        self.b.repeat(scales, 1, self.b.length(over, 1)?.floor_div(self.b.length(scales, 1)?))
    }
}

fn q2_k(x: &Blocks) -> Result<Value> {
    let [scales, minima] = x.b.chunks(x.codes(0, 16, 4, 16), 1)?;
    let values = x.scaled(x.codes(16, 64, 2, 32), x.scaled(scales, x.half(80)))?;
    x.b.sub(values, x.spread(x.scaled(minima, x.half(82))?, values))
}

fn q3_k(x: &Blocks) -> Result<Value> {
    let scales = x.b.sub(x.joined(x.codes(96, 8, 4, 8), 4, x.codes(104, 4, 2, 4)), 32);
    let codes = x.b.sub(x.joined(x.codes(32, 64, 2, 32), 2, x.codes(0, 32, 1, 32)), 4);
    x.scaled(codes, x.scaled(scales, x.half(108)))
}

/// Q4_K and Q5_K, whose eight scales and minima of six bits share twelve bytes.
fn with_minima(x: &Blocks, codes: Value) -> Result<Value> {
    let b = x.b;
    let low_nibbles: [_; 2] = b.chunks(x.codes(12, 4, 4, 4), 1)?;
    let factors = |which: usize| {
        let first = x.bytes(4 + 4 * which, 4)?;
        let second = x.joined(Ok(low_nibbles[which]), 4, b.shift_right(first, 6))?;
        x.scaled(b.concat(&[b.and(first, 63)?, second], 1), x.half(2 * which))
    };
    b.sub(x.scaled(codes, factors(0)), x.spread(factors(1)?, codes))
}

fn q6_k(x: &Blocks) -> Result<Value> {
    let codes = x.b.sub(x.joined(x.codes(0, 128, 4, 64), 4, x.codes(128, 64, 2, 32)), 32);
    x.scaled(codes, x.scaled(x.signed(192, 16), x.half(208)))
}

fn iq4_xs(x: &Blocks) -> Result<Value> {
    let scales = x.b.sub(x.joined(x.codes(4, 4, 4, 1), 4, x.codes(2, 2, 2, 1)), 32);
    x.scaled(x.nonlinear(x.codes(8, 128, 4, 16)), x.scaled(scales, x.half(0)))
}

/// Each byte is a fraction whose base-3 digits are the codes.
fn tq1_0(x: &Blocks) -> Result<Value> {
    let b = x.b;
    let mut planes = Vec::new();
    for (start, length, digits) in [(0, 32, 5), (32, 16, 5), (48, 4, 4)] {
        for digit in 0..digits {
            let rest = b.and(b.mul(x.bytes(start, length), 3i64.pow(digit)), 255);
            planes.push(b.sub(b.shift_right(b.mul(rest, 3), 8), 1)?);
        }
    }
    x.scaled(b.concat(&planes, 1), x.half(52))
}

fn mxfp4(x: &Blocks) -> Result<Value> {
    // Halving the scale and doubling the values keeps the greatest exponent finite.
    let scales = Tensor::from_fn(&[256], |exponent| 2f64.powi(exponent as i32 - 128) as f32)?;
    let values = x.b.mul(x.float(x.codes(1, 16, 4, 16), Narrow::Float4E2M1), 2);
    x.scaled(values, x.b.gather(x.b.literal(scales), 0, &[x.bytes(0, 1)?]))
}

fn nvfp4(x: &Blocks) -> Result<Value> {
    let scales = x.float(x.b.and(x.bytes(0, 4), 127), Narrow::Float8E4M3)?;
    x.scaled(
        x.float(x.codes(4, 32, 4, 8), Narrow::Float4E2M1),
        x.b.select(x.b.is_nan(scales), 0, scales),
    )
}
