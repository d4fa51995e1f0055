//! The executor over a pretend device: the reference, behind memory that only copies can reach.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use super::*;
use crate::ir::{Builder, Dim, Module, Op, Range, Sizes, Symbol, Value, shape};
use crate::target::{Compiled, DeviceMemory, Runner, StepTime};
use crate::tensor::Scalar;
use crate::{DType, ErrorKind};

#[derive(Default)]
struct Device {
    allocations: AtomicU64,
}

struct Memory(u64, Mutex<Vec<u8>>);

impl DeviceMemory for Memory {
    fn address(&self) -> u64 {
        self.0
    }
    fn capacity(&self) -> usize {
        self.1.lock().unwrap().len()
    }
    fn read(&self, to: &mut [u8]) -> Result<()> {
        to.copy_from_slice(&self.1.lock().unwrap()[..to.len()]);
        Ok(())
    }
    fn write(&self, from: &[u8]) -> Result<()> {
        self.1.lock().unwrap()[..from.len()].copy_from_slice(from);
        Ok(())
    }
}

impl Backend for Device {
    fn description(&self) -> String {
        "a pretend device".into()
    }
    fn compile(&self, module: Module) -> Result<Arc<dyn Compiled>> {
        Ok(Arc::new(Kernels(Target::Ref.open(&CompileOptions::default())?.compile(module)?)))
    }
    fn has_device_memory(&self) -> bool {
        true
    }
    fn allocate(&self, bytes: usize) -> Result<Arc<dyn DeviceMemory>> {
        let address = self.allocations.fetch_add(1, Ordering::Relaxed);
        Ok(Arc::new(Memory(address, vec![0xAB; bytes].into())))
    }
}

struct Kernels(Arc<dyn Compiled>);

impl Compiled for Kernels {
    fn steps(&self) -> Vec<StepInfo> {
        self.0.steps()
    }
    fn runner(self: Arc<Self>) -> Result<Box<dyn Runner>> {
        Ok(Box::new(Stream(self.0.clone().runner()?)))
    }
}

struct Stream(Box<dyn Runner>);

impl Runner for Stream {
    fn enqueue(
        &mut self,
        sizes: &Sizes,
        inputs: &[Argument],
        outputs: &mut [Argument],
    ) -> Result<()> {
        self.time_steps(sizes, inputs, outputs).map(drop)
    }
    fn time_steps(
        &mut self,
        sizes: &Sizes,
        inputs: &[Argument],
        outputs: &mut [Argument],
    ) -> Result<Vec<StepTime>> {
        let inputs = inputs.iter().map(|input| Ok(input.as_device()?.download()?.into()));
        let mut results = outputs.to_vec();
        let times = self.0.time_steps(sizes, &inputs.collect::<Result<Vec<_>>>()?, &mut results)?;
        for (output, result) in outputs.iter().zip(results) {
            output.as_device()?.memory().write(result.as_host()?.bytes())?;
        }
        Ok(times)
    }
}

fn on_device(module: &Module, offload_copy: bool) -> Executable {
    let backend = Arc::new(Device::default());
    Executable::compile_with(module.clone().into(), Target::Gpu, backend, offload_copy).unwrap()
}

fn vector(elements: &[i64]) -> Tensor {
    Tensor::from_slice(&[elements.len()], elements).unwrap()
}

fn vector_type(length: &str) -> Type {
    Type::new(DType::I64, [Dim::symbol(length)])
}

fn module(
    parameters: &[(&str, Type)],
    body: impl Fn(&Builder, &[Value]) -> Result<Vec<Value>>,
) -> Module {
    let b = Builder::new();
    let values = parameters.iter().map(|(name, ty)| b.parameter(name, ty.clone()).unwrap());
    let outputs = body(&b, &values.collect::<Vec<_>>()).unwrap();
    b.finish(outputs)
}

