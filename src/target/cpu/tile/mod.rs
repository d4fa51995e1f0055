//! Evaluates a region's body a tile at a time.
//!
//! Two loops span a tile: one runs along its *lanes* and one along its *rows*. The body becomes a
//! short program, each instruction of which runs a vector loop over the whole tile, so that the cost
//! of interpreting is shared by a few thousand elements that stay in the first-level cache. A value
//! that does not change along the lanes or the rows is computed only once along them.

mod access;
mod activation;
mod chain;
mod emit;
mod fold;
mod link;
mod lookup;
mod ops;
mod rounding;
mod softmax;

use std::ops::Range;

use access::{Gather, Place};
use activation::Activation;
use chain::Chain;
pub use emit::lookups_in;
use fold::Fold;
use ops::Map;
use rounding::Rounding;
use softmax::Softmax;
pub use softmax::{map_row, sum_exponentials};

use super::memory::{Frame, Scratch};
use super::nest::{Index, Nest};
pub use super::simd::Size;

/// Lanes are handled in blocks of this many elements, whatever their type.
pub const BLOCK: usize = 16;

/// Which loops of a nest span a tile, and its largest size.
#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    pub row_loop: usize,
    pub lane_loop: usize,
    pub size: Size,
}

impl Tiling {
    /// How far a loop's counter moves from one tile to the next.
    #[inline]
    pub fn step(&self, position: usize) -> usize {
        match position {
            _ if position == self.lane_loop => self.size.lanes,
            _ if position == self.row_loop => self.size.rows,
            _ => 1,
        }
    }

    /// The size of the tile that starts at `counters`.
    #[inline]
    pub fn size_at(&self, nest: &Nest, counters: &[usize]) -> Size {
        let left = |position: usize| nest.loops[position].extent - counters[position];
        Size {
            rows: self.size.rows.min(left(self.row_loop)),
            lanes: self.size.lanes.min(left(self.lane_loop)),
        }
    }
}

/// Where a value's elements lie. Every row is readable up to a whole number of blocks.
#[derive(Clone, Copy, Debug)]
pub struct View {
    start: *mut u8,
    /// Bytes from row to row: zero if all rows are the same.
    row: isize,
    /// Bytes from block to block: zero if a row is one element, repeated to fill a block.
    block: usize,
}

impl View {
    pub const NONE: Self = Self { start: std::ptr::null_mut(), row: 0, block: 0 };

    /// Rows of sums, `stride` elements apart.
    pub fn of_sums<T>(start: *mut T, stride: isize) -> Self {
        let bytes = size_of::<T>();
        Self { start: start.cast(), row: bytes as isize * stride, block: bytes * BLOCK }
    }

    #[inline(always)]
    fn at<T>(&self, row: usize, block: usize) -> *mut T {
        self.start.wrapping_offset(row as isize * self.row).wrapping_add(block * self.block).cast()
    }

    #[inline(always)]
    fn element(&self, row: usize, lane: usize, bytes: usize) -> *mut u8 {
        self.at::<u8>(row, 0).wrapping_add(if self.block == 0 { 0 } else { lane * bytes })
    }
}

/// Whether a value changes along each axis of a tile.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Varies {
    by_row: bool,
    by_lane: bool,
}

impl Varies {
    fn or(self, other: Self) -> Self {
        Self { by_row: self.by_row || other.by_row, by_lane: self.by_lane || other.by_lane }
    }

    /// The part of a tile that must be computed.
    #[inline]
    fn within(self, size: Size) -> Size {
        Size {
            rows: if self.by_row { size.rows } else { 1 },
            lanes: if self.by_lane { size.lanes } else { BLOCK },
        }
    }
}

/// The position of the instruction that computes a value.
type ValueId = usize;

enum Action {
    /// A later instruction has taken over its work.
    Absorbed,
    /// A block at this offset in the program's constants.
    Constant(usize),
    /// The sums that the caller supplies.
    Product,
    Index(Index),
    Load(Gather),
    Map(Map, [ValueId; 3]),
    Chain(Chain),
    Activation(Activation, ValueId),
    /// The chain serves where the rounding declines.
    Rounding(Box<Rounding>, Chain),
    Fold(Fold, ValueId),
    /// Of each row, which the tile holds whole.
    Softmax(Softmax, ValueId),
    Store(Place, ValueId),
}

struct Instruction {
    action: Action,
    varies: Varies,
    element_bytes: usize,
    /// Where the value is to be stored. It is computed straight into that place if the tile allows.
    destination: Option<Place>,
    /// Whether it has one reader, so that nothing looks past the end of its destination's rows.
    is_only_stored: bool,
    /// Where the value goes in the registers' memory, and its strides there.
    offset: usize,
    row: isize,
    block: usize,
}

