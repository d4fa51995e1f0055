//! Cuts a contraction's sum into slices, so that one with few results still fills the device. One
//! kernel stores each slice's sums, and another adds them up and runs the epilogue.

use super::{Problem, Solution};
use crate::ir::{Dim, ReduceKind};
use crate::plan::{Access, Affine, Expr, Load, Loop, Region, Role, Store, Strided};
use crate::{DType, Result};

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
    std::iter::once(1).chain([2, 3, 4, 6, 8, 16].into_iter().filter(is_useful)).collect()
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
    let kept = region.loops_of(Role::Reduced).start;
    let extents = region.loops[..kept].iter().map(|each| each.extent.clone());
    let shape: Vec<_> = std::iter::once(slices.into()).chain(extents).collect();
    let sums = Strided::row_major(solution.scratch(sum, Dim::product(&shape)), &shape);
    contract(solution, &sliced(&region, &sums, sum))?;
    solution.run(joined(region, &sums, sum))
}

/// The contraction with the slices as its first loop, storing plain sums.
fn sliced(region: &Region, sums: &Strided, sum: DType) -> Region {
    let mut sliced = Region { body: Vec::new(), stores: Vec::new(), ..region.clone() };
    let inner = region.loops.len() - 1;
    let length = region.loops[inner].extent.floor_div(&sums.shape[0]);
    for affine in sliced.affines_mut() {
        affine.strides.insert(0, &affine.strides[inner] * &length);
    }
    sliced.loops[inner].extent = length;
    sliced.loops.insert(0, Loop { extent: sums.shape[0].clone(), role: Role::Batch });
    let (value, loops) = (sliced.push(Expr::Product, sum), sliced.loops.len());
    sliced.stores.push(Store { access: element(sums, 0..sums.shape.len(), loops), value });
    sliced
}

/// The epilogue, on a reduction over the slices.
fn joined(mut region: Region, sums: &Strided, sum: DType) -> Region {
    let kept = region.loops_of(Role::Reduced).start;
    region.contraction = None;
    region.affines_mut().into_iter().for_each(|affine| affine.strides.truncate(kept + 1));
    region.loops.truncate(kept);
    region.loops.iter_mut().for_each(|each| each.role = Role::Row);
    region.loops.push(Loop { extent: sums.shape[0].clone(), role: Role::Reduced });

    let epilogue = std::mem::take(&mut region.body);
    let access = element(sums, std::iter::once(kept).chain(0..kept), kept + 1);
    let term = region.push(Expr::Load(Load::plain(access, sum)), sum);
    let moved: Vec<_> = (1..=epilogue.len()).collect();
    for typed in epilogue {
        let is_product = typed.expr == Expr::Product;
        let expr = if is_product {
            Expr::Reduce(ReduceKind::Sum, term)
        } else {
            typed.expr.renamed(&moved)
        };
        region.push(expr, typed.dtype);
    }
    region.stores.iter_mut().for_each(|store| store.value = moved[store.value]);
    region
}

/// The element whose index on each axis is the counter of a loop.
fn element(tensor: &Strided, counters: impl Iterator<Item = usize>, loops: usize) -> Access {
    tensor.access(&counters.map(|at| Affine::counter(at, loops)).collect::<Vec<_>>(), loops)
}
