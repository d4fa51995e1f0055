//! Products in f64: `matrixmultiply` makes each tile's sums, and a tile program does the rest.

use super::binder::Binder;
use super::memory::{Frame, Workspace};
use super::nest::{Index, Nest};
use super::region::{Tiles, body_affines};
use super::tile::{BLOCK, Program, Size, Tiling, View};
use crate::plan::{BufferId, Contraction, Expr, Region, Role};
use crate::{DType, Result};

/// Each tile packs its operands again, which a smaller one would not earn back.
const SIDE: usize = 96;

pub struct Doubles {
    tiles: Tiles,
    operands: [Operand; 2],
    /// The length of the innermost reduced loop.
    depth: usize,
}

struct Operand {
    buffer: BufferId,
    index: Index,
    /// Where each run of the innermost reduced loop starts.
    runs: Vec<isize>,
}

impl Doubles {
    pub fn takes(Contraction { left, .. }: &Contraction) -> bool {
        left.fill.dtype() == DType::F64 && left.guards.is_empty()
    }

    /// No loop may be empty.
    pub fn new(region: &Region, factors: &Contraction, binder: &Binder) -> Result<Self> {
        let sums = region.body.iter().position(|typed| typed.expr == Expr::Product);
        let accesses = [&factors.left.access, &factors.right.access];
        let affines = [body_affines(region, sums), accesses.map(|it| &it.at).into()].concat();
        let nest = [Role::Row, Role::Column, Role::Reduced]
            .into_iter()
            .fold(Nest::new(&region.loops, &affines, binder.sizes)?, |nest, role| {
                nest.with_at_least(1, role)
            });
        let [row_loop, lane_loop, depth_loop] =
            [Role::Row, Role::Column, Role::Reduced].map(|role| nest.loops_of(role).end - 1);
        let [left, right] = accesses.map(|access| {
            nest.index(&access.at, binder.sizes).map(|index| Operand {
                buffer: access.buffer,
                runs: nest.offsets(lane_loop + 1..depth_loop, &index),
                index,
            })
        });
        let [rows, lanes, depth] =
            [row_loop, lane_loop, depth_loop].map(|at| nest.loops[at].extent);
        let even = |length: usize| length.div_ceil(length.div_ceil(SIDE)).next_multiple_of(BLOCK);
        let tiling =
            Tiling { row_loop, lane_loop, size: Size { rows: even(rows), lanes: even(lanes) } };
        let work = nest.extent(Role::Reduced);
        let program = Program::new(region, sums, nest.without(Role::Reduced), tiling, binder)?;
        Ok(Self { tiles: Tiles::new(program, work), operands: [left?, right?], depth })
    }

    /// # Safety
    /// As [`Frame`] says.
    pub unsafe fn run(&self, frame: &Frame, workspace: &mut Workspace) {
        let Tiling { row_loop, lane_loop, size: largest } = self.tiles.program.tiling;
        let [left, right] = &self.operands;
        let deeper = |operand: &Operand| operand.index.strides[operand.index.strides.len() - 1];
        // SAFETY: the caller's promise; the operands cover each tile, and its sums have their room.
        unsafe {
            self.tiles.run(frame, workspace, &|counters, size, room| {
                let sums = room.reserve::<f64>(largest.rows * largest.lanes);
                for run in 0..left.runs.len() {
                    let start = |it: &Operand| {
                        frame.element::<f64>(it.buffer, it.index.at(counters) + it.runs[run])
                    };
                    matrixmultiply::dgemm(
                        size.rows,
                        self.depth,
                        size.lanes,
                        1.0,
                        start(left),
                        left.index.strides[row_loop],
                        deeper(left),
                        start(right),
                        deeper(right),
                        right.index.strides[lane_loop],
                        f64::from(run > 0),
                        sums,
                        largest.lanes as isize,
                        1,
                    );
                }
                View::of_sums(sums, largest.lanes as isize)
            });
        }
    }
}
