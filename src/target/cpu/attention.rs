//! Attention, a block of queries at a time, so that the scores never leave the cache.

use fearless_simd::prelude::*;
use half::slice::HalfFloatSliceExt;

use super::binder::Binder;
use super::finish::{Finish, Matrix};
use super::gemm::{self, Operation, Panels, STRIP, gather};
use super::memory::{Frame, Workspace};
use super::nest::evaluate;
use super::simd::{self, Isa, dispatch};
use super::tile::Size;
use super::tile::{map_row, sum_exponentials};
use crate::plan::{self, BufferId, Strided};
use crate::tensor::{bf16, f16};
use crate::{DType, Result};

/// The scores that a block of queries may have, which keeps them in the second-level cache.
const SCORES: usize = 32 << 10;

const MOST_ROWS: usize = 4 * STRIP;

/// A `[batch, head, row, column]` tensor at the sizes of a run.
struct Operand {
    buffer: BufferId,
    dtype: DType,
    offset: isize,
    strides: [isize; 4],
    /// The heads of queries that share each of its heads.
    sharers: usize,
}

impl Operand {
    fn new(place: &Strided, binder: &Binder) -> Result<Self> {
        let mut strides = [0; 4];
        for (stride, dim) in strides.iter_mut().zip(&place.strides) {
            *stride = evaluate(dim, binder.sizes)?;
        }
        let (buffer, offset) = (place.buffer, evaluate(&place.offset, binder.sizes)?);
        Ok(Self { buffer, dtype: binder.plan.buffers[buffer].dtype, offset, strides, sharers: 1 })
    }

    /// The address of a row of one head.
    fn row(&self, frame: &Frame, [batch, head]: [usize; 2], row: usize) -> *mut u8 {
        let steps = [batch, head / self.sharers, row].into_iter().zip(self.strides);
        let position =
            steps.fold(self.offset, |sum, (count, stride)| sum + count as isize * stride);
        frame.element(self.buffer, position * self.dtype.size() as isize)
    }

    /// Some rows of one head as f32: where they lie if possible, and otherwise copied to `spare`.
    unsafe fn rows(
        &self,
        frame: &Frame,
        head: [usize; 2],
        first: usize,
        size: Size,
        spare: *mut f32,
    ) -> Matrix {
        let (start, [.., row_stride, column_stride]) = (self.row(frame, head, first), self.strides);
        if self.dtype == DType::F32 && column_stride == 1 {
            return Matrix { start: start.cast(), stride: row_stride };
        }
        let to = Matrix { start: spare, stride: size.lanes as isize };
        // SAFETY: the caller vouches for the rows and for the room.
        unsafe {
            gather(
                start,
                self.dtype,
                steps(size.rows, row_stride),
                steps(size.lanes, column_stride),
                to,
            )
        };
        to
    }
}

fn steps(count: usize, stride: isize) -> impl ExactSizeIterator<Item = isize> + Clone {
    (0..count as isize).map(move |step| step * stride)
}

pub struct Attention {
    q: Operand,
    k: Operand,
    v: Operand,
    bias: Option<Operand>,
    output: Operand,
    scale: f32,
    zero_empty_rows: bool,
    heads: [usize; 2],
    queries: usize,
    /// The transposed keys, and the values.
    keys: Panels,
    values: Panels,
    block_rows: usize,
    /// The queries of one head in a task.
    task_rows: usize,
}

impl Attention {
    pub fn new(attention: &plan::Attention, binder: &Binder) -> Result<Self> {
        let plan::Attention { q, k, v, bias, output, scale, zero_empty_rows } = attention;
        let extent = |place: &Strided, axis: usize| place.shape[axis].evaluate_extent(binder.sizes);
        let (heads, queries, keys) = ([extent(q, 0)?, extent(q, 1)?], extent(q, 2)?, extent(k, 2)?);
        let block_rows = (SCORES / keys.max(1) / STRIP * STRIP).clamp(STRIP, MOST_ROWS);
        let wanted = if binder.threads == 1 { 1 } else { 3 * binder.threads };
        let tasks_per_head = wanted.div_ceil((heads[0] * heads[1]).max(1));
        Ok(Self {
            q: Operand::new(q, binder)?,
            k: Operand { sharers: attention.sharers(k), ..Operand::new(k, binder)? },
            v: Operand { sharers: attention.sharers(v), ..Operand::new(v, binder)? },
            bias: bias.as_ref().map(|bias| Operand::new(bias, binder)).transpose()?,
            output: Operand::new(output, binder)?,
            scale: scale.to_f64() as f32,
            zero_empty_rows: *zero_empty_rows,
            heads,
            queries,
            keys: Panels::new(binder.isa, Operation::Floats, extent(q, 3)?, keys),
            values: Panels::new(binder.isa, Operation::Floats, keys, extent(v, 3)?),
            block_rows,
            task_rows: queries.div_ceil(tasks_per_head).max(1).next_multiple_of(block_rows),
        })
    }

