//! Finds the rows of the left operand. Those of f32 are read where they lie: there is no im2col.

use std::ops::Range;

use fearless_simd::prelude::*;
use half::slice::HalfFloatSliceExt;

use super::micro::{LONGEST_RUN, Operation, Run, STRIP};
use super::problem::Problem;
use crate::ir::Sizes;
use crate::plan::{BufferId, Role};
use crate::target::cpu::memory::{Frame, Scratch};
use crate::target::cpu::nest::{Guard, Index, Nest, affines_of};
use crate::target::cpu::simd::{self, dispatch};
use crate::tensor::{Scalar, bf16, f16};
use crate::{DType, Result};

/// A guard, with what each run adds to its index, and the least and greatest of those.
struct RunGuard {
    guard: Guard,
    steps: Vec<isize>,
    reach: (isize, isize),
}

pub struct Left {
    buffer: BufferId,
    dtype: DType,
    fill: Scalar,
    operation: Operation,
    /// Whether rows are copied, to be dense or of the type that the operation takes.
    converts: bool,
    /// Whether the rows of a matrix follow one another, as they will once converted.
    adjoins: bool,
    nest: Nest,
    index: Index,
    guards: Vec<RunGuard>,
    /// The reduced loops, as they lie in the buffer.
    stored_runs: Vec<Run>,
    /// The same with neighbours joined, for converting a row that meets no padding.
    joined_runs: Vec<Run>,
    /// The same, as the micro-kernel reads them: other types are first converted to dense rows of words.
    pub runs: Vec<Run>,
}

/// A block of rows, ready for the micro-kernel.
#[derive(Default)]
pub struct Rows {
    starts: Vec<[*const f32; STRIP]>,
    /// For each strip, where its part of `padding` starts, if it has one.
    padded: Vec<Option<usize>>,
    /// For each run, a bit for each row that lies in the padding.
    padding: Vec<u8>,
    converted: Scratch,
}

impl Rows {
    pub fn starts(&self) -> &[*const f32] {
        self.starts.as_flattened()
    }

    /// Whether a row lies in the padding in a run.
    #[cfg(target_arch = "x86_64")]
    #[inline]
    pub fn padding_of(&self, row: usize) -> impl Fn(usize) -> bool {
        let padding = self.padded[row / STRIP].map(|first| &self.padding[first..]);
        move |run| padding.is_some_and(|padding| padding[run] >> (row % STRIP) & 1 != 0)
    }

    /// The starts of a strip's rows, and their padding in some of the runs.
    #[inline]
    pub fn strip(&self, strip: usize, runs: &Range<usize>) -> (&[*const f32; STRIP], &[u8]) {
        let padding = self.padded[strip].map(|first| &self.padding[first..][runs.clone()]);
        (&self.starts[strip], padding.unwrap_or(&[]))
    }
}

/// Cuts contiguous words into even runs, none longer than [`LONGEST_RUN`].
fn split(offset: isize, length: usize) -> impl Iterator<Item = Run> {
    let pieces = length.div_ceil(LONGEST_RUN);
    (0..pieces).map(move |piece| {
        let (start, end) = (length * piece / pieces, length * (piece + 1) / pieces);
        Run { offset: offset + start as isize, length: end - start }
    })
}

fn joined(runs: &[Run]) -> Vec<Run> {
    let chains = runs.chunk_by(|run, next| run.offset + run.length as isize == next.offset);
    let length = |chain: &[Run]| chain.iter().map(|run| run.length).sum();
    chains.map(|chain| Run { offset: chain[0].offset, length: length(chain) }).collect()
}

impl Left {
    pub fn new(Problem { loops, left, operation, .. }: &Problem, sizes: &Sizes) -> Result<Self> {
        let nest = Nest::new(loops, &affines_of(left).collect::<Vec<_>>(), sizes)?;
        let nest = nest.without(Role::Column).with_at_least(1, Role::Row);
        let (index, guards) = (nest.index(&left.access.at, sizes)?, nest.guards(left, sizes)?);
        let reduced = nest.loops_of(Role::Reduced);
        let contiguous = reduced.clone().last().filter(|&last| {
            let is_unguarded = guards.iter().all(|each| each.index.strides[last] == 0);
            index.strides[last] == 1 && is_unguarded && !operation.is_window()
        });
        let taps = reduced.start..contiguous.unwrap_or(reduced.end);
        let length = contiguous.map_or(1, |last| nest.loops[last].extent);
        let offsets = nest.offsets(taps.clone(), &index).into_iter();
        let stored_runs: Vec<_> = offsets.flat_map(|offset| split(offset, length)).collect();
        let guards = guards.into_iter().map(|guard| {
            let steps = nest.offsets(taps.clone(), &guard.index).into_iter();
            let steps = steps.flat_map(|step| split(0, length).map(move |_| step)).collect();
            RunGuard { steps, reach: nest.reach(taps.clone(), &guard.index), guard }
        });
        let (guards, dtype) = (guards.collect(), left.fill.dtype());
        let runs = match dtype {
            DType::F32 => stored_runs.clone(),
            _ => {
                split(0, nest.extent(Role::Reduced).div_ceil(operation.values_per_word())).collect()
            }
        };
        let (buffer, operation) = (left.access.buffer, *operation);
        let (converts, rows) = (dtype != DType::F32, nest.loops_of(Role::Row));
        let adjoins = left.guards.is_empty()
            && taps.is_empty()
            && rows.len() == 1
            && index.strides[rows.start] == length as isize
            && length.is_multiple_of(operation.values_per_word());
        Ok(Self {
            buffer,
            dtype,
            fill: left.fill,
            operation,
            converts,
            adjoins,
            nest,
            index,
            guards,
            joined_runs: joined(&stored_runs),
            stored_runs,
            runs,
        })
    }

