//! Loads whose indices come from data.

use std::sync::atomic::Ordering::Relaxed;

use fearless_simd::prelude::*;

use super::access::Gather;
use super::{BLOCK, Size, Tile, ValueId, View};
use crate::target::cpu::simd::{self, dispatch};

/// The rows, and the lanes, whose indices are checked together.
const TOGETHER: usize = 128;

/// A [`crate::plan::Lookup`].
pub struct Lookup {
    pub indices: ValueId,
    /// Whether the indices are i64, and not i32.
    pub is_wide: bool,
    pub bound: isize,
    pub stride: isize,
    /// Its position among the region's lookups.
    pub number: usize,
}

impl Lookup {
    /// The index at a point of the tile, counted from the start of its axis.
    #[inline(always)]
    unsafe fn index(&self, views: &[View], row: usize, lane: usize) -> Option<isize> {
        let view = &views[self.indices];
        // SAFETY: the indices cover the tile.
        let index = unsafe {
            match self.is_wide {
                true => *view.element(row, lane, 8).cast::<i64>(),
                false => i64::from(*view.element(row, lane, 4).cast::<i32>()),
            }
        };
        let index = if index < 0 { index + self.bound as i64 } else { index };
        ((index as u64) < self.bound as u64).then_some(index as isize)
    }

    /// Moves the offsets of a row's lanes from `first` on, and says whether all their indices are in range.
    #[inline(always)]
    unsafe fn advance(
        &self,
        views: &[View],
        row: usize,
        first: usize,
        offsets: &mut [i32],
    ) -> bool {
        let (view, mut is_valid) = (&views[self.indices], true);
        macro_rules! advance {
            ($int:ty) => {{
                let (indices, bound) = (view.at::<$int>(row, 0), self.bound as $int);
                for (lane, offset) in offsets.iter_mut().enumerate() {
                    // SAFETY: the indices cover the tile.
                    let index = unsafe { *indices.add(first + lane) };
                    let index = if index < 0 { index + bound } else { index };
                    is_valid &= index.cast_unsigned() < bound.cast_unsigned();
                    *offset = offset.wrapping_add((index as i32).wrapping_mul(self.stride as i32));
                }
            }};
        }
        if self.is_wide {
            advance!(i64)
        } else {
            advance!(i32)
        }
        is_valid
    }
}

/// Compiled for no vector set, as gathering instructions are slower than this.
#[inline(never)]
unsafe fn pick_each<T: Copy>(from: *const T, offsets: &[i32], to: *mut T) {
    let (groups, rest) = offsets.as_chunks::<8>();
    // SAFETY: the caller's promise.
    unsafe {
        let pick = |offset: i32| *from.wrapping_offset(offset as isize);
        for (at, group) in groups.iter().enumerate() {
            to.cast::<[T; 8]>().add(at).write(group.map(pick));
        }
        for (lane, &offset) in (8 * groups.len()..).zip(rest) {
            *to.add(lane) = pick(offset);
        }
    }
}

/// Rows of a tile that take their lanes from the same offsets.
struct Rows<'a, T> {
    buffer: *const T,
    buffer_elements: usize,
    /// Where each row's offsets count from.
    bases: &'a [isize],
    to: View,
}

impl<T: Copy> Rows<'_, T> {
    #[inline(always)]
    fn each(&self) -> impl Iterator<Item = (*const T, *mut T)> {
        let ends = |(row, &base)| (self.buffer.wrapping_offset(base), self.to.at(row, 0));
        self.bases.iter().enumerate().map(ends)
    }

    #[inline(always)]
    unsafe fn copy<S: Simd>(&self, simd: S, lanes: usize) {
        for (from, to) in self.each() {
            // SAFETY: the caller's promise.
            unsafe {
                if size_of::<T>() != 4 || lanes > 2 * TOGETHER {
                    to.copy_from_nonoverlapping(from, lanes);
                    continue;
                }
                for lane in (0..lanes).step_by(S::f32s::LEN) {
                    let words = simd::load(simd, from.add(lane).cast(), lanes - lane);
                    simd::store(simd, to.add(lane).cast(), lanes - lane, words);
                }
            }
        }
    }

    /// Fills the lanes from `first` on. `offsets` has room for whole blocks after `count` of them.
    #[inline(always)]
    unsafe fn pick<S: Simd>(&self, simd: S, first: usize, offsets: &mut [i32], count: usize) {
        let (width, last) = (S::f32s::LEN, offsets[count - 1]);
        offsets[count..count.next_multiple_of(BLOCK)].fill(last);
        let mut done = 0;
        while size_of::<T>() == 4 && done < count {
            let offsets = S::i32s::from_slice(simd, &offsets[done..][..width]);
            // SAFETY: the caller's promise.
            if !unsafe { self.pick_near(simd, offsets, first + done, count - done) } {
                break;
            }
            done += width;
        }
        for (from, to) in self.each().filter(|_| done < count) {
            // SAFETY: the caller's promise.
            unsafe { pick_each(from, &offsets[done..count], to.add(first + done)) };
        }
    }

    /// Fills a register's lanes, if their elements lie within two registers, as a resized row's do.
    #[inline(always)]
    unsafe fn pick_near<S: Simd>(
        &self,
        simd: S,
        offsets: S::i32s,
        lane: usize,
        count: usize,
    ) -> bool {
        let (width, least) = (S::f32s::LEN, offsets.reduce_min());
        let reach = offsets.reduce_max().abs_diff(least) as usize;
        if reach >= 2 * width {
            return false;
        }
        let bytes = ((offsets - least) * 0x0404_0404 + 0x0302_0100).bitcast::<S::u8s>();
        for (row, &base) in self.bases.iter().enumerate() {
            let start = (base + least as isize) as usize;
            let (from, left) = (self.buffer.cast::<f32>(), self.buffer_elements - start);
            // SAFETY: the caller's promise; what is read beside the elements is still in the buffer.
            unsafe {
                let low = simd::load(simd, from.add(start), left);
                let high = match reach < width {
                    true => low,
                    false => simd::load(simd, from.add(start + width), left - width),
                };
                let words = low.concat_swizzle_dyn(high, bytes);
                simd::store(simd, self.to.at::<f32>(row, 0).add(lane), count, words);
            }
        }
        true
    }
}

