//! Convolution by Winograd's method, which needs up to four times fewer products.
//!
//! A task transforms a rectangle of input tiles, multiplies them by the transformed weights of each
//! point, and transforms the sums back. The method mixes the values of a tile, so if any result is
//! not finite the whole convolution is done again directly: NaN and infinity appear only where they belong.

mod filters;
mod transform;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use fearless_simd::prelude::*;
pub use filters::Scheme;

use super::epilogue::{Corner, Epilogue, Finish, Matrix};
use super::gemm::{Gemm, Panels, Problem, multiply};
use super::memory::{Frame, Pages, Workspace};
use super::nest::{Index, Nest, evaluate};
use super::simd::{self, dispatch};
use super::step::Binder;
use super::tile::{BLOCK, Size};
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
        let mut tiles = match panels.words() <= 160 << 10 {
            true => ((64 << 10) / tile_words).clamp(18, 48),
            false => ((160 << 10) / tile_words).clamp(32, 64),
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
        let epilogue = Epilogue::new(problem, Size { rows: 32, lanes: panels.width }, binder)?;
        let (buffer, images) = (left.access.buffer, (images, start));
        Ok(Self { scheme, weights, panels, buffer, images, extents, groups, epilogue, direct })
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

/// A task's rectangle of outputs.
struct Block<'a> {
    kernel: &'a Winograd,
    frame: &'a Frame<'a>,
    image: usize,
    outputs: [Range<usize>; 2],
}

/// Calls a method whose const parameters are the points along each axis.
macro_rules! by_points {
    ($block:ident.$method:ident($($argument:expr),*)) => {
        match $block.kernel.scheme.axes[0].points {
            1 => dispatch!($block.frame.isa, simd => $block.$method::<_, 1, 6>(simd, $($argument),*)),
            4 => dispatch!($block.frame.isa, simd => $block.$method::<_, 4, 4>(simd, $($argument),*)),
            _ => dispatch!($block.frame.isa, simd => $block.$method::<_, 6, 6>(simd, $($argument),*)),
        }
    };
}

