//! The passes in which a region's reductions are made, and the order of its loops.

use super::{Loops, Machine, Problem, cost};
use crate::ir::ReduceKind;
use crate::plan::{Access, Expr, ExprId, Region, Role, Store};

pub fn has_reduced_loops(region: &Region) -> bool {
    !region.loops_of(Role::Reduced).is_empty()
        || region.body.iter().any(|typed| matches!(typed.expr, Expr::Reduce(..)))
}

/// A reduction, and the pass over the row in which it is made.
pub struct Total {
    pub id: ExprId,
    pub kind: ReduceKind,
    pub operand: ExprId,
    pub pass: usize,
}

/// For each expression, how many passes must have ended before it is known.
pub fn passes_before(region: &Region) -> Vec<usize> {
    let mut all = Vec::with_capacity(region.body.len());
    for typed in &region.body {
        let operands = typed.expr.operands().iter().map(|&operand| all[operand]).max();
        all.push(operands.unwrap_or(0) + usize::from(matches!(typed.expr, Expr::Reduce(..))));
    }
    all
}

pub fn totals(region: &Region) -> Vec<Total> {
    let passes_before = passes_before(region);
    let totals = region.body.iter().enumerate().filter_map(|(id, typed)| match typed.expr {
        Expr::Reduce(kind, operand) => {
            Some(Total { id, kind, operand, pass: passes_before[operand] })
        }
        _ => None,
    });
    totals.collect()
}

pub fn passes(totals: &[Total]) -> usize {
    totals.iter().map(|total| total.pass + 1).max().unwrap_or(0)
}

pub fn is_for_each_point(region: &Region, store: &Store) -> bool {
    region.loops_of(Role::Reduced).any(|position| store.access.at.depends_on(position))
}

/// How often a thread goes through its row.
pub fn sweeps(region: &Region) -> usize {
    passes(&totals(region))
        + usize::from(region.stores.iter().any(|store| is_for_each_point(region, store)))
}

/// Orders the kept and the reduced loops to suit the largest access. Activations count for more than
/// weights.
pub fn loop_order(problem: &Problem<impl Machine>, region: &Region) -> Loops {
    let weight = |access: &Access| {
        let factor = if problem.buffers[access.buffer].is_constant { 0.9 } else { 1.0 };
        factor * cost::footprint(problem, region, access)
    };
    let main = cost::accesses(region)
        .reduce(|best, next| if weight(next) > weight(best) { next } else { best });
    let Some(main) = main else { return Loops::default() };
    let reduced = region.loops_of(Role::Reduced);
    let rows = cost::by_falling_stride(problem, 0..reduced.start, &main.at);
    Loops { batch: None, rows, columns: cost::by_falling_stride(problem, reduced, &main.at) }
}
