//! Non-maximum suppression.

use crate::{Result, Tensor};

/// Whether two boxes meet, and their intersection over their union is above `limit`. A box with a NaN
/// overlaps none. It has no branch, so that a loop over boxes becomes vector instructions.
#[inline]
pub fn overlaps(a: [f32; 4], b: [f32; 4], limit: f32) -> bool {
    let area = |sides: [f32; 4]| (sides[2] - sides[0]) * (sides[3] - sides[1]);
    let greater = |side: usize| if a[side] > b[side] { a[side] } else { b[side] };
    let lesser = |side: usize| if a[side] < b[side] { a[side] } else { b[side] };
    let both = [greater(0), greater(1), lesser(2), lesser(3)];
    (both[2] > both[0])
        & (both[3] > both[1])
        & (area(both) / (area(a) + area(b) - area(both)) > limit)
}

pub(super) fn suppress([boxes, ranks, limit]: [&Tensor; 3], out: &mut Tensor) -> Result<()> {
    let (classes, length, count) = (ranks.shape()[1], ranks.shape()[2], out.shape()[2]);
    let (boxes, limit) = (boxes.as_slice::<f32>()?.as_chunks::<4>().0, limit.as_slice::<f32>()?[0]);
    for (list, slots) in out.as_slice_mut::<i64>()?.chunks_mut(count).enumerate() {
        let boxes = &boxes[list / classes * length..];
        let ranks = &ranks.as_slice::<f32>()?[list * length..];
        let mut order: Vec<_> = (0..length).filter(|&at| !ranks[at].is_nan()).collect();
        order.sort_by(|&a, &b| ranks[a].partial_cmp(&ranks[b]).expect("neither is NaN"));
        let mut picks = Vec::<usize>::new();
        for at in order {
            if picks.len() < count
                && !picks.iter().any(|&pick| overlaps(boxes[at], boxes[pick], limit))
            {
                picks.push(at);
            }
        }
        slots.fill(-1);
        slots.iter_mut().zip(picks).for_each(|(slot, pick)| *slot = pick as i64);
    }
    Ok(())
}
