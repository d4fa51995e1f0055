//! Reductions whose results are wanted in another order than their inputs lie in, such as a depthwise
//! convolution of a channels-last image that is a model's output.
//!
//! Storing each lane apart can cost more than storing the results as they come and transposing them.

use super::cost;
use crate::ir::Dim;
use crate::plan::{Access, Affine, Expr, Load, Loop, Region, Role, Store, Typed};
use crate::target::gpu::codegen::{Candidate, Problem, Solution};
use crate::target::kernels::reduction::{is_for_each_point, loop_order};

/// The cost model charges its rivals too little for their scattered stores.
const FAVOUR: f64 = 0.75;

pub fn candidate<'a>(problem: &Problem, region: &'a Region) -> Option<Candidate<'a>> {
    let ([store], rows) = (&region.stores[..], loop_order(problem, region).rows) else {
        return None;
    };
    let strides = &store.access.at.strides;
    let is_crossed = strides[*rows.last()?] != 1 && rows.iter().any(|&at| strides[at] == 1);
    if !is_crossed || is_for_each_point(region, store) {
        return None;
    }
    let mut trial = Solution::empty(problem);
    let microseconds = in_two(&mut trial, region, &rows).map(|part| trial.estimate(part));
    Some(Candidate::new("turned", FAVOUR * microseconds.iter().sum::<f64>(), move |solution| {
        in_two(solution, region, &rows).into_iter().try_for_each(|part| solution.run(part))
    }))
}

/// The region storing to a scratch buffer in the order of `rows`, and a copy from there.
fn in_two(solution: &mut Solution, region: &Region, rows: &[usize]) -> [Region; 2] {
    let Store { access, value } = region.stores[0].clone();
    let dtype = solution.problem.buffers[access.buffer].dtype;
    let mut at = Affine::constant(0, region.loops.len());
    for (depth, &position) in rows.iter().enumerate() {
        at.strides[position] = cost::extent(region, &rows[depth + 1..]);
    }
    let between = Access { buffer: solution.scratch(dtype, cost::extent(region, rows)), at };
    let kept = |each: &Loop| Loop {
        extent: if each.role == Role::Reduced { Dim::ONE } else { each.extent.clone() },
        role: Role::Row,
    };
    let copy = Region {
        loops: region.loops.iter().map(kept).collect(),
        contraction: None,
        body: vec![Typed { expr: Expr::Load(Load::plain(between.clone(), dtype)), dtype }],
        stores: vec![Store { access, value: 0 }],
    };
    [Region { stores: vec![Store { access: between, value }], ..region.clone() }, copy]
}
