//! Regions with reductions: `kernels/reduce.hip`.

use super::cost::{self, Effort, Pattern};
use super::{POINT, define_inputs};
use crate::ir::{Dim, ReduceKind};
use crate::plan::{Access, Affine, Expr, ExprId, Load, Loop, Region, Role, Store, Typed};
use crate::target::gpu::codegen::{
    Candidate, Entry, Lanes, Loops, Printer, Problem, Solution, Source, combiner, function,
    literal, value_type,
};
use crate::{DType, Result};

const SKELETON: &str = include_str!("../../../../kernels/reduce.hip");
/// The registers that a thread may fill with loaded inputs.
const INPUT_REGISTERS: usize = 80;
/// The static shared memory that a block may use to combine its parts.
const EXCHANGE_BYTES: usize = 32 * 1024;

/// The knobs, which `kernels/reduce.hip` explains.
#[derive(Clone)]
struct Shape {
    loops: Loops,
    lanes: Lanes,
    lanes_are_rows: bool,
    threads: usize,
    parts: usize,
    items: usize,
    holds: bool,
    slices: usize,
}

impl Shape {
    fn row_lanes(&self) -> usize {
        if self.lanes_are_rows { self.lanes.count } else { 1 }
    }

    /// The columns that a row's threads take at once, with one item each.
    fn step(&self) -> usize {
        self.parts * self.lanes.count / self.row_lanes()
    }

    fn rows_per_block(&self) -> usize {
        self.threads / self.parts * self.row_lanes()
    }
}

/// A reduction, and the pass over the row in which it is made.
struct Total {
    id: ExprId,
    kind: ReduceKind,
    operand: ExprId,
    pass: usize,
}

fn totals(region: &Region) -> Vec<Total> {
    let (mut passes_before, mut totals) = (Vec::<usize>::new(), Vec::new());
    for (id, typed) in region.body.iter().enumerate() {
        let pass =
            typed.expr.operands().iter().map(|&operand| passes_before[operand]).max().unwrap_or(0);
        passes_before.push(pass);
        if let Expr::Reduce(kind, operand) = typed.expr {
            passes_before[id] += 1;
            totals.push(Total { id, kind, operand, pass });
        }
    }
    totals
}

fn passes(totals: &[Total]) -> usize {
    totals.iter().map(|total| total.pass + 1).max().unwrap_or(0)
}

fn is_for_each_point(region: &Region, store: &Store) -> bool {
    region.loops_of(Role::Reduced).any(|position| store.access.at.depends_on(position))
}

pub fn candidates(problem: &Problem, region: &Region) -> Vec<Candidate<'static>> {
    // Loops are ordered to suit the largest access, and activations count for more than weights.
    let weight = |access: &Access| {
        let factor = if problem.buffers[access.buffer].is_constant { 0.9 } else { 1.0 };
        factor * cost::footprint(problem, region, access)
    };
    let main = cost::accesses(region)
        .reduce(|best, next| if weight(next) > weight(best) { next } else { best });
    let Some(main) = main else { return Vec::new() };
    let reduced = region.loops_of(Role::Reduced);
    let loops = Loops {
        batch: None,
        rows: cost::by_falling_stride(problem, 0..reduced.start, &main.at),
        columns: cost::by_falling_stride(problem, reduced, &main.at),
    };
    let mut all = Vec::new();
    for lanes_are_rows in [false, true] {
        let along = if lanes_are_rows { &loops.rows } else { &loops.columns };
        if lanes_are_rows && along.is_empty() {
            continue;
        }
        let limit = cost::lane_limit(problem, region, along.last()).min(8);
        let lanes = Lanes::along(region, along, limit);
        // The estimate is for the region as it will be, with its weights repacked.
        let mut packed = region.clone();
        for (id, repacking) in repackings(problem, region, along, lanes) {
            if let Expr::Load(load) = &mut packed.body[id].expr {
                load.access.at = repacking.packed;
            }
        }
        let shared = std::sync::Arc::new(region.clone());
        for shape in shapes(problem, region, &loops, lanes, lanes_are_rows) {
            let Shape { threads, parts, items, slices, .. } = shape;
            let direction = if lanes_are_rows { "across" } else { "along" };
            let name = format!(
                "reduce {direction} threads={threads} parts={parts} items={items} slices={slices}"
            );
            let region = shared.clone();
            all.push(Candidate::new(name, estimate(problem, &packed, &shape), move |solution| {
                build(solution, &region, &shape)
            }));
        }
    }
    all
}

