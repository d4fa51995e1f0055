//! Attention: `kernels/wgsl/attention.wgsl`, on plain arithmetic or on cooperative matrices.

use super::operands::{Pack, define_epilogue, define_operand, matrices};
use super::{Candidate, Problem, Solution};
use crate::ir::Dim;
use crate::plan::{Access, Affine, Attention, Expr, Load, Loop, Region, Role, Store, Strided};
use crate::target::kernels::cost::Effort;
use crate::target::wgpu::facts::{Facts, Matrices};
use crate::target::wgpu::wgsl::{Source, literal};
use crate::{DType, Result};

const SKELETON: &str = include_str!("../../../../kernels/wgsl/attention.wgsl");
const FMA: &str = include_str!("../../../../kernels/wgsl/attention_fma.wgsl");
const COOPERATIVE: &str = include_str!("../../../../kernels/wgsl/attention_cooperative.wgsl");
/// A thread holds a query and its result in registers.
const WIDEST_HEAD: usize = 128;
const QUAD: Pack = Pack::Quad(DType::F32);

#[derive(Clone, Copy)]
struct Tile {
    threads: usize,
    /// The threads that share a query.
    parts: usize,
    keys: usize,
    /// Of the keys and of the values, padded to what the kernel works in.
    widths: [usize; 2],
    matrices: Option<Matrices>,
}

impl Tile {
    fn queries(self) -> usize {
        self.threads / self.parts
    }

    fn workgroup_bytes(self) -> usize {
        let [key, value] = self.widths;
        let tiles = match self.matrices {
            None => 4 * self.keys * (key + value + 2),
            Some(_) => {
                let by_query = 2 * (self.keys.max(key) + 8) + 4 * (self.keys.max(value) + 8);
                2 * self.keys * (key + value + 16) + self.queries() * by_query
            }
        };
        tiles + 4 * self.threads
    }

    fn blocks(self, attention: &Attention) -> Dim {
        Dim::product(&attention.q.shape[..2]) * attention.q.shape[2].ceil_div(self.queries())
    }

    fn estimate(self, problem: &Problem, attention: &Attention) -> f64 {
        let tiles = (problem.likely(&attention.k.shape[2]) / self.keys as f64).ceil();
        let (width, own_keys) = (self.widths[0] + self.widths[1], self.keys / self.parts);
        let staged = self.keys * width / self.threads;
        let per_tile = match self.matrices {
            None => own_keys * (2 * width + 16) + 6 * staged,
            Some(it) => 16 * self.keys * width / (it.side * it.side) + 20 * own_keys + 3 * staged,
        };
        let joining = if self.matrices.is_none() {
            3 * self.widths[1] * self.parts.ilog2() as usize
        } else {
            0
        };
        let effort = Effort {
            blocks: problem.likely(&self.blocks(attention)),
            threads: self.threads,
            instructions: (200 + joining) as f64 + tiles * per_tile as f64,
            round_trips: 2.0 + 2.0 * tiles,
            requested_bytes: tiles * (2 * staged) as f64,
            bytes: 0.0,
        };
        effort.microseconds(problem)
    }
}

/// The tiles that fit on the device.
fn tiles(device: &Facts, dtype: DType, widths: [usize; 2]) -> Vec<Tile> {
    let fma = [(64, 1, 32), (128, 2, 32), (128, 4, 32), (128, 8, 32), (64, 2, 8)];
    let mut all = Vec::from(fma.map(|(threads, parts, keys)| Tile {
        threads,
        parts,
        keys,
        widths: widths.map(|width| width.next_multiple_of(4)),
        matrices: None,
    }));
    if let Some(it) = device.matrices.filter(|_| dtype == DType::F16) {
        let parts = it.threads / it.side;
        let widths = widths.map(|width| width.next_multiple_of(it.side.max(4 * parts)));
        all.extend([(4, 64), (4, 32), (2, 64), (2, 32)].map(|(teams, keys)| Tile {
            threads: teams * it.threads,
            parts,
            keys,
            widths,
            matrices: Some(it),
        }));
    }
    all.retain(|tile| {
        tile.workgroup_bytes() <= device.workgroup_bytes && tile.threads <= device.threads
    });
    all
}

pub fn has_kernel(device: &Facts, dtype: DType, widths: [usize; 2]) -> bool {
    matches!(dtype, DType::F16 | DType::BF16 | DType::F32)
        && widths.iter().all(|width| (1..=WIDEST_HEAD).contains(width))
        && !tiles(device, dtype, widths).is_empty()
}

