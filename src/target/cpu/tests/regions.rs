//! Tile programs: element-wise work, reductions and lookups.

use super::*;

#[test]
fn every_operation_on_every_kind_of_type() {
    use ScalarOp::*;
    let types = [Bool, I8, U8, I32, U32, I64, U64, F16, BF16, F32, F64];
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
        Tan,
        Asin,
        Acos,
        Atan,
        Sinh,
        Cosh,
        Asinh,
        Acosh,
        Atanh,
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
        ShiftRight,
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
fn chained_operations_keep_values_that_are_read_again() {
    check_with(EXACT, &[5, 40], add_extremes, |b, n| {
        let [x, y] = [0, 1].map(|_| input(b, F32, [3.into(), n.clone()]));
        let shared = b.mul(x, y)?;
        let chain = b.add(b.mul(b.sub(b.add(b.add(shared, x), y), x), y), shared)?;
        b.mul(b.min(b.max(chain, x), 2.0), b.mul(chain, chain))
    });
}

#[test]
fn chains_select_and_pass_through_bytes() {
    for (rows, byte) in [(1, U8), (11, I8)] {
        check_with(EXACT, &[3, 16, 37, 150], add_extremes, |b, n| {
            let (x, y) = (input(b, F32, [rows.into(), n.clone()]), input(b, F32, [n]));
            let leaky = b.select(b.less(x, 0.0), b.mul(x, 50.0), x);
            let picked = b.select(b.less(y, x), y, b.div(200.0, b.sub(3.0, leaky)));
            let centred = b.cast(b.sub(b.mul(b.cast(b.cast(picked, byte), I32), 3), 128), I8)?;
            if byte == U8 { Ok(centred) } else { b.cast(centred, F32) }
        });
    }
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
    check(CLOSE, &[1, 45, 66000], |b, n| b.softmax(input(b, F32, [2.into(), n]), &[1]));
    check(CLOSE, &[3, 300], |b, n| b.softmax(input(b, F32, [n, 20.into()]), &[0]));
    check(HALF, &[0, 33], |b, n| b.softmax(input(b, F16, [4.into(), n]), &[1]));
}

#[test]
fn softmax_of_whole_rows_and_its_near_misses() {
    use ReduceKind::*;
    type Formula = fn(&Builder, Value, Value) -> Result<Value>;
    fn powers(b: &Builder, x: Value, of: Value) -> Result<Value> {
        b.exp(b.sub(x, b.reduce(Max, of, &[1])))
    }
    let formulas: [Formula; 7] = [
        |b, x, _| b.softmax(x, &[1]),
        |b, x, _| b.log_softmax(x, &[1]),
        |b, x, y| b.mul(b.softmax(b.add(x, y), &[1]), y),
        |b, x, _| b.add(b.log_softmax(x, &[1]), b.add(b.softmax(x, &[1]), powers(b, x, x))),
        |b, x, y| b.div(powers(b, x, x), b.reduce(Sum, powers(b, y, y), &[1])),
        |b, x, _| b.div(powers(b, x, x), b.reduce(Max, powers(b, x, x), &[1])),
        |b, x, y| b.sub(y, b.log_sum_exp_of_shifted(b.sub(x, b.reduce(Max, x, &[1]))?, &[1])),
    ];
    for formula in formulas {
        check_with(CLOSE, &[96, 97, 128, 201, 3000], add_extremes, |b, n| {
            let [x, y] = [0, 1].map(|_| input(b, F32, [5.into(), n.clone()]));
            formula(b, x, y)
        });
    }
    // One score stands far above the others, some of which are masked.
    let peaked = |inputs: &mut [Tensor]| {
        let scores: &mut [f32] = bytemuck::cast_slice_mut(inputs[0].bytes_mut());
        (scores[3], scores[4], scores[100]) = (25.0, f32::NEG_INFINITY, f32::NEG_INFINITY);
    };
    let relative = Tolerance { rtol: 1e-5, atol: 0.0 };
    for formula in &formulas[..2] {
        check_with(relative, &[101], peaked, |b, n| {
            let x = input(b, F32, [1.into(), n]);
            formula(b, x, x)
        });
    }
    check(CLOSE, &[128], |b, n| {
        b.softmax(b.broadcast(input(b, F32, [4, 1]), &[4.into(), n])?, &[1])
    });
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
fn rows_share_lookups_that_lie_close_together_or_far_apart() {
    for (times, over) in [(1, 2), (10, 7), (5, 2), (37, 1)] {
        check(EXACT, &[1, 7], |b, n| {
            let places = Tensor::from_fn(&[150], |at| (at * times / over % 400) as i32)?;
            b.gather(input(b, F32, [n, 400.into()]), 1, &[b.literal(places)?])
        });
    }
}

#[test]
fn lookups_by_row_by_lane_and_by_both_fill_only_their_part_of_a_result() {
    let shapes =
        [([150, 1], [1, 141]), ([1, 37], [9, 1]), ([9, 37], [9, 37]), ([150, 1], [150, 1])];
    for (dtype, index_type) in [(F32, I32), (F32, I64), (F16, I32), (F64, I64)] {
        for (lines, places) in shapes {
            check(EXACT, &[1, 3], |b, n| {
                let indices = |shape| b.cast(b.div(input(b, I32, shape), 8), index_type);
                let image = input(b, dtype, [n, 16.into(), 17.into()]);
                let picked = b.gather(image, 1, &[indices(lines)?, indices(places)?])?;
                b.concat(&[picked, input(b, dtype, b.shape(picked))], 2)
            });
        }
    }
}

#[test]
fn activations_and_their_near_misses() {
    type Formula = fn(&Builder, Value, Value) -> Result<Value>;
    let formulas: [Formula; 8] = [
        |b, x, _| b.gelu(x),
        |b, x, _| b.mul(b.sigmoid(x), x),
        |b, x, y| b.mul(b.sigmoid(x), y),
        |b, x, _| b.mul(x, b.clamp(b.add(b.mul(x, 0.4), 0.5), 0, 1)),
        |b, x, _| b.add(b.div(b.mul(x, b.clamp(b.add(x, 1), 0, 2)), 6), 2),
        |b, x, y| b.mul(x, b.clamp(b.add(x, y), 0, 2)),
        |b, x, _| b.mul(b.add(b.mul(x, b.clamp(x, 1, 0)), 2), 3),
        |b, x, _| b.mul(x, b.clamp(x, f64::NAN, 1)),
    ];
    for formula in formulas {
        check_with(CLOSE, &[1, 9], add_extremes, |b, n| {
            let x = b.add(input(b, F32, [n, 37.into()]), input(b, F32, [37]))?;
            formula(b, x, input(b, F32, [37]))
        });
    }
}
