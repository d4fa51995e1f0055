//! Writes a problem as a program: views of its buffers, one contraction and an epilogue.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::TensorName::{self, A, B, C, D};
use super::{Activation, BoundIndex, Coefficient, DataType, FreeIndex, Indices, Problem, Rounding};
use crate::ir::{Builder, Op, Program, Type, Value, shape};
use crate::tensor::{Narrow, Scalar};
use crate::{DType, Result};

/// What a target's matrix kernels do by themselves.
#[derive(Clone, Copy, Default)]
pub(crate) struct Natives {
    /// They truncate f32 factors.
    pub xf32: bool,
    /// They multiply E4M3, so A and B are parameters of that type, and not bytes.
    pub float8: bool,
    /// The same for its FNUZ form.
    pub fnuz: bool,
}

impl Natives {
    fn takes_bytes(self) -> bool {
        self.float8 || self.fnuz
    }
}

impl Problem {
    /// The program that takes [`Self::parameters`] and gives D's buffer, on any target.
    pub fn program(&self) -> Result<Program> {
        self.program_with(Natives::default())
    }

    /// Those that would spare this problem some work.
    pub(crate) fn useful_natives(&self) -> Natives {
        let is_xf32 = |name: TensorName| {
            self.tensor(name).data_type.storage() == DType::F32 && self.dropped_bits(name).is_some()
        };
        let sums_in_f32 = self.arithmetic() == DType::F32;
        let are = |it| sums_in_f32 && [self.a.data_type, self.b.data_type] == [it; 2];
        Natives {
            xf32: sums_in_f32 && is_xf32(A) && is_xf32(B),
            float8: are(DataType::Float8),
            fnuz: are(DataType::Float8Fnuz),
        }
    }

    pub(crate) fn program_with(&self, natives: Natives) -> Result<Program> {
        self.check()?;
        let b = Builder::new();
        let mut parameters = BTreeMap::new();
        for (name, dtype, length) in self.parameters() {
            let is_float8 = natives.takes_bytes() && [A.buffer(), B.buffer()].contains(&name);
            let dtype = if is_float8 { DType::F8 } else { dtype };
            parameters.insert(name, b.parameter(name, Type::new(dtype, [length]))?);
        }
        let result = Lowering { b: &b, problem: self, natives, parameters }.result()?;
        Ok(Program { output_names: vec![D.buffer().into()], ..b.finish(vec![result]).into() })
    }
}

/// A tensor's real part, and its imaginary part if it is complex.
type Parts = Vec<Value>;

struct Lowering<'a> {
    b: &'a Builder,
    problem: &'a Problem,
    natives: Natives,
    parameters: BTreeMap<&'static str, Value>,
}