pub fn candidates<'a>(problem: &Problem, attention: &'a Attention) -> Vec<Candidate<'a>> {
    let widths = [&attention.k, &attention.v].map(|it| problem.likely(&it.shape[3]) as usize);
    let candidate = |tile: Tile| {
        let family = if tile.matrices.is_some() { "cooperative" } else { "fma" };
        let name = format!("{family} {}x{} parts={}", tile.queries(), tile.keys, tile.parts);
        Candidate::new(name, tile.estimate(problem, attention), move |solution| {
            build(solution, attention, tile)
        })
    };
    let dtype = problem.buffers[attention.q.buffer].dtype;
    tiles(problem.device, dtype, widths).into_iter().map(candidate).collect()
}

fn build(solution: &mut Solution, attention: &Attention, tile: Tile) -> Result<()> {
    let Attention { q, k, v, bias, output, scale, zero_empty_rows } = attention;
    let (problem, [key_width, value_width]) = (&solution.problem, tile.widths);
    let (mut source, pack);
    if let Some(Matrices { side, threads }) = tile.matrices {
        (source, pack) =
            (Source::new(problem, &[SKELETON, COOPERATIVE, &matrices(side)]), Pack::Halves);
        source.define_constants(&[
            ("TEAMS", tile.threads / threads),
            ("KEY_STEPS", key_width / side),
            ("VALUE_STEPS", value_width / side),
            ("TILE_STEPS", tile.keys / side),
            ("KEY_FETCHES", (tile.keys * key_width / 8).div_ceil(tile.threads)),
            ("VALUE_FETCHES", (tile.keys * value_width / 8).div_ceil(tile.threads)),
            ("SCORE_QUADS", tile.keys / tile.parts / 4),
            ("MEAN_QUADS", value_width / tile.parts / 4),
        ]);
    } else {
        (source, pack) = (Source::new(problem, &[SKELETON, FMA]), QUAD);
        source.define_constants(&[("KEY_QUADS", key_width / 4), ("MEAN_QUADS", value_width / 4)]);
    }
    source.has_long_loops();
    source.define_parts(tile.parts, 1);
    source.define_constants(&[("KEYS", tile.keys)]);
    source.define_sizes(&[("rows", &q.shape[2]), ("keys", &k.shape[2])]);
    let is_whole = k.shape[2].exact_div(&tile.keys.into()).is_some();
    source.define(&format!("const HAS_WHOLE_TILES = {is_whole};"));
    source.define(&format!(
        "const ZERO_EMPTY_ROWS = {zero_empty_rows};\nfn score_scale() -> f32 {{ return {}; }}",
        literal(scale.cast(DType::F32))
    ));

    let mut operands = vec![
        ("Query", q, pack, key_width),
        ("Key", k, pack, key_width),
        ("Value", v, pack, value_width),
    ];
    match bias {
        Some(bias) => operands.push(("Bias", bias, QUAD, tile.keys)),
        None => source.define(
            "alias BiasRow = i32;\nfn locate_bias(batch: i32, number: i32) -> i32 { return 0; }\n\
             fn fetch_bias(row: i32, first: i32) -> vec4<f32> { return vec4(0.0); }",
        ),
    }
    for (name, tensor, pack, slab) in operands {
        let (region, access) = walk(attention, tensor, Role::Reduced);
        let load = Load::plain(access, problem.buffers[tensor.buffer].dtype);
        define_operand(&mut source, &region, (name, Role::Row), &load, pack, slab);
    }
    let (mut region, access) = walk(attention, output, Role::Column);
    let value = region.push(Expr::Product, problem.buffers[output.buffer].dtype);
    region.stores.push(Store { access, value });
    define_epilogue(&mut source, &region, DType::F32, 4);
    let kernel = source.finish("attention", "run", tile.blocks(attention), tile.threads)?;
    solution.kernels.push(kernel);
    Ok(())
}

/// Loops over a tensor's batch, head, row and column, and its element there.
fn walk(attention: &Attention, tensor: &Strided, columns: Role) -> (Region, Access) {
    let roles = [Role::Batch, Role::Batch, Role::Row, columns];
    let loops =
        tensor.shape.iter().zip(roles).map(|(extent, role)| Loop { extent: extent.clone(), role });
    let mut loops: Vec<_> = loops.collect();
    let mut at = Affine { offset: tensor.offset.clone(), strides: tensor.strides.clone() };
    if let sharers @ 2.. = attention.sharers(tensor) {
        loops.insert(2, Loop { extent: sharers.into(), role: Role::Batch });
        at.strides.insert(2, Dim::ZERO);
    }
    (Region { loops, ..Region::default() }, Access { buffer: tensor.buffer, at })
}
