//! What happens to a kernel's sums: a bias, a residual and a clamp while they are still in
//! registers, and then the rest of the region's body, a tile at a time.

use std::mem::MaybeUninit;

use super::Problem;
use crate::ir::ScalarOp;
use crate::plan::{Access, BufferId, Expr, ExprId, Region, Role};
use crate::target::cpu::binder::Binder;
use crate::target::cpu::finish::{Finish, Matrix};
use crate::target::cpu::memory::{CACHED, Frame};
use crate::target::cpu::nest::{Index, Nest};
use crate::target::cpu::region::body_affines;
use crate::target::cpu::simd;
use crate::target::cpu::tile::{BLOCK, Program, Registers, Size, Tiling, View};
use crate::{DType, Result};

/// Sums with at most this many columns are turned, so that their rows fill the lanes of a tile.
const TURNED_ROWS: usize = 4;
const TURNED_LANES: usize = 6 * BLOCK;

/// A point of a kernel's results, as row-major positions within the loops of each role.
#[derive(Clone, Copy)]
pub struct Corner {
    pub batch: usize,
    pub row: usize,
    pub column: usize,
}

/// An access that is a [`Matrix`] for each point of the batch loops.
struct Plane {
    buffer: BufferId,
    index: Index,
    stride: isize,
}

impl Plane {
    fn matrix(&self, frame: &Frame, counters: &[usize]) -> Matrix {
        Matrix { start: frame.element(self.buffer, self.index.at(counters)), stride: self.stride }
    }
}

/// The matrices that an epilogue reads or writes and that are too large to be in cache.
#[derive(Default)]
pub struct Streams([Option<Matrix>; 8]);

impl Streams {
    #[inline]
    pub fn prefetch(&self, first_row: usize, size: Size) {
        self.0
            .iter()
            .map_while(Option::as_ref)
            .for_each(|matrix| matrix.from(first_row, 0).prefetch(size));
    }
}

enum Rest {
    /// Nothing but a store, which the kernel makes itself.
    Store(Plane),
    Program(Program),
}

pub struct Epilogue {
    nest: Nest,
    addends: Vec<Plane>,
    bounds: Option<(f32, f32)>,
    rest: Rest,
    streams: Vec<Plane>,
    /// Like the streams, but each is a matrix only within the innermost loops, as a transposed
    /// convolution's results are.
    interleaved: Vec<Plane>,
}

impl Epilogue {
    /// `largest` bounds the tiles in which the rest of the body is evaluated.
    pub fn new(problem: &Problem, largest: Size, binder: &Binder) -> Result<Self> {
        let (region, mut sums) = (problem.region, problem.sums);
        let nest = Nest::new(&problem.loops, &body_affines(region, Some(sums)), binder.sizes)?
            .without(Role::Reduced);
        let nest = nest.with_at_least(1, Role::Row).with_at_least(1, Role::Column);
        let (rows, columns) = (nest.loops_of(Role::Row), nest.loops_of(Role::Column));
        let plane = |access: &Access| -> Result<Option<Plane>> {
            let index = nest.index(&access.at, binder.sizes)?;
            let has_one_row_stride =
                rows.len() == 1 || rows.clone().all(|at| index.strides[at] == 0);
            let is_contiguous = columns.len() == 1 && index.strides[columns.start] == 1;
            Ok((has_one_row_stride && is_contiguous).then_some(Plane {
                buffer: access.buffer,
                stride: index.strides[rows.end - 1],
                index,
            }))
        };

        let (mut addends, mut bounds) = (Vec::new(), None);
        while let Some((user, op, other)) = sole_user(region, sums) {
            let (least, greatest) = bounds.unwrap_or((f32::NEG_INFINITY, f32::INFINITY));
            match (op, other) {
                (ScalarOp::Add, Expr::Load(load))
                    if load.guards.is_empty()
                        && load.lookups.is_empty()
                        && addends.len() < 2
                        && bounds.is_none() =>
                {
                    let Some(addend) = plane(&load.access)? else { break };
                    addends.push(addend);
                }
                (ScalarOp::Max | ScalarOp::Min, Expr::Constant(bound))
                    if (least..=greatest).contains(&(bound.to_f64() as f32)) =>
                {
                    let bound = bound.to_f64() as f32;
                    bounds =
                        Some(if op == ScalarOp::Max { (bound, greatest) } else { (least, bound) });
                }
                _ => break,
            }
            sums = user;
        }

        let direct = match &region.stores[..] {
            [store] if store.value == sums && region.body[sums].dtype.size() == 4 => {
                plane(&store.access)?
            }
            _ => None,
        };
        let (row_loop, column_loop) = (rows.end - 1, columns.end - 1);
        let tiling = match nest.loops[column_loop].extent {
            few @ ..=TURNED_ROWS if nest.loops[row_loop].extent > 2 * few => {
                let size = Size { rows: few, lanes: largest.rows.min(TURNED_LANES) };
                Tiling { row_loop: column_loop, lane_loop: row_loop, size }
            }
            _ => Tiling { row_loop, lane_loop: column_loop, size: largest },
        };
        let rest = match direct {
            Some(plane) => Rest::Store(plane),
            None => Rest::Program(Program::new(region, Some(sums), nest.clone(), tiling, binder)?),
        };
        let (mut streams, mut interleaved) = (Vec::new(), Vec::new());
        if nest.extent(Role::Row).saturating_mul(nest.extent(Role::Column)) > CACHED {
            // Whatever a window reads is among the loads too, and is not the epilogue's.
            let loads = region.loads().filter(|load| {
                load.lookups.is_empty() && *load != problem.left && Some(*load) != problem.right
            });
            for access in region
                .stores
                .iter()
                .map(|store| &store.access)
                .chain(loads.map(|load| &load.access))
            {
                let streams_words = binder.plan.buffers[access.buffer].dtype.size() == 4
                    && !binder.passed.contains(&access.buffer);
                let index = nest.index(&access.at, binder.sizes)?;
                let stride = index.strides[row_loop];
                if streams_words && stride != 0 && index.strides[column_loop] == 1 {
                    let kind =
                        if plane(access)?.is_some() { &mut streams } else { &mut interleaved };
                    kind.push(Plane { buffer: access.buffer, index, stride });
                }
            }
        }
        Ok(Self { nest, addends, bounds, rest, streams, interleaved })
    }

