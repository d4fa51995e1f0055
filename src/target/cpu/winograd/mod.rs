//! Convolution by Winograd's method, which needs up to four times fewer products.
//!
//! A task transforms a rectangle of input tiles, multiplies them by the transformed weights of each
//! point, and transforms the sums back. The method mixes the values of a tile, so if a result is not
//! finite, or is drowned by a neighbour, the whole convolution is done again directly.

mod block;
mod filters;
mod transform;

use std::ops::Range;
use std::sync::Arc;

use block::Block;
pub use filters::Scheme;

use super::binder::Binder;
use super::finish::{Finish, Matrix};
use super::gemm::epilogue::Epilogue;
use super::gemm::{Gemm, Panels, Problem, multiply};
use super::memory::{CACHED, Frame, Pages, Workspace};
use super::nest::{Index, Nest, evaluate};
use super::pool::part;
use super::tile::{BLOCK, Size};
use crate::Result;
use crate::plan::{Affine, BufferId, Role};

/// So few threads lose less by each transforming the same inputs than by passing them on.
const FEW_THREADS: usize = 2;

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

/// How threads share the work.
enum Sharing {
    /// A task takes a rectangle through all the stages, for one of so many groups of panels.
    Rectangles { groups: usize },
    /// With too few rectangles, the stages take turns: the products are shared by point, and the
    /// transforms by tile.
    Stages,
}

pub struct Winograd {
    scheme: Scheme,
    weights: Arc<Pages>,
    panels: Panels,
    buffer: BufferId,
    /// The loops outside the axes, and where each of their images starts.
    images: (Nest, Index),
    extents: [Extent; 2],
    sharing: Sharing,
    /// Between the rows of transformed inputs, and of products. Both have one for each tile and point.
    strides: [usize; 2],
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
        let sharing = match blocks {
            _ if blocks >= 2 * binder.threads => Sharing::Rectangles { groups: 1 },
            _ if binder.threads > FEW_THREADS && 4 * blocks < 3 * binder.threads => {
                extents
                    .iter_mut()
                    .zip(scheme.axes)
                    .for_each(|(extent, axis)| extent.block = axis.group());
                Sharing::Stages
            }
            _ => Sharing::Rectangles { groups: binder.threads.min(panels.count()) },
        };
        // Padded so that points fall in different cache sets.
        let strides = [
            scheme.depth() - scheme.channels + scheme.channels.next_multiple_of(BLOCK),
            panels.width.min(panels.columns),
        ]
        .map(|length| length.next_multiple_of(BLOCK) | BLOCK);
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
            sharing,
            strides,
            zeros: vec![0.0; scheme.channels],
            epilogue,
            direct,
        })
    }

    fn blocks(&self) -> usize {
        self.images.0.extent(Role::Row) * self.extents[0].blocks() * self.extents[1].blocks()
    }

    fn block<'a>(&'a self, frame: &'a Frame, position: usize) -> Block<'a> {
        let [down, across] = &self.extents;
        let (band, column) = (position / across.blocks(), position % across.blocks());
        let outputs = [down.outputs_of(band % down.blocks()), across.outputs_of(column)];
        Block { kernel: self, frame, image: band / down.blocks(), outputs }
    }

    /// The tiles in a whole group, which is a rectangle of [`Sharing::Stages`].
    fn interleaved(&self) -> usize {
        self.scheme.axes[0].dilation * self.scheme.axes[1].dilation
    }

    pub fn shared_bytes(&self) -> usize {
        let rows = match self.sharing {
            Sharing::Rectangles { .. } => 0,
            Sharing::Stages => self.blocks() * self.interleaved() * self.scheme.points(),
        };
        let words = rows * (self.strides[0] + self.panels.count() * self.strides[1]);
        self.direct.shared_bytes().max(4 * words)
    }

    /// # Safety
    /// As [`Frame`] says.
    pub unsafe fn run(&self, frame: &Frame, workspace: &mut Workspace) {
        let (blocks, panels) = (self.blocks(), self.panels.count());
        let Sharing::Rectangles { groups } = self.sharing else {
            // SAFETY: the caller's promise.
            return unsafe { self.run_stages(frame, workspace) };
        };
        frame.pool.run(blocks * groups, workspace, &|task, workspace| {
            let panels = part(panels, 1, task / blocks, groups);
            // SAFETY: the caller's promise; each block of results belongs to one task.
            unsafe { self.block(frame, task % blocks).convolve(workspace, panels) };
        });
    }

    unsafe fn run_stages(&self, frame: &Frame, workspace: &mut Workspace) {
        let (blocks, panels, points) = (self.blocks(), self.panels.count(), self.scheme.points());
        let (tiles, block_rows) = (blocks * self.interleaved(), self.interleaved() * points);
        let inputs = || Matrix { start: frame.shared.cast(), stride: self.strides[0] as isize };
        let products = |panel: usize| {
            let start = inputs().at(tiles * points, 0);
            Matrix { start, stride: self.strides[1] as isize }.from(panel * tiles * points, 0)
        };
        // SAFETY: the caller's promise. The shared scratch is as large as `shared_bytes` asked, and
        // each task writes its own rows. A group at an edge may lack tiles, whose products nobody reads.
        unsafe {
            frame.pool.run(blocks, workspace, &|block, workspace| {
                self.block(frame, block).transform(workspace, inputs().from(block * block_rows, 0));
            });
            frame.pool.run(points * panels, workspace, &|task, _| {
                let (point, panel) = (task / panels, task % panels);
                self.multiply(
                    frame,
                    [inputs(), products(panel)],
                    tiles,
                    [point, panel],
                    &mut || {},
                );
            });
            frame.pool.run(blocks * panels, workspace, &|task, workspace| {
                let (block, panel) = (task / panels, task % panels);
                let products = products(panel).from(block * block_rows, 0);
                self.block(frame, block).finish(workspace, products, panel);
            });
        }
    }

    /// Takes the inputs of some tiles at one point to their products with one panel.
    unsafe fn multiply(
        &self,
        frame: &Frame,
        matrices: [Matrix; 2],
        tiles: usize,
        [point, panel]: [usize; 2],
        meanwhile: &mut dyn FnMut(),
    ) {
        let (points, depth) = (self.scheme.points(), self.scheme.depth());
        let [left, out] = matrices.map(|matrix| matrix.from(point, 0).every(points));
        let weights = self.panels.panel(self.weights.as_ptr::<f32>().cast_mut(), 0, panel);
        let (size, weights) =
            (Size { rows: tiles, lanes: weights.stride as usize }, weights.from(point * depth, 0));
        // SAFETY: the caller vouches for the rows.
        unsafe { multiply(frame.isa, left, depth, weights, size, &Finish::plain(out), meanwhile) };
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
