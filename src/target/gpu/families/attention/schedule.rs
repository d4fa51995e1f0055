//! The knobs of Hopper's attention kernel: which values are legal, and how long each should take.

use std::fmt;

use crate::target::gpu::families::hopper::SPREADING_BYTES;

use super::{Tile, Workload};
use crate::DType;
use crate::target::gpu::families::cost::CYCLES_PER_MICROSECOND;

const GROUP_ROWS: usize = 64;
const WARPGROUP: usize = 128;
const WARP: usize = 32;

/// A multiprocessor's, of which each block forfeits `RESERVED_BYTES`.
const SHARED_BYTES: usize = 228 * 1024;
const RESERVED_BYTES: usize = 1024;
const BARRIER_BYTES: usize = 512;
/// What the warps of one scheduler share, per lane.
const REGISTERS: usize = 512;
const PRODUCER_REGISTERS: usize = 32;

const BYTES_PER_MICROSECOND: f64 = 2.8e6;
/// Handing over from one kernel to the next, the first load, and the last store.
const FIXED_MICROSECONDS: f64 = 1.0;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Schedule {
    /// Warpgroups that share keys.
    pub groups: usize,
    /// Warpgroups that share queries, in each of `ranks` blocks of a cluster.
    pub teams: usize,
    pub ranks: usize,
    pub keys: usize,
    /// For each team.
    pub stages: usize,
    pub query_stages: usize,
    /// Blocks on one multiprocessor.
    pub resident: usize,
    pub is_persistent: bool,
    /// Whether blocks claim [`SPREADING_BYTES`] of shared memory.
    pub is_spread: bool,
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { teams, ranks, keys, stages, resident, .. } = self;
        write!(f, "wgmma {}x{keys}/{teams} stages {stages}", self.tile().rows)?;
        match (self.is_persistent, ranks) {
            (true, _) => write!(f, " persistent {resident}")?,
            (false, 1) => {}
            (false, _) => write!(f, " cluster {ranks}")?,
        }
        f.write_str(if self.is_spread { " spread" } else { "" })
    }
}

impl Schedule {
    pub fn all(work: &Workload) -> Vec<Self> {
        let is_persistent = work.items(GROUP_ROWS) > work.processors;
        let one = Self {
            groups: 1,
            teams: 1,
            ranks: 1,
            keys: 0,
            stages: 1,
            query_stages: 1,
            resident: 1,
            is_persistent,
            is_spread: false,
        };
        let shapes: Vec<_> = if is_persistent {
            let shapes = [(1, 1), (1, 2), (1, 3), (2, 1), (3, 1), (4, 1)];
            let persistent = shapes.map(|(groups, resident)| Self { groups, resident, ..one });
            // Many small blocks hide the wait for a small window's bias better than a ring does.
            let windows = Self { resident: 4, is_persistent: false, ..one };
            persistent.into_iter().chain((work.queries <= GROUP_ROWS).then_some(windows)).collect()
        } else {
            let shapes = [(1, 1), (2, 1), (3, 1), (1, 2), (2, 2), (1, 4), (2, 4)];
            let shapes = shapes.into_iter().map(|(teams, ranks)| Self { teams, ranks, ..one });
            shapes.filter(|shape| shape.ranks == 1 || shape.has_room(work)).collect()
        };
        // A causal mask is dear to read, and only narrow tiles can avoid most of it.
        let widest = if work.has_mask && work.bias_rows > 1 { 128 } else { 256 };
        let mut all = Vec::new();
        for shape in shapes {
            let teams = shape.teams * shape.ranks;
            for most_keys in [32, 64, 128, 256].into_iter().filter(|&keys| keys <= widest) {
                let least = Self { keys: tile_keys(work, teams, most_keys), ..shape };
                let has_idle_team = (teams - 1) * least.keys >= work.keys;
                if !has_idle_team && least.fits(work) && !all.contains(&least.deepened(work)) {
                    all.push(least.deepened(work));
                }
            }
        }
        let can_spread = |it: &&Self| it.has_room(work) && it.shared_bytes(work) < SPREADING_BYTES;
        let spread = all.iter().filter(can_spread).map(|&it| Self { is_spread: true, ..it });
        spread.chain(all.iter().copied()).collect()
    }

    fn has_room(self, work: &Workload) -> bool {
        !self.is_persistent && work.has_room_for(work.items(GROUP_ROWS) * self.ranks)
    }

    /// With as many stages as fit and can be of use.
    fn deepened(self, work: &Workload) -> Self {
        let rounds = self.rounds(work);
        let most = match (self.is_persistent, work.has_fixed_keys) {
            (true, _) => (400 / self.keys).clamp(2, 6),
            (false, true) => rounds.min(2),
            (false, false) => 2,
        };
        let with = |stages: usize| {
            let query_stages = if self.is_persistent { stages.div_ceil(rounds).max(2) } else { 1 };
            Self { stages, query_stages, ..self }
        };
        (1..=most).rev().map(with).find(|deeper| deeper.fits(work)).unwrap_or(self)
    }

    pub fn tile(self) -> Tile {
        Tile { rows: self.groups * GROUP_ROWS, keys: self.keys }
    }

    fn rounds(self, work: &Workload) -> usize {
        work.keys.div_ceil(self.ranks * self.teams * self.keys)
    }

    /// Blocks that do everything at once gain nothing by waiting for the summary of one row.
    pub fn summarises(self, work: &Workload) -> bool {
        work.has_mask
            && (self.is_persistent
                || self.rounds(work) > 1
                || (work.bias_rows > 1 && work.keys > 256))
    }

