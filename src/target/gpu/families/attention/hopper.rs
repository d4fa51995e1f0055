//! Attention on Hopper's matrix cores: `kernels/attention_hopper.hip` and, for f32, `attention_split.hip`.

use super::schedule::{Schedule, panel_bytes};
use super::{BATCH, Bias, COLUMN, COMMON, HEAD, ROW, Workload, describe};
use crate::ir::Dim;
use crate::plan::{Attention, Strided};
use crate::target::gpu::codegen::{Candidate, Entry, Problem, Solution, Source};
use crate::target::gpu::driver::{Family, Swizzle, TensorMapLayout};
use crate::target::gpu::families::HOPPER;
use crate::target::gpu::families::hopper::SPREADING_BYTES;
use crate::{DType, Result};

const SKELETON: &str = include_str!("../../../../../kernels/attention_hopper.hip");
const SPLIT: &str = include_str!("../../../../../kernels/attention_split.hip");
/// The copy engine's unit of addresses and strides.
const CHUNK_BYTES: usize = 16;

/// Whether rows are whole chunks, and what a thread holds of them fits in its registers.
pub fn takes(dtype: DType, widths: [usize; 2]) -> bool {
    let widest = if dtype == DType::F32 { 64 } else { 256 };
    widths
        .iter()
        .all(|&width| width <= widest && (width * dtype.size()).is_multiple_of(CHUNK_BYTES))
}

pub fn candidates<'a>(
    problem: &Problem,
    attention: &'a Attention,
    work: Workload,
) -> Vec<Candidate<'a>> {
    let runs_forwards = |tensor: &&Strided| {
        (tensor.strides[ROW] != 0 || tensor.shape[ROW] == 1)
            && tensor.strides.iter().all(|stride| Dim::ZERO.at_most(stride))
    };
    let is_supported = problem.device.architecture.family() == Family::Hopper
        && takes(work.dtype, [work.key_width, work.value_width])
        && [&attention.q, &attention.k, &attention.v].iter().all(runs_forwards);
    let candidate = |schedule: Schedule| {
        Candidate::new(schedule.to_string(), schedule.microseconds(&work), move |solution| {
            build(solution, attention, &work, schedule)
        })
    };
    if is_supported {
        Schedule::all(&work).into_iter().map(candidate).collect()
    } else {
        Vec::new()
    }
}

fn build(
    solution: &mut Solution,
    attention: &Attention,
    work: &Workload,
    schedule: Schedule,
) -> Result<()> {
    let (tile, bytes) = (schedule.tile(), schedule.shared_bytes(work));
    let bias = Bias::prepare(solution, attention, schedule.summarises(work).then_some(tile.rows))?;
    let mut source = Source::new(&solution.problem, &[HOPPER, COMMON, SKELETON, SPLIT]);
    let problem = describe(
        &mut source,
        attention,
        work,
        tile,
        &bias,
        &[
            ("GROUPS", &schedule.groups),
            ("TEAMS", &schedule.teams),
            ("RANKS", &schedule.ranks),
            ("STAGES", &schedule.stages),
            ("QUERY_STAGES", &schedule.query_stages),
            ("IS_PERSISTENT", &schedule.is_persistent),
            ("REGISTERS", &schedule.handed_registers(work).unwrap_or(0)),
            ("SHARED_BYTES", &bytes),
        ],
    );
    let inputs = [(&attention.q, tile.rows), (&attention.k, tile.keys), (&attention.v, tile.keys)]
        .map(|(tensor, rows)| mapped(&mut source, attention, tensor, work.dtype, rows));
    let products = if work.dtype == DType::F32 { "SplitProducts" } else { "HalfProducts" };
    let call = format!("hopper_attention<{products}>({problem}, {})", inputs.join(", "));
    let items = tile.items(attention);
    let blocks = if schedule.is_persistent {
        items.least(schedule.blocks(work))
    } else {
        items * schedule.ranks
    };
    let kernel = source.finish(Entry {
        resident_blocks: Some(schedule.resident as u32),
        shared_bytes: if schedule.is_spread { SPREADING_BYTES } else { bytes } as u32,
        cluster: (schedule.ranks > 1).then_some([schedule.ranks as u32, 1, 1]),
        ..Entry::new("attention_kernel", call, blocks, schedule.threads(work))
    });
    solution.kernels.push(kernel);
    Ok(())
}

/// The device's `Mapped`, which loads `rows` rows at a time.
fn mapped(
    source: &mut Source,
    attention: &Attention,
    tensor: &Strided,
    dtype: DType,
    rows: usize,
) -> String {
    let [has_batches, has_heads] = [BATCH, HEAD].map(|axis| tensor.strides[axis] != 0);
    let (sharers, tensor) = (attention.sharers(tensor), tensor.clone());
    let map = source.read_map(tensor.buffer, move |start, sizes| {
        let bytes =
            |dim: &Dim| Ok::<_, crate::Error>((dim.evaluate_extent(sizes)? * dtype.size()) as u64);
        let columns = tensor.shape[COLUMN].evaluate_extent(sizes)?;
        let panel = panel_bytes(dtype, columns);
        let mut layout = TensorMapLayout {
            dtype,
            address: start + bytes(&tensor.offset)?,
            sizes: vec![columns as u64],
            byte_strides: Vec::new(),
            tile: vec![(panel / dtype.size()) as u32, rows as u32, 1, 1],
            swizzle: if panel == 64 { Swizzle::Bytes64 } else { Swizzle::Bytes128 },
        };
        for axis in [ROW, HEAD, BATCH] {
            // The driver refuses an empty axis, of which nothing is loaded anyway.
            let (size, stride) =
                (tensor.shape[axis].evaluate_extent(sizes)?, bytes(&tensor.strides[axis])?);
            layout.sizes.push(if stride == 0 { 1 } else { size.max(1) as u64 });
            layout.byte_strides.push(stride.max(CHUNK_BYTES as u64));
        }
        Ok(layout)
    });
    format!("Mapped{{{map}, {has_batches}, {has_heads}, {sharers}}}")
}
