//! Contractions with few results and a long sum, which would leave most of the device idle.
//!
//! The sum is cut into slices. They are multiplied as a batch, and a second kernel adds them up in
//! order and runs the epilogue.

use crate::DType;
use crate::Result;
use crate::ir::{Dim, ReduceKind};
use crate::plan::{Access, Affine, BufferId, Expr, Load, Loop, Region, Role, Store, Typed, Work};
use crate::target::gpu::codegen::{Candidate, Problem, Solution, accumulator};

/// The side of the results that one block takes, at the least.
const TILE: f64 = 64.0;
const LEAST_DEPTH: usize = 256;
/// Slices start where wide loads can.
const ALIGNMENT: usize = 8;
const SUMMING_MICROSECONDS: f64 = 1.8;

pub fn candidates<'a>(problem: &Problem, region: &'a Region) -> Result<Vec<Candidate<'a>>> {
    let reduced = region.loops_of(Role::Reduced);
    let (Some(depth), Some(Some(outer))) = (
        region.extent(Role::Reduced).constant(),
        region.loops[reduced].first().map(|each| each.extent.constant()),
    ) else {
        return Ok(Vec::new());
    };
    let (depth, outer) = (depth as usize, outer as usize);
    let likely = |role| problem.likely(&region.extent(role)).max(1.0);
    let tiles = likely(Role::Batch)
        * (likely(Role::Row) / TILE).ceil()
        * (likely(Role::Column) / TILE).ceil();
    let room = problem.device.multiprocessors / tiles as usize;
    // Shorter sums are better shared within a cluster, or not at all.
    let is_useful = |&slices: &usize| {
        outer.is_multiple_of(slices)
            && depth / slices >= LEAST_DEPTH
            && (depth / slices).is_multiple_of(ALIGNMENT)
    };
    let is_deep = depth >= 16 * LEAST_DEPTH && room >= 4;
    let counts = (room / 4 + 1..=room).rev().filter(|_| is_deep).filter(is_useful).take(2);
    let candidate = |slices: usize| {
        let mut trial = Solution { problem: problem.clone(), kernels: Vec::new() };
        let work = Work::Region(cut(&mut trial, region, slices).0);
        let batched = Problem { work, ..trial.problem };
        let microseconds = super::candidates(&batched)?[0].microseconds + SUMMING_MICROSECONDS;
        Ok(Candidate::new(format!("deep slices={slices}"), microseconds, move |solution| {
            let (products, sum) = cut(solution, region, slices);
            solution.run(products)?;
            solution.run(sum)
        }))
    };
    counts.map(candidate).collect()
}

/// The region that multiplies the slices into a new scratch buffer, and the one that sums them.
fn cut(solution: &mut Solution, region: &Region, slices: usize) -> (Region, Region) {
    let operand =
        region.loads().next().map(|left| solution.problem.buffers[left.access.buffer].dtype);
    let acc = accumulator(operand.unwrap_or(DType::F32));
    let kept = region.loops_of(Role::Reduced).start;
    let (mut strides, mut results) = (vec![Dim::ZERO; kept], Dim::ONE);
    for position in (0..kept).rev() {
        strides[position] = results.clone();
        results = results * &region.loops[position].extent;
    }
    let partials = Partials {
        buffer: solution.scratch(acc, &results * slices),
        acc,
        slices,
        strides,
        results,
    };
    (partials.products(region), partials.sum(region))
}

/// A buffer of `[slice][result]`.
struct Partials {
    buffer: BufferId,
    acc: DType,
    slices: usize,
    /// Along the region's kept loops.
    strides: Vec<Dim>,
    results: Dim,
}

impl Partials {
    fn access(&self, strides: Vec<Dim>) -> Access {
        Access { buffer: self.buffer, at: Affine { offset: Dim::ZERO, strides } }
    }

    fn products(&self, region: &Region) -> Region {
        let outer = self.strides.len();
        let mut products = Region {
            loops: region.loops.clone(),
            contraction: region.contraction.clone(),
            ..Region::default()
        };
        let length = region.loops[outer].extent.floor_div(self.slices);
        for affine in products.affines_mut() {
            affine.strides.insert(0, &affine.strides[outer] * &length);
        }
        products.loops[outer].extent = length.clone();
        products.loops.insert(0, Loop { extent: self.slices.into(), role: Role::Batch });
        let mut strides = [std::slice::from_ref(&self.results), &self.strides].concat();
        strides.resize(products.loops.len(), Dim::ZERO);
        let value = products.push(Expr::Product, self.acc);
        products.stores.push(Store { access: self.access(strides), value });
        if length == 1 {
            products.loops.remove(outer + 1);
            products
                .affines_mut()
                .into_iter()
                .for_each(|affine| drop(affine.strides.remove(outer + 1)));
        }
        products
    }

    fn sum(&self, region: &Region) -> Region {
        let kept = self.strides.len();
        let rows = region.loops[..kept].iter().map(|each| Loop { role: Role::Row, ..each.clone() });
        let loops =
            rows.chain([Loop { extent: self.slices.into(), role: Role::Reduced }]).collect();
        let mut sum = Region { loops, contraction: None, ..region.clone() };
        // An epilogue does not depend on the reduced loops, of which one is left.
        sum.affines_mut().into_iter().for_each(|affine| affine.strides.truncate(kept + 1));
        let moved: Vec<_> = (1..=sum.body.len()).collect();
        for Typed { expr, .. } in &mut sum.body {
            *expr = match expr {
                Expr::Product => Expr::Reduce(ReduceKind::Sum, 0),
                _ => expr.renamed(&moved),
            };
        }
        sum.stores.iter_mut().for_each(|store| store.value += 1);
        let partial = self.access([&self.strides, std::slice::from_ref(&self.results)].concat());
        sum.body
            .insert(0, Typed { expr: Expr::Load(Load::plain(partial, self.acc)), dtype: self.acc });
        sum
    }
}
