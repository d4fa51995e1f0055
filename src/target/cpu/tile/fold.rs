//! Adds a tile to the running result of a reduction.

use fearless_simd::prelude::*;

use super::{BLOCK, Tile, Varies, View};
use crate::DType;
use crate::ir::ReduceKind;
use crate::target::cpu::simd::{dispatch, math};
use crate::tensor::Scalar;

pub struct Fold {
    kind: ReduceKind,
    identity: Scalar,
    /// The axes of the tile that are not reduced.
    kept: Varies,
}

impl Fold {
    /// The type in which values of a type are reduced. Converting back gives the exact result.
    pub fn accumulator(dtype: DType) -> DType {
        use DType::*;
        match dtype {
            F8 | F16 | BF16 | F32 => F32,
            Bool | I8 | I16 | I32 | U8 | U16 => I32,
            U32 | I64 => I64,
            U64 | F64 => dtype,
        }
    }

    pub(super) fn new(kind: ReduceKind, accumulator: DType, kept: Varies) -> Self {
        Self { kind, identity: kind.identity(accumulator), kept }
    }

    /// # Safety
    /// `input` covers the tile and `result` its kept axes, both with the accumulator's type.
    pub(super) unsafe fn apply(&self, tile: &Tile, input: &View, result: &View) {
        let folding = Folding { fold: self, tile, input, result };
        macro_rules! integers {
            ($int:ty) => {
                match self.kind {
                    ReduceKind::Sum => folding.lanes(<$int>::wrapping_add),
                    ReduceKind::Product => folding.lanes(<$int>::wrapping_mul),
                    ReduceKind::Max => folding.lanes(<$int>::max),
                    ReduceKind::Min => folding.lanes(<$int>::min),
                }
            };
        }
        match (self.identity.dtype(), self.kind) {
            (DType::F32, _) => dispatch!(tile.frame.isa, simd => folding.registers(simd)),
            (DType::F64, ReduceKind::Sum) => folding.lanes(|a: f64, b| a + b),
            (DType::F64, ReduceKind::Product) => folding.lanes(|a: f64, b| a * b),
            (DType::F64, ReduceKind::Max) => {
                folding.lanes(|a: f64, b| if a < b || b.is_nan() { b } else { a })
            }
            (DType::F64, ReduceKind::Min) => {
                folding.lanes(|a: f64, b| if a > b || b.is_nan() { b } else { a })
            }
            (DType::I32, _) => integers!(i32),
            (DType::I64, _) => integers!(i64),
            _ => integers!(u64),
        }
    }
}

/// One call of [`Fold::apply`], whose promises its methods rely on.
struct Folding<'a> {
    fold: &'a Fold,
    tile: &'a Tile<'a>,
    input: &'a View,
    result: &'a View,
}

impl Folding<'_> {
    #[inline(always)]
    fn registers<S: Simd>(&self, simd: S) {
        let identity = S::f32s::splat(simd, f32::from_bits(self.fold.identity.bits() as u32));
        macro_rules! fold {
            (|$a:ident, $b:ident| $combine:expr, $collapse:ident, $loses_nan:expr) => {
                self.run::<f32, S::f32s>(
                    identity,
                    #[inline(always)]
                    |$a, $b| $combine,
                    #[inline(always)]
                    |all| {
                        let is_nan = $loses_nan && all.is_nan().any_true();
                        S::f32s::splat(simd, if is_nan { f32::NAN } else { all.$collapse() })
                    },
                )
            };
        }
        match self.fold.kind {
            ReduceKind::Sum => fold!(|a, b| a + b, reduce_sum, false),
            ReduceKind::Product => fold!(|a, b| a * b, reduce_product, false),
            ReduceKind::Max => fold!(|a, b| math::max(simd, a, b), reduce_max, true),
            ReduceKind::Min => fold!(|a, b| math::min(simd, a, b), reduce_min, true),
        }
    }

    fn lanes<T: bytemuck::Pod>(&self, combine: impl Fn(T, T) -> T) {
        let identity = bytemuck::pod_read_unaligned(self.fold.identity.bytes());
        self.run::<T, [T; 8]>(
            [identity; 8],
            |a, b| std::array::from_fn(|lane| combine(a[lane], b[lane])),
            |all| [all.into_iter().fold(identity, &combine); 8],
        );
    }

    /// `V` is a vector of `T` that divides a block. `collapse` gives each lane the total of all.
    #[inline(always)]
    fn run<T: Copy, V: Copy>(
        &self,
        identity: V,
        combine: impl Fn(V, V) -> V,
        collapse: impl Fn(V) -> V,
    ) {
        let Self { fold: Fold { kept, .. }, tile, input: &input, result: &result } = *self;
        let (rows, lanes, width) =
            (tile.size.rows, tile.size.lanes, size_of::<V>() / size_of::<T>());
        let step = if input.block == 0 { 0 } else { 1 };
        // SAFETY: every vector lies within the whole blocks that the views cover.
        unsafe {
            macro_rules! read {
                ($row:expr, $vector:expr) => {
                    input.at::<V>($row, 0).add($vector * step).read_unaligned()
                };
            }
            macro_rules! accumulate {
                ($row:expr, $vector:expr, $value:expr, $starts:expr) => {{
                    let slot = result.at::<V>($row, 0).add($vector);
                    let before = if $starts { identity } else { slot.read_unaligned() };
                    slot.write_unaligned(combine(before, $value));
                }};
            }
            if kept.by_lane && kept.by_row {
                for row in 0..rows {
                    for vector in 0..lanes.div_ceil(width) {
                        accumulate!(row, vector, read!(row, vector), tile.is_first);
                    }
                }
            } else if kept.by_lane {
                for vector in 0..lanes.div_ceil(width) {
                    let mut total = identity;
                    for row in 0..rows {
                        total = combine(total, read!(row, vector));
                    }
                    accumulate!(0, vector, total, tile.is_first);
                }
            } else {
                for row in 0..rows {
                    // Four chains hide the latency of combining.
                    let (mut chains, whole) = ([identity; 4], lanes / width);
                    for first in (0..whole / 4).map(|group| 4 * group) {
                        for (at, chain) in chains.iter_mut().enumerate() {
                            *chain = combine(*chain, read!(row, first + at));
                        }
                    }
                    let [mut even, mut odd] =
                        [combine(chains[0], chains[2]), combine(chains[1], chains[3])];
                    for vector in whole / 4 * 4..whole {
                        even = combine(even, read!(row, vector));
                    }
                    if lanes % width != 0 {
                        let mut last = identity;
                        let from = input.at::<V>(row, 0).add(whole * step).cast::<T>();
                        (&raw mut last).cast::<T>().copy_from_nonoverlapping(from, lanes % width);
                        odd = combine(odd, last);
                    }
                    let total = collapse(combine(even, odd));
                    for vector in 0..BLOCK / width {
                        accumulate!(row, vector, total, tile.is_first && (kept.by_row || row == 0));
                    }
                }
            }
        }
    }
}
