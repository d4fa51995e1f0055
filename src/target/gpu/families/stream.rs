//! A few rows times a matrix of weights, on Hopper: `kernels/stream.hip`.

use super::contraction::{Fetch, define_operand};
use super::hopper::{HEADER, is_hopper_type};
use crate::ir::Dim;
use crate::plan::{
    Access, Affine, BufferId, Contraction, Expr, Guard, Load, Loop, Region, Role, Store, Typed,
};
use crate::target::gpu::codegen::{
    Candidate, Entry, Lanes, Problem, Solution, Source, define_epilogue, function, stored_type,
};
use crate::{DType, Result};

const SKELETON: &str = include_str!("../../../../kernels/stream.hip");
const WARPS: usize = 8;
/// The rows that a block takes.
const ROWS: usize = 8;
/// The columns of a unit, the terms of a step, and those that a lane holds of it.
const UNIT: usize = 8;
const STEP: usize = 32;
const PIECE: usize = 8;
/// The bytes of one warp's ring, and the most stages in it.
const RING_BYTES: usize = 12 << 10;
const MOST_STAGES: usize = 4;
/// How many chunks beyond its ring a warp may ask the L2 cache for.
const AHEAD: [usize; 3] = [2, 0, 4];
/// From this many weights on, a product's time is that of reading them.
const LARGE: usize = 1 << 20;

/// How the weights are cut up. It follows from their shape alone, so all buckets share one copy.
#[derive(Clone, Copy)]
struct Cut {
    depth: usize,
    columns: usize,
    units: usize,
    steps: usize,
    blocks: usize,
}

impl Cut {
    fn new(depth: usize, columns: usize, processors: usize) -> Self {
        let tiles = |units: usize| columns.div_ceil(UNIT * units);
        // A wider tile is worth a little imbalance.
        let burden = |&units: &usize| tiles(units).div_ceil(processors) * (32 * units + 1);
        let units = (1..=4).min_by_key(burden).unwrap_or(1);
        let padded = |&steps: &usize| depth.next_multiple_of(WARPS * STEP * steps);
        let steps = (1..=(8 / units).min(4)).rev().min_by_key(padded).unwrap_or(1);
        let blocks = tiles(units).div_ceil(tiles(units).div_ceil(processors));
        Self { depth, columns, units, steps, blocks }
    }

    fn tiles(self) -> usize {
        self.columns.div_ceil(UNIT * self.units)
    }

    fn chunks(self) -> usize {
        self.depth.div_ceil(WARPS * STEP * self.steps)
    }

    fn chunk_bytes(self) -> usize {
        2 * self.steps * STEP * self.units * UNIT
    }

    /// The most chunks that one warp reads.
    fn share(self) -> usize {
        self.tiles().div_ceil(self.blocks) * self.chunks()
    }

    fn stages(self) -> usize {
        (RING_BYTES / self.chunk_bytes()).min(MOST_STAGES).min(self.share())
    }

    fn shared_bytes(self) -> usize {
        WARPS * (self.stages() * (self.chunk_bytes() + 8) + ROWS * self.units * UNIT * 4)
    }
}

fn name(ahead: usize) -> String {
    format!("stream ahead={ahead}")
}

pub fn catalogue() -> impl Iterator<Item = String> {
    AHEAD.into_iter().map(name)
}

/// Whether no other family is worth timing. Alone, a kernel finds its weights in the cache, and so
/// shows nothing of what this one gains in a run.
pub fn prevails(problem: &Problem, region: &Region) -> bool {
    cut(problem, region).is_some_and(|cut| cut.depth * cut.columns >= LARGE)
}

pub fn candidates<'a>(problem: &Problem, region: &'a Region) -> Vec<Candidate<'a>> {
    let (Some(operands), Some(cut)) = (&region.contraction, cut(problem, region)) else {
        return Vec::new();
    };
    let bytes = (cut.share() * cut.chunk_bytes() * WARPS) as f64;
    let microseconds = 1.5 + bytes / 24e3;
    let is_distinct = |&ahead: &usize| ahead == 0 || cut.share() > cut.stages();
    let candidate = |(rank, ahead): (usize, usize)| {
        Candidate::new(name(ahead), microseconds + 0.01 * rank as f64, move |solution| {
            build(solution, region, operands, cut, ahead)
        })
    };
    AHEAD.into_iter().filter(is_distinct).enumerate().map(candidate).collect()
}

