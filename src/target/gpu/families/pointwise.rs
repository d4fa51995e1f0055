//! Regions without a reduction: `kernels/pointwise.hip`.

use std::sync::Arc;

use super::cost::{self, Effort, Pattern};
use super::{POINT, define_inputs, transpose};
use crate::Result;
use crate::ir::Dim;
use crate::plan::Region;
use crate::target::gpu::codegen::{
    Candidate, Entry, Lanes, Loops, Printer, Problem, Solution, Source, function,
};
use crate::target::kernels::rewrite;

pub(super) const SKELETON: &str = include_str!("../../../../kernels/pointwise.hip");

pub fn candidates<'a>(problem: &Problem, region: &'a Region) -> Vec<Candidate<'a>> {
    let (loops, widest) = layout(problem, region);
    let mut all = transpose::candidates(problem, region, &loops, widest);
    all.extend(shapes(problem, Arc::new(region.clone()), &loops, widest, ""));
    for jam in rewrite::lookup_jams(region, &loops) {
        let (jammed, name) = (Arc::new(jam.apply(region)), format!(" jam={}", jam.rows));
        // Lanes that look up their own elements gain only in their stores.
        for count in [1, 2, 4]
            .into_iter()
            .filter(|&count| count <= widest.count && count * jam.rows as usize <= 16)
        {
            let name = format!(" lanes={count}{name}");
            all.extend(shapes(problem, jammed.clone(), &loops, Lanes { count, ..widest }, &name));
        }
    }
    all
}

fn shapes(
    problem: &Problem,
    region: Arc<Region>,
    loops: &[usize],
    lanes: Lanes,
    name: &str,
) -> Vec<Candidate<'static>> {
    let packs = problem.likely(&cost::extent(&region, loops)) / lanes.count as f64;
    let instructions = cost::instructions(problem, &region, lanes, |_| true);
    let pattern = Pattern { lanes, width: 32 * lanes.count };
    let has_lookups = region.loads().any(|load| !load.lookups.is_empty());
    // Large bodies keep enough loads in flight by themselves, and would run out of registers.
    let fits = |&(_, items): &(usize, usize)| {
        items == 1 || (items * lanes.count <= 32 && items * region.loads().count() <= 16)
    };
    let candidate = |(threads, items): (usize, usize)| {
        let effort = Effort {
            blocks: (packs / (threads * items) as f64).ceil(),
            threads,
            instructions: 20.0 + items as f64 * instructions,
            round_trips: if has_lookups { 2.0 } else { 1.0 },
            requested_bytes: items as f64 * pattern.requested(problem, cost::accesses(&region)),
            bytes: pattern.traffic(problem, &region),
        };
        let (region, loops) = (region.clone(), loops.to_vec());
        Candidate::new(
            format!("pointwise threads={threads} items={items}{name}"),
            effort.microseconds(problem),
            move |solution| build(solution, &region, &loops, lanes, threads, items),
        )
    };
    [(128, 1), (256, 2), (256, 4), (256, 8)].into_iter().filter(fits).map(candidate).collect()
}

fn build(
    solution: &mut Solution,
    region: &Region,
    loops: &[usize],
    lanes: Lanes,
    threads: usize,
    items: usize,
) -> Result<()> {
    let mut source = Source::new(&solution.problem, &[SKELETON]);
    define_body(&mut source, "Body", region, loops, lanes);
    let blocks = cost::extent(region, loops).ceil_div(threads * items * lanes.count);
    let call = format!("pointwise<Body, {threads}, {items}>(p, blockIdx.x)");
    solution.kernels.push(source.finish(Entry::new("pointwise_kernel", call, blocks, threads)));
    Ok(())
}

/// The order of the loops, and the points that a thread takes at once.
fn layout(problem: &Problem, region: &Region) -> (Vec<usize>, Lanes) {
    let loops =
        cost::by_falling_stride(problem, 0..region.loops.len(), &region.stores[0].access.at);
    let lanes = Lanes::along(region, &loops, cost::lane_limit(problem, region, loops.last()));
    (loops, lanes)
}

fn define_body(source: &mut Source, name: &str, region: &Region, loops: &[usize], lanes: Lanes) {
    let mut printer =
        Printer::new(source, region, Loops { rows: loops.to_vec(), ..Loops::default() }, lanes);
    let loads = printer.early_loads();
    let members = [
        printer.extent("rows", loops),
        define_inputs(&mut printer, "Inputs", "inputs", "", &loads),
        finish(&mut printer, region, ""),
    ];
    printer.finish(name, &members.concat());
}

/// One launch in which each region has a stretch of the blocks.
pub fn together<'a>(problem: &Problem, regions: &'a [Region]) -> Candidate<'a> {
    const THREADS: usize = 128;
    let alone = regions.iter().map(|region| {
        let (loops, lanes) = layout(problem, region);
        shapes(problem, Arc::new(region.clone()), &loops, lanes, "")[0].microseconds
    });
    Candidate::new("pointwise together", alone.fold(0.0, f64::max), move |solution| {
        let mut source = Source::new(&solution.problem, &[SKELETON]);
        let (mut bodies, mut blocks) = (Vec::new(), Dim::ZERO);
        for region in regions {
            let (loops, lanes) = layout(&solution.problem, region);
            bodies.push(format!("Body{}", bodies.len()));
            define_body(&mut source, &bodies[bodies.len() - 1], region, &loops, lanes);
            blocks = blocks + cost::extent(region, &loops).ceil_div(THREADS * lanes.count);
        }
        let call = format!("together<{THREADS}, {}>(p, blockIdx.x)", bodies.join(", "));
        solution.kernels.push(source.finish(Entry::new("together_kernel", call, blocks, THREADS)));
        Ok(())
    })
}

pub(super) fn finish(printer: &mut Printer, region: &Region, more_parameters: &str) -> String {
    let stores = printer.stores(&region.stores.iter().collect::<Vec<_>>());
    function("void", "finish", &format!("{POINT}, const Inputs& inputs{more_parameters}"), &stores)
}
