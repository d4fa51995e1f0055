//! Sizes that a model works out in floats.

use super::*;
use crate::exec::run_once;
use crate::target::Target;

/// Whether `y = Range(0, limit, 1)` needs no size from a run, and its length for each length of `x`.
fn range_to(nodes: &[&str], constant: f32, lengths: [usize; 3]) -> (bool, [usize; 3]) {
    let all = [&["shape = Shape x", "n = CastLike shape c"], nodes, &["y = Range zero limit one"]];
    let mut graph = graph(vec![declared("x", BOOL, &["n"])], &all.concat());
    let scalar = |(name, value): (&str, f32)| {
        tensor::encode(name, &Tensor::from_slice(&[], &[value]).unwrap())
    };
    graph.initializer = [("c", constant), ("zero", 0.0), ("one", 1.0)].map(scalar).into();
    let program = import(graph).unwrap();
    let length = |length| {
        let x = Tensor::zeros(crate::DType::Bool, &[length]).unwrap();
        run_once(&program, Target::Cpu, &[x]).unwrap()[0].len()
    };
    (program.main.instructions().all(|(_, it)| !it.op.binds_sizes()), lengths.map(length))
}

#[test]
fn exact_arithmetic_is_followed() {
    let lengths = [0, 14, 15];
    assert_eq!(range_to(&["limit = Mul n c"], 1.5, lengths), (true, [0, 21, 23]));
    assert_eq!(range_to(&["q = Div n c", "limit = Floor q"], 7.0, lengths), (true, [0, 2, 2]));
    assert_eq!(range_to(&["q = Div n c", "limit = Ceil q"], 7.0, lengths), (true, [0, 2, 3]));
    assert_eq!(range_to(&["limit = Sub n c"], 2.25, lengths), (true, [0, 12, 13]));
}

#[test]
fn arithmetic_that_rounds_is_left_to_floats() {
    assert_eq!(range_to(&["limit = Mul n c"], 0.1, [0, 10, 31]), (false, [0, 1, 4]));
    // 2^24 + 1 is no f32.
    let nodes = ["q = Div n c", "limit = Ceil q"];
    assert_eq!(range_to(&nodes, 4096.0, [4097, 1 << 24, (1 << 24) + 1]), (true, [2, 4096, 4096]));
}
