//! The builder's conveniences: NumPy broadcasting, plain numbers as operands, and calls that nest.

use super::{Builder, Dim, Op, Range, ReduceKind, ScalarOp, Shape, Type, Value};
use crate::tensor::Scalar;
use crate::{DType, Error, Result, Tensor};

/// A value, or a result that may hold one, so that builder calls nest without `?`.
pub trait IntoValue {
    fn into_value(self) -> Result<Value>;
}

impl IntoValue for Value {
    fn into_value(self) -> Result<Value> {
        Ok(self)
    }
}

impl IntoValue for Result<Value> {
    fn into_value(self) -> Result<Value> {
        self
    }
}

/// An operand of element-wise arithmetic. A plain number takes the type of the other operands.
pub enum Operand {
    Value(Result<Value>),
    Number(Scalar),
}

impl<T: IntoValue> From<T> for Operand {
    fn from(value: T) -> Self {
        Self::Value(value.into_value())
    }
}

impl From<f64> for Operand {
    fn from(number: f64) -> Self {
        Self::Number(Scalar::new(number))
    }
}

impl From<i64> for Operand {
    fn from(number: i64) -> Self {
        Self::Number(Scalar::new(number))
    }
}

impl From<i32> for Operand {
    fn from(number: i32) -> Self {
        i64::from(number).into()
    }
}

macro_rules! unary {
    ($($method:ident $op:ident),*) => {$(
        pub fn $method(&self, x: impl IntoValue) -> Result<Value> {
            self.pointwise(ScalarOp::$op, vec![x.into()])
        }
    )*};
}

macro_rules! binary {
    ($($method:ident $op:ident),*) => {$(
        pub fn $method(&self, a: impl Into<Operand>, b: impl Into<Operand>) -> Result<Value> {
            self.pointwise(ScalarOp::$op, vec![a.into(), b.into()])
        }
    )*};
}

impl Builder {
    unary!(neg Neg, abs Abs, not Not, floor Floor, ceil Ceil, round Round, sqrt Sqrt, exp Exp, expm1 Expm1);
    unary!(log Log, log1p Log1p, sin Sin, cos Cos, tanh Tanh, erf Erf, sigmoid Sigmoid, gelu Gelu);
    binary!(add Add, sub Sub, mul Mul, div Div, rem Rem, pow Pow, min Min, max Max, and And, or Or, xor Xor);
    binary!(shift_left ShiftLeft, shift_right ShiftRight, equal Equal, less Less, less_equal LessEqual);

    pub fn select(
        &self,
        condition: impl IntoValue,
        a: impl Into<Operand>,
        b: impl Into<Operand>,
    ) -> Result<Value> {
        self.pointwise(ScalarOp::Select, vec![condition.into(), a.into(), b.into()])
    }

    pub fn is_nan(&self, x: impl IntoValue) -> Result<Value> {
        let x = x.into_value()?;
        self.not(self.equal(x, x))
    }

    /// GELU by its approximation with `tanh`.
    pub fn tanh_gelu(&self, x: impl IntoValue) -> Result<Value> {
        let (b, input) = (self, x.into_value()?);
        // (1 + tanh(u)) / 2 is sigmoid(2 u), which does not cancel for negative u.
        let (x, slope) = (b.widen(input)?, 2.0 * std::f64::consts::FRAC_2_PI.sqrt());
        let gate = b.mul(x, b.add(b.mul(b.mul(x, x), 0.044715 * slope), slope));
        b.cast(b.mul(x, b.sigmoid(gate)), b.dtype(input))
    }

    /// The same bits as another type of their size.
    pub fn bitcast(&self, x: impl IntoValue, to: DType) -> Result<Value> {
        self.pointwise(ScalarOp::Bitcast(to), vec![x.into()])
    }

    pub fn cast(&self, x: impl IntoValue, to: DType) -> Result<Value> {
        let x = x.into_value()?;
        if self.dtype(x) == to {
            Ok(x)
        } else {
            self.instruction(Op::Pointwise(ScalarOp::Cast(to)), &[x])
        }
    }

