//! Convolution by Winograd's method, which needs up to four times fewer products.
//!
//! A task transforms a rectangle of input tiles, multiplies them by the transformed weights of each
//! point, and transforms the sums back. The method mixes the values of a tile, so if any result is
//! not finite the whole convolution is done again directly: NaN and infinity appear only where they belong.

mod block;
mod filters;
mod transform;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use block::Block;
pub use filters::{Scheme, TRANSFORM_COST};

use super::epilogue::Epilogue;
use super::gemm::{Gemm, Panels, Problem};
use super::memory::{CACHED, Frame, Pages, Workspace};
use super::nest::{Index, Nest, evaluate};

use super::step::Binder;
use super::tile::Size;
use crate::Result;
use crate::plan::{Affine, BufferId, Role};

/// One axis of the image at the sizes of a run.
struct Extent {
    outputs: usize,
    /// The outputs in a task's rectangle: whole groups of tiles.
    block: usize,
    /// Between neighbouring inputs.
    stride: isize,
    /// The inputs that exist, counted from the one that the first tap of the first output reads.
    inputs: Range<isize>,
}

pub struct Winograd {
    scheme: Scheme,
    weights: Arc<Pages>,
    panels: Panels,
    buffer: BufferId,
    /// The loops outside the axes, and where each of their images starts.
    images: (Nest, Index),
    extents: [Extent; 2],
    /// How many groups the panels form.
    groups: usize,
    /// The channels of a place in the padding.
    zeros: Vec<f32>,
    epilogue: Epilogue,
    pub direct: Gemm,
}

impl Winograd {
    pub fn new(
        problem: &Problem,
        scheme: Scheme,
        weights: Arc<Pages>,
        binder: &Binder,
    ) -> Result<Self> {
        let (region, left, sizes) = (problem.region, problem.left, binder.sizes);
        let direct = Gemm::new(problem, None, binder)?;
        let panels = scheme.panels(direct.panels);
        let rank = region.loops_of(Role::Reduced).len() - 1;
        let outer = region.loops_of(Role::Row).end - rank;
        let at = Affine {
            offset: left.access.at.offset.clone(),
            strides: left.access.at.strides[..outer].to_vec(),
        };
        let images = Nest::new(&region.loops[..outer], &[&at], sizes)?;
        let start = images.index(&at, sizes)?;

        let mut extents = [0, 1].map(|_| Extent { outputs: 1, block: 1, stride: 0, inputs: 0..1 });
        for (position, (extent, axis)) in
            (outer..).zip(extents.iter_mut().zip(scheme.axes).skip(2 - rank))
        {
            extent.outputs = region.loops[position].extent.evaluate_extent(sizes)?;
            extent.stride = evaluate(&left.access.at.strides[position], sizes)?;
            extent.inputs = 0..(extent.outputs + (axis.taps - 1) * axis.dilation) as isize;
            for guard in left.guards.iter().filter(|guard| guard.index.depends_on(position)) {
                let (first, bound) =
                    (evaluate(&guard.index.offset, sizes)?, evaluate(&guard.bound, sizes)?);
                extent.inputs =
                    extent.inputs.start.max(-first)..extent.inputs.end.min(bound - first);
            }
        }

        // Tiles and sums share the second-level cache with the weights. Weights that are too large
        // to stay there are read again for each rectangle, so rectangles then grow.
        let tile_words = scheme.points() * (scheme.depth() + panels.width.min(panels.columns));
        let mut tiles = match panels.words() <= CACHED * 5 / 4 {
            true => (CACHED / 2 / tile_words).clamp(18, 48),
            false => (CACHED * 5 / 4 / tile_words).clamp(32, 64),
        };
        tiles = tiles.div_ceil(scheme.axes[0].dilation * scheme.axes[1].dilation);
        for (extent, axis) in extents.iter_mut().zip(scheme.axes).rev() {
            let groups = extent.outputs.div_ceil(axis.group());
            let per_block = groups.div_ceil(groups.div_ceil(tiles));
            (extent.block, tiles) = (per_block * axis.group(), (tiles / per_block).max(1));
        }
        let blocks =
            images.extent(Role::Row) * extents.iter().map(Extent::blocks).product::<usize>();
        let groups =
            if blocks >= 2 * binder.threads { 1 } else { binder.threads.min(panels.count()) };
        let lanes = panels.columns_of(0).len();
        let epilogue = Epilogue::new(problem, Size { rows: 2048 / lanes, lanes }, binder)?;
        let (buffer, images) = (left.access.buffer, (images, start));
        Ok(Self {
            scheme,
            weights,
            panels,
            buffer,
            images,
            extents,
            groups,
            zeros: vec![0.0; scheme.channels],
            epilogue,
            direct,
        })
    }

    /// # Safety
    /// As [`Frame`] says.
    pub unsafe fn run(&self, frame: &Frame, workspace: &mut Workspace) {
        let [down, across] = &self.extents;
        let blocks = self.images.0.extent(Role::Row) * down.blocks() * across.blocks();
        let is_finite = AtomicBool::new(true);
        frame.pool.run(blocks * self.groups, workspace, &|task, workspace| {
            let (group, block) = (task / blocks, task % blocks);
            let (band, column) = (block / across.blocks(), block % across.blocks());
            let outputs = [down.outputs_of(band % down.blocks()), across.outputs_of(column)];
            let block = Block { kernel: self, frame, image: band / down.blocks(), outputs };
            let panels = self.panels.count() * group / self.groups
                ..self.panels.count() * (group + 1) / self.groups;
            // SAFETY: the caller's promise; each block of results belongs to one task.
            if !unsafe { block.convolve(workspace, panels) } {
                is_finite.store(false, Relaxed);
            }
        });
        if !is_finite.into_inner() {
            // SAFETY: the caller's promise.
            unsafe { self.direct.run(frame, workspace) };
        }
    }
}

impl Extent {
    fn blocks(&self) -> usize {
        self.outputs.div_ceil(self.block)
    }

    fn outputs_of(&self, block: usize) -> Range<usize> {
        block * self.block..self.outputs.min((block + 1) * self.block)
    }
}
