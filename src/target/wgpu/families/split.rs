//! Cuts a contraction's sum into slices, so that one with few results still fills the device. One
//! kernel stores each slice's sums, and another adds them up and runs the epilogue.

use super::{Problem, Solution};
use crate::ir::Dim;
use crate::plan::{Region, Role};
use crate::target::kernels::slices::cut;
use crate::{DType, Result};

pub const SLICES: [usize; 6] = [2, 3, 4, 6, 8, 16];
const SHORTEST_SLICE: f64 = 128.0;
/// What a slice of the innermost loop is a multiple of.
const GRAIN: i64 = 32;
const LAUNCH_MICROSECONDS: f64 = 3.5;
/// For one multiprocessor.
const BYTES_PER_MICROSECOND: f64 = 15e3;

/// The numbers of slices that may be worth it for a kernel of this many blocks, starting with one.
pub fn choices(problem: &Problem, region: &Region, blocks: &Dim) -> Vec<usize> {
    let inner =
        region.loops_of(Role::Reduced).last().and_then(|at| region.loops[at].extent.constant());
    let is_useful = |&slices: &usize| {
        inner.is_some_and(|inner| inner % (slices as i64 * GRAIN) == 0)
            && problem.likely(&region.extent(Role::Reduced)) >= slices as f64 * SHORTEST_SLICE
            && problem.likely(blocks) * slices as f64 <= 4.0 * problem.device.multiprocessors as f64
    };
    std::iter::once(1).chain(SLICES.into_iter().filter(is_useful)).collect()
}

/// The time that slicing adds.
pub fn microseconds(problem: &Problem, region: &Region, slices: usize) -> f64 {
    let kept = &region.loops[..region.loops_of(Role::Reduced).start];
    let bytes =
        problem.likely(&Dim::product(kept.iter().map(|each| &each.extent))) * (8 * slices) as f64;
    let moving = bytes / BYTES_PER_MICROSECOND / problem.device.multiprocessors as f64;
    if slices == 1 { 0.0 } else { LAUNCH_MICROSECONDS + moving }
}

/// `contract` adds the kernel for a contraction.
pub fn build(
    solution: &mut Solution,
    region: Region,
    sum: DType,
    slices: usize,
    contract: impl FnOnce(&mut Solution, &Region) -> Result<()>,
) -> Result<()> {
    if slices == 1 {
        return contract(solution, &region);
    }
    let (products, total) = cut(solution, &region, region.loops.len() - 1, slices, sum);
    contract(solution, &products)?;
    solution.run(total)
}
