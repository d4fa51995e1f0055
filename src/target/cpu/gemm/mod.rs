//! Matrix products, convolutions and pooling, as one kernel.
//!
//! The right operand is packed into panels, once if it is a weight. A task takes a block of rows
//! and some panels; each panel stays in cache while every strip of the block passes by it.

pub mod epilogue;
mod left;
mod micro;
mod pack;
mod problem;

use std::ops::Range;
use std::sync::Arc;

pub use left::{Left, Rows};
use micro::{LONGEST_RUN, Product, Upcoming};
pub use micro::{Operation, Run, STRIP, multiply, panel_width};
pub use pack::{Packer, Panels, gather};
pub use problem::{Problem, Window};

use self::epilogue::{Corner, Epilogue};
use super::binder::Binder;
use super::finish::{Finish, Matrix};
use super::memory::{CACHED, Frame, Pages, Workspace};
use super::tile::{BLOCK, Size};
use crate::Result;
use crate::ir::Dim;
use crate::plan::{BufferId, Role};

/// The sums that go through the epilogue together.
const CHUNK: usize = 3072;

/// The least number of multiply-adds worth a task: a few microseconds.
const TASK: usize = 1 << 18;

enum Right {
    Absent,
    Weights(Arc<Pages>),
    /// Packed into the frame's shared scratch at each run.
    Varying(BufferId, Packer),
    /// Read where it lies, with this many words between rows, since too few rows would share a packed copy.
    Lying(BufferId, Packer, isize),
}

/// Consecutive runs that are summed in one go, and the rows of a panel that they meet.
struct Slab {
    runs: Range<usize>,
    depth: Range<usize>,
}

pub struct Gemm {
    pub operation: Operation,
    pub left: Left,
    right: Right,
    pub panels: Panels,
    slabs: Vec<Slab>,
    pub epilogue: Epilogue,
    split: Split,
    /// As [`Left::stream`], if the left operand is too large to be in cache and the weights are not.
    stream: Option<(isize, isize)>,
    chunk_rows: usize,
    /// Whether much of the work meets padding, and no weight would make a NaN of that.
    skips_padding: bool,
}

/// How the results are cut into tasks.
struct Split {
    matrices: usize,
    rows: usize,
    block_rows: usize,
    blocks: usize,
    /// How many groups the panels form.
    groups: usize,
    /// Whether a thread keeps to its own panels, rather than to its own rows.
    shares_rows: bool,
    /// Small matrices go several to a task.
    pieces_per_task: usize,
}

impl Split {
    fn new(matrices: usize, rows: usize, panels: &Panels, threads: usize) -> Self {
        let work = rows.max(STRIP).saturating_mul(panels.words());
        // Blocks are low so that their rows stay in cache from panel to panel, unless weights would not.
        let tallest = if panels.words() > CACHED || panels.count() == 1 { 256 } else { 96 };
        let wanted = if threads == 1 {
            1
        } else {
            (4 * threads).div_ceil(matrices).min(work.div_ceil(TASK))
        };
        let shares_rows = panels.columns > rows;
        let mut blocks = rows.div_ceil(tallest);
        if !shares_rows {
            blocks = blocks.max(wanted.min(rows / (8 * STRIP)));
        }
        let groups = wanted.div_ceil(blocks).min(panels.count());
        let blocks = blocks.max(wanted.div_ceil(groups).min(rows / STRIP));
        let block_rows = rows.div_ceil(blocks).next_multiple_of(STRIP);
        let blocks = rows.div_ceil(block_rows);
        let pieces_per_task = (TASK / work.div_ceil(blocks * groups)).max(1);
        Self { matrices, rows, block_rows, blocks, groups, shares_rows, pieces_per_task }
    }
}

