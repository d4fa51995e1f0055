//! Attention for a query or two over many keys, on any device: `kernels/attention_decode.hip`.

use std::fmt::Display;

use super::{Bias, COMMON, HEAD, Tile, Workload, describe, inputs, run_length};
use crate::ir::Dim;
use crate::plan::{Attention, Strided};
use crate::target::gpu::codegen::{Candidate, Entry, Solution, Source};
use crate::{DType, Result};

const SKELETON: &str = include_str!("../../../../../kernels/attention_decode.hip");
const THREADS: usize = 256;
const MERGING_THREADS: usize = 128;
const WARP: usize = 32;
/// Each query reads the keys again.
const MOST_QUERIES: usize = 2;
/// The keys that a thread loads at a time.
const KEYS: usize = 4;
/// A thread's registers hold the sums of this many heads, and one of each slice.
const MOST_HEADS: usize = 2;
const MOST_SLICES: usize = 32;
/// What a block asks the L2 cache for while it waits.
const PREFETCHED_BYTES: usize = 128 << 10;

#[derive(Clone, Copy)]
struct Deal {
    /// The heads that a block takes.
    heads: usize,
    /// The lanes that share a key.
    lanes: usize,
    slices: usize,
}

pub fn candidates<'a>(attention: &'a Attention, work: Workload) -> Vec<Candidate<'a>> {
    let (run, Attention { q, k, v, .. }) = (16 / work.dtype.size(), attention);
    let lanes = (work.key_width.max(work.value_width) / run).next_power_of_two();
    let is_supported = work.queries <= MOST_QUERIES
        && lanes <= WARP
        && [q, k, v].iter().all(|it| run_length(it, run) == run);
    if !is_supported {
        return Vec::new();
    }
    let sharers = |tensor: &Strided| match q.shape[HEAD].constant() {
        Some(heads) if tensor.strides[HEAD] == 0 => heads as usize,
        _ => attention.sharers(tensor),
    };
    let shares = |heads: &usize| [k, v].iter().all(|it| sharers(it).is_multiple_of(*heads));
    let heads = (1..=MOST_HEADS).rfind(shares).unwrap_or(1);
    let items = (work.matrices / heads * work.queries).max(1);
    let mut slices = (work.processors / items).clamp(1, MOST_SLICES);
    if work.has_fixed_keys {
        slices = slices.min(work.keys.div_ceil(THREADS / lanes * KEYS));
    }
    let bytes = work.bytes() / heads as f64;
    let microseconds = 1.5 + bytes / (24e3 * work.processors as f64) + f64::from(slices > 1);
    let deal = Deal { heads, lanes, slices };
    let name = format!("decode heads={heads} slices={slices}");
    vec![Candidate::new(name, microseconds, move |solution| {
        build(solution, attention, &work, deal)
    })]
}

fn build(
    solution: &mut Solution,
    attention: &Attention,
    work: &Workload,
    deal: Deal,
) -> Result<()> {
    let tile = Tile { rows: 1, keys: KEYS };
    let (bias, queries) = (Bias::prepare(solution, attention, None)?, tile.items(attention));
    let found = (deal.slices > 1)
        .then(|| solution.scratch(DType::F32, &queries * (deal.slices * (work.value_width + 2))));
    let prefetched = PREFETCHED_BYTES / ((work.key_width + work.value_width) * work.dtype.size());
    let knobs: [(_, &dyn Display); _] = [
        ("THREADS", &THREADS),
        ("HEADS", &deal.heads),
        ("KEY_LANES", &deal.lanes),
        ("SLICES", &deal.slices),
        ("PREFETCHED", &prefetched),
    ];
    let begin = || {
        let mut source = Source::new(&solution.problem, &[COMMON, SKELETON]);
        let problem = describe(&mut source, attention, work, tile, &bias, &knobs);
        (source, problem)
    };
    let (mut source, problem) = begin();
    let to = found.map_or("nullptr".into(), |found| source.write(found));
    let call = format!("decode_attention({problem}, {}, {to})", inputs(&mut source, attention));
    let blocks = queries.floor_div(deal.heads) * deal.slices;
    let mut kernels = vec![source.finish(Entry {
        resident_blocks: Some(2),
        ..Entry::new("decode_attention_kernel", call, blocks, THREADS)
    })];
    if let Some(found) = found {
        let (mut source, problem) = begin();
        let call = format!("merge_slices({problem}, {})", source.read(found));
        let blocks = Dim::product(&attention.output.shape).ceil_div(MERGING_THREADS);
        kernels.push(source.finish(Entry::new(
            "merge_slices_kernel",
            call,
            blocks,
            MERGING_THREADS,
        )));
    }
    solution.kernels.extend(kernels);
    Ok(())
}
