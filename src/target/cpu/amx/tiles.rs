//! The tile registers, and the few instructions on them that the kernel needs.

use crate::target::cpu::finish::Matrix;
use crate::target::cpu::simd::Permit;

/// Eight registers, each of 16 rows of 16 words.
///
/// Their methods are `unsafe` because a matrix must cover a whole register.
pub trait Tiles {
    unsafe fn zero<const TILE: u8>(&mut self);
    unsafe fn load<const TILE: u8>(&mut self, from: Matrix);
    unsafe fn store<const TILE: u8>(&mut self, to: Matrix);
    /// `sums += left * right`, where a word holds two bf16 terms, or four: u8 on the left and i8 on the right.
    unsafe fn multiply<const SUMS: u8, const LEFT: u8, const RIGHT: u8>(&mut self, bytes: bool);
}

/// This thread's registers, for as long as it lives. A thread has one at a time.
pub struct Processor(());

impl Processor {
    pub fn new(_: Permit) -> Self {
        // Palette 1, then each register's bytes in a row and its rows.
        static SHAPES: [[u16; 8]; 4] = [
            [1, 0, 0, 0, 0, 0, 0, 0],
            [64; 8],
            [0; 8],
            [0x1010, 0x1010, 0x1010, 0x1010, 0, 0, 0, 0],
        ];
        // SAFETY: the permit proves that the instruction exists, and it reads 64 bytes.
        unsafe {
            std::arch::asm!("ldtilecfg [{}]", in(reg) &SHAPES, options(nostack, preserves_flags));
        }
        Self(())
    }
}

/// Released registers cost nothing when the thread is switched out.
impl Drop for Processor {
    fn drop(&mut self) {
        // SAFETY: as in `new`.
        unsafe { std::arch::asm!("tilerelease", options(nostack, preserves_flags)) };
    }
}

// The compiler never uses the tiles, and keeps assembly in order.
impl Tiles for Processor {
    #[inline(always)]
    unsafe fn zero<const TILE: u8>(&mut self) {
        // SAFETY: the registers are configured.
        unsafe {
            std::arch::asm!("tilezero tmm{}", const TILE, options(nomem, nostack, preserves_flags));
        }
    }

    #[inline(always)]
    unsafe fn load<const TILE: u8>(&mut self, from: Matrix) {
        // SAFETY: the caller's promise.
        unsafe {
            std::arch::asm!(
                "tileloadd tmm{}, [{} + {} * 4]",
                const TILE, in(reg) from.start, in(reg) from.stride,
                options(readonly, nostack, preserves_flags),
            );
        }
    }

    #[inline(always)]
    unsafe fn store<const TILE: u8>(&mut self, to: Matrix) {
        // SAFETY: the caller's promise.
        unsafe {
            std::arch::asm!(
                "tilestored [{} + {} * 4], tmm{}",
                in(reg) to.start, in(reg) to.stride, const TILE,
                options(nostack, preserves_flags),
            );
        }
    }

    #[inline(always)]
    unsafe fn multiply<const SUMS: u8, const LEFT: u8, const RIGHT: u8>(&mut self, bytes: bool) {
        // SAFETY: the registers are configured.
        unsafe {
            match bytes {
                true => std::arch::asm!(
                    "tdpbusd tmm{}, tmm{}, tmm{}", const SUMS, const LEFT, const RIGHT,
                    options(nomem, nostack, preserves_flags),
                ),
                false => std::arch::asm!(
                    "tdpbf16ps tmm{}, tmm{}, tmm{}", const SUMS, const LEFT, const RIGHT,
                    options(nomem, nostack, preserves_flags),
                ),
            }
        }
    }
}
