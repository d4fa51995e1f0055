//! The made-up runs on which solutions are timed.

use crate::plan::{Attention, BufferId, Work};
use crate::{DType, ErrorKind, Result};

pub const PATTERN_BYTES: usize = 1 << 20;
/// A replay repeats the solution for about this long, so that the timer's resolution does not matter.
const REPLAY_MICROSECONDS: f64 = 100.0;
const MOST_REPEATS: f64 = 24.0;
pub const REPLAYS: usize = 3;
pub const SAMPLE_ELEMENTS: usize = 1 << 12;

/// How often a replay repeats a solution that takes about this long.
pub fn repeats(microseconds: f64) -> usize {
    (REPLAY_MICROSECONDS / microseconds).clamp(2.0, MOST_REPEATS) as usize
}

/// Numbers the size of weights, so that a run's values stay finite: zeros and NaN would draw less
/// power. They are finite whichever float type reads them.
pub fn made_up_floats(dtype: DType) -> Vec<u8> {
    let exponent = if dtype == DType::F16 { 0x2400 } else { 0x3c00 };
    let mut rng = fastrand::Rng::with_seed(0);
    (0..PATTERN_BYTES / 2).flat_map(|_| (rng.u16(..) & 0x83f7 | exponent).to_le_bytes()).collect()
}

/// The buffers that are multiplied as matrices. Small numbers in them would hide a wrong kernel
/// behind a bias or a softmax.
pub fn factors(work: &Work) -> Vec<BufferId> {
    if let Work::Attention(Attention { q, k, .. }) = work {
        return vec![q.buffer, k.buffer];
    }
    let contractions = work.regions().iter().flat_map(|region| &region.contraction);
    contractions.flat_map(|it| [it.left.access.buffer, it.right.access.buffer]).collect()
}

/// Nothing for sizes that are not valid for the model, or too large for the device.
pub fn unless_impossible<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::OutOfMemory) => {
            Ok(None)
        }
        other => other.map(Some),
    }
}
