//! Contractions: `kernels/wgsl/contraction.wgsl` with either main loop, or a reduction for thin ones.

use super::operands::{Pack, define_epilogue, define_operand, matrices};
use super::{Candidate, Problem, Solution, reduce, split};
use crate::plan::{Contraction, Expr, Load, Region, Role};
use crate::target::kernels::cost::{self, Effort};
use crate::target::kernels::rewrite::repackings;
use crate::target::kernels::{Lanes, accumulator};
use crate::target::wgpu::facts::{Facts, Matrices};
use crate::target::wgpu::wgsl::{Source, value_type};
use crate::{DType, Result};

const GAPS: &str = include_str!("../../../../kernels/wgsl/gaps.wgsl");
const SKELETON: &str = include_str!("../../../../kernels/wgsl/contraction.wgsl");
const FMA: &str = include_str!("../../../../kernels/wgsl/fma.wgsl");
const COOPERATIVE: &str = include_str!("../../../../kernels/wgsl/cooperative.wgsl");

/// The workers down and across, the pieces of each down and across, a slab's depth, and the stages.
type Tiling = ([usize; 2], [usize; 2], usize, usize);

/// A worker is a thread, and a piece is four columns of one row.
const FMA_TILINGS: [Tiling; 9] = [
    ([16, 16], [8, 2], 16, 2),
    ([16, 8], [8, 2], 16, 2),
    ([16, 8], [8, 2], 16, 1),
    ([16, 16], [8, 1], 16, 1),
    ([8, 16], [8, 1], 32, 1),
    ([16, 16], [4, 1], 16, 1),
    ([16, 8], [8, 1], 16, 1),
    ([8, 16], [4, 1], 32, 1),
    ([16, 8], [2, 1], 32, 1),
];

/// A worker is a subgroup, and a piece is a matrix.
const COOPERATIVE_TILINGS: [Tiling; 14] = [
    ([1, 8], [8, 2], 32, 1),
    ([1, 4], [8, 2], 64, 1),
    ([1, 4], [8, 2], 32, 1),
    ([1, 4], [6, 2], 32, 2),
    ([2, 4], [4, 2], 32, 1),
    ([2, 4], [4, 2], 16, 2),
    ([2, 2], [4, 2], 64, 1),
    ([2, 2], [4, 2], 32, 2),
    ([2, 2], [4, 2], 32, 1),
    ([2, 2], [2, 2], 64, 2),
    ([2, 2], [2, 2], 128, 1),
    ([4, 1], [2, 2], 32, 1),
    ([2, 2], [1, 2], 128, 1),
    ([2, 2], [1, 1], 128, 1),
];

#[derive(Clone, Copy)]
struct Tile {
    workers: [usize; 2],
    pieces: [usize; 2],
    depth: usize,
    /// With two, a slab is stored while the one before is still in use.
    stages: usize,
    matrices: Option<Matrices>,
}

impl Tile {
    fn with(matrices: Option<Matrices>) -> impl Fn(Tiling) -> Self {
        move |(workers, pieces, depth, stages)| Self { workers, pieces, depth, stages, matrices }
    }

    /// The rows and columns of a workgroup's results.
    fn size(self) -> [usize; 2] {
        let piece = self.matrices.map_or([1, 4], |it| [it.side; 2]);
        [0, 1].map(|axis| self.workers[axis] * self.pieces[axis] * piece[axis])
    }

    fn threads(self) -> usize {
        self.workers[0] * self.workers[1] * self.matrices.map_or(1, |it| it.threads)
    }

    fn pack(self, sum: DType) -> Pack {
        if self.matrices.is_some() { Pack::Halves } else { Pack::Quad(sum) }
    }

    fn packs_in_line(self) -> usize {
        self.depth / self.pack(DType::F32).elements()
    }

    /// How many packs of a slab of each operand a thread fetches.
    fn fetches(self) -> [usize; 2] {
        self.size().map(|lines| lines * self.packs_in_line() / self.threads())
    }