impl Block<'_> {
    /// The first output of each tile.
    fn tiles(&self) -> impl Iterator<Item = [usize; 2]> {
        let along = |axis: usize| {
            let (outputs, axis) = (self.outputs[axis].clone(), self.kernel.scheme.axes[axis]);
            outputs
                .clone()
                .step_by(axis.group())
                .flat_map(move |first| first..outputs.end.min(first + axis.dilation))
        };
        along(0).flat_map(move |down| along(1).map(move |across| [down, across]))
    }

    /// The position of an output among the rows of the results.
    fn row(&self, down: usize, across: usize) -> usize {
        let [height, width] = self.kernel.extents.each_ref().map(|extent| extent.outputs);
        (self.image * height + down) * width + across
    }

    /// Gives whether all the sums were finite.
    unsafe fn convolve(&self, workspace: &mut Workspace, group: Range<usize>) -> bool {
        let Winograd { scheme, panels, epilogue, images: (images, start), .. } = self.kernel;
        let Workspace { registers, counters, sums, staged, .. } = workspace;
        counters.resize(images.loops.len(), 0);
        images.seek(0..images.loops.len(), self.image, counters);
        let image = self.frame.element::<f32>(self.kernel.buffer, start.at(counters));

        // Both have a row for each tile and point, padded so that points fall in different cache sets.
        let (tiles, points, depth) = (self.tiles().count(), scheme.points(), scheme.depth());
        let strides = [depth, panels.width.min(panels.columns)]
            .map(|length| length.next_multiple_of(BLOCK) | BLOCK);
        let inputs = Matrix {
            start: staged.reserve(tiles * points * (strides[0] + strides[1])),
            stride: strides[0] as isize,
        };
        let products = Matrix { start: inputs.at(tiles * points, 0), stride: strides[1] as isize };
        let [height, width] = self.outputs.each_ref().map(Range::len);
        let sums = Matrix {
            start: sums.reserve(Epilogue::room(height * width, panels.width)),
            stride: panels.width as isize,
        };

        let mut is_finite = true;
        // SAFETY: the caller's promise, and the room that was just reserved.
        unsafe {
            for (tile, first) in self.tiles().enumerate() {
                by_points!(self.transform_tile(image, first, inputs.from(tile * points, 0)));
            }
            for position in group {
                let (columns, panel) = (
                    panels.columns_of(position),
                    panels.panel(self.kernel.weights.as_ptr::<f32>().cast_mut(), 0, position),
                );
                for point in 0..points {
                    let [left, out] =
                        [inputs, products].map(|matrix| matrix.from(point, 0).every(points));
                    let size =
                        Size { rows: tiles, lanes: columns.len().next_multiple_of(panels.lanes) };
                    multiply(self.frame.isa, left, depth, panel.from(point * depth, 0), size, out);
                }
                let corner = |row| Corner { batch: 0, row, column: columns.start };
                let whole = epilogue.finish(self.frame, counters, corner(0), sums);
                for (tile, [down, across]) in self.tiles().enumerate() {
                    let finish_line = |down: usize| {
                        let mut finish = whole.from(self.row(down, across), 0);
                        if !epilogue.is_direct() {
                            finish.out = sums.from(
                                (down - self.outputs[0].start) * width + across
                                    - self.outputs[1].start,
                                0,
                            );
                        }
                        finish.every(scheme.axes[1].dilation)
                    };
                    let products = products.from(tile * points, 0);
                    is_finite &= by_points!(self.finish_tile(
                        products,
                        [down, across],
                        columns.len(),
                        &finish_line
                    ));
                }
                for (line, down) in self.outputs[0].clone().enumerate() {
                    let (corner, size) = (
                        corner(self.row(down, self.outputs[1].start)),
                        Size { rows: width, lanes: columns.len() },
                    );
                    epilogue.complete(
                        self.frame,
                        registers,
                        counters,
                        corner,
                        size,
                        sums.from(line * width, 0),
                    );
                }
            }
        }
        is_finite
    }

    #[inline(always)]
    unsafe fn transform_tile<S: Simd, const DOWN: usize, const ACROSS: usize>(
        &self,
        simd: S,
        image: *const f32,
        first: [usize; 2],
        to: Matrix,
    ) {
        let Winograd { scheme: Scheme { axes, channels }, extents, .. } = self.kernel;
        let zero = S::f32s::splat(simd, 0.0);
        let offset = |axis: usize, step: usize| {
            let input = (first[axis] + step * axes[axis].dilation) as isize;
            extents[axis].inputs.contains(&input).then(|| input * extents[axis].stride)
        };
        let lines: [_; DOWN] = std::array::from_fn(|step| offset(0, step));
        for piece in 0..axes[1].pieces() {
            let places: [_; ACROSS] =
                std::array::from_fn(|step| offset(1, piece * axes[1].piece() + step));
            for channel in (0..*channels).step_by(S::f32s::LEN) {
                let (mut columns, count) = ([[zero; DOWN]; ACROSS], channels - channel);
                for (down, line) in lines.iter().enumerate() {
                    let Some(line) = line else { continue };
                    let mut values = [zero; ACROSS];
                    for (value, place) in values.iter_mut().zip(places) {
                        if let Some(place) = place {
                            // SAFETY: the input exists.
                            *value = unsafe {
                                simd::load(
                                    simd,
                                    image.wrapping_offset(line + place).add(channel),
                                    count,
                                )
                            };
                        }
                    }
                    for (column, value) in
                        columns.iter_mut().zip(transform::inputs::<S, ACROSS>(values))
                    {
                        column[down] = value;
                    }
                }
                for (across, column) in columns.iter().enumerate() {
                    for (down, value) in transform::inputs::<S, DOWN>(*column).iter().enumerate() {
                        let to = to.at(down * ACROSS + across, piece * channels + channel);
                        // SAFETY: the caller made room for each point.
                        unsafe { simd::store(simd, to, count, *value) };
                    }
                }
            }
        }
    }

    /// `finish_line` says what to do with the tile's outputs on one line of the image.
    #[inline(always)]
    unsafe fn finish_tile<S: Simd, const DOWN: usize, const ACROSS: usize>(
        &self,
        simd: S,
        products: Matrix,
        first: [usize; 2],
        columns: usize,
        finish_line: &impl Fn(usize) -> Finish,
    ) -> bool {
        let (axes, zero) = (&self.kernel.scheme.axes, S::f32s::splat(simd, 0.0));
        let [lines, rows] = [0, 1].map(|axis| {
            let left = self.outputs[axis].end - first[axis];
            if left >= axes[axis].group() {
                axes[axis].outputs
            } else {
                left.div_ceil(axes[axis].dilation)
            }
        });
        // Stays zero until it meets NaN or an infinity.
        let mut poison = zero;
        for column in (0..columns).step_by(S::f32s::LEN) {
            let mut partial = [[zero; ACROSS]; 4];
            for across in 0..ACROSS {
                let mut values = [zero; DOWN];
                for (down, value) in values.iter_mut().enumerate() {
                    // SAFETY: the products are padded to whole registers.
                    *value = unsafe {
                        products.at(down * ACROSS + across, column).cast::<S::f32s>().read()
                    };
                }
                for (line, value) in
                    partial.iter_mut().zip(transform::outputs::<S, DOWN>(values, axes[0].outputs))
                {
                    line[across] = value;
                }
            }
            for (line, values) in partial.iter().enumerate().take(lines) {
                let [a, b, c, d] = transform::outputs::<S, ACROSS>(*values, axes[1].outputs);
                poison = ((a + b) + (c + d)).mul_add(zero, poison);
                let finish = finish_line(first[0] + line * axes[0].dilation).from(0, column);
                // SAFETY: those outputs lie within the block.
                unsafe {
                    finish.apply(simd, [[a], [b], [c], [d]], Size { rows, lanes: columns - column })
                };
            }
        }
        !poison.is_nan().any_true()
    }
}
