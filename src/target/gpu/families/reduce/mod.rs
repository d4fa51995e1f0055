//! Regions with reductions: `kernels/reduce.hip`.

mod generate;

use std::sync::Arc;

pub use self::generate::SKELETON;
use super::cost::{self, Effort, Pattern};
use crate::Result;
use crate::ir::Dim;
use crate::plan::{Expr, Load, Region, Role};
use crate::target::gpu::codegen::{Candidate, Entry, Lanes, Loops, Problem, Solution, Source};
use crate::target::gpu::driver::Family;
use crate::target::kernels::reduction::{
    Total, is_for_each_point, loop_order, passes, passes_before, sweeps, totals,
};
use crate::target::kernels::rewrite::{self, Jam};

/// The registers that a thread may fill with inputs and totals.
const REGISTERS: usize = 112;
/// More only pay where they spare a row a second reading.
const MOST_ITEMS: usize = 16;
/// Up to this many threads, each can have all its registers.
const ROOMY_THREADS: usize = 512;
/// The static shared memory that a block may use to combine its parts.
const EXCHANGE_BYTES: usize = 32 * 1024;
/// And what is left for the totals of a cluster's blocks.
const INBOX_BYTES: usize = 15 * 1024;
/// A cluster is there to keep several blocks on each multiprocessor, so each holds fewer registers.
const CLUSTER_REGISTERS: usize = 38;
/// For each pass of a cluster.
const MEETING_MICROSECONDS: f64 = 0.5;

/// The knobs, which `kernels/reduce.hip` explains.
#[derive(Clone)]
struct Shape {
    loops: Loops,
    lanes: Lanes,
    lanes_are_rows: bool,
    jam: Option<Jam>,
    threads: usize,
    parts: usize,
    items: usize,
    holds: bool,
    slices: usize,
    ranks: usize,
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

    fn name(&self) -> String {
        let Self { threads, parts, items, slices, ranks, .. } = self;
        let direction = if self.lanes_are_rows { "across" } else { "along" };
        let jam = self.jam.map(|jam| format!(" jam={}", jam.rows)).unwrap_or_default();
        let slices = if *slices > 1 { format!(" slices={slices}") } else { String::new() };
        let ranks = if *ranks > 1 { format!(" ranks={ranks}") } else { String::new() };
        format!(
            "reduce {direction} lanes={} threads={threads} parts={parts} items={items}{jam}{slices}{ranks}",
            self.lanes.count
        )
    }

    fn entry(&self, name: &'static str, call: String, blocks: Dim) -> Entry {
        // Left to itself, ptxas saves registers by waiting for each item before it loads the next.
        let is_long = match self.holds {
            true => self.items > MOST_ITEMS,
            false => self.items > 1 && self.jam.is_none_or(|jam| jam.window.is_none()),
        };
        let is_shared = self.ranks > 1 && self.holds;
        let resident_blocks =
            if is_shared { Some((768 / self.threads) as u32) } else { is_long.then_some(1) };
        Entry { resident_blocks, ..Entry::new(name, call, blocks, self.threads) }
    }

    /// The region that the kernel computes. With a solution, it also has the weights repacked.
    fn rewrite(
        &self,
        problem: &Problem,
        region: &Region,
        solution: Option<&mut Solution>,
    ) -> Result<Region> {
        let region = rewrite::repacked(problem, region, self.lanes, solution)?;
        Ok(self.jam.map(|jam| jam.apply(&region)).unwrap_or(region))
    }
}

/// A bound on the size of the generated `Totals`.
fn totals_bytes(region: &Region, shape: &Shape) -> usize {
    let size = |total: &Total| shape.row_lanes() * region.body[total.id].dtype.arithmetic().size();
    totals(region).iter().map(|total| size(total).next_multiple_of(8)).sum::<usize>().max(8)
}

