//! Memory and streams that are shared with other users of a GPU, such as PyTorch or a C program.

use std::any::Any;
use std::sync::{Arc, OnceLock};

use super::allocation::{Allocation, queue_copy};
use super::driver::{Device, DeviceAddress, Stream};
use crate::target::{DeviceTensor, NativeStream};
use crate::{DType, Error, Result, Tensor};

/// What kernels need of a buffer's address.
pub const ALIGNMENT: u64 = 16;

/// One GPU's meeting point, which lasts as long as the process.
///
/// Whoever still writes a run's argument or reads an earlier result makes the exchange's stream wait
/// for that work, and each run of a [`crate::session::Session`] waits for this stream.
pub struct Exchange {
    number: usize,
    stream: Arc<Stream>,
}

impl Exchange {
    /// The exchange of the GPU at `number` in [`Device::all`].
    pub fn of(number: usize) -> Result<&'static Self> {
        static ALL: OnceLock<Vec<OnceLock<Exchange>>> = OnceLock::new();
        let (device, count) = (Device::open(number)?, Device::all()?.len());
        let slot = &ALL.get_or_init(|| (0..count).map(|_| OnceLock::new()).collect())[number];
        if let Some(known) = slot.get() {
            return Ok(known);
        }
        let stream = device.stream()?.into();
        Ok(slot.get_or_init(|| Self { number, stream }))
    }

    pub fn number(&self) -> usize {
        self.number
    }

    pub fn device(&self) -> &Device {
        self.stream.device()
    }

    pub fn stream(&self) -> NativeStream {
        self.stream.native()
    }

    /// Holds `later`'s coming work back until what is queued on `earlier` has run.
    pub fn order(&self, earlier: NativeStream, later: NativeStream) -> Result<()> {
        if earlier == later {
            return Ok(());
        }
        let (device, event) = (self.device(), self.device().event()?);
        device.borrow_stream(earlier).record(&event)?;
        device.borrow_stream(later).wait(&event)
    }

    pub fn wait_for(&self, stream: NativeStream) -> Result<()> {
        self.device().borrow_stream(stream).synchronize()
    }

    /// Queues a copy to a dense tensor of the same type and shape.
    pub fn copy(&self, stream: NativeStream, from: &DeviceTensor, to: &DeviceTensor) -> Result<()> {
        queue_copy(&self.device().borrow_stream(stream), from, to)
    }

    /// An uninitialised tensor.
    pub fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<DeviceTensor> {
        let memory = Allocation::new(self.stream.clone(), bytes_for(dtype, shape)?)?;
        DeviceTensor::new(dtype, shape, Arc::new(memory))
    }

    pub fn upload(&self, tensor: &Tensor) -> Result<DeviceTensor> {
        let copy = self.allocate(tensor.dtype(), tensor.shape())?;
        copy.memory().write(tensor.bytes()).map(|()| copy)
    }

    /// A tensor in memory that `owner` keeps alive.
    ///
    /// # Safety
    /// This GPU can reach a dense tensor of that type and shape at `address`, for as long as
    /// `owner` lives and work that uses the tensor is queued.
    pub unsafe fn borrow(
        &self,
        (dtype, shape): (DType, &[usize]),
        address: DeviceAddress,
        owner: Box<dyn Any + Send + Sync>,
    ) -> Result<DeviceTensor> {
        let bytes = bytes_for(dtype, shape)?;
        if address == 0 && bytes > 0 {
            return Err(Error::invalid_input("the buffer's address is null"));
        }
        let memory = Allocation { address, bytes, stream: self.stream.clone(), _owner: owner };
        DeviceTensor::new(dtype, shape, Arc::new(memory))
    }
}

fn bytes_for(dtype: DType, shape: &[usize]) -> Result<usize> {
    let too_large = || Error::invalid_input(format!("the shape {shape:?} is too large"));
    dtype.bytes_for(shape).ok_or_else(too_large)
}
