//! The micro-kernel: a few rows of the left operand against one panel of the right, in registers.
//!
//! Operands are 32-bit words. They are typed as f32, though integer operations pack several values in one.

use std::hint::select_unpredictable;

use fearless_simd::prelude::*;

use crate::target::cpu::finish::{Finish, Matrix};
use crate::target::cpu::memory::LINE;
use crate::target::cpu::simd::{self, Isa, dispatch, math};
use crate::target::cpu::tile::Size;

/// The most rows that one call handles.
pub const STRIP: usize = 6;

/// The longest [`Run`] that may meet padding.
pub const LONGEST_RUN: usize = 1024;

/// A Xeon's core reads memory a third faster in this many places at once than in one.
const STREAMS: usize = 4;

static ZEROS: [f32; LONGEST_RUN] = [0.0; LONGEST_RUN];
static LOWEST: [f32; 64] = [f32::NEG_INFINITY; 64];

/// How many registers wide a panel is: as many as leave room for a strip's sums and the operands.
const fn panel_vectors(lanes: usize) -> usize {
    if lanes == 16 || cfg!(target_arch = "aarch64") { 4 } else { 2 }
}

/// The most columns that one call handles.
pub fn panel_width(isa: Isa) -> usize {
    panel_vectors(isa.lanes()) * isa.lanes()
}

/// What the micro-kernel does with each word of a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    /// Multiplies it by a row of the panel.
    Floats,
    /// The same, for a panel of f16 values.
    Halves,
    /// The same, for a panel of bf16 values.
    Brains,
    /// The same, for two i16 values in a word.
    Pairs,
    /// The same, for four i8 values. Those on the left have 128 added, which the panel's first row undoes.
    Bytes,
    /// Takes a word for each column from there on, and multiplies each by its word of the panel.
    Depthwise,
    /// Takes a word for each column from there on, and reads no panel.
    Sum,
    Max,
}

impl Operation {
    /// An enum cannot be a const parameter, so it travels as its number.
    pub const fn numbered(number: u8) -> Self {
        use Operation::*;
        [Floats, Halves, Brains, Pairs, Bytes, Depthwise, Sum, Max][number as usize]
    }

    /// The size of an entry of the panel.
    pub const fn weight_bytes(self) -> usize {
        if matches!(self, Self::Halves | Self::Brains) { 2 } else { 4 }
    }

    /// Reads one of the registers in a row of the panel.
    ///
    /// # Safety
    /// The row has it.
    #[inline(always)]
    pub unsafe fn load_weights<S: Simd>(self, simd: S, row: *const f32, vector: usize) -> S::f32s {
        // SAFETY: the caller's promise.
        unsafe {
            let from = row.byte_add(vector * S::f32s::LEN * self.weight_bytes());
            match self {
                Self::Halves => simd::load_f16(simd, from.cast()),
                Self::Brains => simd::load_bf16(simd, from.cast()),
                _ => from.cast::<S::f32s>().read_unaligned(),
            }
        }
    }

    pub const fn sums_integers(self) -> bool {
        matches!(self, Self::Pairs | Self::Bytes)
    }

    pub fn values_per_word(self) -> usize {
        match self {
            Self::Pairs => 2,
            Self::Bytes => 4,
            _ => 1,
        }
    }

    /// Whether each column reads its own channel of the left operand.
    pub const fn is_window(self) -> bool {
        matches!(self, Self::Depthwise | Self::Sum | Self::Max)
    }
}

/// Contiguous words of the left operand, at one offset from the start of each row.
///
/// A matrix has a single run, and a channels-last convolution one for each tap.
#[derive(Clone, Copy)]
pub struct Run {
    pub offset: isize,
    pub length: usize,
}

/// Memory that is wanted soon. Two cache lines of it are fetched for each row of the panel.
#[derive(Clone, Copy)]
pub struct Upcoming {
    start: *const u8,
    step: usize,
}

