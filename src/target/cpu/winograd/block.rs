//! One task of a Winograd convolution.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::{Scheme, Winograd, transform};
use crate::target::cpu::epilogue::{Corner, Epilogue, Streams};
use crate::target::cpu::finish::{Finish, Matrix};
use crate::target::cpu::gemm::{STRIP, multiply};
use crate::target::cpu::memory::{CACHED, Frame, Workspace};
use crate::target::cpu::simd::{self, dispatch};
use crate::target::cpu::tile::{BLOCK, Size};

/// A task's rectangle of outputs.
pub struct Block<'a> {
    pub kernel: &'a Winograd,
    pub frame: &'a Frame<'a>,
    pub image: usize,
    pub outputs: [Range<usize>; 2],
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
    ///
    /// # Safety
    /// As [`Frame`] says. No other thread works on these panels of the block.
    pub unsafe fn convolve(&self, workspace: &mut Workspace, group: Range<usize>) -> bool {
        let Winograd { scheme, panels, epilogue, images: (images, start), .. } = self.kernel;
        let Workspace { registers, counters, sums, staged, .. } = workspace;
        counters.resize(images.loops.len(), 0);
        images.seek(0..images.loops.len(), self.image, counters);
        let image = self.frame.element::<f32>(self.kernel.buffer, start.at(counters));

        // Both have a row for each tile and point, padded so that points fall in different cache sets.
        let (tiles, points, depth) = (self.tiles().count(), scheme.points(), scheme.depth());
        let strides = [
            depth - scheme.channels + scheme.channels.next_multiple_of(BLOCK),
            panels.width.min(panels.columns),
        ]
        .map(|length| length.next_multiple_of(BLOCK) | BLOCK);
        let inputs = Matrix {
            start: staged.reserve(tiles * points * (strides[0] + strides[1])),
            stride: strides[0] as isize,
        };
        let products = Matrix { start: inputs.at(tiles * points, 0), stride: strides[1] as isize };
        let ([height, width], lanes) = (
            self.outputs.each_ref().map(Range::len),
            panels.columns_of(0).len().next_multiple_of(BLOCK),
        );
        let sums = Matrix {
            start: sums.reserve(Epilogue::room(height * width, lanes)),
            stride: lanes as isize,
        };

        let mut is_finite = true;
        // SAFETY: the caller's promise, and the room that was just reserved.
        unsafe {
            for (tile, first) in self.tiles().enumerate() {
                by_points!(self.transform_tile(image, first, inputs.from(tile * points, 0)));
            }
            for position in group.clone() {
                let (columns, panel) = (
                    panels.columns_of(position),
                    panels.panel(self.kernel.weights.as_ptr::<f32>().cast_mut(), 0, position),
                );
                let corner = |row| Corner { batch: 0, row, column: columns.start };
                let streams = epilogue.streams(self.frame, counters, corner(0));
                let next_inputs = (position + 1 == group.end).then_some(image.cast_const());
                let mut fetch = self.fetcher(
                    &streams,
                    columns.len(),
                    next_inputs,
                    points * tiles.div_ceil(STRIP),
                );
                for point in 0..points {
                    let [left, out] =
                        [inputs, products].map(|matrix| matrix.from(point, 0).every(points));
                    let size =
                        Size { rows: tiles, lanes: columns.len().next_multiple_of(panels.lanes) };
                    multiply(
                        self.frame.isa,
                        left,
                        depth,
                        panel.from(point * depth, 0),
                        size,
                        out,
                        &mut fetch,
                    );
                }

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

    /// In the course of `calls` calls, asks for what the epilogue will touch and, given the image,
    /// for the next block's inputs. The transforms visit both in an order that processors do not foresee.
    fn fetcher(
        &self,
        streams: &Streams,
        lanes: usize,
        image: Option<*const f32>,
        calls: usize,
    ) -> impl FnMut() {
        let Winograd { scheme, extents, .. } = self.kernel;
        let [lines, places] = self.outputs.clone();
        // The next block lies to the right, or else at the start of the next band.
        let moved = match places.end < extents[1].outputs {
            true => [0, places.len() as isize],
            false => [lines.len() as isize, -(places.start as isize)],
        };
        let image = image
            .filter(|_| extents[0].outputs * extents[1].outputs * scheme.channels > CACHED)
            .map(|image| {
                let reach = |axis: usize| {
                    ((scheme.axes[axis].taps - 1) * scheme.axes[axis].dilation) as isize
                };
                image.wrapping_offset(
                    (0..2).map(|axis| (moved[axis] + reach(axis)) * extents[axis].stride).sum(),
                )
            });
        let (per_call, mut down, mut across) =
            ((lines.len() * places.len()).div_ceil(calls), lines.start, places.start);
        move || {
            if down == lines.end {
                return;
            }
            let rows = per_call.min(places.end - across);
            streams.prefetch(self.row(down, across), Size { rows, lanes });
            if let Some(image) = image {
                let line = Matrix {
                    start: image.wrapping_offset(down as isize * extents[0].stride).cast_mut(),
                    stride: extents[1].stride,
                };
                line.from(across, 0).prefetch(Size { rows, lanes: scheme.channels });
            }
            (down, across) = if across + rows < places.end {
                (down, across + rows)
            } else {
                (down + 1, places.start)
            };
        }
    }

    #[inline(always)]
    unsafe fn transform_tile<S: Simd, const DOWN: usize, const ACROSS: usize>(
        &self,
        simd: S,
        image: *const f32,
        first: [usize; 2],
        to: Matrix,
    ) {
        let Winograd { scheme: Scheme { axes, channels }, extents, zeros, .. } = self.kernel;
        let (channels, lanes, zero) = (*channels, S::f32s::LEN, S::f32s::splat(simd, 0.0));
        let offset = |axis: usize, step: usize| {
            let input = (first[axis] + step * axes[axis].dilation) as isize;
            extents[axis].inputs.contains(&input).then(|| input * extents[axis].stride)
        };
        for piece in 0..axes[1].pieces() {
            let places: [_; ACROSS] =
                std::array::from_fn(|step| offset(1, piece * axes[1].piece() + step));
            let to = to.from(0, piece * channels);
            for down in 0..DOWN {
                let (line, to) = (offset(0, down), to.from(down * ACROSS, 0));
                let sources = places.map(|place| {
                    line.zip(place)
                        .map_or(zeros.as_ptr(), |(line, place)| image.wrapping_offset(line + place))
                });
                for channel in (0..channels).step_by(lanes) {
                    let mut values = [zero; ACROSS];
                    for (value, source) in values.iter_mut().zip(sources) {
                        // SAFETY: each source has all the channels.
                        *value =
                            unsafe { simd::load(simd, source.add(channel), channels - channel) };
                    }
                    // SAFETY: the caller made room for whole registers at each point.
                    unsafe {
                        write::<S, ACROSS>(to, channel, transform::inputs::<S, ACROSS>(values))
                    };
                }
            }
            for across in (0..ACROSS).filter(|_| DOWN > 1) {
                let to = to.from(across, 0).every(ACROSS);
                for channel in (0..channels).step_by(lanes) {
                    // SAFETY: as above.
                    unsafe {
                        write::<S, DOWN>(
                            to,
                            channel,
                            transform::inputs::<S, DOWN>(read(simd, to, channel)),
                        )
                    };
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
        for across in (0..ACROSS).filter(|_| DOWN > 1) {
            let products = products.from(across, 0).every(ACROSS);
            for column in (0..columns).step_by(S::f32s::LEN) {
                // SAFETY: the products are padded to whole registers, and have at least four lines.
                unsafe {
                    let values = transform::outputs::<S, DOWN>(
                        read(simd, products, column),
                        axes[0].outputs,
                    );
                    write::<S, 4>(products, column, values);
                }
            }
        }
        // Stays zero until it meets NaN or an infinity.
        let mut poison = zero;
        for line in 0..lines {
            let (products, finish) =
                (products.from(line * ACROSS, 0), finish_line(first[0] + line * axes[0].dilation));
            for column in (0..columns).step_by(S::f32s::LEN) {
                // SAFETY: as above; the outputs lie within the block.
                unsafe {
                    let [a, b, c, d] = transform::outputs::<S, ACROSS>(
                        read(simd, products, column),
                        axes[1].outputs,
                    );
                    poison = ((a + b) + (c + d)).mul_add(zero, poison);
                    finish.from(0, column).apply(
                        simd,
                        [[a], [b], [c], [d]],
                        Size { rows, lanes: columns - column },
                    );
                }
            }
        }
        !poison.is_nan().any_true()
    }
}

/// One register from each of the first rows of a matrix.
#[inline(always)]
unsafe fn read<S: Simd, const N: usize>(simd: S, from: Matrix, column: usize) -> [S::f32s; N] {
    let mut values = [S::f32s::splat(simd, 0.0); N];
    for (row, value) in values.iter_mut().enumerate() {
        // SAFETY: the caller vouches for the registers.
        *value = unsafe { from.at(row, column).cast::<S::f32s>().read_unaligned() };
    }
    values
}

#[inline(always)]
unsafe fn write<S: Simd, const N: usize>(to: Matrix, column: usize, values: [S::f32s; N]) {
    for (row, value) in values.iter().enumerate() {
        // SAFETY: the caller vouches for the registers.
        unsafe { to.at(row, column).cast::<S::f32s>().write_unaligned(*value) };
    }
}
