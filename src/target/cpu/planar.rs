//! Pooling and depthwise convolution of images whose channels are not last, as a model's inputs are.
//! Neighbouring outputs of a line take a lane each.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::binder::Binder;
use super::gemm::{Operation, Window};
use super::memory::{Frame, Workspace};
use super::nest::{Guard, Index, Nest, affines_of};
use super::region::{Tiles, body_affines};
use super::simd::{self, dispatch, math};
use super::tile::{BLOCK, Program, Size, Tiling, View};
use crate::Result;
use crate::plan::{BufferId, Load, Region, Role};

/// The results in a tile. With their inputs, they stay in the first-level cache.
const TILE: usize = 2048;
const FEWEST_LANES: usize = 6;

/// The registers that are summed together.
const GROUP: usize = 8;

/// The rows and the lanes of a tile at which a tap lies within the image.
type Reach = [Range<usize>; 2];

pub struct Planar {
    tiles: Tiles,
    operation: Operation,
    image: Operand,
    weights: Option<Operand>,
    /// Each with what the taps add to its index.
    guards: Vec<(Guard, Vec<isize>)>,
    /// Each tap's reach, if it is the same in all tiles, as it is where a tile is a whole image.
    fixed_reaches: Option<Vec<Reach>>,
}

struct Operand {
    buffer: BufferId,
    index: Index,
    taps: Vec<isize>,
}

impl Planar {
    /// Gives nothing unless the window moves along lines by one element or two. No loop may be empty.
    pub fn new(region: &Region, window: &Window, binder: &Binder) -> Result<Option<Self>> {
        let loads = [window.left].into_iter().chain(window.right).flat_map(affines_of);
        let affines = Vec::from_iter(loads.chain(body_affines(region, Some(window.sums))));
        let nest = Nest::new(&region.loops, &affines, binder.sizes)?.with_at_least(2, Role::Row);
        let taps = nest.loops_of(Role::Reduced);
        let operand = |load: &Load| {
            let index = nest.index(&load.access.at, binder.sizes);
            index.map(|index| Operand {
                buffer: load.access.buffer,
                taps: nest.offsets(taps.clone(), &index),
                index,
            })
        };
        let (image, weights) = (operand(window.left)?, window.right.map(operand).transpose()?);
        let guards = nest.guards(window.left, binder.sizes)?.into_iter();
        let guards =
            Vec::from_iter(guards.map(|it| (it.clone(), nest.offsets(taps.clone(), &it.index))));
        let (row_loop, lane_loop) = (taps.start - 2, taps.start - 1);
        let moves = |index: &Index| [row_loop, lane_loop].map(|at| index.strides[at] != 0);
        let suits = matches!(image.index.strides[lane_loop], 1 | 2)
            && nest.loops[lane_loop].extent >= FEWEST_LANES
            && guards.iter().all(|(guard, _)| moves(&guard.index) != [true; 2])
            && weights.iter().all(|weights| moves(&weights.index) == [false; 2]);
        if !suits {
            return Ok(None);
        }
        let widest = TILE / nest.loops[row_loop].extent.min(GROUP) / BLOCK * BLOCK;
        let lanes = nest.loops[lane_loop].extent.min(widest).next_multiple_of(BLOCK);
        let rows = (TILE / lanes).next_multiple_of(GROUP).min(nest.loops[row_loop].extent);
        let (tiling, terms) =
            (Tiling { row_loop, lane_loop, size: Size { rows, lanes } }, image.taps.len());
        let program =
            Program::new(region, Some(window.sums), nest.without(Role::Reduced), tiling, binder)?;
        let (tiles, operation) = (Tiles::new(program, terms), window.operation);
        let mut planar = Self { tiles, operation, image, weights, guards, fixed_reaches: None };
        planar.fixed_reaches = planar.reaches_of_every_tile();
        Ok(Some(planar))
    }

    fn reaches_of_every_tile(&self) -> Option<Vec<Reach>> {
        let Program { nest, tiling, .. } = &self.tiles.program;
        let origin = vec![0; nest.loops.len()];
        let mut divided = (0..origin.len()).filter(|&at| nest.loops[at].extent > tiling.step(at));
        let changes_reach = |at: usize| {
            at >= tiling.row_loop || self.guards.iter().any(|it| it.0.index.strides[at] != 0)
        };
        let reach = |tap| self.reach(tap, &origin, tiling.size_at(nest, &origin));
        (!divided.any(changes_reach)).then(|| (0..self.image.taps.len()).map(reach).collect())
    }

    /// # Safety
    /// As [`Frame`] says.
    pub unsafe fn run(&self, frame: &Frame, workspace: &mut Workspace) {
        let Tiling { lane_loop, size: largest, .. } = self.tiles.program.tiling;
        // SAFETY: the caller's promise, and the sums have room for the largest tile.
        unsafe {
            self.tiles.run(frame, workspace, &|counters, size, room| {
                let (count, taps) = (largest.rows * largest.lanes, self.image.taps.len());
                let sums = room.reserve::<f32>(count + taps * size_of::<Reach>() / 4);
                let reaches = self.fixed_reaches.as_deref().unwrap_or_else(|| {
                    let own = sums.add(count).cast::<Reach>();
                    (0..taps).for_each(|tap| own.add(tap).write(self.reach(tap, counters, size)));
                    std::slice::from_raw_parts(own, taps)
                });
                let corner = |of: &Operand| frame.element::<f32>(of.buffer, of.index.at(counters)).cast_const();
                let weights = self.weights.as_ref().map(|of| (corner(of), &of.taps[..]));
                let tile = Tile { of: self, image: corner(&self.image), weights, size, reaches, sums };
                dispatch!(frame.isa, simd => match (self.operation, self.image.index.strides[lane_loop]) {
                    (Operation::Max, 1) => tile.compute::<_, true, 1>(simd),
                    (Operation::Max, _) => tile.compute::<_, true, 2>(simd),
                    (_, 1) => tile.compute::<_, false, 1>(simd),
                    _ => tile.compute::<_, false, 2>(simd),
                });
                View::of_sums(sums, largest.lanes as isize)
            });
        }
    }

