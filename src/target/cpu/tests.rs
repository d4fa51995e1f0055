//! Each kernel against the reference, on every instruction set that this processor has.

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

/// A runner for each instruction set, each with another number of threads.
fn runners(module: &Module) -> Vec<(Isa, Box<dyn Runner>)> {
    let runner = |(isa, threads)| {
        let cpu = Cpu { isa, pool: Arc::new(Pool::new(threads)), precision: Default::default() };
        (isa, cpu.compile(module).unwrap().runner().unwrap())
    };
    Isa::available().into_iter().zip([3, 1, 2]).map(runner).collect()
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
    let mut oracle = Reference.compile(&module).unwrap().runner().unwrap();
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

#[test]
fn every_operation_on_every_kind_of_type() {
    use ScalarOp::*;
    let types = [Bool, I8, U8, I32, I64, U64, F16, BF16, F32, F64];
    let ops = [
        Neg,
        Abs,
        Not,
        Floor,
        Ceil,
        Round,
        Sqrt,
        Exp,
        Expm1,
        Log,
        Log1p,
        Sin,
        Cos,
        Atan,
        Tanh,
        Erf,
        Sigmoid,
        Gelu,
        Add,
        Sub,
        Mul,
        Div,
        Rem,
        Pow,
        Min,
        Max,
        And,
        Or,
        Xor,
        ShiftLeft,
        Equal,
        Less,
        LessEqual,
        Select,
        Bitcast(I16),
    ];
    for op in ops.into_iter().chain(types.map(Cast)) {
        for dtype in types.into_iter().filter(|&dtype| op.accepts(dtype)) {
            let within = if dtype.size() == 2 { HALF } else { CLOSE };
            check_with(within, &[19], add_extremes, |b, n| {
                let dtype = |position| if op == Select && position == 0 { Bool } else { dtype };
                let operands: Vec<_> =
                    (0..op.arity()).map(|at| input(b, dtype(at), [&n])).collect();
                b.instruction(Op::Pointwise(op), &operands)
            });
        }
    }
}

#[test]
fn broadcasts_transposes_and_padding() {
    check(EXACT, &[0, 1, 5, 32, 150], |b, n| {
        let x = b.permute(input(b, F32, [3.into(), n.clone(), 21.into()]), &[2, 0, 1])?;
        let x = b.add(b.mul(x, input(b, F32, [21, 1, 1])), input(b, F32, [&n]))?;
        let x = b.add(x, b.cast(b.iota(&b.shape(x), 1), F32))?;
        let amounts = [(1, 0), (0, 2), (3, 1)].map(|(before, after)| (before.into(), after.into()));
        b.instruction(Op::Pad { amounts: amounts.into(), fill: Scalar::new(7_f32) }, &[x])
    });
}

#[test]
fn reductions_along_any_axes() {
    use ReduceKind::*;
    for axes in [&[0][..], &[1], &[2], &[0, 2], &[0, 1, 2]] {
        for (kind, dtype) in
            [(Sum, F32), (Max, F32), (Min, F64), (Sum, I8), (Max, Bool), (Product, I64)]
        {
            check_with(
                EXACT,
                &[0, 1, 7, 70],
                |inputs| {
                    if kind != Sum {
                        add_extremes(inputs)
                    }
                },
                |b, n| b.reduce(kind, input(b, dtype, [3.into(), n, 35.into()]), axes),
            );
        }
    }
}

#[test]
fn softmax_in_one_sweep_or_in_several() {
    check(CLOSE, &[1, 45, 17000], |b, n| b.softmax(input(b, F32, [2.into(), n]), &[1]));
    check(CLOSE, &[3, 300], |b, n| b.softmax(input(b, F32, [n, 20.into()]), &[0]));
    check(HALF, &[0, 33], |b, n| b.softmax(input(b, F16, [4.into(), n]), &[1]));
}

#[test]
fn lookups_are_checked() {
    let build =
        |b: &Builder, axis| b.gather(weight(b, F32, &[128, 128]), axis, &[input(b, I32, [9])]);
    for axis in [0, 1] {
        check(EXACT, &[1], |b, _| build(b, axis));
        let b = Builder::new();
        let result = build(&b, axis).unwrap();
        let module = b.finish(vec![result]);
        for ((_, runner), wrong) in runners(&module).iter_mut().zip([128, -129, i32::MIN]) {
            let indices = Tensor::from_fn(&[9], |at| if at == 8 { wrong } else { 0 }).unwrap();
            let error = run(&mut **runner, &module, &Sizes::new(), &[indices]).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidInput);
        }
    }
}

