//! Values worked out by hand. ONNX's node cases check the reference far more widely.

use super::*;
use crate::ir::{ReduceKind, ScalarOp, shape};
use crate::tensor::{Element, f16};

fn tensor<T: Element>(shape: &[usize], elements: &[T]) -> Tensor {
    Tensor::from_slice(shape, elements).unwrap()
}

fn counting(shape: &[usize]) -> Tensor {
    Tensor::from_fn(shape, |at| at as i32).unwrap()
}

fn run(op: Op, inputs: &[Tensor]) -> Tensor {
    evaluate(&op, inputs, &Sizes::new()).unwrap().remove(0)
}

fn slide(stride: usize, padding: i64) -> Sliding {
    Sliding { stride, dilation: 1, before: padding.into(), after: padding.into() }
}

#[test]
fn integer_corner_cases_are_defined() {
    use ScalarOp::*;
    let cases: [(_, i8, i8, i8); 10] = [
        (Div, -128, -1, -128),
        (Div, 7, 0, 0),
        (Rem, -7, 2, -1),
        (Pow, 3, 5, -13),
        (Pow, -1, -3, -1),
        (Pow, 2, -1, 0),
        (ShiftLeft, 1, 8, 0),
        (ShiftLeft, 1, -1, 0),
        (ShiftRight, -5, 100, -1),
        (Mul, 100, 3, 44),
    ];
    for (op, a, b, expected) in cases {
        assert_eq!(apply(op, &[Scalar::new(a), Scalar::new(b)]), Scalar::new(expected), "{op:?}");
    }
}

#[test]
fn views_move_the_right_elements() {
    let x = [counting(&[2, 3])];
    assert_eq!(run(Op::Permute(vec![1, 0]), &x), tensor(&[3, 2], &[0, 3, 1, 4, 2, 5]));
    let backwards = Range { start: 2.into(), step: -2, length: 2.into() };
    assert_eq!(run(Op::Slice(vec![Range::new(1, 1), backwards]), &x), tensor(&[1, 2], &[5, 3]));
    let stretched = run(Op::Broadcast(shape([2, 2])), &[counting(&[2, 1])]);
    assert_eq!(stretched, tensor(&[2, 2], &[0, 0, 1, 1]));
    let amounts = vec![(0.into(), 1.into()), (1.into(), 0.into())];
    let padded = run(Op::Pad { amounts, fill: Scalar::new(9) }, &[counting(&[1, 2])]);
    assert_eq!(padded, tensor(&[2, 3], &[9, 0, 1, 9, 9, 9]));
    let joined = run(Op::Concat { axis: 1 }, &[counting(&[2, 1]), counting(&[2, 0]), x[0].clone()]);
    assert_eq!(joined, tensor(&[2, 4], &[0, 0, 1, 2, 1, 3, 4, 5]));
}

#[test]
fn sums_are_wide_and_empty_ones_give_the_identity() {
    let sum = |axis| Op::Reduce { kind: ReduceKind::Sum, axes: vec![axis] };
    let ones = Tensor::from_fn(&[4096], |_| f16::ONE).unwrap();
    assert_eq!(run(sum(0), &[ones]).get(0).to_f64(), 4096.0);
    assert_eq!(run(sum(0), &[counting(&[2, 3])]), tensor(&[1, 3], &[3, 5, 7]));
    let greatest = Op::Reduce { kind: ReduceKind::Max, axes: vec![1] };
    assert_eq!(run(greatest, &[counting(&[1, 0])]), tensor(&[1, 1], &[i32::MIN]));
    assert_eq!(run(Op::Dot, &[counting(&[1, 0]), counting(&[0, 2])]), tensor(&[1, 2], &[0, 0]));
    let running = run(Op::Scan { kind: ReduceKind::Sum, axis: 0 }, &[counting(&[3, 2])]);
    assert_eq!(running, tensor(&[3, 2], &[0, 1, 2, 4, 6, 9]));
}

#[test]
fn windows_follow_strides_padding_and_groups() {
    let pool =
        Op::Window { kind: ReduceKind::Sum, window: vec![2, 2], sliding: vec![slide(2, 1); 2] };
    assert_eq!(run(pool, &[counting(&[3, 3])]), tensor(&[2, 2], &[0, 3, 9, 24]));
    let convolution = Op::Convolution { sliding: vec![slide(1, 0)], groups: 2 };
    let result = run(convolution, &[counting(&[1, 2, 3]), tensor(&[2, 1, 2], &[1, 10, -1, 1])]);
    assert_eq!(result, tensor(&[1, 2, 2], &[10, 21, 1, 1]));
}

#[test]
fn indices_wrap_once_and_are_checked() {
    let gather = |index: i64| {
        let inputs = [counting(&[2, 3]), tensor(&[1], &[index])];
        evaluate(&Op::Gather { axis: 1 }, &inputs, &Sizes::new())
    };
    assert_eq!(gather(-1).unwrap(), [tensor(&[2, 1], &[2, 5])]);
    assert!(gather(3).is_err() && gather(-4).is_err());
    let scatter = Op::Scatter { axis: 0, combine: Some(ReduceKind::Sum) };
    let result =
        run(scatter, &[counting(&[3]), tensor(&[2], &[10, 20]), tensor(&[2], &[1_i64, -2])]);
    assert_eq!(result, tensor(&[3], &[0, 31, 2]));
    let found = run(
        Op::NonZero { count: 2.into() },
        &[tensor(&[2, 2], &[false, true, true, false].map(crate::tensor::Bool::from))],
    );
    assert_eq!(found, tensor(&[2, 2], &[0_i64, 1, 1, 0]));
}

#[test]
fn sorting_is_stable_with_nan_greatest() {
    let x = [tensor(&[4], &[1.0, f32::NAN, 1.0, 2.0])];
    let sorted =
        evaluate(&Op::Sort { axis: 0, descending: true, count: 4.into() }, &x, &Sizes::new())
            .unwrap();
    assert_eq!(sorted[1], tensor(&[4], &[1_i64, 3, 0, 2]));
}
