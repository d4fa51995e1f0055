//! Non-maximum suppression: a heap gives each list's boxes in order, only as far as they are needed.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::sort::{key, position};
use super::{Dense, share};
use crate::target::cpu::memory::{Frame, Workspace};
use crate::target::reference::overlaps;

/// Picked boxes are tested this many at a time, in vector registers.
const GROUP: usize = 16;

/// Each side of a group of boxes. NaN is no box.
type Sides = [[f32; GROUP]; 4];

/// # Safety
/// As [`Frame`] says, and the tensors are those of [`crate::ir::Op::Suppress`].
pub unsafe fn run(frame: &Frame, workspace: &mut Workspace, inputs: [&Dense; 3], picks: &Dense) {
    let (classes, length, count) = (picks.shape[1], inputs[1].shape[2], picks.shape[2]);
    // SAFETY: a step does not write its inputs.
    let [corners, ranks, limit] = inputs.map(|input| unsafe { input.elements::<f32>(frame) });
    share(frame, workspace, [picks.len() / count, 16 * length], &|lists, _| {
        for list in lists {
            let boxes = &corners.as_chunks::<4>().0[list / classes * length..][..length];
            // SAFETY: each list belongs to one task.
            let picks = unsafe { picks.part(frame, list * count, count) };
            pick(boxes, &ranks[list * length..][..length], limit[0], picks);
        }
    });
}

fn pick(boxes: &[[f32; 4]], ranks: &[f32], limit: f32, picks: &mut [i64]) {
    let candidates = ranks.iter().enumerate().filter(|(_, rank)| !rank.is_nan());
    let record = |(at, &rank): (usize, &f32)| Reverse(u128::from(key(rank)) << 64 | at as u128);
    let mut waiting: BinaryHeap<_> = candidates.map(record).collect();
    let (mut picked, mut found) = (Vec::<Sides>::new(), 0);
    while let Some(Reverse(record)) = waiting.pop().filter(|_| found < picks.len()) {
        let at = position(record);
        if !picked.iter().any(|group| overlaps_any(boxes[at], group, limit)) {
            picked.resize(found / GROUP + 1, [[f32::NAN; GROUP]; 4]);
            for (side, value) in picked[found / GROUP].iter_mut().zip(boxes[at]) {
                side[found % GROUP] = value;
            }
            picks[found] = at as i64;
            found += 1;
        }
    }
    picks[found..].fill(-1);
}

fn overlaps_any(own: [f32; 4], [top, left, bottom, right]: &Sides, limit: f32) -> bool {
    let other = |at: usize| [top[at], left[at], bottom[at], right[at]];
    (0..GROUP).fold(false, |any, at| any | overlaps(own, other(at), limit))
}
