//! Recycles the buffers of one result, so that runs allocate nothing and device addresses repeat.

use std::sync::Arc;

use crate::target::{Argument, Backend, DeviceTensor};
use crate::{DType, Error, ErrorKind, Result, Tensor};

/// Enough for a caller who holds one or two results while asking for the next.
const KEPT: usize = 3;
/// Pinning a result costs as much as it saves in about this many runs.
const REUSES_BEFORE_PINNING: usize = 8;
const LEAST_PINNED_BYTES: usize = 64 << 10;

/// Buffers that were handed out. One is reused only when nobody else holds it.
#[derive(Default)]
pub(super) struct Pool {
    lent: Vec<Argument>,
    /// Of host tensors, since one was last allocated.
    reuses: usize,
}

impl Pool {
    fn take_free(&mut self) -> Option<Argument> {
        let free = self.lent.iter().rposition(|buffer| match buffer {
            Argument::Host(tensor) => !tensor.is_shared(),
            Argument::Device(tensor) => Arc::strong_count(tensor.memory()) == 1,
        });
        Some(self.lent.remove(free?))
    }

    pub fn host(&mut self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        match self.take_free() {
            Some(Argument::Host(old)) if (old.dtype(), old.shape()) == (dtype, shape) => {
                self.reuses += 1;
                Ok(old)
            }
            _ => {
                self.reuses = 0;
                Tensor::zeros(dtype, shape)
            }
        }
    }

    /// For a copy from the device. Once runs have settled, each buffer has one chance to be pinned.
    pub fn destination(&mut self, backend: &dyn Backend, from: &DeviceTensor) -> Result<Tensor> {
        let tensor = self.host(from.dtype(), from.shape())?;
        let is_due = (REUSES_BEFORE_PINNING..REUSES_BEFORE_PINNING + KEPT).contains(&self.reuses)
            && tensor.bytes().len() >= LEAST_PINNED_BYTES
            && !tensor.is_pinned();
        let pinned = is_due.then(|| backend.pinned_tensor(from.dtype(), from.shape()));
        Ok(pinned.flatten().unwrap_or(tensor))
    }

    pub fn device(
        &mut self,
        backend: &dyn Backend,
        dtype: DType,
        shape: &[usize],
    ) -> Result<DeviceTensor> {
        let bytes = dtype.bytes_for(shape).ok_or_else(|| {
            Error::new(ErrorKind::OutOfMemory, format!("the shape {shape:?} is too large"))
        })?;
        let memory = match self.take_free() {
            Some(Argument::Device(old)) if (old.dtype(), old.shape()) == (dtype, shape) => {
                return Ok(old);
            }
            Some(Argument::Device(old)) if bytes <= old.memory().capacity() => old.memory().clone(),
            Some(Argument::Device(old)) => {
                // A result that grows a little in each run, as a cache of keys does, gets headroom.
                let roomy = old.memory().capacity() + old.memory().capacity() / 4;
                drop(old);
                backend.allocate(bytes.max(roomy))?
            }
            _ => backend.allocate(bytes)?,
        };
        DeviceTensor::new(dtype, shape, memory)
    }

    /// Remembers a buffer that is being handed out.
    pub fn lend(&mut self, buffer: Argument) -> Argument {
        if self.lent.len() == KEPT {
            self.lent.remove(0);
        }
        self.lent.push(buffer.clone());
        buffer
    }
}
