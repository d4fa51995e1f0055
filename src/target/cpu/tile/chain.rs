//! Runs a chain of operations on 32-bit values while they stay in registers.
//!
//! Choosing the next operation costs about as much as doing it on eight registers, and far less than
//! a trip through the cache.

use fearless_simd::prelude::*;

use super::{BLOCK, Size, ValueId, View};
use crate::target::cpu::simd::{self, Isa, dispatch, math};

/// The registers that go through a chain together.
const GROUP: usize = 8;

/// What a link does to the running value `x`, with its operands `a`, `b` and `c`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Link {
    Neg,
    Abs,
    Floor,
    Ceil,
    Round,
    Sqrt,
    Exp,
    Log,
    Expm1,
    Log1p,
    Atan,
    Tanh,
    Erf,
    Sigmoid,
    Gelu,
    Square,
    Add,
    Sub,
    /// `a - x`
    SubFrom,
    Mul,
    Div,
    /// `a / x`
    DivInto,
    Min,
    Max,
    /// `if b < c { x } else { a }`
    KeepIfLess,
    /// `if b < c { a } else { x }`
    KeepUnlessLess,
    AddIntegers,
    SubIntegers,
    MulIntegers,
    ToFloat,
    ToI32,
    /// Converts as `as` does, and leaves the byte widened to 32 bits.
    ToI8,
    ToU8,
    /// Widens the low byte.
    FromI8,
    FromU8,
}

/// Links, each with its operands.
pub type Links = [(Link, [ValueId; 3])];

pub struct Chain {
    pub first: ValueId,
    pub links: Vec<(Link, [ValueId; 3])>,
    /// Whether only the low byte of the result is kept.
    pub narrows: bool,
}

/// Up to [`GROUP`] blocks in a line along the rows or the lanes of a tile.
#[derive(Clone, Copy)]
struct Line {
    row: usize,
    block: usize,
    runs_down: bool,
    count: usize,
    /// The lanes of each block that belong to the tile.
    lanes: usize,
}

impl Line {
    /// A lane of the first block, if its values are 32 bits, and the bytes to the next block.
    #[inline(always)]
    fn within(&self, view: &View, lane: usize) -> (*mut u8, isize) {
        let start = view.at::<u8>(self.row, self.block).wrapping_add(4 * lane);
        (start, if self.runs_down { view.row } else { view.block as isize })
    }

    /// A register from each block. The first stands in for those that the line lacks.
    #[inline(always)]
    unsafe fn read<S: Simd>(&self, simd: S, view: &View, lane: usize) -> [S::f32s; GROUP] {
        let (start, stride) = self.within(view, lane);
        // SAFETY: the caller vouches for the blocks.
        unsafe {
            let mut values = [simd::load(simd, start.cast(), S::f32s::LEN); GROUP];
            macro_rules! read {
                ($blocks:expr) => {
                    for (at, value) in values.iter_mut().enumerate() {
                        if at < $blocks {
                            let from = start.wrapping_offset(at as isize * stride);
                            *value = simd::load(simd, from.cast(), S::f32s::LEN);
                        }
                    }
                };
            }
            if self.count == GROUP {
                read!(GROUP)
            } else {
                read!(self.count)
            }
            values
        }
    }
}

impl Chain {
    /// Copies the first of the views.
    pub const COPY: Self = Self { first: 0, links: Vec::new(), narrows: false };