fn shapes(
    problem: &Problem,
    region: &Region,
    loops: &Loops,
    lanes: Lanes,
    lanes_are_rows: bool,
) -> Vec<Shape> {
    let columns = region.extent(Role::Reduced);
    let varies = region.varies_along(region.loops_of(Role::Reduced));
    let held = region
        .body
        .iter()
        .zip(&varies)
        .filter(|(typed, varies)| **varies && matches!(typed.expr, Expr::Load(_)));
    let registers: usize =
        held.map(|(typed, _)| (lanes.count * typed.dtype.size()).div_ceil(4)).sum();
    let most_items = (INPUT_REGISTERS / registers.max(1)).clamp(1, 16);
    let rows = problem.likely(&cost::extent(region, &loops.rows));

    let mut all = Vec::new();
    for parts in (0..=10).map(|power| 1usize << power) {
        let sizes = if lanes_are_rows { vec![128, 256] } else { vec![parts.max(128)] };
        for threads in sizes.into_iter().filter(|&threads| threads >= parts) {
            let mut shape = Shape {
                loops: loops.clone(),
                lanes,
                lanes_are_rows,
                threads,
                parts,
                items: 1,
                holds: false,
                slices: 1,
            };
            let needed = (problem.likely(&columns).max(1.0) as usize).div_ceil(shape.step());
            let is_idle = parts > 1 && (shape.step() / 2) as f64 >= problem.likely(&columns);
            let copies = if lanes_are_rows {
                threads / parts * parts.min(threads / 32)
            } else {
                threads / 32
            };
            if is_idle || (parts > 1 && copies * totals_bytes(region, &shape) > EXCHANGE_BYTES) {
                continue;
            }
            // A thread of the largest blocks has only 64 registers.
            let most_items = if threads > 512 { most_items.div_ceil(3) } else { most_items };
            shape.holds = columns.constant().is_some() && needed <= most_items;
            shape.items = needed.div_ceil(needed.div_ceil(if shape.holds {
                most_items
            } else {
                most_items.min(8)
            }));
            let blocks = (rows / shape.rows_per_block() as f64).ceil().max(1.0) as usize;
            let slices = (4 * problem.device.multiprocessors / blocks).min(needed / shape.items);
            if slices >= 4 && threads == 256 {
                all.push(Shape { slices, holds: false, ..shape.clone() });
            }
            all.push(shape);
        }
    }
    all
}

/// A bound on the size of the generated `Totals`.
fn totals_bytes(region: &Region, shape: &Shape) -> usize {
    let size = |total: &Total| shape.row_lanes() * region.body[total.id].dtype.arithmetic().size();
    totals(region).iter().map(|total| size(total).next_multiple_of(8)).sum::<usize>().max(8)
}

fn estimate(problem: &Problem, region: &Region, shape: &Shape) -> f64 {
    let totals = totals(region);
    let varies = region.varies_along(region.loops_of(Role::Reduced));
    let stores_points = region.stores.iter().any(|store| is_for_each_point(region, store));
    let sweeps =
        if shape.holds { 1.0 } else { (passes(&totals) + usize::from(stores_points)) as f64 };
    let columns = problem.likely(&region.extent(Role::Reduced)) / shape.slices as f64;
    let rounds = (columns / (shape.step() * shape.items) as f64).ceil();
    let per_item = cost::instructions(problem, region, shape.lanes, |id| varies[id])
        + (totals.len() * shape.lanes.count) as f64;
    let row_lanes = if shape.lanes_are_rows { shape.lanes } else { Lanes::ONE };
    let per_row = cost::instructions(problem, region, row_lanes, |id| !varies[id]);
    let exchanges = shape.parts.ilog2() as usize
        + if shape.parts > 1 { shape.threads.min(shape.parts * 4) / 64 } else { 0 };
    let neighbours = if shape.lanes_are_rows { shape.threads / shape.parts } else { shape.parts };
    let pattern = Pattern { lanes: shape.lanes, width: neighbours.min(32) * shape.lanes.count };
    let reduced = region.loops_of(Role::Reduced);
    let repeated =
        cost::accesses(region).filter(|access| reduced.clone().any(|at| access.at.depends_on(at)));
    let blocks = (problem.likely(&cost::extent(region, &shape.loops.rows))
        / shape.rows_per_block() as f64)
        .ceil();
    let effort = Effort {
        blocks: blocks * shape.slices as f64,
        threads: shape.threads,
        instructions: 30.0
            + per_row
            + rounds * shape.items as f64 * per_item * sweeps.sqrt()
            + (exchanges * totals.len() * (2 * shape.row_lanes() + 4)) as f64,
        round_trips: rounds * sweeps,
        requested_bytes: rounds
            * sweeps
            * shape.items as f64
            * pattern.requested(problem, repeated),
        bytes: pattern.traffic(problem, region) * sweeps.sqrt(),
    };
    let more_launches = if shape.slices > 1 { passes(&totals) as f64 } else { 0.0 };
    effort.microseconds(problem) + 2.0 * more_launches
}

