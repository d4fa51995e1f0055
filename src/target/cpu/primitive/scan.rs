//! Running reductions along an axis.

use super::{Dense, combine_floats, combine_integers, share};
use crate::ir::ReduceKind;
use crate::target::cpu::memory::{Frame, Workspace};
use crate::target::cpu::simd::dispatch;
use crate::tensor::Element;

/// How many neighbouring lines advance together.
const BAND: usize = 512;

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
    let band = inner.div_ceil(bands);
    // SAFETY: a step does not write its inputs.
    let from = unsafe { x.elements::<T>(frame) };
    if inner == 1 {
        return share(frame, workspace, [outer, length], &|lines, _| {
            // SAFETY: each line belongs to one task.
            let to = unsafe { out.part::<T>(frame, lines.start * length, lines.len() * length) };
            let pairs = to.chunks_mut(length).zip(from[lines.start * length..].chunks(length));
            pairs.for_each(|(to, from)| along(kind, from, to));
        });
    }
    share(frame, workspace, [outer * bands, length * band], &|items, _| {
        let (mut floats, mut integers) = ([0.0; BAND], [0; BAND]);
        for item in items {
            let column = item % bands * band;
            let width = band.min(inner - column);
            for at in 0..length {
                let start = (item / bands * length + at) * inner + column;
                // SAFETY: each band of each outer position belongs to one task.
                let to = unsafe { out.part::<T>(frame, start, width) };
                let pairs = to.iter_mut().zip(&from[start..]);
                if T::DTYPE.is_float() && kind == ReduceKind::Sum && at > 0 {
                    // Without the tests below, this loop becomes vector instructions.
                    dispatch!(frame.isa, _simd => for ((to, x), total) in pairs.zip(&mut floats) {
                        *total += x.to_f64();
                        *to = T::from_f64(*total);
                    });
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

/// Scans one contiguous line, whose total stays in a register.
fn along<T: Element>(kind: ReduceKind, from: &[T], to: &mut [T]) {
    let (mut float, mut integer) = (from[0].to_f64(), from[0].to_i128());
    to[0] = from[0];
    for (to, x) in to.iter_mut().zip(from).skip(1) {
        *to = if T::DTYPE.is_float() {
            float = if kind == ReduceKind::Sum {
                float + x.to_f64()
            } else {
                combine_floats(kind, float, x.to_f64())
            };
            T::from_f64(float)
        } else {
            integer = combine_integers(kind, integer, x.to_i128());
            T::from_i128(integer)
        };
    }
}
