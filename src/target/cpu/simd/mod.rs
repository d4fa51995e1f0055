//! The instruction set, chosen at run time, and the few vector operations that `fearless_simd` lacks.

pub mod math;
#[cfg(target_arch = "x86_64")]
mod pieces;
mod transpose;
#[cfg(target_arch = "x86_64")]
mod unit;

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64 as x86;
#[cfg(target_arch = "x86_64")]
use std::mem::transmute_copy;
use std::ops::Range;

use fearless_simd::Level;
use fearless_simd::prelude::*;
pub use transpose::transpose;

#[cfg(target_arch = "x86_64")]
pub use self::unit::{Permit, Unit};
use crate::{Error, Result};

/// Names an instruction set to use in place of the best one.
const VARIABLE: &str = "HIPWRIGHT_CPU_ISA";

/// The number of rows and lanes in a tile.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Size {
    pub rows: usize,
    pub lanes: usize,
}

/// An instruction set, with the proof that this processor has it.
#[derive(Clone, Copy, Debug)]
pub enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512(fearless_simd::Avx512),
    /// The same instructions, in kernels that count on adders with pipes of their own.
    #[cfg(target_arch = "x86_64")]
    Zen(fearless_simd::Avx512),
    /// AVX-512, with products on tiles.
    #[cfg(target_arch = "x86_64")]
    Amx(fearless_simd::Avx512, Unit),
    #[cfg(target_arch = "x86_64")]
    Avx2(fearless_simd::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(fearless_simd::Neon),
    Portable(fearless_simd::Fallback),
}

/// Evaluates an expression, compiled once for each instruction set, with `$simd` bound to its token.
///
/// Only code that is inlined into the expression uses the set, hence `#[inline(always)]` on kernels.
macro_rules! dispatch {
    ($isa:expr, $simd:ident => $body:expr) => {{
        use $crate::target::cpu::simd::Isa;
        match $isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512($simd) | Isa::Zen($simd) | Isa::Amx($simd, _) => {
                fearless_simd::Simd::vectorize(
                    $simd,
                    #[inline(always)]
                    || $body,
                )
            }
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2($simd) => fearless_simd::Simd::vectorize(
                $simd,
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon($simd) => fearless_simd::Simd::vectorize(
                $simd,
                #[inline(always)]
                || $body,
            ),
            Isa::Portable($simd) => fearless_simd::Simd::vectorize(
                $simd,
                #[inline(always)]
                || $body,
            ),
        }
    }};
}
pub(super) use dispatch;

/// As [`dispatch`], for code that only `zen` and `amx` lead to.
macro_rules! dispatch_wide {
    ($isa:expr, $simd:ident => $body:expr) => {{
        #[cfg(target_arch = "x86_64")]
        let token = match $isa {
            $crate::target::cpu::simd::Isa::Zen(token)
            | $crate::target::cpu::simd::Isa::Amx(token, _) => Some(token),
            _ => None,
        };
        #[cfg(not(target_arch = "x86_64"))]
        let token = Some($isa).and(None::<fearless_simd::Fallback>);
        let $simd = token.expect("the set has AVX-512");
        fearless_simd::Simd::vectorize(
            $simd,
            #[inline(always)]
            || $body,
        )
    }};
}
pub(super) use dispatch_wide;

