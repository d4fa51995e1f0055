//! Regions that touch more buffers than one kernel may bind.

use std::collections::{BTreeMap, BTreeSet};

use super::{Problem, Solution};
use crate::ir::Dim;
use crate::plan::{BufferId, Expr, Region, Store, Strided};
use crate::target::kernels::cost;
use crate::target::kernels::lines::copy;
use crate::{Error, Result};

/// Each part of a joined buffer starts at a multiple of this many elements, as a buffer would.
const ALIGNMENT: usize = 16;

/// A symbolic size counts for nothing: stand-ins may be far larger than any run's.
fn least_bytes(problem: &Problem, buffer: BufferId) -> usize {
    let buffer = &problem.buffers[buffer];
    buffer.elements.constant().map_or(0, |elements| elements as usize * buffer.dtype.size())
}

/// How many of a region's bindings are too many. One is left for the status word.
fn excess(problem: &Problem, region: &Region) -> usize {
    let buffers: BTreeSet<_> = cost::accesses(region).map(|access| access.buffer).collect();
    let pages = buffers.iter().map(|&id| problem.device.pages(least_bytes(problem, id)));
    (pages.sum::<usize>() + 1).saturating_sub(problem.device.bindings)
}

pub fn is_crowded(problem: &Problem, region: &Region) -> bool {
    excess(problem, region) > 0
}

/// Makes the stores in separate kernels, and where that is not enough, copies inputs into one buffer.
pub fn build(solution: &mut Solution, region: &Region) -> Result<()> {
    if region.stores.len() > 1 {
        let mut halves = region.stores.chunks(region.stores.len().div_ceil(2));
        return halves.try_for_each(|stores| solution.run(only(region, stores)));
    }
    let parts = inputs_to_join(&solution.problem, region)?;
    let (dtype, mut starts) = (solution.problem.buffers[parts[0]].dtype, BTreeMap::new());
    let mut length = Dim::ZERO;
    for &part in &parts {
        starts.insert(part, length.clone());
        length = length + solution.problem.buffers[part].elements.ceil_div(ALIGNMENT) * ALIGNMENT;
    }
    let whole = solution.scratch(dtype, length);
    for (&part, start) in &starts {
        let from = Strided::row_major(part, &[solution.problem.buffers[part].elements.clone()]);
        let mut copying = copy(&from, &Strided { buffer: whole, ..from.clone() }, dtype);
        copying.stores[0].access.at.offset = start.clone();
        solution.run(copying)?;
    }
    let mut region = region.clone();
    for typed in &mut region.body {
        if let Expr::Load(load) = &mut typed.expr
            && let Some(start) = starts.get(&load.access.buffer)
        {
            load.access.at.offset = &load.access.at.offset + start;
            load.access.buffer = whole;
        }
    }
    solution.run(region)
}

/// At least two buffers of one type that fit in one binding, the smallest first.
fn inputs_to_join(problem: &Problem, region: &Region) -> Result<Vec<BufferId>> {
    let bytes =
        |id: BufferId| least_bytes(problem, id) + ALIGNMENT * problem.buffers[id].dtype.size();
    let operands = region.contraction.as_ref().map_or(0, |it| it.loads().count());
    let read: BTreeSet<_> = region.loads().map(|load| load.access.buffer).collect();
    let mut inputs: Vec<_> = read.into_iter().collect();
    inputs.retain(|&id| region.loads().take(operands).all(|load| load.access.buffer != id));
    inputs.sort_by_key(|&id| bytes(id));
    let of_its_type = |&first: &BufferId| {
        let mut total = 0;
        let same =
            inputs.iter().filter(|&&id| problem.buffers[id].dtype == problem.buffers[first].dtype);
        let fitting = same.copied().take(excess(problem, region) + 1).take_while(|&id| {
            total += bytes(id);
            total <= problem.device.page_bytes
        });
        fitting.collect::<Vec<_>>()
    };
    let most = inputs.iter().map(of_its_type).max_by_key(Vec::len).filter(|parts| parts.len() > 1);
    most.ok_or_else(|| -> Error {
        problem.device.too_many_bindings(problem.device.bindings + excess(problem, region))
    })
}

/// The part of a region that these stores need.
fn only(region: &Region, stores: &[Store]) -> Region {
    let mut is_used = vec![false; region.body.len()];
    stores.iter().for_each(|store| is_used[store.value] = true);
    for (id, typed) in region.body.iter().enumerate().rev() {
        if is_used[id] {
            typed.expr.operands().into_iter().for_each(|operand| is_used[operand] = true);
        }
    }
    let mut part = Region { body: Vec::new(), stores: stores.to_vec(), ..region.clone() };
    let mut moved = Vec::new();
    for (typed, is_used) in region.body.iter().zip(is_used) {
        moved.push(if is_used { part.push(typed.expr.renamed(&moved), typed.dtype) } else { 0 });
    }
    part.stores.iter_mut().for_each(|store| store.value = moved[store.value]);
    part
}
