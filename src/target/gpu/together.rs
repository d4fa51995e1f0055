//! Joins a decoder's small steps with their neighbours, since each launch costs it a microsecond or two.

use super::driver::DeviceFacts;
use super::families;
use crate::plan::{Plan, Region, Step, Work};
use crate::target::kernels::reduction::has_reduced_loops;

const MOST_REGIONS: usize = 6;

pub fn join(plan: &mut Plan, device: &DeviceFacts) {
    let mut joined = Vec::<Step>::new();
    for step in std::mem::take(&mut plan.steps) {
        let fits = |last: &&mut Step| match (&last.work, &step.work) {
            (Work::Region(norm), Work::Region(product)) if product.contraction.is_some() => {
                families::takes_norm(device, plan, norm, product)
            }
            (Work::Together(regions), Work::Region(second))
                if let [_, first] = &regions[..]
                    && first.contraction.is_some() =>
            {
                families::takes_second(first, second)
            }
            _ => run_side_by_side(plan, last, &step),
        };
        match joined.last_mut().filter(fits) {
            Some(last) => {
                last.work = Work::Together([last.work.regions(), step.work.regions()].concat());
                last.origins = [&last.origins[..], &step.origins].concat().into();
            }
            None => joined.push(step),
        }
    }
    plan.steps = joined;
}

/// Whether both steps are pointwise, and the second needs nothing of the first.
fn run_side_by_side(plan: &Plan, first: &Step, second: &Step) -> bool {
    let is_pointwise = |region: &Region| region.contraction.is_none() && !has_reduced_loops(region);
    let copies = |step| plan.caches.iter().any(|set| set.copies_in(step));
    let writes = first.writes();
    [first, second].map(|step| step.work.regions()).iter().all(|regions| {
        (1..MOST_REGIONS).contains(&regions.len()) && regions.iter().all(is_pointwise)
    }) && copies(first) == copies(second)
        && !second.reads().iter().chain(&second.writes()).any(|buffer| writes.contains(buffer))
}
