//! Moves tiles between buffers and registers.

use std::sync::atomic::Ordering::Relaxed;

use super::{BLOCK, Chain, Size, Tile, ValueId, View};
use crate::plan::BufferId;
use crate::target::cpu::nest::{Guard, Index};
use crate::target::cpu::simd::{dispatch, transpose};
use crate::tensor::Scalar;

/// Up to this length, a call to copy each row would cost more than the copying.
const SHORT_ROW: usize = 256;

/// The lanes whose indices are checked together.
const LOOKED_UP: usize = 128;

/// Calls a method that is generic over the unsigned type of an element's size.
macro_rules! by_size {
    ($bytes:expr, $on:ident.$method:ident($($argument:expr),*)) => {
        match $bytes {
            1 => $on.$method::<u8>($($argument),*),
            2 => $on.$method::<u16>($($argument),*),
            4 => $on.$method::<u32>($($argument),*),
            _ => $on.$method::<u64>($($argument),*),
        }
    };
}

/// An element of a buffer for each point of a nest.
#[derive(Clone)]
pub struct Place {
    pub buffer: BufferId,
    pub index: Index,
    pub element_bytes: usize,
}

/// A [`crate::plan::Lookup`], whose indices are i64.
pub struct Lookup {
    pub indices: ValueId,
    pub bound: isize,
    pub stride: isize,
    /// Its position among the region's lookups.
    pub number: usize,
}

/// A load, with all that may stand in its way.
pub struct Gather {
    pub place: Place,
    pub buffer_elements: usize,
    pub guards: Vec<Guard>,
    pub fill: Scalar,
    pub lookups: Vec<Lookup>,
}

impl Place {
    #[inline]
    fn view(&self, tile: &Tile, first: isize, row_stride: isize) -> View {
        let bytes = self.element_bytes as isize;
        let start = tile.frame.element(self.buffer, first.wrapping_mul(bytes));
        View { start, row: row_stride * bytes, block: BLOCK * self.element_bytes }
    }

    /// The tile where it lies in the buffer, if its rows are contiguous.
    #[inline]
    pub(super) fn contiguous(&self, tile: &Tile) -> Option<View> {
        let (first, row_stride, lane_stride) = tile.locate(&self.index);
        (lane_stride == 1).then(|| self.view(tile, first, row_stride))
    }

    /// # Safety
    /// The tile lies within the buffer, and `value` covers it.
    pub(super) unsafe fn store(&self, tile: &Tile, value: &View) {
        // SAFETY: the caller's promise.
        unsafe { by_size!(self.element_bytes, self.store_as(tile, value)) }
    }

    unsafe fn store_as<T: Copy>(&self, tile: &Tile, value: &View) {
        let (first, row_stride, lane_stride) = tile.locate(&self.index);
        let corner = tile.frame.element::<T>(self.buffer, first);
        if corner.cast() == value.start {
            return;
        }
        if size_of::<T>() == 4
            && row_stride == 1
            && lane_stride != 0
            && value.block != 0
            && tile.size.rows > 2
        {
            let to = |lane: usize| corner.wrapping_offset(lane as isize * lane_stride).cast();
            // SAFETY: the caller's promise.
            return unsafe {
                transpose(tile.frame.isa, tile.size, |row| value.at(row, 0), tile.size.rows, to)
            };
        }
        if size_of::<T>() == 4
            && lane_stride == 1
            && row_stride != 0
            && tile.size.lanes <= SHORT_ROW
        {
            let (from, to) = (std::slice::from_ref(value), self.view(tile, first, row_stride));
            // SAFETY: the caller's promise.
            return unsafe { Chain::COPY.apply(tile.frame.isa, from, &to, tile.size) };
        }
        // Along a reduced loop, a store that does not move happens once.
        let rows = if row_stride == 0 { 1 } else { tile.size.rows };
        let lanes = if lane_stride == 0 { 1 } else { tile.size.lanes };
        for row in 0..rows {
            // SAFETY: the caller's promise.
            unsafe {
                let to = corner.offset(row as isize * row_stride);
                copy(value.at(row, 0), (value.block != 0).into(), to, lane_stride, lanes);
            }
        }
    }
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

impl Gather {
    /// Gives the elements where they lie if that is possible, and otherwise copies them to `own`.
    ///
    /// # Safety
    /// Wherever the guards and lookups allow a read, it is within the buffer. `own` has room for `size`.
    #[inline]
    pub(super) unsafe fn load(&self, tile: &Tile, size: Size, views: &[View], own: View) -> View {
        let (first, row_stride, lane_stride) = tile.locate(&self.place.index);
        if lane_stride == 1 && self.lookups.is_empty() && self.is_unguarded(tile, size) {
            // A last, partial block reads on into the buffer, but never past its end.
            let last_row = first + (row_stride * (size.rows as isize - 1)).max(0);
            if last_row as usize + size.lanes.next_multiple_of(BLOCK) <= self.buffer_elements {
                return self.place.view(tile, first, row_stride);
            }
        }
        // SAFETY: the caller's promise.
        unsafe { by_size!(self.place.element_bytes, self.copy_as(tile, size, views, own)) };
        own
    }

    /// Whether every guard holds at all four corners, and so throughout.
    #[inline]
    fn is_unguarded(&self, tile: &Tile, size: Size) -> bool {
        self.guards.iter().all(|guard| {
            let (first, row_stride, lane_stride) = tile.locate(&guard.index);
            let down = row_stride * (size.rows as isize - 1);
            let across = lane_stride * (size.lanes as isize - 1);
            [0, down, across, down + across].iter().all(|step| guard.admits(first + step))
        })
    }