/// A dense copy of a weight, in which the lanes are contiguous.
struct Repacking {
    packed: Affine,
    elements: Dim,
}

fn repackings(
    problem: &Problem,
    region: &Region,
    along: &[usize],
    lanes: Lanes,
) -> Vec<(ExprId, Repacking)> {
    let repacking = |load: &Load| {
        let (buffer, &inner) = (&problem.buffers[load.access.buffer], along.last()?);
        let is_scattered = ![Dim::ZERO, Dim::ONE].contains(&load.access.at.strides[inner]);
        if !(buffer.is_constant
            && is_scattered
            && lanes.count > 1
            && load.guards.is_empty()
            && load.lookups.is_empty())
        {
            return None;
        }
        let (mut packed, mut elements) = (Affine::constant(0, region.loops.len()), Dim::ONE);
        let others = (0..region.loops.len())
            .rev()
            .filter(|&at| at != inner && load.access.at.depends_on(at));
        for position in std::iter::once(inner).chain(others) {
            packed.strides[position] = elements.clone();
            elements = elements * &region.loops[position].extent;
        }
        let is_small = elements.constant()? <= buffer.elements.constant()?;
        is_small.then_some(Repacking { packed, elements })
    };
    let loads = region.body.iter().enumerate().filter_map(|(id, typed)| match &typed.expr {
        Expr::Load(load) => Some((id, repacking(load)?)),
        _ => None,
    });
    loads.collect()
}

/// Has the solution repack weights, and gives the region that reads the copies.
fn repack(solution: &mut Solution, region: &Region, shape: &Shape) -> Result<Region> {
    let along = if shape.lanes_are_rows { &shape.loops.rows } else { &shape.loops.columns };
    let mut result = region.clone();
    for (id, Repacking { packed, elements }) in
        repackings(&solution.problem, region, along, shape.lanes)
    {
        let Typed { expr, dtype } = region.body[id].clone();
        let access = Access { buffer: solution.scratch(dtype, elements), at: packed };
        let loops = region.loops.iter().enumerate().map(|(position, each)| Loop {
            extent: if access.at.depends_on(position) { each.extent.clone() } else { Dim::ONE },
            role: Role::Row,
        });
        solution.prepare(Region {
            loops: loops.collect(),
            contraction: None,
            body: vec![Typed { expr, dtype }],
            stores: vec![Store { access: access.clone(), value: 0 }],
        })?;
        if let Expr::Load(load) = &mut result.body[id].expr {
            load.access = access;
        }
    }
    Ok(result)
}

fn build(solution: &mut Solution, region: &Region, shape: &Shape) -> Result<()> {
    let region = &repack(solution, region, shape)?;
    let rows = cost::extent(region, &shape.loops.rows);
    let blocks = rows.ceil_div(shape.rows_per_block());
    if shape.slices == 1 {
        let entry = Entry::new("reduce_kernel", "reduce<Body, Shape>(p)", blocks, shape.threads);
        solution.kernels.push(generate(&solution.problem, region, shape).finish(entry));
        return Ok(());
    }
    let (passes, slices) = (passes(&totals(region)), shape.slices);
    let bytes = rows.ceil_div(shape.row_lanes()) * (passes * slices * totals_bytes(region, shape));
    let found = solution.scratch(DType::U8, bytes);
    let stores_points = region.stores.iter().any(|store| is_for_each_point(region, store));
    for pass in 0..=passes {
        let mut source = generate(&solution.problem, region, shape);
        source.read(found);
        let call =
            format!("reduce_slices<Body, Shape, {pass}, {slices}>(p, {})", source.write(found));
        let mut entry = Entry::new("reduce_slices_kernel", call, blocks.clone(), shape.threads);
        entry.grid[1] = if pass < passes || stores_points { slices.into() } else { Dim::ONE };
        solution.kernels.push(source.finish(entry));
    }
    Ok(())
}

