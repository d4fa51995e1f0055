//! Moves tiles between buffers and registers.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::lookup::Lookup;
use super::{BLOCK, Chain, Size, Tile, ValueId, View};
use crate::plan::BufferId;
use crate::target::cpu::finish::Matrix;
use crate::target::cpu::nest::{Guard, Index};
use crate::target::cpu::simd::{self, dispatch, transpose};
use crate::tensor::Scalar;

/// Up to this length, a call to copy each row would cost more than the copying.
const SHORT_ROW: usize = 256;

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
    pub(super) fn view(&self, tile: &Tile, first: isize, row_stride: isize) -> View {
        let bytes = self.element_bytes as isize;
        let start = tile.frame.element(self.buffer, first.wrapping_mul(bytes));
        View { start, row: row_stride * bytes, block: BLOCK * self.element_bytes }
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

impl Gather {
    /// Points the value's view at the elements where they lie if that is possible, and otherwise copies
    /// them to it, and writes no lane past `size`.
    ///
    /// # Safety
    /// Wherever the guards and lookups allow a read, it is within the buffer. The view has room for `size`.
    #[inline]
    pub(super) unsafe fn load(&self, tile: &Tile, size: Size, views: &mut [View], value: ValueId) {
        let (first, row_stride, lane_stride) = tile.locate(&self.place.index);
        let is_one_jump = |lookup: &Lookup| {
            let indices = &views[lookup.indices];
            indices.block == 0 && (indices.row == 0 || size.rows == 1)
        };
        if self.lookups.iter().all(is_one_jump)
            && self.is_unguarded(tile, size)
            // SAFETY: the caller's promise.
            && let Some(moved) = unsafe { self.look_up(tile, views, 0, 0) }
        {
            let (first, buffer) = (first + moved, self.place.buffer);
            // A last, partial block reads on into the buffer, but never past its end.
            let last_row = first + (row_stride * (size.rows as isize - 1)).max(0);
            let end = last_row as usize + size.lanes.next_multiple_of(BLOCK);
            if lane_stride == 1 && end <= self.buffer_elements {
                views[value] = self.place.view(tile, first, row_stride);
                return;
            }
            let own = &views[value];
            if self.place.element_bytes == 4 && row_stride == 1 && own.block != 0 && size.rows > 2 {
                let from = Matrix { start: tile.frame.element(buffer, first), stride: lane_stride };
                let turned = Size { rows: size.lanes, lanes: size.rows };
                // SAFETY: the caller's promise.
                unsafe {
                    transpose(
                        tile.frame.isa,
                        turned,
                        |lane| from.at(lane, 0),
                        size.lanes,
                        |row| own.at(row, 0),
                    )
                };
                return;
            }
        }
        // SAFETY: the caller's promise.
        unsafe {
            by_size!(self.place.element_bytes, self.copy_as(tile, size, views, &views[value]))
        };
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

    unsafe fn copy_as<T: bytemuck::Pod>(
        &self,
        tile: &Tile,
        size: Size,
        views: &[View],
        own: &View,
    ) {
        let (first, row_stride, lane_stride) = tile.locate(&self.place.index);
        let fill: T = bytemuck::pod_read_unaligned(self.fill.bytes());
        let looks_up_lanes = self.lookups.iter().any(|lookup| views[lookup.indices].block != 0);
        let guards = if self.is_unguarded(tile, size) { &[] } else { &self.guards[..] };
        let is_dense =
            size_of::<T>() == 4 && matches!(lane_stride, 1 | 2) && self.lookups.is_empty();
        let is_whole = !is_dense && guards.is_empty();
        // SAFETY: the caller's promise.
        if is_whole && unsafe { self.look_up_tile::<T>(tile, size, views, own) } {
            return;
        }
        let spans = Spans::new(guards, tile, size);
        if is_dense {
            let start = tile.frame.element(self.place.buffer, first);
            let (from, fill) = (Matrix { start, stride: row_stride }, self.fill.bits() as u32);
            // SAFETY: the caller's promise.
            return dispatch!(tile.frame.isa, simd => unsafe {
                copy_words(simd, from, lane_stride == 2, &spans, f32::from_bits(fill), own)
            });
        }
        for row in 0..size.rows {
            let span = spans.of(row);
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
}

/// The lanes of each row of a tile at which all guards hold.
struct Spans<'a> {
    size: Size,
    rows: Range<usize>,
    lanes: Range<usize>,
    /// The tile and its guards, if one of them moves along both rows and lanes.
    slanted: Option<(&'a Tile<'a>, &'a [Guard])>,
}

impl<'a> Spans<'a> {
    #[inline]
    fn new(guards: &'a [Guard], tile: &'a Tile, size: Size) -> Self {
        let mut spans = Self { size, rows: 0..size.rows, lanes: 0..size.lanes, slanted: None };
        for guard in guards {
            match tile.locate(&guard.index) {
                (first, 0, stride) => {
                    narrow(&mut spans.lanes, guard.span(first, stride, size.lanes))
                }
                (first, stride, 0) => narrow(&mut spans.rows, guard.span(first, stride, size.rows)),
                _ => spans.slanted = Some((tile, guards)),
            }
        }
        spans
    }

    #[inline(always)]
    fn of(&self, row: usize) -> Range<usize> {
        let mut span = if self.rows.contains(&row) { self.lanes.clone() } else { 0..0 };
        if let Some((tile, guards)) = self.slanted {
            for guard in guards {
                let (first, row_stride, lane_stride) = tile.locate(&guard.index);
                let first = first + row as isize * row_stride;
                narrow(&mut span, guard.span(first, lane_stride, self.size.lanes));
            }
        }
        span
    }
}

#[inline]
fn narrow(span: &mut Range<usize>, other: Range<usize>) {
    *span = span.start.max(other.start)..span.end.min(other.end);
}

/// Copies 32-bit values, or `every_other` one of each row. Rows are too short for calls to pay.
#[inline(always)]
unsafe fn copy_words<S: Simd>(
    simd: S,
    from: Matrix,
    every_other: bool,
    spans: &Spans,
    fill: f32,
    to: &View,
) {
    let (lanes, fill) = (S::f32s::LEN, S::f32s::splat(simd, fill));
    for row in 0..spans.size.rows {
        let (span, to) = (spans.of(row), to.at::<f32>(row, 0));
        // SAFETY: the caller's promise; rows have room for whole blocks, and only the span is read.
        unsafe {
            let after = if span.is_empty() { 0 } else { span.end };
            for margin in [0..span.start.min(after), after..spans.size.lanes] {
                for lane in margin.clone().step_by(lanes) {
                    simd::store(simd, to.add(lane), margin.end - lane, fill);
                }
            }
            for lane in span.clone().step_by(lanes) {
                let count = span.end - lane;
                let words = if every_other {
                    let (start, reach) = (from.at(row, 2 * lane), 2 * count - 1);
                    let second =
                        simd::load(simd, start.wrapping_add(lanes), reach.saturating_sub(lanes));
                    simd::load(simd, start, reach).unzip_low(second)
                } else {
                    simd::load(simd, from.at(row, lane), count)
                };
                simd::store(simd, to.add(lane), count, words);
            }
        }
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
