//! A contraction problem, and where each element of its tensors lies.

use std::fmt;

use super::{Complex64, Convolution, DataType, Indices, Requirements, identifier};
use crate::{DType, Result};

/// `D = alpha * contraction(A, B) + beta * C`.
///
/// Indices are numbered as in [`Self::sizes`]: D's, then the bound ones. The fields are open, and
/// whatever uses a problem calls [`Self::check`] first.
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pub indices: Indices,
    /// D's sizes, then those of the bound indices. For a GEMM that is M, N, batch and K.
    pub sizes: Vec<usize>,
    pub a: Descriptor,
    pub b: Descriptor,
    pub c: Descriptor,
    pub d: Descriptor,
    pub alpha: Coefficient,
    pub beta: Coefficient,
    /// Without it, an array gives the start of each batch of A, B and C.
    pub strided_batched: bool,
    /// Without it, a sum of 16-bit floats is rounded to a 16-bit D's type before it is scaled.
    pub high_precision_accumulate: bool,
    /// The result is C's buffer with D's elements replaced, and takes its place.
    pub c_equals_d: bool,
    /// Whether f32 is multiplied as [`DataType::XFloat32`].
    pub reduces_f32: bool,
    /// Multiplies f16 as bf16, converted this way.
    pub fp16_alternate: Option<Rounding>,
    /// The seed with which an 8-bit float D is rounded at random.
    pub stochastic_rounding: Option<u32>,
    pub epilogue: Epilogue,
    pub requirements: Requirements,
    /// The convolution that this contraction is, if [`Convolution::problem`] made it.
    pub(super) convolution: Option<Convolution>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TensorName {
    A,
    B,
    C,
    D,
}

/// How a tensor lies in its buffer. All distances are in elements.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Descriptor {
    pub data_type: DataType,
    pub strides: Vec<usize>,
    pub offset: usize,
    pub conjugate: bool,
    pub zero_pads: Vec<ZeroPad>,
}

/// Padding along a window that a free index places and a bound index walks. It reads as zero, and
/// takes no memory. Both amounts are in elements of the buffer, and so include the stride.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ZeroPad {
    pub anchor: usize,
    pub bound: usize,
    pub leading: usize,
    pub trailing: usize,
}

/// Alpha or beta.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Coefficient {
    pub data_type: DataType,
    pub value: Complex64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    Truncate,
    Nearest,
}

/// What hipBLASLt adds to a GEMM. The vectors run along D's first index:
/// `D = scale_d * activation(alpha * alpha_vector * scale_a * scale_b * A B + beta * scale_c * C + bias)`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Epilogue {
    pub bias: Option<DataType>,
    pub activation: Activation,
    /// Whether A, B, C and D have a scale.
    pub scaled: [bool; 4],
    pub alpha_vector: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Activation {
    #[default]
    None,
    Relu,
    /// By the tanh formula.
    Gelu,
}

impl TensorName {
    pub const ALL: [Self; 4] = [Self::A, Self::B, Self::C, Self::D];

    /// The parameter that is its buffer.
    pub fn buffer(self) -> &'static str {
        ["a", "b", "c", "d"][self as usize]
    }

    /// The parameter that holds where each of its batches starts.
    pub fn pointers(self) -> &'static str {
        ["a_pointers", "b_pointers", "c_pointers", "c_pointers"][self as usize]
    }

    /// The parameter that is its scale.
    pub fn scale(self) -> &'static str {
        ["a_scale", "b_scale", "c_scale", "d_scale"][self as usize]
    }
}

impl fmt::Display for TensorName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self:?}")
    }
}

impl Coefficient {
    /// The value as its type holds it.
    pub fn rounded(self) -> Complex64 {
        Complex64::new(self.data_type.round(self.value.re), self.data_type.round(self.value.im))
    }

    pub fn is_zero(self) -> bool {
        self.rounded() == Complex64::ZERO
    }
}

/// The strides of a tensor without gaps, whose first index varies fastest.
pub(super) fn packed_strides(sizes: &[usize]) -> Vec<usize> {
    let product = |sizes: &[usize]| sizes.iter().fold(1_usize, |all, &it| all.saturating_mul(it));
    (0..sizes.len()).map(|axis| product(&sizes[..axis])).collect()
}

