//! Contractions on Hopper's matrix cores: `kernels/hopper_contraction/`.

mod estimate;
mod operands;
mod routes;
mod tiling;

use std::sync::Arc;

use operands::Operand;
use routes::Route;
pub(super) use tiling::SPREADING_BYTES;
use tiling::{InputRegisters, ROW_BYTES, SPLITTER_REGISTERS, Tiling, Workload};

use super::contraction::define_epilogue;
use super::contraction::is_truncated;
use super::{HOPPER, cost, is_hopper_type};
use crate::ir::Dim;
use crate::plan::{Expr, Region, Role};
use crate::target::gpu::codegen::{
    Candidate, Entry, Lanes, Problem, Solution, Source, accumulator, epilogue_lanes, function,
    stored_type,
};
use crate::target::gpu::driver::DeviceFacts;
use crate::target::kernels::Forecast;
use crate::{DType, Result};

const BYTE_PRODUCTS: &str = include_str!("../../../../../kernels/hopper_bytes.hip");
const FILES: [&str; 8] = [
    include_str!("../../../../../kernels/hopper_contraction/layout.hip"),
    include_str!("../../../../../kernels/hopper_contraction/produce.hip"),
    include_str!("../../../../../kernels/hopper_contraction/split.hip"),
    include_str!("../../../../../kernels/hopper_contraction/accumulate.hip"),
    include_str!("../../../../../kernels/hopper_contraction/patch.hip"),
    include_str!("../../../../../kernels/hopper_contraction/moments.hip"),
    include_str!("../../../../../kernels/hopper_contraction/finish.hip"),
    include_str!("../../../../../kernels/hopper_contraction/kernel.hip"),
];
/// The matrix cores give each thread its columns in pairs.
const LEAST_RUN: usize = 2;
/// Ends the name of a kernel that splits its right operand itself.
const SPLITTING: &str = " splitting";
const WORKSPACE_BYTES: f64 = (64 << 20) as f64;

/// A contraction's depth, if it is one that the kernel takes.
pub fn hopper_depth(region: &Region) -> Option<i64> {
    region.extent(Role::Reduced).constant().filter(|depth| (1..1 << 30).contains(depth))
}

/// A convolution is gathered without packing if its channels come in whole chunks.
pub fn channel_multiple(device: &DeviceFacts, dtype: DType) -> usize {
    if is_hopper_type(device, dtype) { operands::CHUNK_BYTES / dtype.size() } else { 1 }
}

pub fn catalogue() -> impl Iterator<Item = String> {
    let both = |tiling| [false, true].map(|is_spread| Tiling { is_spread, ..tiling }.to_string());
    let plain = Tiling::every().into_iter().flat_map(both);
    plain.flat_map(|name| [format!("{name}{SPLITTING}"), name])
}

pub fn candidates<'a>(problem: &Problem, region: &'a Region) -> Vec<Candidate<'a>> {
    let Some(contraction) = &region.contraction else { return Vec::new() };
    let dtype = problem.buffers[contraction.left.access.buffer].dtype;

    let (true, Some(depth)) = (is_hopper_type(problem.device, dtype), hopper_depth(region)) else {
        return Vec::new();
    };

    let is_split = dtype == DType::F32 && !is_truncated(problem, &contraction.right);
    let is_fine = is_split && operands::deserves_fine_split(problem, region, &contraction.right);
    let left =
        Operand { region, load: &contraction.left, lines: Role::Row, dtype, is_split, is_fine };
    let right = Operand { load: &contraction.right, lines: Role::Column, ..left };
    let gathers = left.as_matrices().is_none() && left.can_gather();
    let by_route = |route| {
        let work = workload(problem, [left, right], route, depth as usize, gathers);
        tilings(problem, [left, right], route, work)
    };
    Route::all(problem, &right, gathers).into_iter().flat_map(by_route).collect()
}

