//! The portable GPU kernel families against the reference, on emulated GPUs.

use hipwright::DType::{self, *};
use hipwright::check::{Tolerance, require_close};
use hipwright::ir::{Builder, Dim, Op, Program, Range, ReduceKind, ScalarOp, Type};
use hipwright::target::Target;
use hipwright::tensor::{Scalar, f16};
use hipwright::{ErrorKind, Tensor};

use crate::emulator::on_each;

use crate::gpu_case::*;

#[test]
pub fn scalar_operations_on_special_values() {
    use ScalarOp::*;
    let unary =
        [Neg, Abs, Not, Floor, Ceil, Round, Sqrt, Exp, Expm1, Log, Log1p, Sin, Cos, Tan, Asin];
    let more = [Acos, Atan, Sinh, Cosh, Tanh, Asinh, Acosh, Atanh, Erf, Sigmoid, Gelu];
    let binary = [
        Add, Sub, Mul, Div, Rem, Pow, Min, Max, And, Or, Xor, ShiftLeft, ShiftRight, Equal, Less,
        LessEqual,
    ];
    let casts = [Bool, I8, U16, I32, U64, F16, BF16, F32, F64].map(Cast);
    everywhere(BOTH, || {
        for dtype in [Bool, I8, U16, I32, I64, U64, F16, BF16, F32, F64] {
            let case = Case { specials_every: Some(130), integer_limit: 9, ..Case::new() };
            let b = &case.b;
            // Each row takes another operation, so that one kernel has them all.
            let by_row = |ops: &[ScalarOp], result: DType| {
                let ops: Vec<_> = ops.iter().filter(|op| op.accepts(dtype)).collect();
                let operands = [(); 2].map(|()| case.input(dtype, [ops.len(), 130]));
                let row = b.iota(&b.shape(operands[0]), 0)?;
                ops.iter().zip(0..).try_fold(b.cast(operands[0], result)?, |others, (&&op, at)| {
                    let value = b.instruction(Op::Pointwise(op), &operands[..op.arity()])?;
                    b.select(b.equal(row, at)?, b.cast(value, result)?, others)
                })
            };
            let outputs =
                vec![by_row(&[&unary[..], &more, &binary].concat(), dtype), by_row(&casts, F64)];
            case.check(&["pointwise"], outputs);
        }
    });
}

#[test]
pub fn fast_functions_are_within_one_step_for_every_f16() {
    on_each(BOTH, || {
        let b = Builder::new();
        let x = b.parameter("x", Type::new(F16, [1 << 16])).unwrap();
        let ops =
            [ScalarOp::Gelu, ScalarOp::Tanh, ScalarOp::Sigmoid, ScalarOp::Exp, ScalarOp::Sqrt];
        let outputs = ops.map(|op| b.instruction(Op::Pointwise(op), &[x]).unwrap());
        let program = Program::from(b.finish(outputs.to_vec()));
        let inputs =
            [("x", Tensor::from_fn(&[1 << 16], |bits| f16::from_bits(bits as u16)).unwrap())];
        let [expected, found] = [Target::Ref, TARGET.get()].map(|target| {
            run(&mut compile(&program, target, "").context().unwrap(), &inputs).unwrap()
        });
        let one_step = Tolerance { rtol: 2f64.powi(-10), atol: 2f64.powi(-24) };
        for (op, (expected, found)) in ops.iter().zip(expected.iter().zip(&found)) {
            require_close(expected, found, one_step)
                .unwrap_or_else(|difference| panic!("{op:?}: {difference}"));
        }
    });
}

#[test]
pub fn approximations_do_not_reach_a_floor() {
    everywhere(NVIDIA, || {
        let case = Case::new();
        let (b, x, y) = (&case.b, case.input(F16, [4096]), case.input(F16, [4096]));
        let outputs = vec![b.floor(b.div(x, y)), b.floor(b.div(x, 0.375))];
        case.check(&["pointwise"], outputs);
    });
}

