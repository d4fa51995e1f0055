//! Contractions on any device: `kernels/contraction.hip`, or a plain reduction for thin ones.

use super::cost::{self, Effort};
use super::{POINT, reduce};
use crate::ir::ScalarOp;
use crate::plan::{Contraction, Expr, ExprId, Load, Region, Role};
use crate::target::gpu::codegen::{
    Candidate, Entry, Lanes, Loops, Printer, Problem, Solution, Source, accumulator,
    define_named_epilogue, function, stored_type,
};
use crate::tensor::Scalar;
use crate::{DType, Result};

const SKELETON: &str = include_str!("../../../../kernels/contraction.hip");
const GAPS: &str = include_str!("../../../../kernels/gaps.hip");
/// Both operands' slabs, twice over, must fit in static shared memory.
const SHARED_BYTES: usize = 48 * 1024;
const XF32_BITS: u32 = 0xffff_e000;

/// A block's share of the result, a thread's share of that, and how much is summed between barriers.
#[derive(Clone, Copy)]
struct Tile {
    block: [usize; 2],
    thread: [usize; 2],
    depth: usize,
}

const TILES: [Tile; 6] = [
    Tile { block: [128, 128], thread: [8, 8], depth: 16 },
    Tile { block: [128, 64], thread: [8, 4], depth: 16 },
    Tile { block: [64, 64], thread: [4, 4], depth: 16 },
    Tile { block: [128, 32], thread: [4, 4], depth: 16 },
    Tile { block: [32, 64], thread: [4, 4], depth: 16 },
    Tile { block: [32, 32], thread: [4, 4], depth: 32 },
];

impl Tile {
    fn name(self) -> String {
        format!("fma {}x{}", self.block[0], self.block[1])
    }

    fn threads(self) -> usize {
        self.block[0] / self.thread[0] * self.block[1] / self.thread[1]
    }
}

pub fn catalogue() -> impl Iterator<Item = String> {
    TILES.into_iter().map(Tile::name)
}

pub fn candidates<'a>(problem: &Problem, region: &'a Region) -> Result<Vec<Candidate<'a>>> {
    let Some(contraction) = &region.contraction else { return Ok(Vec::new()) };
    let acc = accumulator(problem.buffers[contraction.left.access.buffer].dtype);
    let depth = problem.likely(&region.extent(Role::Reduced));
    let reduction = match is_truncated(problem, &contraction.left) {
        true => region.as_reduction_of(truncate),
        false => region.as_reduction(),
    };
    let mut all = reduce::candidates(problem, &reduction)?;
    for tile in TILES {
        let ([rows, columns], [thread_rows, thread_columns]) = (tile.block, tile.thread);
        if 2 * tile.depth * (rows + columns + 8) * acc.size() > SHARED_BYTES {
            continue;
        }
        let slabs = (depth / tile.depth as f64).ceil();
        let sums = thread_rows * thread_columns;
        let staged = (rows + columns) * tile.depth / tile.threads();
        let words = acc.size().div_ceil(4);
        let per_slab = tile.depth * (sums + thread_rows + thread_columns) * words + 5 * staged;
        let finishing = cost::instructions(problem, region, Lanes::ONE, |_| true) / 2.0;
        let effort = Effort {
            blocks: problem.likely(&region.tiles(tile.block)),
            threads: tile.threads(),
            instructions: 100.0 + slabs * per_slab as f64 + sums as f64 * finishing,
            round_trips: 2.0 + slabs / 2.0,
            requested_bytes: slabs * (staged * acc.size()) as f64,
            bytes: cost::accesses(region)
                .map(|access| cost::footprint(problem, region, access))
                .sum(),
        };
        all.push(Candidate::new(tile.name(), effort.microseconds(problem), move |solution| {
            build(solution, region, contraction, acc, tile)
        }));
    }
    Ok(all)
}

/// Whether an operand is multiplied as xf32.
pub(super) fn is_truncated(problem: &Problem, operand: &Load) -> bool {
    problem.device.math.truncates_f32 && problem.buffers[operand.access.buffer].dtype == DType::F32
}

fn truncate(region: &mut Region, factor: ExprId) -> ExprId {
    let bits = region.push(Expr::Apply(ScalarOp::Bitcast(DType::U32), vec![factor]), DType::U32);
    let mask = region.push(Expr::Constant(Scalar::new(XF32_BITS)), DType::U32);
    let kept = region.push(Expr::Apply(ScalarOp::And, vec![bits, mask]), DType::U32);
    region.push(Expr::Apply(ScalarOp::Bitcast(DType::F32), vec![kept]), DType::F32)
}

