//! Activation functions.

use super::{Lowering::One, Node, Table};
use crate::Result;
use crate::ir::{Builder, Dim, Instruction, IntoValue, Op, Operand, ReduceKind, ScalarOp, Value};

pub const OPERATORS: Table = &[
    ("Celu", One(celu)),
    ("Elu", One(|b, node| elu(b, node.input(0)?, node.float("alpha", 1.0)))),
    ("GeGLU", One(|b, node| b.mul(gelu(b, node), node.input(1)))),
    ("Gelu", One(gelu)),
    (
        "HardSigmoid",
        One(|b, node| {
            hard_sigmoid(b, node.input(0)?, node.float("alpha", 0.2), node.float("beta", 0.5))
        }),
    ),
    (
        "HardSwish",
        One(|b, node| b.mul(node.input(0), hard_sigmoid(b, node.input(0)?, 1.0 / 6.0, 0.5))),
    ),
    ("Hardmax", One(hardmax)),
    ("LeakyRelu", One(|b, node| leaky_relu(b, node.input(0)?, node.float("alpha", 0.01)))),
    ("LogSoftmax", One(|b, node| b.log_softmax(node.input(0)?, &softmax_axes(b, node)?))),
    ("Mish", One(|b, node| b.mul(node.input(0), b.tanh(softplus(b, node.input(0)?))))),
    ("PRelu", One(parametric_relu)),
    ("Relu", One(|b, node| b.max(node.input(0), 0))),
    ("Selu", One(selu)),
    ("Shrink", One(shrink)),
    ("Sigmoid", One(|b, node| b.sigmoid(node.input(0)))),
    ("Softmax", One(|b, node| b.softmax(node.input(0), &softmax_axes(b, node)?))),
    ("Softplus", One(|b, node| softplus(b, node.input(0)?))),
    ("Softsign", One(|b, node| softsign(b, node.input(0)?))),
    (
        "SwiGLU",
        One(|b, node| b.mul(swish(b, node.input(0)?, node.float("alpha", 1.0)), node.input(1))),
    ),
    ("Swish", One(|b, node| swish(b, node.input(0)?, node.float("alpha", 1.0)))),
    ("Tanh", One(|b, node| b.tanh(node.input(0)))),
    (
        "ThresholdedRelu",
        One(|b, node| thresholded_relu(b, node.input(0)?, node.float("alpha", 1.0))),
    ),
    ("com.microsoft.BiasGelu", One(|b, node| b.gelu(biased(b, node)))),
    ("com.microsoft.BiasSoftmax", One(bias_softmax)),
    ("com.microsoft.BiasSplitGelu", One(bias_split_gelu)),
    ("com.microsoft.FastGelu", One(|b, node| b.tanh_gelu(biased(b, node)))),
    ("com.microsoft.Gelu", One(gelu)),
    (
        "com.microsoft.QuickGelu",
        One(|b, node| swish(b, node.input(0)?, node.float("alpha", 1.702))),
    ),
];

/// `x * factor`, leaving out a factor of 1.
pub fn scaled(b: &Builder, x: impl IntoValue, factor: f64) -> Result<Value> {
    if factor == 1.0 { x.into_value() } else { b.mul(x.into_value(), factor) }
}

/// `x + bias`, if there is one.
pub fn plus(b: &Builder, x: impl IntoValue, bias: Option<Value>) -> Result<Value> {
    let x = x.into_value()?;
    bias.map_or(Ok(x), |bias| b.add(x, b.cast(bias, b.dtype(x))))
}

fn biased(b: &Builder, node: &Node) -> Result<Value> {
    plus(b, node.input(0), node.optional(1))
}

fn celu(b: &Builder, node: &Node) -> Result<Value> {
    let (x, alpha) = (node.input(0)?, node.float("alpha", 1.0));
    b.select(b.less(x, 0), b.mul(b.expm1(b.div(x, alpha)), alpha), x)
}

pub fn elu(b: &Builder, x: Value, alpha: f64) -> Result<Value> {
    b.select(b.less(x, 0), scaled(b, b.expm1(x), alpha), x)
}

fn selu(b: &Builder, node: &Node) -> Result<Value> {
    let (alpha, gamma) = match node.opset {
        ..6 => (1.6732, 1.0507),
        _ => (1.673_263_242_354_377, 1.050_700_987_355_48),
    };
    b.mul(elu(b, node.input(0)?, node.float("alpha", alpha)), node.float("gamma", gamma))
}

fn gelu(b: &Builder, node: &Node) -> Result<Value> {
    match node.text("approximate", "none") {
        "none" => b.gelu(node.input(0)),
        "tanh" => b.tanh_gelu(node.input(0)),
        _ => Err(node.unknown("approximate")),
    }
}

fn bias_split_gelu(b: &Builder, node: &Node) -> Result<Value> {
    let x = biased(b, node)?;
    let [value, gate] = b.chunks(x, node.axis(-1, x)?)?;
    b.mul(value, b.gelu(gate))
}

/// Each row of the bias serves neighbouring rows if `is_inner_broadcast`, or else the whole repeats.
fn bias_softmax(b: &Builder, node: &Node) -> Result<Value> {
    let [x, bias] = node.first()?;
    let shape = b.shape(x);
    let row = Dim::product(&shape[node.axis(1, x)?..]);
    let (rows, copies) = (
        b.ty(bias).elements().floor_div(&row),
        b.ty(x).elements().floor_div(b.ty(bias).elements()),
    );
    let grouped = |copies: Dim| match node.flag("is_inner_broadcast") {
        true => [rows.clone(), copies, row.clone()],
        false => [copies, rows.clone(), row.clone()],
    };
    let sum = b.add(b.reshape(x, &grouped(copies)), b.reshape(bias, &grouped(Dim::ONE)));
    b.reshape(b.softmax(sum, &[2]), &shape)
}