    /// How many values to reserve for `rows` rows of sums, `stride` apart.
    pub fn room(rows: usize, stride: usize) -> usize {
        rows * stride + BLOCK
    }

    /// Whether kernels write their final results, so that [`Epilogue::complete`] does nothing.
    pub fn is_direct(&self) -> bool {
        matches!(self.rest, Rest::Store(_))
    }

    /// How to finish the sums from `corner` on. If more is to be done, they go to `sums`.
    pub fn finish(
        &self,
        frame: &Frame,
        counters: &mut Vec<usize>,
        corner: Corner,
        sums: Matrix,
    ) -> Finish {
        self.seek(corner, counters);
        let matrix = |plane: &Plane| plane.matrix(frame, counters);
        Finish {
            addends: [0, 1].map(|position| self.addends.get(position).map(matrix)),
            bounds: self.bounds,
            out: if let Rest::Store(plane) = &self.rest { matrix(plane) } else { sums },
        }
    }

    /// The streams from `corner` on.
    pub fn streams(&self, frame: &Frame, counters: &mut Vec<usize>, corner: Corner) -> Streams {
        let mut streams = Streams::default();
        if !self.streams.is_empty() {
            self.seek(corner, counters);
        }
        for (slot, plane) in streams.0.iter_mut().zip(&self.streams) {
            *slot = Some(plane.matrix(frame, counters));
        }
        streams
    }

    /// Runs the rest of the body on a block of finished sums.
    ///
    /// # Safety
    /// As [`Frame`] says. `sums` has the [`Epilogue::room`] for `size`, which no other thread works on.
    pub unsafe fn complete(
        &self,
        frame: &Frame,
        registers: &mut Registers,
        counters: &mut Vec<usize>,
        corner: Corner,
        size: Size,
        sums: Matrix,
    ) {
        let Rest::Program(program) = &self.rest else { return };
        let is_turned = program.tiling.lane_loop < program.tiling.row_loop;
        let turn =
            |size: Size| if is_turned { Size { rows: size.lanes, lanes: size.rows } } else { size };
        let mut turned = MaybeUninit::<[[f32; TURNED_LANES]; TURNED_ROWS]>::uninit();
        let turned = Matrix { start: turned.as_mut_ptr().cast(), stride: TURNED_LANES as isize };
        let mut row = 0;
        while row < size.rows {
            let (mut column, mut rows) = (0, 0);
            while column < size.lanes {
                self.seek(
                    Corner { row: corner.row + row, column: corner.column + column, ..corner },
                    counters,
                );
                let reach = turn(program.tiling.size_at(&self.nest, counters));
                let part = Size {
                    rows: reach.rows.min(size.rows - row),
                    lanes: reach.lanes.min(size.lanes - column),
                };
                for plane in self.interleaved.iter().filter(|_| !is_turned) {
                    plane.matrix(frame, counters).from(part.rows, 0).prefetch(part);
                }
                let mut product = sums.from(row, column);
                // SAFETY: the caller's promise; the part stays within its two loops and the tiling.
                unsafe {
                    if is_turned {
                        let length = part.rows.next_multiple_of(BLOCK);
                        simd::transpose(
                            frame.isa,
                            part,
                            |row| product.at(row, 0),
                            length,
                            |row| turned.at(row, 0),
                        );
                        product = turned;
                    }
                    program.run(
                        frame,
                        registers,
                        counters,
                        turn(part),
                        View::of_sums(product.start, product.stride),
                    );
                }
                (column, rows) = (column + part.lanes, part.rows);
            }
            row += rows;
        }
    }

    fn seek(&self, Corner { batch, row, column }: Corner, counters: &mut Vec<usize>) {
        counters.resize(self.nest.loops.len(), 0);
        for (role, position) in [(Role::Batch, batch), (Role::Row, row), (Role::Column, column)] {
            self.nest.seek(self.nest.loops_of(role), position, counters);
        }
    }
}

/// The f32 operation that alone uses a value, if there is one, with its other operand.
fn sole_user(region: &Region, value: ExprId) -> Option<(ExprId, ScalarOp, &Expr)> {
    let mut users =
        region.body.iter().enumerate().filter(|(_, typed)| typed.expr.operands().contains(&value));
    let (Some((user, typed)), None) = (users.next(), users.next()) else { return None };
    let is_stored = region.stores.iter().any(|store| store.value == value);
    match &typed.expr {
        Expr::Apply(op, operands)
            if typed.dtype == DType::F32 && !is_stored && operands.len() == 2 =>
        {
            let other = *operands.iter().find(|&&operand| operand != value)?;
            Some((user, *op, &region.body[other].expr))
        }
        _ => None,
    }
}