impl Isa {
    /// The sets that this processor has, best first.
    pub fn available() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        let [best, other] = match &x86::__cpuid(0).ebx.to_le_bytes() {
            b"Auth" => [Self::Zen, Self::Avx512],
            _ => [Self::Avx512, Self::Zen],
        };
        let sets = [
            #[cfg(target_arch = "x86_64")]
            Level::new()
                .as_avx512()
                .and_then(|token| Some(Self::Amx(token, Unit::of_processor()?))),
            #[cfg(target_arch = "x86_64")]
            Level::new().as_avx512().map(best),
            #[cfg(target_arch = "x86_64")]
            Level::new().as_avx512().map(other),
            #[cfg(target_arch = "x86_64")]
            Level::new().as_avx2().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            Level::new().as_neon().map(Self::Neon),
            Some(Self::Portable(fearless_simd::Fallback::new())),
            #[cfg(all(test, target_arch = "x86_64"))]
            Level::new().as_avx512().map(|token| Self::Amx(token, Unit::Twin)),
        ];
        sets.into_iter().flatten().collect()
    }

    /// The best set, or the one that the environment names.
    pub fn choose() -> Result<Self> {
        let available = Self::available();
        let Some(wanted) = std::env::var_os(VARIABLE) else { return Ok(available[0]) };
        available.iter().copied().find(|isa| wanted == isa.name()).ok_or_else(|| {
            let names: Vec<_> = available.iter().map(|isa| isa.name()).collect();
            Error::invalid_input(format!("{VARIABLE} is {wanted:?}, which this processor lacks"))
                .help(format!("unset it, or set it to one of: {}", names.join(", ")))
        })
    }

    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Self::Zen(_) => "zen",
            #[cfg(target_arch = "x86_64")]
            Self::Amx(..) => "amx",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => "neon",
            Self::Portable(_) => "portable",
        }
    }

    /// How many f32 values fill a register.
    #[inline]
    pub fn lanes(self) -> usize {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) | Self::Zen(_) | Self::Amx(..) => 16,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => 8,
            _ => 4,
        }
    }

    /// Whether additions run beside two multiply-adds a cycle, in 32 registers of 16 lanes.
    pub fn has_spare_adders(self) -> bool {
        self.name() == "zen"
    }

    #[cfg(target_arch = "x86_64")]
    pub fn tiles(self) -> Option<Unit> {
        if let Self::Amx(_, unit) = self { Some(unit) } else { None }
    }

    /// Whether [`add_byte_products`] exists: it is AVX-512's VNNI.
    pub fn has_byte_products(self) -> bool {
        self.lanes() == 16
    }
}

/// Reads `count` values, at most a register's worth. The other lanes hold zero.
///
/// # Safety
/// `count` values at `from` must be readable.
#[inline(always)]
pub unsafe fn load<S: Simd>(simd: S, from: *const f32, count: usize) -> S::f32s {
    // SAFETY: only `count` values are read, and the token proves that the instructions exist.
    unsafe {
        match simd.level() {
            // Masks are kept for where they are needed: on Zen 5 they halve the speed of a stream from memory.
            _ if count >= S::f32s::LEN => from.cast::<S::f32s>().read_unaligned(),
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) => transmute_copy(&x86::_mm512_maskz_loadu_ps((1 << count) - 1, from)),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(_) => transmute_copy(&x86::_mm256_maskload_ps(from, first_lanes(count))),
            _ => S::f32s::from_fn(simd, |lane| if lane < count { *from.add(lane) } else { 0.0 }),
        }
    }
}

/// Reads the lanes in `span`, which may reach past the register. The others are those of `fill`.
///
/// # Safety
/// Those lanes must be readable.
#[inline(always)]
pub unsafe fn load_within<S: Simd>(
    simd: S,
    from: *const f32,
    span: &Range<usize>,
    fill: S::f32s,
) -> S::f32s {
    // SAFETY: only the span is read, and the token proves that the instructions exist.
    unsafe {
        match simd.level() {
            _ if span.start == 0 && span.end >= S::f32s::LEN => load(simd, from, S::f32s::LEN),
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) => {
                let [before, upto] = [span.start, span.end].map(|lane| (1_u32 << lane.min(16)) - 1);
                transmute_copy(&x86::_mm512_mask_loadu_ps(
                    transmute_copy(&fill),
                    (upto & !before) as u16,
                    from,
                ))
            }
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(_) => {
                let [before, upto] = [span.start, span.end].map(|lane| first_lanes(lane.min(8)));
                let mask = x86::_mm256_andnot_si256(before, upto);
                let (read, mask) =
                    (x86::_mm256_maskload_ps(from, mask), x86::_mm256_castsi256_ps(mask));
                transmute_copy(&x86::_mm256_blendv_ps(transmute_copy(&fill), read, mask))
            }
            _ => S::f32s::from_fn(simd, |lane| {
                if span.contains(&lane) { *from.wrapping_add(lane) } else { fill[lane] }
            }),
        }
    }
}