impl Lowering<'_> {
    fn result(&self) -> Result<Value> {
        let Self { b, problem, .. } = *self;
        let (data_type, sizes) = (problem.d.data_type, problem.sizes_of(D));
        let background = match problem.c_equals_d {
            true => self.parameters[C.buffer()],
            false => {
                let length = problem.buffer_length(D) * data_type.components();
                b.zeros(data_type.storage(), &[length.into()])?
            }
        };
        if sizes.contains(&0) {
            return Ok(background);
        }
        let zeros = b.zeros(problem.arithmetic(), &shape(sizes))?;
        let mut terms = Vec::new();
        if problem.reads(A) {
            terms.push(self.scaled(self.sums()?, problem.alpha, &[A, B])?);
        }
        if !problem.beta.is_zero() {
            terms.push(self.scaled(self.addend()?, problem.beta, &[C])?);
        }
        let mut parts = Vec::new();
        for part in 0..data_type.components() {
            let mut addends = terms.iter().map(|term| term[part]);
            let first = addends.next().unwrap_or(zeros);
            let sum = self.finished(addends.try_fold(first, |sum, it| b.add(sum, it))?)?;
            parts.push(self.encoded(if part == 1 && problem.d.conjugate {
                b.neg(sum)?
            } else {
                sum
            })?);
        }
        let values = b.stack(&parts, problem.rank())?;
        let placement = problem.placement(D).with_components(data_type.components());
        if placement.is_nested() && !problem.has_pointers(D) {
            return placement.embed(b, values, background);
        }
        let scatter = Op::Scatter { axis: 0, combine: None };
        b.instruction(scatter, &[background, values, self.addresses(D)?.0])
    }

    /// A tensor's stored components, along a last axis.
    fn load(&self, name: TensorName) -> Result<Value> {
        let Self { b, problem, .. } = *self;
        let (tensor, buffer) = (problem.tensor(name), self.parameters[name.buffer()]);
        let placement = problem.placement(name).with_components(tensor.data_type.components());
        if placement.is_nested() && tensor.zero_pads.is_empty() && !problem.has_pointers(name) {
            return placement.view(b, buffer);
        }
        match self.addresses(name)? {
            (addresses, None) => b.gather(buffer, 0, &[addresses]),
            (addresses, Some(is_stored)) => {
                b.select(is_stored, b.gather(buffer, 0, &[b.select(is_stored, addresses, 0)?]), 0)
            }
        }
    }

    /// The position of each component in its buffer, and whether it lies outside the zero pads.
    fn addresses(&self, name: TensorName) -> Result<(Value, Option<Value>)> {
        let Self { b, problem, .. } = *self;
        let (tensor, axes) = (problem.tensor(name), problem.axes(name));
        let components = tensor.data_type.components();
        let sizes = shape(problem.sizes_of(name).into_iter().chain([components]));
        let distance = |stride_along: &dyn Fn(usize) -> usize| {
            let mut sum = b.zeros(DType::I64, &sizes)?;
            for (axis, &index) in axes.iter().enumerate().filter(|it| stride_along(*it.1) > 0) {
                sum = b.add(sum, b.mul(b.iota(&sizes, axis), stride_along(index) as i64))?;
            }
            Ok::<_, crate::Error>(sum)
        };
        let by_pointer = problem.pointer_strides();
        let is_strided = |index: usize| !problem.has_pointers(name) || by_pointer[index] == 0;
        let stride = |index| problem.stride(name, index);
        let leading: usize = tensor.zero_pads.iter().map(|pad| pad.leading).sum();
        let mut address = distance(&|index| if is_strided(index) { stride(index) } else { 0 })?;
        address = b.add(address, tensor.offset as i64 - leading as i64)?;
        if problem.has_pointers(name) {
            let batch = distance(&|index| by_pointer[index])?;
            address = b.add(address, b.gather(self.parameters[name.pointers()], 0, &[batch]))?;
        }
        let mut is_stored = None;
        for pad in &tensor.zero_pads {
            let is_padded = |index| index == pad.anchor || index == pad.bound;
            let along = distance(&|index| if is_padded(index) { stride(index) } else { 0 })?;
            let range = problem.unpadded(name, pad);
            let inside =
                b.and(b.less_equal(range.start as i64, along), b.less(along, range.end as i64))?;
            is_stored = Some(is_stored.map_or(Ok(inside), |others| b.and(others, inside))?);
        }
        Ok((b.add(b.mul(address, components as i64), b.iota(&sizes, axes.len()))?, is_stored))
    }

    fn decoded(&self, stored: Value, data_type: DataType) -> Result<Value> {
        let b = self.b;
        // Every 8-bit float is an f16 too, which the matrix units multiply.
        data_type
            .narrow()
            .map_or(Ok(stored), |it| b.cast(b.minifloat_value(stored, it), DType::F16))
    }

    /// A and B as they are multiplied, and the type in which they are.
    fn factors(&self, stored: [Value; 2]) -> Result<([Value; 2], DType)> {
        let Self { b, problem, .. } = *self;
        if self.natives.xf32 || self.natives.takes_bytes() {
            return Ok((stored, b.dtype(stored[0])));
        }
        let factor = |name: TensorName| {
            let x = self.decoded(stored[name as usize], problem.tensor(name).data_type)?;
            match problem.dropped_bits(name) {
                None => Ok(x),
                Some((_, Rounding::Nearest)) => b.cast(x, DType::BF16),
                Some((count, Rounding::Truncate)) => {
                    let bits = b.bitcast(b.cast(x, DType::F32), DType::I32);
                    let kept = b.bitcast(b.and(bits, -1_i32 << count), DType::F32);
                    b.cast(kept, if b.dtype(x) == DType::F16 { DType::BF16 } else { DType::F32 })
                }
            }
        };
        let factors = [factor(A)?, factor(B)?];
        // 16-bit floats still reach the matrix units, and their sum is then not rounded.
        let common = match factors.map(|it| b.dtype(it)) {
            [left, right] if left.is_integer() && right.is_integer() => left.max(right),
            _ => problem.arithmetic(),
        };
        Ok((factors, common))
    }

    /// The contraction of A and B, with D's axes.
    fn sums(&self) -> Result<Parts> {
        let Self { b, problem, .. } = *self;
        let sums = match problem.convolution.as_ref().filter(|it| it.describes(problem)) {
            Some(convolution) => {
                let view = |name: TensorName| {
                    let buffer = self.parameters[name.buffer()];
                    convolution.view(b, name, buffer, problem.tensor(name).offset)
                };
                let (factors, dtype) = self.factors([view(A)?, view(B)?])?;
                let [input, filters] = factors.map(|it| b.cast(it, dtype));
                vec![convolution.apply(b, input?, filters?)?]
            }
            None => self.contract(self.factors([self.load(A)?, self.load(B)?])?)?,
        };
        let rounded = |sum| {
            let sum = problem.narrow_sum().map_or(Ok(sum), |it| b.cast(sum, it.storage()));
            b.cast(sum, problem.arithmetic())
        };
        sums.into_iter().map(rounded).collect()
    }

    /// The components of an element are one more index of each factor: two free ones if they are
    /// complex, and otherwise a bound one.
    fn contract(&self, ([left, right], dtype): ([Value; 2], DType)) -> Result<Parts> {
        let Self { b, problem, .. } = *self;
        let ([last_of_a, last_of_b], rank) =
            ([left, right].map(|it| b.rank(it) - 1), problem.rank());
        let mut indices = self.in_memory_order();
        if problem.a.data_type.is_complex() {
            indices.free.push(FreeIndex { is_a: true, i: last_of_a, c: rank, d: rank });
            indices.free.push(FreeIndex { is_a: false, i: last_of_b, c: rank + 1, d: rank + 1 });
        } else {
            indices.bound.push(BoundIndex { a: last_of_a, b: last_of_b, mirrored: [false; 2] });
        }
        // A product's columns are contiguous, so the owner of D's fastest index goes to the right.
        let fastest = problem.indices.free.iter().min_by_key(|it| (problem.d.strides[it.d], it.d));
        let sums = match fastest.is_some_and(|index| index.is_a) {
            true => b.contract(right, left, &indices.swapped(), dtype)?,
            false => b.contract(left, right, &indices, dtype)?,
        };
        if !problem.a.data_type.is_complex() {
            return Ok(vec![sums]);
        }
        let product = |of_a: usize, of_b: usize| {
            let product = b.index(b.index(sums, rank + 1, of_b), rank, of_a)?;
            let is_negated =
                (of_a == 1 && problem.a.conjugate) != (of_b == 1 && problem.b.conjugate);
            if is_negated { b.neg(product) } else { Ok(product) }
        };
        Ok(vec![b.sub(product(0, 0), product(1, 1))?, b.add(product(0, 1), product(1, 0))?])
    }

    /// The indices with the widest strides first, so that neighbours merge without a copy.
    fn in_memory_order(&self) -> Indices {
        let (problem, mut indices) = (self.problem, self.problem.indices.clone());
        indices.free.sort_by_key(|it| Reverse(problem.d.strides[it.d]));
        indices.batch.sort_by_key(|it| Reverse(problem.d.strides[it.d]));
        indices.bound.sort_by_key(|it| Reverse(problem.a.strides[it.a]));
        indices
    }

    /// C, with D's axes.
    fn addend(&self) -> Result<Parts> {
        let Self { b, problem, .. } = *self;
        let (rank, own) = (problem.rank(), problem.axes(C));
        let mut axes: Vec<_> = (0..=rank).collect();
        axes[..rank].sort_by_key(|&axis| own[axis]);
        let c = b.permute(self.decoded(self.load(C)?, problem.c.data_type), &axes);
        let c = b.cast(c, problem.arithmetic())?;
        let part = |part: usize| match b.index(c, rank, part) {
            imaginary if part == 1 && problem.c.conjugate => b.neg(imaginary),
            other => other,
        };
        (0..problem.c.data_type.components()).map(part).collect()
    }

    /// A term times its coefficient, and the scales of the tensors that it comes from.
    fn scaled(&self, mut parts: Parts, by: Coefficient, sources: &[TensorName]) -> Result<Parts> {
        let (b, by) = (self.b, by.rounded());
        let alpha_vector = sources.contains(&A).then_some("alpha_vector");
        for name in sources.iter().map(|name| name.scale()).chain(alpha_vector) {
            if let Some(scale) = self.vector(name, DataType::Float)? {
                parts[0] = b.mul(parts[0], scale)?;
            }
        }
        match parts[..] {
            _ if by == 1.0.into() => Ok(parts),
            [re, im] if by.im != 0.0 => Ok(vec![
                b.sub(b.mul(re, by.re), b.mul(im, by.im))?,
                b.add(b.mul(re, by.im), b.mul(im, by.re))?,
            ]),
            _ => parts.iter().map(|&part| b.mul(part, by.re)).collect(),
        }
    }

    /// A parameter of the epilogue, if there is one, laid along D's first axis.
    fn vector(&self, name: &str, data_type: DataType) -> Result<Option<Value>> {
        let Self { b, problem, .. } = *self;
        let laid = |&stored: &Value| {
            b.along(
                b.cast(self.decoded(stored, data_type), problem.arithmetic()),
                0,
                problem.rank(),
            )
        };
        self.parameters.get(name).map(laid).transpose()
    }

    fn finished(&self, mut x: Value) -> Result<Value> {
        let (b, epilogue) = (self.b, self.problem.epilogue);
        if let Some(bias) = self.vector("bias", epilogue.bias.unwrap_or(DataType::Float))? {
            x = b.add(x, bias)?;
        }
        x = match epilogue.activation {
            Activation::None => x,
            Activation::Relu => b.max(x, 0.0)?,
            Activation::Gelu => b.tanh_gelu(x)?,
        };
        self.vector(D.scale(), DataType::Float)?.map_or(Ok(x), |scale| b.mul(x, scale))
    }

    /// Converts to D's type. Integers and 8-bit floats saturate.
    fn encoded(&self, x: Value) -> Result<Value> {
        let Self { b, problem, .. } = *self;
        let data_type = problem.d.data_type;
        if let Some(format) = data_type.narrow().and_then(Narrow::minifloat) {
            let mut x = b.cast(x, DType::F32)?;
            if let Some(seed) = problem.stochastic_rounding {
                x = self.rounded_at_random(x, seed, format.mantissa_bits)?;
            }
            return b.minifloat_code(x, format, 8, true);
        }
        let x = if data_type.is_integer() && b.dtype(x).is_float() { b.round(x)? } else { x };
        let x = if data_type == DataType::Int8 { b.clamp(x, -128, 127)? } else { x };
        b.cast(x, data_type.storage())
    }

    /// One of the two neighbours among D's values, each as likely as it is near.
    fn rounded_at_random(&self, x: Value, seed: u32, mantissa_bits: u32) -> Result<Value> {
        let Self { b, problem, .. } = *self;
        let largest = problem.d.data_type.round(f64::MAX);
        let x = b.clamp(x, -largest, largest)?;
        let binade = b.bitcast(b.and(b.bitcast(x, DType::I32), 0x7f80_0000), DType::F32);
        let spacing = b.mul(binade, 0.5_f64.powi(mantissa_bits as i32));
        let spacing = b.max(spacing, problem.d.data_type.spacing(0.0))?;
        let sizes = b.shape(x);
        let positions = b.reshape(b.iota(&[b.ty(x).elements()], 0), &sizes);
        let mut bits = b.add(b.cast(positions, DType::U32), b.scalar(Scalar::new(seed)))?;
        for multiplier in [0x9e37_79b1_i64, 0x85eb_ca6b, 0xc2b2_ae35] {
            bits = b.mul(bits, multiplier)?;
            bits = b.xor(bits, b.shift_right(bits, 15))?;
        }
        let uniform = b.mul(b.cast(b.shift_right(bits, 16), DType::F32), 0.5_f64.powi(16));
        b.mul(b.floor(b.add(b.div(x, spacing), uniform)), spacing)
    }
}
