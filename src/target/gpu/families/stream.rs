//! A few rows times a matrix of weights, on Hopper: `kernels/stream.hip`.

use super::contraction::{Fetch, define_operand};
use super::reduce;
use super::{HOPPER, is_hopper_type};
use crate::ir::Dim;
use crate::plan::{
    Access, Affine, BufferId, Contraction, Expr, Guard, Home, Load, Loop, Plan, Region, Role,
    Store, Typed,
};
use crate::target::gpu::codegen::{
    Candidate, Entry, Lanes, Problem, Solution, Source, define_named_epilogue, function,
    stored_type,
};
use crate::target::gpu::driver::DeviceFacts;
use crate::target::kernels::Packing;
use crate::{DType, Result};

pub const NAME: &str = "stream";
const SKELETON: &str = include_str!("../../../../kernels/stream.hip");
const NORMING: &str = include_str!("../../../../kernels/stream_norm.hip");
const WARPS: usize = 8;
/// The rows that a block takes: the most, and few enough for it to normalise them too.
const MOST_ROWS: usize = 8;
const FEW_ROWS: usize = 2;
/// Longer ones would take the shared memory of the next kernel.
const LONGEST_NORM: i64 = 4096;
/// The columns of a unit, the terms of a step, and those that a lane holds of it.
const UNIT: usize = 8;
const STEP: usize = 32;
const PIECE: usize = 8;
/// The bytes of one warp's ring, and the most stages in it.
const RING_BYTES: usize = 12 << 10;
const MOST_STAGES: usize = 4;
/// How many chunks beyond each ring a block that normalises asks the L2 cache for. It has small kernels
/// before it, which leave the memory idle; if others asked too, they would evict one another's.
const AHEAD: usize = 6;
/// The pace of a waiting block: three quarters of its share of an H100's bandwidth.
const BYTES_PER_NANOSECOND: usize = 18;
/// From this many weights on, a product's time is that of reading them.
const LARGE: usize = 1 << 20;

/// How the weights are cut up. It follows from their shape alone, so all buckets share one copy.
#[derive(Clone, Copy)]
pub struct Cut {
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

    pub fn tile_columns(self) -> usize {
        UNIT * self.units
    }

    fn tiles(self) -> usize {
        self.columns.div_ceil(self.tile_columns())
    }

    /// The packed weights' extents: a step's terms, a tile's columns in each of its steps, and tiles.
    pub fn extents(self) -> [usize; 3] {
        [STEP, self.chunks() * WARPS * self.steps * self.tile_columns(), self.tiles()]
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

    fn shared_bytes(self, rows: usize) -> usize {
        WARPS * (self.stages() * (self.chunk_bytes() + 8) + rows * self.units * UNIT * 4) + 16
    }
}

/// Whether no other family is worth timing. Alone, a kernel finds its weights in the cache, and so
/// shows nothing of what this one gains in a run.
pub fn prevails(problem: &Problem, region: &Region) -> bool {
    cut(problem, region).is_some_and(|cut| cut.depth * cut.columns >= LARGE)
}

/// Whether the kernel takes weights that are too large to keep a second copy of.
pub fn is_streamed(problem: &Problem, region: &Region) -> bool {
    cut(problem, region).is_some_and(|cut| cut.depth * cut.columns >= LARGE / 4)
}

/// The cut of weights that this kernel streams at some sizes, and others must read as it does.
pub fn shared_cut(problem: &Problem, region: &Region) -> Option<Cut> {
    let weights = &problem.buffers[region.contraction.as_ref()?.right.access.buffer];
    cut_for_any_rows(problem, region).filter(|_| weights.packing == Packing::Streamed)
}

/// Whether the kernel for a product can also be that of the step before, which makes its left rows.
pub fn takes_norm(device: &DeviceFacts, plan: &Plan, norm: &Region, product: &Region) -> bool {
    let (Some(Contraction { left, right, gaps: None }), [Store { access: made, .. }]) =
        (&product.contraction, &norm.stores[..])
    else {
        return false;
    };
    let width = norm.extent(Role::Reduced);
    let is_row_major = |region: &Region, access: &Access| {
        let stride = |role, absent| region.even_stride(&access.at, role, absent);
        access.at.offset == 0
            && stride(Role::Reduced, Dim::ZERO) == Some(Dim::ONE)
            && stride(Role::Row, width.clone()).as_ref() == Some(&width)
    };
    takes_weights(device, plan.buffers[right.access.buffer].dtype)
        && matches!(plan.buffers[right.access.buffer].home, Home::Constant(_))
        && norm.contraction.is_none()
        && width.constant().is_some_and(|width| (2..=LONGEST_NORM).contains(&width))
        && [Role::Row, Role::Reduced].iter().all(|&role| {
            norm.loops_of(role).len() <= 1 && norm.extent(role) == product.extent(role)
        })
        && left.access.buffer == made.buffer
        && product.loads().filter(|load| load.access.buffer == made.buffer).count() == 1
        && is_row_major(norm, made)
        && is_row_major(product, &left.access)
}

/// Whether the kernel for a product can go on to another of the same rows. That may use the first one's
/// results only where it has its own, since one thread then makes both.
pub fn takes_second(first: &Region, second: &Region) -> bool {
    let (Some(own), Some(other)) = (&first.contraction, &second.contraction) else { return false };
    let is_ready = |load: &Load| {
        let mut made =
            first.stores.iter().filter(|store| store.access.buffer == load.access.buffer);
        made.all(|store| store.access == load.access && load.lookups.is_empty())
    };
    first.loops == second.loops
        && own.left == other.left
        && second.loads().filter(|load| load.access.buffer == own.left.access.buffer).count() == 1
        && second.loads().all(is_ready)
}

fn has_few_rows(problem: &Problem, region: &Region) -> bool {
    problem.likely(&region.extent(Role::Row)) <= FEW_ROWS as f64
}

fn takes_weights(device: &DeviceFacts, dtype: DType) -> bool {
    is_hopper_type(device, dtype) && dtype.size() == 2
}

/// For products that [`takes_second`] joins, if there are two. With `norm`, it carries that out too.
pub fn candidate<'a>(
    problem: &Problem,
    norm: Option<&'a Region>,
    products: &'a [Region],
) -> Option<Candidate<'a>> {
    let cuts: Vec<_> =
        products.iter().map(|product| cut(problem, product)).collect::<Option<_>>()?;
    let cut = *cuts.first().filter(|_| norm.is_none() || has_few_rows(problem, &products[0]))?;
    let bytes = (products.len() * cut.share() * cut.chunk_bytes() * WARPS) as f64;
    let name = NAME.to_owned() + if norm.is_some() { " normed" } else { "" };
    Some(Candidate::new(name, 1.5 + bytes / 24e3, move |solution| {
        build(solution, norm, products, cut)
    }))
}