impl Problem {
    /// `D = contraction(A, B)` on packed tensors of one type.
    pub fn new(indices: Indices, sizes: &[usize], data_type: DataType) -> Result<Self> {
        let tensor = || Descriptor {
            data_type,
            strides: Vec::new(),
            offset: 0,
            conjugate: false,
            zero_pads: Vec::new(),
        };
        let coefficient =
            |value: f64| Coefficient { data_type: data_type.accumulator(), value: value.into() };
        let mut problem = Self {
            indices,
            sizes: sizes.to_vec(),
            a: tensor(),
            b: tensor(),
            c: tensor(),
            d: tensor(),
            alpha: coefficient(1.0),
            beta: coefficient(0.0),
            strided_batched: true,
            high_precision_accumulate: true,
            c_equals_d: false,
            reduces_f32: false,
            fp16_alternate: None,
            stochastic_rounding: None,
            epilogue: Epilogue::default(),
            requirements: Requirements::default(),
            convolution: None,
        };
        problem.check_indices()?;
        for name in TensorName::ALL {
            problem.tensor_mut(name).strides = packed_strides(&problem.sizes_of(name));
        }
        if data_type.is_integer() {
            (problem.c.data_type, problem.d.data_type) = (DataType::Int32, DataType::Int32);
        }
        Ok(problem)
    }

    /// As [`Self::new`], for an identifier such as `Contraction_l_Alik_Bljk_Cijk_Dijk`.
    pub fn from_identifier(identifier: &str, sizes: &[usize], data_type: DataType) -> Result<Self> {
        let (indices, conjugates) = identifier::parse(identifier)?;
        let mut problem = Self::new(indices, sizes, data_type)?;
        for (name, conjugate) in TensorName::ALL.into_iter().zip(conjugates) {
            problem.tensor_mut(name).conjugate = conjugate;
        }
        Ok(problem)
    }

    /// A batch of products of column-major matrices, of the sizes M, N, batch and K.
    pub fn gemm(transposed: [bool; 2], sizes: [usize; 4], data_type: DataType) -> Self {
        Self::from_identifier(&identifier::of_gemm(transposed), &sizes, data_type)
            .expect("a GEMM has four indices")
    }

    /// Whether A, and whether B, is transposed, if the indices are a GEMM's.
    pub fn transposes(&self) -> Option<[bool; 2]> {
        let is_alike = |&form: &[bool; 2]| {
            let gemm = Self::gemm(form, [0; 4], DataType::Float);
            gemm.indices.bound == self.indices.bound
                && TensorName::ALL.iter().all(|&name| gemm.axes(name) == self.axes(name))
        };
        [[false, false], [false, true], [true, false], [true, true]].into_iter().find(is_alike)
    }

    pub fn tensor(&self, name: TensorName) -> &Descriptor {
        [&self.a, &self.b, &self.c, &self.d][name as usize]
    }

    pub fn tensor_mut(&mut self, name: TensorName) -> &mut Descriptor {
        match name {
            TensorName::A => &mut self.a,
            TensorName::B => &mut self.b,
            TensorName::C => &mut self.c,
            TensorName::D => &mut self.d,
        }
    }

    /// How many indices D has.
    pub fn rank(&self) -> usize {
        self.indices.free.len() + self.indices.batch.len()
    }

    /// Each position in a tensor with the index that stands there, in order.
    pub(super) fn positions(&self, name: TensorName) -> Vec<(usize, usize)> {
        let (Indices { free, batch, bound }, at) = (&self.indices, name as usize);
        let free = free.iter().filter(|it| at >= 2 || it.is_a == (name == TensorName::A));
        let mut all: Vec<_> = free.map(|it| ([it.i, it.i, it.c, it.d][at], it.d)).collect();
        all.extend(batch.iter().map(|it| ([it.a, it.b, it.c, it.d][at], it.d)));
        if at < 2 {
            all.extend(bound.iter().map(|it| [it.a, it.b][at]).zip(self.rank()..));
        }
        all.sort_unstable();
        all
    }

