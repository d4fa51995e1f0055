//! Fused attention: `kernels/attention.hip`, under matrix cores or plain multiply-adds.

mod bias;
mod cores;
mod decode;
mod fma;
mod hopper;
mod schedule;
mod thin;

use std::fmt::Display;

use self::bias::Bias;
use crate::DType;
use crate::ir::Dim;
use crate::plan::{Attention, BufferId, Strided};
use crate::target::gpu::codegen::{
    Candidate, Entry, Problem, Solution, Source, literal, power_of_two_factor, stored_type,
};
use crate::target::gpu::driver::{DeviceFacts, Family};
use crate::tensor::Scalar;

const COMMON: &str = include_str!("../../../../../kernels/attention.hip");

/// The axes of every tensor.
const BATCH: usize = 0;
const HEAD: usize = 1;
const ROW: usize = 2;
const COLUMN: usize = 3;

/// Whether a fused kernel takes heads of these widths, and beats the two contractions it replaces.
pub fn has_kernel(device: &DeviceFacts, dtype: DType, widths: [usize; 2]) -> bool {
    let is_worthwhile = match device.architecture.family() {
        Family::Hopper => hopper::takes(dtype, widths) || widths.iter().all(|&width| width <= 32),
        _ => true,
    };
    matches!(dtype, DType::F16 | DType::BF16 | DType::F32)
        && is_worthwhile
        && fma::takes(device, widths)
}

pub fn candidates<'a>(problem: &Problem, attention: &'a Attention) -> Vec<Candidate<'a>> {
    let Some(work) = Workload::new(problem, attention) else { return Vec::new() };
    let mut all = hopper::candidates(problem, attention, work);
    all.extend(thin::candidates(problem, attention, work));
    super::extend_as_reserves(&mut all, cores::candidates(problem, attention, work));
    super::extend_as_reserves(&mut all, fma::candidates(problem, attention, work));
    let mut decoding = decode::candidates(attention, work);
    // A cache may grow far beyond the length at which kernels are timed.
    match work.has_fixed_keys {
        true => decoding.extend(all),
        false => super::extend_as_reserves(&mut decoding, all),
    }
    decoding
}

