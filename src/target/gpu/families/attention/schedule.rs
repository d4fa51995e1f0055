//! The knobs of Hopper's attention kernel: which values are legal, and how long each should take.

use std::fmt;

use super::{Tile, Workload};
use crate::DType;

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

const CYCLES_PER_MICROSECOND: f64 = 1700.0;
const BYTES_PER_MICROSECOND: f64 = 2.8e6;
/// Handing over from one kernel to the next, the first load, and the last store.
const FIXED_MICROSECONDS: f64 = 1.7;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Schedule {
    /// Warpgroups that share keys.
    pub groups: usize,
    /// Sets of them that share queries.
    pub teams: usize,
    pub keys: usize,
    /// For each team.
    pub stages: usize,
    pub query_stages: usize,
    /// Blocks on one multiprocessor.
    pub resident: usize,
    pub is_persistent: bool,
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { teams, keys, stages, resident, .. } = self;
        write!(f, "wgmma {}x{keys}/{teams} stages {stages}", self.tile().rows)?;
        if self.is_persistent { write!(f, " persistent {resident}") } else { Ok(()) }
    }
}

impl Schedule {
    pub fn all(work: &Workload) -> Vec<Self> {
        // Groups, teams and resident blocks.
        let is_persistent = work.items(GROUP_ROWS) > work.processors;
        let shapes: &[_] = if is_persistent {
            &[(1, 1, 1), (1, 1, 2), (1, 1, 3), (2, 1, 1), (3, 1, 1), (4, 1, 1)]
        } else {
            &[(1, 1, 1), (1, 2, 1), (1, 3, 1), (1, 4, 1)]
        };
        let mut all = Vec::new();
        for &(groups, teams, resident) in shapes {
            // A causal mask is dear to read, and only narrow tiles can avoid most of it.
            let widest = if work.has_mask && work.bias_rows > 1 { 128 } else { 256 };
            for most_keys in [32, 64, 128, 256].into_iter().filter(|&keys| keys <= widest) {
                let keys = tile_keys(work, teams, most_keys);
                let least = Self {
                    groups,
                    teams,
                    keys,
                    stages: 1,
                    query_stages: 1,
                    resident,
                    is_persistent,
                };
                let has_idle_team = (teams - 1) * keys >= work.keys;
                if !has_idle_team && least.fits(work) && !all.contains(&least.deepened(work)) {
                    all.push(least.deepened(work));
                }
            }
        }
        all
    }

    /// With as many stages as fit and can be of use.
    fn deepened(self, work: &Workload) -> Self {
        let rounds = self.rounds(work);
        let most = match (self.is_persistent, work.has_fixed_keys) {
            (true, _) => 6,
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
        work.keys.div_ceil(self.teams * self.keys)
    }

    /// A block that does everything at once has no use for a summary.
    pub fn summarises(self, work: &Workload) -> bool {
        work.has_mask && (self.is_persistent || self.rounds(work) > 1)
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
        let softmax = self.groups * WARPGROUP * (work.columns() / 2 + 4) * size_of::<f32>();
        self.query_stages * self.tile().rows * row(work.key_width)
            + self.teams * (self.stages + split_copies) * tile
            + (self.teams - 1) * softmax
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
            (keys * widths / 8.0, keys * (10.0 + widths / 10.0 / self.groups as f64))
        } else {
            (keys * widths / 32.0, keys * 5.5)
        };
        let waits = if self.stages == 1 && (self.is_persistent || self.rounds(work) > 1) {
            1300.0
        } else {
            350.0
        };
        let warpgroups = (self.groups * self.teams * self.resident) as f64;
        let round = (products + softmax + waits).hypot((warpgroups - 1.0) * products.max(softmax));
        let item = self.rounds(work) as f64 * round + 300.0 + 100.0 * (self.teams - 1) as f64;
        let turns = work.items(self.tile().rows).div_ceil(work.processors * self.resident);
        let computing = turns as f64 * item / CYCLES_PER_MICROSECOND;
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
