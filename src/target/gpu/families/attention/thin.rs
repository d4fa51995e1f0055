//! Attention for few queries on Hopper: `kernels/attention_thin.hip`.

use super::{COMMON, Tile, Workload, add_block_kernel, run_length};
use crate::DType;
use crate::plan::Attention;
use crate::target::gpu::codegen::{Candidate, Entry, Problem};
use crate::target::gpu::driver::Family;
use crate::target::gpu::families::HOPPER;
use crate::target::gpu::families::hopper::SPREADING_BYTES;

const SKELETON: &str = include_str!("../../../../../kernels/attention_thin.hip");
const ROWS: usize = 16;
const WARP: usize = 32;
/// Eight lanes share a row of values, and each takes four columns at a time.
const WIDTH_UNIT: usize = 32;

/// How a block deals out the keys.
#[derive(Clone, Copy, PartialEq)]
struct Deal {
    warps: usize,
    /// For one warp at a time.
    keys: usize,
}

impl Deal {
    /// With no more warps than cover the keys in as few rounds as `most_warps` do.
    fn new(work: &Workload, keys: usize, most_warps: usize) -> Self {
        let rounds = work.keys.div_ceil(keys * most_warps);
        let warps = work.keys.div_ceil(keys * rounds);
        Self { warps: if work.has_fixed_keys { warps } else { warps.max(4) }, keys }
    }

    fn rounds(self, work: &Workload) -> usize {
        work.keys.div_ceil(self.keys * self.warps)
    }

    fn shared_bytes(self, work: &Workload) -> usize {
        self.warps * ROWS * (work.value_width + 6) * size_of::<f32>()
    }

    fn fits(self, work: &Workload) -> bool {
        let (size, widths) = (work.dtype.size(), work.key_width + work.value_width);
        let queries = work.key_width * if work.dtype == DType::F32 { 3 } else { 1 } / 4;
        let held = self.keys * widths * size / 128 + self.keys + queries + work.value_width / 2;
        held + 16 <= (512 / self.warps.div_ceil(4)).min(255)
            && self.shared_bytes(work) <= SPREADING_BYTES
    }

    fn microseconds(self, work: &Workload) -> f64 {
        let (widths, rounds) =
            ((work.key_width + work.value_width) as f64, self.rounds(work) as f64);
        let per_key =
            if work.dtype == DType::F32 { 8.0 + 0.4 * widths } else { 6.0 + 0.04 * widths };
        let computing =
            self.warps.div_ceil(4) as f64 * rounds * (self.keys as f64 * per_key + 150.0);
        let loading = work.keys as f64 * widths * work.dtype.size() as f64 / 50.0;
        1.1 + (computing + loading + 400.0 * rounds) / 1900.0
    }
}

pub fn candidates<'a>(
    problem: &Problem,
    attention: &'a Attention,
    work: Workload,
) -> Vec<Candidate<'a>> {
    let chunk = 16 / work.dtype.size();
    let is_supported = problem.device.architecture.family() == Family::Hopper
        && work.has_room_for(work.items(ROWS))
        && [work.key_width, work.value_width].iter().all(|width| width.is_multiple_of(WIDTH_UNIT))
        && [&attention.q, &attention.k, &attention.v]
            .iter()
            .all(|it| run_length(it, chunk) == chunk);
    let mut deals = [(16, 16), (16, 8), (32, 8), (32, 4)]
        .map(|(keys, most)| Deal::new(&work, keys, most))
        .to_vec();
    deals.dedup();
    let candidate = |deal: Deal| {
        let name = format!("thin {ROWS}x{}/{}", deal.keys, deal.warps);
        Candidate::new(name, deal.microseconds(&work), move |solution| {
            let (tile, call) =
                (Tile { rows: ROWS, keys: deal.keys }, format!("thin_attention<{}>", deal.warps));
            let entry = Entry {
                shared_bytes: SPREADING_BYTES as u32,
                resident_blocks: Some(1),
                ..Entry::new(
                    "thin_attention_kernel",
                    call,
                    tile.items(attention),
                    deal.warps * WARP,
                )
            };
            // Waiting for a summary would take longer than reading the mask.
            let work = Workload { has_mask: false, ..work };
            add_block_kernel(solution, attention, &work, tile, &[HOPPER, COMMON, SKELETON], entry)
        })
    };
    deals.into_iter().filter(|deal| is_supported && deal.fits(&work)).map(candidate).collect()
}