    fn is_legal(self, device: &Facts) -> bool {
        let ([rows, columns], packs, threads) = (self.size(), self.packs_in_line(), self.threads());
        let held_packs = match self.matrices {
            Some(_) => {
                self.stages * (rows + columns) * (packs + 1)
                    + rows / self.pieces[0] * (columns / 4 + 1)
            }
            None => self.stages * (rows + columns + 2) * packs,
        };
        16 * held_packs <= device.workgroup_bytes
            && threads <= device.threads
            && threads.is_multiple_of(packs)
            && [rows, columns].iter().all(|lines| (lines * packs).is_multiple_of(threads))
    }

    fn name(self, slices: usize) -> String {
        let ([rows, columns], family) =
            (self.size(), if self.matrices.is_some() { "cooperative" } else { "fma" });
        let slices = if slices == 1 { String::new() } else { format!(" slices={slices}") };
        format!(
            "{family} {rows}x{columns}x{} threads={} stages={}{slices}",
            self.depth,
            self.threads(),
            self.stages
        )
    }

    /// For a region whose sum is cut into `slices`.
    fn estimate(self, problem: &Problem, region: &Region, slices: usize) -> f64 {
        let ([rows, columns], [down, across]) = (self.size(), self.pieces);
        let depth = problem.likely(&region.extent(Role::Reduced)) / slices as f64;
        let (slabs, fetches) =
            ((depth / self.depth as f64).ceil(), self.fetches().iter().sum::<usize>());
        let multiplying = match self.matrices {
            Some(it) => self.depth / it.side * (6 * down * across + 5 * (down + across)),
            None => self.depth * (4 * down * across + down + 4 * across),
        };
        let finishing = (rows * columns / self.threads()) as f64
            * cost::instructions(problem, region, Lanes::ONE, |_| true);
        let effort = Effort {
            blocks: problem.likely(&region.tiles(self.size())) * slices as f64,
            threads: self.threads(),
            instructions: 100.0 + slabs * (multiplying + 12 * fetches) as f64 + finishing / 4.0,
            round_trips: 2.0 + slabs * 0.5,
            // Tiles come from the L2 cache, which is a third as fast as the cost model's.
            requested_bytes: 3.0 * slabs * (16 * fetches) as f64,
            bytes: cost::accesses(region)
                .map(|access| cost::footprint(problem, region, access))
                .sum(),
        };
        effort.microseconds(problem) + split::microseconds(problem, region, slices)
    }
}

pub fn catalogue() -> Vec<String> {
    let mut tiles = FMA_TILINGS.map(Tile::with(None)).to_vec();
    for side in [8, 16] {
        for threads in [8, 16, 32, 64] {
            tiles.extend(COOPERATIVE_TILINGS.map(Tile::with(Some(Matrices { side, threads }))));
        }
    }
    let names = |tile: Tile| [1].into_iter().chain(split::SLICES).map(move |it| tile.name(it));
    tiles.into_iter().flat_map(names).chain(["thin".into()]).collect()
}

pub fn candidates<'a>(problem: &Problem, region: &'a Region) -> Result<Vec<Candidate<'a>>> {
    let Some(Contraction { left, .. }) = &region.contraction else { return Ok(Vec::new()) };
    let dtype = problem.buffers[left.access.buffer].dtype;
    let (sum, mut all) = (accumulator(dtype), Vec::new());

    // This shares no loads between results, but wastes no part of a tile either.
    let thin = reduce::candidates(problem, &repacked(problem, region, None)?.as_reduction())?;
    let estimate = thin.iter().map(|it| it.microseconds).fold(f64::INFINITY, f64::min);
    all.push(Candidate::new("thin", estimate, |solution| {
        let region = repacked(&solution.problem.clone(), region, Some(solution))?;
        solution.run(region.as_reduction())
    }));

    let mut tiles = Vec::new();
    if matches!(sum, DType::F32 | DType::I32 | DType::U32) {
        tiles.extend(FMA_TILINGS.map(Tile::with(None)));
    }
    if dtype == DType::F16 && problem.device.matrices.is_some() {
        tiles.extend(COOPERATIVE_TILINGS.map(Tile::with(problem.device.matrices)));
    }
    for tile in tiles.into_iter().filter(|tile| tile.is_legal(problem.device)) {
        for slices in split::choices(problem, region, &region.tiles(tile.size())) {
            all.push(Candidate::new(
                tile.name(slices),
                tile.estimate(problem, region, slices),
                move |solution| {
                    let region = repacked(&solution.problem.clone(), region, Some(solution))?;
                    split::build(solution, region, sum, slices, |solution, region| {
                        build(solution, region, sum, tile)
                    })
                },
            ));
        }
    }
    Ok(all)
}

