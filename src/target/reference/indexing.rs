//! Operations whose addresses depend on data.

use std::cmp::Ordering;

use super::{apply, around};
use crate::error::require;
use crate::ir::ReduceKind;
use crate::tensor::Scalar;
use crate::{DType, Error, Result, Tensor};

/// For each row of the gathered tensor, where it starts in the data; and the length of a row.
/// Both are in bytes.
fn rows(data: &Tensor, axis: usize, indices: &[Tensor]) -> Result<(Vec<usize>, usize)> {
    let (outer, rest) = data.shape().split_at(axis);
    let (indexed, inner) = rest.split_at(indices.len());
    let mut places = vec![0; indices[0].len()];
    for (index, &bound) in indices.iter().zip(indexed) {
        for (place, index) in places.iter_mut().zip(index.scalars().map(Scalar::to_i128)) {
            let wrapped = if index < 0 { index + bound as i128 } else { index };
            if !(0..bound as i128).contains(&wrapped) {
                return Err(Error::invalid_input(format!(
                    "the index {index} is out of range for an axis of length {bound}"
                )));
            }
            *place = *place * bound + wrapped as usize;
        }
    }
    let block: usize = indexed.iter().product();
    let length = inner.iter().product::<usize>() * data.dtype().size();
    let starts = (0..outer.iter().product())
        .flat_map(|item: usize| places.iter().map(move |place| (item * block + place) * length));
    Ok((starts.collect(), length))
}

pub(super) fn gather(
    data: &Tensor,
    axis: usize,
    indices: &[Tensor],
    out: &mut Tensor,
) -> Result<()> {
    let (starts, length) = rows(data, axis, indices)?;
    for (to, start) in out.bytes_mut().chunks_mut(length).zip(starts) {
        to.copy_from_slice(&data.bytes()[start..][..length]);
    }
    Ok(())
}

pub(super) fn scatter(
    data: &Tensor,
    axis: usize,
    indices: &[Tensor],
    updates: &Tensor,
    combine: Option<ReduceKind>,
    out: &mut Tensor,
) -> Result<()> {
    let (starts, length) = rows(data, axis, indices)?;
    let (dtype, out) = (data.dtype(), out.bytes_mut());
    out.copy_from_slice(data.bytes());
    for (row, start) in updates.bytes().chunks(length).zip(starts) {
        let to = &mut out[start..][..length];
        let Some(kind) = combine else {
            to.copy_from_slice(row);
            continue;
        };
        for (slot, update) in to.chunks_mut(dtype.size()).zip(row.chunks(dtype.size())) {
            let operands = [Scalar::from_bytes(dtype, slot), Scalar::from_bytes(dtype, update)];
            slot.copy_from_slice(apply(kind.combiner(), &operands).bytes());
        }
    }
    Ok(())
}

pub(super) fn scatter_along(
    data: &Tensor,
    indices: &Tensor,
    updates: &Tensor,
    combine: Option<ReduceKind>,
    out: &mut Tensor,
) -> Result<()> {
    let [(lines, places, _), (_, count, _)] =
        [data, updates].map(|x| around(x.shape(), x.shape().len() - 1));
    let line = Tensor::from_fn(indices.shape(), |at| (at / count) as i64)?;
    scatter(&data.reshape(&[lines, places])?, 0, &[line, indices.clone()], updates, combine, out)
}

fn order(a: Scalar, b: Scalar) -> Ordering {
    if !a.dtype().is_float() {
        return a.to_i128().cmp(&b.to_i128());
    }
    let (a, b) = (a.to_f64(), b.to_f64());
    a.partial_cmp(&b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()))
}

pub(super) fn sort(x: &Tensor, axis: usize, descending: bool, count: usize) -> Result<Vec<Tensor>> {
    let (outer, length, inner) = around(x.shape(), axis);
    let mut shape = x.shape().to_vec();
    shape[axis] = count;
    let (mut values, mut positions) =
        (Tensor::zeros(x.dtype(), &shape)?, Tensor::zeros(DType::I64, &shape)?);
    let (value_slots, position_slots) = (values.bytes_mut(), positions.as_slice_mut::<i64>()?);
    let size = x.dtype().size();
    for line in 0..outer * inner {
        let place = |at: usize, length: usize| (line / inner * length + at) * inner + line % inner;
        let mut entries: Vec<_> = (0..length).map(|at| (x.get(place(at, length)), at)).collect();
        entries.sort_by(|a, b| if descending { order(b.0, a.0) } else { order(a.0, b.0) });
        for (at, (value, position)) in entries.into_iter().take(count).enumerate() {
            value_slots[place(at, count) * size..][..size].copy_from_slice(value.bytes());
            position_slots[place(at, count)] = position as i64;
        }
    }
    Ok(vec![values, positions])
}

pub(super) fn non_zero(x: &Tensor, count: usize) -> Result<Tensor> {
    let found = x.scalars().enumerate().filter(|(_, value)| value.to_f64() != 0.0);
    let found: Vec<_> = found.map(|(position, _)| position).collect();
    require!(found.len() == count, "{} elements are true, not {count}", found.len());
    Tensor::from_fn(&[x.shape().len(), found.len()], |at| {
        let (_, length, inner) = around(x.shape(), at / found.len());
        (found[at % found.len()] / inner % length) as i64
    })
}
