//! Cuts a long reduction to one value in two, for targets that share work out by results.

use super::rewrite::{Outcome, Patch, Rewrite, Skip, require};
use crate::Result;
use crate::ir::{Dim, Module, NodeId, Op, ReduceKind};
use crate::target::Backend;

/// Fewer elements take less time than a second step does.
const LONG: i64 = 1 << 15;

/// The lengths of row that are reduced first. Shorter ones would not fill the registers.
const ROWS: std::ops::RangeInclusive<i64> = 64..=8192;

pub(super) fn run(module: &Module, backend: &dyn Backend) -> Result<Option<Module>> {
    if !backend.reduces_in_stages() {
        return Ok(None);
    }
    Rewrite::new(module).sweep(&split)
}

/// reduce(x, all axes)  =>  reduce(reduce(x, each row), the rows)
fn split(rewrite: &Rewrite, node: NodeId) -> Outcome<Patch> {
    let (module, b) = (rewrite.old, &rewrite.b);
    let (&Op::Reduce { kind, .. }, &[input]) = (&module[node].op, &module[node].inputs[..]) else {
        return Err(Skip::Unrelated);
    };
    let (ty, result) = (module.ty(input), &module[node].types[0]);
    require(result.elements() == 1, "there are several results")?;
    require(ty.elements().estimate() >= LONG, "the reduction is short")?;
    let is_exact = matches!(kind, ReduceKind::Max | ReduceKind::Min);
    require(is_exact || ty.dtype == ty.dtype.arithmetic(), "the rows' results would be rounded")?;
    // A whole last axis comes first: its reduction can join the kernel that makes the rows.
    let last = &ty.shape[ty.rank() - 1];
    let divisors = (6..=12)
        .rev()
        .map(|bits| Dim::from(1 << bits))
        .filter(|row| ty.elements().exact_div(row).is_some());
    let whole = last.constant().filter(|length| ROWS.contains(length)).map(Dim::from);
    let row =
        whole.into_iter().chain(divisors).next().ok_or(Skip::Guard("no row length divides it"))?;
    let mut rows = rewrite.value(input);
    if row != *last {
        rows = b.reshape(rows, &[ty.elements().floor_div(&row), row])?;
    }
    let axes = Vec::from_iter(0..b.rank(rows));
    let reduced = b.reduce(kind, b.reduce(kind, rows, &axes[axes.len() - 1..]), &axes);
    Ok(vec![(node, b.reshape(reduced, &result.shape)?)])
}

#[cfg(test)]
mod tests {
    use super::super::testing::*;
    use crate::ir::ReduceKind::{self, Max, Sum};

    fn reductions(kind: ReduceKind, dtype: DType, shape: &[usize], axes: &[usize]) -> usize {
        optimized(|g| g.reduce(kind, g.input(dtype, shape), axes)).matches("reduce").count()
    }

    #[test]
    fn a_long_reduction_to_one_value_goes_by_rows() {
        assert_eq!(reductions(Sum, F32, &[2, 170, 99], &[0, 1, 2]), 2);
        assert_eq!(reductions(Max, F16, &[1, 1 << 15], &[1]), 2);
    }

    #[test]
    fn other_reductions_stay_whole() {
        assert_eq!(reductions(Max, F32, &[2, 1 << 14], &[1]), 1);
        assert_eq!(reductions(Max, F32, &[9, 128], &[0, 1]), 1);
        assert_eq!(reductions(Sum, F16, &[1 << 15], &[0]), 1);
        assert_eq!(reductions(Max, F32, &[32771], &[0]), 1);
    }
}
