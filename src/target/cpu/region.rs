//! Runs a region that has no special kernel: chooses its tiles and shares them among threads.

use super::binder::Binder;
use super::memory::{Frame, Scratch, Workspace};
use super::nest::{Index, Nest, affines_of};
use super::tile::{BLOCK, Program, Size, Tiling, View};
use crate::Result;
use crate::plan::{Affine, Expr, ExprId, Lookup, Region, Role};

/// The elements in a tile. A few tiles of f32 fit in the first-level cache.
const TILE: usize = 2048;

/// The elements in a tile that goes from memory to memory, or whose rows are each reduced whole.
/// They share the cost of starting a tile, and of what is computed once for each row.
const LARGE_TILE: usize = 4 * TILE;

/// Stands in for the number of threads where tiles set the order of a sum, which must not follow it.
const ASSUMED_THREADS: usize = 8;

/// A reduced loop up to this long stays in one tile, so that nothing along it is computed twice.
const LONGEST_ROW: usize = 1 << 16;

/// The least work worth a task, in elements times instructions: about two microseconds.
const TASK: usize = 100_000;

/// A program's tiles, shared among tasks.
pub struct Tiles {
    pub program: Program,
    /// How many tiles each loop that is not reduced has.
    counts: Vec<usize>,
    per_task: usize,
}

/// Gives the sums of the tile at some counters, for which it may use the scratch.
type Sums<'a> = dyn Fn(&[usize], Size, &mut Scratch) -> View + Sync + 'a;

/// Every index function that the stores need, if the expression `given` is supplied.
pub fn body_affines(region: &Region, given: Option<ExprId>) -> Vec<&Affine> {
    let mut affines: Vec<_> = region.stores.iter().map(|store| &store.access.at).collect();
    let mut needed = vec![false; region.body.len()];
    region.stores.iter().for_each(|store| needed[store.value] = true);
    for (id, typed) in region.body.iter().enumerate().rev() {
        if !needed[id] || Some(id) == given {
            continue;
        }
        typed.expr.operands().into_iter().for_each(|operand| needed[operand] = true);
        match &typed.expr {
            Expr::Index(index) => affines.push(index),
            Expr::Load(load) => affines.extend(affines_of(load)),
            _ => {}
        }
    }
    affines
}

impl Tiles {
    pub fn of(region: &Region, binder: &Binder) -> Result<Self> {
        let nest = Nest::new(&region.loops, &body_affines(region, None), binder.sizes)?;
        let nest = nest.with_at_least(2, Role::Row);
        let program = |tiling| Program::new(region, None, nest.clone(), tiling, binder);
        let (usual, terms) =
            (choose_tiling(region, &nest, TILE, binder)?, nest.extent(Role::Reduced));
        let points = nest.loops.iter().fold(1, |all, each| each.extent.saturating_mul(all));
        let fills = |threads: usize| points / threads >= 2 * LARGE_TILE;
        if terms > 1 && usual.size.lanes == terms && usual.lane_loop + 1 == nest.loops.len() {
            let tiling = if fills(binder.threads) { with_more_rows(usual, &nest) } else { usual };
            return Ok(Self::new(program(tiling)?, terms));
        }
        let threads = if terms > 1 { ASSUMED_THREADS } else { binder.threads };
        let usual = program(usual)?;
        if usual.is_streamed() && fills(threads) {
            let larger = program(choose_tiling(region, &nest, LARGE_TILE, binder)?)?;
            if larger.is_streamed() {
                return Ok(Self::new(larger, terms));
            }
        }
        Ok(Self::new(usual, terms))
    }

    /// Each result sums `terms` values.
    pub fn new(program: Program, terms: usize) -> Self {
        let Program { nest, tiling, .. } = &program;
        let kept = 0..nest.loops_of(Role::Reduced).start;
        let counts =
            kept.clone().map(|at| nest.loops[at].extent.div_ceil(tiling.step(at))).collect();
        let points = kept.map(|at| tiling.step(at)).product::<usize>().saturating_mul(terms.max(1));
        let per_task = TASK.div_ceil(points.saturating_mul(program.length().max(1)));
        Self { program, counts, per_task }
    }

    /// # Safety
    /// As [`Frame`] says. `sums` covers each tile, if the program has a product.
    pub unsafe fn run(&self, frame: &Frame, workspace: &mut Workspace, sums: &Sums) {
        let Program { nest, tiling, .. } = &self.program;
        let total: usize = self.counts.iter().product();
        frame.pool.run(total.div_ceil(self.per_task), workspace, &|task, workspace| {
            let Workspace { registers, counters, sums: room, .. } = workspace;
            counters.clear();
            counters.resize(nest.loops.len(), 0);
            let first = task * self.per_task;
            let mut position = first;
            for (at, count) in self.counts.iter().enumerate().rev() {
                (position, counters[at]) = (position / count, position % count * tiling.step(at));
            }
            for _ in first..total.min(first + self.per_task) {
                let size = tiling.size_at(nest, counters);
                let sums = sums(counters, size, room);
                // SAFETY: each tile belongs to one task.
                unsafe { self.program.run(frame, registers, counters, size, sums) };
                nest.advance(0..self.counts.len(), |at| tiling.step(at), counters);
            }
        });
    }
}

fn with_more_rows(tiling: Tiling, nest: &Nest) -> Tiling {
    let size = tile_size(nest.loops[tiling.row_loop].extent, tiling.size.lanes, LARGE_TILE);
    Tiling { size, ..tiling }
}