#[test]
fn products_with_weights_and_each_kind_of_epilogue() {
    for (depth, columns) in [(5, 3), (9, 70), (1100, 17)] {
        check(EXACT, &[0, 1, 3, 8, 29], |b, n| {
            let product = b.matmul(
                input(b, F32, [n.clone(), depth.into()]),
                weight(b, F32, &[depth, columns]),
            );
            let sum = b.add(
                b.add(product, weight(b, F32, &[columns])),
                input(b, F32, [n, columns.into()]),
            );
            b.min(b.max(sum, 0.0), 6.0)
        });
        check(CLOSE, &[2, 29], |b, n| {
            let weights = b.transpose(weight(b, F32, &[columns, depth]));
            b.transpose(b.tanh(b.max(b.matmul(input(b, F32, [n, depth.into()]), weights), -1.0)))
        });
    }
}

#[test]
fn a_clamp_keeps_nan_and_the_order_of_its_bounds() {
    for (least, greatest) in [(0.0, 1.0), (1.0, 0.0), (f64::NAN, 1.0)] {
        check_with(EXACT, &[7], add_extremes, |b, n| {
            b.min(
                b.max(b.matmul(input(b, F32, [n, 2.into()]), weight(b, F32, &[2, 5])), least),
                greatest,
            )
        });
    }
}

#[test]
fn batched_products_of_every_kind_of_type() {
    for dtype in [F32, F16, BF16, F64, I8, U8, I32, I64] {
        let within = if dtype.size() == 2 { HALF } else { EXACT };
        check(within, &[0, 1, 9], |b, n| {
            let left = input(b, dtype, [2.into(), n.clone(), n.clone()]);
            b.matmul(left, b.transpose(input(b, dtype, [2.into(), 19.into(), n])))
        });
        check(within, &[1, 7], |b, n| {
            b.matmul(input(b, dtype, [n, 23.into()]), weight(b, dtype, &[23, 70]))
        });
    }
}

