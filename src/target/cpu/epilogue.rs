//! What happens to a kernel's sums: a bias, a residual and a clamp while they are still in
//! registers, and then the rest of the region's body, a tile at a time.

use fearless_simd::prelude::*;

use super::gemm::Problem;
use super::memory::Frame;
use super::nest::{Index, Nest};
use super::region::body_affines;
use super::simd::{self, math};
use super::step::Binder;
use super::tile::{BLOCK, Program, Registers, Size, Tiling, View};
use crate::ir::ScalarOp;
use crate::plan::{Access, BufferId, Expr, ExprId, Region, Role};
use crate::{DType, Result};

/// Rows of f32 values with contiguous columns.
#[derive(Clone, Copy)]
pub struct Matrix {
    pub start: *mut f32,
    pub stride: isize,
}

impl Matrix {
    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> *mut f32 {
        self.start.wrapping_offset(row as isize * self.stride).wrapping_add(column)
    }

    #[inline(always)]
    pub fn from(self, row: usize, column: usize) -> Self {
        Self { start: self.at(row, column), ..self }
    }

    /// The rows `0, step, 2 * step, ..`
    #[inline(always)]
    pub fn every(self, step: usize) -> Self {
        Self { stride: self.stride * step as isize, ..self }
    }
}

/// `out = clamp(sum + addends[0] + addends[1])`, which a kernel applies from its registers.
#[derive(Clone, Copy)]
pub struct Finish {
    pub addends: [Option<Matrix>; 2],
    pub bounds: Option<(f32, f32)>,
    pub out: Matrix,
}

impl Finish {
    pub fn plain(out: Matrix) -> Self {
        Self { addends: [None; 2], bounds: None, out }
    }

    /// The part that starts at a row and a column.
    #[inline(always)]
    pub fn from(&self, row: usize, column: usize) -> Self {
        self.map(|matrix| matrix.from(row, column))
    }

    /// The rows `0, step, 2 * step, ..`
    #[inline(always)]
    pub fn every(&self, step: usize) -> Self {
        self.map(|matrix| matrix.every(step))
    }

    #[inline(always)]
    fn map(&self, change: impl Fn(Matrix) -> Matrix + Copy) -> Self {
        let [first, second] = self.addends;
        Self {
            addends: [first.map(change), second.map(change)],
            bounds: self.bounds,
            out: change(self.out),
        }
    }

    /// Finishes the first `size` of a block of registers. Only its last column may be partial.
    ///
    /// # Safety
    /// The matrices cover `size`.
    #[inline(always)]
    pub unsafe fn apply<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        mut sums: [[S::f32s; VECTORS]; ROWS],
        size: Size,
    ) {
        let lanes = S::f32s::LEN;
        let count = |vector| if vector + 1 < VECTORS { lanes } else { size.lanes - vector * lanes };
        for addend in &self.addends {
            let Some(addend) = addend else { break };
            for (row, sums) in sums.iter_mut().enumerate() {
                for (vector, sum) in sums.iter_mut().enumerate() {
                    let from = addend.at(row.min(size.rows - 1), vector * lanes);
                    // SAFETY: the caller's promise.
                    *sum += unsafe { simd::load(simd, from, count(vector)) };
                }
            }
        }
        if let Some((least, greatest)) = self.bounds {
            for sum in sums.as_flattened_mut() {
                *sum = math::clamp(simd, *sum, least, greatest);
            }
        }
        for (row, sums) in sums.iter().enumerate() {
            for (vector, sum) in sums.iter().enumerate() {
                if row < size.rows {
                    // SAFETY: the caller's promise.
                    unsafe {
                        simd::store(simd, self.out.at(row, vector * lanes), count(vector), *sum)
                    };
                }
            }
        }
    }
}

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
            Ok((has_one_row_stride && is_contiguous)
                .then_some(Plane { buffer: access.buffer, index }))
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
        let tiling = Tiling { row_loop: rows.end - 1, lane_loop: columns.end - 1, size: largest };
        let rest = match direct {
            Some(plane) => Rest::Store(plane),
            None => Rest::Program(Program::new(region, Some(sums), nest.clone(), tiling, binder)?),
        };
        Ok(Self { nest, addends, bounds, rest })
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
        let row_loop = self.nest.loops.len() - 2;
        let matrix = |Plane { buffer, index }: &Plane| Matrix {
            start: frame.element(*buffer, index.at(counters)),
            stride: index.strides[row_loop],
        };
        Finish {
            addends: [0, 1].map(|position| self.addends.get(position).map(matrix)),
            bounds: self.bounds,
            out: if let Rest::Store(plane) = &self.rest { matrix(plane) } else { sums },
        }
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
        let mut row = 0;
        while row < size.rows {
            let (mut column, mut rows) = (0, 0);
            while column < size.lanes {
                self.seek(
                    Corner { row: corner.row + row, column: corner.column + column, ..corner },
                    counters,
                );
                let reach = program.tiling.size_at(&self.nest, counters);
                let part = Size {
                    rows: reach.rows.min(size.rows - row),
                    lanes: reach.lanes.min(size.lanes - column),
                };
                let product = View::of_sums(sums.at(row, column), sums.stride);
                // SAFETY: the caller's promise; the part stays within its two loops.
                unsafe { program.run(frame, registers, counters, part, product) };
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
