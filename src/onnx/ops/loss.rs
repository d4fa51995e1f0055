//! Classification losses.

use super::Lowering::{Many, One};
use super::indexing::gather_along;
use super::{Node, Table};
use crate::Result;
use crate::ir::{Builder, Dim, ReduceKind, Value};

pub const OPERATORS: Table = &[
    ("NegativeLogLikelihoodLoss", One(|b, node| negative_log_likelihood(b, node, node.input(0)?))),
    ("SoftmaxCrossEntropyLoss", Many(cross_entropy)),
];

fn cross_entropy(b: &Builder, node: &Node) -> Result<Vec<Value>> {
    let log_probabilities = b.log_softmax(node.input(0)?, &[1])?;
    Ok(vec![negative_log_likelihood(b, node, log_probabilities)?, log_probabilities])
}

fn negative_log_likelihood(b: &Builder, node: &Node, x: Value) -> Result<Value> {
    let (target, dtype) = (b.cast(node.input(1), crate::DType::I64)?, b.dtype(x).arithmetic());
    let ignored = b.equal(target, node.int("ignore_index", i64::MIN))?;
    let class = b.select(ignored, 0, target)?;
    let weight = node
        .optional(2)
        .map_or_else(|| b.number(&Dim::ONE, dtype), |all| b.widen(b.gather(all, 0, &[class])));
    let weight = b.select(ignored, 0, weight)?;
    let picked = b.squeeze(gather_along(b, x, 1, b.unsqueeze(class, 1)?), &[1]);
    let loss = b.select(ignored, 0, b.mul(b.neg(b.widen(picked)), weight))?;
    let total = |x: Value| b.reshape(b.reduce(ReduceKind::Sum, b.flatten(x), &[0]), &[]);
    let reduced = match node.text("reduction", "mean") {
        "none" => Ok(loss),
        "sum" => total(loss),
        "mean" => b.div(total(loss), total(weight)),
        _ => Err(node.unknown("reduction")),
    };
    b.cast(reduced, b.dtype(x))
}
