//! Quantising to bytes as a plain loop. It is the epilogue of every layer of a quantised model, and
//! its many cheap links would spend most of their time being chosen.

use fearless_simd::prelude::*;

use super::chain::{Chain, Link, Links};
use super::{BLOCK, Size, ValueId, View};
use crate::target::cpu::simd::{self, Isa, dispatch, math};

/// The registers that are rounded side by side, since each operation waits for the one before.
const TOGETHER: usize = 4;

/// What is rounded.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    Floats,
    Integers,
    /// Floats that are cast to integers first.
    Truncated,
}

/// `code = byte(round(clamp((x - offset) * scale + bias) / step) + zero) - shift`, and then either its
/// low byte or `(code - next_zero) * next_step`. Any operand may be absent.
pub struct Rounding {
    x: ValueId,
    source: Source,
    offset: Option<ValueId>,
    /// Whether the offset is added instead.
    adds_offset: bool,
    scale: Option<ValueId>,
    bias: Option<ValueId>,
    /// `least`, `greatest`, `step`, `zero`, `shift`, `next_zero` and `next_step`, each one number for a tile.
    numbers: [Option<ValueId>; 7],
    byte: (f32, f32),
    widens: bool,
}

/// The links that are yet to be recognised.
struct Rest<'a>(&'a Links);

impl Rest<'_> {
    /// Takes the next link if it is this one and its operand suits, and gives the operand.
    fn take_if(&mut self, wanted: Link, suits: impl Fn(ValueId) -> bool) -> Option<ValueId> {
        let (&(link, [operand, ..]), rest) = self.0.split_first()?;
        (link == wanted && suits(operand)).then(|| {
            self.0 = rest;
            operand
        })
    }

    fn take(&mut self, wanted: Link) -> Option<ValueId> {
        self.take_if(wanted, |_| true)
    }
}

impl Rounding {
    /// The one that the links spell, if any. `is_number` says whether a value is the same all over a tile.
    pub fn of(x: ValueId, links: &Links, is_number: &dyn Fn(ValueId) -> bool) -> Option<Self> {
        let mut rest = Rest(links);
        let truncates = rest.take(Link::ToI32).is_some();
        let added = rest.take(Link::AddIntegers);
        let integer_offset = added.or_else(|| rest.take(Link::SubIntegers));
        let (source, offset) = match (rest.take(Link::ToFloat), truncates, integer_offset) {
            (Some(_), true, _) => (Source::Truncated, integer_offset),
            (Some(_), false, _) => (Source::Integers, integer_offset),
            (None, false, None) => (Source::Floats, rest.take(Link::Sub)),
            _ => return None,
        };
        let (scale, bias) = (rest.take(Link::Mul), rest.take(Link::Add));
        let [least, greatest, step] =
            [Link::Max, Link::Min, Link::Div].map(|link| rest.take_if(link, is_number));
        rest.take(Link::Round)?;
        let zero = rest.take_if(Link::Add, is_number);
        let signed = rest.take(Link::ToI8).map(|_| (-128.0, 127.0));
        let byte = signed.or_else(|| rest.take(Link::ToU8).map(|_| (0.0, 255.0)))?;
        let shift = rest.take_if(Link::SubIntegers, is_number);
        let widens = rest.take(Link::ToFloat).is_some();
        let [next_zero, next_step] =
            [Link::Sub, Link::Mul].map(|link| rest.take_if(link, is_number));
        rest.0.is_empty().then_some(Self {
            x,
            source,
            offset,
            adds_offset: added.is_some(),
            scale,
            bias,
            numbers: [least, greatest, step, zero, shift, next_zero, next_step],
            byte,
            widens,
        })
    }

    /// Whether it gives what the whole chain does, and not a code of 32 bits.
    pub fn ends_like(&self, chain: &Chain) -> bool {
        self.widens != chain.narrows
    }

    /// Writes no lane past `size`. Does nothing and says so if the numbers are not those of a quantiser.
    ///
    /// # Safety
    /// The operands' views cover `size` in whole blocks, and `out` covers it.
    pub(super) unsafe fn apply(&self, isa: Isa, views: &[View], out: &View, size: Size) -> bool {
        // SAFETY: the caller's promise.
        let Some(grid) = (unsafe { self.grid(views) }) else { return false };
        let view = |operand: Option<ValueId>, neutral: &'static [f32; BLOCK]| match operand {
            Some(operand) => views[operand],
            None => View { start: neutral.as_ptr().cast_mut().cast(), ..View::NONE },
        };
        // An absent operand changes nothing: 0.0 is also the integer zero.
        let (offset, bias) = (view(self.offset, &[0.0; BLOCK]), view(self.bias, &[0.0; BLOCK]));
        let views = [views[self.x], offset, view(self.scale, &[1.0; BLOCK]), bias, *out];
        macro_rules! among {
            ($($source:ident),*) => {
                match self.source {
                    // SAFETY: the caller's promise.
                    $(Source::$source => dispatch!(isa, simd => unsafe {
                        Sweep { simd, source: Source::$source, grid }.run(views, size)
                    }),)*
                }
            };
        }
        among!(Floats, Integers, Truncated);
        true
    }

    #[inline]
    unsafe fn grid(&self, views: &[View]) -> Option<Grid> {
        let number = |at: usize, absent: f32| {
            // SAFETY: the caller vouches for the views.
            self.numbers[at].map_or(absent, |operand| unsafe { *views[operand].at(0, 0) })
        };
        let (least, greatest) = (number(0, f32::NEG_INFINITY), number(1, f32::INFINITY));
        let (step, zero, next_zero) = (number(2, 1.0), number(3, 0.0), number(5, 0.0));
        let shift = number(4, 0.0).to_bits().cast_signed() as f32;
        let is_whole = |x: f32| f32::from(x as i16) == x;
        let is_usual = [zero, shift, next_zero].into_iter().all(is_whole)
            && step > 0.0
            && step.is_finite()
            && least <= greatest;
        let bound = |real: f32| (real / step).clamp(self.byte.0 - zero, self.byte.1 - zero);
        is_usual.then(|| Grid {
            step: (step != 1.0).then_some(step),
            bounds: (bound(least), bound(greatest)),
            for_nan: -zero,
            origin: zero - shift - next_zero,
            next_step: self.widens.then(|| number(6, 1.0)),
            adds_offset: self.adds_offset,
        })
    }
}

