//! The kernel: neighbouring outputs of a line, with a channel in each lane.

use fearless_simd::prelude::*;

use super::Narrow;
use super::groups::Reads;
use crate::target::cpu::finish::{Finish, Matrix};
use crate::target::cpu::simd::{self, Isa, Size, dispatch};

/// The neighbouring outputs that are computed together, and the most inputs that they read on a line.
pub const OUTPUTS: usize = 8;
const INPUTS: usize = 2 * (OUTPUTS - 1) + 7;

pub type Kernel = unsafe fn(Isa, &Span);

/// Some channels of neighbouring outputs on one line.
pub struct Span<'a> {
    pub of: &'a Narrow,
    /// Where the window of the line's first output starts.
    pub start: *const f32,
    /// A bit for each line of the window that lies in the padding.
    pub padded_lines: u64,
    /// The first output on the line, and the first channel.
    pub first: usize,
    pub column: usize,
    pub size: Size,
    pub finish: Finish,
}

pub fn kernel_for(reads: Reads, taps: usize, stride: usize) -> Option<Kernel> {
    macro_rules! among {
        ($($reads:ident $taps:literal),*) => {
            match (reads, taps, stride) {
                $((Reads::$reads, $taps, 1) => Some(kernel::<{ Reads::$reads as u8 }, $taps, 1>),
                (Reads::$reads, $taps, 2) => Some(kernel::<{ Reads::$reads as u8 }, $taps, 2>),)*
                _ => None,
            }
        };
    }
    among!(Own 3, Own 5, Own 7, One 3, Neighbours 3)
}

unsafe fn kernel<const READS: u8, const TAPS: usize, const STRIDE: usize>(isa: Isa, span: &Span) {
    // SAFETY: the caller's promise.
    dispatch!(isa, simd => unsafe { span.slide::<_, READS, TAPS, STRIDE>(simd) })
}

impl Span<'_> {
    #[inline(always)]
    unsafe fn slide<S: Simd, const READS: u8, const TAPS: usize, const STRIDE: usize>(
        &self,
        simd: S,
    ) {
        let (Narrow { step, inputs, groups, panels, weights, .. }, lanes) = (self.of, S::f32s::LEN);
        for output in (0..self.size.rows).step_by(OUTPUTS) {
            let rows = OUTPUTS.min(self.size.rows - output);
            let (first, reach) =
                (((self.first + output) * STRIDE) as isize, (rows - 1) * STRIDE + TAPS);
            let before = |input: isize| (1_u32 << (input - first).clamp(0, reach as isize)) - 1;
            let present = before(inputs.end) & !before(inputs.start);
            let is_inside = self.padded_lines == 0
                && present.count_ones() as usize == (OUTPUTS - 1) * STRIDE + TAPS;
            for column in (0..self.size.lanes).step_by(lanes) {
                let channel = self.column + column;
                let (from, packed) =
                    (self.start.wrapping_offset(first * step), weights.as_ptr::<f32>().cast_mut());
                let (from, weights) = if READS == Reads::One as u8 {
                    let group = channel / lanes;
                    (
                        from.wrapping_offset(group as isize * groups.stride),
                        panels.panel(packed, group, 0),
                    )
                } else {
                    let panel = channel >> panels.width.trailing_zeros();
                    (
                        from.wrapping_add(channel),
                        panels.panel(packed, 0, panel).from(0, channel - panel * panels.width),
                    )
                };
                let finish = self.finish.from(output, column);
                // SAFETY: the caller's promise. The usual cases are compiled apart, to need fewer tests.
                unsafe {
                    let size = Size { rows, lanes: self.size.lanes - column };
                    let sums = match size.lanes >= lanes {
                        true if is_inside => {
                            self.sum::<S, READS, TAPS, STRIDE>(simd, from, None, weights, lanes)
                        }
                        true => self.sum::<S, READS, TAPS, STRIDE>(
                            simd,
                            from,
                            Some(present),
                            weights,
                            lanes,
                        ),
                        false => self.sum::<S, READS, TAPS, STRIDE>(
                            simd,
                            from,
                            Some(present),
                            weights,
                            size.lanes,
                        ),
                    };
                    finish.apply(simd, sums, size);
                }
            }
        }
    }

    /// `present` has a bit for each input along a line that exists and is needed, unless all are.
    #[inline(always)]
    unsafe fn sum<S: Simd, const READS: u8, const TAPS: usize, const STRIDE: usize>(
        &self,
        simd: S,
        from: *const f32,
        present: Option<u32>,
        weights: Matrix,
        channels: usize,
    ) -> [[S::f32s; 1]; OUTPUTS] {
        let (groups, zero) = (&self.of.groups, S::f32s::splat(simd, 0.0));
        let members = if READS == Reads::Own as u8 { 1 } else { groups.members };
        // The bytes of each lane's group's first channel.
        let firsts = S::u32s::from_fn(simd, |lane| lane as u32) & !(members as u32 - 1);
        let firsts = firsts * 0x0404_0404 + 0x0302_0100;
        let mut sums = [[zero]; OUTPUTS];
        for (line, &offset) in self.of.lines.iter().enumerate() {
            let is_padding = self.padded_lines >> line & 1 != 0;
            let present = present.map_or(u32::MAX, |bits| if is_padding { 0 } else { bits });
            for member in 0..members {
                let (mut inputs, mut from) = ([zero; INPUTS], from.wrapping_offset(offset));
                let picked =
                    (firsts + (member as u32).wrapping_mul(0x0404_0404)).bitcast::<S::u8s>();
                for (position, input) in
                    inputs[..(OUTPUTS - 1) * STRIDE + TAPS].iter_mut().enumerate()
                {
                    if present >> position & 1 != 0 {
                        // SAFETY: the input exists.
                        *input = unsafe {
                            if READS == Reads::Own as u8 {
                                simd::load(simd, from, channels)
                            } else if READS == Reads::One as u8 {
                                S::f32s::splat(
                                    simd,
                                    *from.offset(member as isize * groups.member_stride),
                                )
                            } else {
                                simd::load(simd, from, channels).swizzle_dyn(picked)
                            }
                        };
                    }
                    from = from.wrapping_offset(self.of.step);
                }
                for tap in 0..TAPS {
                    let weight = weights.at((line * TAPS + tap) * members + member, 0);
                    // SAFETY: panels are padded to whole registers.
                    let weight = unsafe { simd::load(simd, weight, S::f32s::LEN) };
                    for (output, [sum]) in sums.iter_mut().enumerate() {
                        *sum = inputs[output * STRIDE + tap].mul_add(weight, *sum);
                    }
                }
            }
        }
        sums
    }
}