impl Gemm {
    /// `weights` is the right operand, if it is packed already. No loop may be empty.
    pub fn new(problem: &Problem, weights: Option<Arc<Pages>>, binder: &Binder) -> Result<Self> {
        let (left, operation) = (Left::new(problem, binder.sizes)?, problem.operation);
        let columns = problem.loops.iter().filter(|each| each.role == Role::Column);
        let columns =
            Dim::product(columns.map(|each| &each.extent)).evaluate_extent(binder.sizes)?;
        let panels = Panels::new(binder.isa, operation, left.extent(Role::Reduced), columns);
        let right = match (weights, problem.right) {
            (Some(weights), _) => Right::Weights(weights),
            (None, Some(right)) => {
                let packer = Packer::new(binder.isa, problem, right, binder.sizes)?;
                match packer.lying_stride().filter(|_| left.extent(Role::Row) <= 2 * STRIP) {
                    Some(stride) => Right::Lying(right.access.buffer, packer, stride),
                    None => Right::Varying(right.access.buffer, packer),
                }
            }
            (None, None) => Right::Absent,
        };
        // Only sums of floats can be carried from one slab to the next.
        let slabs = match operation.sums_integers() || operation.is_window() {
            false => slabs(&left.runs, panels.depth),
            true => vec![Slab { runs: 0..left.runs.len(), depth: 0..panels.depth }],
        };
        let split =
            Split::new(left.extent(Role::Batch), left.extent(Role::Row), &panels, binder.threads);
        let lanes = panels.columns_of(0).len().next_multiple_of(BLOCK);
        let chunk_rows = CHUNK / lanes / STRIP * STRIP;
        let epilogue = Epilogue::new(problem, Size { rows: chunk_rows, lanes }, binder)?;
        let is_passed = binder.passed.contains(&problem.left.access.buffer);
        let is_long =
            |stride: isize| !is_passed && split.rows.saturating_mul(stride as usize) > CACHED;
        let stream =
            left.stream().filter(|&(_, stride)| is_long(stride) && panels.words() <= CACHED);
        let are_finite = |weights: &Pages| {
            let weights: &[f32] = bytemuck::cast_slice(weights.bytes());
            weights.iter().fold(true, |all, weight| all & weight.is_finite())
        };
        let skips_padding = operation == Operation::Floats
            && left.has_wide_padding()
            && matches!(&right, Right::Weights(weights) if are_finite(weights));
        Ok(Self {
            stream,
            chunk_rows,
            skips_padding,
            operation,
            left,
            right,
            panels,
            slabs,
            epilogue,
            split,
        })
    }

    pub fn reads_in_place(&self) -> bool {
        matches!(self.right, Right::Lying(..))
    }

    pub fn shared_bytes(&self) -> usize {
        match &self.right {
            Right::Absent | Right::Weights(_) | Right::Lying(..) => 0,
            Right::Varying(_, packer) => packer.bytes(),
        }
    }

    /// Packs the right operand, unless it is a weight.
    ///
    /// # Safety
    /// As [`Frame`] says.
    pub unsafe fn pack_right(&self, frame: &Frame, workspace: &mut Workspace) {
        if let Right::Varying(buffer, packer) = &self.right {
            // SAFETY: the shared scratch is as large as `shared_bytes` asked.
            unsafe { packer.pack(frame.pool, workspace, frame.buffers[*buffer], frame.shared) };
        }
    }

    /// # Safety
    /// As [`Frame`] says.
    pub unsafe fn run(&self, frame: &Frame, workspace: &mut Workspace) {
        // SAFETY: the caller's promise.
        unsafe { self.pack_right(frame, workspace) };
        let Split { matrices, rows, block_rows, blocks, groups, shares_rows, pieces_per_task } =
            self.split;
        let (pieces, panels) = (matrices * blocks * groups, self.panels.count());
        frame.pool.run(pieces.div_ceil(pieces_per_task), workspace, &|task, workspace| {
            for piece in task * pieces_per_task..pieces.min((task + 1) * pieces_per_task) {
                let (batch, piece) = (piece / (blocks * groups), piece % (blocks * groups));
                let (block, group) = if shares_rows {
                    (piece % blocks, piece / blocks)
                } else {
                    (piece / groups, piece % groups)
                };
                let range = block * block_rows..rows.min((block + 1) * block_rows);
                let panels = panels * group / groups..panels * (group + 1) / groups;
                // SAFETY: the caller's promise; each block of results belongs to one task.
                unsafe { self.run_block(frame, workspace, batch, range, panels) };
            }
        });
    }

    /// # Safety
    /// As [`Frame`] says. There is one matrix, whose right operand does not vary, and no other thread
    /// works on these rows.
    pub unsafe fn run_rows(&self, frame: &Frame, workspace: &mut Workspace, rows: Range<usize>) {
        for first in rows.clone().step_by(self.split.block_rows) {
            let (block, panels) =
                (first..rows.end.min(first + self.split.block_rows), 0..self.panels.count());
            // SAFETY: the caller's promise.
            unsafe { self.run_block(frame, workspace, 0, block, panels) };
        }
    }

    pub fn panel(&self, frame: &Frame, matrix: usize, panel: usize) -> Matrix {
        let packed = match &self.right {
            Right::Weights(weights) => weights.as_ptr::<f32>().cast_mut(),
            Right::Absent | Right::Varying(..) => frame.shared.cast(),
            &Right::Lying(buffer, ref packer, stride) => {
                return Matrix {
                    start: frame.element(buffer, packer.start_of(matrix, panel)),
                    stride,
                };
            }
        };
        self.panels.panel(packed, matrix, panel)
    }

