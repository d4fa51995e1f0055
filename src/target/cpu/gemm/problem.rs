//! Recognises the regions that a micro-kernel can compute.

use super::micro::{LONGEST_RUN, Operation};
use crate::DType;
use crate::ir::{Dim, ReduceKind, ScalarOp};
use crate::plan::{Contraction, Expr, ExprId, Load, Loop, Region, Role};
use crate::target::cpu::simd::Isa;

/// A region, seen as rows of a left operand that meet columns of a right one.
pub struct Problem<'a> {
    pub region: &'a Region,
    /// The region's loops, except that the channels of a window are columns.
    pub loops: Vec<Loop>,
    pub operation: Operation,
    pub left: &'a Load,
    /// Pooling has none.
    pub right: Option<&'a Load>,
    /// The expression that the micro-kernel computes.
    pub sums: ExprId,
}

impl<'a> Problem<'a> {
    pub fn of(region: &'a Region, isa: Isa) -> Option<Self> {
        let (left, right) = match &region.contraction {
            Some(Contraction { left, right, gaps: None }) => (left, right),
            Some(_) => return None,
            None => return Self::of_window(region),
        };
        let operation = match left.fill.dtype() {
            DType::F32 => Operation::Floats,
            DType::F16 => Operation::Halves,
            DType::BF16 => Operation::Brains,
            DType::I8 if isa.has_byte_products() => Operation::Bytes,
            DType::I8 | DType::U8 => Operation::Pairs,
            _ => return None,
        };
        let sums = region.body.iter().position(|typed| typed.expr == Expr::Product)?;
        Some(Self {
            region,
            loops: region.loops.clone(),
            operation,
            left,
            right: Some(right),
            sums,
        })
    }

    /// A depthwise convolution or a pooling of f32 values whose channels are contiguous.
    fn of_window(region: &'a Region) -> Option<Self> {
        let Window { operation, left, right, sums } = Window::of(region)?;
        let taps = region.loops_of(Role::Reduced);
        let channel = taps.start.checked_sub(1).filter(|&positions| positions > 0)?;
        let are_last = left.access.at.strides[channel] == 1
            && left.guards.iter().all(|guard| !guard.index.depends_on(channel));
        let are_weights = |right: &Load| !(0..channel).any(|row| right.access.at.depends_on(row));
        let mut loops = region.loops.clone();
        loops[channel].role = Role::Column;
        let problem = Self { region, loops, operation, left, right, sums };
        (are_last && right.is_none_or(are_weights)).then_some(problem)
    }

    /// The loops along which the right operand may vary, with its strides.
    pub fn right_layout(&self) -> Vec<(Loop, Dim)> {
        let strides = self.right.iter().flat_map(|right| right.access.at.strides.iter().cloned());
        self.loops.iter().cloned().zip(strides).filter(|(each, _)| each.role != Role::Row).collect()
    }
}

/// A region whose one reduction is a short sum or maximum of f32 values, or a sum of their products.
pub struct Window<'a> {
    pub operation: Operation,
    pub left: &'a Load,
    pub right: Option<&'a Load>,
    pub sums: ExprId,
}

impl<'a> Window<'a> {
    pub fn of(region: &'a Region) -> Option<Self> {
        let body = &region.body;
        let mut reductions = body.iter().enumerate().filter_map(|(id, typed)| match typed.expr {
            Expr::Reduce(kind, operand) => Some((id, kind, operand)),
            _ => None,
        });
        let (Some((sums, kind, operand)), None) = (reductions.next(), reductions.next()) else {
            return None;
        };
        let load = |id: ExprId| match &body[id].expr {
            Expr::Load(load) if load.lookups.is_empty() && body[id].dtype == DType::F32 => {
                Some(load)
            }
            _ => None,
        };
        let (operation, left, right) = match (kind, &body[operand].expr) {
            (ReduceKind::Sum, Expr::Apply(ScalarOp::Mul, factors)) => {
                (Operation::Depthwise, load(factors[0])?, Some(load(factors[1])?))
            }
            (ReduceKind::Sum, _) => (Operation::Sum, load(operand)?, None),
            (ReduceKind::Max, _) => (Operation::Max, load(operand)?, None),
            _ => return None,
        };

        let taps = region.loops_of(Role::Reduced);
        let sweeps = region.varies_along(taps.clone());
        let only_the_sums_sweep = region.stores.iter().all(|store| {
            !sweeps[store.value] && !taps.clone().any(|tap| store.access.at.depends_on(tap))
        });
        let is_window = region.extent(Role::Reduced).at_most(&Dim::from(LONGEST_RUN))
            && (left.guards.is_empty() || left.fill == kind.identity(DType::F32))
            && right.is_none_or(|right| right.guards.is_empty());
        (only_the_sums_sweep && is_window).then_some(Self { operation, left, right, sums })
    }
}
