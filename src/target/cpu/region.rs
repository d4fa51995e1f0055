//! Runs a region that has no special kernel: chooses its tiles and shares them among threads.

use super::binder::Binder;
use super::memory::{Frame, Workspace};
use super::nest::{Index, Nest, affines_of};
use super::tile::{BLOCK, Program, Size, Tiling, View};
use crate::Result;
use crate::plan::{Affine, Expr, ExprId, Region, Role};

/// The elements in a tile. A few tiles of f32 fit in the first-level cache.
const TILE: usize = 2048;

/// A reduced loop up to this long stays in one tile, so that nothing along it is computed twice.
const LONGEST_ROW: usize = 1 << 16;

/// The least work worth a task, in elements times instructions: about two microseconds.
const TASK: usize = 100_000;

pub struct TiledRegion {
    program: Program,
    /// How many tiles each loop that is not reduced has.
    tiles: Vec<usize>,
    tiles_per_task: usize,
}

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

impl TiledRegion {
    pub fn new(region: &Region, binder: &Binder) -> Result<Self> {
        let nest = Nest::new(&region.loops, &body_affines(region, None), binder.sizes)?;
        let nest = nest.with_at_least(2, Role::Row);
        let tiling = choose_tiling(region, &nest, binder)?;
        let kept = 0..nest.loops_of(Role::Reduced).start;
        let tiles =
            kept.clone().map(|at| nest.loops[at].extent.div_ceil(tiling.step(at))).collect();
        let points = kept.map(|at| tiling.step(at)).product::<usize>();
        let points = points.saturating_mul(nest.extent(Role::Reduced).max(1));
        let program = Program::new(region, None, nest, tiling, binder)?;
        let tiles_per_task = TASK.div_ceil(points.saturating_mul(program.length().max(1)));
        Ok(Self { program, tiles, tiles_per_task })
    }

    /// # Safety
    /// As [`Frame`] says.
    pub unsafe fn run(&self, frame: &Frame, workspace: &mut Workspace) {
        let Program { nest, tiling, .. } = &self.program;
        let total: usize = self.tiles.iter().product();
        frame.pool.run(total.div_ceil(self.tiles_per_task), workspace, &|task, workspace| {
            let Workspace { registers, counters, .. } = workspace;
            counters.clear();
            counters.resize(nest.loops.len(), 0);
            let first = task * self.tiles_per_task;
            let mut position = first;
            for (at, tiles) in self.tiles.iter().enumerate().rev() {
                (position, counters[at]) = (position / tiles, position % tiles * tiling.step(at));
            }
            for _ in first..total.min(first + self.tiles_per_task) {
                let size = tiling.size_at(nest, counters);
                // SAFETY: each tile belongs to one task.
                unsafe { self.program.run(frame, registers, counters, size, View::NONE) };
                nest.advance(0..self.tiles.len(), |at| tiling.step(at), counters);
            }
        });
    }
}

/// Tries every pair of loops against a rough count of cycles for each point.
fn choose_tiling(region: &Region, nest: &Nest, binder: &Binder) -> Result<Tiling> {
    let accesses = region.loads().map(|load| &load.access);
    let accesses = accesses.chain(region.stores.iter().map(|store| &store.access));
    let indices = accesses.map(|access| nest.index(&access.at, binder.sizes));
    let indices: Vec<Index> = indices.collect::<Result<_>>()?;
    let (reduced, instructions) = (nest.loops_of(Role::Reduced), region.body.len() as f32 + 1.0);
    let sweep = nest.extent(Role::Reduced);
    let usable = 0..if sweep == 0 { reduced.start } else { reduced.end };

    let tiling = |row_loop: usize, lane_loop: usize| {
        let (rows, lanes) = (nest.loops[row_loop].extent, nest.loops[lane_loop].extent);
        let transposes = indices
            .iter()
            .any(|index| index.strides[lane_loop].abs() > 1 && index.strides[row_loop].abs() == 1);
        let widest = match () {
            _ if reduced.contains(&lane_loop) && lanes == sweep && lanes <= LONGEST_ROW => lanes,
            // Leaves room for enough rows to use all of each cache line that is crossed.
            _ if transposes => TILE / rows.min(2 * BLOCK) / BLOCK * BLOCK,
            // Leaves room for rows to be reduced in registers.
            _ if reduced.contains(&row_loop) => TILE / rows.min(BLOCK) / BLOCK * BLOCK,
            _ => TILE,
        };
        let lanes = lanes.div_ceil(lanes.div_ceil(widest)).next_multiple_of(BLOCK).min(lanes);
        let rows = rows.div_ceil(rows.div_ceil((TILE / lanes.next_multiple_of(BLOCK)).max(1)));
        Tiling { row_loop, lane_loop, size: Size { rows, lanes } }
    };
    let cost = |&Tiling { row_loop, lane_loop, size }: &Tiling| {
        let (rows, lanes) = (size.rows as f32, size.lanes as f32);
        let moves = indices.iter().map(|index| {
            let is_swept = reduced.clone().any(|at| index.strides[at] != 0);
            let share = if is_swept { 1.0 } else { 1.0 / sweep.max(1) as f32 };
            let (row_stride, lane_stride) =
                (index.strides[row_loop].abs(), index.strides[lane_loop].abs());
            let per_row = match lane_stride {
                0 => 4.0,
                1 if row_stride as usize <= size.lanes => 0.0,
                1 => 2.0,
                _ if lane_stride < BLOCK as isize || row_stride == 1 => lanes,
                _ => 3.0 * lanes,
            };
            share * per_row * if row_stride == 0 { 1.0 } else { rows }
        });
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
        (moves.sum::<f32>() + collapses + repetition * instructions * (30.0 + blocks))
            / (rows * lanes)
    };
    let pairs =
        usable.clone().rev().flat_map(|lane| usable.clone().rev().map(move |row| (row, lane)));
    let tilings = pairs.filter(|(row, lane)| row != lane).map(|(row, lane)| tiling(row, lane));
    Ok(tilings
        .min_by(|a, b| cost(a).total_cmp(&cost(b)))
        .expect("a nest has two loops that are not reduced"))
}
