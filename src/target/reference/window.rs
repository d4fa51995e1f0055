//! Operations over sliding windows: pooling and convolution.

use std::ops::Range;

use rayon::prelude::*;

use super::number;
use super::wide::Wide;
use crate::Tensor;
use crate::ir::{ReduceKind, Sliding};

/// Output positions that one thread computes at a time.
const POSITIONS: usize = 128;

/// What the windows at some consecutive positions read.
struct Taps {
    positions: usize,
    /// By tap and then by position: a place in the input's plane, or `None` in the padding.
    places: Vec<Option<usize>>,
}

/// Fills `out` from `block`, which gives the results for some positions, plane after plane.
fn for_windows<W: Wide>(
    x: &Tensor,
    window: &[usize],
    sliding: &[Sliding],
    out: &mut Tensor,
    block: &(dyn Fn(&Taps) -> Vec<W> + Sync),
) {
    let spatial = x.shape().len() - window.len();
    let (input, output) = (&x.shape()[spatial..], out.shape()[spatial..].to_vec());
    let place = |mut tap: usize, mut position: usize| {
        let (mut place, mut stride) = (0, 1);
        for (axis, slide) in sliding.iter().enumerate().rev() {
            let at = position % output[axis] * slide.stride + tap % window[axis] * slide.dilation;
            let at =
                at.checked_add_signed(-number(&slide.before)).filter(|&at| at < input[axis])?;
            place += at * stride;
            stride *= input[axis];
            (tap, position) = (tap / window[axis], position / output[axis]);
        }
        Some(place)
    };
    let (plane, dtype) = (output.iter().product::<usize>(), out.dtype());
    let compute = |start: usize| {
        let positions = start..plane.min(start + POSITIONS);
        let taps = 0..window.iter().product();
        let places = taps.flat_map(|tap| positions.clone().map(move |at| (tap, at)));
        let places = places.map(|(tap, at)| place(tap, at)).collect();
        (positions.clone(), block(&Taps { positions: positions.len(), places }))
    };
    let blocks: Vec<_> = (0..plane).into_par_iter().step_by(POSITIONS).map(compute).collect();
    for (positions, values) in blocks {
        let planes = out.bytes_mut().chunks_mut(plane * dtype.size());
        for (to, values) in planes.zip(values.chunks(positions.len())) {
            W::write(values, dtype, &mut to[positions.start * dtype.size()..]);
        }
    }
}

pub(super) fn reduce<W: Wide>(
    kind: ReduceKind,
    x: &Tensor,
    window: &[usize],
    sliding: &[Sliding],
    out: &mut Tensor,
) {
    let (outer, spatial) = x.shape().split_at(x.shape().len() - window.len());
    let (planes, plane) = (outer.iter().product::<usize>(), spatial.iter().product::<usize>());
    let values = W::read(x, 0..x.len());
    for_windows(x, window, sliding, out, &|taps| {
        let mut totals = vec![W::identity(kind, x.dtype()); planes * taps.positions];
        for (index, totals) in totals.chunks_mut(taps.positions).enumerate() {
            for places in taps.places.chunks(taps.positions) {
                for (total, place) in totals.iter_mut().zip(places) {
                    if let Some(place) = place {
                        let value = values[index * plane + place];
                        *total = W::apply(kind.combiner(), x.dtype(), *total, value);
                    }
                }
            }
        }
        totals
    });
}

/// Each group of each image is its weights times the matrix of its windows.
pub(super) fn convolve<W: Wide>(
    x: &Tensor,
    weights: &Tensor,
    gaps: Option<&Tensor>,
    sliding: &[Sliding],
    groups: usize,
    out: &mut Tensor,
) {
    let (images, plane) = (x.shape()[0], x.shape()[2..].iter().product::<usize>());
    let (filters, channels) = (weights.shape()[0] / groups, weights.shape()[1]);
    let window = &weights.shape()[2..];
    let depth = channels * window.iter().product::<usize>();
    let (values, weights) = (W::read(x, 0..x.len()), W::read(weights, 0..weights.len()));
    for_windows(x, window, sliding, out, &|taps| {
        let product = |item: usize| {
            let mut windows = Vec::with_capacity(depth * taps.positions);
            for channel in item * channels..(item + 1) * channels {
                let read = |place: usize| values[channel * plane + place];
                windows.extend(taps.places.iter().map(|place| place.map(read).unwrap_or_default()));
            }
            let first = item % groups * filters;
            let multiply = |filters: Range<usize>, windows: &[W]| {
                let weights = &weights[filters.start * depth..filters.end * depth];
                W::multiply(weights, windows, [filters.len(), depth, taps.positions])
            };
            let Some(gaps) = gaps else { return multiply(first..first + filters, &windows) };
            let alone = |filter: usize| {
                let mut windows = windows.clone();
                let terms = windows.chunks_mut(taps.positions).zip(&gaps.bytes()[filter * depth..]);
                terms.filter(|(_, gap)| **gap != 0).for_each(|(term, _)| term.fill(W::default()));
                multiply(filter..filter + 1, &windows)
            };
            (first..first + filters).flat_map(alone).collect()
        };
        (0..images * groups).flat_map(product).collect()
    });
}
