//! Each kernel against the reference, on every instruction set that this processor has.

mod accuracy;
mod bands;
mod codes;
mod crossed;
mod primitives;
mod products;
mod regions;
mod runs;

use super::*;
use crate::check::{Tolerance, require_close};
use crate::ir::{Builder, Dim, Op, ReduceKind, ScalarOp, Sizes, Sliding, Symbol, Type, Value};
use crate::target::Argument;
use crate::target::reference::Reference;
use crate::tensor::Scalar;
use crate::{ErrorKind, Tensor};
use DType::*;

const EXACT: Tolerance = Tolerance { rtol: 0.0, atol: 0.0 };
const CLOSE: Tolerance = Tolerance { rtol: 1e-5, atol: 1e-5 };
const HALF: Tolerance = Tolerance { rtol: 1e-2, atol: 1e-2 };

/// Floats are small multiples of a quarter, so that their sums are exact in any order.
fn sample(dtype: DType, shape: &[usize], random: &mut fastrand::Rng) -> Tensor {
    let elements = (0..shape.iter().product()).map(|_| match dtype {
        Bool => Scalar::from_i128(dtype, random.i128(0..2)),
        _ if dtype.is_float() => Scalar::from_f64(dtype, f64::from(random.i32(-6..7)) / 4.0),
        _ => Scalar::from_i128(dtype, random.i128(-128..128)),
    });
    let bytes: Vec<_> = elements.flat_map(|element| element.bytes().to_vec()).collect();
    Tensor::from_bytes(dtype, shape, &bytes).unwrap()
}

fn input<T: Into<Dim>>(b: &Builder, dtype: DType, shape: impl IntoIterator<Item = T>) -> Value {
    let name = format!("x{}", b.module().len());
    b.parameter(&name, Type::new(dtype, shape)).unwrap()
}

fn weight(b: &Builder, dtype: DType, shape: &[usize]) -> Value {
    let seed = b.module().len() as u64;
    b.literal(sample(dtype, shape, &mut fastrand::Rng::with_seed(seed))).unwrap()
}

fn run(
    runner: &mut dyn Runner,
    module: &Module,
    sizes: &Sizes,
    inputs: &[Tensor],
) -> Result<Vec<Tensor>> {
    let outputs = module.outputs().iter().map(|&output| {
        let mut tensor =
            Tensor::zeros(module.ty(output).dtype, &module.ty(output).evaluate(sizes)?)?;
        tensor.bytes_mut().fill(0x55);
        Ok(tensor.into())
    });
    let mut outputs = outputs.collect::<Result<Vec<Argument>>>()?;
    runner.enqueue(
        sizes,
        &inputs.iter().cloned().map(Argument::from).collect::<Vec<_>>(),
        &mut outputs,
    )?;
    outputs.iter().map(Argument::to_host).collect()
}

fn cpu(isa: Isa, threads: usize) -> Cpu {
    Cpu {
        isa,
        pool: Arc::new(Pool::new(threads)),
        is_eager: true,
        precision: Default::default(),
        quantization: Default::default(),
    }
}

/// How the weights of the only product are packed.
fn packing(cpu: &Cpu, build: impl Fn(&Builder, Dim) -> Result<Value>) -> Option<Weights> {
    let b = Builder::new();
    let result = build(&b, Dim::symbol("n")).unwrap();
    let mut plan = plan::plan(&b.finish(vec![result])).unwrap();
    weights::pack(&mut plan, cpu).unwrap().into_iter().flatten().next()
}

/// A runner for each instruction set, each with another number of threads.
fn runners(module: &Module) -> Vec<(Isa, Box<dyn Runner>)> {
    let runner = |(isa, threads)| {
        (isa, cpu(isa, threads).compile(module.clone()).unwrap().runner().unwrap())
    };
    Isa::available().into_iter().zip([3, 1, 7, 2].into_iter().cycle()).map(runner).collect()
}

/// Compares at each of the values of the symbol `n`, from one compile. `adjust` may edit the inputs.
#[track_caller]
fn check_with(
    within: Tolerance,
    lengths: &[i64],
    adjust: impl Fn(&mut [Tensor]),
    build: impl Fn(&Builder, Dim) -> Result<Value>,
) {
    let b = Builder::new();
    let result = build(&b, Dim::symbol("n")).unwrap();
    let module = b.finish(vec![result]);
    let mut oracle = Reference.compile(module.clone()).unwrap().runner().unwrap();
    let (mut runners, mut random) = (runners(&module), fastrand::Rng::with_seed(1));
    for &length in lengths {
        let sizes = Sizes::from([(Symbol::new("n"), length)]);
        let sample = |(_, _, ty): (_, _, &Type)| {
            sample(ty.dtype, &ty.evaluate(&sizes).unwrap(), &mut random)
        };
        let mut inputs: Vec<_> = module.parameters().map(sample).collect();
        adjust(&mut inputs);
        let expected = run(&mut *oracle, &module, &sizes, &inputs).unwrap();
        for (isa, runner) in &mut runners {
            let found = run(&mut **runner, &module, &sizes, &inputs).unwrap();
            if let Err(difference) = require_close(&expected[0], &found[0], within) {
                panic!("on {} with n = {length}: {difference}\n{module}", isa.name());
            }
        }
    }
}

#[track_caller]
fn check(within: Tolerance, lengths: &[i64], build: impl Fn(&Builder, Dim) -> Result<Value>) {
    check_with(within, lengths, |_| {}, build);
}

/// Puts NaN, the infinities and huge values among each float input's first elements.
fn add_extremes(inputs: &mut [Tensor]) {
    for (shift, tensor) in
        inputs.iter_mut().enumerate().filter(|(_, tensor)| tensor.dtype().is_float())
    {
        let (dtype, extremes) =
            (tensor.dtype(), [f64::NAN, f64::INFINITY, -f64::INFINITY, 3e9, -3e9]);
        for (slot, value) in tensor.bytes_mut().chunks_mut(dtype.size()).skip(shift).zip(extremes) {
            slot.copy_from_slice(Scalar::from_f64(dtype, value).bytes());
        }
    }
}

fn sliding(axes: usize, stride: usize, dilation: usize, padding: usize) -> Vec<Sliding> {
    vec![Sliding { stride, dilation, before: padding.into(), after: padding.into() }; axes]
}

/// Convolves two images.
fn convolve(
    b: &Builder,
    spatial: &[Dim],
    weights: &[usize],
    sliding: Vec<Sliding>,
) -> Result<Value> {
    let image = input(b, F32, [2.into(), weights[1].into()].iter().chain(spatial));
    b.instruction(Op::Convolution { sliding, groups: 1 }, &[image, weight(b, F32, weights)])
}