    /// Writes no lane past `size`.
    ///
    /// # Safety
    /// The operands' views cover `size` in whole blocks, and `out` covers it.
    pub(super) unsafe fn apply(&self, isa: Isa, views: &[View], out: &View, size: Size) {
        // SAFETY: the caller's promise.
        if size.lanes >= GROUP / 2 * BLOCK && unsafe { self.apply_alone(isa, views, out, size) } {
            return;
        }
        let (whole, blocks) = (size.lanes / BLOCK, size.lanes.div_ceil(BLOCK));
        // Memory is best walked along the lanes, unless many registers would then idle.
        let runs_down =
            5 * whole * size.rows.div_ceil(GROUP) < 4 * size.rows * whole.div_ceil(GROUP);
        let across = if runs_down { 0 } else { whole };
        dispatch!(isa, simd => {
            let (mut row, mut block, mut runs_down) = (0, 0, across == 0);
            while row < size.rows && (!runs_down || across < blocks) {
                let count = GROUP.min(if runs_down { size.rows - row } else { across - block });
                let lanes = BLOCK.min(size.lanes - block * BLOCK);
                // SAFETY: the caller's promise.
                unsafe { self.run(simd, views, out, Line { row, block, runs_down, count, lanes }) };
                (row, block, runs_down) = match runs_down {
                    true if block + 1 < blocks => (row, block + 1, true),
                    true => (row + GROUP, across, true),
                    false if block + GROUP < across => (row, block + GROUP, false),
                    false if row + 1 < size.rows => (row + 1, 0, false),
                    false => (0, across, true),
                };
            }
        })
    }