    /// # Safety
    /// As [`Frame`] says.
    pub unsafe fn run(&self, frame: &Frame, workspace: &mut Workspace) {
        let parts = self.queries.div_ceil(self.task_rows);
        frame.pool.run(self.heads[0] * self.heads[1] * parts, workspace, &|task, workspace| {
            let (head, first) = (task / parts, task % parts * self.task_rows);
            let head = [head / self.heads[1], head % self.heads[1]];
            // SAFETY: the caller's promise; each row of results belongs to one task.
            unsafe {
                self.attend(frame, workspace, head, first..self.queries.min(first + self.task_rows))
            };
        });
    }

    unsafe fn attend(
        &self,
        frame: &Frame,
        workspace: &mut Workspace,
        head: [usize; 2],
        queries: std::ops::Range<usize>,
    ) {
        let Self { keys, values, block_rows, .. } = self;
        let padded = keys.columns.next_multiple_of(keys.lanes);
        let spare_columns = padded.max(keys.depth).max(values.columns);
        let packed_keys = workspace.staged.reserve::<f32>(keys.words() + values.words());
        let packed_values = packed_keys.wrapping_add(keys.words());
        let scores = workspace.sums.reserve::<f32>(block_rows * (padded + spare_columns));
        let (scores, spare) = (
            Matrix { start: scores, stride: padded as isize },
            scores.wrapping_add(block_rows * padded),
        );
        // SAFETY: the caller's promise, and the room that was just reserved.
        unsafe {
            pack(frame, &self.k, head, [3, 2], keys, packed_keys);
            pack(frame, &self.v, head, [2, 3], values, packed_values);
            for first in queries.clone().step_by(*block_rows) {
                let rows = (queries.end - first).min(*block_rows);
                let q = self.q.rows(frame, head, first, Size { rows, lanes: keys.depth }, spare);
                multiply(frame.isa, q, rows, keys, packed_keys, scores);
                let size = Size { rows, lanes: keys.columns };
                let bias =
                    self.bias.as_ref().map(|bias| bias.rows(frame, head, first, size, spare));
                let factors =
                    dispatch!(frame.isa, simd => self.exponentiate(simd, scores, bias, size));

                let is_wide = self.output.dtype == DType::F32;
                let out = match is_wide {
                    true => Matrix {
                        start: self.output.row(frame, head, first).cast(),
                        stride: self.output.strides[2],
                    },
                    false => Matrix { start: spare, stride: values.columns as isize },
                };
                multiply(frame.isa, scores, rows, values, packed_values, out);
                dispatch!(frame.isa, simd => scale_rows(simd, out, &factors[..rows], values.columns));
                for row in (0..rows).filter(|_| !is_wide) {
                    narrow(
                        out.at(row, 0),
                        self.output.row(frame, head, first + row),
                        self.output.dtype,
                        values.columns,
                    );
                }
            }
        }
    }

