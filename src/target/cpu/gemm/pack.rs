//! Lays the right operand out in panels, in the order in which the micro-kernel reads it.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::micro::{Operation, panel_width};
use super::problem::Problem;
use crate::ir::Sizes;
use crate::plan::{Affine, Load, Role};
use crate::target::cpu::finish::Matrix;
use crate::target::cpu::memory::{Address, Workspace};
use crate::target::cpu::nest::Nest;
use crate::target::cpu::pool::{Pool, part};
use crate::target::cpu::simd::{self, Isa, dispatch};
use crate::target::cpu::tile::Size;
use crate::tensor::{bf16, f16};
use crate::{DType, Result, Tensor};

/// The shape of packed matrices. Each is a row of panels, and each panel is row-major.
#[derive(Clone, Copy)]
pub struct Panels {
    /// The rows of a panel.
    pub depth: usize,
    pub columns: usize,
    /// The columns in each panel but the last.
    pub width: usize,
    /// The last panel is padded with zeros to a multiple of this.
    pub lanes: usize,
    /// How many columns share a word.
    pub per_word: usize,
}

impl Panels {
    pub fn new(isa: Isa, operation: Operation, depth: usize, columns: usize) -> Self {
        let depth = depth.div_ceil(operation.values_per_word())
            + usize::from(operation == Operation::Bytes);
        Self {
            depth,
            columns,
            width: panel_width(isa),
            lanes: isa.lanes(),
            per_word: 4 / operation.weight_bytes(),
        }
    }

    pub fn count(&self) -> usize {
        self.columns.div_ceil(self.width)
    }

    /// The words in one matrix.
    pub fn words(&self) -> usize {
        self.depth.saturating_mul(self.columns.next_multiple_of(self.lanes) / self.per_word)
    }

    pub fn columns_of(&self, panel: usize) -> Range<usize> {
        panel * self.width..self.columns.min((panel + 1) * self.width)
    }

    pub fn panel(&self, packed: *mut f32, matrix: usize, panel: usize) -> Matrix {
        // A shift, as a division would show in the shortest kernels.
        let words = |columns: usize| columns >> (self.per_word / 2);
        let start = matrix * self.words() + words(panel * self.width) * self.depth;
        let stride = words(self.columns_of(panel).len().next_multiple_of(self.lanes));
        Matrix { start: packed.wrapping_add(start), stride: stride as isize }
    }
}

/// Copies the floats at `row + column`, for all pairs, to a matrix whose other columns become zero.
///
/// # Safety
/// Those positions are readable, and `to` has room for the rows.
pub unsafe fn gather(
    source: *const u8,
    dtype: DType,
    rows: impl Iterator<Item = isize>,
    columns: impl ExactSizeIterator<Item = isize> + Clone,
    to: Matrix,
) {
    for (position, row) in rows.enumerate() {
        // SAFETY: the caller's promise.
        unsafe {
            let to = std::slice::from_raw_parts_mut(to.at(position, 0), to.stride as usize);
            to[columns.len()..].fill(0.0);
            let pairs = to.iter_mut().zip(columns.clone().map(|column| row + column));
            match dtype {
                DType::F16 => {
                    pairs.for_each(|(to, at)| *to = (*source.cast::<f16>().offset(at)).to_f32())
                }
                DType::BF16 => {
                    pairs.for_each(|(to, at)| *to = (*source.cast::<bf16>().offset(at)).to_f32())
                }
                _ => pairs.for_each(|(to, at)| *to = *source.cast::<f32>().offset(at)),
            }
        }
    }
}

/// Where each element of a right operand lies.
#[derive(Clone)]
pub struct Packer {
    pub panels: Panels,
    isa: Isa,
    operation: Operation,
    dtype: DType,
    matrices: Vec<isize>,
    rows: Vec<isize>,
    columns: Vec<isize>,
    /// If each column is a contiguous run of f32 values in some order, the row that each belongs to.
    transposed_rows: Option<Vec<usize>>,
}

impl Packer {
    pub fn new(isa: Isa, problem: &Problem, right: &Load, sizes: &Sizes) -> Result<Self> {
        let (loops, strides): (Vec<_>, _) = problem.right_layout().into_iter().unzip();
        let at = Affine { offset: right.access.at.offset.clone(), strides };
        let nest = Nest::new(&loops, &[&at], sizes)?;
        let index = nest.index(&at, sizes)?;
        let [mut matrices, rows, columns] = [Role::Batch, Role::Reduced, Role::Column]
            .map(|role| nest.offsets(nest.loops_of(role), &index));
        matrices.iter_mut().for_each(|start| *start += index.offset);
        let (operation, dtype) = (problem.operation, right.fill.dtype());
        let panels = Panels::new(isa, operation, rows.len(), columns.len());
        let transposed_rows = inverse(&rows).filter(|_| dtype == DType::F32);
        Ok(Self { panels, isa, operation, dtype, matrices, rows, columns, transposed_rows })
    }

