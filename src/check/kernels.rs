//! Small programs that reach every GPU kernel family, to check a card against `ref`.

use std::collections::BTreeSet;
use std::sync::{Arc, mpsc};

use super::{Tolerance, require_close};
use crate::exec::{Executable, run_once};
use crate::ir::{Builder, Op, Program, ReduceKind, Sliding, Type, Value};
use crate::target::{Argument, CompileOptions, Target};
use crate::tensor::Scalar;
use crate::{DType, Error, ErrorKind, Result, Tensor};

/// A program with inputs, and its results on `ref`.
pub struct Sample {
    pub name: String,
    target: Target,
    program: Program,
    inputs: Vec<Tensor>,
    expected: Tensor,
}

/// Builds a sample whose operands have one type and hold random numbers.
pub struct SampleBuilder {
    pub b: Builder,
    dtype: DType,
    inputs: Vec<Tensor>,
    rng: fastrand::Rng,
}

impl SampleBuilder {
    pub fn input(&mut self, sizes: &[usize]) -> Result<Value> {
        let tensor = self.random(sizes)?;
        self.given(tensor)
    }

    /// An input with these elements.
    pub fn given(&mut self, tensor: Tensor) -> Result<Value> {
        let (name, ty) = (format!("x{}", self.inputs.len()), Type::of(&tensor));
        self.inputs.push(tensor);
        self.b.parameter(&name, ty)
    }

    pub fn weight(&mut self, sizes: &[usize]) -> Result<Value> {
        let tensor = self.random(sizes)?;
        self.b.literal(tensor)
    }

    /// `[rows, depth]` times a weight, with a bias, a residual and a ReLU.
    pub fn gemm(&mut self, [rows, depth, columns]: [usize; 3]) -> Result<Value> {
        let (x, weight) = (self.input(&[rows, depth])?, self.weight(&[depth, columns])?);
        let (bias, residual) = (self.weight(&[columns])?, self.input(&[rows, columns])?);
        let (b, product) = (&self.b, self.b.matmul(x, weight)?);
        let [bias, residual] = [bias, residual].map(|it| b.cast(it, b.dtype(product)));
        b.max(b.add(b.add(product, bias)?, residual)?, 0)
    }

    /// Batches of a transposed input times another input.
    pub fn batched_product(&mut self, [rows, depth, columns]: [usize; 3]) -> Result<Value> {
        let (left, right) = (self.input(&[3, depth, rows])?, self.input(&[3, depth, columns])?);
        self.b.matmul(self.b.transpose(left), right)
    }

    /// A padded 3 by 3 convolution with a stride of 2.
    pub fn convolution(&mut self, [from, to]: [usize; 2], groups: usize) -> Result<Value> {
        let operands = [self.input(&[2, from, 19, 17])?, self.weight(&[to, from / groups, 3, 3])?];
        let sliding = Sliding { stride: 2, dilation: 1, before: 1.into(), after: 1.into() };
        self.b.instruction(Op::Convolution { sliding: vec![sliding; 2], groups }, &operands)
    }

    /// `[rows, depth]` times weights of 4 bits.
    pub fn packed_dot(
        &mut self,
        [rows, depth, columns]: [usize; 3],
        block: usize,
        has_zeros: bool,
    ) -> Result<Value> {
        let codes = Tensor::from_fn(&[columns, depth / block, block / 2], |_| self.rng.u8(..))?;
        let zeros = Tensor::from_fn(&[columns, depth / block], |_| self.rng.u8(..16))?;
        let (x, scales) = (self.input(&[rows, depth])?, self.weight(zeros.shape())?);
        let inputs = [x, self.b.literal(codes)?, scales, self.b.literal(zeros)?];
        self.b.instruction(Op::PackedDot, &inputs[..3 + usize::from(has_zeros)])
    }

    fn attention(&mut self, queries: usize) -> Result<Value> {
        let (q, k) = (self.input(&[1, 2, queries, 64])?, self.input(&[1, 2, 150, 64])?);
        let (v, bias) = (self.input(&[1, 2, 150, 64])?, self.input(&[1, 2, queries, 150])?);
        let op =
            Op::Attention { scale: Scalar::from_f64(DType::F32, 0.25), zero_empty_rows: false };
        self.b.instruction(op, &[q, k, v, bias])
    }

    fn random(&mut self, sizes: &[usize]) -> Result<Tensor> {
        let range = if self.dtype.is_float() { 1.0 } else { 127.0 };
        let numbers =
            (0..sizes.iter().product()).map(|_: usize| range * (2.0 * self.rng.f64() - 1.0));
        let bytes =
            numbers.flat_map(|number| Scalar::from_f64(self.dtype, number).bytes().to_vec());
        let bytes: Vec<_> = bytes.collect();
        Tensor::from_bytes(self.dtype, sizes, &bytes)
    }
}

impl Sample {
    pub fn new(
        name: &str,
        dtype: DType,
        build: impl FnOnce(&mut SampleBuilder) -> Result<Value>,
    ) -> Result<Self> {
        let rng = fastrand::Rng::with_seed(1);
        let mut builder = SampleBuilder { b: Builder::new(), dtype, inputs: Vec::new(), rng };
        let output = build(&mut builder)?;
        let (program, inputs) = (builder.b.finish(vec![output]).into(), builder.inputs);
        let expected = run_once(&program, Target::Ref, &inputs)?.remove(0);
        Ok(Self {
            name: format!("{name} in {dtype:?}").to_lowercase(),
            target: Target::Gpu,
            program,
            inputs,
            expected,
        })
    }