/// The region with the operands that are weights made contiguous along the sum.
fn repacked(
    problem: &Problem,
    region: &Region,
    mut solution: Option<&mut Solution>,
) -> Result<Region> {
    let mut region = region.clone();
    let (Some(inner), Some(contraction)) =
        (region.loops_of(Role::Reduced).last(), &mut region.contraction)
    else {
        return Ok(region);
    };
    for operand in contraction.loads_mut() {
        let mut alone = Region { loops: region.loops.clone(), ..Region::default() };
        alone.push(Expr::Load(operand.clone()), problem.buffers[operand.access.buffer].dtype);
        for repacking in repackings(problem, &alone, inner) {
            repacking.apply(&mut alone, solution.as_deref_mut())?;
        }
        alone.loads().for_each(|load| operand.clone_from(load));
    }
    Ok(region)
}

fn build(solution: &mut Solution, region: &Region, sum: DType, tile: Tile) -> Result<()> {
    let Some(Contraction { left, right, gaps }) = &region.contraction else { return Ok(()) };
    let (problem, pack) = (&solution.problem, tile.pack(sum));
    let ([rows, columns], [down, across], fetches) = (tile.size(), tile.pieces, tile.fetches());
    let mut source;
    if let Some(Matrices { side, .. }) = tile.matrices {
        source = Source::new(problem, &[SKELETON, COOPERATIVE, &matrices(side)]);
        source.define_constants(&[
            ("TEAMS", tile.workers[0] * tile.workers[1]),
            ("DOWN", down),
            ("ACROSS", across),
            ("STEPS", tile.depth / side),
            ("TURNS", (rows / down * columns / pack.elements()).div_ceil(tile.threads())),
        ]);
    } else {
        source = Source::new(problem, &[SKELETON, FMA]);
        source.define_constants(&[("THREAD_ROWS", down), ("QUADS", across)]);
        source.define(&format!("alias Sum = {};", value_type(sum)));
    }
    source.has_long_loops();
    source.define_constants(&[
        ("ROWS", rows),
        ("COLUMNS", columns),
        ("DEPTH", tile.depth),
        ("STAGES", tile.stages),
        ("LEFT_FETCHES", fetches[0]),
        ("RIGHT_FETCHES", fetches[1]),
    ]);
    let [rows, columns, depth] =
        [Role::Row, Role::Column, Role::Reduced].map(|role| region.extent(role));
    source.define_sizes(&[("rows", &rows), ("columns", &columns), ("depth", &depth)]);
    for (name, role, load) in [("Left", Role::Row, left), ("Right", Role::Column, right)] {
        let is_closer =
            step(problem, region, load, Role::Reduced) <= step(problem, region, load, role);
        source.define(&format!("const {}_DEPTH_IS_CLOSER = {is_closer};", name.to_uppercase()));
        define_operand(&mut source, region, (name, role), load, pack, tile.depth);
    }
    if let Some(gaps) = gaps {
        let operands = [
            ("Term", Role::Row, left),
            ("Weight", Role::Column, right),
            ("Gap", Role::Column, gaps),
        ];
        for (name, role, load) in operands {
            define_operand(&mut source, region, (name, role), load, Pack::Quad(sum), 4);
        }
        source.define(GAPS);
    } else {
        let quad = format!("vec4<{}>", value_type(sum));
        source.define(&format!(
            "fn mended(sums: {quad}, batch: i32, row: i32, first: i32) -> {quad} {{ return sums; }}"
        ));
    }
    define_epilogue(&mut source, region, sum, pack.elements());
    let kernel = source.finish("contraction", "run", region.tiles(tile.size()), tile.threads())?;
    solution.kernels.push(kernel);
    Ok(())
}

/// How far a load moves along the innermost loop of a role.
fn step(problem: &Problem, region: &Region, load: &Load, role: Role) -> f64 {
    let inner = region.loops_of(role).last();
    inner.map_or(f64::INFINITY, |inner| problem.likely(&load.access.at.strides[inner]).abs())
}
