//! Regions without a reduction whose loads are contiguous along another loop than their stores.

use super::pointwise::{SKELETON, finish};
use super::{POINT, define_inputs};
use crate::Result;
use crate::plan::{Expr, ExprId, Region};
use crate::target::gpu::codegen::{
    Candidate, Entry, Lanes, Loops, Printer, Problem, Solution, Source, function, stored_type,
};
use crate::target::kernels::cost::{self, Effort};

const THREADS: usize = 256;

/// A tile in shared memory.
struct Tiling {
    loops: Loops,
    staged: Vec<ExprId>,
    rows: usize,
    columns: usize,
    /// For the loads that are staged, and for all else.
    lanes: [Lanes; 2],
}

/// The stores go through the loops in `order`, and could take `widest` at once.
pub fn candidates<'a>(
    problem: &Problem,
    region: &'a Region,
    order: &[usize],
    widest: Lanes,
) -> Vec<Candidate<'a>> {
    let Some((loops, staged)) = crossing(problem, region, order) else { return Vec::new() };
    let likely = |loops: &[usize]| problem.likely(&cost::extent(region, loops));
    let sizes = || staged.iter().map(|&id| region.body[id].dtype.size());
    let down = Lanes::along(region, &loops.rows, (16 / sizes().max().unwrap_or(1)).min(8));
    let mut kinds = vec![(1024, [Lanes::ONE; 2])];
    // A larger tile must fit in shared memory, and a thread's share of the other loads in registers.
    if sizes().map(|size| size.max(4)).sum::<usize>() <= 8 && region.loads().count() <= 6 {
        kinds.push((4096, [down, Lanes { count: widest.count.min(8), ..widest }]));
    }
    let candidate = |(points, lanes): (usize, [Lanes; 2])| {
        let columns = (likely(&loops.columns) as usize)
            .clamp(lanes[1].count.max(2), points.isqrt())
            .next_power_of_two();
        let (rows, each) = (points / columns, (points / THREADS) as f64);
        let packed = cost::instructions(problem, region, lanes[1], |id| !staged.contains(&id));
        let for_point = 4.0 + 6.0 / lanes[0].count as f64 + packed / lanes[1].count as f64;
        let bytes = cost::accesses(region).map(|it| problem.buffers[it.buffer].dtype.size());
        let effort = Effort {
            blocks: (likely(&loops.rows) / rows as f64).ceil()
                * (likely(&loops.columns) / columns as f64).ceil(),
            threads: THREADS,
            instructions: 40.0 + each * for_point,
            round_trips: 1.0,
            requested_bytes: each * bytes.sum::<usize>() as f64,
            bytes: cost::accesses(region).map(|it| cost::footprint(problem, region, it)).sum(),
        };
        let tiling = Tiling { loops: loops.clone(), staged: staged.clone(), rows, columns, lanes };
        Candidate::new(
            format!("transpose {rows}x{columns}"),
            effort.microseconds(problem),
            move |solution| build(solution, region, &tiling),
        )
    };
    kinds.into_iter().map(candidate).collect()
}

/// The loops of a tile's sides, and the loads that are contiguous along its rows.
fn crossing(problem: &Problem, region: &Region, order: &[usize]) -> Option<(Loops, Vec<ExprId>)> {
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
    let staged = crossing.filter(|(_, at, _)| *at == along).map(|(id, ..)| id).take(2).collect();

    // Columns take the loops that the stores run through before they reach the loads' own.
    let split = order.iter().position(|&position| position == along)? + 1;
    let mut columns = order[split..].to_vec();
    while columns.len() > 1 && problem.likely(&cost::extent(region, &columns[1..])) >= 64.0 {
        columns.remove(0);
    }
    let others = order.iter().copied().filter(|at| *at != along && !columns.contains(at));
    let rows = [cost::by_falling_stride(problem, others, &main.at), vec![along]].concat();
    Some((Loops { batch: None, rows, columns }, staged))
}

fn build(solution: &mut Solution, region: &Region, tiling: &Tiling) -> Result<()> {
    let Tiling { loops, staged, rows, columns, lanes } = tiling;
    let each =
        |line: &dyn Fn(ExprId) -> String| staged.iter().copied().map(line).collect::<String>();
    let mut source = Source::new(&solution.problem, &[SKELETON]);

    let mut reader = Printer::new(&mut source, region, loops.clone(), lanes[0]);
    let cell = each(&|id| format!("Pack<{}, 1> v{id};\n", stored_type(region.body[id].dtype)));
    let parts = each(&|id| format!("staged.v{id}.only(lane), "));
    let members = [
        format!("struct Cell {{\n{cell}}};\n"),
        reader.holder("Staged", "staged", staged),
        function("void", "stage", &format!("{POINT}, Staged& staged"), &reader.fetch(staged)),
        function("Cell", "cell", "const Staged& staged, int lane", &format!("return {{{parts}}};")),
    ];
    reader.finish("Reader", &members.concat());

    let mut printer = Printer::new(&mut source, region, loops.clone(), lanes[1]);
    let mut direct = printer.early_loads();
    direct.retain(|id| !staged.contains(id));
    let inserts = each(&|id| format!("staged.v{id}.insert(lane, cell.v{id}.bits());\n"));
    let members = [
        printer.extent("rows", &loops.rows),
        printer.extent("columns", &loops.columns),
        printer.holder("Staged", "staged", staged),
        function("void", "insert", "const Reader::Cell& cell, int lane, Staged& staged", &inserts),
        define_inputs(&mut printer, "Inputs", "inputs", "", &direct),
        finish(&mut printer, region, ", const Staged& staged"),
    ];
    printer.finish("Body", &members.concat());
    let blocks = cost::extent(region, &loops.rows).ceil_div(*rows)
        * cost::extent(region, &loops.columns).ceil_div(*columns);
    let call = format!("transpose<Reader, Body, {THREADS}, {rows}, {columns}>(p)");
    solution.kernels.push(source.finish(Entry::new("transpose_kernel", call, blocks, THREADS)));
    Ok(())
}