/// The results on the host, which the device must give too, with offload copies and without.
fn run(module: &Module, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let expected = run_once(&module.clone().into(), Target::Ref, inputs)?;
    for offload_copy in [true, false] {
        let executable = on_device(module, offload_copy);
        let place = |input: &Tensor| match offload_copy {
            true => input.clone().into(),
            false => executable.backend().upload(input).unwrap(),
        };
        let names = executable.parameters().iter().map(|(name, _)| name.clone());
        let arguments = names.zip(inputs.iter().map(place)).collect();
        let mut context = executable.context()?;
        context.profile(&arguments)?;
        for (found, expected) in context.run(&arguments)?.iter().zip(&expected) {
            assert_eq!(found.is_on_device(), !offload_copy);
            assert_eq!(&found.to_host()?, expected);
        }
    }
    Ok(expected)
}

fn sum_of_two() -> Module {
    module(&[("x", vector_type("n")), ("y", vector_type("n"))], |b, p| Ok(vec![b.add(p[0], p[1])?]))
}

#[test]
fn bad_arguments_name_the_parameter_and_what_was_expected() {
    let refusal = |offload_copy, given: &[(&str, Tensor)]| {
        let given = given.iter().map(|(name, x)| (name.to_string(), x.clone().into())).collect();
        let error =
            on_device(&sum_of_two(), offload_copy).context().unwrap().run(&given).unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::SizeMismatch));
        error.to_string().lines().next().unwrap().to_owned()
    };
    let [x, y, z] = ["x", "y", "z"].map(|name| (name, vector(&[1, 2])));
    assert_eq!(
        refusal(true, std::slice::from_ref(&x)),
        "parameter `y` is missing: expected int64_type [n]"
    );
    assert_eq!(refusal(true, &[x.clone(), y.clone(), z]), "there is no parameter `z`");
    assert_eq!(
        refusal(true, &[x.clone(), ("y", vector(&[1]))]),
        "parameter `y`: expected int64_type [n] with n = 2, found int64_type [1]"
    );
    assert_eq!(
        refusal(false, &[x, y]),
        "parameter `x`: expected a device buffer, found a host buffer"
    );
}

#[test]
fn held_results_stay_valid_and_dropped_ones_are_reused() {
    let executable = on_device(&sum_of_two(), false);
    let mut context = executable.context().unwrap();
    let mut double = |value| {
        let x = executable.backend().upload(&vector(&[value])).unwrap();
        context.run(&[("x".into(), x.clone()), ("y".into(), x)].into()).unwrap().remove(0)
    };
    let held: Vec<_> = (0..6).map(&mut double).collect();
    let address = double(7).as_device().unwrap().address();
    assert_eq!(double(8).as_device().unwrap().address(), address);
    for (value, result) in (0..).zip(held) {
        assert_eq!(result.to_host().unwrap(), vector(&[2 * value]));
    }
}

#[test]
fn results_may_be_parameters_literals_views_or_repeats() {
    let module = module(&[("x", vector_type("n")), ("unused", vector_type("m"))], |b, p| {
        let (negated, first) = (b.neg(p[0])?, b.slice(p[0], vec![Range::new(0, 1)])?);
        Ok(vec![p[0], b.literal(vector(&[7]))?, negated, negated, first])
    });
    let expected = [&[1, 2][..], &[7], &[-1, -2], &[-1, -2], &[1]].map(vector);
    assert_eq!(run(&module, &[vector(&[1, 2]), vector(&[])]).unwrap(), expected);
    let error = run(&module, &[vector(&[]), vector(&[])]).unwrap_err();
    assert!(error.to_string().contains("out of range for an axis of length 0"), "{error}");
}

