//! Carries a tensor's coordinates, as functions of a region's loops, through views.

use super::{Affine, Loop};
use crate::ir::{Dim, Op};

/// One index for each axis of a tensor.
pub type Coordinates = Vec<Affine>;

/// Why coordinates cannot follow a reshape.
#[derive(Debug, PartialEq)]
pub enum Snag {
    /// They can, once this loop has been split in two, with the inner one of this extent.
    Split { position: usize, inner: Dim },
    /// The indices would need a division.
    Irregular,
}

/// The coordinates in a view's input of the element at `at` in its result.
pub fn before_view(
    view: &Op,
    at: &[Affine],
    input: &[Dim],
    loops: &[Loop],
) -> Result<Coordinates, Snag> {
    let origin = || Affine::constant(0, loops.len());
    Ok(match view {
        Op::Reshape(shape) => reshape(at, shape, input, loops)?,
        Op::Permute(axes) => unpermute(at, axes),
        Op::Broadcast(_) => at
            .iter()
            .zip(input)
            .map(|(index, size)| if *size == 1 { origin() } else { index.clone() })
            .collect(),
        Op::Slice(ranges) => {
            let shifted = at.iter().zip(ranges);
            shifted
                .map(|(index, range)| {
                    Affine::constant(&range.start, loops.len()).plus(index, &range.step.into())
                })
                .collect()
        }
        _ => return Err(Snag::Irregular),
    })
}

pub fn permute<T: Clone>(items: &[T], axes: &[usize]) -> Vec<T> {
    axes.iter().map(|&axis| items[axis].clone()).collect()
}

pub fn unpermute<T: Clone>(items: &[T], axes: &[usize]) -> Vec<T> {
    let mut restored = items.to_vec();
    axes.iter().zip(items).for_each(|(&axis, item)| restored[axis] = item.clone());
    restored
}

/// The coordinates under shape `to` of the element at `at` under shape `from`.
pub fn reshape(
    at: &[Affine],
    from: &[Dim],
    to: &[Dim],
    loops: &[Loop],
) -> Result<Coordinates, Snag> {
    let origin = Affine::constant(0, loops.len());
    let mut reshaped = vec![origin.clone(); to.len()];
    for (sources, targets) in matching_runs(from, to) {
        let mut linear = sources
            .iter()
            .fold(origin.clone(), |linear, &axis| at[axis].plus(&linear, &from[axis]));
        let Some((&outermost, inner)) = targets.split_first() else { continue };
        for &axis in inner.iter().rev() {
            (linear, reshaped[axis]) = divide(&linear, &to[axis], loops)?;
        }
        reshaped[outermost] = linear;
    }
    Ok(reshaped)
}

/// Cuts two shapes of one tensor into the shortest runs of axes that hold the same elements.
/// Axes of length 1 are left out.
pub fn matching_runs(from: &[Dim], to: &[Dim]) -> Vec<(Vec<usize>, Vec<usize>)> {
    let long_axes =
        |shape: &[Dim]| (0..shape.len()).filter(|&axis| shape[axis] != 1).collect::<Vec<_>>();
    let (mut sources, mut targets) = (long_axes(from), long_axes(to));
    let mut runs = Vec::new();
    while !(sources.is_empty() && targets.is_empty()) {
        let product =
            |shape: &[Dim], axes: &[usize]| Dim::product(axes.iter().map(|&axis| &shape[axis]));
        let lengths = (1..sources.len()).flat_map(|i| (1..targets.len()).map(move |j| (i, j)));
        let mut matches =
            lengths.filter(|&(i, j)| product(from, &sources[..i]) == product(to, &targets[..j]));
        let (i, j) = matches.next().unwrap_or((sources.len(), targets.len()));
        runs.push((sources.drain(..i).collect(), targets.drain(..j).collect()));
    }
    runs
}

/// The quotient and remainder of `index` by `size`, where both are affine.
fn divide(index: &Affine, size: &Dim, loops: &[Loop]) -> Result<(Affine, Affine), Snag> {
    let whole = match index.offset.constant().and(size.constant()) {
        Some(_) => index.offset.floor_div(size),
        None => index.offset.exact_div(size).unwrap_or(Dim::ZERO),
    };
    let mut remainder = Affine::constant(&index.offset - &whole * size, loops.len());
    let mut quotient = Affine::constant(whole, loops.len());
    let (mut least, mut greatest) = (remainder.offset.clone(), remainder.offset.clone());
    for (position, (stride, Loop { extent, .. })) in index.strides.iter().zip(loops).enumerate() {
        if let Some(whole) = stride.exact_div(size) {
            quotient.strides[position] = whole;
            continue;
        }
        let forward = Dim::ZERO.at_most(stride);
        if let Some(inner) = size.exact_div(stride).filter(|inner| forward && *inner != 1)
            && extent.exact_div(&inner).is_some_and(|outer| outer != 1 && outer != 0)
        {
            return Err(Snag::Split { position, inner });
        }
        remainder.strides[position] = stride.clone();
        match () {
            () if forward => greatest = greatest + stride * (extent - 1),
            () if stride.at_most(&Dim::ZERO) => least = least + stride * (extent - 1),
            () => return Err(Snag::Irregular),
        }
    }
    let in_range = Dim::ZERO.at_most(&least) && greatest.at_most(&(size - 1));
    if in_range { Ok((quotient, remainder)) } else { Err(Snag::Irregular) }
}