fn generate<'a>(problem: &'a Problem, region: &Region, shape: &Shape) -> Source<'a> {
    let mut source = Source::new(problem, &[SKELETON]);
    let columns = region.extent(Role::Reduced).constant().filter(|&columns| columns > 0);
    let is_exact = shape.slices == 1
        && columns.is_some_and(|columns| columns % (shape.step() * shape.items) as i64 == 0);
    source.define_constants(
        "Shape",
        &[
            ("THREADS", &shape.threads),
            ("PARTS", &shape.parts),
            ("ITEMS", &shape.items),
            ("HOLDS", &shape.holds),
            ("IS_EXACT", &is_exact),
        ],
    );
    let mut printer = Printer::new(&mut source, region, shape.loops.clone(), shape.lanes);
    let varies = region.varies_along(region.loops_of(Role::Reduced));
    let (by_point, by_row): (Vec<_>, Vec<_>) =
        printer.early_loads().into_iter().partition(|&id| varies[id]);
    let (point_stores, row_stores): (Vec<_>, Vec<_>) =
        region.stores.iter().partition(|store| is_for_each_point(region, store));
    let totals = totals(region);
    let members = [
        format!("static constexpr int PASSES = {};\n", passes(&totals)),
        format!(
            "static constexpr bool LANES_ARE_ROWS = {}, STORES_POINTS = {};\n",
            shape.lanes_are_rows,
            !point_stores.is_empty()
        ),
        printer.extent("rows", &shape.loops.rows),
        printer.extent("columns", &shape.loops.columns),
        define_inputs(&mut printer, "RowInputs", "row_inputs", "_row", &by_row),
        define_inputs(&mut printer, "Inputs", "inputs", "", &by_point),
        define_totals(&mut printer, region, shape, &totals),
        function(
            "void",
            "finish_row",
            &format!("{POINT}, const RowInputs& row_inputs, const Totals& totals"),
            &printer.stores(&row_stores),
        ),
        function(
            "void",
            "finish",
            &format!("{POINT}, {ALL_INPUTS}, const Totals& totals"),
            &printer.stores(&point_stores),
        ),
    ];
    printer.finish("Body", &members.concat());
    source
}

const ALL_INPUTS: &str = "const RowInputs& row_inputs, const Inputs& inputs";

/// `Totals` and `start`, and for each pass `accumulate` and `each_total`.
fn define_totals(
    printer: &mut Printer,
    region: &Region,
    shape: &Shape,
    totals: &[Total],
) -> String {
    let count = shape.row_lanes();
    let (mut members, mut start) = (String::new(), String::new());
    for &Total { id, kind, .. } in totals {
        let dtype = region.body[id].dtype;
        members += &format!("{} v{id}[{count}];\n", value_type(dtype));
        start += &format!(
            "FOR_LANES({count}) totals.v{id}[lane] = {};\n",
            literal(kind.identity(dtype))
        );
        printer.hold(id, format!("totals.v{id}"), count > 1);
    }
    let mut text = format!(
        "struct Totals {{\n{members}}};\nstatic DEVICE Totals start() {{\nTotals totals;\n{start}return totals;\n}}\n"
    );
    let lane = if count > 1 { "lane" } else { "0" };
    for pass in 0..passes(totals) {
        let made: Vec<_> = totals.iter().filter(|total| total.pass == pass).collect();
        let mut steps = printer.values(&made.iter().map(|total| total.operand).collect::<Vec<_>>());
        let mut visits = String::new();
        for &&Total { id, kind, operand, .. } in &made {
            let combine = combiner(kind);
            steps +=
                &format!("totals.v{id}[{lane}] = {combine}()(totals.v{id}[{lane}], v{operand});\n");
            visits += &format!("visit(totals.v{id}, others.v{id}, {combine}());\n");
        }
        let parameters = format!("Tag<{pass}>, {POINT}, {ALL_INPUTS}, Totals& totals");
        text += &function(
            "void",
            "accumulate",
            &parameters,
            &format!("FOR_LANES(LANES) {{\n{steps}}}"),
        );
        text += &format!(
            "template <class Visit>\n\
             static DEVICE void each_total(Tag<{pass}>, Totals& totals, const Totals& others, Visit visit) {{\n{visits}}}\n"
        );
    }
    text
}