/// Adds a kernel whose blocks take one item each. `entry.call` is only the name of its skeleton,
/// which takes the `Attention` and views of the three inputs.
fn add_block_kernel(
    solution: &mut Solution,
    attention: &Attention,
    work: &Workload,
    tile: Tile,
    files: &[&'static str],
    entry: Entry,
) -> crate::Result<()> {
    let summarises = work.has_mask && work.keys > 2 * tile.keys;
    let bias = Bias::prepare(solution, attention, summarises.then_some(tile.rows))?;
    let mut source = Source::new(&solution.problem, files);
    let knobs: [(_, &dyn Display); _] = [("SHARED_BYTES", &entry.shared_bytes)];
    let problem = describe(&mut source, attention, work, tile, &bias, &knobs);
    let call = format!("{}({problem}, {})", entry.call, inputs(&mut source, attention));
    let kernel = source.finish(Entry { call, ..entry });
    solution.kernels.push(kernel);
    Ok(())
}

/// What ranking and tiling need to know, at the likely sizes.
#[derive(Clone, Copy)]
struct Workload {
    dtype: DType,
    key_width: usize,
    value_width: usize,
    /// Heads in all batches.
    matrices: usize,
    queries: usize,
    keys: usize,
    has_fixed_keys: bool,
    has_fixed_queries: bool,
    /// How many of a thread's two rows have a bias of their own.
    bias_rows: usize,
    /// Whether all heads share the bias, as they do a mask. Only then can a summary of it pay.
    has_mask: bool,
    processors: usize,
}

impl Workload {
    fn new(problem: &Problem, attention: &Attention) -> Option<Self> {
        let Attention { q, k, v, bias, .. } = attention;
        let likely = |dim: &Dim| problem.likely(dim).max(1.0) as usize;
        let width = |tensor: &Strided| usize::try_from(tensor.shape[COLUMN].constant()?).ok();
        Some(Self {
            dtype: problem.buffers[q.buffer].dtype,
            key_width: width(k)?,
            value_width: width(v)?,
            matrices: likely(&(&q.shape[BATCH] * &q.shape[HEAD])),
            queries: likely(&q.shape[ROW]),
            keys: likely(&k.shape[ROW]),
            has_fixed_queries: Dim::product(&q.shape).constant().is_some(),
            has_fixed_keys: k.shape[ROW].constant().is_some(),
            bias_rows: bias.as_ref().map_or(0, |bias| 1 + usize::from(bias.strides[ROW] != 0)),
            has_mask: bias.as_ref().is_some_and(|bias| bias.strides[HEAD] == 0),
            processors: problem.device.multiprocessors,
        })
    }

    /// The columns of a thread's sums.
    fn columns(&self) -> usize {
        self.value_width.next_multiple_of(16)
    }

    fn items(&self, rows: usize) -> usize {
        self.matrices * self.queries.div_ceil(rows)
    }

    /// Whether each of these blocks finds a multiprocessor, even at the larger sizes of a bucket.
    fn has_room_for(&self, blocks: usize) -> bool {
        blocks * if self.has_fixed_queries { 1 } else { 3 } <= self.processors
    }

    fn bytes(&self) -> f64 {
        let per_matrix = (self.queries + self.keys) * (self.key_width + self.value_width);
        (self.matrices * per_matrix * self.dtype.size()) as f64
    }
}

/// The queries of an item, and the keys that it takes at a time.
#[derive(Clone, Copy)]
struct Tile {
    rows: usize,
    keys: usize,
}

impl Tile {
    fn items(self, attention: &Attention) -> Dim {
        let shape = &attention.q.shape;
        &shape[BATCH] * &shape[HEAD] * shape[ROW].ceil_div(self.rows)
    }
}

/// Defines `Config`, with a kernel's own `knobs` too, and gives the device's `Attention`.
fn describe(
    source: &mut Source,
    attention: &Attention,
    work: &Workload,
    tile: Tile,
    Bias { values: bias, summaries }: &Bias,
    knobs: &[(&str, &dyn Display)],
) -> String {
    let Attention { q, k, output, scale, zero_empty_rows, .. } = attention;
    let bias_run = bias.as_ref().map_or(1, |bias| run_length(bias, 2));
    let common: [(&str, &dyn Display); _] = [
        ("KEY_WIDTH", &work.key_width),
        ("VALUE_WIDTH", &work.value_width),
        ("ROWS", &tile.rows),
        ("KEYS", &tile.keys),
        ("HAS_BIAS", &bias.is_some()),
        ("BIAS_HAS_ROWS", &(work.bias_rows > 1)),
        ("BIAS_RUN", &bias_run),
        ("HAS_SUMMARY", &summaries.is_some()),
        ("ZERO_EMPTY_ROWS", zero_empty_rows),
    ];
    source.define_constants("Config", &[&common, knobs].concat());
    let sizes = [&q.shape[BATCH], &q.shape[HEAD], &q.shape[ROW], &k.shape[ROW]];
    let sizes = sizes.map(|size| source.size(size)).join(", ");
    let scale = literal(Scalar::cast(*scale, DType::F32));
    let output = view(source, output, Source::write);
    let [bias, summaries] = [bias.as_ref(), summaries.as_ref()]
        .map(|tensor| tensor.map_or("{}".into(), |tensor| view(source, tensor, Source::read)));
    let (element, backwards) = (stored_type(work.dtype), source.backwards());
    format!(
        "Attention<{element}, Config>{{{sizes}, {scale}, {output}, {bias}, {summaries}, {backwards} != 0}}"
    )
}

/// The braces of a device `View`.
fn view<'a>(
    source: &mut Source<'a>,
    tensor: &Strided,
    pointer: fn(&mut Source<'a>, BufferId) -> String,
) -> String {
    let start = format!("{} + {}", pointer(source, tensor.buffer), source.size(&tensor.offset));
    let strides: Vec<_> = tensor.strides.iter().map(|stride| source.size(stride)).collect();
    format!("{{{start}, {}}}", strides.join(", "))
}

/// A whole device `View`, to read from.
fn input(source: &mut Source, tensor: &Strided) -> String {
    let element = stored_type(source.problem.buffers[tensor.buffer].dtype);
    format!("View<const {element}>{}", view(source, tensor, Source::read))
}

/// The `View`s of the queries, the keys and the values.
fn inputs(source: &mut Source, attention: &Attention) -> String {
    let shared = |tensor| match (input(source, tensor), attention.sharers(tensor)) {
        (view, 1) => view,
        (view, sharers) => format!("shared_by({sharers}, {view})"),
    };
    [&attention.q, &attention.k, &attention.v].map(shared).join(", ")
}

/// How many neighbouring columns, up to `limit`, one aligned load can take.
fn run_length(tensor: &Strided, limit: usize) -> usize {
    let steps = tensor.strides[..COLUMN].iter().chain([&tensor.offset, &tensor.shape[COLUMN]]);
    let limit = if tensor.strides[COLUMN] == 1 { limit } else { 1 };
    steps.fold(limit, |limit, step| power_of_two_factor(step, limit))
}
