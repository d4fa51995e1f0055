//! Nothing recurses along a graph, so a test thread's small stack serves for any depth.

use super::*;
use crate::exec::run_once;
use crate::target::Target;

#[test]
fn a_deep_chain_with_long_lived_values() {
    const NODES: usize = 40_000;
    // The second half adds up the first, in reverse. Those values are 1 and -1 by turns.
    let text = |at: usize| match at <= NODES / 2 {
        true => format!("v{at} = Neg v{}", at - 1),
        false => format!("v{at} = Add v{} v{}", at - 1, NODES - at),
    };
    let nodes: Vec<_> = (1..=NODES).map(text).chain([format!("y = Exp v{NODES}")]).collect();
    let nodes: Vec<_> = nodes.iter().map(String::as_str).collect();
    let program = import(graph(vec![declared("v0", FLOAT, &["n"])], &nodes)).unwrap();
    let x = Tensor::from_slice(&[2], &[0.0_f32, 1.0]).unwrap();
    let y = run_once(&program, Target::Cpu, &[x]).unwrap().remove(0);
    assert!((y.get(0).to_f64() - 1.0).abs() + (y.get(1).to_f64() - 1f64.exp()).abs() < 1e-5);
}