#[test]
fn sizes_may_depend_on_data_and_assumptions_about_them_are_checked() {
    let module = module(&[("x", vector_type("n")), ("y", vector_type("m"))], |b, p| {
        let flags = b.not(b.equal(p[0], 0))?;
        let count = b.reduce(crate::ir::ReduceKind::Sum, b.cast(flags, DType::I64), &[0])?;
        b.instruction(Op::BindSizes(vec![Symbol::new("count")]), &[count])?;
        let found = b.instruction(Op::NonZero { count: Dim::symbol("count") }, &[flags])?;
        let total = b.reduce(crate::ir::ReduceKind::Sum, p[0], &[0])?;
        b.instruction(Op::BindSizes(vec![Symbol::new("total")]), &[total])?;
        Ok(vec![b.add(found, p[1])?, b.iota(&[Dim::symbol("total")], 0)?])
    });
    let results = run(&module, &[vector(&[0, 1, 2]), vector(&[10, 20])]).unwrap();
    assert_eq!(results, [vector(&[11, 22]).reshape(&[1, 2]).unwrap(), vector(&[0, 1, 2])]);
    let error = run(&module, &[vector(&[0, 1, 2]), vector(&[10, 20, 30])]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::SizeMismatch);
    let error = run(&module, &[vector(&[-4]), vector(&[1])]).unwrap_err();
    assert!(error.to_string().contains("a computed size is -4"), "{error}");
}

#[test]
fn branches_may_give_different_shapes() {
    let x = [("x", vector_type("n"))];
    let module = module(&x, |b, p| {
        let op = Op::If {
            then: module(&x, |b, p| Ok(vec![b.concat(&[p[0], p[0]], 0)?])).into(),
            otherwise: module(&x, |_, p| Ok(vec![p[0]])).into(),
            results: vec![vector_type("chosen")],
        };
        let is_short = b.less(b.size(&Dim::symbol("n")), 2)?;
        Ok(vec![b.neg(b.instruction(op, &[is_short, p[0]]))?])
    });
    assert_eq!(run(&module, &[vector(&[3])]).unwrap(), [vector(&[-3, -3])]);
    assert_eq!(run(&module, &[vector(&[3, 4, 5])]).unwrap(), [vector(&[-3, -4, -5])]);
}

#[test]
fn loops_carry_growing_values_and_stack_others() {
    let scalar = |dtype| Type::new(dtype, shape::<i64>([]));
    let (counter, flag) = (scalar(DType::I64), scalar(DType::Bool));
    let inner = [
        ("i", counter.clone()),
        ("go", flag),
        ("list", vector_type("length")),
        ("step", counter.clone()),
    ];
    let body = module(&inner, |b, p| {
        let item = b.mul(p[0], p[3])?;
        Ok(vec![
            b.less(p[0], 2)?,
            b.concat(&[p[2], b.reshape(item, &shape([1]))?], 0)?,
            b.neg(item)?,
        ])
    });
    let module = module(&[("limit", counter), ("x", vector_type("n"))], |b, p| {
        let results = vec![vector_type("last"), vector_type("trips")];
        let (go, step) =
            (b.scalar(Scalar::from_i128(DType::Bool, 1))?, b.scalar(Scalar::new(10_i64))?);
        let op = Op::Loop { body: body.clone().into(), carried: 1, results };
        b.instruction_results(op, &[p[0], go, p[1], step])
    });
    let with_limit = |limit: i64| run(&module, &[Tensor::scalar(Scalar::new(limit)), vector(&[5])]);
    assert_eq!(with_limit(100).unwrap(), [vector(&[5, 0, 10, 20]), vector(&[0, -10, -20])]);
    assert_eq!(with_limit(1).unwrap(), [vector(&[5, 0]), vector(&[0])]);
    assert_eq!(with_limit(0).unwrap(), [vector(&[5]), vector(&[])]);
}

#[test]
fn a_deep_graph_needs_no_deep_stack() {
    let module = module(&[("x", Type::new(DType::I64, [2]))], |b, p| {
        let reversed = Range { start: 1.into(), step: -1, length: 2.into() };
        let views = (0..5000).try_fold(p[0], |x, _| b.slice(x, vec![reversed.clone()]))?;
        Ok(vec![(0..5000).try_fold(views, |x, _| b.add(x, 1))?])
    });
    assert_eq!(run(&module, &[vector(&[0, 1])]).unwrap(), [vector(&[5000, 5001])]);
}