/// Nothing for a product that the kernel does not take.
fn cut(problem: &Problem, region: &Region) -> Option<Cut> {
    let Contraction { left, right } = region.contraction.as_ref()?;
    let weights = &problem.buffers[right.access.buffer];
    let size = |role| usize::try_from(region.extent(role).constant()?).ok().filter(|&it| it > 0);
    let (depth, columns) = (size(Role::Reduced)?, size(Role::Column)?);
    let lanes = Lanes::along(region, &Vec::from_iter(region.loops_of(Role::Reduced)), PIECE);
    let is_taken = is_hopper_type(problem.device, weights.dtype)
        && weights.dtype.size() == 2
        && weights.is_constant
        && region.loops_of(Role::Batch).is_empty()
        && problem.likely(&region.extent(Role::Row)) <= ROWS as f64
        && lanes.run(&left.access.at, PIECE) == PIECE
        && left.guards.is_empty()
        && strides(region, right).is_some();
    is_taken.then(|| Cut::new(depth, columns, problem.device.multiprocessors))
}

/// How far the weights lie apart along the depth and along the columns, if evenly.
fn strides(region: &Region, right: &Load) -> Option<[Dim; 2]> {
    let stride = |role| region.even_stride(&right.access.at, role, Dim::ZERO);
    Some([stride(Role::Reduced)?, stride(Role::Column)?])
}

fn build(
    solution: &mut Solution,
    region: &Region,
    Contraction { left, right }: &Contraction,
    cut: Cut,
    ahead: usize,
) -> Result<()> {
    let packed = pack(solution, region, right, cut)?;
    let mut source = Source::new(&solution.problem, &[HEADER, SKELETON]);
    let element = stored_type(solution.problem.buffers[packed].dtype);
    let weights = format!("return {};", source.read(packed));
    source.define_with_constants(
        "Knobs",
        &[
            ("DEPTH", &cut.depth),
            ("TILES", &cut.tiles()),
            ("UNITS", &cut.units),
            ("STEPS", &cut.steps),
            ("STAGES", &cut.stages()),
            ("AHEAD", &ahead),
            ("SHARED_BYTES", &cut.shared_bytes()),
        ],
        &(format!("typedef {element} Element;\n") + &function("auto", "weights", "", &weights)),
    );
    define_operand(&mut source, region, "Left", left, Role::Row, Fetch::AlongDepth);
    define_epilogue(&mut source, region, DType::F32, 1);
    let call = "stream<Knobs, Left, Epilogue>(p)";
    let kernel = source.finish(Entry {
        grid: [cut.blocks.into(), region.extent(Role::Row).ceil_div(ROWS), Dim::ONE],
        shared_bytes: cut.shared_bytes() as u32,
        // Two of these and a small kernel share a multiprocessor's registers.
        resident_blocks: Some(3),
        ..Entry::new("stream_kernel", call, Dim::ONE, WARPS * 32)
    });
    solution.kernels.push(kernel);
    Ok(())
}

/// Copies the weights into the kernel's order, with zeros past their ends.
fn pack(solution: &mut Solution, region: &Region, right: &Load, cut: Cut) -> Result<BufferId> {
    // Each loop's extent, and how far it moves along the depth and along the columns.
    let nest = [
        (cut.tiles(), [0, cut.units * UNIT]),
        (cut.chunks() * WARPS * cut.steps, [STEP, 0]),
        (cut.units * UNIT, [0, 1]),
        (STEP, [1, 0]),
    ];
    let extents = nest.map(|(extent, _)| Dim::from(extent));
    let [term, column] = [0, 1].map(|axis| Affine {
        offset: Dim::ZERO,
        strides: nest.iter().map(|(_, moves)| moves[axis].into()).collect(),
    });
    let [by_term, by_column] = strides(region, right).expect("`cut` has checked the strides");
    let at = Affine::constant(&right.access.at.offset, nest.len())
        .plus(&term, &by_term)
        .plus(&column, &by_column);
    let guards = [(term, cut.depth), (column, cut.columns)]
        .map(|(index, bound)| Guard { index, bound: bound.into() });
    let load =
        Load { access: Access { at, ..right.access }, guards: guards.into(), ..right.clone() };
    let dtype = solution.problem.buffers[right.access.buffer].dtype;
    let buffer = solution.scratch(dtype, Dim::product(&extents));
    let at = Affine { offset: Dim::ZERO, strides: crate::ir::row_major_strides(&extents) };
    solution.prepare(Region {
        loops: extents.map(|extent| Loop { extent, role: Role::Row }).into(),
        contraction: None,
        body: vec![Typed { expr: Expr::Load(load), dtype }],
        stores: vec![Store { access: Access { buffer, at }, value: 0 }],
    })?;
    Ok(buffer)
}