    /// For a kernel that takes each row as one run, without padding.
    pub fn dense(problem: &Problem, sizes: &Sizes) -> Result<Self> {
        let mut left = Self::new(problem, sizes)?;
        let follow = |end, run: &Run| (run.offset == end).then_some(end + run.length as isize);
        left.converts |= !left.guards.is_empty() || left.runs.iter().try_fold(0, follow).is_none();
        Ok(left)
    }

    pub fn extent(&self, role: Role) -> usize {
        self.nest.extent(role)
    }

    /// Whether a window spans much of the image, as dilated ones do, so that many taps lie outside it.
    pub fn has_wide_padding(&self) -> bool {
        let is_wide = |RunGuard { guard, reach: (first, last), .. }: &RunGuard| {
            last - first > 2 && 4 * (last - first) > guard.bound
        };
        self.guards.iter().any(is_wide)
    }

    /// If the rows stream from memory: the offset from a row's start of what rows some way on will
    /// be the first to read, and the words between rows.
    pub fn stream(&self) -> Option<(isize, isize)> {
        /// Enough words to cover the latency of memory.
        const DISTANCE: isize = 1024;
        let stride = self.index.strides[self.nest.loops_of(Role::Row).end - 1];
        let last = self.runs.iter().map(|run| run.offset).max()?;
        (self.dtype == DType::F32 && stride > 0)
            .then(|| (last + stride * (DISTANCE / stride).max(STRIP as isize), stride))
    }

    /// Readies some rows of one matrix of the batch.
    ///
    /// # Safety
    /// As [`Frame`] says.
    pub unsafe fn locate(
        &self,
        frame: &Frame,
        counters: &mut Vec<usize>,
        batch: usize,
        range: Range<usize>,
        rows: &mut Rows,
    ) {
        let (strips, row_loops) = (range.len().div_ceil(STRIP), self.nest.loops_of(Role::Row));
        counters.clear();
        counters.resize(self.nest.loops.len(), 0);
        self.nest.seek(self.nest.loops_of(Role::Batch), batch, counters);
        self.nest.seek(row_loops.clone(), range.start, counters);
        rows.starts.resize(strips, [std::ptr::null(); STRIP]);
        rows.padded.clear();
        rows.padded.resize(strips, None);
        rows.padding.clear();

        // A line is the rows along the innermost loop.
        let (inner, bytes, mut first) = (row_loops.end - 1, self.dtype.size() as isize, 0);
        while first < range.len() {
            let line = (self.nest.loops[inner].extent - counters[inner]).min(range.len() - first);
            let mut start = frame.element::<u8>(self.buffer, self.index.at(counters) * bytes);
            for slot in &mut rows.starts.as_flattened_mut()[first..first + line] {
                *slot = start.cast();
                start = start.wrapping_offset(self.index.strides[inner] * bytes);
            }
            for guard in &self.guards {
                guard.mark(counters, inner, first..first + line, rows);
            }
            first += line;
            self.nest.advance(row_loops.clone(), |at| if at == inner { line } else { 1 }, counters);
        }
        if self.converts {
            // SAFETY: the caller's promise.
            dispatch!(frame.isa, simd => unsafe { self.convert(simd, range.len(), rows) });
        }
        // The last row stands in for those that its strip lacks.
        let (last, within) = (strips - 1, (range.len() - 1) % STRIP);
        let start = rows.starts[last][within];
        rows.starts[last][within..].fill(start);
        if let Some(first) = rows.padded[last] {
            for bits in &mut rows.padding[first..first + self.stored_runs.len()] {
                *bits |= (*bits >> within & 1) * (u8::MAX << within);
            }
        }
    }

