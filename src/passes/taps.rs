//! Widens a convolution that has too few outputs to fill a register, by making its taps outputs.

use super::query::Query;
use super::rewrite::{Outcome, Patch, Rewrite, Skip, require};
use crate::ir::{Dim, Module, NodeId, Op, Range, Sliding};
use crate::target::Backend;
use crate::tensor::Scalar;
use crate::{DType, Result};

const MOST_OUTPUTS: usize = 4;
const MOST_TAPS: usize = 27;

/// Each tap's share is stored and read back, which costs about this many channels' products.
const FEW_CHANNELS: usize = 8;

pub(super) fn run(module: &Module, backend: &dyn Backend) -> Result<Option<Module>> {
    if !backend.spreads_taps() {
        return Ok(None);
    }
    Rewrite::new(module).sweep(&spread)
}

/// conv(x, w)  =>  the sum over taps t of shift(conv(x, w[t]), t), with all the conv(x, w[t]) as one
///
/// A large window keeps its first axes, and `w[t]` is a slice of it.
fn spread(rewrite: &Rewrite, node: NodeId) -> Outcome<Patch> {
    let (old, b) = (rewrite.old, &rewrite.b);
    let (Op::Convolution { sliding, groups: 1 }, &[image, weights]) =
        (&old[node].op, &old[node].inputs[..])
    else {
        return Err(Skip::Unrelated);
    };
    let shape = old.ty(weights).static_shape().ok_or(Skip::Unrelated)?;
    let is_small = |first: &usize| shape[*first..].iter().product::<usize>() <= MOST_TAPS;
    let first = (2..shape.len()).find(is_small).ok_or(Skip::Unrelated)?;
    let ((kept, sliding), window) = (sliding.split_at(first - 2), &shape[first..]);
    let (outputs, terms) = (shape[0], shape[1..first].iter().product::<usize>());
    let taps: usize = window.iter().product();
    if !(1..=MOST_OUTPUTS).contains(&outputs) || taps < 2 {
        return Err(Skip::Unrelated);
    }
    require(terms >= FEW_CHANNELS * outputs, "there are few channels")?;
    require(old.ty(weights).dtype == DType::F32, "the shares would be rounded")?;
    require(sliding.iter().all(|axis| axis.stride == 1), "most shares would go unused")?;
    let constant = old.constant(weights).ok_or(Skip::Guard("the weights vary"))?;
    require(constant.scalars().all(|x| x.to_f64().is_finite()), "padding would not give zero")?;

    let by_tap = b.reshape(b.literal(constant), &[outputs, terms, taps].map(Dim::from));
    let slices = [&[taps * outputs], &shape[1..first], &vec![1; window.len()]].concat();
    let by_tap = b.reshape(b.permute(by_tap, &[2, 0, 1]), &crate::ir::shape(slices))?;
    let still = Sliding { stride: 1, dilation: 1, before: Dim::ZERO, after: Dim::ZERO };
    let op = Op::Convolution { sliding: [kept, &vec![still; window.len()]].concat(), groups: 1 };
    let shares = b.instruction(op, &[rewrite.value(image), by_tap])?;
    let margins = sliding.iter().map(|axis| (axis.before.clone(), axis.after.clone()));
    let amounts = Vec::from_iter(vec![(Dim::ZERO, Dim::ZERO); first].into_iter().chain(margins));

    let share = |tap: usize| {
        let mut ranges =
            Vec::from_iter(old[node].types[0].shape.iter().map(|size| Range::new(0, size)));
        for (axis, range) in ranges[first..].iter_mut().enumerate() {
            let along = tap / window[axis + 1..].iter().product::<usize>() % window[axis];
            range.start = (along * sliding[axis].dilation).into();
        }
        b.slice(
            b.pad(b.narrow(shares, 1, tap * outputs, outputs), amounts.clone(), Scalar::new(0_f32)),
            ranges,
        )
    };
    Ok(vec![(node, (1..taps).fold(share(0), |sum, tap| b.add(sum, share(tap)))?)])
}

#[cfg(test)]
mod tests {
    use super::super::testing::*;
    use crate::ir::Sliding;

    fn is_spread(dtype: DType, weights: [usize; 4], stride: usize) -> bool {
        let ops = optimized(|g| {
            let axis = |dilation| Sliding { stride, dilation, before: 2.into(), after: 1.into() };
            let op = Op::Convolution { sliding: vec![axis(1), axis(2)], groups: 1 };
            g.instruction(
                op,
                &[g.input(dtype, &[2, weights[1], 4, 5])?, g.weights(dtype, &weights)?],
            )
        });
        ops.contains("add")
    }

    #[test]
    fn the_taps_of_a_narrow_convolution_become_outputs() {
        assert!(is_spread(F32, [1, 8, 1, 3], 1) && is_spread(F32, [3, 24, 3, 2], 1));
    }

    #[test]
    fn a_large_window_spreads_only_its_last_axis() {
        assert!(is_spread(F32, [2, 3, 7, 4], 1));
    }

    #[test]
    fn other_convolutions_stay() {
        assert!(!is_spread(F32, [5, 40, 3, 3], 1), "it is wide");
        assert!(!is_spread(F32, [2, 9, 3, 3], 1), "it has few channels");
        assert!(!is_spread(F32, [1, 8, 3, 3], 2), "it is strided");
        assert!(!is_spread(F16, [1, 8, 3, 3], 1), "it is of 16 bits");
    }
}