pub fn candidates(problem: &Problem, region: &Region) -> Result<Vec<Candidate<'static>>> {
    let (mut all, shared) = (Vec::new(), Arc::new(region.clone()));
    for layout in layouts(problem, region) {
        let rewritten = layout.rewrite(problem, region, None)?;
        let load = Workload::new(problem, &rewritten, &layout);
        let mut ranked: Vec<_> =
            load.shapes(&layout).into_iter().map(|shape| (load.estimate(&shape), shape)).collect();
        ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
        for (rank, (estimate, shape)) in ranked.into_iter().enumerate() {
            // The few candidates that get timed should not all be alike.
            let (estimate, region) = (estimate * (1.0 + 0.05 * rank as f64), shared.clone());
            all.push(Candidate::new(shape.name(), estimate, move |solution| {
                let region = shape.rewrite(&solution.problem.clone(), &region, Some(solution))?;
                generate::build(solution, &region, &shape);
                Ok(())
            }));
        }
    }
    Ok(all)
}

/// Defines `Shape` and `Body` for another family's kernel, in which a block holds a row of static length.
pub fn define_for_block(source: &mut Source, region: &Region, threads: usize) {
    let loops = loop_order(source.problem, region);
    let lanes = Lanes::along(region, &loops.columns, 8);
    let items = (source.problem.likely(&region.extent(Role::Reduced)) as usize)
        .div_ceil(threads * lanes.count);
    let shape = Shape {
        loops,
        lanes,
        lanes_are_rows: false,
        jam: None,
        threads,
        parts: threads,
        items,
        holds: true,
        slices: 1,
        ranks: 1,
    };
    generate::define(source, region, &shape);
}

/// The ways to lay a thread's lanes and rows, as shapes with one part and one item.
fn layouts(problem: &Problem, region: &Region) -> Vec<Shape> {
    let Loops { rows, columns, .. } = loop_order(problem, region);
    let may_jam = sweeps(region) == 1
        && !totals(region).is_empty()
        && region.body.len() <= rewrite::LONGEST_JAMMED_BODY;

    let mut all = Vec::new();
    for lanes_are_rows in [false, true].into_iter().filter(|&across| !across || !rows.is_empty()) {
        let along = if lanes_are_rows { &rows } else { &columns };
        let widest =
            Lanes::along(region, along, cost::lane_limit(problem, region, along.last()).min(8));
        let jammable = &rows[..rows.len() - usize::from(lanes_are_rows && widest.count > 1)];
        let jams = match rewrite::lookup_jams(region, &rows) {
            _ if !may_jam => Vec::new(),
            none if none.is_empty() => rewrite::jams(region, jammable),
            some => some,
        };
        let jams =
            jams.into_iter().filter(|jam| widest.count == 1 || jam.window != widest.position);
        for jam in std::iter::once(None).chain(jams.map(Some)) {
            let mut columns = columns.clone();
            columns.retain(|&position| jam.is_none_or(|jam| jam.window != Some(position)));
            // Fewer lanes make more threads, and leave registers for a jam.
            let counts = [widest.count, widest.count / 2, widest.count / 4].into_iter();
            let counts = counts.filter(|&count| count == widest.count || count > 1);
            // Where windows slide along the lanes, those load one by one, and do best to be threads.
            let slides = |load: &Load| {
                widest.stride(&load.access.at) == 1
                    && columns.iter().any(|&at| load.access.at.strides[at] == 1)
            };
            let is_single = lanes_are_rows && jam.is_some() && region.loads().any(slides);
            for count in counts.chain(is_single.then_some(1)) {
                all.push(Shape {
                    loops: Loops { batch: None, rows: rows.clone(), columns: columns.clone() },
                    lanes: Lanes { count, ..widest },
                    lanes_are_rows,
                    jam,
                    threads: 128,
                    parts: 1,
                    items: 1,
                    holds: false,
                    slices: 1,
                    ranks: 1,
                });
            }
        }
    }
    all
}

