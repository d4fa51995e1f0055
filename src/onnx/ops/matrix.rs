//! Matrix products.

use super::activation::{plus, scaled};
use super::{Lowering::One, Node, Table};
use crate::Result;
use crate::ir::{Builder, Value};

pub const OPERATORS: Table = &[
    ("Gemm", One(gemm)),
    ("MatMul", One(matmul)),
    ("com.microsoft.FusedMatMul", One(fused_matmul)),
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
    let _: ([_; 2], [_; 2]) = (node.dims(x)?, node.dims(y)?);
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
