//! The builder's conveniences for rearranging axes.

use super::{Builder, Dim, IntoValue, Op, Operand, Range, Value};
use crate::error::require;
use crate::tensor::Scalar;
use crate::{DType, Error, Result};

impl Builder {
    /// Inserts an axis of length 1.
    pub fn unsqueeze(&self, x: impl IntoValue, axis: usize) -> Result<Value> {
        self.regroup(x, axis..axis, &[Dim::ONE])
    }

    /// Drops axes of length 1.
    pub fn squeeze(&self, x: impl IntoValue, axes: &[usize]) -> Result<Value> {
        let x = x.into_value()?;
        let shape = self.shape(x);
        let mut kept = Vec::new();
        for (axis, size) in shape.iter().enumerate() {
            if axes.contains(&axis) {
                require!(
                    !size.differs_from(&Dim::ONE),
                    "axis {axis} of {shape:?} is not of length 1"
                );
                self.assume_equal(size, &Dim::ONE)?;
            } else {
                kept.push(size.clone());
            }
        }
        self.reshape(x, &kept)
    }

    pub fn flatten(&self, x: impl IntoValue) -> Result<Value> {
        let x = x.into_value()?;
        self.merge(x, 0..self.rank(x))
    }

    /// Replaces the axes in `axes` with others of as many elements.
    pub fn regroup(
        &self,
        x: impl IntoValue,
        axes: std::ops::Range<usize>,
        sizes: &[Dim],
    ) -> Result<Value> {
        let x = x.into_value()?;
        let mut shape = self.shape(x);
        require!(axes.start <= axes.end && axes.end <= shape.len(), "{shape:?} has too few axes");
        shape.splice(axes, sizes.iter().cloned());
        self.reshape(x, &shape)
    }

    /// Joins neighbouring axes into one.
    pub fn merge(&self, x: impl IntoValue, axes: std::ops::Range<usize>) -> Result<Value> {
        let x = x.into_value()?;
        let merged = Dim::product(self.shape(x).get(axes.clone()).unwrap_or_default());
        self.regroup(x, axes, &[merged])
    }

    /// Splits an axis into `count` groups.
    pub fn split_axis(
        &self,
        x: impl IntoValue,
        axis: usize,
        count: impl Into<Dim>,
    ) -> Result<Value> {
        let (x, count) = (x.into_value()?, count.into());
        let each = self.length(x, axis)?.floor_div(&count);
        self.regroup(x, axis..axis + 1, &[count, each])
    }

    pub fn move_axis(&self, x: impl IntoValue, from: usize, to: usize) -> Result<Value> {
        let x = x.into_value()?;
        self.length(x, from.max(to))?;
        let mut axes: Vec<_> = (0..self.rank(x)).filter(|&axis| axis != from).collect();
        axes.insert(to, from);
        self.permute(x, &axes)
    }

    /// Lays a tensor's axes from `axis` on in a tensor of rank `rank`, to broadcast against one.
    pub fn along(&self, x: impl IntoValue, axis: usize, rank: usize) -> Result<Value> {
        let x = x.into_value()?;
        let mut shape = [vec![Dim::ONE; axis], self.shape(x)].concat();
        require!(
            shape.len() <= rank,
            "{:?} does not fit from axis {axis} of rank {rank}",
            self.shape(x)
        );
        shape.resize(rank, Dim::ONE);
        self.reshape(x, &shape)
    }

    pub fn narrow(
        &self,
        x: impl IntoValue,
        axis: usize,
        start: impl Into<Dim>,
        length: impl Into<Dim>,
    ) -> Result<Value> {
        let (x, range) = (x.into_value()?, Range::new(start, length));
        let end = &range.start + &range.length;
        self.assume_equal(&end.least(self.length(x, axis)?), &end)?;
        self.slice_axis(x, axis, range)
    }

    /// One position of an axis, which is dropped.
    pub fn index(&self, x: impl IntoValue, axis: usize, position: impl Into<Dim>) -> Result<Value> {
        self.squeeze(self.narrow(x, axis, position, 1), &[axis])
    }

