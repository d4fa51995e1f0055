//! Transposed convolution, as one plain convolution.
//!
//! With stride `s`, the outputs of one phase `o mod s` see every `s`th tap of the kernel. Each phase
//! becomes a set of output channels, and views then interleave them. No zeros are put into the input.

use super::convolution::{convolution, with_channel_bias};
use super::window::{span, spatial, stated_sliding};
use super::{Lowering::One, Node, Table};
use crate::Result;
use crate::error::require;
use crate::ir::{Builder, Dim, Range, Sliding, Value};

pub const OPERATORS: Table = &[("ConvTranspose", One(conv_transpose))];

fn conv_transpose(b: &Builder, node: &Node) -> Result<Value> {
    let (x, w) = (node.input(0)?, node.scope.with_fixed_shape(node.input(1)?)?);
    let (input, window) = (spatial(&b.shape(x))?.to_vec(), spatial(&b.shape(w))?.to_vec());
    require!(
        input.len() == window.len(),
        "the window {window:?} does not fit the spatial axes {input:?}"
    );
    let (rank, groups) = (input.len(), node.count("group", Some(1))?);
    let stated = stated_sliding(node, rank)?;
    let kept = kept_outputs(node, &input, &window, &stated)?;

    // [group, in, out, (tap, phase)..]
    let mut w = b.split_axis(w, 0, groups)?;
    let (mut sliding, mut crops) = (Vec::new(), Vec::new());
    for (axis, Sliding { stride, dilation, .. }) in stated.iter().enumerate() {
        let (tap_axis, Range { start, length, .. }) = (3 + 2 * axis, &kept[axis]);
        w = by_phase(b, w, tap_axis, *stride, *dilation)?;
        let dilation = if *stride == 1 { *dilation } else { 1 };
        let reach = (b.length(w, tap_axis)? - 1) * dilation;
        let skipped = start.floor_div(*stride).least(&reach);
        let after = ((start + length).ceil_div(*stride) - &input[axis]).greatest(0);
        crops.push(Range::new(start - &skipped * *stride, length));
        sliding.push(Sliding { stride: 1, dilation, before: reach - skipped, after });
    }
    let (taps, phases) = ((0..rank).map(|axis| 3 + 2 * axis), (0..rank).map(|axis| 4 + 2 * axis));
    let order: Vec<_> = [0].into_iter().chain(phases).chain([2, 1]).chain(taps).collect();
    let w = b.permute(w, &order)?;
    let channels = &b.shape(w)[..rank + 2];
    let y = convolution(b, node, x, b.merge(w, 0..rank + 2)?, sliding, groups);

    // [n, group, phase.., out, position..] -> [n, group, out, (position, phase)..]
    let interleaved = (0..rank).flat_map(|axis| [rank + 3 + axis, 2 + axis]);
    let order: Vec<_> = [0, 1, rank + 2].into_iter().chain(interleaved).collect();
    let y = b.permute(b.regroup(y, 1..2, channels), &order)?;
    let shape = b.shape(y);
    let merged: Vec<_> = shape[1..].chunks(2).map(Dim::product).collect();
    let whole = [Range::new(0, &shape[0]), Range::new(0, &merged[0])];
    let y = b.slice(b.regroup(y, 1..shape.len(), &merged), [&whole[..], &crops].concat())?;
    with_channel_bias(b, y, node.optional(2))
}

/// Splits an axis of the kernel into its taps, last first, and their phases.
fn by_phase(
    b: &Builder,
    mut w: Value,
    axis: usize,
    stride: usize,
    dilation: usize,
) -> Result<Value> {
    if stride > 1 && dilation > 1 {
        let span = (b.length(w, axis)? - 1) * dilation + 1;
        let spread = b.pad_axis(b.unsqueeze(w, axis + 1), axis + 1, 0, dilation - 1);
        w = b.narrow(b.merge(spread, axis..axis + 2), axis, 0, span)?;
    }
    let length = b.length(w, axis)?;
    let taps = length.ceil_div(stride);
    b.reverse(b.split_axis(b.pad_axis(w, axis, 0, &taps * stride - length), axis, &taps), axis)
}

/// For each axis, the part of the unpadded result that is the output. It may reach past the end.
fn kept_outputs(
    node: &Node,
    input: &[Dim],
    window: &[Dim],
    stated: &[Sliding],
) -> Result<Vec<Range>> {
    let rank = input.len();
    let trailing = |name: &str| -> Result<Option<&[i64]>> {
        let Some(list) = node.ints(name).filter(|list| !list.is_empty()) else { return Ok(None) };
        require!(list.len() >= rank, "`{name}` is {list:?}, but {rank} values are needed");
        Ok(Some(&list[list.len() - rank..]))
    };
    let (extra, requested) = (trailing("output_padding")?, trailing("output_shape")?);
    let auto_pad = node.text("auto_pad", "NOTSET");
    let kept = |(axis, sliding): (usize, &Sliding)| {
        let full = (&input[axis] - 1) * sliding.stride + span(sliding, &window[axis]);
        let full = full + extra.map_or(0, |extra| extra[axis]);
        let length = match (requested, auto_pad) {
            (Some(requested), _) => requested[axis].into(),
            (None, "SAME_UPPER" | "SAME_LOWER") => &input[axis] * sliding.stride,
            (None, "VALID") => full.clone(),
            (None, "NOTSET" | "") => {
                return Ok(Range::new(&sliding.before, full - &sliding.before - &sliding.after));
            }
            _ => return Err(node.unknown("auto_pad")),
        };
        let total = (full - &length).greatest(0);
        let start = if auto_pad == "SAME_UPPER" { total.floor_div(2) } else { total.ceil_div(2) };
        Ok(Range::new(start, length))
    };
    stated.iter().enumerate().map(kept).collect()
}