/// Nothing for a product that the kernel does not take.
fn cut(problem: &Problem, region: &Region) -> Option<Cut> {
    let rows = problem.likely(&region.extent(Role::Row));
    cut_for_any_rows(problem, region).filter(|_| rows <= MOST_ROWS as f64)
}

fn cut_for_any_rows(problem: &Problem, region: &Region) -> Option<Cut> {
    let Some(Contraction { left, right, gaps: None }) = &region.contraction else { return None };
    let weights = &problem.buffers[right.access.buffer];
    let size = |role| usize::try_from(region.extent(role).constant()?).ok().filter(|&it| it > 0);
    let (depth, columns) = (size(Role::Reduced)?, size(Role::Column)?);
    let lanes = Lanes::along(region, &Vec::from_iter(region.loops_of(Role::Reduced)), PIECE);
    let is_taken = takes_weights(problem.device, weights.dtype)
        && weights.is_constant
        && region.loops_of(Role::Batch).is_empty()
        && problem.buffers.iter().all(|buffer| buffer.moment_parts.is_none())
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

fn operands(product: &Region) -> &Contraction {
    product.contraction.as_ref().expect("only products have a cut")
}

fn build(
    solution: &mut Solution,
    norm: Option<&Region>,
    products: &[Region],
    cut: Cut,
) -> Result<()> {
    let (region, left) = (&products[0], &operands(&products[0]).left);
    let packed = products.iter().map(|product| pack(solution, product, cut));
    let packed: Vec<_> = packed.collect::<Result<_>>()?;
    let files: &[_] = if norm.is_some() {
        &[HOPPER, SKELETON, reduce::SKELETON, NORMING]
    } else {
        &[HOPPER, SKELETON]
    };
    let mut source = Source::new(&solution.problem, files);
    let element = stored_type(solution.problem.buffers[packed[0]].dtype);
    let weights = [0, packed.len() - 1].map(|at| source.read(packed[at]));
    let weights = format!("return product == 0 ? {} : {};", weights[0], weights[1]);
    let mut members = format!("typedef {element} Element;\n")
        + &function("auto", "weights", "u32 product", &weights);
    let (rows, lead) = match has_few_rows(&solution.problem, region) {
        true => (FEW_ROWS, if norm.is_some() { 1 } else { cut.stages() }),
        false => (MOST_ROWS, 4 / cut.steps),
    };
    let (mut held_bytes, mut call) = (0, "stream<Knobs");
    if let Some(norm) = norm {
        let pointer = source.write(left.access.buffer);
        members += &format!("static DEVICE auto& normalised(Params& p) {{ return {pointer}; }}\n");
        reduce::define_for_block(&mut source, norm, WARPS * 32);
        held_bytes = 2 * rows * cut.depth;
        call = "stream_normed<Knobs, Body, Shape";
    }
    source.define_with_constants(
        "Knobs",
        &[
            ("DEPTH", &cut.depth),
            ("ROWS", &rows),
            ("TILES", &cut.tiles()),
            ("UNITS", &cut.units),
            ("STEPS", &cut.steps),
            ("STAGES", &cut.stages()),
            ("LEAD", &lead),
            ("BLOCKS", &cut.blocks),
            ("AHEAD", &norm.map_or(0, |_| AHEAD)),
            ("BYTES_PER_NANOSECOND", &BYTES_PER_NANOSECOND),
            ("SHARED_BYTES", &cut.shared_bytes(rows)),
        ],
        &members,
    );
    define_operand(&mut source, region, "Left", left, Role::Row, Fetch::AlongDepth);
    let epilogues = &["Epilogue", "SecondEpilogue"][..products.len()];
    for (name, product) in epilogues.iter().zip(products) {
        define_named_epilogue(&mut source, name, product, DType::F32, 1);
    }
    let call = format!("{call}, Left, {}>(p)", epilogues.join(", "));
    let kernel = source.finish(Entry {
        grid: [
            solution.problem.device.multiprocessors.into(),
            region.extent(Role::Row).ceil_div(rows),
            Dim::ONE,
        ],
        shared_bytes: (cut.shared_bytes(rows) + held_bytes) as u32,
        // Two of these and attention share a multiprocessor's registers.
        resident_blocks: Some(if rows == FEW_ROWS { 4 } else { 3 }),
        ..Entry::new("stream_kernel", call, Dim::ONE, WARPS * 32)
    });
    solution.kernels.push(kernel);
    Ok(())
}

/// Copies the weights into the kernel's order, with zeros past their ends.
pub fn pack(solution: &mut Solution, region: &Region, cut: Cut) -> Result<BufferId> {
    let right = &operands(region).right;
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