/// Reads a register's worth of bf16 values.
///
/// # Safety
/// They must be readable.
#[inline(always)]
pub unsafe fn load_bf16<S: Simd>(simd: S, from: *const u16) -> S::f32s {
    // SAFETY: the caller's promise.
    (S::u32s::from_fn(simd, |lane| u32::from(unsafe { *from.add(lane) })) << 16).bitcast()
}

/// Reads a register's worth of f16 values.
///
/// # Safety
/// They must be readable.
#[inline(always)]
pub unsafe fn load_f16<S: Simd>(simd: S, from: *const u16) -> S::f32s {
    // SAFETY: the caller's promise, and the token proves that the instructions exist.
    unsafe {
        match simd.level() {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) => {
                transmute_copy(&x86::_mm512_cvtph_ps(x86::_mm256_loadu_si256(from.cast())))
            }
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(_) => {
                transmute_copy(&x86::_mm256_cvtph_ps(x86::_mm_loadu_si128(from.cast())))
            }
            _ => {
                // With its fields in the places of an f32's, a value is `2^112` times too small.
                let fields = load_bf16(simd, from).bitcast::<S::i32s>() >> 3 & !0x7000_0000;
                let value = fields.bitcast::<S::f32s>() * f32::from_bits((127 + 112) << 23);
                value.abs().simd_lt(65536.0).select(value, (fields | 0x7000_0000).bitcast())
            }
        }
    }
}

/// Writes the first `count` lanes, or all of them if there are fewer.
///
/// # Safety
/// `count` values at `to` must be writable.
#[inline(always)]
pub unsafe fn store<S: Simd>(simd: S, to: *mut f32, count: usize, value: S::f32s) {
    // SAFETY: only `count` values are written, and the token proves that the instructions exist.
    unsafe {
        match simd.level() {
            _ if count >= S::f32s::LEN => to.cast::<S::f32s>().write_unaligned(value),
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) => {
                x86::_mm512_mask_storeu_ps(to, (1 << count) - 1, transmute_copy(&value))
            }
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(_) => {
                x86::_mm256_maskstore_ps(to, first_lanes(count), transmute_copy(&value))
            }
            _ => to.copy_from_nonoverlapping(value.as_slice().as_ptr(), count),
        }
    }
}

/// Writes the low byte of each of the first `count` lanes, or of all of them if there are fewer.
///
/// # Safety
/// `count` bytes at `to` must be writable.
#[inline(always)]
pub unsafe fn store_low_bytes<S: Simd>(simd: S, to: *mut u8, count: usize, value: S::f32s) {
    let (lanes, words) = (S::f32s::LEN, value.bitcast::<S::i32s>());
    // SAFETY: only `count` bytes are written, and the token proves that the instructions exist.
    unsafe {
        match simd.level() {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) => {
                let bytes = x86::_mm512_cvtepi32_epi8(transmute_copy(&words));
                x86::_mm_mask_storeu_epi8(to.cast(), u16::MAX >> lanes.saturating_sub(count), bytes)
            }
            _ if count >= lanes => (0..lanes).for_each(|lane| *to.add(lane) = words[lane] as u8),
            _ => (0..count).for_each(|lane| *to.add(lane) = words[lane] as u8),
        }
    }
}

/// The lanes of `table` that the low four bits of `positions` name, if a register has sixteen.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables, reason = "only x86 has it"))]
pub fn look_up<S: Simd>(simd: S, table: S::f32s, positions: S::u32s) -> Option<S::f32s> {
    match simd.level() {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the token proves that the instruction exists and that the vectors are 512 bits.
        Level::Avx512(_) => Some(unsafe {
            let (positions, table) = (transmute_copy(&positions), transmute_copy(&table));
            transmute_copy(&x86::_mm512_permutexvar_ps(positions, table))
        }),
        _ => None,
    }
}

/// The AVX mask of the first `count` lanes, for a `count` of at most 8.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn first_lanes(count: usize) -> x86::__m256i {
    const EDGE: [i32; 16] = [-1, -1, -1, -1, -1, -1, -1, -1, 0, 0, 0, 0, 0, 0, 0, 0];
    bytemuck::pod_read_unaligned(bytemuck::cast_slice(&EDGE[8 - count..][..8]))
}