    /// One cheap link needs no choosing, and is a plain loop. Says whether the chain is that.
    #[inline]
    unsafe fn apply_alone(&self, isa: Isa, views: &[View], out: &View, size: Size) -> bool {
        let (&[(link, [a, ..])], false) = (&self.links[..], self.narrows) else { return false };
        let all = [&views[self.first], &views[a], out];
        macro_rules! sweep {
            (|$x:ident, $a:ident| $formula:expr) => {
                // SAFETY: the caller's promise.
                dispatch!(isa, simd => unsafe { sweep(simd, all, size, #[inline(always)] |$x, $a| $formula) })
            };
        }
        match link {
            Link::Add => sweep!(|x, a| x + a),
            Link::Sub => sweep!(|x, a| x - a),
            Link::Mul => sweep!(|x, a| x * a),
            Link::Square => sweep!(|x, _a| x * x),
            _ => return false,
        }
        true
    }

    #[inline(always)]
    unsafe fn run<S: Simd>(&self, simd: S, views: &[View], out: &View, line: Line) {
        let width = S::f32s::LEN;
        for lane in (0..line.lanes).step_by(width) {
            macro_rules! read {
                ($value:expr) => {
                    // SAFETY: the caller's promise.
                    unsafe { line.read(simd, &views[$value], lane) }
                };
            }
            let mut x = read!(self.first);
            for &(link, [a, b, c]) in &self.links {
                macro_rules! each {
                    (|$x:ident $(, $operand:ident)*| $formula:expr) => {{
                        $(let $operand = read!($operand);)*
                        for (_at, slot) in x.iter_mut().enumerate() {
                            let $x = *slot;
                            $(let $operand = $operand[_at];)*
                            *slot = $formula;
                        }
                    }};
                }
                // An operand that is the same all along the line is read once.
                macro_rules! with_a {
                    (|$x:ident, $a:ident| $formula:expr) => {
                        match line.within(&views[a], lane) {
                            (only, 0) => {
                                // SAFETY: the caller's promise.
                                let $a = unsafe { simd::load(simd, only.cast(), width) };
                                each!(|$x| $formula)
                            }
                            _ => {
                                let $a = a;
                                each!(|$x, $a| $formula)
                            }
                        }
                    };
                }
                // All at once, a long formula would run out of registers.
                macro_rules! in_halves {
                    ($function:ident) => {
                        for _ in 0..2 {
                            let [a, b, c, d] = math::$function(simd, [x[0], x[1], x[2], x[3]]);
                            x = [x[4], x[5], x[6], x[7], a, b, c, d];
                        }
                    };
                }
                macro_rules! integer {
                    ($value:expr) => {
                        $value.bitcast::<S::i32s>()
                    };
                }
                match link {
                    Link::Neg => each!(|x| -x),
                    Link::Abs => each!(|x| x.abs()),
                    Link::Floor => each!(|x| x.floor()),
                    Link::Ceil => each!(|x| x.ceil()),
                    Link::Round => each!(|x| x.round_ties_even()),
                    Link::Sqrt => each!(|x| x.sqrt()),
                    Link::Exp => in_halves!(exp),
                    Link::Log => in_halves!(log),
                    Link::Expm1 => in_halves!(expm1),
                    Link::Log1p => in_halves!(log1p),
                    Link::Atan => in_halves!(atan),
                    Link::Tanh => in_halves!(tanh),
                    Link::Erf => in_halves!(erf),
                    Link::Sigmoid => in_halves!(sigmoid),
                    Link::Gelu => in_halves!(gelu),
                    Link::Square => each!(|x| x * x),
                    Link::Add => with_a!(|x, a| x + a),
                    Link::Sub => with_a!(|x, a| x - a),
                    Link::SubFrom => with_a!(|x, a| a - x),
                    Link::Mul => with_a!(|x, a| x * a),
                    Link::Div => with_a!(|x, a| x / a),
                    Link::DivInto => with_a!(|x, a| a / x),
                    Link::Min => with_a!(|x, a| math::min(simd, x, a)),
                    Link::Max => with_a!(|x, a| math::max(simd, x, a)),
                    Link::KeepIfLess => each!(|x, a, b, c| b.simd_lt(c).select(x, a)),
                    Link::KeepUnlessLess => each!(|x, a, b, c| b.simd_lt(c).select(a, x)),
                    Link::AddIntegers => with_a!(|x, a| (integer!(x) + integer!(a)).bitcast()),
                    Link::SubIntegers => with_a!(|x, a| (integer!(x) - integer!(a)).bitcast()),
                    Link::MulIntegers => with_a!(|x, a| (integer!(x) * integer!(a)).bitcast()),
                    Link::ToFloat => each!(|x| integer!(x).to_float()),
                    Link::ToI32 => each!(|x| x.to_int_precise::<S::i32s>().bitcast()),
                    Link::ToI8 => each!(|x| saturate(simd, x, -128.0, 127.0)),
                    Link::ToU8 => each!(|x| saturate(simd, x, 0.0, 255.0)),
                    Link::FromI8 => each!(|x| ((integer!(x) << 24) >> 24).bitcast()),
                    Link::FromU8 => each!(|x| (integer!(x) & 255).bitcast()),
                }
            }
            let ((mut to, stride), count) = (line.within(out, lane), line.lanes - lane);
            // SAFETY: the caller's promise. The usual case is compiled apart, to need no tests.
            unsafe {
                macro_rules! write {
                    ($store:ident, $blocks:expr, $count:expr) => {
                        for (at, &x) in x.iter().enumerate() {
                            if at < $blocks {
                                simd::$store(simd, to.cast(), $count, x);
                            }
                            to = to.wrapping_offset(stride);
                        }
                    };
                }
                if self.narrows {
                    to = to.wrapping_sub(3 * lane);
                    write!(store_low_bytes, line.count, count);
                } else if count >= width && line.count == GROUP {
                    write!(store, GROUP, width);
                } else {
                    write!(store, line.count, count);
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn sweep<S: Simd>(
    simd: S,
    [x, a, out]: [&View; 3],
    size: Size,
    formula: impl Fn(S::f32s, S::f32s) -> S::f32s,
) {
    let width = S::f32s::LEN;
    let steps = [x, a].map(|view| if view.block == 0 { 0 } else { width });
    for row in 0..size.rows {
        let (mut x, mut a, to) = (x.at::<f32>(row, 0), a.at::<f32>(row, 0), out.at::<f32>(row, 0));
        for lane in (0..size.lanes).step_by(width) {
            // SAFETY: the caller's promise.
            unsafe {
                let value = formula(simd::load(simd, x, width), simd::load(simd, a, width));
                simd::store(simd, to.add(lane), size.lanes - lane, value);
            }
            (x, a) = (x.wrapping_add(steps[0]), a.wrapping_add(steps[1]));
        }
    }
}

/// Converts as `as` does, to an integer type that f32 holds exactly.
#[inline(always)]
fn saturate<S: Simd>(simd: S, x: S::f32s, least: f32, greatest: f32) -> S::f32s {
    let held = x.is_nan().select(S::f32s::splat(simd, 0.0), math::clamp(simd, x, least, greatest));
    held.to_int::<S::i32s>().bitcast()
}
