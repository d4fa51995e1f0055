//! Attention on MFMA, WMMA and `mma.sync`: `kernels/core_attention.hip`.

use super::{COMMON, Tile, Workload, add_block_kernel, run_length};
use crate::plan::Attention;
use crate::target::gpu::codegen::{Candidate, Entry, Problem};
use crate::target::gpu::families::cores::{self, CHUNK_BYTES, Core};
use crate::target::gpu::families::cost::Effort;

const SKELETON: &str = include_str!("../../../../../kernels/core_attention.hip");
/// Registers for a lane's sums, and for its scores with their bias and their packed copy.
const MOST_HELD: usize = 160;

const TILES: [Tile; 6] = [
    Tile { rows: 128, keys: 64 },
    Tile { rows: 128, keys: 32 },
    Tile { rows: 128, keys: 16 },
    Tile { rows: 64, keys: 64 },
    Tile { rows: 64, keys: 32 },
    Tile { rows: 64, keys: 16 },
];

/// A wave takes two rows for each group of lanes that share one.
fn threads(core: Core, tile: Tile) -> usize {
    tile.rows / 2 * (16 / core.lane_columns)
}

fn shared_bytes(core: Core, work: &Workload, tile: Tile) -> usize {
    let size = work.dtype.size();
    let key_bytes = (work.key_width * size).next_multiple_of(core.chunks * CHUNK_BYTES);
    (tile.rows + tile.keys) * key_bytes + work.columns() * tile.keys * size
}

pub fn candidates<'a>(
    problem: &Problem,
    attention: &'a Attention,
    work: Workload,
) -> Vec<Candidate<'a>> {
    let per_chunk = CHUNK_BYTES / work.dtype.size();
    let is_aligned = [&attention.q, &attention.k, &attention.v]
        .iter()
        .all(|it| run_length(it, per_chunk) == per_chunk);
    let core = Core::of(problem.device, work.dtype).filter(|core| core.is_matrix() && is_aligned);
    let Some(core) = core else { return Vec::new() };

    let candidate = |tile: Tile| {
        let threads = threads(core, tile);
        let held = |columns: usize| tile.rows * columns / threads;
        let fits = held(2 * tile.keys + work.columns()) <= MOST_HELD
            && tile.keys.is_multiple_of(core.chunks * per_chunk)
            && shared_bytes(core, &work, tile) <= problem.device.shared_bytes_per_block;
        let (steps, widths) =
            (work.keys.div_ceil(tile.keys) as f64, work.key_width + work.columns());
        let products = (held(tile.keys) * widths) as f64 / core.speedup;
        let others = 8 * held(tile.keys) + held(work.columns()) + 3 * tile.keys * widths / threads;
        let effort = Effort {
            blocks: work.items(tile.rows) as f64,
            threads,
            instructions: steps * (products + others as f64),
            round_trips: 2.0 + 2.0 * steps,
            requested_bytes: (work.keys * widths * work.dtype.size() / threads) as f64,
            bytes: work.bytes(),
        };
        let name = format!("{} {}x{}", core.name, tile.rows, tile.keys);
        fits.then(|| {
            Candidate::new(name, effort.microseconds(problem), move |solution| {
                let entry = Entry {
                    shared_bytes: shared_bytes(core, &work, tile) as u32,
                    resident_blocks: core.resident_blocks(),
                    ..Entry::new(
                        "core_attention_kernel",
                        "core_attention",
                        tile.items(attention),
                        threads,
                    )
                };
                let files = [cores::COMMON, core.file, COMMON, SKELETON];
                add_block_kernel(solution, attention, &work, tile, &files, entry)
            })
        })
    };
    TILES.into_iter().filter_map(candidate).collect()
}