/// Asks for the cache line at any address, valid or not, to be brought to the second-level cache.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 processor has it.
    unsafe {
        x86::_mm_prefetch::<{ x86::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Adds to each i32 lane the products of its two i16 values in `left` and in `right`.
#[inline(always)]
pub fn add_pair_products<S: Simd>(sums: S::f32s, left: S::f32s, right: S::f32s) -> S::f32s {
    let products = left.bitcast::<S::i16s>().pairwise_dot_product(right.bitcast::<S::i16s>());
    (sums.bitcast::<S::i32s>() + products).bitcast()
}

/// Adds to each i32 lane the products of its four u8 values in `left` and i8 values in `right`.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables, reason = "only x86 has it"))]
pub fn add_byte_products<S: Simd>(
    simd: S,
    sums: S::f32s,
    left: S::f32s,
    right: S::f32s,
) -> S::f32s {
    match simd.level() {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the token proves that the instruction exists and that the vectors are 512 bits.
        Level::Avx512(_) => unsafe {
            let (sums, left, right) =
                (transmute_copy(&sums), transmute_copy(&left), transmute_copy(&right));
            transmute_copy(&x86::_mm512_dpbusd_epi32(sums, left, right))
        },
        _ => unreachable!("`Isa::has_byte_products` is false"),
    }
}

/// `sum + (x[0] + y[1]) * (x[1] + y[0]) + x[2] * y[2]`
#[inline(always)]
pub fn add_crossed_products<S: Simd>(
    simd: S,
    sum: S::f32s,
    x: [S::f32s; 3],
    y: [S::f32s; 3],
) -> S::f32s {
    /// Left to itself, the compiler moves each sum to another register at every step.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512f")]
    #[inline]
    fn in_place(mut sum: x86::__m512, x: [x86::__m512; 3], y: [x86::__m512; 3]) -> x86::__m512 {
        let (_a, _b): (x86::__m512, x86::__m512);
        // SAFETY: it only computes in registers.
        unsafe {
            std::arch::asm!(
                "vaddps {a}, {x0}, {y1}",
                "vaddps {b}, {x1}, {y0}",
                "vfmadd231ps {sum}, {x2}, {y2}",
                "vfmadd231ps {sum}, {a}, {b}",
                sum = inout(zmm_reg) sum, a = out(zmm_reg) _a, b = out(zmm_reg) _b,
                x0 = in(zmm_reg) x[0], x1 = in(zmm_reg) x[1], x2 = in(zmm_reg) x[2],
                y0 = in(zmm_reg) y[0], y1 = in(zmm_reg) y[1], y2 = in(zmm_reg) y[2],
                options(nomem, nostack, preserves_flags),
            );
        }
        sum
    }
    match simd.level() {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the token proves that the instructions exist and that the vectors are 512 bits.
        Level::Avx512(_) => unsafe {
            transmute_copy(&in_place(transmute_copy(&sum), transmute_copy(&x), transmute_copy(&y)))
        },
        _ => (x[0] + y[1]).mul_add(x[1] + y[0], x[2].mul_add(y[2], sum)),
    }
}

/// `value * 2^power`, for a `value` near 1 and a whole `power` within ±250.
#[inline(always)]
fn scale<S: Simd>(simd: S, value: S::f32s, power: S::f32s) -> S::f32s {
    #[cfg(target_arch = "x86_64")]
    if let Level::Avx512(_) = simd.level() {
        // SAFETY: the token proves that the instruction exists and that the vectors are 512 bits.
        return unsafe {
            transmute_copy(&x86::_mm512_scalef_ps(transmute_copy(&value), transmute_copy(&power)))
        };
    }
    // Two factors, so that each is a normal number even where the result is not.
    let power: S::i32s = power.to_int();
    let half = power >> 1;
    let bias = S::i32s::splat(simd, 127);
    let first: S::f32s = ((half + bias) << 23).bitcast();
    let second: S::f32s = ((power - half + bias) << 23).bitcast();
    value * first * second
}
