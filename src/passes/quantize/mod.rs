//! `--int8`, `--fp8` and `--int4-weights`, and models that come quantised.
//!
//! Only layers are quantised. Attention, norms, softmax and all other arithmetic stay wide.

mod dequantized;
mod eight_bit;
mod four_bit;
pub(super) mod prequantized;
#[cfg(test)]
mod tests;

pub(super) use four_bit::decompose as decompose_packed;

use super::channels::Layer;
use super::rewrite::{Outcome, Rewrite, Skip, require, settle};
use crate::ir::{Module, NodeId, ReduceKind};
use crate::target::Backend;
use crate::{DType, Result};

pub(super) fn run(module: &Module, backend: &dyn Backend) -> Result<Option<Module>> {
    let asked = backend.quantization();
    if asked.is_off() {
        return Ok(None);
    }
    Rewrite::new(module).sweep(&|rewrite, node| {
        let layer = layer(module, node)?;
        let quantized = if asked.int4_weights && four_bit::fits(&layer) {
            four_bit::quantize(rewrite, &layer)?
        } else {
            let format = asked.layers.ok_or(Skip::Guard("the weights do not fill 4-bit blocks"))?;
            eight_bit::admit(&layer)?;
            let range = asked.ranges.get(&name(module, node, &layer));
            eight_bit::quantize(rewrite, &layer, format, range.map(Vec::as_slice), backend)?
        };
        Ok(vec![(node, quantized)])
    })
}

/// A module that gives the greatest magnitude in each channel of each layer's input, and the
/// layers' names.
pub(super) fn probe(module: &Module) -> Result<(Module, Vec<String>)> {
    let mut rewrite = Rewrite::new(module);
    let (mut outputs, mut names) = (Vec::new(), Vec::new());
    for (node, _) in module.instructions() {
        rewrite.copy(node)?;
        let admitted = layer(module, node).and_then(|it| eight_bit::admit(&it).map(|()| it));
        if let Some(layer) = settle(admitted, || module.line(node))? {
            let (b, x) = (&rewrite.b, rewrite.value(layer.input));
            let others: Vec<_> = (0..b.rank(x)).filter(|&axis| axis != layer.axis).collect();
            outputs.push(b.reduce(ReduceKind::Max, b.abs(b.widen(x)), &others)?);
            names.push(name(module, node, &layer));
        }
    }
    Ok((rewrite.finish_with(outputs), names))
}

fn layer(module: &Module, node: NodeId) -> Outcome<Layer<'_>> {
    let layer = Layer::of(module, node)?;
    require(module.ty(layer.input).dtype.arithmetic() == DType::F32, "f64 is never narrowed")?;
    Ok(layer)
}

/// The layer's first ONNX node and its input channels. Layers that share both share a range.
fn name(module: &Module, node: NodeId, layer: &Layer) -> String {
    let origin = module[node].origins.first().map_or("", |origin| origin);
    format!("{origin}:{}", module.ty(layer.input).shape[layer.axis])
}
