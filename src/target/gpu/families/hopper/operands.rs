//! How each operand reaches shared memory: by the copy engine, gathered, or packed first.

use super::routes::Route;
use super::{HOPPER, LEAST_RUN, ROW_BYTES};
use crate::ir::Dim;
use crate::plan::{BufferId, Load, Region, Role};
use crate::target::gpu::codegen::{
    Entry, Lanes, Loops, Printer, Problem, Solution, Source, function, power_of_two_factor,
    stored_type,
};
use crate::target::gpu::driver::{Swizzle, TensorMapLayout};
use crate::target::gpu::families::{POINT, chunks, stream};
use crate::{DType, Result};

const PACK: &str = include_str!("../../../../../kernels/hopper_contraction/pack.hip");
/// From 768 terms on, summing in f32 errs as much as the quicker split does.
const LONGEST_FINE_SUM: usize = 767;
const MOST_THIN_ROWS: usize = 128;
/// The sums of so few results are shared among blocks, and thus short.
const FEW_RESULTS: usize = 1 << 18;
/// So few rows would load as panels of mostly zeros, which over this depth costs more than a pack.
const MOST_REPACKED_ROWS: usize = 32;
const LEAST_REPACKED_DEPTH: i64 = 2048;
const PACK_THREADS: usize = 256;
/// The unit of all copies to shared memory.
pub const CHUNK_BYTES: usize = 16;

/// One side of a contraction. Its lines are the rows of the left or the columns of the right.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub region: &'a Region,
    pub load: &'a Load,
    pub lines: Role,
    pub dtype: DType,
    /// Whether it is f32 that must keep its accuracy.
    pub is_split: bool,
    /// Whether its corrections are then in tf32, not bf16.
    pub is_fine: bool,
}

/// Whether bf16 corrections would be a sum's main error, or nearly so where finer ones cost little.
pub fn deserves_fine_split(problem: &Problem, region: &Region, right: &Load) -> bool {
    let is_weight = problem.buffers[right.access.buffer].is_constant;
    let is_thin = !is_weight && region.extent(Role::Row).at_most(&MOST_THIN_ROWS.into());
    let longest = if is_thin { 2 * LONGEST_FINE_SUM } else { LONGEST_FINE_SUM };
    region.extent(Role::Reduced).at_most(&longest.into())
        || (!is_weight && region.tiles([1, 1]).at_most(&FEW_RESULTS.into()))
}

/// `[batch][line][depth]` with contiguous depth, as the copy engine takes it.
#[derive(Clone)]
pub struct Matrices {
    pub buffer: BufferId,
    dtype: DType,
    offset: Dim,
    /// Depth, lines, batches.
    sizes: [Dim; 3],
    /// Between lines and between batches.
    strides: [Dim; 2],
    /// For streamed weights, the columns of a tile. Their depth is a step, and their batches are tiles.
    streamed_columns: Option<usize>,
}

impl Matrices {
    /// Adds a tensor map that moves `lines` lines of `depth` elements, and gives its expression.
    pub fn map(self, source: &mut Source, depth: usize, lines: Dim) -> String {
        source.read_map(self.buffer, move |address, sizes| {
            let bytes =
                |elements: &Dim| Ok((elements.evaluate_extent(sizes)? * self.dtype.size()) as u64);
            let lines = lines.evaluate_extent(sizes)?;
            let (tile, swizzle) = match self.streamed_columns {
                Some(columns) => ([depth / 2, columns, lines / columns], Swizzle::Bytes64),
                None => ([depth, lines, 1], Swizzle::Bytes128),
            };
            Ok(TensorMapLayout {
                dtype: self.dtype,
                address: address + bytes(&self.offset)?,
                sizes: self
                    .sizes
                    .iter()
                    .map(|size| Ok(size.evaluate_extent(sizes)? as u64))
                    .collect::<Result<_>>()?,
                byte_strides: self.strides.iter().map(bytes).collect::<Result<_>>()?,
                tile: tile.map(|extent| extent as u32).into(),
                swizzle,
            })
        })
    }
}