    #[inline]
    fn reach(&self, tap: usize, counters: &[usize], size: Size) -> Reach {
        let Tiling { row_loop, lane_loop, .. } = self.tiles.program.tiling;
        let mut spans = [0..size.rows, 0..size.lanes];
        for (guard, steps) in &self.guards {
            let (span, stride, count) = match guard.index.strides[lane_loop] {
                0 => (&mut spans[0], guard.index.strides[row_loop], size.rows),
                stride => (&mut spans[1], stride, size.lanes),
            };
            let own = guard.span(guard.index.at(counters) + steps[tap], stride, count);
            *span = span.start.max(own.start)..span.end.min(own.end);
        }
        spans
    }
}

struct Tile<'a> {
    of: &'a Planar,
    /// Where the first result's window starts.
    image: *const f32,
    weights: Option<(*const f32, &'a [isize])>,
    size: Size,
    reaches: &'a [Reach],
    sums: *mut f32,
}

impl Tile<'_> {
    #[inline(always)]
    unsafe fn compute<S: Simd, const IS_MAX: bool, const STRIDE: usize>(&self, simd: S) {
        let (Size { rows, lanes }, width) = (self.size, S::f32s::LEN);
        // SAFETY: the caller's promise.
        unsafe {
            if rows * lanes.div_ceil(GROUP * width) < rows.div_ceil(GROUP) * lanes.div_ceil(width) {
                for row in 0..rows {
                    for lane in (0..lanes).step_by(GROUP * width) {
                        self.group::<S, IS_MAX, STRIDE, false>(simd, row, lane);
                    }
                }
            } else {
                for row in (0..rows).step_by(GROUP) {
                    for lane in (0..lanes).step_by(width) {
                        self.group::<S, IS_MAX, STRIDE, true>(simd, row, lane);
                    }
                }
            }
        }
    }

    /// Sums registers that lie in a line along the tile's rows or its lanes.
    #[inline(always)]
    unsafe fn group<S: Simd, const IS_MAX: bool, const STRIDE: usize, const RUNS_DOWN: bool>(
        &self,
        simd: S,
        row: usize,
        lane: usize,
    ) {
        let (Planar { image, tiles, .. }, width) = (self.of, S::f32s::LEN);
        let Tiling { row_loop, size: largest, .. } = tiles.program.tiling;
        let fill = S::f32s::splat(simd, if IS_MAX { f32::NEG_INFINITY } else { 0.0 });
        let place = |at: usize| if RUNS_DOWN { (row + at, lane) } else { (row, lane + at * width) };
        let (last_row, last_lane) = place(GROUP - 1);
        let mut sums = [fill; GROUP];
        for (tap, [rows, span]) in self.reaches.iter().enumerate() {
            let start = self.image.wrapping_offset(image.taps[tap]);
            // SAFETY: the caller's promise; only elements at which the guards hold are read.
            unsafe {
                let weight = self.weights.map_or(1.0, |(first, taps)| *first.offset(taps[tap]));
                macro_rules! add_terms {
                    ($has_rows:expr, $has_lanes:expr) => {
                        for (at, sum) in sums.iter_mut().enumerate() {
                            let ((row, lane), mut term) = (place(at), fill);
                            let [first, end] = match $has_lanes {
                                true => [0, width],
                                false => [span.start, span.end]
                                    .map(|it| it.clamp(lane, lane + width) - lane),
                            };
                            let read = STRIDE * first..(STRIDE * end + 1).saturating_sub(STRIDE);
                            let from =
                                start.wrapping_offset(row as isize * image.index.strides[row_loop]);
                            let from = from.wrapping_add(STRIDE * lane);
                            if $has_rows || rows.contains(&row) {
                                term = simd::load_within(simd, from, &read, fill);
                                if STRIDE == 2 {
                                    let later = read.start.saturating_sub(width)
                                        ..read.end.saturating_sub(width);
                                    term = term.unzip_low(simd::load_within(
                                        simd,
                                        from.wrapping_add(width),
                                        &later,
                                        fill,
                                    ));
                                }
                            }
                            *sum = if IS_MAX {
                                math::max(simd, *sum, term)
                            } else {
                                term.mul_add(weight, *sum)
                            };
                        }
                    };
                }
                // The usual cases are compiled apart, to need fewer tests.
                match rows.start <= row && last_row < rows.end {
                    true if span.start <= lane && last_lane + width <= span.end => {
                        add_terms!(true, true)
                    }
                    true => add_terms!(true, false),
                    false => add_terms!(false, false),
                }
            }
        }
        for (at, sum) in sums.into_iter().enumerate() {
            let (row, lane) = place(at);
            if row < self.size.rows && lane < self.size.lanes {
                // SAFETY: the sums have room for the tile, in whole blocks.
                unsafe { simd::store(simd, self.sums.add(row * largest.lanes + lane), width, sum) };
            }
        }
    }
}