    /// The words between rows, if the micro-kernel can read panels where they lie.
    pub fn lying_stride(&self) -> Option<isize> {
        let stride = self.rows.get(1).map_or(0, |second| second - self.rows[0]);
        let lies_well = self.operation == Operation::Floats
            && is_contiguous(&self.columns)
            && self.columns.len().is_multiple_of(self.panels.lanes)
            && stride > 0
            && self.rows.windows(2).all(|pair| pair[1] - pair[0] == stride);
        lies_well.then_some(stride)
    }

    /// The position of a panel's first element in the operand's buffer.
    pub fn start_of(&self, matrix: usize, panel: usize) -> isize {
        self.matrices[matrix] + self.rows[0] + self.columns[panel * self.panels.width]
    }

    pub fn bytes(&self) -> usize {
        self.panels.words().saturating_mul(self.matrices.len()).saturating_mul(4)
    }

    /// # Safety
    /// `source` is the operand's buffer, and `packed` has room for [`Packer::bytes`].
    pub unsafe fn pack(
        &self,
        pool: &Pool,
        workspace: &mut Workspace,
        source: Address,
        packed: Address,
    ) {
        let all = 0..self.panels.count() * self.matrices.len();
        // SAFETY: the caller's promise.
        unsafe { self.pack_some(pool, workspace, [source, packed], all) }
    }

    /// As [`Packer::pack`], but frees the source along the way, so that the two never both exist whole.
    ///
    /// # Safety
    /// As there.
    pub unsafe fn consume(&self, pool: &Pool, mut source: Tensor, packed: Address) {
        const ROUNDS: usize = 16;
        let (workspace, panels) = (&mut Workspace::default(), self.panels);
        let bytes = |element: isize| element.max(0) as usize * self.dtype.size();
        let least = |offsets: &[isize]| offsets.iter().copied().min().unwrap_or(isize::MAX / 16);
        let is_row_major = self.matrices.len() == 1
            && is_contiguous(&self.columns)
            && self.rows.windows(2).all(|pair| pair[1] - pair[0] >= self.columns.len() as isize);
        for round in 0..ROUNDS {
            let some = part(panels.count() * self.matrices.len(), 1, round, ROUNDS);
            let addresses = [Address(source.bytes().as_ptr().cast_mut()), packed];
            // SAFETY: the caller's promise.
            unsafe { self.pack_some(pool, workspace, addresses, some.clone()) };
            let (matrix, column) =
                (some.end / panels.count(), some.end % panels.count() * panels.width);
            let Some(&start) = self.matrices.get(matrix) else { return };
            let next = start + least(&self.columns[column..]);
            let later = least(&self.matrices[matrix + 1..]) + least(&self.columns);
            source.discard(0..bytes(next.min(later) + least(&self.rows)));
            if is_row_major && bytes(column as isize) >= 8 << 10 {
                for row in &self.rows {
                    source.discard(bytes(start + self.columns[0] + row)..bytes(next + row));
                }
            }
        }
    }

    /// `panels` counts through those of all matrices.
    unsafe fn pack_some(
        &self,
        pool: &Pool,
        workspace: &mut Workspace,
        [source, packed]: [Address; 2],
        panels: Range<usize>,
    ) {
        /// The least number of words worth a task.
        const TASK: usize = 8192;
        let count = self.panels.count();
        let per_task = TASK.div_ceil(self.panels.depth * self.panels.width);
        pool.run(panels.len().div_ceil(per_task), workspace, &|task, _| {
            for position in panels.clone().skip(task * per_task).take(per_task) {
                let (matrix, panel) = (position / count, position % count);
                // SAFETY: the caller's promise; each panel belongs to one task.
                unsafe {
                    self.pack_panel(
                        source,
                        matrix,
                        panel,
                        self.panels.panel(packed.cast(), matrix, panel),
                    )
                };
            }
        });
    }