impl Upcoming {
    /// Some words from `start` on, in the course of `depth` rows of a panel.
    #[inline]
    pub fn words(start: *const f32, words: usize, depth: usize) -> Self {
        Self { start: start.cast(), step: (4 * words).div_ceil(depth).min(2 * LINE) }
    }

    /// One strip's share of the packed weights that follow `depth` rows of a panel.
    #[inline]
    pub fn after(panel: Matrix, depth: usize, strip: usize, strips: usize) -> Self {
        let (row_bytes, step) =
            (4 * panel.stride as usize, if strips < 4 { 2 * LINE } else { LINE });
        // One strip alone reads the weights as a stream, which the processor foresees.
        match strips > 1 && strip * step < row_bytes {
            true => Self {
                start: panel.at(depth, 0).cast::<u8>().wrapping_add(strip * step * depth),
                step,
            },
            false => Self { start: panel.start.cast(), step: 0 },
        }
    }
}

#[derive(Clone, Copy)]
pub struct Product<'a> {
    /// Where each row starts. Those past `size.rows` repeat a row, and their results are dropped.
    pub rows: &'a [*const f32; STRIP],
    /// For a window, the channel of the first column.
    pub channel: usize,
    pub runs: &'a [Run],
    /// Whether every run is one word long.
    pub is_scattered: bool,
    /// Whether these are the only rows, and so few that reading the panel is all the work.
    pub is_alone: bool,
    /// For each run, a bit for each row that reads padding there. Empty if none does.
    pub padding: &'a [u8],
    /// Whether a run in which all rows read padding may be left out.
    pub skips_padding: bool,
    /// One row for each word of the runs, readable up to a whole register.
    pub panel: Matrix,
    pub upcoming: Upcoming,
    pub size: Size,
    /// Its rows from `first_row` on take the results.
    pub finish: &'a Finish,
    pub first_row: usize,
}

type Kernel = unsafe fn(Isa, &Product);

/// The kernels of one height, by their width in registers.
macro_rules! widths {
    ($operation:ident, $rows:expr) => {{
        const OPERATION: u8 = Operation::$operation as u8;
        &[
            kernel::<OPERATION, { $rows }, 1> as Kernel,
            kernel::<OPERATION, { $rows }, 2>,
            kernel::<OPERATION, { $rows }, 3>,
            kernel::<OPERATION, { $rows }, 4>,
        ]
    }};
}

impl Product<'_> {
    /// # Safety
    /// The operands and the finish's matrices are valid as the fields describe them.
    #[inline]
    pub unsafe fn compute(&self, isa: Isa, operation: Operation) {
        let kernels = match (operation, self.size.rows) {
            (Operation::Floats, 1) => widths!(Floats, 1),
            (Operation::Floats, 2) => widths!(Floats, 2),
            (Operation::Floats, 3 | 4) => widths!(Floats, 4),
            (Operation::Floats, _) => widths!(Floats, STRIP),
            (Operation::Halves, 1) => widths!(Halves, 1),
            (Operation::Halves, _) => widths!(Halves, STRIP),
            (Operation::Brains, 1) => widths!(Brains, 1),
            (Operation::Brains, _) => widths!(Brains, STRIP),
            (Operation::Pairs, 1 | 2) => widths!(Pairs, 2),
            (Operation::Pairs, _) => widths!(Pairs, STRIP),
            (Operation::Bytes, 1 | 2) => widths!(Bytes, 2),
            (Operation::Bytes, _) => widths!(Bytes, STRIP),
            (Operation::Depthwise, _) => widths!(Depthwise, STRIP),
            (Operation::Sum, _) => widths!(Sum, STRIP),
            (Operation::Max, _) => widths!(Max, STRIP),
        };
        // SAFETY: the caller's promise.
        unsafe { kernels[(self.size.lanes - 1) >> isa.lanes().trailing_zeros()](isa, self) }
    }
}

