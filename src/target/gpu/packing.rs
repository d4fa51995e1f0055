//! Decides for a whole program how its weights are laid out. Steps choose their kernels one by one,
//! and each bucket of sizes for itself, so they could not keep to a total.

use std::collections::{BTreeMap, BTreeSet};

use super::driver::DeviceFacts;
use super::families::is_streamed;
use crate::DType;
use crate::ir::Sizes;
use crate::plan::{BufferId, Home, Plan, Step};
use crate::target::kernels::{Packing, Problem};

/// What all of a program's weights together may grow by.
const SPARE_BYTES: usize = 24 << 20;

/// One for each of the plan's buffers.
pub fn allot(plan: &Plan, stand_ins: &[Sizes], device: &DeviceFacts) -> Vec<Packing> {
    let mut packings = vec![Packing::Tight; plan.buffers.len()];
    roomy(plan).for_each(|buffer| packings[buffer] = Packing::Roomy);
    for step in plan.steps.iter().filter(|step| stand_ins.len() > 1 && rights(step).count() > 0) {
        let (problem, originals) = Problem::new(plan, step, device);
        let problems = Vec::from_iter(stand_ins.iter().map(|sizes| problem.at(sizes)));
        for region in problem.work.regions() {
            if let Some(product) = &region.contraction
                && problems.iter().any(|problem| is_streamed(problem, region))
            {
                packings[originals[product.right.access.buffer]] = Packing::Streamed;
            }
        }
    }
    packings
}

fn rights(step: &Step) -> impl Iterator<Item = BufferId> {
    step.work.regions().iter().flat_map(|it| &it.contraction).map(|it| it.right.access.buffer)
}

/// The smallest f32 weights, which gain most for each byte. Equal ones go together, so that equal
/// layers stay equal problems.
fn roomy(plan: &Plan) -> impl Iterator<Item = BufferId> {
    let mut by_size = BTreeMap::<usize, BTreeSet<BufferId>>::new();
    for buffer in plan.steps.iter().flat_map(rights) {
        if let Home::Constant(weight) = &plan.buffers[buffer].home
            && weight.dtype() == DType::F32
        {
            by_size.entry(weight.bytes().len()).or_default().insert(buffer);
        }
    }
    let affordable = by_size.into_iter().scan(SPARE_BYTES, |left, (bytes, buffers)| {
        *left = left.checked_sub(bytes * buffers.len())?;
        Some(buffers)
    });
    affordable.flatten()
}
