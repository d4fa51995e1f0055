//! Pooling.

use super::Lowering::{Many, One};
use super::window::{sliding, span, spatial};
use super::{Node, Table};
use crate::ir::{
    Builder, Dim, IntoValue, Op, ReduceKind, Sliding, Value, row_major_strides, shape,
};
use crate::onnx::size_arithmetic::is_negative;
use crate::tensor::Scalar;
use crate::{DType, Result};

pub const OPERATORS: Table = &[
    ("AveragePool", One(|b, node| average_pool(b, node, node.input(0)?))),
    ("GlobalAveragePool", One(|b, node| global_average_pool(b, node.input(0)?))),
    (
        "GlobalLpPool",
        One(|b, node| lp_norm(b, node, &|x| b.reduce(ReduceKind::Sum, x, &image_axes(b, x)))),
    ),
    (
        "GlobalMaxPool",
        One(|b, node| b.reduce(ReduceKind::Max, node.input(0), &image_axes(b, node.input(0)?))),
    ),
    (
        "LpPool",
        One(|b, node| lp_norm(b, node, &|x| Pool::new(b, node, x)?.reduce(b, ReduceKind::Sum, x))),
    ),
    ("MaxPool", Many(max_pool)),
    ("MaxUnpool", One(max_unpool)),
    ("com.microsoft.NhwcMaxPool", One(channels_last_max_pool)),
];

pub fn image_axes(b: &Builder, x: Value) -> Vec<usize> {
    (2..b.rank(x)).collect()
}

pub fn global_average_pool(b: &Builder, x: Value) -> Result<Value> {
    b.mean(x, &image_axes(b, x))
}

#[derive(Clone)]
struct Pool {
    input: Vec<Dim>,
    window: Vec<usize>,
    /// With the padding that the node states.
    stated: Vec<Sliding>,
    /// With the padding that `ceil_mode` adds, too.
    sliding: Vec<Sliding>,
}

impl Pool {
    fn new(b: &Builder, node: &Node, x: Value) -> Result<Self> {
        let input = spatial(&b.shape(x))?.to_vec();
        node.required("kernel_shape")?;
        let window = node.counts("kernel_shape", input.len())?;
        let stated = sliding(node, &input, &shape(window.iter().copied()))?;
        let mut sliding = stated.clone();
        if !node.text("auto_pad", "").starts_with("SAME") {
            for ((axis, size), &window) in sliding.iter_mut().zip(&input).zip(&window) {
                if node.flag("ceil_mode") || overhangs(b, axis, size, window) {
                    keep_partial_window(axis, size, window);
                }
            }
        }
        Ok(Self { input, window, stated, sliding })
    }

    fn reduce(&self, b: &Builder, kind: ReduceKind, x: impl IntoValue) -> Result<Value> {
        let op = Op::Window { kind, window: self.window.clone(), sliding: self.sliding.clone() };
        b.instruction(op, &[x.into_value()?])
    }

    /// The input position `[output, tap]` on one axis.
    fn taps(&self, b: &Builder, axis: usize) -> Result<Value> {
        let (sliding, window) = (&self.sliding[axis], Dim::from(self.window[axis]));
        tap_positions(b, sliding, &sliding.positions(&self.input[axis], &window), &window)
    }

    /// How many elements each window averages over.
    fn divisor(&self, b: &Builder, count_padding: bool) -> Result<Value> {
        let rank = self.input.len();
        (0..rank).try_fold(b.size(&Dim::ONE)?, |divisor, axis| {
            let (sliding, stated) = (&self.sliding[axis], &self.stated[axis]);
            let (before, after) = match count_padding {
                true => (stated.before.clone(), stated.after.clone()),
                false => (Dim::ZERO, Dim::ZERO),
            };
            if sliding.before == before && sliding.after.at_most(&after) {
                return b.mul(divisor, self.window[axis] as i64);
            }
            let (taps, end) = (self.taps(b, axis)?, &self.input[axis] + after);
            let inside = b.and(b.less_equal(b.size(&-&before), taps), b.less(taps, b.size(&end)));
            let count = b.reduce(ReduceKind::Sum, b.cast(inside, DType::I64), &[1]);
            b.mul(divisor, b.along(b.flatten(count), axis, rank))
        })
    }
}

/// Whether the window is longer than the padded axis. ONNX divides the negative rest toward zero,
/// which leaves one window. A symbolic axis is assumed to be long enough.
fn overhangs(b: &Builder, axis: &Sliding, size: &Dim, window: usize) -> bool {
    let rest = size + &axis.before + &axis.after - span(axis, &window.into());
    axis.stride > 1 && window > 1 && is_negative(b, &rest) == Some(true)
}

