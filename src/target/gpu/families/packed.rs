//! Products with weights of 4 bits, which stay packed on the device: `kernels/packed_dot.hip`.

use super::cost::Effort;
use crate::ir::Dim;
use crate::plan::{
    Access, Affine, Contraction, Expr, Load, Loop, Primitive, Region, Role, Store, Work,
};
use crate::target::gpu::codegen::{
    Candidate, Entry, INDEX_LIMIT, Problem, Solution, Source, stored_type,
};
use crate::target::tuning::uses_matrix_units;
use crate::{DType, Result};

const SKELETON: &str = include_str!("../../../../kernels/packed_dot.hip");
/// The codes in one load.
const RUN: usize = 32;
/// Rows and columns of the results that one block takes.
const TILES: [[usize; 2]; 6] = [[1, 2], [1, 4], [1, 8], [2, 4], [4, 4], [8, 2]];
const THREADS: [usize; 4] = [32, 64, 128, 256];
const UNPACKING_THREADS: usize = 256;

/// Whether there is a kernel for inputs of this type and codes of this shape.
pub fn has_kernel(dtype: DType, [columns, blocks, bytes]: [usize; 3]) -> bool {
    let weights = 2 * columns * blocks * bytes;
    dtype.arithmetic() == DType::F32
        && (2 * bytes).is_multiple_of(RUN)
        && (1..INDEX_LIMIT as usize).contains(&weights)
}

#[derive(Clone, Copy)]
struct Product<'a> {
    primitive: &'a Primitive,
    dtype: DType,
    columns: usize,
    depth: usize,
    block: usize,
}

pub fn candidates<'a>(problem: &Problem, primitive: &'a Primitive) -> Result<Vec<Candidate<'a>>> {
    let [columns, blocks, bytes] =
        [0, 1, 2].map(|axis| problem.likely(&primitive.inputs[1].shape[axis]) as usize);
    let (dtype, depth) = (problem.buffers[primitive.inputs[0].buffer].dtype, 2 * blocks * bytes);
    let product = Product { primitive, dtype, columns, depth, block: 2 * bytes };
    let weights = (columns * depth) as f64;

    let mut all = Vec::new();
    for (tile, threads) in TILES.into_iter().flat_map(|tile| THREADS.map(|count| (tile, count))) {
        let ([m, n], turns) = (tile, (depth / RUN).div_ceil(threads));
        let effort = Effort {
            blocks: problem.likely(&product.blocks(tile)),
            threads,
            instructions: (40 + 12 * m * n + turns * RUN * (3 * n + m * n + m)) as f64,
            round_trips: 2.0 + turns as f64 / 2.0,
            requested_bytes: (turns * RUN * (n / 2 + m * dtype.size())) as f64,
            bytes: weights / 2.0,
        };
        let name = format!("packed {m}x{n}, {threads} threads");
        all.push(Candidate::new(name, effort.microseconds(problem), move |solution| {
            product.multiply(solution, tile, threads);
            Ok(())
        }));
    }

    let mut unpacked = Solution::empty(problem);
    let region = product.contraction(unpacked.scratch(dtype, (columns * depth).into()));
    let effort = Effort {
        blocks: weights / (8 * UNPACKING_THREADS) as f64,
        threads: UNPACKING_THREADS,
        instructions: 60.0,
        round_trips: 2.0,
        requested_bytes: (8 * dtype.size()) as f64,
        bytes: weights * (0.5 + dtype.size() as f64),
    };
    let plain = Problem { work: Work::Region(region), ..unpacked.problem };
    let best = super::candidates(&plain)?.remove(0);
    let words = best.name.split(' ').filter(|&word| uses_matrix_units(word));
    let name = Vec::from_iter(["unpacked"].into_iter().chain(words)).join(" ");
    let estimate = effort.microseconds(problem) + best.microseconds;
    all.push(Candidate::new(name, estimate, move |solution| product.unpack(solution)));
    Ok(all)
}

impl Product<'_> {
    fn rows(self) -> Dim {
        let shape = &self.primitive.inputs[0].shape;
        Dim::product(&shape[..shape.len() - 1])
    }

    fn blocks(self, [rows, columns]: [usize; 2]) -> Dim {
        self.rows().ceil_div(rows) * self.columns.div_ceil(columns)
    }

    /// As the device's `PackedWeights`.
    fn weights(self, source: &mut Source) -> String {
        let parts = &self.primitive.inputs[1..];
        let is_constant = parts.iter().all(|it| source.problem.buffers[it.buffer].is_constant);
        source.define_constants(
            "Shape",
            &[
                ("COLUMNS", &self.columns),
                ("DEPTH", &self.depth),
                ("BLOCK", &self.block),
                ("HAS_ZEROS", &(parts.len() == 3)),
                ("IS_CONSTANT", &is_constant),
            ],
        );
        let pointers: Vec<_> = parts.iter().map(|part| source.read(part.buffer)).collect();
        format!("PackedWeights<{}, Shape>{{{}}}", stored_type(self.dtype), pointers.join(", "))
    }

    fn multiply(self, solution: &mut Solution, tile: [usize; 2], threads: usize) {
        let mut source = Source::new(&solution.problem, &[SKELETON]);
        let knobs =
            [("ROWS", &tile[0] as _), ("COLUMNS", &tile[1] as _), ("THREADS", &threads as _)];
        source.define_constants("Tile", &knobs);
        let call = format!(
            "packed_dot<Tile>({}, {}, {}, {})",
            self.weights(&mut source),
            source.read(self.primitive.inputs[0].buffer),
            source.write(self.primitive.outputs[0].buffer),
            source.size(&self.rows()),
        );
        let entry = Entry::new("packed_dot_kernel", call, self.blocks(tile), threads);
        solution.kernels.push(source.finish(entry));
    }

    /// Unpacks into scratch memory in each run, for an ordinary contraction.
    fn unpack(self, solution: &mut Solution) -> Result<()> {
        let count = self.columns * self.depth;
        let scratch = solution.scratch(self.dtype, count.into());
        let mut source = Source::new(&solution.problem, &[SKELETON]);
        let call =
            format!("unpack_weights({}, {})", self.weights(&mut source), source.write(scratch));
        let blocks = count.div_ceil(8 * UNPACKING_THREADS).into();
        let entry = Entry::new("unpack_weights_kernel", call, blocks, UNPACKING_THREADS);
        solution.kernels.push(source.finish(entry));
        solution.run(self.contraction(scratch))
    }

    fn contraction(self, weights: usize) -> Region {
        let (depth, columns) = (self.depth, self.columns);
        let mut loops = vec![
            Loop { extent: self.rows(), role: Role::Row },
            Loop { extent: columns.into(), role: Role::Column },
            Loop { extent: depth.into(), role: Role::Reduced },
        ];
        let access = |buffer, strides: [usize; 3]| {
            let strides = strides.iter().zip(&loops).filter(|(_, each)| each.extent != 1);
            let strides = strides.map(|(&stride, _)| stride.into()).collect();
            Access { buffer, at: Affine { offset: Dim::ZERO, strides } }
        };
        let left = Load::plain(access(self.primitive.inputs[0].buffer, [depth, 0, 1]), self.dtype);
        let right = Load::plain(access(weights, [0, depth, 1]), self.dtype);
        let result = access(self.primitive.outputs[0].buffer, [columns, 1, 0]);
        loops.retain(|each| each.extent != 1);
        let mut region = Region {
            loops,
            contraction: Some(Contraction { left, right, gaps: None }),
            ..Region::default()
        };
        let value = region.push(Expr::Product, self.dtype);
        region.stores.push(Store { access: result, value });
        region
    }
}
