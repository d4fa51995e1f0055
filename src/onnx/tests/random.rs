//! Random operators have no oracle, so their numbers are judged as samples.

use std::collections::BTreeSet;

use super::*;
use crate::exec::run_once;
use crate::target::Target;
use crate::tensor::Scalar;

fn drawing(operator: &str, count: i64) -> NodeProto {
    let shape = AttributeProto { name: "shape".into(), ints: vec![count], ..Default::default() };
    NodeProto { attribute: vec![shape], ..node(&format!("y = {operator}")) }
}

fn with_graphs(text: &str, names: &[&str], inner: &GraphProto) -> NodeProto {
    let attribute = |name: &&str| AttributeProto {
        name: (*name).into(),
        g: Some(Box::new(inner.clone())),
        ..Default::default()
    };
    NodeProto { attribute: names.iter().map(attribute).collect(), ..node(text) }
}

/// A loop that stacks the `y` of `inner` as often as the value `n` says.
fn looping(inner: NodeProto) -> NodeProto {
    let mut body = graph(vec![declared("i", INT64, &[]), declared("c", BOOL, &[])], &[]);
    body.output.insert(0, declared("c", BOOL, &[]));
    body.node.push(inner);
    with_graphs("y = Loop n", &["body"], &body)
}

/// The numbers that a node gives when `n` is 3, which must be the same on `ref` and `cpu`.
fn numbers(node: NodeProto) -> Vec<f64> {
    let graph = GraphProto { node: vec![node], ..graph(vec![declared("n", INT64, &[])], &[]) };
    let (program, inputs) = (import(graph).unwrap(), [Tensor::scalar(Scalar::new(3i64))]);
    let [on_ref, on_cpu] = [Target::Ref, Target::Cpu].map(|target| {
        let results = run_once(&program, target, &inputs).unwrap();
        results[0].scalars().map(Scalar::to_f64).collect::<Vec<_>>()
    });
    assert!(on_ref.iter().zip(&on_cpu).all(|(a, b)| (a - b).abs() < 1e-4));
    on_cpu
}

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    values.sum::<f64>() / count
}

#[test]
fn each_iteration_draws_new_numbers() {
    let draw = drawing("RandomUniform", 4);
    let branch = GraphProto { node: vec![draw.clone()], ..graph(Vec::new(), &[]) };
    let branching = with_graphs("y = If c", &["then_branch", "else_branch"], &branch);
    for (inner, count) in [(draw.clone(), 12), (branching, 12), (looping(draw), 36)] {
        let distinct: BTreeSet<_> = numbers(looping(inner)).iter().map(|x| x.to_bits()).collect();
        assert_eq!(distinct.len(), count);
    }
}

/// Each bound is four or five standard errors.
#[test]
fn samples_have_their_distribution_and_are_independent() {
    const COUNT: usize = 10_000;
    let uniform = numbers(looping(drawing("RandomUniform", COUNT as i64)));
    assert!(uniform.iter().all(|x| (0.0..1.0).contains(x)));
    for tenth in 0..10 {
        let share = mean(uniform.iter().map(|x| f64::from((x * 10.0) as i32 == tenth)));
        assert!((share - 0.1).abs() < 0.008, "{share}");
    }
    let normal = numbers(looping(drawing("RandomNormal", COUNT as i64)));
    for (power, moment, bound) in [(1, 0.0, 0.025), (2, 1.0, 0.04), (4, 3.0, 0.25)] {
        assert!((mean(normal.iter().map(|x| x.powi(power))) - moment).abs() < bound, "{power}");
    }
    for lag in [1, 2, 256, COUNT - 1, COUNT, COUNT + 1] {
        let covariance = mean(normal.iter().zip(&normal[lag..]).map(|(a, b)| a * b));
        assert!(covariance.abs() < 0.03, "{covariance} at {lag}");
    }
}