    /// Applies `op` after broadcasting the operands against each other.
    pub fn pointwise(&self, op: ScalarOp, operands: Vec<Operand>) -> Result<Value> {
        let typed = operands.iter().skip(usize::from(op == ScalarOp::Select)).find_map(|operand| {
            match operand {
                Operand::Value(Ok(value)) => Some(self.dtype(*value)),
                _ => None,
            }
        });
        let values = operands.into_iter().map(|operand| match operand {
            Operand::Value(value) => value,
            Operand::Number(number) => self.scalar(number.cast(typed.unwrap_or(number.dtype()))),
        });
        let values = self.broadcast_together(&values.collect::<Result<Vec<_>>>()?)?;
        self.instruction(Op::Pointwise(op), &values)
    }

    pub fn scalar(&self, value: Scalar) -> Result<Value> {
        self.literal(Tensor::scalar(value))
    }

    /// A tensor with one value throughout.
    pub fn full(&self, value: Scalar, shape: &[Dim]) -> Result<Value> {
        self.broadcast(self.scalar(value), shape)
    }

    /// A size as an i64 scalar.
    pub fn size(&self, size: &Dim) -> Result<Value> {
        match size.constant() {
            Some(value) => self.scalar(Scalar::new(value)),
            None => self.instruction(Op::Size(size.clone()), &[]),
        }
    }

    /// Each element's i64 index along `axis` of `shape`.
    pub fn iota(&self, shape: &[Dim], axis: usize) -> Result<Value> {
        let length = shape
            .get(axis)
            .ok_or_else(|| Error::invalid_model(format!("{shape:?} has no axis {axis}")))?;
        let mut line = vec![Dim::ONE; shape.len()];
        line[axis] = length.clone();
        self.broadcast(self.reshape(self.instruction(Op::Iota(length.clone()), &[]), &line), shape)
    }

    pub fn reshape(&self, x: impl IntoValue, shape: &[Dim]) -> Result<Value> {
        let x = x.into_value()?;
        if self.shape(x) == shape {
            return Ok(x);
        }
        let reshaped = self.instruction(Op::Reshape(shape.to_vec()), &[x])?;
        self.assume_equal(&self.ty(x).elements(), &Dim::product(shape))?;
        Ok(reshaped)
    }

    pub fn permute(&self, x: impl IntoValue, axes: &[usize]) -> Result<Value> {
        let x = x.into_value()?;
        let unchanged = axes.iter().copied().eq(0..self.rank(x));
        if unchanged { Ok(x) } else { self.instruction(Op::Permute(axes.to_vec()), &[x]) }
    }

    /// Swaps the last two axes.
    pub fn transpose(&self, x: impl IntoValue) -> Result<Value> {
        let x = x.into_value()?;
        let mut axes: Vec<_> = (0..self.rank(x)).collect();
        axes[self.rank(x).saturating_sub(2)..].reverse();
        self.permute(x, &axes)
    }

    pub fn slice(&self, x: impl IntoValue, ranges: Vec<Range>) -> Result<Value> {
        let x = x.into_value()?;
        let unchanged =
            ranges.iter().cloned().eq(self.shape(x).iter().map(|size| Range::new(0, size)));
        if unchanged { Ok(x) } else { self.instruction(Op::Slice(ranges), &[x]) }
    }

    /// Slices one axis and keeps the others whole.
    pub fn slice_axis(&self, x: impl IntoValue, axis: usize, range: Range) -> Result<Value> {
        let x = x.into_value()?;
        let shape = self.shape(x);
        let mut ranges: Vec<_> = shape.iter().map(|size| Range::new(0, size)).collect();
        *ranges
            .get_mut(axis)
            .ok_or_else(|| Error::invalid_model(format!("{shape:?} has no axis {axis}")))? = range;
        self.slice(x, ranges)
    }

    /// Gives `x` the shape `shape`, which is assumed to be its own shape written another way.
    pub fn conform(&self, x: impl IntoValue, shape: &[Dim]) -> Result<Value> {
        let x = x.into_value()?;
        let own = self.shape(x);
        if own.len() != shape.len() || own.iter().zip(shape).any(|(a, b)| a.differs_from(b)) {
            return Err(Error::invalid_model(format!(
                "the shapes {own:?} and {shape:?} do not agree"
            )));
        }
        own.iter().zip(shape).try_for_each(|(a, b)| self.assume_equal(a, b))?;
        self.slice(x, shape.iter().map(|size| Range::new(0, size)).collect())
    }

