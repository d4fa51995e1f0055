//! Products of quantised codes: 8-bit integers with zero points, and weights packed in 4 bits.
//!
//! An 8-bit product stays in 8 bits. Zero points become corrections to its i32 result:
//! `sum((x - a)(y - b)) = sum(x y) - b sum(x) - a sum(y - b)`.

use super::{Builder, Dim, IntoValue, Op, ReduceKind::Sum, Sliding, Value};
use crate::error::require;
use crate::tensor::Scalar;
use crate::{DType, Result};

/// With more taps, a sum of products of codes less their zero points may not be exact in f32.
const MOST_EXACT_TAPS: i64 = (1 << f32::MANTISSA_DIGITS) / (255 * 255);

/// Codes of 8 bits, with their i32 zero point.
#[derive(Clone, Copy)]
pub struct Codes {
    pub values: Value,
    zero: Option<Value>,
}

impl Codes {
    /// Takes i8 or u8 values, and a zero point of any type.
    pub fn new(b: &Builder, values: Value, zero: Option<Value>) -> Result<Self> {
        let dtype = b.dtype(values);
        require!(matches!(dtype, DType::I8 | DType::U8), "expected 8-bit integers, found {dtype}");
        let zero = match zero.map(|zero| (zero, b.known_number(zero))) {
            None => None,
            Some((_, Some(number))) => Self::fixed_zero(b, number.to_i128())?,
            Some((zero, None)) => Some(b.cast(zero, DType::I32)?),
        };
        Ok(Self { values, zero })
    }

    fn fixed_zero(b: &Builder, zero: i128) -> Result<Option<Value>> {
        (zero != 0).then(|| b.scalar(Scalar::new(zero as i32))).transpose()
    }

    /// The same numbers with i8 values, which all matrix instructions take.
    fn signed(self, b: &Builder) -> Result<Self> {
        const SHIFT: i32 = 128;
        if b.dtype(self.values) == DType::I8 {
            return Ok(self);
        }
        let known = self.zero.map_or(Some(0), |zero| b.known_number(zero).map(Scalar::to_i128));
        let zero = match known {
            Some(zero) => Self::fixed_zero(b, zero - i128::from(SHIFT))?,
            None => self.zero.map(|zero| b.sub(zero, SHIFT)).transpose()?,
        };
        Ok(Self { values: b.cast(b.sub(self.wide(b), SHIFT), DType::I8)?, zero })
    }

    fn wide(self, b: &Builder) -> Result<Value> {
        b.cast(self.values, DType::I32)
    }

    fn centred(self, b: &Builder) -> Result<Value> {
        self.zero.map_or(self.wide(b), |zero| b.sub(self.wide(b), zero))
    }
}

impl Builder {
    fn known_number(&self, x: Value) -> Option<Scalar> {
        self.module().literal(x).filter(|tensor| tensor.len() == 1).map(|tensor| tensor.get(0))
    }

    /// A parameter of a product's left operand, which has one value for each row if it is a vector.
    pub fn per_row(&self, parameter: Value) -> Result<Value> {
        if self.rank(parameter) == 1 { self.unsqueeze(parameter, 1) } else { Ok(parameter) }
    }

    /// [`Self::matmul`] of codes less their zero points, in i32.
    pub fn integer_matmul(&self, x: Codes, y: Codes) -> Result<Value> {
        let (b, x, y) = (self, x.signed(self)?, y.signed(self)?);
        let shape = b.shape(b.matmul(x.values, y.values)?);
        let matrix = |codes: Codes, axis| match b.rank(codes.values) {
            1 => b.unsqueeze(codes.values, axis).map(|values| Codes { values, ..codes }),
            _ => Ok(codes),
        };
        let (x, y) = (matrix(x, 0)?, matrix(y, 1)?);
        let mut product = b.matmul(x.values, y.values)?;
        if let Some(zero) = y.zero {
            let rows = b.reduce(Sum, x.wide(b), &[b.rank(x.values) - 1]);
            product = b.sub(product, b.mul(rows, zero))?;
        }
        if let Some(zero) = x.zero {
            let columns = b.reduce(Sum, y.centred(b), &[b.rank(y.values) - 2]);
            product = b.sub(product, b.mul(columns, b.per_row(zero)))?;
        }
        b.reshape(product, &shape)
    }

