//! What an override file calls a step: the column-major GEMM that its row-major product is.

use crate::gemm::{DataType, ProblemKey};
use crate::plan::{Access, Contraction, Region, Role, Work};
use crate::target::kernels::{Machine, Problem};

/// The keys whose rows apply to a step, its own first. A step that adds another tensor has a beta
/// of 1, and also answers to 0, which a library that does not fuse the sum would have logged.
pub fn accepted(problem: &Problem<impl Machine>) -> Vec<ProblemKey> {
    let Work::Region(region) = &problem.work else { return Vec::new() };
    let Some(key) = plain_key(problem, region) else { return Vec::new() };
    let has_addend = region.loads().count() > 2;
    has_addend.then_some(ProblemKey { beta: 1, ..key }).into_iter().chain([key]).collect()
}

fn plain_key(problem: &Problem<impl Machine>, region: &Region) -> Option<ProblemKey> {
    let Some(Contraction { left, right, gaps: None }) = &region.contraction else { return None };
    let result = &region.stores.first()?.access;
    let [m, n, batch, k] = [Role::Column, Role::Row, Role::Batch, Role::Reduced]
        .map(|role| problem.likely(&region.extent(role)) as usize);
    // The stride through all loops of a role: `Some(None)` if there is none, `None` if it is uneven.
    let stride = |access: &Access, role| {
        let (loops, strides) = (region.loops_of(role), &access.at.strides);
        let adjoins = |at: usize| strides[at - 1] == &strides[at] * &region.loops[at].extent;
        let innermost = loops.clone().last().map(|at| problem.likely(&strides[at]) as usize);
        loops.skip(1).all(adjoins).then_some(innermost)
    };
    // Whether a matrix is transposed, and its leading dimension.
    let layout = |access: &Access, [rows, columns]: [(Role, usize); 2]| match (
        stride(access, rows.0)?,
        stride(access, columns.0)?,
    ) {
        (None, Some(1)) if columns.0 == Role::Reduced => Some((true, columns.1)),
        (None | Some(1), leading) => Some((false, leading.unwrap_or(rows.1))),
        (Some(leading), None | Some(1)) => Some((true, leading)),
        _ => None,
    };
    let (transpose_a, lda) = layout(&right.access, [(Role::Column, m), (Role::Reduced, k)])?;
    let (transpose_b, ldb) = layout(&left.access, [(Role::Reduced, k), (Role::Row, n)])?;
    let ldc =
        layout(result, [(Role::Column, m), (Role::Row, n)]).filter(|it| !it.0).map_or(m, |it| it.1);
    let data_type = |access: &Access| DataType::of(problem.buffers[access.buffer].dtype);
    let input_types = [data_type(&right.access)?, data_type(&left.access)?];
    let batch_stride = |access| stride(access, Role::Batch).map(|it| it.unwrap_or(1));
    left.guards.is_empty().then_some(ProblemKey {
        transposes: [transpose_a, transpose_b],
        sizes: [m, n, batch, k],
        beta: 0,
        leading_dimensions: [lda, ldb, ldc],
        batch_strides: [
            batch_stride(&right.access)?,
            batch_stride(&left.access)?,
            batch_stride(result).unwrap_or(m * n),
        ],
        input_types,
        output_type: data_type(result)?,
        compute_type: input_types[0].accumulator(),
    })
}
