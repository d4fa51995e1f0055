//! Regions without a reduction: `kernels/pointwise.hip`.

use super::cost::{self, Effort, Pattern};
use super::{POINT, define_inputs};
use crate::Result;
use crate::ir::Dim;
use crate::plan::{Expr, ExprId, Region};
use crate::target::gpu::codegen::{
    Candidate, Entry, Lanes, Loops, Printer, Problem, Solution, Source, function,
};

const SKELETON: &str = include_str!("../../../../kernels/pointwise.hip");
const TILE_THREADS: usize = 256;

pub fn candidates<'a>(problem: &Problem, region: &'a Region) -> Vec<Candidate<'a>> {
    let (loops, lanes) = layout(problem, region);
    let packs = problem.likely(&cost::extent(region, &loops)) / lanes.count as f64;
    let instructions = cost::instructions(problem, region, lanes, |_| true);
    let pattern = Pattern { lanes, width: 32 * lanes.count };
    let has_lookups = region.loads().any(|load| !load.lookups.is_empty());

    let mut all = Vec::from_iter(transposing(problem, region, &loops));
    for (threads, items) in [(128, 1), (256, 2), (256, 4), (256, 8)] {
        // Large bodies keep enough loads in flight by themselves, and would run out of registers.
        if items > 1 && (items * lanes.count > 32 || items * region.loads().count() > 16) {
            continue;
        }
        let effort = Effort {
            blocks: (packs / (threads * items) as f64).ceil(),
            threads,
            instructions: 20.0 + items as f64 * instructions,
            round_trips: if has_lookups { 2.0 } else { 1.0 },
            requested_bytes: items as f64 * pattern.requested(problem, cost::accesses(region)),
            bytes: pattern.traffic(problem, region),
        };
        let loops = loops.clone();
        all.push(Candidate::new(
            format!("pointwise threads={threads} items={items}"),
            effort.microseconds(problem),
            move |solution| build(solution, region, &loops, lanes, threads, items),
        ));
    }
    all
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
    let alone = regions.iter().map(|region| candidates(problem, region)[0].microseconds);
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

fn finish(printer: &mut Printer, region: &Region, more_parameters: &str) -> String {
    let stores = printer.stores(&region.stores.iter().collect::<Vec<_>>());
    function("void", "finish", &format!("{POINT}, const Inputs& inputs{more_parameters}"), &stores)
}

/// A tile in shared memory, for loads that are contiguous along another loop than the stores.
struct Tiling {
    loops: Loops,
    staged: Vec<ExprId>,
    rows: usize,
    columns: usize,
}

fn transposing<'a>(
    problem: &Problem,
    region: &'a Region,
    order: &[usize],
) -> Option<Candidate<'a>> {
    let &inner = order.last()?;
    let crossing = region.body.iter().enumerate().filter_map(|(id, typed)| match &typed.expr {
        Expr::Load(load) if load.lookups.is_empty() => {
            let strides = &load.access.at.strides;
            let contiguous = strides.iter().position(|stride| *stride == 1)?;
            (contiguous != inner && strides[inner] != 0).then_some((id, contiguous, &load.access))
        }
        _ => None,
    });
    let footprint = |access| cost::footprint(problem, region, access);
    let (_, along, main) =
        crossing.clone().max_by(|a, b| footprint(a.2).total_cmp(&footprint(b.2)))?;
    let staged: Vec<_> =
        crossing.filter(|(_, at, _)| *at == along).map(|(id, ..)| id).take(2).collect();

    // Columns take the loops that the stores run through before they reach the loads' own.
    let split = order.iter().position(|&position| position == along)? + 1;
    let mut columns = order[split..].to_vec();
    let likely = |loops: &[usize]| problem.likely(&cost::extent(region, loops));
    while columns.len() > 1 && likely(&columns[1..]) >= 64.0 {
        columns.remove(0);
    }
    let rows = cost::by_falling_stride(
        problem,
        order.iter().copied().filter(|at| !columns.contains(at)),
        &main.at,
    );
    let tile_columns = (likely(&columns) as usize).clamp(4, 32).next_power_of_two();
    let effort = Effort {
        blocks: (likely(&rows) * tile_columns as f64 / 1024.0).ceil()
            * (likely(&columns) / tile_columns as f64).ceil(),
        threads: TILE_THREADS,
        instructions: 40.0
            + 4.0 * (4.0 + cost::instructions(problem, region, Lanes::ONE, |_| true)),
        round_trips: 1.0,
        requested_bytes: 16.0 * cost::accesses(region).count() as f64,
        bytes: cost::accesses(region).map(footprint).sum(),
    };
    let loops = Loops { batch: None, rows, columns };
    let tiling = Tiling { loops, staged, rows: 1024 / tile_columns, columns: tile_columns };
    Some(Candidate::new("transpose", effort.microseconds(problem), move |solution| {
        build_transposing(solution, region, &tiling)
    }))
}

fn build_transposing(solution: &mut Solution, region: &Region, tiling: &Tiling) -> Result<()> {
    let Tiling { loops, staged, rows, columns } = tiling;
    let mut source = Source::new(&solution.problem, &[SKELETON]);
    let mut printer = Printer::new(&mut source, region, loops.clone(), Lanes::ONE);
    let mut direct = printer.early_loads();
    direct.retain(|id| !staged.contains(id));
    let members = [
        printer.extent("rows", &loops.rows),
        printer.extent("columns", &loops.columns),
        printer.holder("Staged", "staged", staged),
        function("void", "stage", &format!("{POINT}, Staged& staged"), &printer.fetch(staged)),
        define_inputs(&mut printer, "Inputs", "inputs", "", &direct),
        finish(&mut printer, region, ", const Staged& staged"),
    ];
    printer.finish("Body", &members.concat());
    let blocks = cost::extent(region, &loops.rows).ceil_div(*rows)
        * cost::extent(region, &loops.columns).ceil_div(*columns);
    let call = format!("transpose<Body, {TILE_THREADS}, {rows}, {columns}>(p)");
    solution.kernels.push(source.finish(Entry::new(
        "transpose_kernel",
        call,
        blocks,
        TILE_THREADS,
    )));
    Ok(())
}
