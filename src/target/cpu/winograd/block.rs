//! One task of a Winograd convolution.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::{Scheme, Winograd, transform};
use crate::target::cpu::finish::{Finish, Matrix};
use crate::target::cpu::gemm::STRIP;
use crate::target::cpu::gemm::epilogue::{Corner, Epilogue, Streams};
use crate::target::cpu::memory::{CACHED, Frame, Workspace};
use crate::target::cpu::simd::{self, dispatch};
use crate::target::cpu::tile::{BLOCK, Size};

/// The most by which the squares of a tile's products may outweigh those of one of its outputs, on
/// average. Beyond it, the rounding of a few large inputs would show in outputs that do not read them.
const CONTRAST: f32 = 16384.0;

/// A last panel with fewer columns could fall below that by chance, so the others speak for it.
const FEW_COLUMNS: usize = 4;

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

    fn image(&self, counters: &mut Vec<usize>) -> *const f32 {
        let (images, start) = &self.kernel.images;
        counters.resize(images.loops.len(), 0);
        images.seek(0..images.loops.len(), self.image, counters);
        self.frame.element::<f32>(self.kernel.buffer, start.at(counters))
    }

    /// Does all three stages in this thread's cache.
    ///
    /// # Safety
    /// As [`Frame`] says. No other thread works on these panels of the block.
    pub unsafe fn convolve(&self, workspace: &mut Workspace, group: Range<usize>) {
        let Winograd { scheme, panels, epilogue, strides, .. } = self.kernel;
        let (tiles, points) = (self.tiles().count(), scheme.points());
        let start = workspace.staged.reserve(tiles * points * (strides[0] + strides[1]));
        let inputs = Matrix { start, stride: strides[0] as isize };
        let products = Matrix { start: inputs.at(tiles * points, 0), stride: strides[1] as isize };
        let image = self.image(&mut workspace.counters);
        // SAFETY: the caller's promise, and the room that was just reserved.
        unsafe {
            self.transform(workspace, inputs);
            for panel in group.clone() {
                let columns = panels.columns_of(panel);
                let corner = Corner { batch: 0, row: 0, column: columns.start };
                let streams = epilogue.streams(self.frame, &mut workspace.counters, corner);
                let next_inputs = (panel + 1 == group.end).then_some(image);
                let calls = points * tiles.div_ceil(STRIP);
                let mut fetch = self.fetcher(&streams, columns.len(), next_inputs, calls);
                for point in 0..points {
                    let matrices = [inputs, products];
                    self.kernel.multiply(self.frame, matrices, tiles, [point, panel], &mut fetch);
                }
                self.finish(workspace, products, panel);
            }
        }
    }

    /// # Safety
    /// As [`Frame`] says. `inputs` has a row for each tile and point.
    pub unsafe fn transform(&self, workspace: &mut Workspace, inputs: Matrix) {
        let (image, points) = (self.image(&mut workspace.counters), self.kernel.scheme.points());
        for (tile, first) in self.tiles().enumerate() {
            // SAFETY: the caller's promise.
            unsafe { by_points!(self.transform_tile(image, first, inputs.from(tile * points, 0))) };
        }
    }

    /// Turns one panel's products into results.
    ///
    /// # Safety
    /// As [`Frame`] says. `products` has a row for each tile and point.
    pub unsafe fn finish(&self, workspace: &mut Workspace, products: Matrix, panel: usize) {
        let Winograd { scheme, panels, epilogue, .. } = self.kernel;
        let Workspace { registers, counters, sums, .. } = workspace;
        let (columns, [lines, places]) = (panels.columns_of(panel), &self.outputs);
        let lanes = columns.len().next_multiple_of(BLOCK);
        let start = sums.reserve(Epilogue::room(lines.len() * places.len(), lanes));
        let sums = Matrix { start, stride: lanes as isize };
        let sums_at = |down: usize, across: usize| {
            sums.from((down - lines.start) * places.len() + across - places.start, 0)
        };
        let corner = |row| Corner { batch: 0, row, column: columns.start };
        let whole = epilogue.finish(self.frame, counters, corner(0), sums);
        // SAFETY: the caller's promise, and the room that was just reserved.
        unsafe {
            for (tile, first) in self.tiles().enumerate() {
                let finish_line = |down: usize| {
                    let mut finish = whole.from(self.row(down, first[1]), 0);
                    if !epilogue.is_direct() {
                        finish.out = sums_at(down, first[1]);
                    }
                    finish.every(scheme.axes[1].dilation)
                };
                let products = products.from(tile * scheme.points(), 0);
                let floor =
                    by_points!(self.finish_tile(products, first, columns.len(), &finish_line));
                // Where inputs are silent, a bias is often large enough to hide the rounding.
                let hides = |bias: Matrix| {
                    let values = std::slice::from_raw_parts(bias.start, columns.len());
                    bias.stride == 0 && values.iter().any(|value| value * value > floor)
                };
                if floor != 0.0 && !whole.addends[0].is_some_and(hides) {
                    self.frame.doubt();
                }
            }
            for down in lines.clone() {
                let (corner, sums) =
                    (corner(self.row(down, places.start)), sums_at(down, places.start));
                let size = Size { rows: places.len(), lanes: columns.len() };
                epilogue.complete(self.frame, registers, counters, corner, size, sums);
            }
        }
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

    /// `finish_line` says what to do with the tile's outputs on one line of the image. Gives
    /// zero, or the square of the size that an output falls short of to be accurate, or NaN if one is not finite.
    #[inline(always)]
    unsafe fn finish_tile<S: Simd, const DOWN: usize, const ACROSS: usize>(
        &self,
        simd: S,
        products: Matrix,
        first: [usize; 2],
        columns: usize,
        finish_line: &impl Fn(usize) -> Finish,
    ) -> f32 {
        let (axes, zero) = (&self.kernel.scheme.axes, S::f32s::splat(simd, 0.0));
        let [lines, rows] = [0, 1].map(|axis| {
            let left = self.outputs[axis].end - first[axis];
            if left >= axes[axis].group() {
                axes[axis].outputs
            } else {
                left.div_ceil(axes[axis].dilation)
            }
        });
        let mut noise = zero;
        for across in (0..ACROSS).filter(|_| DOWN > 1) {
            let products = products.from(across, 0).every(ACROSS);
            for column in (0..columns).step_by(S::f32s::LEN) {
                // SAFETY: the products are padded to whole registers, and have at least four lines.
                unsafe {
                    let values = read(simd, products, column);
                    noise += sum_of_squares::<S, DOWN>(values);
                    let values = transform::outputs::<S, DOWN>(values, axes[0].outputs);
                    write::<S, 4>(products, column, values);
                }
            }
        }
        let (mut is_clear, mut floor) = (true, 0.0);
        for line in 0..lines {
            let (products, finish) =
                (products.from(line * ACROSS, 0), finish_line(first[0] + line * axes[0].dilation));
            let mut signals = [zero; 4];
            for column in (0..columns).step_by(S::f32s::LEN) {
                // SAFETY: as above; the outputs lie within the block.
                unsafe {
                    let values = read(simd, products, column);
                    if DOWN == 1 {
                        noise += sum_of_squares::<S, ACROSS>(values);
                    }
                    let [a, b, c, d] = transform::outputs::<S, ACROSS>(values, axes[1].outputs);
                    for (signal, output) in signals.iter_mut().zip([a, b, c, d]) {
                        *signal = output.mul_add(output, *signal);
                    }
                    finish.from(0, column).apply(
                        simd,
                        [[a], [b], [c], [d]],
                        Size { rows, lanes: columns - column },
                    );
                }
            }
            if line == 0 {
                floor = noise.reduce_max() / (CONTRAST * (DOWN * ACROSS) as f32);
            }
            // One lane is enough, since any output may be near zero by chance.
            for signal in &signals[..rows] {
                is_clear &= signal.simd_gt(floor).any_true();
            }
        }
        match (noise * zero).is_nan().any_true() {
            true => f32::NAN,
            false if is_clear || columns < FEW_COLUMNS => 0.0,
            false => floor,
        }
    }
}

#[inline(always)]
fn sum_of_squares<S: Simd, const N: usize>(values: [S::f32s; N]) -> S::f32s {
    let mut sum = values[0] * values[0];
    for value in &values[1..] {
        sum = value.mul_add(*value, sum);
    }
    sum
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
