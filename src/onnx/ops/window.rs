//! The attributes that convolutions and pooling share: strides, dilations and padding.

use super::Node;
use crate::Result;
use crate::error::require;
use crate::ir::{Dim, Sliding};

/// The attributes as they are written, with `auto_pad` not yet applied.
pub fn stated_sliding(node: &Node, rank: usize) -> Result<Vec<Sliding>> {
    let (strides, dilations) = (node.counts("strides", rank)?, node.counts("dilations", rank)?);
    let pads = node.ints("pads").filter(|pads| !pads.is_empty());
    let pads = pads.map_or_else(|| vec![0; 2 * rank], <[i64]>::to_vec);
    require!(pads.len() == 2 * rank, "the pads {pads:?} do not fit {rank} spatial axes");
    require!(
        pads.iter().all(|pad| (0..1 << 31).contains(pad)),
        "the pads {pads:?} are out of range"
    );
    let axis = |axis: usize| Sliding {
        stride: strides[axis],
        dilation: dilations[axis],
        before: pads[axis].into(),
        after: pads[axis + rank].into(),
    };
    Ok((0..rank).map(axis).collect())
}

/// How a window of the size `window` moves over the spatial axes `input`.
pub fn sliding(node: &Node, input: &[Dim], window: &[Dim]) -> Result<Vec<Sliding>> {
    require!(
        input.len() == window.len(),
        "the window {window:?} does not fit the spatial axes {input:?}"
    );
    let stated = node.ints("kernel_shape").unwrap_or_default();
    let agrees =
        stated.iter().zip(window).all(|(&stated, size)| !size.differs_from(&stated.into()));
    require!(agrees, "`kernel_shape` is {stated:?}, but the weights' window is {window:?}");
    let mut sliding = stated_sliding(node, input.len())?;
    for ((axis, size), window) in sliding.iter_mut().zip(input).zip(window) {
        let reach = (size.ceil_div(axis.stride) - 1) * axis.stride + span(axis, window);
        let total = (reach - size).greatest(0);
        let half = total.floor_div(2);
        (axis.before, axis.after) = match node.text("auto_pad", "NOTSET") {
            "NOTSET" | "" => continue,
            "VALID" => (Dim::ZERO, Dim::ZERO),
            "SAME_UPPER" => (half.clone(), total - half),
            "SAME_LOWER" => (total - &half, half),
            _ => return Err(node.unknown("auto_pad")),
        };
    }
    Ok(sliding)
}

/// The distance that a window covers, with its holes.
pub fn span(axis: &Sliding, window: &Dim) -> Dim {
    (window - 1) * axis.dilation + 1
}

/// The axes after the batch and the channels.
pub fn spatial(shape: &[Dim]) -> Result<&[Dim]> {
    require!(shape.len() > 2, "the shape {shape:?} needs a batch, channels and a spatial axis");
    Ok(&shape[2..])
}
