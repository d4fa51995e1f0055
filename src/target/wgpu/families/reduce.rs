//! Regions with reductions: `kernels/wgsl/reduce.wgsl`.

use super::{Candidate, Problem, Solution};
use crate::Result;
use crate::plan::{ExprId, Region, Role};
use crate::target::kernels::cost::{self, Effort, Pattern};
use crate::target::kernels::reduction::{self, Total, is_for_each_point, passes, totals};
use crate::target::kernels::rewrite::repacked;
use crate::target::kernels::{Lanes, Loops, PrintSizes};
use crate::target::wgpu::wgsl::{Printer, Source, apply, literal};

const SKELETON: &str = include_str!("../../../../kernels/wgsl/reduce.wgsl");
const FEWEST_THREADS: usize = 128;
/// How many ways to share a row are offered for each layout of the lanes.
const SHAPES: usize = 3;

#[derive(Clone)]
struct Shape {
    loops: Loops,
    lanes: Lanes,
    lanes_are_rows: bool,
    /// The threads that share a row.
    parts: usize,
}

impl Shape {
    fn threads(&self) -> usize {
        self.parts.max(FEWEST_THREADS)
    }

    /// The points that a thread takes at once: of the rows, and of one row.
    fn steps(&self) -> [usize; 2] {
        if self.lanes_are_rows { [self.lanes.count, 1] } else { [1, self.lanes.count] }
    }

    fn rows_per_block(&self) -> usize {
        self.threads() / self.parts * self.steps()[0]
    }

    /// The region with its weights repacked to suit the lanes.
    fn rewrite(
        &self,
        problem: &Problem,
        region: &Region,
        solution: Option<&mut Solution>,
    ) -> Result<Region> {
        repacked(problem, region, self.lanes, solution)
    }

    fn estimate(&self, problem: &Problem, region: &Region) -> f64 {
        let [rows, columns] = [&self.loops.rows, &self.loops.columns]
            .map(|loops| problem.likely(&cost::extent(region, loops)));
        let sweeps = reduction::sweeps(region) as f64;
        let turns = sweeps * (columns / (self.parts * self.steps()[1]) as f64).ceil();
        let exchanges =
            (totals(region).len() * self.steps()[0]) as f64 * f64::from(self.parts.ilog2());
        let neighbours = if self.lanes_are_rows { self.threads() / self.parts } else { self.parts };
        let pattern = Pattern { lanes: self.lanes, width: neighbours.min(32) * self.lanes.count };
        let effort = Effort {
            blocks: (rows / self.rows_per_block() as f64).ceil(),
            threads: self.threads(),
            instructions: 30.0
                + 12.0 * exchanges
                + turns * cost::instructions(problem, region, self.lanes, |_| true)
                    / sweeps.max(1.0).sqrt(),
            round_trips: 1.0 + turns / 3.0,
            requested_bytes: turns * pattern.requested(problem, cost::accesses(region)),
            bytes: pattern.traffic(problem, region),
        };
        effort.microseconds(problem)
    }
}

pub fn candidates(problem: &Problem, region: &Region) -> Result<Vec<Candidate<'static>>> {
    let (mut all, loops) = (Vec::new(), reduction::loop_order(problem, region));
    for lanes_are_rows in
        [false, true].into_iter().filter(|&across| !across || !loops.rows.is_empty())
    {
        let along = if lanes_are_rows { &loops.rows } else { &loops.columns };
        let lanes =
            Lanes::along(region, along, cost::lane_limit(problem, region, along.last()).min(8));
        let layout = Shape { loops: loops.clone(), lanes, lanes_are_rows, parts: 1 };
        let rewritten = layout.rewrite(problem, region, None)?;
        let shapes = (0..=problem.device.threads.ilog2())
            .map(|bits| Shape { parts: 1 << bits, ..layout.clone() });
        let mut ranked: Vec<_> =
            shapes.map(|shape| (shape.estimate(problem, &rewritten), shape)).collect();
        ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
        for (estimate, shape) in ranked.into_iter().take(SHAPES) {
            let along = if lanes_are_rows { "rows" } else { "columns" };
            let (name, region) =
                (format!("reduce lanes={along} parts={}", shape.parts), region.clone());
            all.push(Candidate::new(name, estimate, move |solution| {
                let region = shape.rewrite(&solution.problem.clone(), &region, Some(solution))?;
                build(solution, &region, &shape)
            }));
        }
    }
    Ok(all)
}

