//! GEMMs and convolutions: `kernels/core_contraction.hip`.

use super::{CHUNK_BYTES, COMMON, Core};
use crate::ir::Dim;
use crate::plan::{Access, Affine, Contraction, Expr, Load, Loop, Region, Role, Store, Typed};
use crate::target::gpu::codegen::{
    Candidate, Entry, Lanes, Problem, Solution, Source, accumulator, define_epilogue, stored_type,
};
use crate::target::gpu::driver::Family;
use crate::target::gpu::families::contraction::{Fetch, define_operand};
use crate::target::gpu::families::cost::{self, Effort};
use crate::{DType, Result};

const SKELETON: &str = include_str!("../../../../../kernels/core_contraction.hip");

/// A block's share of the result, a wave's share of that, and the chunks of depth between barriers.
#[derive(Clone, Copy)]
struct Tile {
    block: [usize; 2],
    wave: [usize; 2],
    chunks: usize,
}

const TILES: [Tile; 10] = [
    Tile { block: [256, 256], wave: [128, 64], chunks: 4 },
    Tile { block: [256, 128], wave: [64, 64], chunks: 8 },
    Tile { block: [256, 128], wave: [64, 64], chunks: 4 },
    Tile { block: [128, 128], wave: [64, 64], chunks: 4 },
    Tile { block: [128, 128], wave: [64, 32], chunks: 4 },
    Tile { block: [128, 64], wave: [32, 32], chunks: 8 },
    Tile { block: [64, 64], wave: [32, 32], chunks: 8 },
    Tile { block: [128, 32], wave: [32, 32], chunks: 4 },
    Tile { block: [32, 64], wave: [16, 32], chunks: 8 },
    Tile { block: [32, 32], wave: [16, 16], chunks: 16 },
];

impl Tile {
    fn name(self, core: Core) -> String {
        let Self { block: [rows, columns], wave, chunks } = self;
        format!("{} {rows}x{columns} by {}x{} chunks={chunks}", core.name, wave[0], wave[1])
    }

    fn sums(self, core: Core) -> usize {
        self.wave[0] * self.wave[1] / core.wave
    }

    fn threads(self, core: Core) -> usize {
        self.block[0] * self.block[1] / self.sums(core)
    }

    fn slab_bytes(self) -> usize {
        (self.block[0] + self.block[1]) * self.chunks * CHUNK_BYTES
    }

    fn blocks(self, region: &Region) -> Dim {
        region.extent(Role::Batch)
            * region.extent(Role::Row).ceil_div(self.block[0])
            * region.extent(Role::Column).ceil_div(self.block[1])
    }
}

pub fn catalogue() -> impl Iterator<Item = String> {
    Core::ALL.into_iter().flat_map(|core| TILES.map(|tile| tile.name(core)))
}

pub fn candidates<'a>(problem: &Problem, region: &'a Region) -> Vec<Candidate<'a>> {
    let Some(operands) = &region.contraction else { return Vec::new() };
    let [dtype, right_dtype] =
        [&operands.left, &operands.right].map(|it| problem.buffers[it.access.buffer].dtype);
    let core = Core::of(problem.device, dtype).filter(|_| dtype == right_dtype);
    let Some(core) = core else { return Vec::new() };

    let per_chunk = CHUNK_BYTES / dtype.size();
    let depth_loops: Vec<_> = region.loops_of(Role::Reduced).collect();
    let widest = Lanes::along(region, &depth_loops, per_chunk);
    let left_loads = per_chunk / widest.run(&operands.left.access.at, per_chunk);
    let right_loads = match is_packed_at_load(problem, region, &operands.right) {
        true => per_chunk / widest.count,
        false => per_chunk / widest.run(&operands.right.access.at, per_chunk),
    };
    let depth = problem.likely(&region.extent(Role::Reduced));
    let finishing = cost::instructions(problem, region, Lanes::ONE, |_| true) / 2.0;
    let bytes = cost::accesses(region).map(|access| cost::footprint(problem, region, access)).sum();

    let candidate = |tile: Tile| {
        let ([rows, columns], threads, sums) = (tile.block, tile.threads(core), tile.sums(core));
        let loads = (rows * left_loads + columns * right_loads) * tile.chunks / threads;
        // A load in flight takes a register, however narrow it is.
        if sums > core.most_sums || sums + 2 * loads > core.most_sums + 48 {
            return None;
        }
        if 2 * tile.slab_bytes() > problem.device.shared_bytes_per_block {
            return None;
        }
        let slabs = (depth / (tile.chunks * per_chunk) as f64).ceil();
        let products = (sums * tile.chunks * per_chunk) as f64 / core.speedup;
        // A chunk from shared memory takes as long as some twelve multiply-adds.
        let reading = 12 * (tile.wave[0] + tile.wave[1]) * tile.chunks / core.wave;
        let effort = Effort {
            blocks: problem.likely(&tile.blocks(region)),
            threads,
            instructions: 100.0
                + slabs * (products + (reading + 8 * loads) as f64)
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
    TILES.into_iter().filter_map(candidate).collect()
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
    let mut source = Source::new(problem, &[COMMON, core.file, SKELETON]);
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
            ("DIES", &dies),
        ],
    );
    for (name, load, role) in [("Left", &operands.left, Role::Row), ("Right", &right, Role::Column)]
    {
        define_operand(&mut source, region, name, load, role, Fetch::AlongDepth);
    }
    define_epilogue(&mut source, region, accumulator(dtype), core.lane_columns);
    let call = format!("core_contraction<{}, Left, Right, Epilogue, Tile>(p)", stored_type(dtype));
    let entry =
        Entry::new("core_contraction_kernel", call, tile.blocks(region), tile.threads(core));
    let kernel = source.finish(Entry {
        shared_bytes: 2 * tile.slab_bytes() as u32,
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
    for &at in moving.iter().rev() {
        packed.strides[at] = elements.clone();
        elements = elements * &region.loops[at].extent;
    }
    if packed == *source {
        return Ok(weight.clone());
    }
    let dtype = solution.problem.buffers[weight.access.buffer].dtype;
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