/// What a layout asks of a thread, whatever its other knobs.
struct Workload<'a> {
    problem: &'a Problem<'a>,
    region: &'a Region,
    rows: f64,
    columns: f64,
    passes: usize,
    sweeps: usize,
    totals: usize,
    totals_bytes: usize,
    item_registers: usize,
    item_instructions: f64,
    row_instructions: f64,
    /// Requested bytes for an item, and the launch's traffic, by log2 of the threads that read together.
    bytes: Vec<(f64, f64)>,
}

impl<'a> Workload<'a> {
    fn new(problem: &'a Problem, region: &'a Region, layout: &Shape) -> Self {
        let (reduced, lanes, totals) =
            (region.loops_of(Role::Reduced), layout.lanes, totals(region));
        let varies = region.varies_along(reduced.clone());
        let held = region
            .body
            .iter()
            .zip(&varies)
            .filter(|(typed, varies)| **varies && matches!(typed.expr, Expr::Load(_)));
        // Between passes a row's values wait unpacked.
        let unpacked = if sweeps(region) > 1 { lanes.count / 2 } else { 0 };
        let row_lanes = if layout.lanes_are_rows { lanes } else { Lanes::ONE };
        let bytes = (0..=5).map(|power| {
            let pattern = Pattern { lanes, width: lanes.count << power };
            let repeated = cost::accesses(region)
                .filter(|access| reduced.clone().any(|at| access.at.depends_on(at)));
            (pattern.requested(problem, repeated), pattern.traffic(problem, region))
        });
        Self {
            problem,
            region,
            rows: problem.likely(&cost::extent(region, &layout.loops.rows)),
            columns: problem.likely(&region.extent(Role::Reduced)),
            passes: passes(&totals),
            sweeps: sweeps(region),
            totals: totals.len(),
            totals_bytes: totals_bytes(region, layout),
            item_registers: held
                .map(|(typed, _)| (lanes.count * typed.dtype.size()).div_ceil(4))
                .sum::<usize>()
                + unpacked,
            item_instructions: cost::instructions(problem, region, lanes, |id| varies[id])
                + (totals.len() * lanes.count) as f64 / 2.0,
            row_instructions: cost::instructions(problem, region, row_lanes, |id| !varies[id]),
            bytes: bytes.collect(),
        }
    }

    fn shapes(&self, layout: &Shape) -> Vec<Shape> {
        let items_in = |registers: usize| {
            registers.saturating_sub(self.totals_bytes / 4) / self.item_registers.max(1)
        };
        let fitting = items_in(REGISTERS);
        if fitting == 0 && layout.jam.is_some() {
            return Vec::new();
        }
        let is_static =
            self.region.extent(Role::Reduced).constant().is_some_and(|columns| columns > 0);
        let mut all = Vec::new();
        for parts in (0..=10).map(|power| 1usize << power) {
            let sizes = if layout.lanes_are_rows { vec![128, 256] } else { vec![parts.max(128)] };
            for threads in sizes.into_iter().filter(|&threads| threads >= parts) {
                let mut shape = Shape { threads, parts, ..layout.clone() };
                let needed = (self.columns.max(1.0) as usize).div_ceil(shape.step());
                let is_idle = (shape.step() / 2) as f64 >= self.columns;
                let copies = if shape.lanes_are_rows {
                    threads / parts * parts.min(threads / 32)
                } else {
                    threads / 32
                };
                if parts > 1 && (is_idle || copies * self.totals_bytes > EXCHANGE_BYTES) {
                    continue;
                }
                // A thread of the largest blocks has only 64 registers.
                let most = if threads > ROOMY_THREADS { fitting / 3 } else { fitting };
                let most = most.clamp(1, MOST_ITEMS);
                let most_held = match threads >= ROOMY_THREADS && self.sweeps > 1 {
                    true => most.max(items_in(REGISTERS * ROOMY_THREADS / threads)),
                    false => most,
                };
                shape.holds = is_static && needed <= most_held;
                let rounds = if shape.holds { 1 } else { needed.div_ceil(most.min(8)) };
                shape.items = needed.div_ceil(rounds);
                let blocks = (self.rows / shape.rows_per_block() as f64).ceil().max(1.0) as usize;
                let slices =
                    (4 * self.problem.device.multiprocessors / blocks).min(needed / shape.items);
                // A row's threads read back what all slices found, which must not take many rounds.
                let slices = slices.min(2 * parts);
                if slices >= 4 && threads == 256 {
                    all.push(Shape { slices, holds: false, ..shape.clone() });
                }
                if threads == 256 {
                    let few_blocks = blocks < 4 * self.problem.device.multiprocessors;
                    all.extend(self.clusters(&shape, items_in(CLUSTER_REGISTERS), few_blocks));
                }
                all.push(shape);
            }
        }
        all
    }