impl Operand<'_> {
    fn chunk(&self) -> usize {
        CHUNK_BYTES / self.dtype.size()
    }

    fn loops(&self, role: Role) -> Vec<usize> {
        self.region.loops_of(role).collect()
    }

    fn depth(&self) -> Dim {
        self.region.extent(Role::Reduced)
    }

    /// Long lines are padded to whole stages, which the copy engine then reads as whole cache lines.
    fn padded_depth(&self) -> Dim {
        let stage = ROW_BYTES / self.dtype.size();
        let unit = if self.depth().at_most(&(8 * stage).into()) { self.chunk() } else { stage };
        self.depth().ceil_div(unit) * unit
    }

    /// The operand as it lies, if its depth is contiguous and the copy engine can read that.
    pub fn as_matrices(&self) -> Option<Matrices> {
        self.lying([Role::Reduced, self.lines])
    }

    /// The same if its lines are contiguous. They then take the place of the depth, which the matrix
    /// cores allow for 16-bit types. Columns of f32 are turned as they are split.
    fn as_transposed(&self) -> Option<Matrices> {
        let is_thin = self.lines == Role::Row
            && self.region.extent(Role::Row).at_most(&MOST_REPACKED_ROWS.into())
            && LEAST_REPACKED_DEPTH <= self.depth().bounds().0;
        let can_turn = self.dtype.size() == 2 || (self.is_split && self.lines == Role::Column);
        self.lying([self.lines, Role::Reduced]).filter(|_| can_turn && !is_thin)
    }

    pub fn as_it_lies(&self) -> Option<Matrices> {
        self.as_matrices().or_else(|| self.as_transposed())
    }

    pub fn lies_as_panels(&self) -> bool {
        self.as_matrices().is_none() && self.as_transposed().is_some()
    }

    fn lying(&self, [inner, outer]: [Role; 2]) -> Option<Matrices> {
        let sizes = [inner, outer, Role::Batch].map(|role| self.region.extent(role));
        let even_stride =
            |role, absent| self.region.even_stride(&self.load.access.at, role, absent);
        let line = even_stride(outer, sizes[0].ceil_div(self.chunk()) * self.chunk())?;
        let batch = even_stride(Role::Batch, &line * &sizes[1])?;
        let offset = self.load.access.at.offset.clone();
        let is_aligned = |step: &Dim| {
            Dim::ZERO.at_most(step) && power_of_two_factor(step, self.chunk()) == self.chunk()
        };
        let fits = self.load.guards.is_empty()
            && even_stride(inner, Dim::ONE)? == 1
            && sizes[0].at_most(&line)
            && batch != 0
            && [&line, &batch, &offset].into_iter().all(is_aligned);
        fits.then_some(Matrices {
            buffer: self.load.access.buffer,
            dtype: self.dtype,
            offset,
            sizes,
            strides: [line, batch],
            streamed_columns: None,
        })
    }

    fn lanes(&self) -> Lanes {
        Lanes::along(self.region, &self.loops(Role::Reduced), self.chunk())
    }

    pub fn can_gather(&self) -> bool {
        chunks::can_address(self.region, self.load, self.dtype)
    }

    fn printer<'s, 'p>(&'s self, source: &'s mut Source<'p>) -> Printer<'s, 'p> {
        let loops = Loops {
            batch: Some(self.loops(Role::Batch)),
            rows: self.loops(self.lines),
            columns: self.loops(Role::Reduced),
        };
        Printer::new(source, self.region, loops, self.lanes())
    }

    /// Defines the struct `Left` of `GatherLoader`.
    pub fn define_gather(&self, source: &mut Source) {
        chunks::define_addresses(source, self.region, "Left", self.load, self.lines);
    }

    /// Packs weights as the kernel for few rows does, if that reads them too.
    pub fn streamed(&self, solution: &mut Solution) -> Result<Option<Matrices>> {
        let Some(cut) = stream::shared_cut(&solution.problem, self.region) else { return Ok(None) };
        let sizes = cut.extents().map(Dim::from);
        Ok(Some(Matrices {
            buffer: stream::pack(solution, self.region, cut)?,
            dtype: self.dtype,
            offset: Dim::ZERO,
            strides: [sizes[0].clone(), &sizes[0] * &sizes[1]],
            sizes,
            streamed_columns: Some(cut.tile_columns()),
        }))
    }

    /// Adds the kernel of `pack.hip`, and gives what it writes.
    pub fn pack(&self, solution: &mut Solution, run: usize, route: Route) -> Result<Matrices> {
        let is_weight = solution.problem.buffers[self.load.access.buffer].is_constant;
        if route == Route::SplitInEachRun && is_weight {
            let whole = self.pack(solution, run, Route::Packed)?;
            return Ok(self.split(solution, whole));
        }
        let planes = if self.is_split && route.is_split_ahead() { 2 } else { 1 };
        let (depth, batches, lines) =
            (self.padded_depth(), self.region.extent(Role::Batch), self.region.extent(self.lines));
        let lines = if run > LEAST_RUN { lines.ceil_div(4 * run) * (4 * run) } else { lines };
        let buffer = solution.scratch(self.dtype, &batches * planes * &lines * &depth);
        solution.prepare_with(|solution| {
            let problem = &solution.problem;
            let step = |role| {
                self.loops(role)
                    .last()
                    .map(|&inner| problem.likely(&self.load.access.at.strides[inner]).abs())
            };
            let lines_are_closer =
                step(self.lines).is_some_and(|line| Some(line) < step(Role::Reduced));
            let mut source = Source::new(problem, &[HOPPER, PACK]);
            let element = stored_type(self.dtype);
            let mut printer = self.printer(&mut source);
            let fetched = printer.lanes_of(self.load);
            let members = [
                format!(
                    "static constexpr int FETCHED = {fetched};\ntypedef Pack<{element}, FETCHED> Fetched;\n"
                ),
                printer.extent("batches", &self.loops(Role::Batch)),
                printer.extent("lines", &self.loops(self.lines)),
                function(
                    "Fetched",
                    "fetch",
                    POINT,
                    &format!(
                        "Fetched fetched;\n{}return fetched;",
                        printer.load(self.load, "fetched")
                    ),
                ),
            ];
            printer.finish("Operand", &members.concat());
            let members = format!("typedef {element} Element;\n")
                + &function(
                    "index_t",
                    "padded_lines",
                    "",
                    &format!("return {};", source.size(&lines)),
                )
                + &function(
                    "Element*",
                    "destination",
                    "",
                    &format!("return {};", source.write(buffer)),
                );
            source.define_with_constants(
                "Packing",
                &[
                    ("DEPTH", &self.depth()),
                    ("PADDED_DEPTH", &depth),
                    ("RUN", &run),
                    ("PLANES", &planes),
                    ("FINELY", &self.is_fine),
                    ("LINES_ARE_CLOSER", &lines_are_closer),
                ],
                &members,
            );
            let blocks = (&batches * &lines * depth.floor_div(self.chunk())).ceil_div(PACK_THREADS);
            let kernel = source.finish(Entry::new(
                "hopper_pack_kernel",
                "hopper_pack<Operand, Packing>(p)",
                blocks,
                PACK_THREADS,
            ));
            solution.kernels.push(kernel);
            Ok(())
        })?;
        let strides = [depth.clone(), &lines * &depth];
        Ok(Matrices {
            buffer,
            dtype: self.dtype,
            offset: Dim::ZERO,
            sizes: [depth, lines, batches * planes],
            strides,
            streamed_columns: None,
        })
    }

    /// Adds a kernel that splits packed weights, in each run.
    fn split(&self, solution: &mut Solution, whole: Matrices) -> Matrices {
        let ([depth, lines, batches], plane) = (whole.sizes.clone(), &whole.strides[1]);
        let elements = plane * &batches;
        let buffer = solution.scratch(self.dtype, &elements * 2);
        let mut source = Source::new(&solution.problem, &[HOPPER, PACK]);
        let members =
            function("const f32*", "source", "", &format!("return {};", source.read(whole.buffer)))
                + &function(
                    "f32*",
                    "destination",
                    "",
                    &format!("return {};", source.write(buffer)),
                );
        source.define_with_constants(
            "Splitting",
            &[("PLANE", plane), ("ELEMENTS", &elements), ("FINELY", &self.is_fine)],
            &members,
        );
        let blocks = elements.ceil_div(self.chunk() * PACK_THREADS);
        let entry =
            Entry::new("hopper_split_kernel", "hopper_split<Splitting>(p)", blocks, PACK_THREADS);
        let kernel = source.finish(entry);
        solution.kernels.push(kernel);
        Matrices { buffer, sizes: [depth, lines, batches * 2], ..whole }
    }
}