    unsafe fn run_block(
        &self,
        frame: &Frame,
        workspace: &mut Workspace,
        batch: usize,
        range: Range<usize>,
        panels: Range<usize>,
    ) {
        let Workspace { counters, rows, .. } = workspace;
        // SAFETY: the caller's promise.
        unsafe {
            self.left.locate(frame, counters, batch, range.clone(), rows);
            for panel in panels {
                let columns = self.panels.columns_of(panel);
                let corner = Corner { batch, row: range.start, column: columns.start };
                let size = Size { rows: range.len(), lanes: columns.len() };
                let panel = self.panel(frame, batch, panel);
                self.multiply(frame, workspace, panel, corner, size);
            }
        }
    }

    /// Asks early for the part of the left operand that later strips need.
    #[inline]
    fn fetch_ahead(&self, product: &mut Product, corner: Corner) {
        let Some((offset, stride)) = self.stream else { return };
        let start = product.rows[0].wrapping_offset(offset);
        if self.operation.is_window() {
            Matrix { start: start.cast_mut(), stride }
                .from(0, corner.column)
                .prefetch(product.size);
        } else if corner.column == 0 {
            product.upcoming = Upcoming::words(start, STRIP * stride as usize, self.panels.depth);
        }
    }

    /// Multiplies the located rows by one panel, and finishes the results.
    unsafe fn multiply(
        &self,
        frame: &Frame,
        workspace: &mut Workspace,
        panel: Matrix,
        corner: Corner,
        size: Size,
    ) {
        let Workspace { registers, counters, sums, rows, .. } = workspace;
        // Unless partial sums wait for the next slab, each chunk takes the place of the one before.
        let is_one_slab = self.slabs.len() == 1;
        let stride = size.lanes.next_multiple_of(BLOCK);
        let room = Epilogue::room(if is_one_slab { self.chunk_rows } else { size.rows }, stride);
        let sums = Matrix { start: sums.reserve(room), stride: stride as isize };
        let whole = self.epilogue.finish(frame, counters, corner, sums);
        let streams = self.epilogue.streams(frame, counters, corner);
        for slab in &self.slabs {
            let is_last = slab.depth.end == self.panels.depth;
            let mut finish = Finish { bounds: whole.bounds.filter(|_| is_last), ..whole };
            if slab.depth.start > 0 {
                finish.addends = [Some(whole.out), None];
            }
            let (runs, panel) =
                (&self.left.runs[slab.runs.clone()], panel.from(slab.depth.start, 0));
            for first in (0..size.rows).step_by(self.chunk_rows) {
                let chunk = Size { rows: self.chunk_rows.min(size.rows - first), ..size };
                let mut finish = finish.from(first, 0);
                if is_one_slab && !self.epilogue.is_direct() {
                    finish.out = sums;
                }
                for row in (0..chunk.rows).step_by(STRIP) {
                    let strip = (first + row) / STRIP;
                    let (starts, padding) = rows.strip(strip, &slab.runs);
                    let mut product = Product {
                        rows: starts,
                        channel: if self.operation.is_window() { corner.column } else { 0 },
                        runs,
                        is_scattered: runs.len() == slab.depth.len(),
                        is_alone: self.split.rows <= 2,
                        padding,
                        skips_padding: self.skips_padding,
                        panel,
                        upcoming: Upcoming::after(
                            panel,
                            slab.depth.len(),
                            strip,
                            size.rows.div_ceil(STRIP),
                        ),
                        size: Size { rows: STRIP.min(chunk.rows - row), ..size },
                        finish: &finish,
                        first_row: row,
                    };
                    self.fetch_ahead(&mut product, corner);
                    if is_last {
                        streams.prefetch(first + row, product.size);
                    }
                    // SAFETY: the caller's promise.
                    unsafe { product.compute(frame.isa, self.operation) };
                }
                if is_last {
                    let corner = Corner { row: corner.row + first, ..corner };
                    // SAFETY: the caller's promise.
                    unsafe {
                        self.epilogue
                            .complete(frame, registers, counters, corner, chunk, finish.out)
                    };
                }
            }
        }
    }
}

/// Groups runs so that a slab of a panel fits in the second-level cache with room to spare.
fn slabs(runs: &[Run], depth: usize) -> Vec<Slab> {
    let deepest = depth.div_ceil(depth.div_ceil(LONGEST_RUN));
    let mut slabs = vec![Slab { runs: 0..0, depth: 0..0 }];
    for (position, run) in runs.iter().enumerate() {
        let last = slabs.len() - 1;
        let end = slabs[last].depth.end;
        if slabs[last].depth.len() + run.length / 2 > deepest {
            slabs.push(Slab { runs: position..position + 1, depth: end..end + run.length });
        } else {
            (slabs[last].runs.end, slabs[last].depth.end) = (position + 1, end + run.length);
        }
    }
    slabs
}
