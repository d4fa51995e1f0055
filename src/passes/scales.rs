//! Folds batch norms, and any other arithmetic by channel, into the weights before them.

use rayon::prelude::*;

use super::channels::Layer;
use super::rewrite::{Outcome, Patch, Rewrite, require};
use crate::ir::{Module, NodeId, Op, ScalarOp};
use crate::target::Backend;
use crate::tensor::{Element, Scalar};
use crate::{DType, Result, Tensor, with_element};

pub(super) fn run(module: &Module, _: &dyn Backend) -> Result<Option<Module>> {
    Rewrite::new(module).sweep(&fold)
}

/// `x * scale + shift` for each channel, and the instructions that it stands for.
#[derive(Clone)]
struct Affine {
    scale: Vec<f64>,
    shift: Vec<f64>,
    nodes: Vec<NodeId>,
}

/// (layer(x, w) + a) * s + b  =>  layer(x, w * s) + (a * s + b)
fn fold(rewrite: &Rewrite, node: NodeId) -> Outcome<Patch> {
    let layer = Layer::of(rewrite.old, node)?;
    let dtype = rewrite.old[node].types[0].dtype;
    let Affine { scale, shift, nodes } = longest_chain(rewrite, &layer, node);
    require(scale.iter().any(|&factor| factor != 1.0), "no scale by channel is the only reader")?;
    let is_finite = |x: &f64| Scalar::from_f64(dtype, *x).to_f64().is_finite();
    require(shift.iter().all(is_finite), "the bias overflows")?;
    let (weights, greatest) = scaled(&layer.weights()?, layer.weight_axis, &scale)?;
    require(is_finite(&greatest), "the scaled weights overflow")?;
    // Below this, so many weights are subnormal that their rounding shows in the result.
    let least = if dtype == DType::F16 { 1e-3 } else { 1e-30 };
    require(greatest >= least, "the scaled weights underflow")?;
    rewrite.credit(&nodes);
    let bias = shift.iter().any(|&term| term != 0.0).then_some(shift);
    Ok(vec![(
        nodes[nodes.len() - 1],
        layer.build(&rewrite.b, rewrite.value(layer.input), weights, bias)?,
    )])
}

/// Follows sole readers while they are arithmetic by channel, to the last that has the layer's type.
fn longest_chain(rewrite: &Rewrite, layer: &Layer, node: NodeId) -> Affine {
    const LONGEST: usize = 16;
    let dtype = |node: NodeId| rewrite.old[node].types[0].dtype;
    let start = Affine {
        scale: vec![1.0; layer.channels],
        shift: vec![0.0; layer.channels],
        nodes: vec![node],
    };
    let chain = std::iter::successors(Some(start), |affine| extend(rewrite, layer, affine.clone()));
    let ends = chain
        .take(LONGEST)
        .filter(|affine| affine.nodes.last().is_some_and(|&end| dtype(end) == dtype(node)));
    ends.last().expect("the layer alone is a chain")
}

fn extend(rewrite: &Rewrite, layer: &Layer, mut affine: Affine) -> Option<Affine> {
    let (module, last) = (rewrite.old, *affine.nodes.last()?);
    let own = module[affine.nodes[0]].types[0].dtype;
    let reader = rewrite.sole_reader(last)?;
    affine.nodes.push(reader);
    let (op, other, is_left) = match (&module[reader].op, &module[reader].inputs[..]) {
        (&Op::Pointwise(ScalarOp::Cast(to)), _) => {
            return (to == own || (to.is_float() && to.size() > own.size())).then_some(affine);
        }
        (&Op::Pointwise(op), &[a, b]) => (op, if a.node == last { b } else { a }, a.node == last),
        _ => return None,
    };
    let channels = affine.scale.iter_mut().zip(&mut affine.shift);
    for ((scale, shift), c) in channels.zip(layer.per_channel(other)?) {
        (*scale, *shift) = match (op, is_left) {
            _ if !c.is_finite() => return None,
            (ScalarOp::Add, _) => (*scale, *shift + c),
            (ScalarOp::Sub, true) => (*scale, *shift - c),
            (ScalarOp::Sub, false) => (-*scale, c - *shift),
            (ScalarOp::Mul, _) => (*scale * c, *shift * c),
            (ScalarOp::Div, true) if c != 0.0 => (*scale / c, *shift / c),
            _ => return None,
        };
    }
    Some(affine)
}

