//! Running reductions along an axis.

use super::{Dense, combine_floats, combine_integers, share};
use crate::ir::ReduceKind;
use crate::target::cpu::memory::{Frame, Workspace};
use crate::tensor::Element;

/// How many neighbouring lines advance together.
const BAND: usize = 64;

/// # Safety
/// As [`Frame`] says, and both tensors hold `T`.
pub unsafe fn run<T: Element>(
    frame: &Frame,
    workspace: &mut Workspace,
    kind: ReduceKind,
    axis: usize,
    x: &Dense,
    out: &Dense,
) {
    let [outer, length, inner] = x.around(axis..axis + 1);
    let bands = inner.div_ceil(BAND);
    // SAFETY: a step does not write its inputs.
    let from = unsafe { x.elements::<T>(frame) };
    share(frame, workspace, [outer * bands, length * inner.min(BAND)], &|items, _| {
        let (mut floats, mut integers) = ([0.0; BAND], [0; BAND]);
        for item in items {
            let column = item % bands * BAND;
            let width = BAND.min(inner - column);
            for at in 0..length {
                let start = (item / bands * length + at) * inner + column;
                // SAFETY: each band of each outer position belongs to one task.
                let to = unsafe { out.part::<T>(frame, start, width) };
                let pairs = to.iter_mut().zip(&from[start..]);
                if T::DTYPE.is_float() && kind == ReduceKind::Sum && at > 0 {
                    // Without the tests below, this loop becomes vector instructions.
                    for ((to, x), total) in pairs.zip(&mut floats) {
                        *total += x.to_f64();
                        *to = T::from_f64(*total);
                    }
                } else if T::DTYPE.is_float() {
                    for ((to, x), total) in pairs.zip(&mut floats) {
                        let x = x.to_f64();
                        *total = if at == 0 { x } else { combine_floats(kind, *total, x) };
                        *to = T::from_f64(*total);
                    }
                } else {
                    for ((to, x), total) in pairs.zip(&mut integers) {
                        let x = x.to_i128();
                        *total = if at == 0 { x } else { combine_integers(kind, *total, x) };
                        *to = T::from_i128(*total);
                    }
                }
            }
        }
    });
}