    /// Samples for each kind of step, on ragged sizes.
    pub fn of_every_kind() -> Result<Vec<Self>> {
        use DType::{BF16, F8, F16, F32, F64, I8};
        let gemms = [F16, BF16, F32, F64, I8, F8]
            .map(|dtype| Self::new("gemm", dtype, |s| s.gemm([150, 208, 136])));
        let others = [
            Self::new("batched product", F16, |s| s.batched_product([45, 37, 70])),
            Self::new("batched product", F32, |s| s.batched_product([48, 900, 72])),
            Self::new("convolution", F16, |s| s.convolution([64, 40], 1)),
            Self::new("convolution", F32, |s| s.convolution([3, 32], 1)),
            Self::new("packed dot", F16, |s| s.packed_dot([3, 1152, 37], 64, true)),
            Self::new("attention", F16, |s| s.attention(70)),
            Self::new("attention", F32, |s| s.attention(70)),
            Self::new("attention of one query", F16, |s| s.attention(1)),
            Self::new("softmax", F32, |s| s.input(&[37, 300]).and_then(|x| s.b.softmax(x, &[1]))),
            Self::new("long softmax", F32, |s| {
                s.input(&[3, 9001]).and_then(|x| s.b.softmax(x, &[1]))
            }),
            Self::new("column sums", F16, |s| {
                s.input(&[3000, 24]).and_then(|x| s.b.reduce(ReduceKind::Sum, x, &[0]))
            }),
            Self::new("running sums", F32, |s| {
                let x = s.input(&[5, 3000])?;
                s.b.instruction(Op::Scan { kind: ReduceKind::Sum, axis: 1 }, &[x])
            }),
            Self::new("sort", F32, |s| {
                let x = s.input(&[3, 700])?;
                Ok(s.b.sort(x, 1, true)?[0])
            }),
            Self::new("scatter", F32, |s| {
                let indices = s.given(Tensor::from_fn(&[90], |at| (at * at % 37) as i64)?)?;
                let inputs = [s.input(&[37, 5])?, s.input(&[90, 5])?, indices];
                s.b.instruction(Op::Scatter { axis: 0, combine: Some(ReduceKind::Sum) }, &inputs)
            }),
            Self::new("transposed tanh", F16, |s| {
                s.input(&[70, 130]).and_then(|x| s.b.tanh(s.b.transpose(x)))
            }),
        ];
        gemms.into_iter().chain(others).collect()
    }

    /// The sample for `wgpu` in the place of `gpu`, unless it has fp8 or f64, which an adapter may lack.
    pub fn on_wgpu(self) -> Option<Self> {
        let is_common = !matches!(self.inputs[0].dtype(), DType::F8 | DType::F64);
        is_common.then_some(Self { target: Target::Wgpu, ..self })
    }

    /// The names of the kernels that could carry out each step, the likeliest to be fastest first.
    /// A name's first word is its family.
    pub fn solutions(&self, options: &CompileOptions) -> Result<Vec<String>> {
        let (sender, offered) = mpsc::channel();
        self.compile(options, move |names| {
            let _ = sender.send(names.clone());
            names.truncate(1);
        })?;
        Ok(offered.try_iter().collect::<BTreeSet<_>>().into_iter().flatten().collect())
    }

    /// Runs the sample with one of its `solutions`. Wrong results are an error of the device.
    pub fn check(&self, options: &CompileOptions, solution: &str) -> Result<()> {
        let wanted = solution.to_owned();
        let executable = self.compile(options, move |names| {
            *names = vec![if names.contains(&wanted) { &wanted } else { &names[0] }.clone()];
        })?;
        if !executable.steps().iter().any(|step| step.text.contains(&format!("[{solution}:"))) {
            return Err(Error::invalid_input(format!("no step has a kernel `{solution}`")));
        }
        let names = executable.parameters().iter().map(|(name, _)| name.clone());
        let arguments = names.zip(self.inputs.iter().cloned().map(Argument::from)).collect();
        let found = executable.context()?.run(&arguments)?[0].to_host()?;
        require_close(&self.expected, &found, self.tolerance())
            .map_err(|why| Error::new(ErrorKind::Device, why))
    }

    fn compile(
        &self,
        options: &CompileOptions,
        filter: impl Fn(&mut Vec<String>) + Send + Sync + 'static,
    ) -> Result<Executable> {
        let options = CompileOptions {
            offload_copy: true,
            // Either would replace a wrong kernel.
            skip_tuning: true,
            skip_vetting: true,
            kernel_filter: Some(Arc::new(filter)),
            ..options.clone()
        };
        Executable::compile(&self.program, self.target, &options)
    }

    /// A few roundings of the largest result.
    fn tolerance(&self) -> Tolerance {
        let precision = match self.expected.dtype() {
            DType::F16 => 2e-3,
            DType::BF16 => 1.6e-2,
            // Hopper sums fp8 products in fewer bits than f32 has.
            DType::F32 if self.inputs[0].dtype() == DType::F8 => 1e-3,
            DType::F32 => 4e-6,
            DType::F64 => 1e-14,
            _ => 0.0,
        };
        let largest = self.expected.scalars().map(|it| it.to_f64().abs()).fold(0.0, f64::max);
        Tolerance { rtol: 0.0, atol: precision * largest }
    }
}