/// Pads the end so that a last window that is not full counts, if it starts within the input.
fn keep_partial_window(axis: &mut Sliding, size: &Dim, window: usize) {
    let span = span(axis, &window.into());
    axis.after = (&axis.after + axis.stride - 1).least(&span - 1);
    let end = (axis.positions(size, &window.into()) - 1) * axis.stride + span;
    if let Some(needed) = (end - size - &axis.before).constant() {
        axis.after = needed.max(0).into();
    }
}

/// `output * stride + tap * dilation - before`, as `[outputs, window]`.
pub fn tap_positions(b: &Builder, sliding: &Sliding, outputs: &Dim, window: &Dim) -> Result<Value> {
    let first = b.mul(b.positions(outputs, 0, 2), sliding.stride as i64);
    let offset = b.mul(b.positions(window, 1, 2), sliding.dilation as i64);
    b.sub(b.add(first, offset), b.size(&sliding.before))
}

pub fn average_pool(b: &Builder, node: &Node, x: Value) -> Result<Value> {
    let pool = Pool::new(b, node, x)?;
    let sum = pool.reduce(b, ReduceKind::Sum, b.widen(x))?;
    let divisor = pool.divisor(b, node.flag("count_include_pad"));
    b.cast(b.div(sum, b.cast(divisor, b.dtype(sum))), b.dtype(x))
}

fn lp_norm(b: &Builder, node: &Node, sum: &dyn Fn(Value) -> Result<Value>) -> Result<Value> {
    let (x, p) = (node.input(0)?, node.float("p", 2.0));
    b.cast(b.pow(sum(b.pow(b.abs(b.widen(x)), p)?), 1.0 / p), b.dtype(x))
}

fn max_pool(b: &Builder, node: &Node) -> Result<Vec<Value>> {
    let x = node.input(0)?;
    let pool = Pool::new(b, node, x)?;
    let greatest = pool.reduce(b, ReduceKind::Max, x)?;
    if !node.wants_output(1) {
        return Ok(vec![greatest]);
    }
    // [n, c, (output, tap)..]
    let (rank, strides) = (pool.input.len(), row_major_strides(&b.shape(x)));
    let (mut position, mut inside) =
        (b.size(&Dim::ZERO)?, b.scalar(Scalar::from_i128(DType::Bool, 1))?);
    for axis in 0..rank {
        let taps = b.along(pool.taps(b, axis), 2 * axis, 2 * rank)?;
        inside =
            b.and(inside, b.and(b.less_equal(0, taps), b.less(taps, b.size(&pool.input[axis]))))?;
        position = b.add(position, b.mul(taps, b.size(&strides[axis + 2])))?;
    }
    let values = b.gather(b.merge(x, 2..rank + 2), 2, &[b.select(inside, position, 0)?])?;
    let tap_axes: Vec<_> = (0..rank).map(|axis| 3 + 2 * axis).collect();
    let spread = tap_axes.iter().try_fold(greatest, |greatest, &axis| b.unsqueeze(greatest, axis));
    let wins = b.and(inside, b.or(b.equal(values, spread), b.is_nan(values)));
    let first = b.reduce(ReduceKind::Min, b.select(wins, position, i64::MAX), &tap_axes);
    let mut first = b.squeeze(first, &tap_axes)?;
    if node.flag("storage_order") {
        let reversed: Vec<_> = pool.input.iter().rev().cloned().collect();
        let columns = b.reshape(b.iota(&strides[1..2], 0), &reversed);
        let columns = b.permute(columns, &Vec::from_iter((0..rank).rev()));
        first = b.gather(b.flatten(columns), 0, &[first])?;
    }
    let images = &b.shape(x)[..2];
    let image = b.along(b.reshape(b.iota(&[Dim::product(images)], 0), images), 0, rank + 2);
    Ok(vec![greatest, b.add(first, b.mul(image, b.size(&strides[1])))?])
}

fn channels_last_max_pool(b: &Builder, node: &Node) -> Result<Value> {
    let last = node.axis(-1, node.input(0)?)?;
    let x = b.move_axis(node.input(0), last, 1)?;
    b.move_axis(Pool::new(b, node, x)?.reduce(b, ReduceKind::Max, x), 1, last)
}

fn max_unpool(b: &Builder, node: &Node) -> Result<Value> {
    let [x, indices] = node.first()?;
    let mut shape = b.shape(x);
    let rank = spatial(&shape)?.len();
    let (window, sliding) =
        (node.counts("kernel_shape", rank)?, super::window::stated_sliding(node, rank)?);
    for ((size, axis), window) in shape[2..].iter_mut().zip(sliding).zip(window) {
        *size = (&*size - 1) * axis.stride + window - axis.before - axis.after;
    }
    let shape = node.optional(2).map_or(Ok(shape), |requested| node.scope.sizes(requested))?;
    let empty = b.zeros(b.dtype(x), &[Dim::product(&shape)])?;
    b.reshape(super::indexing::scatter(b, empty, 0, &[indices], x, None), &shape)
}