    /// # Safety
    /// `source` is the operand's buffer, and `to` has the shape of the panel.
    pub unsafe fn pack_panel(&self, source: Address, matrix: usize, panel: usize, to: Matrix) {
        let source = source.0.wrapping_offset(self.matrices[matrix] * self.dtype.size() as isize);
        let columns = &self.columns[self.panels.columns_of(panel)];
        let rows = self.rows.iter().copied();
        // SAFETY: the caller's promise.
        unsafe {
            if !self.dtype.is_float() {
                dispatch!(self.isa, _simd => self.pack_integers(source, columns, to));
            } else if self.panels.per_word == 2 {
                self.pack_halves(source.cast(), columns, to);
            } else if let Some(order) = &self.transposed_rows {
                let from = |column: usize| {
                    source.cast::<f32>().wrapping_offset(columns[column]).cast_const()
                };
                let size = Size { rows: columns.len(), lanes: order.len() };
                simd::transpose(self.isa, size, from, to.stride as usize, |at| to.at(order[at], 0));
            } else if self.dtype == DType::F32 && is_contiguous(columns) {
                let first = source.cast::<f32>().wrapping_offset(columns[0]);
                dispatch!(self.isa, simd => self.copy_rows(simd, first, columns.len(), to));
            } else {
                gather(source, self.dtype, rows, columns.iter().copied(), to);
            }
        }
    }

    #[inline(always)]
    unsafe fn copy_rows<S: Simd>(&self, simd: S, first: *mut f32, columns: usize, to: Matrix) {
        // Rows lie too far apart for the processor to foresee.
        let later = self.rows.iter().skip(16).chain(&self.rows);
        for (position, (&row, &later)) in self.rows.iter().zip(later).enumerate() {
            Matrix { start: first.wrapping_offset(later), stride: 0 }
                .prefetch(Size { rows: 1, lanes: columns });
            for lane in (0..to.stride as usize).step_by(S::f32s::LEN) {
                let from = first.wrapping_offset(row).wrapping_add(lane);
                // SAFETY: the caller's promise.
                unsafe {
                    let words = simd::load(simd, from, columns.saturating_sub(lane));
                    simd::store(simd, to.at(position, lane), to.stride as usize - lane, words);
                }
            }
        }
    }

    unsafe fn pack_halves(&self, source: *const u16, columns: &[isize], to: Matrix) {
        let are_neighbours = is_contiguous(columns);
        for (position, row) in self.rows.iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe {
                let to = std::slice::from_raw_parts_mut(
                    to.at(position, 0).cast(),
                    2 * to.stride as usize,
                );
                let (to, padding) = to.split_at_mut(columns.len());
                padding.fill(0);
                match are_neighbours {
                    true => source.offset(row + columns[0]).copy_to(to.as_mut_ptr(), to.len()),
                    false => to
                        .iter_mut()
                        .zip(columns)
                        .for_each(|(to, at)| *to = *source.offset(row + at)),
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn pack_integers(&self, source: *const u8, columns: &[isize], to: Matrix) {
        let (per_word, sign) =
            (self.operation.values_per_word(), if self.dtype == DType::I8 { 128 } else { 0 });
        let (bits, has_offsets) = (32 / per_word, self.operation == Operation::Bytes);
        // SAFETY: the caller's promise.
        let words = unsafe {
            std::slice::from_raw_parts_mut(
                to.start.cast::<i32>(),
                self.panels.depth * to.stride as usize,
            )
        };
        let are_neighbours = is_contiguous(columns);
        words.fill(0);
        let (offsets, words) = words.split_at_mut(usize::from(has_offsets) * to.stride as usize);
        for (position, row) in self.rows.iter().enumerate() {
            let (words, shift) = (
                &mut words[position / per_word * to.stride as usize..],
                position % per_word * bits,
            );
            let add = |(word, &byte): (&mut i32, &u8)| {
                let value = (i32::from(byte) ^ sign) - sign;
                *word |= (value & ((1 << bits) - 1)) << shift;
            };
            // SAFETY: the caller's promise.
            unsafe {
                if are_neighbours {
                    let bytes =
                        std::slice::from_raw_parts(source.offset(row + columns[0]), columns.len());
                    words.iter_mut().zip(bytes).for_each(add);
                } else {
                    let bytes = columns.iter().map(|column| &*source.offset(row + column));
                    words.iter_mut().zip(bytes).for_each(add);
                }
            }
        }
        for words in words.chunks(to.stride as usize) {
            for (offset, word) in offsets.iter_mut().zip(words) {
                let sum: i32 = [0, 8, 16, 24].iter().map(|shift| word << shift >> 24).sum();
                *offset = offset.wrapping_sub(128 * sum);
            }
        }
    }
}

fn is_contiguous(offsets: &[isize]) -> bool {
    offsets.windows(2).all(|pair| pair[1] == pair[0] + 1)
}

/// If the offsets are `0..n` in some order, the position of each.
fn inverse(offsets: &[isize]) -> Option<Vec<usize>> {
    let mut positions = vec![usize::MAX; offsets.len()];
    for (position, &offset) in offsets.iter().enumerate() {
        *positions.get_mut(offset as usize).filter(|slot| **slot == usize::MAX)? = position;
    }
    Some(positions)
}
