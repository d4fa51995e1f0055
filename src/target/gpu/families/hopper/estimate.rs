//! How long each tiling of the Hopper contraction should take.

use super::tiling::{ROW_BYTES, Tiling, Workload};
use crate::target::gpu::families::cost::CYCLES_PER_MICROSECOND;

/// From L2 to one multiprocessor, from L2 to all of them, and from memory, in bytes a cycle.
const INTAKE_RATE: f64 = 56.0;
const L2_RATE: f64 = 5200.0;
const MEMORY_RATE: f64 = 1600.0;
/// From asking for a stage to having it.
const LOAD_CYCLES: f64 = 1100.0;
/// Products that take longer, and are large in every direction, reach the power limit in a series.
const POWER_BOUND_MICROSECONDS: f64 = 20.0;

impl Tiling {
    /// Every legal tiling, with its estimated microseconds.
    ///
    /// A series of large products runs at the card's power limit, which short trials do not show.
    /// Traffic from L2 then costs time even where it is hidden, so wasteful tilings rank low.
    pub fn estimated(work: &Workload) -> Vec<(Self, f64)> {
        let mut all: Vec<_> =
            Self::all(work).into_iter().map(|tiling| (tiling, tiling.microseconds(work))).collect();
        let least = |numbers: &mut dyn Iterator<Item = f64>| numbers.fold(f64::INFINITY, f64::min);
        let best = least(&mut all.iter().map(|(_, time)| *time));
        let depth_bytes = work.slices * ROW_BYTES;
        if best > POWER_BOUND_MICROSECONDS
            && !work.gathers
            && work.rows.min(work.columns).min(depth_bytes / 2) >= 768
        {
            let close = all.iter().filter(|(_, time)| *time <= 1.1 * best);
            let frugal = least(&mut close.map(|(tiling, _)| tiling.traffic()));
            let wasteful = all.iter_mut().filter(|(tiling, _)| tiling.traffic() > 1.25 * frugal);
            wasteful.for_each(|(_, time)| *time *= 1.6);
        }
        all
    }

    /// The lines that a block fetches from L2 for each of its results.
    fn traffic(&self) -> f64 {
        (self.rows() / self.across + self.columns / self.down) as f64
            / (self.rows() * self.columns) as f64
    }

    pub fn microseconds(&self, work: &Workload) -> f64 {
        let blocks = self.tiles(work) * self.cluster();
        let rounds = blocks.div_ceil(self.workers(work) * self.cluster() / self.resident) as f64;
        let together = rounds.min(self.resident as f64);
        let (rows, columns) = (self.rows() as f64, self.columns as f64);
        let planes = if work.is_f32 && !work.splits_right { 2 } else { 1 };
        let right_bytes = (planes * self.columns * ROW_BYTES) as f64;
        let is_whole = work.gathers || work.has_left_panels || self.across > 1;
        let left_bytes =
            (if is_whole { self.rows() } else { self.rows().min(work.rows) } * ROW_BYTES) as f64;

        let split_cycles = columns * if work.is_split_finely { 6.0 } else { 4.0 };
        // Narrow products wait for shared memory, and a lone f32 consumer for its own splitting.
        let products = match work.is_f32 {
            true => (rows / 64.0 * split_cycles).max((split_cycles + 150.0).max(330.0) / together),
            false => rows / 64.0 * (2.0 * columns).max(64.0 + 1.25 * columns),
        };
        // The splitters share schedulers and shared memory with the consumers.
        let products = products + if work.splits_right { 2.0 * columns } else { 0.0 };
        let splitting = if work.splits_right { (100.0 + 4.0 * columns) / together } else { 0.0 };
        let gathering = if work.gathers { (100.0 + 1.5 * rows) / together } else { 0.0 };
        // In a grid that fits once, the weights that fit are there before the kernel's turn comes.
        let (slices, stages) = (self.slices(work) as f64, self.stages(work) as f64);
        let awaited = if rounds == 1.0 { (1.0 - stages / slices).max(0.3) } else { 1.0 };
        let active = blocks.min(work.processors) as f64;
        let loading = ((left_bytes + awaited * right_bytes) / INTAKE_RATE).max(
            (left_bytes / self.across as f64 + awaited * right_bytes / self.down as f64) * active
                / L2_RATE,
        );
        let waiting =
            if stages >= slices * rounds { 0.0 } else { LOAD_CYCLES / (stages - 1.0) / together };
        let multiplying =
            slices * soft_maximum(&[products, splitting, gathering, loading, waiting]);

        let results = rows * columns / self.split as f64;
        let narrow = if self.columns.is_multiple_of(32) { 1.0 } else { 1.3 };
        let finishing = 200.0
            + results
                * (work.epilogue_instructions / 128.0).max(narrow * work.epilogue_bytes / 48.0);
        // One warp cannot keep its scheduler busy.
        let alone = finishing * if self.alternate || self.consumers == 1 { 1.6 } else { 1.15 };
        let busy = match self.alternate || together > 1.0 {
            true => {
                rounds * soft_maximum(&[multiplying, (multiplying + alone) / 2.0, finishing]) / 1.1
                    + alone
            }
            false => rounds * (multiplying + alone),
        };
        let sent = rows * columns * 4.0 * (1.0 - 1.0 / self.split as f64);
        let exchanging = match self.cluster() {
            _ if self.split > 1 => 700.0 + sent / 16.0,
            1 => 0.0,
            _ => 250.0,
        };
        let bytes = work.operand_bytes
            + (work.batches * work.rows * work.columns) as f64 * work.epilogue_bytes;
        1.5 + soft_maximum(&[busy + exchanging, bytes / MEMORY_RATE]) / CYCLES_PER_MICROSECOND
    }
}

/// Limits overlap, but never perfectly.
fn soft_maximum(limits: &[f64]) -> f64 {
    limits.iter().map(|limit| limit.powi(6)).sum::<f64>().powf(1.0 / 6.0)
}
