//! What dots and convolutions with constant weights share: each output channel has its own weights.

use super::query::Query;
use super::rewrite::{Outcome, Skip, require};
use crate::ir::{Builder, Dim, Module, NodeId, Op, Type, Value};
use crate::tensor::Scalar;
use crate::{Result, Tensor};

/// Parts of a multiple of this many channels stay aligned for vector loads and matrix cores.
pub(super) const ALIGNMENT: usize = 8;

/// A dot or a convolution of floats with constant weights.
pub(super) struct Layer<'a> {
    module: &'a Module,
    pub op: &'a Op,
    pub input: Value,
    /// Without the broadcast over a dot's batch.
    pub weights: Value,
    /// The axes along which the result and the weights count channels.
    pub axis: usize,
    pub weight_axis: usize,
    pub channels: usize,
}

impl<'a> Layer<'a> {
    pub fn of(module: &'a Module, node: NodeId) -> Outcome<Self> {
        let (op @ (Op::Dot | Op::Convolution { .. }), &[input, weights]) =
            (&module[node].op, &module[node].inputs[..])
        else {
            return Err(Skip::Unrelated);
        };
        let Type { dtype, shape, .. } = module.ty(weights);
        require(dtype.is_float() && dtype.size() > 1, "the weights are integers or quantised")?;
        let (weights, axis, weight_axis) = match op {
            Op::Dot => {
                let (matrix, batch) = (module.before_broadcast(weights), shape.len() - 2);
                let one_matrix = [&vec![Dim::ONE; batch], &shape[batch..]].concat();
                require(module.ty(matrix).shape == one_matrix, "the weights are not one matrix")?;
                (matrix, batch + 1, batch + 1)
            }
            _ => (weights, 1, 0),
        };
        require(module.is_constant(weights), "the weights vary")?;
        require(module.ty(weights).elements() != 0, "there are no weights")?;
        let channels = shape[weight_axis].bounds().0 as usize;
        Ok(Self { module, op, input, weights, axis, weight_axis, channels })
    }

    pub fn weight_shape(&self) -> &'a [Dim] {
        &self.module.ty(self.weights).shape
    }

    pub fn weights(&self) -> Outcome<Tensor> {
        self.module.constant(self.weights).ok_or(Skip::Guard("the weights do not fit in memory"))
    }

    /// Each channel's number, if an operand of the result's shape is constant within channels.
    pub fn per_channel(&self, operand: Value) -> Option<Vec<f64>> {
        let source = self.module.before_broadcast(operand);
        let shape = &self.module.ty(source).shape;
        (0..shape.len()).all(|axis| axis == self.axis || shape[axis] == 1).then_some(())?;
        let numbers = self.module.constant(source)?;
        Some(
            (0..self.channels)
                .map(|channel| numbers.get(channel % numbers.len()).to_f64())
                .collect(),
        )
    }

    /// Builds the layer over other weights, and adds a bias for each channel if there is one.
    pub fn build(
        &self,
        b: &Builder,
        input: Value,
        weights: Tensor,
        bias: Option<Vec<f64>>,
    ) -> Result<Value> {
        let weights = b.literal(weights)?;
        let product = match self.op {
            Op::Dot => b.matmul(input, weights)?,
            op => b.instruction(op.clone(), &[input, weights])?,
        };
        bias.map_or(Ok(product), |bias| self.add_bias(b, product, bias))
    }

    pub fn add_bias(&self, b: &Builder, product: Value, bias: Vec<f64>) -> Result<Value> {
        let (dtype, mut shape) = (b.dtype(product), vec![1; b.rank(product)]);
        shape[self.axis] = bias.len();
        let bytes = bias.into_iter().flat_map(|x| Scalar::from_f64(dtype, x).bytes().to_vec());
        b.add(product, b.literal(Tensor::from_bytes(dtype, &shape, &bytes.collect::<Vec<_>>())?))
    }
}