/// Shares `rows` evenly among tiles of about so many `elements`.
fn tile_size(rows: usize, lanes: usize, elements: usize) -> Size {
    let most = (elements / lanes.next_multiple_of(BLOCK)).max(1);
    Size { rows: rows.div_ceil(rows.div_ceil(most)), lanes }
}

/// Tries every pair of loops against a rough count of cycles for each point.
fn choose_tiling(region: &Region, nest: &Nest, elements: usize, binder: &Binder) -> Result<Tiling> {
    let loads = region.loads().map(|load| (&load.access, &load.lookups[..]));
    let accesses = loads.chain(region.stores.iter().map(|store| (&store.access, &[][..])));
    let indices = accesses.map(|(it, lookups)| Ok((nest.index(&it.at, binder.sizes)?, lookups)));
    let indices: Vec<(Index, &[Lookup])> = indices.collect::<Result<_>>()?;
    let (reduced, instructions) = (nest.loops_of(Role::Reduced), region.body.len() as f32 + 1.0);
    let sweep = nest.extent(Role::Reduced);
    let usable = 0..if sweep == 0 { reduced.start } else { reduced.end };

    let lookups = Vec::from_iter(region.loads().flat_map(|load| &load.lookups));
    // For each loop, whether each expression changes along it.
    let changes = Vec::from_iter(nest.loops.iter().map(|each| {
        each.source.filter(|_| !lookups.is_empty()).map(|at| region.varies_along(at..at + 1))
    }));
    let changes =
        |lookup: &Lookup, at: usize| changes[at].as_ref().is_some_and(|it| it[lookup.index]);
    // For each lookup that changes along the lanes, whether it does along the rows too.
    let by_lane = |row_loop: usize, lane_loop: usize| {
        let moving = lookups.iter().filter(move |lookup| changes(lookup, lane_loop));
        moving.map(move |lookup| changes(lookup, row_loop))
    };

    let tiling = |row_loop: usize, lane_loop: usize| {
        let (rows, lanes) = (nest.loops[row_loop].extent, nest.loops[lane_loop].extent);
        let transposes = indices.iter().any(|(index, _)| {
            index.strides[lane_loop].abs() > 1 && index.strides[row_loop].abs() == 1
        });
        let widest = match () {
            _ if reduced.contains(&lane_loop) && lanes == sweep && lanes <= LONGEST_ROW => lanes,
            // Leaves room for enough rows to use all of each cache line that is crossed.
            _ if transposes => elements / rows.min(2 * BLOCK) / BLOCK * BLOCK,
            // Leaves room for rows to be reduced in registers, or to share the lanes' indices.
            _ if reduced.contains(&row_loop) || by_lane(row_loop, lane_loop).any(|it| !it) => {
                elements / rows.min(BLOCK) / BLOCK * BLOCK
            }
            _ => elements,
        };
        let lanes = lanes.div_ceil(lanes.div_ceil(widest)).next_multiple_of(BLOCK).min(lanes);
        Tiling { row_loop, lane_loop, size: tile_size(rows, lanes, elements) }
    };
    let cost = |&Tiling { row_loop, lane_loop, size }: &Tiling| {
        let (rows, lanes) = (size.rows as f32, size.lanes as f32);
        let moves = indices.iter().map(|(index, lookups)| {
            let jumps = |at: usize| lookups.iter().filter(move |lookup| changes(lookup, at));
            let moves = |at: usize| index.strides[at] != 0 || jumps(at).next().is_some();
            let is_swept = reduced.clone().any(moves);
            let share = if is_swept { 1.0 } else { 1.0 / sweep.max(1) as f32 };
            let (row_stride, lane_stride) =
                (index.strides[row_loop].abs(), index.strides[lane_loop].abs());
            let per_row = match lane_stride {
                _ if jumps(lane_loop).any(|it| it.stride != 1 || changes(it, row_loop)) => lanes,
                // Such indices mostly lie close together, as in a resized row.
                _ if jumps(lane_loop).next().is_some() => 4.0 + lanes / 4.0,
                1 if jumps(row_loop).next().is_some() => 4.0 + lanes / 8.0,
                0 => 4.0,
                1 if row_stride as usize <= size.lanes => 0.0,
                1 => 2.0,
                _ if lane_stride < BLOCK as isize || row_stride == 1 => lanes,
                _ => 3.0 * lanes,
            };
            share * per_row * if moves(row_loop) { rows } else { 1.0 }
        });
        let resolving = by_lane(row_loop, lane_loop).map(|by_row| if by_row { rows } else { 1.0 });
        let collapses = if reduced.contains(&lane_loop) { 15.0 * rows } else { 0.0 };
        let blocks = rows * (size.lanes.div_ceil(BLOCK) + 1) as f32;
        let is_one_sweep = reduced.clone().all(|at| {
            nest.loops[at].extent
                <= if at == lane_loop {
                    size.lanes
                } else if at == row_loop {
                    size.rows
                } else {
                    1
                }
        });
        let repetition = if is_one_sweep { 1.0 } else { 1.3 };
        (moves.sum::<f32>()
            + lanes * resolving.sum::<f32>()
            + collapses
            + repetition * instructions * (30.0 + blocks))
            / (rows * lanes)
    };
    let pairs =
        usable.clone().rev().flat_map(|lane| usable.clone().rev().map(move |row| (row, lane)));
    let tilings = pairs.filter(|(row, lane)| row != lane).map(|(row, lane)| tiling(row, lane));
    Ok(tilings
        .min_by(|a, b| cost(a).total_cmp(&cost(b)))
        .expect("a nest has two loops that are not reduced"))
}
