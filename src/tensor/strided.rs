//! Tensors from memory in any layout.

use super::{DType, Tensor};
use crate::{Error, Result};

/// The strides, in elements, of a row-major tensor.
pub fn dense_strides(shape: &[usize]) -> Vec<usize> {
    let stride =
        |axis: usize| shape[axis + 1..].iter().fold(1, |all, &it| usize::saturating_mul(all, it));
    (0..shape.len()).map(stride).collect()
}

/// The bytes from a strided tensor's first element to the end of its last, unless they overflow.
pub fn strided_bytes(dtype: DType, shape: &[usize], strides: &[usize]) -> Option<usize> {
    if shape.contains(&0) {
        return Some(0);
    }
    let mut axes = shape.iter().zip(strides);
    let span = axes.try_fold(1_usize, |span, (length, &stride)| {
        span.checked_add((length - 1).checked_mul(stride)?)
    });
    span?.checked_mul(dtype.size())
}

impl Tensor {
    /// Copies elements that lie `strides` apart. Any byte but zero is a true boolean.
    pub fn from_strided(
        dtype: DType,
        shape: &[usize],
        strides: &[usize],
        bytes: &[u8],
    ) -> Result<Self> {
        let needed = strided_bytes(dtype, shape, strides).filter(|_| strides.len() == shape.len());
        let Some(bytes) = needed.and_then(|needed| bytes.get(..needed)) else {
            return Err(Error::invalid_input(format!(
                "{} bytes do not hold a {dtype} tensor of shape {shape:?} with strides {strides:?}",
                bytes.len()
            )));
        };
        let (mut tensor, size) = (Self::zeros(dtype, shape)?, dtype.size());
        if strides == dense_strides(shape) {
            tensor.bytes_mut().copy_from_slice(bytes);
        } else {
            for (position, element) in tensor.bytes_mut().chunks_exact_mut(size).enumerate() {
                let offset = strided_offset(shape, strides, position);
                element.copy_from_slice(&bytes[offset * size..][..size]);
            }
        }
        Ok(tensor.with_plain_booleans())
    }

    pub(super) fn with_plain_booleans(mut self) -> Self {
        if self.dtype == DType::Bool {
            self.bytes_mut().iter_mut().for_each(|byte| *byte = (*byte).min(1));
        }
        self
    }
}

/// Where the element at a row-major position lies, in elements. The position must exist.
pub fn strided_offset(shape: &[usize], strides: &[usize], position: usize) -> usize {
    let (mut rest, mut offset) = (position, 0);
    for (length, stride) in shape.iter().zip(strides).rev() {
        offset += rest % length * stride;
        rest /= length;
    }
    offset
}