fn workload(
    problem: &Problem,
    [left, right]: [Operand; 2],
    route: Route,
    depth: usize,
    gathers: bool,
) -> Workload {
    let Operand { region, dtype, is_split, .. } = left;
    let likely = |role| problem.likely(&region.extent(role)).max(1.0) as usize;
    let bytes = |access| cost::footprint(problem, region, access);
    let operand_bytes = bytes(&left.load.access) + bytes(&right.load.access);
    let [batches, rows, columns] = [Role::Batch, Role::Row, Role::Column].map(likely);
    let lanes = Lanes::along(region, &region.loops_of(Role::Column).collect::<Vec<_>>(), 8);
    let by_column = region.varies_along(region.loops_of(Role::Column));
    let second_plane = if route.is_split_ahead() { bytes(&right.load.access) } else { 0.0 };
    Workload {
        batches,
        rows,
        columns,
        slices: (depth * dtype.size()).div_ceil(ROW_BYTES),
        is_f32: is_split,
        splits_right: is_split && !route.is_split_ahead(),
        promotes: dtype == DType::F8 && problem.device.math.promotes_f8,
        gathers,
        processors: problem.device.multiprocessors,
        epilogue_instructions: cost::instructions(problem, region, lanes, |id| by_column[id])
            / lanes.count as f64,
        epilogue_bytes: (cost::accesses(region).map(bytes).sum::<f64>() - operand_bytes)
            / (batches * rows * columns) as f64,
        operand_bytes: operand_bytes + second_plane,
        is_split_finely: left.is_fine,
        has_panels: route == Route::AsItLies && right.lies_as_panels(),
        has_left_panels: !gathers && left.lies_as_panels(),
        streamed_columns: route.streamed_columns(),
        shares_weights: region.extent(Role::Row).constant().is_none(),
        is_unaligned: lanes.count < 4
            && columns > 64
            && region.stores.iter().any(|store| {
                lanes.position.is_some_and(|inner| store.access.at.strides[inner] == 1)
            }),
        inputs: input_registers(problem, region, (16 / dtype.size()).min(8)),
        writes_moments: region
            .stores
            .iter()
            .any(|store| problem.buffers[store.access.buffer].moment_parts.is_some()),
    }
}

fn tilings<'a>(
    problem: &Problem,
    [left, right]: [Operand<'a>; 2],
    route: Route,
    work: Workload,
) -> Vec<Candidate<'a>> {
    let region = left.region;
    let bytes = |access| cost::footprint(problem, region, access);
    let packs_left = left.as_it_lies().is_none() && !work.gathers;
    let line_bytes = problem.likely(&region.extent(Role::Reduced)) * left.dtype.size() as f64;
    let packed = if packs_left { (work.batches * work.rows) as f64 * line_bytes } else { 0.0 };
    // Packing overlapping windows multiplies their size. Moments leave no other family to turn to.
    let has_moments = problem.buffers.iter().any(|buffer| buffer.moment_parts.is_some());
    if packed > WORKSPACE_BYTES.max(2.0 * bytes(&left.load.access)) && !has_moments {
        return Vec::new();
    }
    let planes = route.packed_planes(problem.buffers[right.load.access.buffer].is_constant);
    let pack =
        |written: f64, per_byte: f64| if written > 0.0 { 2.0 + written * per_byte } else { 0.0 };
    let packing = pack(packed, 1.5e-6) + pack(planes * bytes(&right.load.access), 0.7e-6);
    let suffix = if work.splits_right { SPLITTING } else { "" };
    let estimated = Tiling::estimated(&work);
    let best = estimated.iter().map(|(_, time)| *time).fold(f64::INFINITY, f64::min);
    let candidate = |(tiling, microseconds): (Tiling, f64)| {
        let candidate =
            Candidate::new(format!("{tiling}{suffix}"), packing + microseconds, move |solution| {
                solution.forecast = Some(forecast(region, tiling, work, packing + best));
                build(solution, [left, right], route, tiling, &work)
            });
        Candidate { is_relaunch: tiling.is_spread, ..candidate }
    };
    estimated.into_iter().map(candidate).collect()
}