#[test]
pub fn views_pads_and_lookups_at_symbolic_sizes() {
    everywhere(BOTH, || {
        let case = Case { lengths: &[3, 0, 1, 70], integer_limit: 5, ..Case::new() };
        let (b, n) = (&case.b, Dim::symbol("n"));
        let x = case.input(F16, [Dim::from(5), n.clone(), 24.into()]);
        let margins = |before: i64| {
            vec![(1.into(), Dim::ZERO), (2.into(), n.clone()), (before.into(), 8.into())]
        };
        let backwards = Range { start: 23.into(), step: -3, length: 8.into() };
        let outputs = vec![
            b.pad(x, margins(8), Scalar::from_f64(F16, 2.5)),
            b.pad(x, margins(4), Scalar::from_f64(F16, -1.0)),
            b.slice_axis(x, 2, backwards),
            b.concat(&[x, b.neg(x).unwrap()], 1),
            b.gather(x, 0, &[case.input(I64, [n.clone()])]),
            b.gather(x, 2, &[case.input(I32, [8])]),
            b.add(b.iota(&[n.clone(), n.clone()], 1).unwrap(), b.size(&(&n * 3)).unwrap()),
        ];
        case.check(&["items=1", "items=2"], outputs);
    });
}

#[test]
fn transposes_through_a_tile() {
    everywhere(AMD, || {
        let case = Case { lengths: &[37, 1], ..Case::new() };
        let b = &case.b;
        let x = case.input(F16, [Dim::from(2), Dim::symbol("n"), 7.into(), 7.into()]);
        let bytes = case.input(U8, [3, 5, 67]);
        let outputs = vec![
            b.permute(b.add(x, case.weight(F16, &[7, 7])), &[0, 2, 3, 1]),
            b.permute(bytes, &[2, 1, 0]),
        ];
        case.check(&["transpose"], outputs);

        let case = Case { lengths: &[9, 1], ..Case::new() };
        let (b, n) = (&case.b, Dim::symbol("n"));
        case.input(F32, [&n]);
        let turned = |dtype| b.transpose(case.input(dtype, [&n * 8, 72.into()]));
        let sum = b.add(b.add(turned(F16), turned(F16)), case.input(F16, [&n * 8]));
        let outputs = vec![sum, turned(I8), turned(F64)];
        case.check(&["transpose 64x64"], outputs);

        let case = Case::new();
        let outputs = vec![case.b.transpose(case.input(F16, [3, 2, 1040]))];
        case.check(&["transpose 2048x2", "transpose 512x2"], outputs);

        let case = Case { integer_limit: 6, ..Case::new() };
        let (b, image) = (&case.b, case.input(F32, [12, 6, 7]));
        let places =
            [b.positions(&12.into(), 0, 3).unwrap(), case.input(I32, [5, 1]), case.input(I64, [8])];
        let samples = b.gather(image, 0, &places).unwrap();
        let others = b.gather(case.input(F32, [4, 6]), 1, &[case.input(I32, [9, 3])]);
        let outputs = vec![Ok(samples), b.reduce(ReduceKind::Sum, others, &[2])];
        case.check(&["lanes=4 jam=4", "jam="], outputs);
    });
}

#[test]
pub fn rows_of_several_passes() {
    everywhere(BOTH, || {
        let case = Case::new();
        let (b, x) = (&case.b, case.input(F16, [9, 520]));
        let outputs =
            vec![b.mul(layer_norm(b, x, &[1]).unwrap(), case.weight(F16, &[520])), b.mean(x, &[1])];
        case.check(&["parts=8 ", "parts=32 ", "parts=128 ", "parts=1 "], outputs);

        let case = Case {
            lengths: &[50, 1, 0, 700],
            expected: None,
            specials_every: Some(5000),
            ..Case::new()
        };
        let (b, x) = (&case.b, case.input(F32, [Dim::from(12), Dim::symbol("n")]));
        let outputs = vec![b.softmax(b.mul(x, 0.3), &[1]), b.reduce(ReduceKind::Min, x, &[1])];
        case.check(&["along", "across"], outputs);
    });
}