pub fn hard_sigmoid(b: &Builder, x: Value, alpha: f64, beta: f64) -> Result<Value> {
    b.clamp(b.add(b.mul(x, alpha), beta), 0, 1)
}

pub fn leaky_relu(b: &Builder, x: Value, slope: impl Into<Operand>) -> Result<Value> {
    b.select(b.less(x, 0), b.mul(x, slope), x)
}

fn parametric_relu(b: &Builder, node: &Node) -> Result<Value> {
    let [x, slope] = node.first()?;
    match node.opset < 7 && b.rank(slope) == 1 && b.rank(x) > 1 {
        true => leaky_relu(b, x, b.along(slope, 1, b.rank(x))),
        false => leaky_relu(b, x, slope),
    }
}

fn shrink(b: &Builder, node: &Node) -> Result<Value> {
    let (limit, bias) = (node.float("lambd", 0.5), node.float("bias", 0.0));
    let x = super::elementwise::real(b, node.input(0)?)?;
    let upper = b.select(b.less(limit, x), b.sub(x, bias), 0);
    b.cast(b.select(b.less(x, -limit), b.add(x, bias), upper), b.dtype(node.input(0)?))
}

pub fn softplus(b: &Builder, x: Value) -> Result<Value> {
    // exp never sees a positive argument, so it cannot overflow.
    b.add(b.max(x, 0), b.log1p(b.exp(b.neg(b.abs(x)))))
}

pub fn softsign(b: &Builder, x: Value) -> Result<Value> {
    b.div(x, b.add(b.abs(x), 1))
}

pub fn swish(b: &Builder, x: Value, alpha: f64) -> Result<Value> {
    b.mul(x, b.sigmoid(scaled(b, x, alpha)))
}

pub fn thresholded_relu(b: &Builder, x: Value, threshold: f64) -> Result<Value> {
    b.select(b.less(threshold, x), x, 0)
}

/// Before opset 13, all axes from `axis` on count as one.
fn softmax_axes(b: &Builder, node: &Node) -> Result<Vec<usize>> {
    let x = node.input(0)?;
    Ok(match node.opset {
        ..13 => (node.axis(i64::from(b.rank(x) > 1), x)?..b.rank(x)).collect(),
        _ => vec![node.axis(-1, x)?],
    })
}

/// The logarithm. A log-softmax that is written in pieces gets the accuracy of the whole operator.
pub fn log(b: &Builder, x: Value) -> Result<Value> {
    let operands = |value, op: Op| {
        Some(b.producer(value)).filter(|found| found.op == op).map(|found| found.inputs)
    };
    let in_pieces = || {
        let Instruction { op: Op::Reduce { kind: ReduceKind::Sum, axes }, inputs, .. } =
            b.producer(x)
        else {
            return None;
        };
        let shifted = operands(inputs[0], Op::Pointwise(ScalarOp::Exp))?[0];
        let sides = operands(shifted, Op::Pointwise(ScalarOp::Sub))?;
        let greatest = operands(sides[1], Op::Broadcast(b.shape(shifted)))?[0];
        let whole =
            operands(greatest, Op::Reduce { kind: ReduceKind::Max, axes: axes.clone() })?[0];
        (whole == sides[0]).then_some((shifted, axes))
    };
    match in_pieces() {
        Some((shifted, axes)) => {
            b.cast(b.log_sum_exp_of_shifted(b.widen(shifted)?, &axes), b.dtype(x))
        }
        None => b.log(x),
    }
}

fn hardmax(b: &Builder, node: &Node) -> Result<Value> {
    let (x, axes) = (node.input(0)?, softmax_axes(b, node)?);
    let axis = axes[0];
    let rows = b.merge(x, axis..axis + axes.len())?;
    let first = super::reduction::position_of(b, ReduceKind::Max, rows, axis, false);
    b.reshape(b.cast(b.equal(b.iota(&b.shape(rows), axis), first), b.dtype(x)), &b.shape(x))
}

/// An activation that another operator names in an attribute, with up to two parameters.
pub fn named(b: &Builder, name: &str, x: Value, alpha: f64, beta: f64) -> Result<Value> {
    match name.to_ascii_lowercase().as_str() {
        "affine" => b.add(b.mul(x, alpha), beta),
        "elu" => elu(b, x, alpha),
        "hardsigmoid" => hard_sigmoid(b, x, alpha, beta),
        "leakyrelu" => leaky_relu(b, x, alpha),
        "parametricsoftplus" => b.mul(softplus(b, b.mul(x, beta)?), alpha),
        "relu" => b.max(x, 0),
        "scaledtanh" => b.mul(b.tanh(b.mul(x, beta)), alpha),
        "sigmoid" => b.sigmoid(x),
        "softplus" => softplus(b, x),
        "softsign" => softsign(b, x),
        "tanh" => b.tanh(x),
        "thresholdedrelu" => thresholded_relu(b, x, alpha),
        _ => Err(crate::Error::unsupported(format!("the activation {name:?} is not supported"))),
    }
}
