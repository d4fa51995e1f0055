//! Contractions with few results and a long sum, which would leave most of the device idle.
//!
//! The sum is cut into slices. They are multiplied as a batch, and a second kernel adds them up in
//! order and runs the epilogue.

use std::collections::BTreeSet;

use super::slices::cut;
use crate::Result;
use crate::plan::{Region, Role, Work};
use crate::target::gpu::codegen::{Candidate, Problem, Solution, accumulator};
use crate::target::tuning::engine_of;

/// The side of the results that one block takes, at the least.
const TILE: f64 = 64.0;
const MOST_SLICES: usize = 512;
const LEAST_DEPTH: usize = 256;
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
    let acc = accumulator(problem.buffers[operands.left.access.buffer].dtype);
    let likely = |role| problem.likely(&region.extent(role)).max(1.0);
    let tiles = likely(Role::Batch)
        * (likely(Role::Row) / TILE).ceil()
        * (likely(Role::Column) / TILE).ceil();
    let room = problem.device.multiprocessors.min(MOST_SLICES) / tiles as usize;
    // Shorter sums are better shared within a cluster, or not at all.
    let is_useful = |&slices: &usize| {
        outer.is_multiple_of(slices)
            && depth / slices >= LEAST_DEPTH
            && (depth / slices).is_multiple_of(ALIGNMENT)
    };
    let is_deep = depth >= 16 * LEAST_DEPTH && room >= 4;
    let counts = (room / 4 + 1..=room).rev().filter(|_| is_deep).filter(is_useful).take(2);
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
