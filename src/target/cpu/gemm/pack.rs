//! Lays the right operand out in panels, in the order in which the micro-kernel reads it.

use std::ops::Range;

use super::micro::panel_width;
use crate::DType;
use crate::Result;
use crate::ir::Sizes;
use crate::plan::{Load, Loop, Role};
use crate::target::cpu::epilogue::Matrix;
use crate::target::cpu::memory::{Address, Workspace};
use crate::target::cpu::nest::Nest;
use crate::target::cpu::pool::Pool;
use crate::target::cpu::simd::Isa;
use crate::tensor::{bf16, f16};

/// The shape of packed matrices. Each is a row of panels, and each panel is row-major.
#[derive(Clone, Copy)]
pub struct Panels {
    pub depth: usize,
    pub columns: usize,
    /// The columns in each panel but the last.
    pub width: usize,
    /// The last panel is padded with zeros to a multiple of this.
    pub lanes: usize,
}

impl Panels {
    pub fn new(isa: Isa, depth: usize, columns: usize) -> Self {
        Self { depth, columns, width: panel_width(isa), lanes: isa.lanes() }
    }

    pub fn count(&self) -> usize {
        self.columns.div_ceil(self.width)
    }

    /// The values in one matrix.
    pub fn values(&self) -> usize {
        self.depth.saturating_mul(self.columns.next_multiple_of(self.lanes))
    }

    pub fn columns_of(&self, panel: usize) -> Range<usize> {
        panel * self.width..self.columns.min((panel + 1) * self.width)
    }

    pub fn panel(&self, packed: *mut f32, matrix: usize, panel: usize) -> Matrix {
        let start = packed.wrapping_add(matrix * self.values() + panel * self.width * self.depth);
        Matrix { start, stride: self.columns_of(panel).len().next_multiple_of(self.lanes) as isize }
    }
}

/// Calls `$body` with `$read` bound to a function that reads a float at a position as f32.
macro_rules! with_reader {
    ($dtype:expr, $source:expr, $read:ident => $body:expr) => {
        match $dtype {
            DType::F16 => {
                let $read = |at: isize| (*$source.cast::<f16>().wrapping_offset(at)).to_f32();
                $body
            }
            DType::BF16 => {
                let $read = |at: isize| (*$source.cast::<bf16>().wrapping_offset(at)).to_f32();
                $body
            }
            _ => {
                let $read = |at: isize| *$source.cast::<f32>().wrapping_offset(at);
                $body
            }
        }
    };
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
    // SAFETY: the caller's promise.
    unsafe {
        with_reader!(dtype, source, read => for (position, row) in rows.enumerate() {
            let to = std::slice::from_raw_parts_mut(to.at(position, 0), to.stride as usize);
            to.iter_mut().zip(columns.clone()).for_each(|(to, column)| *to = read(row + column));
            to[columns.len()..].fill(0.0);
        })
    }
}

/// Where each element of a right operand lies.
pub struct Packer {
    pub panels: Panels,
    dtype: DType,
    matrices: Vec<isize>,
    rows: Vec<isize>,
    columns: Vec<isize>,
}

impl Packer {
    pub fn new(isa: Isa, loops: &[Loop], right: &Load, sizes: &Sizes) -> Result<Self> {
        let loops: Vec<_> = loops
            .iter()
            .map(|each| {
                if each.role == Role::Row {
                    Loop { extent: 1.into(), ..*each }
                } else {
                    each.clone()
                }
            })
            .collect();
        let nest = Nest::new(&loops, &[&right.access.at], sizes)?;
        let index = nest.index(&right.access.at, sizes)?;
        let [mut matrices, rows, columns] = [Role::Batch, Role::Reduced, Role::Column]
            .map(|role| nest.offsets(nest.loops_of(role), &index));
        matrices.iter_mut().for_each(|start| *start += index.offset);
        let panels = Panels::new(isa, rows.len(), columns.len());
        Ok(Self { panels, dtype: right.fill.dtype(), matrices, rows, columns })
    }

    pub fn bytes(&self) -> usize {
        self.panels.values().saturating_mul(self.matrices.len()).saturating_mul(4)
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
        /// The least number of values worth a task.
        const TASK: usize = 8192;
        let (count, total) = (self.panels.count(), self.panels.count() * self.matrices.len());
        let per_task = TASK.div_ceil(self.panels.depth.max(1) * self.panels.width);
        pool.run(total.div_ceil(per_task), workspace, &|task, _| {
            for position in task * per_task..total.min((task + 1) * per_task) {
                let (matrix, panel) = (position / count, position % count);
                let rows = self.rows.iter().map(|row| self.matrices[matrix] + row);
                let columns = self.columns[self.panels.columns_of(panel)].iter().copied();
                let to = self.panels.panel(packed.cast(), matrix, panel);
                // SAFETY: the caller's promise; each panel belongs to one task.
                unsafe { gather(source.cast(), self.dtype, rows, columns, to) };
            }
        });
    }
}