fn build(
    solution: &mut Solution,
    region: &Region,
    operands: &Contraction,
    acc: DType,
    tile: Tile,
) -> Result<()> {
    let mut source = Source::new(&solution.problem, &[SKELETON]);
    source.define_constants(
        "Tile",
        &[
            ("ROWS", &tile.block[0]),
            ("COLUMNS", &tile.block[1]),
            ("THREAD_ROWS", &tile.thread[0]),
            ("THREAD_COLUMNS", &tile.thread[1]),
            ("DEPTH", &tile.depth),
        ],
    );
    for (name, load, role, lines) in [
        ("Left", &operands.left, Role::Row, tile.block[0]),
        ("Right", &operands.right, Role::Column, tile.block[1]),
    ] {
        let fetch = Fetch::Closest { most_lanes: lines * tile.depth / tile.threads() };
        define_operand(&mut source, region, name, load, role, fetch);
    }
    define_epilogue(&mut source, region, acc, 4);
    let call = "contraction<Left, Right, Epilogue, Tile>(p)";
    solution.kernels.push(source.finish(Entry::new(
        "contraction_kernel",
        call,
        region.tiles(tile.block),
        tile.threads(),
    )));
    Ok(())
}

/// Defines a contraction's `Epilogue`, which also leaves out the terms in gaps.
pub(super) fn define_epilogue(source: &mut Source, region: &Region, acc: DType, lane_limit: usize) {
    let Some(Contraction { left, right, gaps: Some(gaps) }) = &region.contraction else {
        return define_named_epilogue(source, "Epilogue", region, acc, lane_limit);
    };
    define_named_epilogue(source, "Plain", region, acc, lane_limit);
    let operands = [
        ("Terms", left, Role::Row),
        ("Weights", right, Role::Column),
        ("Gaps", gaps, Role::Column),
    ];
    for (name, load, role) in operands {
        define_operand(source, region, name, load, role, Fetch::Closest { most_lanes: 1 });
    }
    source.include(GAPS);
    source.define("typedef WithoutGaps<Plain, Terms, Weights, Gaps> Epilogue;");
}

/// Which of an operand's elements one fetch takes.
#[derive(Clone, Copy)]
pub(super) enum Fetch {
    /// Along the depth or across lines, whichever lie closer in memory.
    Closest {
        most_lanes: usize,
    },
    AlongDepth,
}

/// Defines the struct through which a skeleton reads an operand.
pub(super) fn define_operand(
    source: &mut Source,
    region: &Region,
    name: &str,
    load: &Load,
    role: Role,
    fetch: Fetch,
) {
    let [batch, lines, depth] =
        [Role::Batch, role, Role::Reduced].map(|role| region.loops_of(role).collect::<Vec<_>>());
    let problem = source.problem;
    let dtype = problem.buffers[load.access.buffer].dtype;
    let step = |loops: &[usize]| {
        loops
            .last()
            .map_or(f64::INFINITY, |&inner| problem.likely(&load.access.at.strides[inner]).abs())
    };
    let depth_is_closer = step(&depth) <= step(&lines);
    let (along, most_lanes) = match fetch {
        Fetch::Closest { most_lanes } => {
            (if depth_is_closer { &depth } else { &lines }, most_lanes)
        }
        Fetch::AlongDepth => (&depth, usize::MAX),
    };
    let widest = Lanes::along(region, along, most_lanes.min(16 / dtype.size()));
    let lanes = Lanes { count: widest.run(&load.access.at, widest.count), ..widest };

    let truncation = match is_truncated(problem, load) {
        true => format!("FOR_LANES(LANES) inputs.word[lane] &= {XF32_BITS:#x};\n"),
        false => String::new(),
    };

    let loops = Loops { batch: Some(batch), rows: lines, columns: depth.clone() };
    let mut printer = Printer::new(source, region, loops, lanes);
    let members = [
        format!("static constexpr bool DEPTH_IS_CLOSER = {depth_is_closer};\n"),
        format!("typedef Pack<{}, LANES> Inputs;\n", stored_type(dtype)),
        printer.extent("depth", &depth),
        function(
            "Inputs",
            "fetch",
            POINT,
            &format!("Inputs inputs;\n{}{truncation}return inputs;", printer.load(load, "inputs")),
        ),
    ];
    printer.finish(name, &members.concat());
}
