//! Recognises GELU where an exporter wrote it in pieces.

use std::f64::consts::FRAC_1_SQRT_2;

use super::query::Query;
use super::rewrite::{Outcome, Patch, Rewrite, Skip, require};
use crate::ir::{Module, NodeId, ScalarOp, Value};
use crate::target::Backend;
use crate::{DType, Result};

pub(super) fn run(module: &Module, _: &dyn Backend) -> Result<Option<Module>> {
    Rewrite::new(module).sweep(&recognize)
}

/// x * 0.5 * (1 + erf(x / sqrt(2))), with the factors in any order  =>  gelu(x)
fn recognize(rewrite: &Rewrite, node: NodeId) -> Outcome<Patch> {
    let module = rewrite.old;
    let mut covered = vec![node];
    let (a, b, factor) = two_factors(module, node.into(), &mut covered).ok_or(Skip::Unrelated)?;
    let (x, sum, erf) = [(a, b), (b, a)]
        .into_iter()
        .find_map(|(x, sum)| Some((x, sum, erf_plus_one(module, sum)?)))
        .ok_or(Skip::Unrelated)?;
    let argument = module[erf.node].inputs[0];
    let (inner, slope) =
        module.scaled(argument).ok_or(Skip::Guard("erf's argument is not scaled"))?;
    require(inner == x, "erf is of another value")?;
    require(factor == 0.5, "the factor is not a half")?;
    let rounding = match module.ty(x).dtype {
        DType::BF16 => 2e-3,
        DType::F16 => 3e-4,
        DType::F32 => 1e-7,
        _ => 3e-16,
    };
    require((slope - FRAC_1_SQRT_2).abs() <= rounding, "the divisor is not the root of two")?;
    covered.extend([sum.node, erf.node, argument.node]);
    require(rewrite.is_closed(&covered, node), "a piece is read elsewhere")?;
    rewrite.credit(&covered);
    Ok(vec![(node, rewrite.b.gelu(rewrite.value(x))?)])
}

/// `a`, `b` and the number `c` of a product `a * b * c`, however it is bracketed.
fn two_factors(
    module: &Module,
    product: Value,
    covered: &mut Vec<NodeId>,
) -> Option<(Value, Value, f64)> {
    if let Some((inner, factor)) = module.scaled(product) {
        covered.push(inner.node);
        return module.applied(ScalarOp::Mul, inner).map(|[a, b]| (a, b, factor));
    }
    let [a, b] = module.applied(ScalarOp::Mul, product)?;
    [(a, b), (b, a)].into_iter().find_map(|(scaled, other)| {
        let (x, factor) = module.scaled(scaled).filter(|&(_, factor)| factor == 0.5)?;
        covered.push(scaled.node);
        Some((x, other, factor))
    })
}

fn erf_plus_one(module: &Module, sum: Value) -> Option<Value> {
    let [a, b] = module.applied(ScalarOp::Add, sum)?;
    let is_one = |x| module.splat(x).is_some_and(|number| number.to_f64() == 1.0);
    let is_erf = |x| module.applied::<1>(ScalarOp::Erf, x).is_some();
    [(a, b), (b, a)].into_iter().find_map(|(erf, one)| (is_erf(erf) && is_one(one)).then_some(erf))
}

#[cfg(test)]
mod tests {
    use std::f64::consts::SQRT_2;

    use super::super::testing::*;

    fn one_plus_erf(g: &Graph, x: Value, divisor: f64) -> Result<Value> {
        g.add(g.erf(g.div(x, divisor)), 1.0)
    }

    #[test]
    fn every_bracketing_is_recognized() {
        for (dtype, form) in [(F32, 0), (F16, 1), (DType::BF16, 2), (DType::F64, 0)] {
            let ops = optimized(|g| {
                let x = g.input(dtype, &[9])?;
                let sum = one_plus_erf(g, x, SQRT_2)?;
                match form {
                    0 => g.mul(g.mul(x, sum), 0.5),
                    1 => g.mul(g.mul(0.5, x), sum),
                    _ => g.mul(x, g.div(sum, 2.0)),
                }
            });
            assert_eq!(ops, "gelu");
        }
    }

    #[test]
    fn near_misses_stay() {
        for (divisor, factor, other, shared) in [
            (1.414, 0.5, false, false),
            (SQRT_2, 0.4, false, false),
            (SQRT_2, 0.5, true, false),
            (SQRT_2, 0.5, false, true),
        ] {
            let ops = optimized(|g| {
                let x = g.input(F32, &[9])?;
                let sum = one_plus_erf(g, if other { g.neg(x)? } else { x }, divisor)?;
                let product = g.mul(g.mul(x, sum), factor);
                if shared { g.sub(product, sum) } else { product }
            });
            assert!(!ops.contains("gelu"), "{ops}");
        }
    }
}
