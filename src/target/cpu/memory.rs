//! The memory that kernels work in: aligned blocks, each thread's scratch, and a run's buffers.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};

use super::bands::Held;
use super::gemm::Rows;
use super::pool::Pool;
use super::simd::Isa;
use super::tile::Registers;
use crate::plan::BufferId;
pub(super) use crate::tensor::Pages;

/// The size of a cache line, and the alignment of everything that this target allocates.
pub const LINE: usize = 64;

/// The f32 values that stay in the second-level cache beside all else that a task needs.
pub const CACHED: usize = 128 << 10;

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line([u8; LINE]);

/// A small aligned block that grows to the largest size asked of it.
#[derive(Default)]
pub struct Scratch(Vec<Line>);

impl Scratch {
    /// Room for `count` values, which keeps what was written before.
    pub fn reserve<T>(&mut self, count: usize) -> *mut T {
        let lines = (count * size_of::<T>()).div_ceil(LINE);
        if self.0.len() < lines {
            self.0.resize(lines, Line([0; LINE]));
        }
        self.0.as_mut_ptr().cast()
    }

    pub fn as_ptr(&self) -> *const u8 {
        self.0.as_ptr().cast()
    }
}

/// The first of `count` numbers, none zero or given before, by which a thread recognises what an
/// earlier task left in its workspace.
pub fn unique_numbers(count: usize) -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(count as u64, Relaxed)
}

/// One thread's scratch. Its parts only grow, so a steady run allocates nothing.
#[derive(Default)]
pub struct Workspace {
    pub registers: Registers,
    /// Sums on their way to an epilogue.
    pub sums: Scratch,
    /// Operands, rearranged for a micro-kernel.
    pub staged: Scratch,
    /// The number of the block of rows that was staged last.
    pub staged_block: u64,
    pub held: Held,
    pub rows: Rows,
    pub counters: Vec<usize>,
}

// SAFETY: the pointers in a workspace are written before they are read within each task, so none
// is ever followed on another thread than the one that made it.
unsafe impl Send for Workspace {}

/// An address that tasks on several threads use, each for its own part.
#[derive(Clone, Copy)]
pub struct Address(pub *mut u8);

// SAFETY: an address is only a number; the code that follows it answers for the access.
unsafe impl Send for Address {}
// SAFETY: as above.
unsafe impl Sync for Address {}

impl Address {
    pub fn cast<T>(self) -> *mut T {
        self.0.cast()
    }
}

/// What every kernel of a run shares.
///
/// Kernels are `unsafe` to call because they trust it: each buffer has the size that the kernel was
/// bound for, and nothing else touches the buffers that a step writes while it runs.
pub struct Frame<'a> {
    pub isa: Isa,
    pub pool: &'a Pool,
    pub buffers: &'a [Address],
    /// Scratch that all of a step's tasks share, as large as the step asked for.
    pub shared: Address,
    /// The least position, among its region's lookups, of one that was out of range.
    pub failed_lookup: AtomicUsize,
    pub has_doubts: &'a AtomicBool,
    /// Whether the step is being done again after a doubt, with nothing but f32 multiply-adds.
    pub is_plain: bool,
    pub is_timed: bool,
}

impl Frame<'_> {
    /// Says that a shortcut has met values for which it is not accurate.
    pub fn doubt(&self) {
        self.has_doubts.store(true, Relaxed);
    }

    /// The address of an element, which may lie outside the buffer if it is never followed.
    pub fn element<T>(&self, buffer: BufferId, position: isize) -> *mut T {
        self.buffers[buffer].cast::<T>().wrapping_offset(position)
    }
}
