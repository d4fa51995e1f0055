//! Attention on any device: `kernels/attention_fma.hip`.

use super::{COMMON, Tile, Workload, add_block_kernel};
use crate::plan::Attention;
use crate::target::gpu::codegen::{Candidate, Entry, Problem};
use crate::target::gpu::driver::DeviceFacts;
use crate::target::gpu::families::cost::Effort;

const SKELETON: &str = include_str!("../../../../../kernels/attention_fma.hip");
/// A thread holds half a row of sums.
const WIDEST: usize = 256;
const THREADS_PER_ROW: usize = 2;

const TILES: [Tile; 4] = [
    Tile { rows: 64, keys: 64 },
    Tile { rows: 64, keys: 32 },
    Tile { rows: 32, keys: 32 },
    Tile { rows: 32, keys: 8 },
];

fn shared_bytes(tile: Tile, [key_width, value_width]: [usize; 2]) -> usize {
    let staged = |rows: usize, columns: usize| rows * (columns | 4) * size_of::<f32>();
    staged(tile.rows + tile.keys, key_width.next_multiple_of(4))
        + staged(tile.keys, value_width.next_multiple_of(16))
        + staged(tile.rows, tile.keys)
}

fn tiles(device: &DeviceFacts, widths: [usize; 2]) -> impl Iterator<Item = Tile> {
    let limit = device.shared_bytes_per_block;
    TILES.into_iter().filter(move |&tile| shared_bytes(tile, widths) <= limit)
}

pub fn takes(device: &DeviceFacts, widths: [usize; 2]) -> bool {
    widths.iter().all(|width| (1..=WIDEST).contains(width))
        && tiles(device, widths).next().is_some()
}

pub fn candidates<'a>(
    problem: &Problem,
    attention: &'a Attention,
    work: Workload,
) -> Vec<Candidate<'a>> {
    let candidate = |tile: Tile| {
        let (steps, widths) = (work.keys.div_ceil(tile.keys), work.key_width + work.columns());
        let per_step = tile.keys * widths * 5 / 8 + 3 * tile.keys * widths / tile.rows + 200;
        let effort = Effort {
            blocks: work.items(tile.rows) as f64,
            threads: THREADS_PER_ROW * tile.rows,
            instructions: (steps * per_step) as f64,
            round_trips: 2.0 + 2.0 * steps as f64,
            requested_bytes: (work.keys * widths * work.dtype.size()
                / (THREADS_PER_ROW * tile.rows)) as f64,
            bytes: work.bytes(),
        };
        let name = format!("fma {}x{}", tile.rows, tile.keys);
        Candidate::new(name, effort.microseconds(problem), move |solution| {
            let entry = Entry {
                shared_bytes: shared_bytes(tile, [work.key_width, work.value_width]) as u32,
                ..Entry::new(
                    "attention_kernel",
                    "fma_attention",
                    tile.items(attention),
                    THREADS_PER_ROW * tile.rows,
                )
            };
            add_block_kernel(solution, attention, &work, tile, &[COMMON, SKELETON], entry)
        })
    };
    tiles(problem.device, [work.key_width, work.value_width]).map(candidate).collect()
}
