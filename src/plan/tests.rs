//! Data movement that must not cost kernels of its own. The targets' tests check the values.

use super::{Plan, Work, plan};
use crate::ir::{Builder, Op, ReduceKind, Sliding, Type, Value, shape};
use crate::tensor::Scalar;
use crate::{DType, Result, Tensor};

fn planned(input: &[usize], build: impl FnOnce(&Builder, Value) -> Result<Value>) -> Plan {
    let b = Builder::new();
    let x = b.parameter("x", Type::new(DType::F32, input.iter().copied())).unwrap();
    let result = build(&b, x).unwrap();
    plan(&b.finish(vec![result])).unwrap()
}

fn convolution(b: &Builder, x: Value, outputs: usize) -> Result<Value> {
    let inputs = b.shape(x)[1].estimate() as usize;
    let weights = b.literal(Tensor::from_fn(&[outputs, inputs, 1, 1], |at| at as f32)?)?;
    let still = Sliding { stride: 1, dilation: 1, before: 0.into(), after: 0.into() };
    b.instruction(Op::Convolution { sliding: vec![still; 2], groups: 1 }, &[x, weights])
}

#[test]
fn each_layer_of_a_dense_block_is_stored_once() {
    let plan = planned(&[2, 3, 5, 5], |b, x| {
        let mut parts = vec![convolution(b, x, 8)?];
        for _ in 0..16 {
            parts.push(convolution(b, b.abs(b.concat(&parts, 1))?, 8)?);
        }
        convolution(b, b.abs(b.concat(&parts, 1))?, 8)
    });
    assert!(plan.steps.len() <= 2 * 17 + 1, "{} steps", plan.steps.len());
    assert!(plan.steps[1..].iter().all(|step| step.writes().len() == 1));
    assert!(plan.steps.iter().all(|step| !step.reads().contains(&step.writes()[0])));
}

#[test]
fn a_sum_of_branches_grows_in_their_epilogues() {
    let plan = planned(&[2, 8, 5, 5], |b, x| {
        let x = convolution(b, x, 8)?;
        let branch = |at: i32| b.add(convolution(b, b.mul(x, at)?, 8)?, x);
        (3..8).try_fold(branch(2)?, |sum, at| b.add(sum, branch(at)?))
    });
    assert!(
        plan.steps.iter().all(|step| step.reads().len() <= 4),
        "input, weights, `x` and the sum"
    );
    assert_eq!(plan.steps.len(), 8, "the convolutions, and one that turns the input");
}

#[test]
fn a_gated_branch_waits_for_the_sum() {
    let plan = planned(&[2, 8, 5, 5], |b, x| {
        let gate = convolution(b, b.reduce(ReduceKind::Sum, x, &[2, 3])?, 8)?;
        let gated = b.add(b.mul(x, gate), x)?;
        b.add(gated, convolution(b, x, 8))
    });
    assert!(plan.steps.iter().all(|step| step.name() != "pointwise" || step.reads().len() == 1));
}

#[test]
fn a_channel_shuffle_is_one_copy() {
    let plan = planned(&[2, 3, 5, 5], |b, x| {
        let both = b.concat(&[convolution(b, x, 6)?, convolution(b, b.abs(x)?, 6)?], 1)?;
        let shuffled = b.permute(b.reshape(both, &shape([2, 2, 6, 5, 5])), &[0, 2, 1, 3, 4]);
        let [_, half] = b.chunks(b.reshape(shuffled, &shape([2, 12, 5, 5])), 1)?;
        convolution(b, half, 8)
    });
    let copies = plan.steps.iter().filter(|step| step.name() == "pointwise");
    assert_eq!(copies.count(), 2, "one for `abs` and one for the shuffle");
}

#[test]
fn windows_are_cut_by_the_kernel_before() {
    let plan = planned(&[2, 6, 6, 8], |b, x| {
        let cut = b.reshape(b.softmax(x, &[3]), &shape([2, 2, 3, 2, 3, 8]));
        let windows = b.reshape(b.permute(cut, &[0, 1, 3, 2, 4, 5]), &shape([8, 9, 8]));
        b.matmul(windows, b.literal(Tensor::from_fn(&[8, 4], |at| at as f32)?))
    });
    assert_eq!(plan.steps.len(), 2);
}

#[test]
fn positions_need_no_lookup_unless_they_may_pass_the_end() {
    for (length, lookups) in [(5, 0), (6, 1)] {
        let plan = planned(&[5, 4], |b, x| b.gather(x, 0, &[b.positions(&length.into(), 0, 1)?]));
        let Work::Region(region) = &plan.steps[0].work else { panic!("a gather is a region") };
        assert_eq!(region.loads().flat_map(|load| &load.lookups).count(), lookups);
    }
}

#[test]
fn long_rows_are_one_kernel_only_if_they_are_many() {
    let steps = |rows| planned(&[rows, 50_000], |b, x| b.softmax(x, &[1])).steps.len();
    assert_eq!(steps(128), 1);
    assert!(steps(4) > 1);
}

#[test]
fn a_primitive_writes_its_output_itself() {
    assert_eq!(planned(&[3, 9], |b, x| Ok(b.sort(x, 1, true)?[0])).steps.len(), 1);
}

#[test]
fn reductions_share_a_kernel_only_if_they_share_their_rows() {
    let steps = |axis| {
        let range = |b: &Builder, x| {
            b.sub(b.reduce(ReduceKind::Max, x, &[1]), b.reduce(ReduceKind::Min, x, &[axis]))
        };
        planned(&[6, 6], range).steps.len()
    };
    assert_eq!(steps(1), 1);
    assert!(steps(0) > 1);
}

#[test]
fn a_shared_constant_credits_no_other_node() {
    let plan = planned(&[1, 8, 2, 2], |b, x| {
        ["first", "second"].into_iter().try_fold(x, |x, name| {
            b.set_origins([name.into()].into());
            b.max(convolution(b, x, 8), 0)
        })
    });
    assert_eq!(*plan.steps.last().unwrap().origins, ["second".into()]);
}

#[test]
fn a_cast_is_padded_in_one_kernel_only_with_zeros() {
    let steps = |fill: f64| {
        let amounts = vec![(1.into(), 2.into())];
        planned(&[5], |b, x| b.pad(b.cast(x, DType::F16), amounts, Scalar::new(fill))).steps.len()
    };
    assert_eq!([0.0, 1.0].map(steps), [1, 2]);
}

#[test]
fn an_enlarged_image_is_one_copy_and_may_be_reshaped_across_its_pixels() {
    let enlarged = |b: &Builder, x| b.repeat(b.repeat(convolution(b, x, 6)?, 3, 7)?, 2, 5);
    let plan = planned(&[1, 3, 2, 3], |b, x| convolution(b, enlarged(b, x)?, 4));
    assert_eq!(plan.steps.iter().filter(|step| step.name() == "pointwise").count(), 1);

    let plan = planned(&[3, 2], |b, x| {
        let image = b.permute(x, &[1, 0]);
        let rows = b.broadcast(b.reshape(image, &shape([2, 1, 3])), &shape([2, 5, 3]));
        let both = b.broadcast(b.reshape(rows, &shape([2, 5, 3, 1])), &shape([2, 5, 3, 7]));
        b.abs(b.reshape(both, &shape([14, 15]))?)
    });
    assert!(plan.steps.len() <= 3, "{} steps", plan.steps.len());
}