/// Multiplies each channel by its factor, and also gives the greatest magnitude before rounding.
fn scaled(weights: &Tensor, axis: usize, factors: &[f64]) -> Result<(Tensor, f64)> {
    let (dtype, inner) = (weights.dtype(), weights.shape()[axis + 1..].iter().product::<usize>());
    // Channels are the first axis or the last, so a row has one factor or all of them.
    let length = if inner == 1 { factors.len() } else { inner };
    let scale_row = |(position, (row, original)): (usize, (&mut [u8], &[u8]))| {
        row.copy_from_slice(original);
        // Several maxima let the loop use vectors.
        let mut maxima = [0.0_f64; 8];
        with_element!(dtype, T => {
            let scale = |weights: &mut [T], factors: &[f64], maxima: &mut [f64; 8]| {
                for ((weight, factor), greatest) in weights.iter_mut().zip(factors).zip(maxima) {
                    let scaled = Element::to_f64(*weight) * factor;
                    *weight = Element::from_f64(scaled);
                    *greatest = if scaled.abs() > *greatest { scaled.abs() } else { *greatest };
                }
            };
            let (groups, rest) = bytemuck::cast_slice_mut::<u8, T>(row).as_chunks_mut::<8>();
            if inner == 1 {
                let (whole, last) = factors.as_chunks::<8>();
                groups.iter_mut().zip(whole).for_each(|(group, by)| scale(group, by, &mut maxima));
                scale(rest, last, &mut maxima);
            } else {
                let by = [factors[position]; 8];
                groups.iter_mut().for_each(|group| scale(group, &by, &mut maxima));
                scale(rest, &by, &mut maxima);
            }
        });
        maxima.into_iter().fold(0.0, f64::max)
    };
    let (mut result, bytes) = (Tensor::for_weights(dtype, weights.shape())?, length * dtype.size());
    let rows = result.bytes_mut().par_chunks_mut(bytes).zip(weights.bytes().par_chunks(bytes));
    let greatest = rows.enumerate().map(scale_row).reduce(|| 0.0, f64::max);
    Ok((result, greatest))
}

#[cfg(test)]
mod tests {
    use super::super::testing::*;

    #[test]
    fn a_batch_norm_folds_into_a_convolution() {
        for dtype in [F32, F16] {
            let ops = optimized(|g| {
                let by_channel = || g.weights(F32, &[8, 1, 1]);
                let y = g.cast(g.convolution(g.input(dtype, &[2, 3, 4, 4]), &[8, 3, 3, 3]), F32);
                let deviation = g.sqrt(g.add(g.abs(by_channel()), 0.5));
                g.cast(
                    g.add(
                        g.mul(g.div(g.sub(y, by_channel()), deviation), by_channel()),
                        by_channel(),
                    ),
                    dtype,
                )
            });
            assert_eq!(ops, "convolution broadcast add");
        }
    }

    #[test]
    fn a_scale_folds_into_a_dot() {
        let ops = optimized(|g| {
            let y = g.matmul(g.input(F32, &[2, 3, 4]), g.transpose(g.weights(F32, &[5, 4])));
            g.sub(1.0, g.mul(g.weights(F32, &[5]), y))
        });
        assert!(ops.ends_with("dot broadcast add") && !ops.contains("mul"), "{ops}");
    }

    #[test]
    fn other_scales_stay() {
        let stays = |dtype, tail: &dyn Fn(&Graph, Value) -> Result<Value>| {
            let ops = optimized(|g| {
                tail(g, g.convolution(g.input(dtype, &[1, 3, 4, 4]), &[4, 3, 1, 1])?)
            });
            assert!(ops.contains("mul") || ops.contains("div"), "{ops}");
        };
        stays(F32, &|g, y| g.mul(y, g.weights(F32, &[4])));
        stays(F32, &|g, y| g.mul(y, g.input(F32, &[4, 1, 1])));
        stays(F32, &|g, y| g.max(g.mul(y, 3.0), y));
        stays(F32, &|g, y| g.div(3.0, y));
        stays(F32, &|g, y| g.div(y, 0.0));
        stays(F16, &|g, y| g.mul(y, 1e-4));
        stays(F16, &|g, y| g.mul(g.mul(y, 6e4), 6e4));
        stays(F16, &|g, y| g.mul(g.add(y, 6e4), 2.0));
    }
}
