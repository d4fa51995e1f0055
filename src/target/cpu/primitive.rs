//! The primitives that do not fuse (scan, scatter, sort), through the reference target.

use super::memory::Frame;
use super::step::Binder;
use crate::ir::{Op, Sizes};
use crate::plan::{self, BufferId};
use crate::target::reference;
use crate::{DType, Result, Tensor};

pub struct Primitive {
    op: Op,
    sizes: Sizes,
    inputs: Vec<(BufferId, DType, Vec<usize>)>,
    outputs: Vec<BufferId>,
}

impl Primitive {
    pub fn new(primitive: &plan::Primitive, binder: &Binder) -> Result<Self> {
        let inputs = primitive.inputs.iter().map(|input| {
            let shape = input.shape.iter().map(|size| size.evaluate_extent(binder.sizes));
            Ok((
                input.buffer,
                binder.plan.buffers[input.buffer].dtype,
                shape.collect::<Result<_>>()?,
            ))
        });
        Ok(Self {
            op: primitive.op.clone(),
            sizes: binder.sizes.clone(),
            inputs: inputs.collect::<Result<_>>()?,
            outputs: primitive.outputs.iter().map(|output| output.buffer).collect(),
        })
    }

    /// # Safety
    /// As [`Frame`] says.
    pub unsafe fn run(&self, frame: &Frame) -> Result<()> {
        let inputs = self.inputs.iter().map(|(buffer, dtype, shape)| {
            let length = shape.iter().product::<usize>() * dtype.size();
            // SAFETY: the tensor fills its buffer.
            Tensor::from_bytes(*dtype, shape, unsafe {
                std::slice::from_raw_parts(frame.buffers[*buffer].0, length)
            })
        });
        let results =
            reference::evaluate(&self.op, &inputs.collect::<Result<Vec<_>>>()?, &self.sizes)?;
        for (result, &buffer) in results.iter().zip(&self.outputs) {
            // SAFETY: as above.
            unsafe {
                frame.buffers[buffer]
                    .0
                    .copy_from_nonoverlapping(result.bytes().as_ptr(), result.bytes().len())
            };
        }
        Ok(())
    }
}