    /// Shapes whose rows several blocks share: to hold them with up to `most_held` items, or because
    /// there are `few_blocks`.
    fn clusters(&self, alone: &Shape, most_held: usize, few_blocks: bool) -> Vec<Shape> {
        let is_static = self.region.extent(Role::Reduced).constant().is_some();
        let shared = |ranks: usize| {
            let needed = (self.columns as usize).div_ceil(ranks * alone.step());
            let holds = is_static && needed <= most_held;
            let parcels = self.passes * ranks * alone.threads / alone.parts;
            let is_useful = few_blocks || (holds && !alone.holds && self.sweeps > 1);
            let items = if holds { needed } else { needed.min(alone.items).min(8) };
            (needed > 1
                && is_useful
                && parcels * self.totals_bytes.next_multiple_of(16) <= INBOX_BYTES)
                .then(|| Shape { ranks, holds, items, ..alone.clone() })
        };
        let has_clusters = self.problem.device.architecture.family() == Family::Hopper;
        [2, 4, 8]
            .into_iter()
            .filter(|_| has_clusters && self.passes > 0)
            .filter_map(shared)
            .collect()
    }

    fn estimate(&self, shape: &Shape) -> f64 {
        let sweeps = if shape.holds { 1.0 } else { self.sweeps as f64 };
        let sharers = shape.slices * shape.ranks;
        let rounds = (self.columns / (sharers * shape.step() * shape.items) as f64).ceil();
        let items = rounds * shape.items as f64;
        let through_shared =
            if shape.parts > 1 { shape.threads.min(shape.parts * 4) / 64 } else { 0 };
        let exchanges = (shape.parts.ilog2() as usize + through_shared) * self.totals;
        let neighbours =
            if shape.lanes_are_rows { shape.threads / shape.parts } else { shape.parts };
        let (requested, traffic) = self.bytes[neighbours.min(32).ilog2() as usize];
        let effort = Effort {
            blocks: (self.rows / shape.rows_per_block() as f64).ceil() * sharers as f64,
            threads: shape.threads,
            instructions: 30.0
                + self.row_instructions
                + items * self.item_instructions * sweeps.sqrt()
                + (exchanges * (2 * shape.row_lanes() + 4)) as f64,
            round_trips: rounds * sweeps,
            requested_bytes: items * sweeps * requested,
            bytes: traffic * sweeps.sqrt(),
        };
        let more_launches = if shape.slices > 1 { self.passes as f64 } else { 0.0 };
        let meetings = if shape.ranks > 1 { self.passes as f64 } else { 0.0 };
        // Such a block has a multiprocessor to itself, and the memory idles while it sums.
        let is_alone = shape.holds && shape.items > MOST_ITEMS && shape.threads >= ROOMY_THREADS;
        effort.microseconds(self.problem) * if is_alone { 1.2 } else { 1.0 }
            + 1.5 * more_launches
            + MEETING_MICROSECONDS * meetings
    }
}