/// Multiplies rows of `depth` f32 values by a panel, and calls `meanwhile` before each strip.
///
/// # Safety
/// `left` and the finish's matrices cover `size`, and the panel has `depth` rows.
pub unsafe fn multiply(
    isa: Isa,
    left: Matrix,
    depth: usize,
    panel: Matrix,
    size: Size,
    finish: &Finish,
    meanwhile: &mut dyn FnMut(),
) {
    for (strip, first) in (0..size.rows).step_by(STRIP).enumerate() {
        meanwhile();
        let product = Product {
            rows: &std::array::from_fn(|row| {
                left.at((first + row).min(size.rows - 1), 0).cast_const()
            }),
            channel: 0,
            runs: &[Run { offset: 0, length: depth }],
            is_scattered: false,
            is_alone: false,
            padding: &[],
            skips_padding: false,
            panel,
            upcoming: Upcoming::after(panel, depth, strip, size.rows.div_ceil(STRIP)),
            size: Size { rows: STRIP.min(size.rows - first), ..size },
            finish,
            first_row: first,
        };
        // SAFETY: the caller's promise.
        unsafe { product.compute(isa, Operation::Floats) };
    }
}

unsafe fn kernel<const OPERATION: u8, const ROWS: usize, const VECTORS: usize>(
    isa: Isa,
    product: &Product,
) {
    // SAFETY: the caller's promise.
    dispatch!(isa, simd => unsafe { Sums::<_, OPERATION, ROWS, VECTORS>::compute(simd, product) });
}

struct Sums<S: Simd, const OPERATION: u8, const ROWS: usize, const VECTORS: usize> {
    simd: S,
    sums: [[S::f32s; VECTORS]; ROWS],
    panel: *const f32,
    upcoming: *const u8,
}