/// Whichever tiling wins its trials is taken to be as fast as the best estimate, `at_likely_sizes`.
fn forecast(region: &Region, tiling: Tiling, work: Workload, at_likely_sizes: f64) -> Forecast {
    let extents = [Role::Batch, Role::Row, Role::Column].map(|role| region.extent(role));
    let scale = at_likely_sizes / tiling.microseconds(&work);
    Arc::new(move |sizes| {
        let [batches, rows, columns] = extents.each_ref().map(|it| it.evaluate_extent(sizes).ok());
        Some(scale * tiling.microseconds(&work.resized([batches?, rows?, columns?])))
    })
}

fn build(
    solution: &mut Solution,
    [left, right]: [Operand; 2],
    route: Route,
    tiling: Tiling,
    work: &Workload,
) -> Result<()> {
    let region = left.region;
    let in_order = match route {
        Route::AsItLies => right.as_it_lies(),
        _ => right.streamed(solution)?,
    };
    // A run fills 16 bytes of what is stored, where the tile's width and the packing allow it.
    let stored = region
        .stores
        .iter()
        .map(|store| solution.problem.buffers[store.access.buffer].dtype.size());
    let widest =
        (16 / stored.max().unwrap_or(2)).min(if tiling.columns.is_multiple_of(32) { 8 } else { 4 });
    let widest = match () {
        () if tiling.turns_patches(work) => 1,
        // Four threads then fill a sector of 32 bytes.
        () if in_order.is_some() => (widest / 2).clamp(LEAST_RUN, 2 * LEAST_RUN),
        () if work.writes_moments => 8,
        () => widest,
    };
    let lanes = epilogue_lanes(region, widest);
    let run = lanes.max(LEAST_RUN);
    let trades = in_order.is_some() && run > LEAST_RUN;
    let right_matrices = in_order.map_or_else(|| right.pack(solution, run, route), Ok)?;
    let left_matrices = match left.as_it_lies() {
        _ if work.gathers => None,
        None => Some(left.pack(solution, LEAST_RUN, Route::Packed)?),
        direct => direct,
    };
    let has_left_panels = work.has_left_panels;

    let problem = &solution.problem;
    let is_tf32 = is_truncated(problem, left.load);
    let headers: &[_] =
        if left.dtype.size() == 1 || is_tf32 { &[HOPPER, BYTE_PRODUCTS] } else { &[HOPPER] };
    let mut source = Source::new(problem, &[headers, &FILES].concat());
    let right_is_constant = problem.buffers[right_matrices.buffer].is_constant;
    let depth = ROW_BYTES / left.dtype.size();
    let element = if is_tf32 { "tf32" } else { stored_type(left.dtype) };
    let mut members = format!("typedef {element} Element;\n");
    let right_lines = if work.has_panels { depth } else { tiling.columns };
    let (rows, columns) = (region.extent(Role::Row), region.extent(Role::Column));
    // The copy engine is slow to fill lines with zeros, and no result depends on those past the end.
    let is_whole = has_left_panels || tiling.across > 1;
    let loaded_rows = if is_whole { tiling.rows().into() } else { rows.least(tiling.rows()) };
    let left_lines = if has_left_panels { depth.into() } else { loaded_rows.clone() };
    let left_bytes = source.size(&(loaded_rows * ROW_BYTES));
    members += &function("u32", "left_bytes", "", &format!("return u32({left_bytes});"));
    let maps = [
        ("right_map", Some(right_matrices), (right_lines / tiling.down).into()),
        ("left_map", left_matrices, left_lines.floor_div(tiling.across)),
    ];
    for (name, matrices, lines) in maps {
        if let Some(matrices) = matrices {
            members += &function(
                "const TensorMap&",
                name,
                "",
                &format!("return {};", matrices.map(&mut source, depth, lines)),
            );
        }
    }
    if work.gathers {
        left.define_gather(&mut source);
    }
    define_epilogue(&mut source, region, accumulator(left.dtype), lanes);

    let tiles = region.extent(Role::Batch)
        * rows.ceil_div(tiling.rows() * tiling.down)
        * columns.ceil_div(tiling.columns * tiling.across);
    let one_tile = tiling.is_one_wave(work);
    let backwards = if one_tile { "false".into() } else { source.backwards() };
    members += &function("bool", "backwards", "", &format!("return {backwards};"));
    let [producer_registers, consumer_registers] =
        tiling.register_handover(work).unwrap_or_default();
    let is_ragged = |extent: &Dim, step: usize| extent.exact_div(&step.into()).is_none();

    source.define_with_constants(
        "Knobs",
        &[
            ("DEPTH", &region.extent(Role::Reduced)),
            ("SLABS", &tiling.slabs),
            ("COLUMNS", &tiling.columns),
            ("CONSUMERS", &tiling.consumers),
            ("ALTERNATE", &tiling.alternate),
            ("SPLIT", &tiling.split),
            ("DOWN", &tiling.down),
            ("ACROSS", &tiling.across),
            ("STAGES", &tiling.stages(work)),
            ("SPARE_REGISTERS", &tiling.spare_registers(work).unwrap_or(0)),
            ("PATCH_REGISTERS", &input_registers(problem, region, run).points.max(1)),
            ("GATHER", &work.gathers),
            ("REREADS", &(region.loops_of(Role::Reduced).len() > 1)),
            ("UNALIGNED", &tiling.turns_patches(work)),
            ("TRADES", &trades),
            ("PANELS", &work.has_panels),
            ("LEFT_PANELS", &has_left_panels),
            ("STREAMED_COLUMNS", &work.streamed_columns.unwrap_or(0)),
            ("FINELY", &work.is_split_finely),
            ("SPLITS_RIGHT", &work.splits_right),
            ("SPLITTER_REGISTERS", &SPLITTER_REGISTERS),
            ("PROMOTES", &work.promotes),
            ("ONE_TILE", &one_tile),
            ("RIGHT_IS_CONSTANT", &right_is_constant),
            ("RAGGED_ROWS", &is_ragged(&rows, tiling.rows() * tiling.down)),
            ("RAGGED_COLUMNS", &is_ragged(&columns, tiling.columns * tiling.across)),
            ("PRODUCER_REGISTERS", &producer_registers),
            ("CONSUMER_REGISTERS", &consumer_registers),
        ],
        &members,
    );
    let loader =
        if work.gathers { "GatherLoader<Knobs, Left, Epilogue>" } else { "TileLoader<Knobs>" };
    let workers = if one_tile { tiles } else { tiles.least(tiling.workers(work)) };
    let call = format!("hopper_contraction<Knobs, {loader}, Epilogue>(p)");
    let kernel = source.finish(Entry {
        resident_blocks: Some(tiling.resident as u32),
        shared_bytes: tiling.shared_bytes(work) as u32,
        cluster: (tiling.cluster() > 1).then_some([tiling.cluster() as u32, 1, 1]),
        ..Entry::new(
            "hopper_contraction_kernel",
            call,
            workers * tiling.cluster(),
            tiling.threads(work),
        )
    });
    solution.kernels.push(kernel);
    Ok(())
}

/// The registers that hold the epilogue's inputs for `run` columns of two rows.
fn input_registers(problem: &Problem, region: &Region, run: usize) -> InputRegisters {
    let [by_row, by_column] =
        [Role::Row, Role::Column].map(|role| region.varies_along(region.loops_of(role)));
    let mut registers = InputRegisters::default();
    for (id, typed) in region.body.iter().enumerate() {
        let Expr::Load(load) = &typed.expr else { continue };
        let buffer = &problem.buffers[load.access.buffer];
        let words = (buffer.dtype.size() * if by_column[id] { run } else { 1 }).div_ceil(4);
        match () {
            () if buffer.moment_parts.is_some() => {}
            () if buffer.is_constant && !by_row[id] => registers.columns += words,
            () => registers.points += if by_row[id] { 2 * words } else { words },
        }
    }
    registers
}
