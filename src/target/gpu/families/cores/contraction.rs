//! GEMMs and convolutions: `kernels/core_contraction.hip`.

use super::tile::{Schedule, Tile};
use super::{CHUNK_BYTES, COMMON, Core};
use crate::ir::Dim;
use crate::plan::{Access, Affine, Contraction, Expr, Load, Loop, Region, Role, Store, Typed};
use crate::target::gpu::codegen::{
    Candidate, Entry, Lanes, Problem, Solution, Source, accumulator, stored_type,
};
use crate::target::gpu::driver::Family;
use crate::target::gpu::families::chunks;
use crate::target::gpu::families::contraction::define_epilogue;
use crate::target::gpu::families::contraction::{Fetch, define_operand, is_truncated};
use crate::target::gpu::families::cost::{self, Effort};
use crate::{DType, Result};

const SKELETON: &str = include_str!("../../../../../kernels/core_contraction.hip");
const PING_PONG: &str = include_str!("../../../../../kernels/core_ping_pong.hip");
/// The share of a slab's time that remains when its loads hide behind another wave's products. It is
/// a guess, which only lets the tuner time these first.
const PING_PONG_GAIN: f64 = 0.9;
/// Lines that lie a multiple of this apart crowd onto a few of an MI300's memory channels.
const CHANNEL_STRIDE_BYTES: usize = 512;
const CACHE_LINE_BYTES: usize = 128;

pub fn catalogue() -> impl Iterator<Item = String> {
    Core::ALL.into_iter().flat_map(|core| Tile::every(core).map(move |tile| tile.name(core)))
}

pub fn candidates<'a>(problem: &Problem, region: &'a Region) -> Vec<Candidate<'a>> {
    let Some(operands) = &region.contraction else { return Vec::new() };
    let [dtype, right_dtype] =
        [&operands.left, &operands.right].map(|it| problem.buffers[it.access.buffer].dtype);
    let core = xf32_core(problem, operands).or(Core::of(problem.device, dtype));
    let Some(core) = core.filter(|_| dtype == right_dtype) else { return Vec::new() };

    let per_chunk = CHUNK_BYTES / dtype.size();
    let depth_loops: Vec<_> = region.loops_of(Role::Reduced).collect();
    let widest = Lanes::along(region, &depth_loops, per_chunk);
    let left_loads = per_chunk / widest.run(&operands.left.access.at, per_chunk);
    let right_loads = match is_packed_at_load(problem, region, &operands.right) {
        true => per_chunk / widest.count,
        false => per_chunk / widest.run(&operands.right.access.at, per_chunk),
    };
    let is_direct = |load: &Load| chunks::can_address(region, load, dtype);
    let direct_bytes = direct_bytes(problem, operands, dtype).filter(|_| {
        is_direct(&operands.left)
            && (is_direct(&operands.right) || is_packed_at_load(problem, region, &operands.right))
    });
    let depth = problem.likely(&region.extent(Role::Reduced));
    let finishing = cost::instructions(problem, region, Lanes::ONE, |_| true) / 2.0;
    let bytes = cost::accesses(region).map(|access| cost::footprint(problem, region, access)).sum();

    let candidate = |tile: Tile| {
        let ([rows, columns], threads, sums) = (tile.block, tile.threads(core), tile.sums(core));
        let loads = match tile.schedule {
            Schedule::Direct => tile.slab_bytes() / direct_bytes? / threads,
            _ => (rows * left_loads + columns * right_loads) * tile.chunks / threads,
        };
        // A ping-pong holds all of a slab's operands at once.
        let (most_held, gain) = match tile.schedule {
            Schedule::InStep => (core.most_sums + 48, 1.0),
            _ => (
                core.most_sums + 64 - (tile.wave[0] + tile.wave[1]) * tile.chunks / 16,
                PING_PONG_GAIN,
            ),
        };
        // A load in flight takes a register, however narrow it is.
        if sums > core.most_sums || sums + 2 * loads > most_held {
            return None;
        }
        if tile.stages() * tile.slab_bytes() > problem.device.shared_bytes_per_block {
            return None;
        }
        let slabs = (depth / (tile.chunks * per_chunk) as f64).ceil();
        let products = (sums * tile.chunks * per_chunk) as f64 / core.speedup;
        // A chunk from shared memory takes as long as some twelve multiply-adds.
        let reading = 12 * (tile.wave[0] + tile.wave[1]) * tile.chunks / core.wave;
        let per_load = if tile.schedule == Schedule::Direct { 5 } else { 8 };
        let effort = Effort {
            blocks: problem.likely(&region.tiles(tile.block)),
            threads,
            instructions: 100.0
                + slabs * gain * (products + (reading + per_load * loads) as f64)
                + sums as f64 * finishing,
            round_trips: 2.0 + slabs / 2.0,
            requested_bytes: slabs * (tile.slab_bytes() / threads) as f64,
            bytes,
        };
        let name = tile.name(core);
        Some(Candidate::new(name, effort.microseconds(problem), move |solution| {
            build(solution, region, operands, dtype, core, tile)
        }))
    };
    Tile::every(core).filter_map(candidate).collect()
}

fn xf32_core(problem: &Problem, operands: &Contraction) -> Option<Core> {
    Core::of_xf32(problem.device).filter(|_| is_truncated(problem, &operands.left))
}

