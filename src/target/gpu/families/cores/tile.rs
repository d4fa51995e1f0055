//! The knobs of a contraction on cores.

use super::{CHUNK_BYTES, Core, MFMA};

/// The waves of a ping-pong: two for each SIMD.
const PING_PONG_WAVES: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Schedule {
    /// All waves load, and then all multiply.
    InStep,
    /// Half of them multiply while the others load: `kernels/core_ping_pong.hip`.
    PingPong,
    /// The same, with loads that go straight to shared memory.
    Direct,
}

/// A block's share of the result, a wave's share of that, and the chunks of depth between barriers.
#[derive(Clone, Copy)]
pub struct Tile {
    pub block: [usize; 2],
    pub wave: [usize; 2],
    pub chunks: usize,
    pub schedule: Schedule,
}

const SHAPES: [([usize; 2], [usize; 2], usize); 10] = [
    ([256, 256], [128, 64], 4),
    ([256, 128], [64, 64], 8),
    ([256, 128], [64, 64], 4),
    ([128, 128], [64, 64], 4),
    ([128, 128], [64, 32], 4),
    ([128, 64], [32, 32], 8),
    ([64, 64], [32, 32], 8),
    ([128, 32], [32, 32], 4),
    ([32, 64], [16, 32], 8),
    ([32, 32], [16, 16], 16),
];

impl Tile {
    /// Every setting that a kind of core has, whatever the problem.
    pub fn every(core: Core) -> impl Iterator<Item = Self> {
        let shaped =
            |schedule| SHAPES.map(|(block, wave, chunks)| Self { block, wave, chunks, schedule });
        let all =
            [Schedule::InStep, Schedule::PingPong, Schedule::Direct].into_iter().flat_map(shaped);
        all.filter(move |tile| {
            tile.schedule == Schedule::InStep
                || (core.name == MFMA.name && tile.threads(core) == PING_PONG_WAVES * core.wave)
        })
    }

    pub fn name(self, core: Core) -> String {
        let Self { block: [rows, columns], wave, chunks, schedule } = self;
        let schedule = match schedule {
            Schedule::InStep => "",
            Schedule::PingPong => " ping-pong",
            Schedule::Direct => " ping-pong direct",
        };
        format!(
            "{} {rows}x{columns} by {}x{} chunks={chunks}{schedule}",
            core.name, wave[0], wave[1]
        )
    }

    pub fn sums(self, core: Core) -> usize {
        self.wave[0] * self.wave[1] / core.wave
    }

    pub fn threads(self, core: Core) -> usize {
        self.block[0] * self.block[1] / self.sums(core)
    }

    pub fn slab_bytes(self) -> usize {
        (self.block[0] + self.block[1]) * self.chunks * CHUNK_BYTES
    }

    /// The slabs in shared memory.
    pub fn stages(self) -> usize {
        if self.schedule == Schedule::Direct { 3 } else { 2 }
    }
}