    unsafe fn copy_as<T: bytemuck::Pod>(&self, tile: &Tile, size: Size, views: &[View], own: View) {
        let (first, row_stride, lane_stride) = tile.locate(&self.place.index);
        let fill: T = bytemuck::pod_read_unaligned(self.fill.bytes());
        let looks_up_lanes = self.lookups.iter().any(|lookup| views[lookup.indices].block != 0);
        let guards = if self.is_unguarded(tile, size) { &[] } else { &self.guards[..] };
        if size_of::<T>() == 4
            && row_stride == 1
            && own.block != 0
            && size.rows > 2
            && guards.is_empty()
            && self.lookups.is_empty()
        {
            let from = |lane: usize| {
                tile.frame
                    .element::<f32>(self.place.buffer, first + lane as isize * lane_stride)
                    .cast_const()
            };
            let turned = Size { rows: size.lanes, lanes: size.rows };
            // SAFETY: the caller's promise.
            return unsafe {
                transpose(tile.frame.isa, turned, from, size.lanes, |row| own.at(row, 0))
            };
        }
        if looks_up_lanes
            && guards.is_empty()
            // SAFETY: the caller's promise.
            && unsafe { self.look_up_lanes::<T>(tile, size, views, own) }
        {
            return;
        }
        for row in 0..size.rows {
            let mut span = 0..size.lanes;
            for guard in guards {
                let (first, row_stride, lane_stride) = tile.locate(&guard.index);
                let own = guard.span(first + row as isize * row_stride, lane_stride, size.lanes);
                span = span.start.max(own.start)..span.end.min(own.end);
            }
            let from =
                tile.frame.element::<T>(self.place.buffer, first + row as isize * row_stride);
            let from =
                |lane: usize, moved| from.wrapping_offset(lane as isize * lane_stride + moved);
            // SAFETY: the caller's promise; only lanes in `span` with good indices are read.
            unsafe {
                let to = std::slice::from_raw_parts_mut(own.at::<T>(row, 0), size.lanes);
                if span.is_empty() {
                    to.fill(fill);
                    continue;
                }
                to[..span.start].fill(fill);
                to[span.end..].fill(fill);
                if looks_up_lanes {
                    for lane in span {
                        to[lane] = self
                            .look_up(tile, views, row, lane)
                            .map_or(fill, |moved| *from(lane, moved));
                    }
                } else if let Some(moved) = self.look_up(tile, views, row, 0) {
                    let to = &mut to[span.clone()];
                    copy(from(span.start, moved), lane_stride, to.as_mut_ptr(), 1, to.len());
                } else {
                    to.fill(fill);
                }
            }
        }
    }

    /// Copies a tile whose lanes have indices of their own, unless one is out of range. Indices that
    /// all rows share are resolved once.
    unsafe fn look_up_lanes<T: Copy>(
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
        dispatch!(tile.frame.isa, _simd => unsafe {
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
                for row in 0..size.rows {
                    let mut base = [first + row as isize * row_stride];
                    for lookup in by_row().filter(|it| !is_by_lane(it)) {
                        is_valid &= lookup.advance(views, row, 0, &mut base);
                    }
                    let mut moved = &*shared;
                    if by_row().any(|it| is_by_lane(&it)) {
                        offsets.copy_from_slice(shared);
                        for lookup in by_row().filter(is_by_lane) {
                            is_valid &= lookup.advance(views, row, start, offsets);
                        }
                        moved = offsets;
                    }
                    if is_valid {
                        let from = tile.frame.element::<T>(self.place.buffer, base[0]);
                        let to = std::slice::from_raw_parts_mut(own.at::<T>(row, 0).add(start), count);
                        for (to, &offset) in to.iter_mut().zip(moved) {
                            *to = *from.wrapping_offset(offset);
                        }
                    }
                }
            }
            is_valid
        })
    }

    /// How far the lookups move an element. An index out of range is recorded in the frame.
    #[inline]
    unsafe fn look_up(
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

#[inline]
unsafe fn copy<T: Copy>(
    from: *const T,
    from_stride: isize,
    to: *mut T,
    to_stride: isize,
    count: usize,
) {
    // SAFETY: the caller vouches for `count` elements at each stride, which do not overlap.
    unsafe {
        match (from_stride, to_stride) {
            (1, 1) => to.copy_from_nonoverlapping(from, count),
            // A known stride becomes shuffles.
            (2, 1) => (0..count).for_each(|step| *to.add(step) = *from.add(2 * step)),
            (0, 1) => std::slice::from_raw_parts_mut(to, count).fill(*from),
            _ => {
                for step in 0..count as isize {
                    *to.offset(step * to_stride) = *from.offset(step * from_stride);
                }
            }
        }
    }
}

/// Writes the values of an index as i64.
///
/// # Safety
/// `own` has room for `size`.
pub(super) unsafe fn count(index: &Index, tile: &Tile, size: Size, own: &View) {
    let (first, row_stride, lane_stride) = tile.locate(index);
    for row in 0..size.rows {
        // SAFETY: the caller's promise.
        let to = unsafe { std::slice::from_raw_parts_mut(own.at::<i64>(row, 0), size.lanes) };
        let mut value = first.wrapping_add(row_stride.wrapping_mul(row as isize));
        for slot in to {
            *slot = value as i64;
            value = value.wrapping_add(lane_stride);
        }
    }
}