#[test]
pub fn a_constant_row_normalises_to_zeros() {
    everywhere(NVIDIA, || {
        let case = Case::new();
        let b = &case.b;
        let rows = b.broadcast(case.input(F16, [64, 1]), &[64.into(), 328.into()]).unwrap();
        let same = b.add(rows, b.mul(case.input(F16, [64, 328]), 0.0).unwrap()).unwrap();
        let outputs = vec![layer_norm(b, same, &[1])];
        case.check(&["reduce"], outputs);
    });
}

#[test]
pub fn columns_and_long_rows_are_split() {
    everywhere(BOTH, || {
        let case = Case::new();
        let (b, x) = (&case.b, case.input(F16, [3, 49, 40]));
        let outputs = vec![
            b.mean(x, &[1]),
            b.softmax(x, &[1]),
            b.reduce(ReduceKind::Max, case.input(Bool, [70, 4]), &[0]),
        ];
        case.check(
            &["across lanes=8 threads=256 parts=64", "across lanes=4 threads=128 parts=2"],
            outputs,
        );

        let case = Case::new();
        let (b, x) = (&case.b, case.input(F32, [2, 40_001]));
        let outputs =
            vec![b.softmax(x, &[1]), b.reduce(ReduceKind::Sum, case.input(I64, [30_000, 2]), &[0])];
        case.check(&["slices", "parts=1024"], outputs);
    });
}

#[test]
pub fn reductions_over_the_same_rows_share_a_pass() {
    everywhere(NVIDIA, || {
        let case = Case { steps: Some(&["reduce"]), specials_every: Some(700), ..Case::new() };
        let (b, x) = (&case.b, case.input(F32, [6, 5, 44]));
        let kinds = [ReduceKind::Min, ReduceKind::Max, ReduceKind::Sum];
        let outputs = kinds.map(|kind| b.reduce(kind, x, &[0, 2])).into();
        case.check(&["along", "across"], outputs);
    });
}

#[test]
fn a_cluster_shares_long_rows() {
    everywhere(NVIDIA, || {
        for (dtype, length) in [(F32, 20_001), (F16, 32_768), (F32, 2049)] {
            let case = Case { specials_every: Some(2 * length + 9), ..Case::new() };
            let (b, x) = (&case.b, case.input(dtype, [5, length]));
            let outputs = vec![b.softmax(x, &[1]), b.reduce(ReduceKind::Max, x, &[1])];
            case.check(&["ranks=2", "ranks=8"], outputs);
        }
        let case = Case { lengths: &[900, 1, 0], expected: Some(900), ..Case::new() };
        let x = case.input(F32, [Dim::symbol("n"), 44.into()]);
        let outputs = vec![case.b.reduce(ReduceKind::Sum, x, &[0])];
        case.check(&["ranks=4"], outputs);
    });
}

#[test]
fn the_largest_blocks_hold_a_long_row() {
    everywhere(BOTH, || {
        let case = Case::new();
        let outputs = vec![case.b.softmax(case.input(F32, [2, 30_001]), &[1])];
        case.check(&["parts=512 items=59", "parts=1024 items=30"], outputs);
    });
}

#[test]
fn a_depthwise_convolution_reads_an_input_as_it_lies() {
    everywhere(NVIDIA, || {
        let case = Case { steps: Some(&["window"]), ..Case::new() };
        let inputs = [case.input(F16, [2, 16, 9, 24]), case.weight(F16, &[16, 1, 3, 3])];
        let convolution = Op::Convolution { sliding: sliding(1, 1, 1), groups: 16 };
        let outputs = vec![case.b.instruction(convolution, &inputs)];
        case.check(&["across lanes=8", "across lanes=1"], outputs);
    });
}

