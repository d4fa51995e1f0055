//! Recycles the buffers of one result, so that runs allocate nothing and device addresses repeat.

use std::sync::Arc;

use crate::target::{Argument, Backend, DeviceTensor};
use crate::tensor::Recycler;
use crate::{DType, Error, ErrorKind, Result, Tensor};

const KEPT: usize = Recycler::KEPT;
/// Pinning a result costs as much as it saves in about this many runs.
const REUSES_BEFORE_PINNING: usize = 8;
const LEAST_PINNED_BYTES: usize = 64 << 10;

/// Buffers that were handed out. One is reused only when nobody else holds it.
#[derive(Default)]
pub(super) struct Pool {
    on_host: Recycler,
    on_device: Vec<DeviceTensor>,
}

impl Pool {
    fn take_free(&mut self) -> Option<DeviceTensor> {
        let free = self.on_device.iter().rposition(|it| Arc::strong_count(it.memory()) == 1);
        Some(self.on_device.remove(free?))
    }

    pub fn host(&mut self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        self.on_host.take(dtype, shape)
    }

    /// For a copy from the device. Once runs have settled, each buffer has one chance to be pinned.
    pub fn destination(&mut self, backend: &dyn Backend, from: &DeviceTensor) -> Result<Tensor> {
        let tensor = self.host(from.dtype(), from.shape())?;
        let is_due = (REUSES_BEFORE_PINNING..REUSES_BEFORE_PINNING + KEPT)
            .contains(&self.on_host.repeats)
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
            Some(old) if (old.dtype(), old.shape()) == (dtype, shape) => return Ok(old),
            Some(old) if bytes <= old.memory().capacity() => old.memory().clone(),
            Some(old) => {
                // A result that grows a little in each run, as a cache of keys does, gets headroom.
                let roomy = old.memory().capacity() + old.memory().capacity() / 4;
                drop(old);
                backend.allocate(bytes.max(roomy))?
            }
            None => backend.allocate(bytes)?,
        };
        DeviceTensor::new(dtype, shape, memory)
    }

    /// Remembers a buffer that is being handed out.
    pub fn lend(&mut self, mut buffer: Argument) -> Argument {
        match &mut buffer {
            Argument::Host(tensor) => self.on_host.lend(tensor),
            Argument::Device(tensor) => {
                if self.on_device.len() == KEPT {
                    self.on_device.remove(0);
                }
                self.on_device.push(tensor.clone());
            }
        }
        buffer
    }
}