    /// Replaces the rows by dense copies, in the words that the operation takes.
    #[inline(always)]
    unsafe fn convert<S: Simd>(&self, simd: S, count: usize, rows: &mut Rows) {
        let value_bytes = 4 / self.operation.values_per_word();
        let row_bytes = (self.extent(Role::Reduced) * value_bytes).next_multiple_of(4);
        let converted = rows.converted.reserve::<u8>(count * row_bytes);
        let (first, bytes) = (rows.starts[0][0].cast::<u8>(), self.dtype.size() as isize);
        if self.adjoins {
            // SAFETY: the rows are one run, for which there is room.
            unsafe { self.convert_run(simd, first, converted, count * self.extent(Role::Reduced)) };
        }
        for row in 0..count {
            let (start, mut to) = (
                &mut rows.starts[row / STRIP][row % STRIP],
                converted.wrapping_add(row * row_bytes),
            );
            let source = std::mem::replace(start, to.cast()).cast::<u8>();
            if self.adjoins {
                continue;
            }
            let padded = rows.padded[row / STRIP];
            let runs = if padded.is_some() { &self.stored_runs } else { &self.joined_runs };
            for (position, run) in runs.iter().enumerate() {
                let is_padding =
                    |first: usize| rows.padding[first + position] >> (row % STRIP) & 1 != 0;
                let from = source.wrapping_offset(run.offset * bytes);
                // SAFETY: the run is read only where its guards hold, and the row has room for all runs.
                unsafe {
                    match padded.is_some_and(is_padding) {
                        true => self.fill_run(to, run.length),
                        false => self.convert_run(simd, from, to, run.length),
                    }
                }
                to = to.wrapping_add(run.length * value_bytes);
            }
        }
        rows.padded.fill(None);
    }

    unsafe fn fill_run(&self, to: *mut u8, length: usize) {
        // SAFETY: the caller vouches for `length` values.
        unsafe {
            match self.operation {
                Operation::Bytes => to.write_bytes(self.fill.bits() as u8 ^ 128, length),
                Operation::Pairs => std::slice::from_raw_parts_mut(to.cast(), length)
                    .fill(self.fill.to_i128() as i16),
                _ => to.cast::<f32>().write_bytes(0, length),
            }
        }
    }

    #[inline(always)]
    unsafe fn convert_run<S: Simd>(&self, simd: S, from: *const u8, to: *mut u8, length: usize) {
        use std::slice::{from_raw_parts as read, from_raw_parts_mut as write};
        #[inline(always)]
        fn map<A: Copy, B>(from: &[A], to: &mut [B], convert: impl Fn(A) -> B) {
            to.iter_mut().zip(from).for_each(|(to, from)| *to = convert(*from));
        }
        // SAFETY: the caller vouches for `length` values on each side.
        unsafe {
            match (self.dtype, self.operation) {
                (DType::F32, _) => to.copy_from_nonoverlapping(from, 4 * length),
                (DType::F16, _) => {
                    read(from.cast::<f16>(), length).convert_to_f32_slice(write(to.cast(), length))
                }
                (DType::BF16, _) => {
                    read(from.cast::<bf16>(), length).convert_to_f32_slice(write(to.cast(), length))
                }
                (_, Operation::Bytes) => flip_signs(simd, from, to, length),
                (DType::I8, _) => {
                    map::<i8, i16>(read(from.cast(), length), write(to.cast(), length), i16::from)
                }
                _ => map::<u8, i16>(read(from, length), write(to.cast(), length), i16::from),
            }
        }
    }
}

/// Adds 128 to each byte. Only AVX-512 multiplies bytes, and its loads and stores need no alignment.
#[inline(always)]
unsafe fn flip_signs<S: Simd>(simd: S, from: *const u8, to: *mut u8, length: usize) {
    let words = length / 4;
    // SAFETY: the caller vouches for `length` bytes on each side.
    unsafe {
        for word in (0..words).step_by(S::f32s::LEN) {
            let codes = simd::load(simd, from.add(4 * word).cast(), words - word);
            let flipped = codes.bitcast::<S::u32s>() ^ 0x8080_8080;
            simd::store(simd, to.add(4 * word).cast(), words - word, flipped.bitcast());
        }
        for at in (4 * words..length).take(3) {
            *to.add(at) = *from.add(at) ^ 128;
        }
    }
}

impl RunGuard {
    /// Records where the guard fails for a line of rows, which starts at `counters`.
    #[inline]
    fn mark(&self, counters: &[usize], inner: usize, line: Range<usize>, rows: &mut Rows) {
        let (first, stride) = (self.guard.index.at(counters), self.guard.index.strides[inner]);
        let [low, high] = [self.reach.0, self.reach.1]
            .map(|end| self.guard.span(first + end, stride, line.len()));
        let inside = low.start.max(high.start)..low.end.min(high.end);
        for step in (0..inside.start).chain(inside.end.max(inside.start)..line.len()) {
            let (row, value) = (line.start + step, first + stride * step as isize);
            let start = *rows.padded[row / STRIP].get_or_insert(rows.padding.len());
            rows.padding.resize(rows.padding.len().max(start + self.steps.len()), 0);
            let bit = 1 << (row % STRIP);
            for (bits, step) in rows.padding[start..].iter_mut().zip(&self.steps) {
                *bits |= if self.guard.admits(value + step) { 0 } else { bit };
            }
        }
    }
}