impl Gather {
    /// Copies a tile that no guard cuts, unless an index is out of range. An index that rows or lanes
    /// share is resolved once.
    #[inline(never)]
    pub(super) unsafe fn look_up_tile<T: Copy>(
        &self,
        tile: &Tile,
        size: Size,
        views: &[View],
        own: &View,
    ) -> bool {
        let is_small = self.buffer_elements <= i32::MAX as usize
            && self.lookups.iter().all(|lookup| lookup.bound <= i32::MAX as isize);
        if !is_small {
            return false;
        }
        // SAFETY: the caller's promise.
        dispatch!(tile.frame.isa, simd => unsafe {
            self.look_up_rows::<_, T>(simd, tile, size, views, own)
        })
    }

    #[inline(always)]
    unsafe fn look_up_rows<S: Simd, T: Copy>(
        &self,
        simd: S,
        tile: &Tile,
        size: Size,
        views: &[View],
        own: &View,
    ) -> bool {
        let (corner, row_stride, lane_stride) = tile.locate(&self.place.index);
        let is_by_row = |lookup: &&Lookup| size.rows > 1 && views[lookup.indices].row != 0;
        let is_by_lane = |lookup: &&Lookup| views[lookup.indices].block != 0;
        let by_lane = || self.lookups.iter().filter(is_by_lane);
        let (mut bases, mut shared) = ([0; TOGETHER], [0; TOGETHER]);
        // SAFETY: the caller's promise; elements are read only once all their indices are known to be good.
        unsafe {
            for top in (0..size.rows).step_by(TOGETHER) {
                let bases = &mut bases[..TOGETHER.min(size.rows - top)];
                for (row, base) in (top..).zip(&mut *bases) {
                    *base = corner + row as isize * row_stride;
                }
                for lookup in self.lookups.iter().filter(|it| !is_by_lane(it)) {
                    for (row, base) in (top..).zip(&mut *bases) {
                        let Some(index) = lookup.index(views, row, 0) else { return false };
                        *base += index * lookup.stride;
                    }
                }
                let rows = Rows::<T> {
                    buffer: tile.frame.element(self.place.buffer, 0),
                    buffer_elements: self.buffer_elements,
                    bases,
                    to: View { start: own.at(top, 0), ..*own },
                };
                if own.block == 0 {
                    rows.each()
                        .for_each(|(from, to)| to.cast::<[T; BLOCK]>().write([*from; BLOCK]));
                    continue;
                }
                if lane_stride == 1 && by_lane().next().is_none() {
                    rows.copy(simd, size.lanes);
                    continue;
                }
                for first in (0..size.lanes).step_by(TOGETHER) {
                    let count = TOGETHER.min(size.lanes - first);
                    for (lane, offset) in shared[..count].iter_mut().enumerate() {
                        *offset = ((first + lane) as i32).wrapping_mul(lane_stride as i32);
                    }
                    for lookup in by_lane().filter(|it| !is_by_row(it)) {
                        if !lookup.advance(views, 0, first, &mut shared[..count]) {
                            return false;
                        }
                    }
                    if !by_lane().any(|it| is_by_row(&it)) {
                        rows.pick(simd, first, &mut shared, count);
                        continue;
                    }
                    for (row, (from, to)) in (top..).zip(rows.each()) {
                        let mut offsets = shared;
                        for lookup in by_lane().filter(is_by_row) {
                            if !lookup.advance(views, row, first, &mut offsets[..count]) {
                                return false;
                            }
                        }
                        pick_each(from, &offsets[..count], to.add(first));
                    }
                }
            }
        }
        true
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
            // SAFETY: the caller's promise.
            let Some(index) = (unsafe { lookup.index(views, row, lane) }) else {
                tile.frame.failed_lookup.fetch_min(lookup.number, Relaxed);
                return None;
            };
            Some(moved + index * lookup.stride)
        })
    }
}
