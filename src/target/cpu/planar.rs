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

/// The most results in a tile, and on one of its lines. With their inputs, they stay in the first-level cache.
const TILE: usize = 1536;
const WIDEST: usize = 256;
const FEWEST_LANES: usize = 6;

pub struct Planar {
    tiles: Tiles,
    operation: Operation,
    image: Operand,
    weights: Option<Operand>,
    /// Each with what the taps add to its index.
    guards: Vec<(Guard, Vec<isize>)>,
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
        let lanes = nest.loops[lane_loop].extent.min(WIDEST).next_multiple_of(BLOCK);
        let rows = (TILE / lanes).min(nest.loops[row_loop].extent);
        let (tiling, terms) =
            (Tiling { row_loop, lane_loop, size: Size { rows, lanes } }, image.taps.len());
        let program =
            Program::new(region, Some(window.sums), nest.without(Role::Reduced), tiling, binder)?;
        let operation = window.operation;
        Ok(Some(Self { tiles: Tiles::new(program, terms), operation, image, weights, guards }))
    }

    /// # Safety
    /// As [`Frame`] says.
    pub unsafe fn run(&self, frame: &Frame, workspace: &mut Workspace) {
        let Tiling { lane_loop, size: largest, .. } = self.tiles.program.tiling;
        // SAFETY: the caller's promise, and the sums have room for the largest tile.
        unsafe {
            self.tiles.run(frame, workspace, &|counters, size, room| {
                let sums = room.reserve::<f32>(largest.rows * largest.lanes);
                let tile = Tile { of: self, frame, counters, size, sums };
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
}

struct Tile<'a> {
    of: &'a Planar,
    frame: &'a Frame<'a>,
    counters: &'a [usize],
    size: Size,
    sums: *mut f32,
}

impl Tile<'_> {
    /// The rows and the lanes at which a tap lies within the image.
    #[inline(always)]
    fn reach(&self, tap: usize) -> [Range<usize>; 2] {
        let Tiling { row_loop, lane_loop, .. } = self.of.tiles.program.tiling;
        let mut spans = [0..self.size.rows, 0..self.size.lanes];
        for (guard, steps) in &self.of.guards {
            let (span, stride, count) = match guard.index.strides[lane_loop] {
                0 => (&mut spans[0], guard.index.strides[row_loop], self.size.rows),
                stride => (&mut spans[1], stride, self.size.lanes),
            };
            let own = guard.span(guard.index.at(self.counters) + steps[tap], stride, count);
            *span = span.start.max(own.start)..span.end.min(own.end);
        }
        spans
    }

    #[inline(always)]
    unsafe fn compute<S: Simd, const IS_MAX: bool, const STRIDE: usize>(&self, simd: S) {
        let (Planar { image, weights, tiles, .. }, lanes) = (self.of, S::f32s::LEN);
        let Tiling { row_loop, size: largest, .. } = tiles.program.tiling;
        let fill = S::f32s::splat(simd, if IS_MAX { f32::NEG_INFINITY } else { 0.0 });
        let element = |of: &Operand, tap: usize| {
            self.frame.element::<f32>(of.buffer, of.index.at(self.counters) + of.taps[tap])
        };
        for tap in 0..image.taps.len() {
            let ([rows, span], start) = (self.reach(tap), element(image, tap));
            // SAFETY: the caller's promise; only elements at which the guards hold are read.
            unsafe {
                let weight = weights.as_ref().map_or(1.0, |weights| *element(weights, tap));
                for lane in (0..self.size.lanes).step_by(lanes) {
                    let [first, end] =
                        [span.start, span.end].map(|at| at.clamp(lane, lane + lanes) - lane);
                    let read = STRIDE * first..(STRIDE * end + 1).saturating_sub(STRIDE);
                    let later = read.start.saturating_sub(lanes)..read.end.saturating_sub(lanes);
                    for row in 0..self.size.rows {
                        let from =
                            start.wrapping_offset(row as isize * image.index.strides[row_loop]);
                        let (from, mut term) = (from.wrapping_add(STRIDE * lane), fill);
                        if rows.contains(&row) {
                            term = simd::load_within(simd, from, &read, fill);
                            if STRIDE == 2 {
                                let from = from.wrapping_add(lanes);
                                term = term.unzip_low(simd::load_within(simd, from, &later, fill));
                            }
                        }
                        let to = self.sums.add(row * largest.lanes + lane);
                        let sum = if tap == 0 { fill } else { simd::load(simd, to, lanes) };
                        let sum = if IS_MAX {
                            math::max(simd, sum, term)
                        } else {
                            term.mul_add(weight, sum)
                        };
                        simd::store(simd, to, lanes, sum);
                    }
                }
            }
        }
    }
}
