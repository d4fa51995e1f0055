//! Convolutions.

use super::activation::{elu, hard_sigmoid, plus};
use super::window::{sliding, spatial};
use super::{Lowering::One, Node, Table};
use crate::Result;
use crate::error::require;
use crate::ir::{Builder, Op, Sliding, Value};

pub const OPERATORS: Table = &[
    ("Conv", One(conv)),
    ("com.microsoft.FusedConv", One(|b, node| fused(b, node, conv(b, node)?))),
    ("com.microsoft.FusedGemm", One(fused_gemm)),
    ("com.microsoft.NhwcConv", One(nhwc_conv)),
    (
        "com.microsoft.NhwcFusedConv",
        One(|b, node| fused(b, node, channels_last_conv(b, node, node.input(1)?)?)),
    ),
];

fn conv(b: &Builder, node: &Node) -> Result<Value> {
    with_channel_bias(b, convolve(b, node, node.input(0)?, node.input(1)?)?, node.optional(2))
}

/// Convolves as the node's attributes say.
pub fn convolve(b: &Builder, node: &Node, x: Value, w: Value) -> Result<Value> {
    let sliding = sliding(node, spatial(&b.shape(x))?, spatial(&b.shape(w))?)?;
    convolution(b, node, x, w, sliding, node.count("group", Some(1))?)
}

/// The primitive, on operands that are [`fitted`].
pub fn convolution(
    b: &Builder,
    node: &Node,
    x: Value,
    w: Value,
    sliding: Vec<Sliding>,
    groups: usize,
) -> Result<Value> {
    b.instruction(Op::Convolution { sliding, groups }, &fitted(b, node, x, w, groups)?)
}

/// Demands the weights' shape, and takes the image's channels to fit it.
pub fn fitted(b: &Builder, node: &Node, x: Value, w: Value, groups: usize) -> Result<[Value; 2]> {
    let w = node.scope.with_fixed_shape(w)?;
    let mut shape = b.shape(x);
    let channels = b.length(w, 1)? * groups;
    require!(
        !b.length(x, 1)?.differs_from(&channels),
        "the channels of {shape:?} do not fit weights {:?} in {groups} groups",
        b.shape(w)
    );
    shape[1] = channels;
    Ok([b.conform(x, &shape)?, w])
}

pub fn with_channel_bias(b: &Builder, x: Value, bias: Option<Value>) -> Result<Value> {
    let bias = bias.map(|bias| b.broadcast(b.along(bias, 1, b.rank(x)), &b.shape(x)));
    plus(b, x, bias.transpose()?)
}

/// Unlike `NhwcFusedConv`'s, its weights have their channels last too.
fn nhwc_conv(b: &Builder, node: &Node) -> Result<Value> {
    let w = node.input(1)?;
    channels_last_conv(b, node, b.move_axis(w, node.axis(-1, w)?, 1)?)
}

fn channels_last_conv(b: &Builder, node: &Node, w: Value) -> Result<Value> {
    let x = node.input(0)?;
    let last = node.axis(-1, x)?;
    let y = convolve(b, node, b.move_axis(x, last, 1)?, w)?;
    plus(b, b.move_axis(y, 1, last), node.optional(2))
}

/// Adds the residual to a convolution, and applies the activation.
fn fused(b: &Builder, node: &Node, y: Value) -> Result<Value> {
    let listed = node.attribute("activation_params").map_or(&[][..], |found| &found.floats);
    let parameter = |position: usize| listed.get(position).map_or(0.0, |&value| value.into());
    let y = plus(b, y, node.optional(3))?;
    fused_activation(b, node, y, parameter(0), parameter(1))
}

fn fused_gemm(b: &Builder, node: &Node) -> Result<Value> {
    let (alpha, beta) = (node.float("activation_alpha", 0.01), node.float("activation_beta", 0.5));
    let y = super::matrix::gemm(b, node)?;
    match node.text("activation", "") {
        "Selu" => b.mul(elu(b, y, alpha), node.float("activation_gamma", 1.0)),
        _ => fused_activation(b, node, y, alpha, beta),
    }
}

fn fused_activation(b: &Builder, node: &Node, x: Value, alpha: f64, beta: f64) -> Result<Value> {
    match node.text("activation", "") {
        "" => Ok(x),
        "Clip" => b.clamp(x, alpha, beta),
        "HardSwish" => b.mul(x, hard_sigmoid(b, x, 1.0 / 6.0, 0.5)),
        name => super::activation::named(b, name, x, alpha, beta),
    }
}