    /// `N` equal parts of an axis.
    pub fn chunks<const N: usize>(&self, x: impl IntoValue, axis: usize) -> Result<[Value; N]> {
        let x = x.into_value()?;
        let whole = self.length(x, axis)?;
        let each = whole.floor_div(N);
        self.assume_equal(&(&each * N), &whole)?;
        let mut parts = [x; N];
        for (position, part) in parts.iter_mut().enumerate() {
            *part = self.slice_axis(x, axis, Range::new(&each * position, &each))?;
        }
        Ok(parts)
    }

    pub fn reverse(&self, x: impl IntoValue, axis: usize) -> Result<Value> {
        let x = x.into_value()?;
        let length = self.length(x, axis)?;
        self.slice_axis(x, axis, Range { start: &length - 1, step: -1, length })
    }

    /// Negates the first position of an axis.
    pub fn negate_first(&self, x: Value, axis: usize) -> Result<Value> {
        let position = self.positions(&self.length(x, axis)?, axis, self.rank(x));
        self.mul(x, self.cast(self.sub(self.mul(self.min(position, 1), 2), 1), self.dtype(x)))
    }

    /// Repeats each position of an axis `count` times in a row.
    pub fn repeat(&self, x: impl IntoValue, axis: usize, count: impl Into<Dim>) -> Result<Value> {
        let (x, count) = (x.into_value()?, count.into());
        if count == 1 {
            return Ok(x);
        }
        let x = self.unsqueeze(x, axis + 1)?;
        let mut shape = self.shape(x);
        shape[axis + 1] = count;
        self.merge(self.broadcast(x, &shape), axis..axis + 2)
    }

    /// The values and the positions of a whole axis in order.
    pub fn sort(&self, x: Value, axis: usize, descending: bool) -> Result<Vec<Value>> {
        self.instruction_results(Op::Sort { axis, descending, count: self.length(x, axis)? }, &[x])
    }

    pub fn stack(&self, parts: &[Value], axis: usize) -> Result<Value> {
        let parts = parts.iter().map(|&part| self.unsqueeze(part, axis));
        self.concat(&parts.collect::<Result<Vec<_>>>()?, axis)
    }

    pub fn pad(&self, x: impl IntoValue, amounts: Vec<(Dim, Dim)>, fill: Scalar) -> Result<Value> {
        let x = x.into_value()?;
        match amounts.iter().all(|(before, after)| *before == 0 && *after == 0) {
            true => Ok(x),
            false => self.instruction(Op::Pad { amounts, fill: fill.cast(self.dtype(x)) }, &[x]),
        }
    }

    /// Pads one axis with zeros.
    pub fn pad_axis(
        &self,
        x: impl IntoValue,
        axis: usize,
        before: impl Into<Dim>,
        after: impl Into<Dim>,
    ) -> Result<Value> {
        let x = x.into_value()?;
        self.length(x, axis)?;
        let mut amounts = vec![(Dim::ZERO, Dim::ZERO); self.rank(x)];
        amounts[axis] = (before.into(), after.into());
        self.pad(x, amounts, Scalar::new(0i64))
    }

    pub fn zeros(&self, dtype: DType, shape: &[Dim]) -> Result<Value> {
        self.full(Scalar::from_i128(dtype, 0), shape)
    }

    /// `0, 1, ..` along `axis` of a tensor of rank `rank` whose other axes have length 1.
    pub fn positions(&self, length: &Dim, axis: usize, rank: usize) -> Result<Value> {
        self.along(self.iota(std::slice::from_ref(length), 0), axis, rank)
    }

    /// A size as a scalar of any type.
    pub fn number(&self, size: &Dim, dtype: DType) -> Result<Value> {
        self.cast(self.size(size), dtype)
    }

    /// Converts 16-bit floats to f32.
    pub fn widen(&self, x: impl IntoValue) -> Result<Value> {
        let x = x.into_value()?;
        self.cast(x, self.dtype(x).arithmetic())
    }

    pub fn clamp(
        &self,
        x: impl IntoValue,
        low: impl Into<Operand>,
        high: impl Into<Operand>,
    ) -> Result<Value> {
        self.min(self.max(x.into_value(), low), high)
    }

    pub fn length(&self, x: Value, axis: usize) -> Result<Dim> {
        let shape = self.shape(x);
        let missing = || Error::invalid_model(format!("{shape:?} has no axis {axis}"));
        shape.get(axis).cloned().ok_or_else(missing)
    }
}