/// What a lane can load straight to shared memory, unless the operands must be converted on the way.
fn direct_bytes(problem: &Problem, operands: &Contraction, dtype: DType) -> Option<usize> {
    match problem.device.architecture.family() {
        _ if is_truncated(problem, &operands.left) => None,
        Family::Cdna3 if dtype != DType::F8 || problem.device.math.f8_is_fnuz => Some(4),
        Family::Cdna4 => Some(CHUNK_BYTES),
        _ => None,
    }
}

fn build(
    solution: &mut Solution,
    region: &Region,
    operands: &Contraction,
    dtype: DType,
    core: Core,
    tile: Tile,
) -> Result<()> {
    let right = match is_packed_at_load(&solution.problem, region, &operands.right) {
        true => pack(solution, region, &operands.right)?,
        false => operands.right.clone(),
    };
    let problem = &solution.problem;
    let (main_loop, files): (_, &[_]) = match tile.schedule {
        Schedule::InStep => ("InStep", &[COMMON, core.file, SKELETON]),
        _ => ("PingPong", &[COMMON, core.file, SKELETON, PING_PONG]),
    };
    let mut source = Source::new(problem, files);
    let is_direct = tile.schedule == Schedule::Direct;
    let dies = if matches!(problem.device.architecture.family(), Family::Cdna3 | Family::Cdna4) {
        8
    } else {
        1
    };
    source.define_constants(
        "Tile",
        &[
            ("ROWS", &tile.block[0]),
            ("COLUMNS", &tile.block[1]),
            ("WAVE_ROWS", &tile.wave[0]),
            ("WAVE_COLUMNS", &tile.wave[1]),
            ("CHUNKS", &tile.chunks),
            ("STAGES", &tile.stages()),
            ("DIRECT", &is_direct),
            ("DIES", &dies),
        ],
    );
    for (name, load, role) in [("Left", &operands.left, Role::Row), ("Right", &right, Role::Column)]
    {
        match is_direct {
            true => chunks::define_addresses(&mut source, region, name, load, role),
            false => define_operand(&mut source, region, name, load, role, Fetch::AlongDepth),
        }
    }
    define_epilogue(&mut source, region, accumulator(dtype), core.lane_columns);
    let element = if xf32_core(problem, operands).is_some() { "tf32" } else { stored_type(dtype) };
    let call =
        format!("core_contraction<Block<{element}, Tile>, {main_loop}, Left, Right, Epilogue>(p)");
    let entry =
        Entry::new("core_contraction_kernel", call, region.tiles(tile.block), tile.threads(core));
    let kernel = source.finish(Entry {
        shared_bytes: (tile.stages() * tile.slab_bytes()) as u32,
        resident_blocks: core.resident_blocks(),
        ..entry
    });
    solution.kernels.push(kernel);
    Ok(())
}

/// Whether an operand is a weight, which can be laid out for the kernel at no cost to a run.
fn is_packed_at_load(problem: &Problem, region: &Region, load: &Load) -> bool {
    let at = &load.access.at;
    let moving = region
        .loops
        .iter()
        .zip(&at.strides)
        .filter(|(each, stride)| each.role == Role::Reduced || **stride != 0);
    let mut sizes = moving.flat_map(|(each, stride)| [&each.extent, stride]).chain([&at.offset]);
    problem.buffers[load.access.buffer].is_constant && sizes.all(|size| size.constant().is_some())
}

/// Copies a weight so that its depth is contiguous, and gives the load of the copy.
fn pack(solution: &mut Solution, region: &Region, weight: &Load) -> Result<Load> {
    let source = &weight.access.at;
    let moving: Vec<_> = (0..region.loops.len())
        .filter(|&at| source.depends_on(at) || region.loops[at].role == Role::Reduced)
        .collect();
    let (mut packed, mut elements) = (Affine::constant(0, region.loops.len()), Dim::ONE);
    let dtype = solution.problem.buffers[weight.access.buffer].dtype;
    let has_channels =
        matches!(solution.problem.device.architecture.family(), Family::Cdna3 | Family::Cdna4);
    for &at in moving.iter().rev() {
        let bytes = elements.constant().map_or(1, |count| count as usize * dtype.size());
        if has_channels
            && Some(at) == region.loops_of(Role::Column).last()
            && bytes.is_multiple_of(CHANNEL_STRIDE_BYTES)
        {
            elements = elements + Dim::from(CACHE_LINE_BYTES / dtype.size());
        }
        packed.strides[at] = elements.clone();
        elements = elements * &region.loops[at].extent;
    }
    if packed == *source {
        return Ok(weight.clone());
    }
    let buffer = solution.scratch(dtype, elements);
    let of_moving = |affine: &Affine| Affine {
        offset: affine.offset.clone(),
        strides: moving.iter().map(|&at| affine.strides[at].clone()).collect(),
    };
    let load = |buffer, at| Load { access: Access { buffer, at }, ..weight.clone() };
    solution.prepare(Region {
        loops: moving
            .iter()
            .map(|&at| Loop { role: Role::Row, ..region.loops[at].clone() })
            .collect(),
        contraction: None,
        body: vec![Typed {
            expr: Expr::Load(load(weight.access.buffer, of_moving(source))),
            dtype,
        }],
        stores: vec![Store { access: Access { buffer, at: of_moving(&packed) }, value: 0 }],
    })?;
    Ok(load(buffer, packed))
}