    /// Broadcasts as NumPy does. A symbolic size is assumed to match, unless it cannot exceed 1.
    pub fn broadcast(&self, x: impl IntoValue, shape: &[Dim]) -> Result<Value> {
        let x = x.into_value()?;
        let own = self.shape(x);
        if own == shape {
            return Ok(x);
        }
        let added = shape.len().checked_sub(own.len());
        let added = added.ok_or_else(|| {
            Error::invalid_model(format!("cannot broadcast {own:?} to {shape:?}"))
        })?;
        let padded = [vec![Dim::ONE; added], own].concat();
        let kept: Shape = padded
            .iter()
            .zip(shape)
            .map(|(from, to)| if stretches(from, to) { Dim::ONE } else { to.clone() })
            .collect();
        let x = self.conform(self.reshape(x, &padded), &kept)?;
        if kept == shape { Ok(x) } else { self.instruction(Op::Broadcast(shape.to_vec()), &[x]) }
    }

    pub fn broadcast_together(&self, values: &[Value]) -> Result<Vec<Value>> {
        let common = values
            .iter()
            .try_fold(Shape::new(), |shape, &value| broadcast_shapes(&shape, &self.shape(value)))?;
        values.iter().map(|&value| self.broadcast(value, &common)).collect()
    }

    pub fn concat(&self, parts: &[Value], axis: usize) -> Result<Value> {
        let [first, _, ..] = parts else {
            return parts
                .first()
                .copied()
                .ok_or_else(|| Error::invalid_model("there is nothing to join"));
        };
        let conform = |&part: &Value| {
            let mut shape = self.shape(*first);
            if let (Some(size), Some(own)) = (shape.get_mut(axis), self.shape(part).get(axis)) {
                *size = own.clone();
            }
            self.conform(part, &shape)
        };
        self.instruction(
            Op::Concat { axis },
            &parts.iter().map(conform).collect::<Result<Vec<_>>>()?,
        )
    }

    /// Reduces over axes in any order, which stay with length 1.
    pub fn reduce(&self, kind: ReduceKind, x: impl IntoValue, axes: &[usize]) -> Result<Value> {
        let x = x.into_value()?;
        let mut axes = axes.to_vec();
        axes.sort_unstable();
        axes.dedup();
        if axes.is_empty() { Ok(x) } else { self.instruction(Op::Reduce { kind, axes }, &[x]) }
    }

    /// The mean over axes, which stay with length 1. The sum cannot overflow a 16-bit float.
    pub fn mean(&self, x: impl IntoValue, axes: &[usize]) -> Result<Value> {
        let x = x.into_value()?;
        let Type { dtype, shape, .. } = self.ty(x);
        let sum = self.reduce(ReduceKind::Sum, self.cast(x, dtype.arithmetic()), axes)?;
        let count = Dim::product(
            shape.iter().enumerate().filter(|(axis, _)| axes.contains(axis)).map(|(_, size)| size),
        );
        self.cast(self.div(sum, self.cast(self.size(&count), dtype.arithmetic())), dtype)
    }

    pub fn softmax(&self, x: impl IntoValue, axes: &[usize]) -> Result<Value> {
        let x = x.into_value()?;
        let wide = self.widen(x)?;
        let exponentials = self.exp(self.sub(wide, self.reduce(ReduceKind::Max, wide, axes)))?;
        self.cast(
            self.div(exponentials, self.reduce(ReduceKind::Sum, exponentials, axes)),
            self.dtype(x),
        )
    }

    pub fn log_softmax(&self, x: Value, axes: &[usize]) -> Result<Value> {
        let wide = self.widen(x)?;
        let shifted = self.sub(wide, self.reduce(ReduceKind::Max, wide, axes))?;
        self.cast(self.sub(shifted, self.log_sum_exp_of_shifted(shifted, axes)), self.dtype(x))
    }

    /// `log(sum(exp(x)))` where the greatest `x` is 0. Summing its 1 apart keeps tiny terms from vanishing.
    pub fn log_sum_exp_of_shifted(&self, x: Value, axes: &[usize]) -> Result<Value> {
        // As a float, unlike a comparison, this stays in the CPU's registers.
        let is_greatest = self.max(self.add(self.floor(x), 1), 0)?;
        let ones = self.reduce(ReduceKind::Sum, is_greatest, axes);
        let rest = self.reduce(ReduceKind::Sum, self.sub(self.exp(x), is_greatest), axes);
        self.log1p(self.add(self.sub(ones, 1), rest))
    }

