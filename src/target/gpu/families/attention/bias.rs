//! What is done to a bias before the attention kernel reads it.

use super::{BATCH, COLUMN, COMMON, ROW, input, run_length};
use crate::ir::Dim;
use crate::plan::{
    Access, Affine, Attention, Expr, Load, Loop, Region, Role, Store, Strided, Typed,
};
use crate::target::gpu::codegen::{Entry, Kernel, Solution, Source};
use crate::{DType, Result};

const SUMMARY: &str = include_str!("../../../../../kernels/attention_summary.hip");

#[derive(Default)]
pub struct Bias {
    pub values: Option<Strided>,
    pub summaries: Option<Strided>,
}

impl Bias {
    /// With `summarised_rows`, also summarises it for items of that many queries.
    pub fn prepare(
        solution: &mut Solution,
        attention: &Attention,
        summarised_rows: Option<usize>,
    ) -> Result<Self> {
        let Some(bias) = &attention.bias else { return Ok(Self::default()) };
        let summaries = summarised_rows.map(|rows| summarise(solution, bias, rows)).transpose()?;
        let is_static = bias
            .shape
            .iter()
            .chain(&bias.strides)
            .chain([&bias.offset])
            .all(|dim| dim.constant().is_some());
        let repacks = is_static
            && solution.problem.buffers[bias.buffer].is_constant
            && run_length(bias, 2) == 1;
        let values = if repacks { in_pairs(solution, bias)? } else { bias.clone() };
        Ok(Self { values: Some(values), summaries })
    }
}

/// The length of an axis, or 1 if the tensor is broadcast along it.
fn distinct(tensor: &Strided, axis: usize) -> Dim {
    if tensor.strides[axis] == 0 { Dim::ONE } else { tensor.shape[axis].clone() }
}

/// A new buffer of this shape, broadcast along the same leading axes as `like`.
fn scratch_like(solution: &mut Solution, like: &Strided, dtype: DType, shape: &[Dim]) -> Strided {
    let mut scratch = Strided::row_major(solution.scratch(dtype, Dim::product(shape)), shape);
    for axis in (BATCH..COLUMN).filter(|&axis| like.strides[axis] == 0) {
        scratch.strides[axis] = Dim::ZERO;
    }
    scratch
}

/// Copies a constant bias into contiguous rows of an even length, which load two keys at a time.
fn in_pairs(solution: &mut Solution, bias: &Strided) -> Result<Strided> {
    let dtype = solution.problem.buffers[bias.buffer].dtype;
    let mut shape = [0, 1, 2, 3].map(|axis| distinct(bias, axis));
    shape[COLUMN] = bias.shape[COLUMN].clone();
    let loops =
        shape.iter().map(|extent| Loop { extent: extent.clone(), role: Role::Row }).collect();
    shape[COLUMN] = shape[COLUMN].ceil_div(2) * 2;
    let packed = scratch_like(solution, bias, dtype, &shape);
    let access = |tensor: &Strided| Access {
        buffer: tensor.buffer,
        at: Affine { offset: tensor.offset.clone(), strides: tensor.strides.clone() },
    };
    solution.prepare(Region {
        loops,
        contraction: None,
        body: vec![Typed { expr: Expr::Load(Load::plain(access(bias), dtype)), dtype }],
        stores: vec![Store { access: access(&packed), value: 0 }],
    })?;
    Ok(packed)
}

/// Adds the kernel that summarises a mask for items of `rows` queries, and gives its results' place.
/// The kernel depends on nothing else, so layers with one mask share it.
fn summarise(solution: &mut Solution, mask: &Strided, rows: usize) -> Result<Strided> {
    let rows = if mask.strides[ROW] == 0 { 1 } else { rows };
    let shape = [distinct(mask, BATCH), Dim::ONE, distinct(mask, ROW).ceil_div(rows), Dim::ONE];
    let summaries = scratch_like(solution, mask, DType::U64, &shape);
    solution.prepare_with(|solution| {
        let run = run_length(mask, 16 / solution.problem.buffers[mask.buffer].dtype.size());
        let threads = 32 * rows.min(32);
        let mut source = Source::new(&solution.problem, &[COMMON, SUMMARY]);
        let call = format!(
            "summarise_bias<{rows}, {run}, {threads}>({}, {}, {}, {})",
            input(&mut source, mask),
            source.size(&distinct(mask, ROW)),
            source.size(&mask.shape[COLUMN]),
            source.write(summaries.buffer),
        );
        let kernel = source.finish(Entry::new("mask_summary", call, Dim::product(&shape), threads));
        solution.kernels.push(Kernel { is_summary: true, ..kernel });
        Ok(())
    })?;
    Ok(summaries)
}
