//! The buffers that a problem takes, and made-up contents for them.

use std::collections::BTreeMap;
use std::f64::consts::TAU;
use std::str::FromStr;

use rayon::prelude::*;

use super::TensorName::{self, A, B, C};
use super::{DataType, Problem};
use crate::{DType, Error, Result, Tensor};

/// A flat tensor for each of [`Problem::parameters`].
pub type Operands = BTreeMap<&'static str, Tensor>;

/// Each piece of a buffer has its own generator, so that threads fill it alike.
const PIECE_ELEMENTS: usize = 1 << 16;

/// How to make up numbers, under Tensile's and rocBLAS's names.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fill {
    Constant(f64),
    /// Evenly between -1 and 1. Integers lie between -128 and 127.
    Random,
    /// Whole numbers from -3 to 3.
    RandomIntegers,
    Normal,
    /// The position in the buffer.
    Serial,
    Sine,
    Cosine,
}

impl FromStr for Fill {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(match &*text.to_ascii_lowercase() {
            "zero" => Self::Constant(0.0),
            "one" => Self::Constant(1.0),
            "two" => Self::Constant(2.0),
            "negone" => Self::Constant(-1.0),
            "random" | "randomnarrow" | "hpl" => Self::Random,
            "rand_int" | "rand_int_zero_one" | "int" => Self::RandomIntegers,
            "normal" | "norm_dist" => Self::Normal,
            "serialidx" => Self::Serial,
            "trigsin" | "trig_float" | "trig" => Self::Sine,
            "trigcos" => Self::Cosine,
            number => Self::Constant(number.parse().map_err(|_| {
                Error::invalid_input(format!(
                    "`{}` is not a way to initialise",
                    text.escape_debug()
                ))
                .help(
                    "give a number, Zero, One, Two, NegOne, NaN, Inf, Random, rand_int, Normal, \
                     SerialIdx, TrigSin or TrigCos",
                )
            })?),
        })
    }
}

impl Fill {
    pub(super) fn number(
        self,
        data_type: DataType,
        position: usize,
        rng: &mut fastrand::Rng,
    ) -> f64 {
        let fraction = match self {
            Self::Constant(value) => return value,
            Self::RandomIntegers => return rng.i8(-3..=3).into(),
            Self::Serial => return position as f64,
            Self::Random => 2.0 * rng.f64() - 1.0,
            Self::Normal => (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (TAU * rng.f64()).cos(),
            Self::Sine => (position as f64).sin(),
            Self::Cosine => (position as f64).cos(),
        };
        if data_type.is_integer() { (128.0 * fraction).floor() } else { fraction }
    }

    /// A buffer of `length` components.
    fn buffer(self, data_type: DataType, length: usize, seed: u64) -> Result<Tensor> {
        let mut buffer = Tensor::zeros(data_type.storage(), &[length])?;
        let size = data_type.storage().size();
        let pieces = buffer.bytes_mut().par_chunks_mut(PIECE_ELEMENTS * size);
        pieces.enumerate().for_each(|(piece, bytes)| {
            let mut rng = fastrand::Rng::with_seed(seed << 32 | piece as u64).fork();
            for (slot, position) in bytes.chunks_exact_mut(size).zip(piece * PIECE_ELEMENTS..) {
                let number = self.number(data_type, position, &mut rng);
                slot.copy_from_slice(data_type.encode(number).bytes());
            }
        });
        Ok(buffer)
    }
}

impl Problem {
    /// Whether A, B or C is read. As in BLAS, one whose coefficient is zero is not.
    pub fn reads(&self, name: TensorName) -> bool {
        match name {
            A | B => !self.alpha.is_zero() && self.depth() > 0,
            _ => !self.beta.is_zero() || self.c_equals_d,
        }
    }

    /// The name, type and length of each buffer that the program takes.
    ///
    /// A pointer is the number of elements from the start of its tensor's buffer to its batch.
    pub fn parameters(&self) -> Vec<(&'static str, DType, usize)> {
        let (mut all, epilogue) = (Vec::new(), self.epilogue);
        for name in [A, B, C].into_iter().filter(|&name| self.reads(name)) {
            let data_type = self.tensor(name).data_type;
            let length = self.buffer_length(name) * data_type.components();
            all.push((name.buffer(), data_type.storage(), length));
            all.extend(
                self.has_pointers(name).then(|| (name.pointers(), DType::I64, self.batches())),
            );
        }
        let scaled = TensorName::ALL.into_iter().filter(|&name| epilogue.scaled[name as usize]);
        all.extend(scaled.map(|name| (name.scale(), DType::F32, 1)));
        all.extend(epilogue.alpha_vector.then(|| ("alpha_vector", DType::F32, self.sizes[0])));
        all.extend(epilogue.bias.map(|it| ("bias", it.storage(), self.sizes[0])));
        all
    }

    /// Operands with A, B and C filled in these ways, and the same in every run. Pointers take the
    /// batches in reverse order.
    pub fn operands(&self, fills: [Fill; 3]) -> Result<Operands> {
        self.check()?;
        let mut operands = Operands::new();
        for (seed, (parameter, _, length)) in (1..).zip(self.parameters()) {
            let owner = |of: fn(TensorName) -> &'static str| {
                [A, B, C].into_iter().find(|&name| of(name) == parameter)
            };
            let tensor = match (owner(TensorName::buffer), owner(TensorName::pointers)) {
                (Some(name), _) => {
                    fills[name as usize].buffer(self.tensor(name).data_type, length, seed)
                }
                (_, Some(name)) => {
                    Tensor::from_fn(&[length], |at| self.batch_start(name, length - 1 - at))
                }
                _ => {
                    let data_type = self.epilogue.bias.filter(|_| parameter == "bias");
                    Fill::Random.buffer(data_type.unwrap_or(DataType::Float), length, seed)
                }
            };
            operands.insert(parameter, tensor?);
        }
        Ok(operands)
    }

    /// Where the strides put a batch.
    fn batch_start(&self, name: TensorName, batch: usize) -> i64 {
        let by_pointer = self.pointer_strides();
        let distance = |d: usize| batch / by_pointer[d] % self.sizes[d] * self.stride(name, d);
        self.indices.batch.iter().map(|index| distance(index.d)).sum::<usize>() as i64
    }
}