    /// NumPy's `matmul`: vectors are promoted and batch axes broadcast.
    pub fn matmul(&self, a: impl IntoValue, b: impl IntoValue) -> Result<Value> {
        let (a, b) = (a.into_value()?, b.into_value()?);
        let (shape_a, shape_b) = (self.shape(a), self.shape(b));
        let mismatch =
            || Error::invalid_model(format!("cannot multiply {shape_a:?} by {shape_b:?}"));
        match (&shape_a[..], &shape_b[..]) {
            ([], _) | (_, []) => Err(mismatch()),
            ([kept @ .., _], [k]) => {
                self.reshape(self.matmul(a, self.reshape(b, &[k.clone(), Dim::ONE])), kept)
            }
            ([k], [batch @ .., _, n]) => {
                let product = self.matmul(self.reshape(a, &[Dim::ONE, k.clone()]), b);
                self.reshape(product, &[batch, std::slice::from_ref(n)].concat())
            }
            ([.., k], [.., other_k, _]) if k.differs_from(other_k) => Err(mismatch()),
            ([batch_a @ .., m, k], [batch_b @ .., other_k, n]) => {
                let batch = broadcast_shapes(batch_a, batch_b)?;
                let k = if k.constant().is_some() { k } else { other_k };
                let operand = |x, own: &[Dim], matrix: [&Dim; 2]| {
                    let matrix = matrix.map(Dim::clone);
                    self.broadcast(
                        self.conform(x, &[own, &matrix].concat()),
                        &[&batch[..], &matrix].concat(),
                    )
                };
                self.instruction(
                    Op::Dot,
                    &[operand(a, batch_a, [m, k])?, operand(b, batch_b, [k, n])?],
                )
            }
        }
    }

    /// `data[.., indices.., ..]` from `axis` on; the index tensors broadcast against each other.
    pub fn gather(&self, data: impl IntoValue, axis: usize, indices: &[Value]) -> Result<Value> {
        self.instruction(
            Op::Gather { axis },
            &[vec![data.into_value()?], self.broadcast_together(indices)?].concat(),
        )
    }

    /// [`Op::Attention`] in primitives, for targets that have no kernel for it.
    pub fn decomposed_attention(
        &self,
        inputs: &[Value],
        scale: Scalar,
        zero_empty_rows: bool,
    ) -> Result<Value> {
        let [q, k, v, bias @ ..] = inputs else {
            return Err(Error::invalid_model("attention needs three inputs"));
        };
        // Unscaled scores may overflow a 16-bit float.
        let wide = self.dtype(*q).arithmetic();
        let mut scores = self.mul(
            self.matmul(self.cast(*q, wide), self.transpose(self.cast(*k, wide))),
            scale.to_f64(),
        )?;
        if let [bias] = bias {
            scores = self.add(scores, self.cast(*bias, wide))?;
        }
        let mut weights = self.softmax(scores, &[self.rank(scores) - 1])?;
        if zero_empty_rows {
            weights = self.select(self.is_nan(weights), 0.0, weights)?;
        }
        self.matmul(self.cast(weights, self.dtype(*v)), *v)
    }
}

/// Whether a size is taken to be 1, and to broadcast to another.
fn stretches(size: &Dim, to: &Dim) -> bool {
    *size == 1 || (size.bounds() == (0, 1) && to.bounds().1 > 1)
}

/// The shape that two shapes broadcast to. Of two sizes that may be equal, a constant is preferred.
pub fn broadcast_shapes(a: &[Dim], b: &[Dim]) -> Result<Shape> {
    let rank = a.len().max(b.len());
    let size = |shape: &[Dim], axis: usize| {
        (axis + shape.len()).checked_sub(rank).map_or(Dim::ONE, |own| shape[own].clone())
    };
    let common = |axis| match (size(a, axis), size(b, axis)) {
        (x, y) if stretches(&x, &y) => Ok(y),
        (x, y) if stretches(&y, &x) => Ok(x),
        (x, y) if x.differs_from(&y) => {
            Err(Error::invalid_model(format!("the shapes {a:?} and {b:?} do not broadcast")))
        }
        (x, y)
            if y.constant().is_some() || (x.as_symbol().is_none() && y.as_symbol().is_some()) =>
        {
            Ok(y)
        }
        (x, _) => Ok(x),
    };
    (0..rank).map(common).collect()
}