impl<S: Simd, const OPERATION: u8, const ROWS: usize, const VECTORS: usize>
    Sums<S, OPERATION, ROWS, VECTORS>
{
    const OPERATION: Operation = Operation::numbered(OPERATION);

    /// Whether this instruction set ever runs this kernel. Others are not compiled.
    const IS_USED: bool = VECTORS <= panel_vectors(S::f32s::LEN)
        && (S::f32s::LEN == 16 || !matches!(Self::OPERATION, Operation::Bytes));

    #[inline(always)]
    unsafe fn compute(simd: S, product: &Product) {
        if const { Self::IS_USED } {
            let is_max = matches!(Self::OPERATION, Operation::Max);
            let filler = if is_max { LOWEST.as_ptr() } else { ZEROS.as_ptr() };
            let (panel, upcoming) = (product.panel.start.cast_const(), product.upcoming.start);
            // SAFETY: the caller's promise.
            unsafe {
                let sums = [[S::f32s::splat(simd, *filler); VECTORS]; ROWS];
                let mut state = Self { simd, sums, panel, upcoming };
                if const { matches!(Self::OPERATION, Operation::Bytes) } {
                    state.sums = [state.next_panel_row(product); ROWS];
                }
                // A window's loop is compiled apart for whole registers, which it loads without a mask.
                if const { Self::OPERATION.is_window() }
                    && product.size.lanes == VECTORS * S::f32s::LEN
                {
                    state.sweep(product, filler, VECTORS * S::f32s::LEN);
                } else {
                    state.sweep(product, filler, product.size.lanes);
                }
                product.finish.from(product.first_row, 0).apply(simd, state.sums, product.size);
            }
        }
    }

    #[inline(always)]
    unsafe fn sweep(&mut self, product: &Product, filler: *const f32, columns: usize) {
        let mut starts = [filler; ROWS];
        for (start, row) in starts.iter_mut().zip(product.rows) {
            *start = row.wrapping_add(product.channel);
        }
        if const {
            Self::OPERATION.is_window()
                || (ROWS == STRIP && matches!(Self::OPERATION, Operation::Floats))
        } && product.is_scattered
            && product.padding.is_empty()
        {
            for run in product.runs {
                // SAFETY: the caller's promise.
                unsafe { self.step(product, starts, run.offset, columns) };
            }
            return;
        }
        for (position, run) in product.runs.iter().enumerate() {
            let (mut rows, padding) = (starts, product.padding.get(position).copied().unwrap_or(0));
            if const { matches!(Self::OPERATION, Operation::Floats) }
                && padding.trailing_ones() as usize >= ROWS
                && product.skips_padding
            {
                self.panel = self.panel.wrapping_offset(run.length as isize * product.panel.stride);
                continue;
            }
            for (row, start) in rows.iter_mut().enumerate() {
                *start = select_unpredictable(
                    padding >> row & 1 == 0,
                    start.wrapping_offset(run.offset),
                    filler,
                );
            }
            let mut done = 0;
            if const { ROWS <= 2 } && product.is_alone {
                let (start, part) = (self.panel, run.length / STREAMS);
                for step in 0..part {
                    for term in (0..STREAMS).map(|stream| (stream * part + step) as isize) {
                        self.panel = start.wrapping_offset(term * product.panel.stride);
                        // SAFETY: the caller's promise.
                        unsafe { self.step(product, rows, term, columns) };
                    }
                }
                done = STREAMS * part;
            }
            for step in done..if Self::OPERATION.is_window() { 1 } else { run.length } {
                // SAFETY: the caller's promise.
                unsafe { self.step(product, rows, step as isize, columns) };
                if const { !Self::OPERATION.is_window() } {
                    simd::prefetch(self.upcoming);
                    simd::prefetch(self.upcoming.wrapping_add(LINE));
                    self.upcoming = self.upcoming.wrapping_add(product.upcoming.step);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn next_panel_row(&mut self, product: &Product) -> [S::f32s; VECTORS] {
        let mut row = [S::f32s::splat(self.simd, 0.0); VECTORS];
        if const { !matches!(Self::OPERATION, Operation::Sum | Operation::Max) } {
            for (vector, words) in row.iter_mut().enumerate() {
                // SAFETY: the caller's promise.
                *words = unsafe { Self::OPERATION.load_weights(self.simd, self.panel, vector) };
            }
            self.panel = self.panel.wrapping_offset(product.panel.stride);
        }
        row
    }

    #[inline(always)]
    unsafe fn step(
        &mut self,
        product: &Product,
        rows: [*const f32; ROWS],
        offset: isize,
        columns: usize,
    ) {
        let (simd, lanes) = (self.simd, S::f32s::LEN);
        // SAFETY: the caller's promise.
        let right = unsafe { self.next_panel_row(product) };
        for (sums, row) in self.sums.iter_mut().zip(rows) {
            let word = row.wrapping_offset(offset);
            for (vector, (sum, right)) in sums.iter_mut().zip(right).enumerate() {
                // SAFETY: the caller's promise.
                let left = unsafe {
                    if const { !Self::OPERATION.is_window() } {
                        S::f32s::splat(simd, *word)
                    } else if vector + 1 < VECTORS {
                        simd::load(simd, word.add(vector * lanes), lanes)
                    } else {
                        simd::load(simd, word.add(vector * lanes), columns - vector * lanes)
                    }
                };
                *sum = if const { matches!(Self::OPERATION, Operation::Pairs) } {
                    simd::add_pair_products::<S>(*sum, left, right)
                } else if const { matches!(Self::OPERATION, Operation::Bytes) } {
                    simd::add_byte_products(simd, *sum, left, right)
                } else if const { matches!(Self::OPERATION, Operation::Sum) } {
                    *sum + left
                } else if const { matches!(Self::OPERATION, Operation::Max) } {
                    math::max(simd, *sum, left)
                } else {
                    left.mul_add(right, *sum)
                };
            }
        }
    }
}