    /// [`Op::Convolution`] of codes less their zero points, in i32. The image has one zero point,
    /// and the weights may have a vector of them.
    pub fn integer_convolution(
        &self,
        x: Codes,
        w: Codes,
        mut sliding: Vec<Sliding>,
        groups: usize,
    ) -> Result<Value> {
        let (b, rank, shape) = (self, self.rank(x.values), self.shape(w.values));
        let by_output = |w: Codes| {
            w.zero.map(|zero| b.along(zero, 0, rank)).transpose().map(|zero| Codes { zero, ..w })
        };
        // A depthwise convolution has no use for matrix instructions.
        if groups > 1 && shape[1] == 1 && Dim::product(&shape[2..]).bounds().1 <= MOST_EXACT_TAPS {
            let [x, w] = [x, by_output(w)?].map(|codes| b.cast(codes.centred(b), DType::F32));
            return b
                .cast(b.instruction(Op::Convolution { sliding, groups }, &[x?, w?]), DType::I32);
        }
        let (x, w) = (x.signed(b)?, by_output(w.signed(b)?)?);
        let mut input = x.values;
        if let Some(zero) = x.zero {
            // Padding stands for real zero.
            let take = |axis: &mut Sliding| {
                (
                    std::mem::replace(&mut axis.before, Dim::ZERO),
                    std::mem::replace(&mut axis.after, Dim::ZERO),
                )
            };
            let amounts =
                [vec![(Dim::ZERO, Dim::ZERO); 2], sliding.iter_mut().map(take).collect()].concat();
            input = b.pad_with(input, amounts, zero)?;
        }
        let convolve = |weights| {
            b.instruction(Op::Convolution { sliding: sliding.clone(), groups }, &[input, weights])
        };
        let mut product = convolve(w.values)?;
        if let Some(zero) = w.zero {
            let mut shape = shape;
            let per_group = std::mem::replace(&mut shape[0], groups.into()).floor_div(groups);
            let sums = b.repeat(convolve(b.full(Scalar::new(1i8), &shape)?), 1, per_group);
            product = b.sub(product, b.mul(sums, b.move_axis(zero, 0, 1)))?;
        }
        if let Some(zero) = x.zero {
            let sums = b.reduce(Sum, w.centred(b), &Vec::from_iter(1..rank));
            product = b.sub(product, b.mul(b.move_axis(sums, 0, 1), zero))?;
        }
        Ok(product)
    }

    /// Pads with a scalar that need not be constant.
    pub fn pad_with(&self, x: Value, amounts: Vec<(Dim, Dim)>, fill: Value) -> Result<Value> {
        if amounts.iter().all(|(before, after)| *before == 0 && *after == 0) {
            return Ok(x);
        }
        if let Some(fill) = self.known_number(fill) {
            return self.pad(x, amounts, fill);
        }
        let no = Scalar::from_i128(DType::Bool, 0);
        let inside = self.pad(self.not(self.full(no, &self.shape(x))), amounts.clone(), no);
        self.select(inside, self.pad(x, amounts, no), self.cast(fill, self.dtype(x)))
    }

    /// The fields of `width` bits in each element, lowest first, along a new last axis.
    pub fn fields(&self, x: impl IntoValue, width: usize, count: usize) -> Result<Value> {
        let (b, x) = (self, x.into_value()?);
        let shifts = b.cast(b.mul(b.iota(&[count.into()], 0), width as i64), b.dtype(x));
        b.and(b.shift_right(b.unsqueeze(x, b.rank(x)), shifts), (1i64 << width) - 1)
    }

    /// [`Op::PackedDot`] in primitives, for targets that have no kernel for it.
    pub fn decomposed_packed_dot(&self, inputs: &[Value]) -> Result<Value> {
        require!(inputs.len() >= 3, "a packed dot needs three inputs");
        let (b, x, wide) = (self, inputs[0], self.dtype(inputs[0]).arithmetic());
        let of_blocks = |parameter| b.unsqueeze(b.cast(parameter, wide), 2);
        let codes = b.cast(b.merge(b.fields(inputs[1], 4, 2), 2..4), wide);
        let centred = match inputs.get(3) {
            Some(&zeros) => b.sub(codes, of_blocks(zeros)),
            None => b.sub(codes, 8),
        };
        let weights = b.cast(b.mul(centred, of_blocks(inputs[2])), b.dtype(x));
        b.matmul(x, b.transpose(b.merge(weights, 1..3)))
    }
}
