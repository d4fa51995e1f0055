//! Matrix products.

use super::activation::{plus, scaled};
use super::{Lowering::One, Node, Table};
use crate::Result;
use crate::ir::{Builder, Dim, ReduceKind, Value};
use crate::onnx::scope::Scope;

pub const OPERATORS: Table = &[
    ("Det", One(determinant)),
    ("Gemm", One(gemm)),
    ("GroupedMatMul", One(grouped_matmul)),
    ("MatMul", One(matmul)),
    ("com.microsoft.FusedMatMul", One(fused_matmul)),
    (
        "com.microsoft.GemmFastGelu",
        One(|b, node| b.tanh_gelu(plus(b, matmul(b, node), node.optional(2)))),
    ),
    ("com.microsoft.TransposeMatMul", One(fused_matmul)),
];

fn matmul(b: &Builder, node: &Node) -> Result<Value> {
    b.cast(b.matmul(node.input(0), node.input(1)), b.dtype(node.input(0)?))
}

/// `x`, transposed if the flag is set.
pub fn oriented(b: &Builder, node: &Node, flag: &str, x: Value) -> Result<Value> {
    if node.flag(flag) { b.transpose(x) } else { Ok(x) }
}

pub fn gemm(b: &Builder, node: &Node) -> Result<Value> {
    let [x, y] = node.first()?;
    let (alpha, beta) = (node.float("alpha", 1.0), node.float("beta", 1.0));
    let _: [_; 2] = node.dims(y)?;
    let product = b.matmul(oriented(b, node, "transA", x), oriented(b, node, "transB", y))?;
    // Integers meet fractional factors as real numbers.
    let lifted =
        |x| if alpha == 1.0 && beta == 1.0 { Ok(x) } else { super::elementwise::real(b, x) };
    let bias = node.optional(2).filter(|_| beta != 0.0);
    let bias = bias.map(|bias| b.broadcast(scaled(b, lifted(bias), beta), &b.shape(product)));
    b.cast(plus(b, scaled(b, lifted(product), alpha), bias.transpose()?), b.dtype(x))
}

fn fused_matmul(b: &Builder, node: &Node) -> Result<Value> {
    let operand = |position: usize, side: &str| {
        let mut x = node.input(position)?;
        if node.flag(&format!("transBatch{side}")) {
            x = b.move_axis(x, 0, b.rank(x).saturating_sub(2))?;
        }
        oriented(b, node, &format!("trans{side}"), x)
    };
    scaled(b, b.matmul(operand(0, "A"), operand(1, "B")), node.float("alpha", 1.0))
}

fn grouped_matmul(b: &Builder, node: &Node) -> Result<Value> {
    let [x, weights, groups] = node.first()?;
    let chosen = b.gather(oriented(b, node, "transB", weights), 0, &[groups]);
    let y = b.squeeze(b.matmul(b.regroup(x, 1..1, &[Dim::ONE, Dim::ONE]), chosen), &[2]);
    let bias = node.optional(3).map(|bias| b.gather(bias, 0, &[groups]));
    b.cast(plus(b, y, bias.transpose()?), b.dtype(x))
}

/// By Gaussian elimination with partial pivoting, on all matrices at once.
fn determinant(b: &Builder, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    let rows = node.axis(-2, x)?;
    let size = b.length(x, rows)?;
    let matrices = b.conform(
        b.merge(b.widen(x), 0..rows),
        &[Dim::product(&b.shape(x)[..rows]), size.clone(), size.clone()],
    )?;
    let one =
        b.broadcast(b.number(&Dim::ONE, b.dtype(matrices)), &[b.length(matrices, 0)?, Dim::ONE])?;
    let eliminate = |scope: &Scope, step: Value, state: &[Value], _: &[Value]| {
        let (b, matrices) = (&scope.builder, state[0]);
        let shape = &b.shape(matrices)[..2];
        let row = b.iota(shape, 1)?;
        let candidates = b.select(b.less(row, step), -1, b.abs(scope.pick(matrices, 2, step)))?;
        let best = super::reduction::position_of(b, ReduceKind::Max, candidates, 1, false)?;
        let source = b.select(b.equal(row, step), best, b.select(b.equal(row, best), step, row))?;
        let swapped = b.gather(matrices, 0, &[b.iota(shape, 0)?, source])?;
        let column = scope.pick(swapped, 2, step)?;
        let pivot = b.unsqueeze(scope.pick(column, 1, step), 1)?;
        let factor =
            b.select(b.or(b.less_equal(row, step), b.equal(pivot, 0)), 0, b.div(column, pivot));
        let multiples = b.mul(b.unsqueeze(factor, 2), b.unsqueeze(scope.pick(swapped, 1, step), 1));
        Ok(vec![
            b.sub(swapped, multiples)?,
            b.mul(state[1], b.select(b.equal(best, step), pivot, b.neg(pivot)))?,
        ])
    };
    let product = node.scope.steps(&size, &[matrices, one], &[], 0, &eliminate)?[1];
    b.cast(b.reshape(product, &b.shape(x)[..rows]), b.dtype(x))
}