/// A rounding's numbers for one tile, joined so that few operations are left.
#[derive(Clone, Copy)]
struct Grid {
    step: Option<f32>,
    /// These three are in steps.
    bounds: (f32, f32),
    for_nan: f32,
    /// The result for no steps, before any `next_step`.
    origin: f32,
    next_step: Option<f32>,
    adds_offset: bool,
}

struct Sweep<S> {
    simd: S,
    source: Source,
    grid: Grid,
}

/// Some registers in a line, within `x`, `offset`, `scale`, `bias` and the result.
#[derive(Clone, Copy)]
struct Line {
    starts: [*mut u8; 5],
    bytes_apart: [isize; 5],
    length: usize,
    /// The lanes of each register that belong to the tile.
    lanes: usize,
}

impl<S: Simd> Sweep<S> {
    #[inline(always)]
    unsafe fn run(&self, views: [View; 5], size: Size) {
        let width = S::f32s::LEN;
        let (down, across) =
            (views.map(|it| it.row), views.map(|it| (it.block * width / BLOCK) as isize));
        // Lines are best where only `x` changes along them, and are then best long.
        let merit = |apart: [isize; 5], length: usize| {
            (length >= TOGETHER, apart[1..4] == [0; 3], length.min(4 * TOGETHER))
        };
        let whole = size.lanes / width;
        let along_rows = if merit(down, size.rows) > merit(across, whole) { 0 } else { whole };
        let rows = if along_rows > 0 { size.rows } else { 0 };
        for line in 0..rows + size.lanes.div_ceil(width) - along_rows {
            let (position, step, bytes_apart, length, lanes) = match line.checked_sub(rows) {
                None => (line, down, across, along_rows, width),
                Some(line) => {
                    let column = along_rows + line;
                    (column, across, down, size.rows, size.lanes - column * width)
                }
            };
            let starts = std::array::from_fn(|each| {
                views[each].start.wrapping_offset(position as isize * step[each])
            });
            let line = Line { starts, bytes_apart, length, lanes };
            // SAFETY: the caller's promise. The usual case is compiled apart, to need few registers.
            unsafe {
                match bytes_apart[1..4] == [0; 3] && lanes >= width {
                    true => self.follow::<1>(Line { lanes: width, ..line }),
                    false => self.follow::<4>(line),
                }
            }
        }
    }

    /// Only the first `CHANGING` inputs change along the line.
    #[inline(always)]
    unsafe fn follow<const CHANGING: usize>(&self, mut line: Line) {
        let mut inputs = [S::f32s::splat(self.simd, 0.0); 4];
        // SAFETY: the caller's promise.
        unsafe {
            for (input, start) in inputs.iter_mut().zip(line.starts).skip(CHANGING) {
                *input = simd::load(self.simd, start.cast(), S::f32s::LEN);
            }
            for _ in 0..line.length / TOGETHER {
                self.round::<CHANGING, TOGETHER>(&mut line, inputs);
            }
            for _ in 0..line.length % TOGETHER {
                self.round::<CHANGING, 1>(&mut line, inputs);
            }
        }
    }

    /// Does the first `N` registers of a line, and moves its start past them.
    #[inline(always)]
    unsafe fn round<const CHANGING: usize, const N: usize>(
        &self,
        Line { starts, bytes_apart, lanes, .. }: &mut Line,
        mut inputs: [S::f32s; 4],
    ) {
        let (simd, grid) = (self.simd, &self.grid);
        let mut next = |each: usize| {
            let after = starts[each].wrapping_offset(bytes_apart[each]);
            std::mem::replace(&mut starts[each], after)
        };
        let mut all = [inputs[0]; N];
        for real in &mut all {
            for (each, input) in inputs[..CHANGING].iter_mut().enumerate() {
                // SAFETY: the caller's promise.
                *input = unsafe { simd::load(simd, next(each).cast(), S::f32s::LEN) };
            }
            let [x, offset, scale, bias] = inputs;
            *real = self.centred(x, offset) * scale + bias;
        }
        if let Some(step) = grid.step {
            for real in &mut all {
                *real /= step;
            }
        }
        for steps in &mut all {
            let held = math::clamp(simd, *steps, grid.bounds.0, grid.bounds.1);
            *steps = steps.is_nan().select(S::f32s::splat(simd, grid.for_nan), held) + math::SHIFT;
        }
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(next_step) = grid.next_step {
                for shifted in all {
                    let real = (shifted - (math::SHIFT - grid.origin)) * next_step;
                    simd::store(simd, next(4).cast(), *lanes, real);
                }
            } else {
                for shifted in all {
                    simd::store_low_bytes(simd, next(4), *lanes, shifted + grid.origin);
                }
            }
        }
    }

    #[inline(always)]
    fn centred(&self, x: S::f32s, offset: S::f32s) -> S::f32s {
        let whole: S::i32s = match self.source {
            Source::Floats => return x - offset,
            Source::Integers => x.bitcast(),
            Source::Truncated => x.to_int_precise(),
        };
        let offset = offset.bitcast::<S::i32s>();
        (if self.grid.adds_offset { whole + offset } else { whole - offset }).to_float()
    }
}