#[test]
pub fn depthwise_convolutions_and_pooling() {
    everywhere(NVIDIA, || {
        for (side, stride, dilation) in [(3, 1, 1), (5, 2, 1), (3, 1, 2)] {
            let case = Case::new();
            let (b, x) = (&case.b, case.image(F16, [2, 16, 9, 12]));
            let sliding = sliding(stride, dilation, dilation * (side / 2));
            let filters = case.weight(F16, &[16, 1, side, side]);
            let filtered = b.instruction(
                Op::Convolution { sliding: sliding.clone(), groups: 16 },
                &[x, filters],
            );
            let pooled = b.instruction(
                Op::Window { kind: ReduceKind::Max, window: vec![side; 2], sliding },
                &[x],
            );
            let outputs = vec![
                b.max(b.add(filtered.unwrap(), case.weight(F16, &[16, 1, 1])).unwrap(), 0.0),
                pooled,
            ];
            case.check(&["across lanes=8", "jam=3", "along", "turned"], outputs);
        }
    });
}

#[test]
pub fn added_taps_and_joined_groups_let_no_infinity_through() {
    everywhere(NVIDIA, || {
        for (dtype, kinds) in [(F16, &["wgmma", "mma 64x", "reduce"][..]), (F32, &["wgmma", "fma"])]
        {
            // Only a few elements are special, or they would reach every result anyway.
            let case = Case { specials_every: Some(usize::MAX), ..Case::new() };
            let convolve = |channels: usize, side, groups| {
                let image = case.image(dtype, [1, channels, 12, 16]);
                let flipped = case.b.reverse(image, 2)?;
                let weights = case.weight(dtype, &[24, channels / groups, side, side]);
                let op = Op::Convolution { sliding: sliding(2, 1, 1), groups };
                case.b.instruction(op, &[flipped, case.b.abs(weights)?])
            };
            let outputs = vec![convolve(3, 3, 1), convolve(96, 3, 24), convolve(3, 7, 1)];
            case.check(kinds, outputs);
        }
    });
}

#[test]
pub fn contractions_on_multiply_adds() {
    everywhere(&["gfx1030"], || {
        for dtype in [F32, F16, I8, F64] {
            let case = Case { lengths: &[70, 0, 5], ..Case::new() };
            let (b, n) = (&case.b, Dim::symbol("n"));
            let (x, y) = (
                case.input(dtype, [Dim::from(2), n.clone(), 40.into()]),
                case.input(dtype, [n, 9.into()]),
            );
            let wide = b.matmul(x, case.weight(dtype, &[40, 36])).unwrap();
            let outputs =
                vec![b.add(wide, case.weight(b.dtype(wide), &[36])), b.matmul(b.transpose(x), y)];
            case.check(
                if dtype == F32 { &["fma 128x128", "fma 32x64", "reduce"] } else { &["fma 32x32"] },
                outputs,
            );
        }
        let case = Case::new();
        let inputs = [case.image(F32, [2, 8, 11, 8]), case.weight(F32, &[12, 4, 3, 3])];
        let outputs = vec![
            case.b.instruction(Op::Convolution { sliding: sliding(2, 1, 1), groups: 2 }, &inputs),
        ];
        case.check(&["fma 128x32", "fma 64x64", "jam=2"], outputs);
    });
}

#[test]
fn indices_of_64_bits() {
    on_each(NVIDIA, || {
        let case = Case { lengths: &[9], expected: Some(1 << 31), integer_limit: 3, ..Case::new() };
        let (b, x) = (&case.b, case.input(F32, [3.into(), Dim::symbol("n"), 8.into()]));
        let outputs = vec![
            b.permute(x, &[2, 1, 0]),
            b.softmax(x, &[1]),
            b.matmul(x, case.weight(F32, &[8, 12])),
            b.gather(x, 1, &[case.input(I32, [2])]),
            b.instruction(Op::Scan { kind: ReduceKind::Sum, axis: 1 }, &[x]),
        ];
        case.check(&["fma"], outputs);
    });
}

