//! Contractions with few results and a long sum, which would leave most of the device idle.
//!
//! The sum is cut into slices. They are multiplied as a batch, and a second kernel adds them up in
//! order and runs the epilogue.

use std::collections::BTreeSet;

use super::is_hopper_type;
use super::slices::cut;
use crate::Result;
use crate::plan::{Region, Role, Work};
use crate::target::gpu::codegen::{Candidate, Problem, Solution, accumulator};
use crate::target::tuning::engine_of;

/// The side of the results that one block takes, at the least.
const TILE: f64 = 64.0;
const MOST_SLICES: usize = 512;
/// Slices start where wide loads can.
const ALIGNMENT: usize = 8;
const SUMMING_MICROSECONDS: f64 = 1.8;

/// `engine` multiplies the slices.
fn name(slices: usize, engine: &str) -> String {
    format!("deep slices={slices} {engine}")
}

/// `others` is the catalogue of the other engines.
pub fn catalogue(others: &[String]) -> Vec<String> {
    let engines = BTreeSet::from_iter(others.iter().map(|it| engine_of(it)).chain(["reduce"]));
    let names = |engine| (2..=MOST_SLICES).map(move |slices| name(slices, engine));
    engines.into_iter().flat_map(names).collect()
}

pub fn candidates<'a>(problem: &Problem, region: &'a Region) -> Result<Vec<Candidate<'a>>> {
    let reduced = region.loops_of(Role::Reduced);
    let position = reduced.start;
    let (Some(operands), Some(depth), Some(Some(outer))) = (
        &region.contraction,
        region.extent(Role::Reduced).constant(),
        region.loops[reduced].first().map(|each| each.extent.constant()),
    ) else {
        return Ok(Vec::new());
    };
    let (depth, outer) = (depth as usize, outer as usize);
    let dtype = problem.buffers[operands.left.access.buffer].dtype;
    let acc = accumulator(dtype);
    // Hopper's kernel shares shorter sums within a cluster. The others hide their loads with several
    // blocks to a multiprocessor, but each bucket of symbolic sizes would pack the weights anew.
    let is_eager =
        !is_hopper_type(problem.device, dtype) && region.tiles([1, 1]).constant().is_some();
    let [least_depth, least_slice, resident] =
        if is_eager { [512, 128, 4] } else { [4096, 256, 1] };
    let likely = |role| problem.likely(&region.extent(role)).max(1.0);
    let tiles = likely(Role::Batch)
        * (likely(Role::Row) / TILE).ceil()
        * (likely(Role::Column) / TILE).ceil();
    let room = (resident * problem.device.multiprocessors / tiles as usize).min(MOST_SLICES);
    let is_useful = |&slices: &usize| {
        outer.is_multiple_of(slices)
            && depth / slices >= least_slice
            && (depth / slices).is_multiple_of(ALIGNMENT)
    };
    let is_deep = |slices: usize| depth / slices >= least_depth && room / slices >= 4;
    let counts =
        (2..=room).rev().filter(|&slices| is_deep(1) && !is_deep(slices)).filter(is_useful).take(2);
    let candidate = |slices: usize| {
        let mut trial = Solution::empty(problem);
        let work = Work::Region(cut(&mut trial, region, position, slices, acc).0);
        let batched = Problem { work, ..trial.problem };
        let best = super::candidates(&batched)?.remove(0);
        let microseconds = best.microseconds + SUMMING_MICROSECONDS;
        Ok(Candidate::new(name(slices, engine_of(&best.name)), microseconds, move |solution| {
            let (products, sum) = cut(solution, region, position, slices, acc);
            solution.run(products)?;
            solution.run(sum)
        }))
    };
    counts.map(candidate).collect()
}
