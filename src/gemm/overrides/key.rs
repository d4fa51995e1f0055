//! The key by which an override file names a GEMM.

use crate::gemm::{DataType, Problem, TensorName};
use crate::{Error, Result};

/// A batch of column-major products `C = A B + beta C`. Equal keys are the same problem to a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ProblemKey {
    pub transposes: [bool; 2],
    /// M, N, batch and K.
    pub sizes: [usize; 4],
    /// 0, 1, -1, or 2 for all other values.
    pub beta: i8,
    /// Of A, B and C.
    pub leading_dimensions: [usize; 3],
    /// Of A, B and C. They are 1 unless there are several batches.
    pub batch_strides: [usize; 3],
    pub input_types: [DataType; 2],
    pub output_type: DataType,
    /// The input's type, unless sums are wider or products narrower.
    pub compute_type: DataType,
}

impl ProblemKey {
    /// The key of packed matrices of one type, with a beta of 0.
    pub fn packed(transposes: [bool; 2], sizes: [usize; 4], data_type: DataType) -> Self {
        let [m, n, _, k] = sizes;
        let key = Self {
            transposes,
            sizes,
            beta: 0,
            leading_dimensions: [
                if transposes[0] { k } else { m },
                if transposes[1] { n } else { k },
                m,
            ],
            batch_strides: [1; 3],
            input_types: [data_type; 2],
            output_type: data_type,
            compute_type: data_type,
        };
        key.with_batch_strides([None; 3])
    }

    /// The key with these strides. One that is left out puts the batches end to end.
    pub fn with_batch_strides(self, given: [Option<usize>; 3]) -> Self {
        let ([m, n, batch, k], [a, b]) = (self.sizes, self.transposes);
        let columns = [if a { m } else { k }, if b { k } else { n }, n];
        let stride = |at: usize| match batch {
            ..=1 => 1,
            _ => given[at].unwrap_or(self.leading_dimensions[at].saturating_mul(columns[at])),
        };
        Self { batch_strides: std::array::from_fn(stride), ..self }
    }

    pub fn with_beta(self, beta: f64) -> Self {
        Self { beta: if [0.0, 1.0, -1.0].contains(&beta) { beta as i8 } else { 2 }, ..self }
    }

    /// The key for a call with this compute type, which matters only if it changes the arithmetic.
    pub fn with_compute_type(self, compute_type: DataType) -> Self {
        let input = self.input_types[0];
        let compute_type = match compute_type {
            DataType::XFloat32 if input == DataType::Float => compute_type,
            _ if compute_type.size() > input.size() => input.accumulator(),
            _ => input,
        };
        Self { compute_type, ..self }
    }

    pub fn high_precision_accumulate(&self) -> bool {
        self.compute_type.size() > self.input_types[0].size()
    }

    /// What is left to hipBLASLt, whose rows apply whatever the layout and beta.
    pub(super) fn without_layout(self) -> Self {
        let Self { beta, leading_dimensions, batch_strides, .. } =
            Self::packed(self.transposes, self.sizes, self.output_type);
        Self { beta, leading_dimensions, batch_strides, ..self }
    }
}

impl From<ProblemKey> for Problem {
    /// D lies as C does. The sizes and strides may fail [`Problem::check`].
    fn from(key: ProblemKey) -> Self {
        let mut problem = Self::gemm(key.transposes, key.sizes, key.input_types[0]);
        let [a, b] = key.input_types;
        for (name, data_type) in
            TensorName::ALL.into_iter().zip([a, b, key.output_type, key.output_type])
        {
            let (tensor, at) = (problem.tensor_mut(name), (name as usize).min(2));
            tensor.data_type = data_type;
            tensor.strides = vec![1, key.leading_dimensions[at], key.batch_strides[at]];
        }
        problem.beta.value = f64::from(key.beta).into();
        problem.high_precision_accumulate = key.high_precision_accumulate();
        problem.reduces_f32 = key.compute_type == DataType::XFloat32;
        problem
    }
}

impl TryFrom<&Problem> for ProblemKey {
    type Error = Error;

    fn try_from(problem: &Problem) -> Result<Self> {
        let tensors = [&problem.a, &problem.b, &problem.c];
        let is_plain =
            tensors.iter().all(|it| matches!(it.strides[..], [1, _, _]) && it.zero_pads.is_empty());
        let (Some(transposes), Ok(sizes), true) =
            (problem.transposes(), problem.sizes[..].try_into(), is_plain)
        else {
            return Err(Error::invalid_input(format!(
                "{problem} is no column-major GEMM, and has no key"
            )));
        };
        let key = Self {
            leading_dimensions: tensors.map(|it| it.strides[1]),
            input_types: [problem.a.data_type, problem.b.data_type],
            output_type: problem.c.data_type,
            ..Self::packed(transposes, sizes, problem.a.data_type)
        };
        let compute_type = match problem.a.data_type {
            DataType::Float if problem.reduces_f32 => DataType::XFloat32,
            input if problem.high_precision_accumulate => input.accumulator(),
            input => input,
        };
        let beta = problem.beta.rounded();
        let key = key.with_batch_strides(tensors.map(|it| Some(it.strides[2])));
        Ok(key
            .with_beta(if beta.im == 0.0 { beta.re } else { 2.0 })
            .with_compute_type(compute_type))
    }
}