#[test]
fn branches_run_side_by_side() {
    everywhere(BOTH, || {
        // The second run at a size makes its graph, and the third replays it.
        let case = Case { lengths: &[20, 20, 20, 7, 7, 20], expected: Some(20), ..Case::new() };
        let (b, x) = (&case.b, case.input(F32, [Dim::symbol("n"), 24.into()]));
        let layer = |x| b.matmul(x, case.weight(F32, &[24, 24])).unwrap();
        let branches: Vec<_> =
            (0..5).map(|_| layer(layer(b.softmax(layer(x), &[1]).unwrap()))).collect();
        let outputs = vec![b.softmax(b.mul(b.concat(&branches, 1).unwrap(), 0.01), &[1])];
        case.check(&["reduce"], outputs);
    });
}

#[test]
fn a_dense_block_grows_in_one_buffer() {
    on_each(NVIDIA, || {
        let case = Case { lengths: &[6], ..Case::new() };
        let b = &case.b;
        let mut features = b.neg(case.input(F32, [Dim::symbol("n"), 8.into()])).unwrap();
        for layer in 0..7 {
            // Every other layer reads the shared buffer in the kernel that makes its part.
            let read = if layer % 2 == 0 { b.softmax(features, &[1]).unwrap() } else { features };
            let made = b.mul(b.matmul(read, case.weight(F32, &[8 + 4 * layer, 4])).unwrap(), 0.125);
            features = b.concat(&[features, made.unwrap()], 1).unwrap();
        }
        let outputs = vec![b.abs(features)];
        case.check(&["reduce"], outputs);
    });
}

#[test]
pub fn a_bad_index_names_its_node_and_spoils_no_later_run() {
    on_each(BOTH, || {
        let case = Case::new();
        let (b, table) = (&case.b, case.weight(F32, &[4, 8]));
        let ids = b.parameter("ids", Type::new(I64, [2])).unwrap();
        b.set_origins(["embedding".into()].into());
        let rows = b.gather(table, 0, &[ids]).unwrap();
        let program = Program::from(case.b.finish(vec![rows]));
        let mut context = compile(&program, TARGET.get(), "").context().unwrap();
        let mut look_up =
            |id: i64| run(&mut context, &[("ids", Tensor::from_slice(&[2], &[0, id]).unwrap())]);
        for id in [4, -5, 1 << 32, i64::MIN] {
            let error = look_up(id).unwrap_err();
            assert!(
                error.kind() == ErrorKind::InvalidInput && error.to_string().contains("embedding"),
                "{error}"
            );
            look_up(-4).unwrap();
        }
    });
}

#[test]
fn offload_copies_larger_than_the_staging_memory() {
    on_each(AMD, || {
        let b = Builder::new();
        let x = b.parameter("x", Type::new(U64, [Dim::symbol("n")])).unwrap();
        let inverted = b.not(x).unwrap();
        let mut context =
            compile(&b.finish(vec![inverted]).into(), Target::Gpu, "").context().unwrap();
        for length in [3, 8_500_001, 3] {
            let found =
                run(&mut context, &[("x", Tensor::from_fn(&[length], |at| at as u64).unwrap())])
                    .unwrap();
            assert!(
                found[0]
                    .as_slice::<u64>()
                    .unwrap()
                    .iter()
                    .zip(0u64..)
                    .all(|(&found, at)| found == !at)
            );
        }
    });
}

#[test]
fn results_are_pinned_once_they_are_reused_and_outlive_their_program() {
    on_each(BOTH, || {
        let b = Builder::new();
        let inverted = b.not(b.parameter("x", Type::new(U64, [10_001])).unwrap()).unwrap();
        let mut context =
            compile(&b.finish(vec![inverted]).into(), Target::Gpu, "").context().unwrap();
        let counting = |first: u64| Tensor::from_fn(&[10_001], |at| first + at as u64).unwrap();
        let mut invert = |first| run(&mut context, &[("x", counting(first))]).unwrap().remove(0);
        let held: Vec<_> = (0..12).map(&mut invert).collect();
        assert!(!held.iter().any(Tensor::is_pinned));
        let last = (0..12).map(&mut invert).reduce(|_, next| next).unwrap();
        drop(context);
        assert!(last.is_pinned() && last == held[11]);
    });
}
