//! Loads whose indices come from data.

use std::sync::atomic::Ordering::Relaxed;

use fearless_simd::prelude::*;

use super::access::Gather;
use super::{BLOCK, Size, Tile, ValueId, View};
use crate::target::cpu::simd::{self, dispatch};

/// The lanes whose indices are checked together.
const LOOKED_UP: usize = 128;

/// A [`crate::plan::Lookup`], whose indices are i64.
pub struct Lookup {
    pub indices: ValueId,
    pub bound: isize,
    pub stride: isize,
    /// Its position among the region's lookups.
    pub number: usize,
}

impl Lookup {
    /// Moves the offsets of the lanes from `start` on, and says whether all their indices are in range.
    #[inline(always)]
    unsafe fn advance(
        &self,
        views: &[View],
        row: usize,
        start: usize,
        offsets: &mut [isize],
    ) -> bool {
        let (view, bound, mut is_valid) = (&views[self.indices], self.bound as i64, true);
        let first = view.element(row, start, 8).cast::<i64>();
        let mut advance = |offset: &mut isize, index: i64| {
            let index = if index < 0 { index + bound } else { index };
            is_valid &= (index as u64) < bound as u64;
            *offset = offset.wrapping_add((index as isize).wrapping_mul(self.stride));
        };
        // SAFETY: the indices are i64 values that cover the tile.
        unsafe {
            match view.block {
                0 => offsets.iter_mut().for_each(|offset| advance(offset, *first)),
                _ => (0..offsets.len()).for_each(|at| advance(&mut offsets[at], *first.add(at))),
            }
        }
        is_valid
    }
}

/// A block of lanes whose elements lie within two registers, as those of a resized row do.
#[derive(Clone, Copy, Default)]
struct Window {
    start: isize,
    length: usize,
    positions: [u32; BLOCK],
}

impl Window {
    #[inline(always)]
    fn around(offsets: &[isize]) -> Option<Self> {
        let (start, last) = (*offsets.iter().min()?, *offsets.iter().max()?);
        let mut window =
            Self { start, length: last.abs_diff(start).saturating_add(1), ..Self::default() };
        for (position, offset) in window.positions.iter_mut().zip(offsets) {
            *position = offset.abs_diff(start) as u32;
        }
        (window.length <= 2 * BLOCK).then_some(window)
    }

    /// Gives nothing if the instruction set cannot do it.
    #[inline(always)]
    unsafe fn pick<S: Simd>(&self, simd: S, from: *const f32) -> Option<S::f32s> {
        let positions = S::u32s::from_fn(simd, |lane| self.positions[lane]);
        let from = from.wrapping_offset(self.start);
        // SAFETY: the caller vouches for the first element and the last, and so for those between.
        let (low, high) = unsafe {
            let rest = self.length.saturating_sub(BLOCK);
            (simd::load(simd, from, self.length), simd::load(simd, from.wrapping_add(BLOCK), rest))
        };
        let (low, high) =
            (simd::look_up(simd, low, positions)?, simd::look_up(simd, high, positions)?);
        Some(positions.simd_lt(BLOCK as u32).select(low, high))
    }
}

/// Compiled for no vector set, as gathering instructions are slower than this.
#[inline(never)]
unsafe fn pick_each<T: Copy>(from: *const T, offsets: &[isize], to: *mut T) {
    for (lane, &offset) in offsets.iter().enumerate() {
        // SAFETY: the caller's promise.
        unsafe { *to.add(lane) = *from.wrapping_offset(offset) };
    }
}

impl Gather {
    /// Copies a tile whose lanes have indices of their own, unless one is out of range. Indices that
    /// all rows share are resolved once.
    pub(super) unsafe fn look_up_lanes<T: Copy>(
        &self,
        tile: &Tile,
        size: Size,
        views: &[View],
        own: View,
    ) -> bool {
        let (first, row_stride, lane_stride) = tile.locate(&self.place.index);
        let is_by_row = |lookup: &&Lookup| size.rows > 1 && views[lookup.indices].row != 0;
        let is_by_lane = |lookup: &&Lookup| views[lookup.indices].block != 0;
        let by_row = || self.lookups.iter().filter(is_by_row);
        let (mut shared, mut offsets) = ([0; LOOKED_UP], [0; LOOKED_UP]);
        // SAFETY: the caller's promise; elements are read only once all their indices are known to be good.
        dispatch!(tile.frame.isa, simd => unsafe {
            let mut is_valid = true;
            for start in (0..size.lanes).step_by(LOOKED_UP) {
                let count = LOOKED_UP.min(size.lanes - start);
                let (shared, offsets) = (&mut shared[..count], &mut offsets[..count]);
                for (lane, offset) in shared.iter_mut().enumerate() {
                    *offset = (start + lane) as isize * lane_stride;
                }
                for lookup in self.lookups.iter().filter(|it| !is_by_row(it)) {
                    is_valid &= lookup.advance(views, 0, start, shared);
                }
                let are_shared = !by_row().any(|it| is_by_lane(&it));
                let mut windows = [None; LOOKED_UP / BLOCK];
                if are_shared && size.rows > 2 && size_of::<T>() == 4 && tile.frame.isa.lanes() == BLOCK {
                    for (window, offsets) in windows.iter_mut().zip(shared.chunks(BLOCK)) {
                        *window = Window::around(offsets);
                    }
                }
                let are_near = windows[..count.div_ceil(BLOCK)].iter().all(Option::is_some);
                for row in 0..size.rows {
                    let mut base = [first + row as isize * row_stride];
                    for lookup in by_row().filter(|it| !is_by_lane(it)) {
                        is_valid &= lookup.advance(views, row, 0, &mut base);
                    }
                    let mut moved = &*shared;
                    if !are_shared {
                        offsets.copy_from_slice(shared);
                        for lookup in by_row().filter(is_by_lane) {
                            is_valid &= lookup.advance(views, row, start, offsets);
                        }
                        moved = offsets;
                    }
                    let from = tile.frame.element::<T>(self.place.buffer, base[0]);
                    let to = own.at::<T>(row, 0).add(start);
                    if is_valid && are_near {
                        for (block, window) in windows.iter().flatten().enumerate() {
                            let words = window.pick(simd, from.cast()).expect("a register is a block");
                            simd::store(simd, to.add(block * BLOCK).cast(), BLOCK, words);
                        }
                    } else if is_valid {
                        pick_each(from, moved, to);
                    }
                }
            }
            is_valid
        })
    }

    /// How far the lookups move an element. An index out of range is recorded in the frame.
    #[inline]
    pub(super) unsafe fn look_up(
        &self,
        tile: &Tile,
        views: &[View],
        row: usize,
        lane: usize,
    ) -> Option<isize> {
        self.lookups.iter().try_fold(0, |moved, lookup| {
            // SAFETY: the indices are i64 values that cover the tile.
            let index = unsafe { *views[lookup.indices].element(row, lane, 8).cast::<i64>() };
            let index = if index < 0 { index + lookup.bound as i64 } else { index };
            if !(0..lookup.bound as i64).contains(&index) {
                tile.frame.failed_lookup.fetch_min(lookup.number, Relaxed);
                return None;
            }
            Some(moved + index as isize * lookup.stride)
        })
    }
}
