//! Joins neighbouring pointwise steps that do not depend on each other into one launch.
//!
//! Between a decoder's products they have a few hundred elements each, and cost only their latency.

use crate::plan::{Plan, Region, Step, Work};
use crate::target::kernels::reduction::has_reduced_loops;

const MOST_REGIONS: usize = 6;

pub fn join(plan: &mut Plan) {
    let mut joined = Vec::<Step>::new();
    for step in std::mem::take(&mut plan.steps) {
        let regions = joined.last().and_then(|last| {
            let (earlier, later) = (pointwise(&last.work)?, pointwise(&step.work)?);
            let copies = |step| plan.caches.iter().any(|set| set.copies_in(step));
            (copies(last) == copies(&step)).then_some(())?;
            let writes = last.writes();
            let is_free = !step.reads().iter().chain(&step.writes()).any(|it| writes.contains(it));
            (is_free && earlier.len() < MOST_REGIONS).then(|| [earlier, later].concat())
        });
        match (regions, joined.last_mut()) {
            (Some(regions), Some(last)) => {
                last.work = Work::Together(regions);
                last.origins = [&last.origins[..], &step.origins].concat().into();
            }
            _ => joined.push(step),
        }
    }
    plan.steps = joined;
}

fn pointwise(work: &Work) -> Option<&[Region]> {
    match work {
        Work::Region(region) if region.contraction.is_none() && !has_reduced_loops(region) => {
            Some(std::slice::from_ref(region))
        }
        Work::Together(regions) => Some(regions),
        _ => None,
    }
}