fn build(solution: &mut Solution, region: &Region, shape: &Shape) -> Result<()> {
    let (threads, rows) = (shape.threads(), cost::extent(region, &shape.loops.rows));
    let mut source = Source::new(&solution.problem, &[SKELETON]);
    source.has_long_loops();
    source.define_parts(shape.parts, if shape.lanes_are_rows { threads / shape.parts } else { 1 });
    source.define_constants(&[("ROW_LANES", shape.steps()[0])]);
    source.define_sizes(&[("rows", &rows)]);
    let (step, columns) = (shape.steps()[1], source.size(&region.extent(Role::Reduced)));
    let sweep = Sweep {
        head: format!(
            "for (var column = part * {step}; column < {columns}; column += PARTS * {step})"
        ),
        varies: region.varies_along(region.loops_of(Role::Reduced)),
    };

    let mut printer = Printer::new(&mut source, region, shape.loops.clone(), shape.lanes);
    printer.block("fn reduce_row(row: PointRow, part: i32, is_real: bool)", |printer| {
        let totals = totals(region);
        for pass in 0..passes(&totals) {
            let made: Vec<_> = totals.iter().filter(|total| total.pass == pass).collect();
            sweep.reduce(printer, region, &made, shape.lanes.count);
        }
        let (by_point, by_row): (Vec<_>, Vec<_>) =
            region.stores.iter().partition(|store| is_for_each_point(region, store));
        if !by_point.is_empty() {
            sweep.hoist(printer, by_point.iter().map(|store| store.value));
            printer.block("if is_real", |printer| {
                printer.block(&sweep.head, |printer| printer.store(by_point))
            });
        }
        printer.block("if is_real && part == 0", |printer| {
            printer.line("let column = 0;");
            printer.store(by_row)
        });
    });
    printer.finish("Point");
    let kernel = source.finish("reduce", "run", rows.ceil_div(shape.rows_per_block()), threads)?;
    solution.kernels.push(kernel);
    Ok(())
}

/// A thread's way through its part of a row.
struct Sweep {
    head: String,
    /// Whether each expression changes along the row.
    varies: Vec<bool>,
}

impl Sweep {
    /// Computes, ahead of a sweep, what these values need and is the same all along the row.
    fn hoist(&self, printer: &mut Printer, roots: impl Iterator<Item = ExprId>) {
        let steady = printer.missing(roots).into_iter().filter(|&id| !self.varies[id]);
        printer.compute(steady);
    }

    fn reduce(&self, printer: &mut Printer, region: &Region, totals: &[&Total], lanes: usize) {
        let operands = || totals.iter().map(|total| total.operand);
        self.hoist(printer, operands());
        for &&Total { id, kind, .. } in totals {
            let identity = literal(kind.identity(region.body[id].dtype));
            for lane in 0..printer.lanes_of(id) {
                printer.line(format!("var total{id}_{lane} = {identity};"));
            }
        }
        printer.block(&self.head, |printer| {
            printer.compute(operands());
            for &&Total { id, kind, operand, .. } in totals {
                for lane in 0..lanes {
                    let total = format!("total{id}_{}", lane % printer.lanes_of(id));
                    let terms = [total.clone(), printer.variable(operand, lane)];
                    let combined = apply(kind.combiner(), region.body[id].dtype, &terms);
                    printer.line(format!("{total} = {combined};"));
                }
            }
        });
        for &&Total { id, kind, .. } in totals {
            printer.assign(id, |_, lane| {
                let own = [format!("total{id}_{lane}")];
                format!("across_{}", apply(kind.combiner(), region.body[id].dtype, &own))
            });
        }
    }
}