/// Instructions that run once for a tile, or else at each tile of the reduced loops.
struct Pass {
    instructions: Range<usize>,
    /// Those of them that no chain has absorbed.
    live: Vec<ValueId>,
    repeats: bool,
}

/// One thread's storage for the values of a program.
#[derive(Default)]
pub struct Registers {
    memory: Scratch,
    views: Vec<View>,
}

pub struct Program {
    pub nest: Nest,
    pub tiling: Tiling,
    instructions: Vec<Instruction>,
    passes: Vec<Pass>,
    constants: Scratch,
    register_bytes: usize,
}

impl Program {
    /// Evaluates the tile that starts at `counters`, whose reduced loops must be at zero.
    ///
    /// # Safety
    /// `frame` is as [`Frame`] requires, the tile lies within the nest and the tiling's size, no
    /// other thread works on it, and `product` covers it if the body has a product.
    pub unsafe fn run(
        &self,
        frame: &Frame,
        registers: &mut Registers,
        counters: &mut [usize],
        size: Size,
        product: View,
    ) {
        let memory = registers.memory.reserve(self.register_bytes);
        if registers.views.len() < self.instructions.len() {
            registers.views.resize(self.instructions.len(), View::NONE);
        }
        for pass in &self.passes {
            let mut is_first = true;
            loop {
                let size =
                    if pass.repeats { self.tiling.size_at(&self.nest, counters) } else { size };
                let tile = Tile { frame, tiling: &self.tiling, counters, size, is_first };
                for &value in &pass.live {
                    // SAFETY: operands come first, and `emit` gave each value room for a whole tile.
                    unsafe { self.execute(value, &tile, memory, &mut registers.views, &product) };
                }
                is_first = false;
                let step = |position| self.tiling.step(position);
                let reduced = || self.nest.loops_of(crate::plan::Role::Reduced);
                if !(pass.repeats && self.nest.advance(reduced(), step, counters)) {
                    break;
                }
            }
        }
    }

    #[inline]
    unsafe fn execute(
        &self,
        value: ValueId,
        tile: &Tile,
        memory: *mut u8,
        views: &mut [View],
        product: &View,
    ) {
        let Instruction { action, varies, destination, is_only_stored, offset, row, block, .. } =
            &self.instructions[value];
        let size = varies.within(tile.size);
        // Views change in place and go by reference: copying one that was just written waits for all earlier stores.
        let own = &mut views[value];
        (own.start, own.row, own.block) = (memory.wrapping_add(*offset), *row, *block);
        if let Some(place) = destination
            && (tile.size.lanes.is_multiple_of(BLOCK)
                || (*is_only_stored && !matches!(action, Action::Map(..))))
            && let (first, row_stride, 1) = tile.locate(&place.index)
        {
            *own = place.view(tile, first, row_stride);
        }
        // SAFETY: the caller's promises, passed on.
        unsafe {
            match action {
                Action::Constant(at) => {
                    *own = View { start: self.constants.as_ptr().add(*at).cast_mut(), ..View::NONE }
                }
                Action::Product => *own = *product,
                Action::Load(gather) => gather.load(tile, size, views, value),
                _ => {}
            }
            let out = &views[value];
            match action {
                Action::Index(index) => access::count(index, tile, size, out),
                Action::Chain(chain) => chain.apply(tile.frame.isa, views, out, size),
                Action::Activation(activation, x) => {
                    activation.apply(tile.frame.isa, &views[*x], out, size)
                }
                Action::Rounding(rounding, chain) => {
                    let is_done = rounding.apply(tile.frame.isa, views, out, size);
                    if !is_done {
                        chain.apply(tile.frame.isa, views, out, size)
                    }
                }
                Action::Map(map, [a, b, c]) => {
                    map.apply(
                        tile.frame.isa,
                        &ops::Call { inputs: [&views[*a], &views[*b], &views[*c]], out, size },
                    );
                }
                Action::Fold(fold, operand) => fold.apply(tile, &views[*operand], out),
                Action::Softmax(softmax, x) => softmax.apply(tile.frame.isa, &views[*x], out, size),
                Action::Store(place, stored) => place.store(tile, &views[*stored]),
                _ => {}
            }
        }
    }
}

/// The tile that instructions are working on.
struct Tile<'a> {
    frame: &'a Frame<'a>,
    tiling: &'a Tiling,
    counters: &'a [usize],
    size: Size,
    /// Whether it is the first along the reduced loops.
    is_first: bool,
}

impl Tile<'_> {
    /// An index at the tile's corner, and its strides along rows and along lanes.
    #[inline]
    fn locate(&self, index: &Index) -> (isize, isize, isize) {
        let strides = &index.strides;
        (index.at(self.counters), strides[self.tiling.row_loop], strides[self.tiling.lane_loop])
    }
}
