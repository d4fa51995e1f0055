//! What planning fuses, and what it must not. The differential test checks the results.

use hipwright::DType::F32;
use hipwright::Result;
use hipwright::ir::{Builder, Dim, Op, Range, ReduceKind, Type, Value, shape};
use hipwright::plan::{Work, plan};

use crate::gpu_case::{layer_norm, sliding};

fn input<T: Into<Dim>>(b: &Builder, dims: impl IntoIterator<Item = T>) -> Value {
    let name = format!("x{}", b.module().len());
    b.parameter(&name, Type::new(F32, dims)).unwrap()
}

fn steps(build: impl FnOnce(&Builder) -> Result<Value>) -> String {
    let b = Builder::new();
    let output = build(&b).unwrap();
    let steps = plan(&b.finish(vec![output])).unwrap().steps;
    steps.iter().map(|step| step.name()).collect::<Vec<_>>().join(" ")
}

fn convolve(b: &Builder, x: Value, channels: i32) -> Result<Value> {
    let weights = input(b, [8, channels, 3, 3]);
    let weights =
        b.literal(hipwright::Tensor::zeros(F32, &b.ty(weights).static_shape().unwrap())?)?;
    b.instruction(Op::Convolution { sliding: sliding(1, 1, 1), groups: 1 }, &[x, weights])
}

#[test]
fn an_epilogue_absorbs_arithmetic_and_transposes_at_symbolic_sizes() {
    let planned = steps(|b| {
        let [batch, length] = ["batch", "length"].map(Dim::symbol);
        let product = b.matmul(input(b, [&batch, &length, &16.into()]), input(b, [16, 32]));
        let heads =
            b.reshape(b.gelu(b.add(product, input(b, [32]))), &[batch, length, 4.into(), 8.into()]);
        b.exp(b.permute(heads, &[0, 2, 1, 3]))
    });
    assert_eq!(planned, "gemm");
}

#[test]
fn norms_and_softmax_are_one_kernel_each() {
    assert_eq!(steps(|b| layer_norm(b, b.add(input(b, [4, 64]), input(b, [64]))?, &[1])), "reduce");
    assert_eq!(
        steps(|b| b.softmax(input(b, [Dim::symbol("n"), Dim::symbol("m")]), &[1])),
        "reduce"
    );
}

#[test]
fn reductions_over_different_axes_or_a_vast_row_stay_apart() {
    let crossed = steps(|b| {
        let x = b.softmax(input(b, [8, 8]), &[1]);
        b.reduce(ReduceKind::Sum, x, &[0])
    });
    assert_eq!(crossed, "reduce reduce");
    let vast = steps(|b| {
        let x = input(b, [1 << 20]);
        b.div(x, b.reduce(ReduceKind::Max, x, &[0]))
    });
    assert_eq!(vast, "reduce pointwise");
}

#[test]
fn a_value_read_at_two_places_ends_its_kernel() {
    let planned = steps(|b| {
        let product = b.matmul(input(b, [8, 8]), input(b, [8, 8]))?;
        b.add(product, b.transpose(product))
    });
    assert_eq!(planned, "gemm pointwise");
}

#[test]
fn a_reshape_that_needs_a_division_gets_a_copy() {
    let reshaped =
        |to: [i32; 2]| steps(|b| b.exp(b.reshape(b.transpose(input(b, [6, 4])), &shape(to))));
    assert_eq!(reshaped([2, 12]), "pointwise");
    assert_eq!(reshaped([6, 4]), "pointwise pointwise");
}

#[test]
fn an_image_is_enlarged_along_both_axes_at_once() {
    let planned = steps(|b| {
        let image = convolve(b, input(b, [1, 3, 10, 10]), 3);
        convolve(b, b.repeat(b.repeat(image, 3, 2), 2, 2)?, 8)
    });
    assert_eq!(planned, "convolution pointwise convolution");
}

#[test]
fn slices_of_one_tensor_are_joined_in_one_kernel() {
    let planned = steps(|b| {
        let x = b.exp(input(b, [8, 6]))?;
        let every_third = |start: i32| Range { start: start.into(), step: 3, length: 2.into() };
        let parts = [2, 0, 1].map(|start| b.slice_axis(x, 1, every_third(start)).unwrap());
        b.concat(&parts, 0)
    });
    assert_eq!(planned, "pointwise pointwise");
}

#[test]
fn convolutions_write_a_concatenation_in_place_and_channels_last() {
    let b = Builder::new();
    let image = input(&b, [1, 3, 10, 10]);
    let parts = [b.neg(convolve(&b, image, 3)), b.exp(convolve(&b, b.abs(image).unwrap(), 3))];
    let joined = b.concat(&parts.map(Result::unwrap), 1).unwrap();
    let output = convolve(&b, joined, 16).unwrap();
    let steps = plan(&b.finish(vec![output])).unwrap().steps;
    assert_eq!(steps.iter().filter(|step| step.name() == "pointwise").count(), 1, "only `abs`");
    let Work::Region(last) = &steps.last().unwrap().work else { panic!("a region") };
    assert_eq!(last.contraction.as_ref().unwrap().left.access.at.strides.last(), Some(&Dim::ONE));
}