    /// The most that a persistent launch has. Under a causal mask items differ in length by their
    /// place in a head, and an odd stride deals them evenly.
    pub fn blocks(self, work: &Workload) -> usize {
        let blocks = work.processors * self.resident;
        if work.has_mask && work.bias_rows > 1 { (blocks - 1) | 1 } else { blocks }
    }

    /// Registers change hands only between whole warpgroups.
    pub fn threads(self, work: &Workload) -> usize {
        let producer = if self.handed_registers(work).is_some() { WARPGROUP } else { WARP };
        self.groups * self.teams * WARPGROUP + producer
    }

    /// A consumer's registers after the producer has given up its own, if it needs them.
    pub fn handed_registers(self, work: &Workload) -> Option<usize> {
        let consumers = self.groups * self.teams;
        let pooled = self.equal_registers() * (consumers + 1) - PRODUCER_REGISTERS;
        let may_hand = self.resident == 1 && consumers > 1;
        (may_hand && self.needed_registers(work) > self.equal_registers())
            .then_some(pooled / consumers / 8 * 8)
    }

    fn equal_registers(self) -> usize {
        let warps = (self.resident * (4 * self.groups * self.teams + 1)).div_ceil(4);
        (REGISTERS / warps / 8 * 8).min(248)
    }

    fn needed_registers(self, work: &Workload) -> usize {
        let (scores, sums) = (self.keys / 2, work.columns() / 2);
        let bias = work.bias_rows * self.keys * work.dtype.size() / 16;
        let is_one_round = work.has_fixed_keys && self.rounds(work) == 1;
        let earlier_sums = if is_one_round { 0 } else { sums };
        let held = if work.dtype == DType::F32 {
            let queries = if is_one_round { 0 } else { work.key_width };
            (work.key_width + scores + bias).max(queries + 2 * scores + sums)
        } else {
            (scores + bias).max(scores + sums - earlier_sums).max(scores * 5 / 4)
        };
        earlier_sums + held + if work.has_fixed_keys { 28 } else { 36 }
    }

    pub fn shared_bytes(self, work: &Workload) -> usize {
        let row = |width: usize| {
            (width * work.dtype.size()).next_multiple_of(panel_bytes(work.dtype, width))
        };
        let tile = self.keys * (row(work.key_width) + row(work.value_width));
        let split_copies = if work.dtype == DType::F32 { 2 } else { 0 };
        let softmax = WARPGROUP * (work.columns() / 2 + 4) * size_of::<f32>();
        self.query_stages * self.tile().rows * row(work.key_width)
            + self.teams * (self.stages + split_copies) * tile
            + (self.ranks * self.teams - 1) * softmax / self.ranks
            + BARRIER_BYTES
    }

    fn fits(self, work: &Workload) -> bool {
        // The compiler wants each instruction's operands to fit even before the handover.
        let widest_product = self.keys.max(work.columns()) / 2 + 32;
        self.needed_registers(work) <= self.handed_registers(work).unwrap_or(self.equal_registers())
            && widest_product <= self.equal_registers()
            && self.resident * (self.shared_bytes(work) + RESERVED_BYTES) <= SHARED_BYTES
    }

    pub fn microseconds(self, work: &Workload) -> f64 {
        let (keys, widths) = (self.keys as f64, (work.key_width + work.columns()) as f64);
        // One warpgroup's cycles for one tile.
        let (products, softmax) = if work.dtype == DType::F32 {
            (keys * widths / 8.0, 150.0 + keys * (12.0 + widths / 7.0 / self.groups as f64))
        } else {
            (keys * widths / 32.0, 150.0 + keys * 5.0)
        };
        let blocks = work.items(self.tile().rows) * self.ranks;
        let turns = blocks.div_ceil(work.processors * self.resident) as f64;
        let has_exposed_loads = self.stages == 1 && self.resident == 1 && self.rounds(work) > 1;
        let alone = products + softmax + if has_exposed_loads { 900.0 } else { 250.0 };
        let warpgroups = (self.groups * self.teams * self.resident) as f64;
        let round = alone.max(0.45 * alone + 0.6 * warpgroups * (products + softmax));
        let others = (self.ranks * self.teams - 1) as f64;
        let handover =
            130.0 * others + if self.ranks > 1 { 600.0 } else { 200.0 * others.min(1.0) };
        let item = self.rounds(work) as f64 * round + 400.0 + handover;
        let computing = turns * item / CYCLES_PER_MICROSECOND;
        // Each item reads all its keys, from the cache at twice the rate of memory.
        let readings = work.queries.div_ceil(self.tile().rows) as f64;
        let moving = work.bytes() * (0.25 + readings / 4.0).max(1.0) / BYTES_PER_MICROSECOND;
        FIXED_MICROSECONDS + (computing.powi(4) + moving.powi(4)).powf(0.25)
    }
}

/// The width of the panels in which a matrix lies in shared memory, as in the device's `Panels`.
pub fn panel_bytes(dtype: DType, columns: usize) -> usize {
    if dtype.size() == 2 && columns <= 32 { 64 } else { 128 }
}

/// The narrowest tile that covers the keys in as few rounds as one of `most` would.
fn tile_keys(work: &Workload, teams: usize, most: usize) -> usize {
    let tiles = teams * work.keys.div_ceil(teams * most);
    let unit = if work.dtype == DType::F32 { 32 } else { 16 };
    if work.has_fixed_keys { work.keys.div_ceil(tiles).next_multiple_of(unit) } else { most }
}