#[test]
fn convolutions() {
    // Channels, outputs, groups, window, stride, dilation, padding.
    let cases = [
        (3, 5, 1, 3, 2, 1, 1),
        (1, 4, 1, 3, 1, 1, 2),
        (8, 18, 2, 2, 1, 2, 3),
        (9, 4, 1, 1, 2, 1, 0),
        (20, 20, 20, 3, 1, 1, 1),
        (70, 70, 70, 3, 2, 1, 1),
        (8, 16, 8, 5, 1, 1, 2),
    ];
    for (channels, outputs, groups, window, stride, dilation, padding) in cases {
        for dtype in [F32, F16, I8] {
            check(if dtype == F16 { HALF } else { EXACT }, &[2, 9], |b, n| {
                let image = input(b, dtype, [2.into(), channels.into(), 3.into(), n]);
                let weights = weight(b, dtype, &[outputs, channels / groups, window, window]);
                let op = Op::Convolution { sliding: sliding(2, stride, dilation, padding), groups };
                let sums = b.instruction(op, &[image, weights])?;
                b.max(b.add(sums, weight(b, b.dtype(sums), &[outputs, 1, 1])), 0.0)
            });
        }
    }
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

fn uses_winograd(build: impl Fn(&Builder, Dim) -> Result<Value>) -> bool {
    let b = Builder::new();
    let result = build(&b, Dim::symbol("n")).unwrap();
    let (mut plan, cpu) = (
        plan::plan(&b.finish(vec![result])).unwrap(),
        Cpu { isa: Isa::available()[0], pool: Pool::new(1).into(), precision: Default::default() },
    );
    weights::pack(&mut plan, &cpu)
        .unwrap()
        .iter()
        .flatten()
        .any(|weights| weights.winograd.is_some())
}

#[test]
fn winograd_keeps_f32_accuracy_and_puts_nan_only_where_it_belongs() {
    // Sums are about 12 in size here.
    let within = Tolerance { rtol: 0.0, atol: 1e-4 };
    // The other axis, taps, dilation, padding.
    let cases = [
        (Some(4), 3, 1, 1),
        (Some(2), 3, 1, 1),
        (Some(8), 3, 2, 0),
        (None, 3, 1, 1),
        (None, 5, 3, 0),
        (None, 7, 2, 6),
        (None, 11, 1, 5),
    ];
    for (height, taps, dilation, padding) in cases {
        let build = |b: &Builder, n: Dim| {
            let spatial: Vec<_> = height.map(Dim::from).into_iter().chain([n]).collect();
            let weights = [vec![18, 17], vec![taps; spatial.len()]].concat();
            let sums =
                convolve(b, &spatial, &weights, sliding(spatial.len(), 1, dilation, padding))?;
            // One epilogue is done in registers and one by a tile program.
            if dilation == 1 {
                b.transpose(b.move_axis(b.max(sums, -9.0), 1, spatial.len()))
            } else {
                b.abs(sums)
            }
        };
        assert!(uses_winograd(build));
        check(within, &[13, if height.is_some() { 22 } else { 210 }], build);
        for special in [f32::NAN, f32::INFINITY] {
            check_with(
                EXACT,
                &[14],
                |inputs| inputs[0].as_slice_mut().unwrap()[5] = special,
                build,
            );
        }
    }
}

#[test]
fn winograd_leaves_other_convolutions_alone() {
    let uses = |side: usize, weights: [usize; 4], stride| {
        uses_winograd(|b, _| {
            convolve(b, &[side.into(), side.into()], &weights, sliding(2, stride, 1, 1))
        })
    };
    assert!(uses(30, [32, 32, 3, 3], 1));
    assert!(!uses(30, [32, 32, 3, 3], 2), "it is strided");
    assert!(!uses(30, [32, 32, 5, 5], 1), "the window is too large");
    assert!(!uses(30, [32, 8, 3, 3], 1), "there are few channels");
    assert!(!uses(3, [32, 32, 3, 3], 1), "there are few tiles");
}

#[test]
fn pooling_in_either_layout() {
    for kind in [ReduceKind::Max, ReduceKind::Sum] {
        for order in [[0, 1, 2, 3], [0, 3, 1, 2]] {
            check_with(
                EXACT,
                &[3, 21],
                |inputs| {
                    if kind == ReduceKind::Max {
                        add_extremes(inputs)
                    }
                },
                |b, n| {
                    let image =
                        b.permute(input(b, F32, [1.into(), 5.into(), n, 19.into()]), &order)?;
                    b.instruction(
                        Op::Window { kind, window: vec![3, 3], sliding: sliding(2, 2, 1, 1) },
                        &[image],
                    )
                },
            );
        }
    }
}

#[test]
fn attention_with_masked_rows() {
    let mask_first_row = |inputs: &mut [Tensor]| {
        let (dtype, keys) = (inputs[3].dtype(), inputs[3].shape()[1]);
        for slot in inputs[3].bytes_mut().chunks_mut(dtype.size()).take(keys + 1) {
            slot.copy_from_slice(Scalar::lowest(dtype).bytes());
        }
    };
    for (dtype, within, zero_empty_rows) in
        [(F32, CLOSE, false), (F32, CLOSE, true), (F16, HALF, true)]
    {
        for queries in [1, 26] {
            check_with(within, &[0, 1, 16, 67], mask_first_row, |b, n| {
                let q = input(b, dtype, [2, queries, 6]);
                let [k, v] =
                    [6, 20].map(|width| input(b, dtype, [2.into(), n.clone(), width.into()]));
                let bias = input(b, dtype, [queries.into(), n.clone()]);
                let bias = b.broadcast(bias, &[2.into(), queries.into(), n])?;
                b.instruction(
                    Op::Attention { scale: Scalar::new(0.5_f32), zero_empty_rows },
                    &[q, k, v, bias],
                )
            });
        }
    }
}

#[test]
fn a_wrong_number_of_threads_is_refused() {
    for threads in [0, MOST_THREADS + 1] {
        assert!(
            open(&CompileOptions { threads: Some(threads), ..CompileOptions::default() }).is_err()
        );
    }
}
