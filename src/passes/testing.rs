//! What the passes' tests share: graphs with seeded data, optimised and checked by the reference.

use std::cell::RefCell;
use std::ops::Deref;
use std::sync::Arc;

use crate::check::{Tolerance, require_close};
use crate::exec::run_once;
use crate::ir::{Builder, IntoValue, Sliding, Type};
pub use crate::ir::{Dim, Module, Op, Range, Value, shape};
use crate::target::{Backend, Compiled, Target};
pub use crate::tensor::Scalar;
pub use crate::{DType, Result, Tensor};
pub use DType::{F16, F32};

/// A target whose attention kernel takes heads up to 8 wide but 7, and whose f64 convolutions read 8
/// channels at once. It gathers the moments of rows of 32.
struct Optimizing;

impl Backend for Optimizing {
    fn description(&self) -> String {
        "a target that only optimises".into()
    }

    fn compile(&self, _: Module) -> Result<Arc<dyn Compiled>> {
        unreachable!("the reference runs the optimised module")
    }

    fn has_attention_kernel(&self, _: DType, key_width: usize, _: usize) -> bool {
        key_width <= 8 && key_width != 7
    }

    fn gathers_moments(&self, width: usize) -> bool {
        width == 32
    }

    fn resamples_by_axis(&self) -> bool {
        true
    }

    fn spreads_taps(&self) -> bool {
        true
    }

    fn reduces_in_stages(&self) -> bool {
        true
    }

    fn channel_multiple(&self, dtype: DType) -> usize {
        if dtype == DType::F64 { 8 } else { 1 }
    }
}

pub struct Graph {
    b: Builder,
    inputs: RefCell<Vec<Tensor>>,
    rng: RefCell<fastrand::Rng>,
}

impl Deref for Graph {
    type Target = Builder;
    fn deref(&self) -> &Builder {
        &self.b
    }
}

impl Graph {
    pub fn new() -> Self {
        Self {
            b: Builder::new(),
            inputs: RefCell::default(),
            rng: fastrand::Rng::with_seed(1).into(),
        }
    }

    fn random(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let mut rng = self.rng.borrow_mut();
        let mut element = || match dtype.is_float() {
            true => Scalar::from_f64(dtype, rng.f64() * 2.0 - 1.0),
            false if dtype == DType::Bool => Scalar::from_i128(dtype, rng.i128(0..2)),
            false => Scalar::from_i128(dtype, rng.i128(-300..300)),
        };
        let bytes = (0..shape.iter().product()).flat_map(|_: usize| element().bytes().to_vec());
        Tensor::from_bytes(dtype, shape, &bytes.collect::<Vec<_>>())
    }

    /// A parameter. In the check, each symbol is 3.
    pub fn symbolic(&self, dtype: DType, shape: &[Dim]) -> Result<Value> {
        let sizes: Vec<_> = shape.iter().map(|dim| dim.constant().unwrap_or(3) as usize).collect();
        self.inputs.borrow_mut().push(self.random(dtype, &sizes)?);
        self.parameter(&format!("x{}", self.inputs.borrow().len()), Type::new(dtype, shape))
    }

    pub fn input(&self, dtype: DType, sizes: &[usize]) -> Result<Value> {
        self.symbolic(dtype, &shape(sizes.iter().copied()))
    }

    pub fn weights(&self, dtype: DType, shape: &[usize]) -> Result<Value> {
        self.literal(self.random(dtype, shape)?)
    }

    pub fn integers(&self, elements: &[i64]) -> Value {
        self.literal(Tensor::from_slice(&[elements.len()], elements).unwrap()).unwrap()
    }

    pub fn convolution(&self, x: impl IntoValue, weights: &[usize]) -> Result<Value> {
        let x = x.into_value()?;
        let sliding =
            vec![Sliding { stride: 1, dilation: 1, before: Dim::ZERO, after: Dim::ZERO }; 2];
        self.instruction(
            Op::Convolution { sliding, groups: 1 },
            &[x, self.weights(self.dtype(x), weights)?],
        )
    }

    /// The module before and after the passes.
    pub fn optimize(self, outputs: Vec<Value>) -> (Module, Module) {
        let before = self.b.finish(outputs);
        let after = super::optimize(&before, &Optimizing, &mut |_, _| {}).unwrap();
        (before, after)
    }

    /// The optimised module, which must give the results of the original.
    pub fn checked(self, outputs: Vec<Value>) -> Module {
        self.checked_for(outputs, &Optimizing)
    }

    pub fn checked_for(self, outputs: Vec<Value>, backend: &dyn Backend) -> Module {
        let (inputs, before) = (self.inputs.take(), self.b.finish(outputs));
        let after = super::optimize(&before, backend, &mut |_, _| {}).unwrap();
        let results =
            |module: &Module| run_once(&module.clone().into(), Target::Ref, &inputs).unwrap();
        for (expected, found) in results(&before).iter().zip(&results(&after)) {
            let rounding = if expected.dtype().size() == 2 { 1e-2 } else { 1e-5 };
            require_close(expected, found, Tolerance { rtol: rounding, atol: rounding })
                .unwrap_or_else(|difference| panic!("{difference}\n{before}\n{after}"));
        }
        after
    }
}

/// The names of a module's operations, without parameters and literals.
pub fn names(module: &Module) -> String {
    let names = module.instructions().map(|(_, instruction)| instruction.op.name());
    names.filter(|name| !name.starts_with('@')).collect::<Vec<_>>().join(" ")
}

/// The [`names`] in a graph after the passes, which are checked to keep its result.
pub fn optimized(build: impl FnOnce(&Graph) -> Result<Value>) -> String {
    let g = Graph::new();
    let result = build(&g).unwrap();
    names(&g.checked(vec![result]))
}
