//! Cuts a contraction's sum into slices, for any kind of device.

use super::{Machine, Solution};
use crate::DType;
use crate::ir::{Dim, ReduceKind};
use crate::plan::{Access, Affine, Expr, Load, Loop, Region, Role, Store, Strided};

/// The region that multiplies the slices into a new scratch buffer of type `sum`, and the one that
/// adds them up and runs the epilogue. `slices` divides the reduced loop at `position`.
pub fn cut(
    solution: &mut Solution<impl Machine>,
    region: &Region,
    position: usize,
    slices: usize,
    sum: DType,
) -> (Region, Region) {
    let kept = region.loops_of(Role::Reduced).start;
    let extents = region.loops[..kept].iter().map(|each| each.extent.clone());
    let shape: Vec<_> = std::iter::once(slices.into()).chain(extents).collect();
    let sums = Strided::row_major(solution.scratch(sum, Dim::product(&shape)), &shape);
    (sliced(region, position, &sums, sum), joined(region.clone(), &sums, sum))
}

/// The contraction with the slices as its first loop, storing plain sums.
fn sliced(region: &Region, position: usize, sums: &Strided, sum: DType) -> Region {
    let mut sliced = Region { body: Vec::new(), stores: Vec::new(), ..region.clone() };
    let length = region.loops[position].extent.floor_div(&sums.shape[0]);
    for affine in sliced.affines_mut() {
        affine.strides.insert(0, &affine.strides[position] * &length);
    }
    if length == 1 {
        sliced.loops.remove(position);
        for affine in sliced.affines_mut() {
            affine.strides.remove(position + 1);
        }
    } else {
        sliced.loops[position].extent = length;
    }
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