    /// Turns rows of products into weights in place, and gives the factors that normalise them.
    /// The rows are padded to whole registers. Each stage covers all rows, so that they overlap in time.
    #[inline(always)]
    unsafe fn exponentiate<S: Simd>(
        &self,
        simd: S,
        scores: Matrix,
        bias: Option<Matrix>,
        size: Size,
    ) -> [f32; MOST_ROWS] {
        let (lanes, scale) = (S::f32s::LEN, self.scale);
        let (zero, lowest) = (S::f32s::splat(simd, 0.0), S::f32s::splat(simd, f32::NEG_INFINITY));
        let vectors = size.lanes.div_ceil(lanes);
        let is_real =
            S::mask32s::from_bitmask(simd, (1 << (size.lanes + lanes - vectors * lanes)) - 1);
        // SAFETY: the caller reserved the padded rows, which are aligned.
        let weights = |row| unsafe {
            std::slice::from_raw_parts_mut(scores.at(row, 0).cast::<S::f32s>(), vectors)
        };

        let mut maxima = [0.0; MOST_ROWS];
        for (row, maximum) in maxima[..size.rows].iter_mut().enumerate() {
            // Whatever the maximum makes of a NaN, it reaches the sum.
            let mut greatest = lowest;
            for (vector, score) in weights(row).iter_mut().enumerate() {
                let column = vector * lanes;
                let bias = match bias {
                    // SAFETY: the bias has a value for each key.
                    Some(bias) => unsafe {
                        simd::load(simd, bias.at(row, column), size.lanes - column)
                    },
                    None => zero,
                };
                let biased = *score * scale + bias;
                *score = if vector + 1 < vectors { biased } else { is_real.select(biased, lowest) };
                greatest = greatest.max(*score);
            }
            *maximum = greatest.reduce_max();
        }
        let mut factors = [1.0; MOST_ROWS];
        for (row, &maximum) in maxima[..size.rows].iter().enumerate() {
            let (start, count) = (scores.at(row, 0), vectors * lanes);
            // SAFETY: the caller reserved the padded rows.
            let sum = unsafe {
                sum_exponentials(
                    simd,
                    start,
                    count,
                    maximum,
                    #[inline(always)]
                    |at, _, weight| {
                        simd::store(simd, start.add(at), lanes, weight);
                        weight
                    },
                )
            };
            match sum {
                sum if vectors == 0 || (self.zero_empty_rows && sum.is_nan()) => {
                    weights(row).fill(zero)
                }
                sum => factors[row] = 1.0 / sum,
            }
        }
        factors
    }
}

#[inline(always)]
unsafe fn scale_rows<S: Simd>(simd: S, matrix: Matrix, factors: &[f32], columns: usize) {
    for (row, &factor) in factors.iter().enumerate() {
        let start = matrix.at(row, 0);
        // SAFETY: the caller vouches for the rows.
        unsafe {
            map_row(
                simd,
                start,
                start,
                columns,
                #[inline(always)]
                |x| x * factor,
            )
        };
    }
}

/// Packs one head, whose `axes` become the rows and the columns of the panels.
unsafe fn pack(
    frame: &Frame,
    operand: &Operand,
    head: [usize; 2],
    axes: [usize; 2],
    panels: &Panels,
    to: *mut f32,
) {
    let [row_stride, column_stride] = axes.map(|axis| operand.strides[axis]);
    let source = operand.row(frame, head, 0);
    for panel in 0..panels.count() {
        let (columns, to) = (panels.columns_of(panel), panels.panel(to, 0, panel));
        let first = columns.start as isize * column_stride;
        let rows = steps(panels.depth, row_stride).map(|row| row + first);
        // SAFETY: the caller's promise.
        unsafe {
            if column_stride == 1 {
                gather(source, operand.dtype, rows, 0..columns.len() as isize, to);
            } else if operand.dtype == DType::F32 && row_stride == 1 {
                let from = Matrix {
                    start: source.cast::<f32>().wrapping_offset(first),
                    stride: column_stride,
                };
                let size = Size { rows: columns.len(), lanes: panels.depth };
                simd::transpose(
                    frame.isa,
                    size,
                    |row| from.at(row, 0),
                    to.stride as usize,
                    |row| to.at(row, 0),
                );
            } else {
                gather(source, operand.dtype, rows, steps(columns.len(), column_stride), to);
            }
        }
    }
}

unsafe fn multiply(
    isa: Isa,
    left: Matrix,
    rows: usize,
    panels: &Panels,
    packed: *mut f32,
    out: Matrix,
) {
    for position in 0..panels.count() {
        let (columns, panel) = (panels.columns_of(position), panels.panel(packed, 0, position));
        let size = Size { rows, lanes: columns.len() };
        // SAFETY: the caller's promise.
        unsafe {
            gemm::multiply(
                isa,
                left,
                panels.depth,
                panel,
                size,
                &Finish::plain(out.from(0, columns.start)),
                &mut || {},
            )
        };
    }
}

unsafe fn narrow(from: *const f32, to: *mut u8, dtype: DType, count: usize) {
    // SAFETY: the caller vouches for `count` elements on each side.
    unsafe {
        let from = std::slice::from_raw_parts(from, count);
        match dtype {
            DType::F16 => {
                std::slice::from_raw_parts_mut(to.cast::<f16>(), count).convert_from_f32_slice(from)
            }
            _ => std::slice::from_raw_parts_mut(to.cast::<bf16>(), count)
                .convert_from_f32_slice(from),
        }
    }
}