    /// The index along each axis of a tensor.
    pub fn axes(&self, name: TensorName) -> Vec<usize> {
        self.positions(name).into_iter().map(|(_, index)| index).collect()
    }

    pub fn sizes_of(&self, name: TensorName) -> Vec<usize> {
        self.axes(name).into_iter().map(|index| self.sizes[index]).collect()
    }

    /// How far a tensor moves along an index: not at all along one that it lacks.
    pub(super) fn stride(&self, name: TensorName, index: usize) -> usize {
        let axis = self.axes(name).into_iter().position(|own| own == index);
        axis.map_or(0, |axis| self.tensor(name).strides[axis])
    }

    /// The distances along a padded window that lie in memory, counted from the padding's start.
    pub(super) fn unpadded(&self, name: TensorName, pad: &ZeroPad) -> std::ops::Range<usize> {
        let end = self.sizes[pad.anchor] * self.stride(name, pad.anchor)
            + self.sizes[pad.bound].saturating_sub(1) * self.stride(name, pad.bound);
        pad.leading..end.saturating_sub(pad.trailing).max(pad.leading)
    }

    pub fn batches(&self) -> usize {
        self.indices.batch.iter().map(|index| self.sizes[index.d]).product()
    }

    /// The strides by which the indices walk an array of batch pointers.
    pub(super) fn pointer_strides(&self) -> Vec<usize> {
        let is_batch = |index| self.indices.batch.iter().any(|it| it.d == index);
        let kept = |(index, &value): (usize, &usize), otherwise| match is_batch(index) {
            true => value,
            false => otherwise,
        };
        let sizes: Vec<_> = self.sizes.iter().enumerate().map(|it| kept(it, 1)).collect();
        packed_strides(&sizes).iter().enumerate().map(|it| kept(it, 0)).collect()
    }

    /// Whether an array places a tensor's batches. A new D has them at its strides.
    pub(super) fn has_pointers(&self, name: TensorName) -> bool {
        !self.strided_batched && (name != TensorName::D || self.c_equals_d)
    }

    /// The products in each sum.
    pub fn depth(&self) -> usize {
        let terms = if self.a.data_type == DataType::Int8x4 { 4 } else { 1 };
        terms * self.sizes[self.rank()..].iter().product::<usize>()
    }

    /// Counting a real multiply-add as two, and a complex one as eight.
    pub fn flops(&self) -> f64 {
        let results: f64 = self.sizes[..self.rank()].iter().map(|&size| size as f64).product();
        results * self.depth() as f64 * if self.a.data_type.is_complex() { 8.0 } else { 2.0 }
    }

    /// The type in which sums are scaled and added to.
    pub(super) fn arithmetic(&self) -> DType {
        let tensors = TensorName::ALL.map(|name| self.tensor(name).data_type);
        let types = || tensors.iter().chain([&self.alpha.data_type, &self.beta.data_type]);
        if types().all(|it| it.is_integer()) && self.epilogue == Epilogue::default() {
            DType::I32
        } else if types().any(|it| it.storage() == DType::F64) {
            DType::F64
        } else {
            DType::F32
        }
    }

    /// The type that sums are rounded to for want of high-precision accumulation.
    pub(super) fn narrow_sum(&self) -> Option<DataType> {
        let is_short =
            |it: &Descriptor| matches!(it.data_type, DataType::Half | DataType::BFloat16);
        let applies = [&self.a, &self.b, &self.d].into_iter().all(is_short);
        (applies && !self.high_precision_accumulate).then_some(self.d.data_type)
    }

    /// How many low bits of its f32 form a factor loses before it is multiplied, and how.
    pub(super) fn dropped_bits(&self, name: TensorName) -> Option<(u32, Rounding)> {
        match self.tensor(name).data_type {
            DataType::XFloat32 => Some((13, Rounding::Truncate)),
            DataType::Float if self.reduces_f32 => Some((13, Rounding::Truncate)),
            DataType::Half => self.fp16_alternate.map(|rounding| (16, rounding)),
            _ => None,
        }
    }
}

/// The identifier and the sizes.
impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.identifier(), self.sizes)
    }
}
