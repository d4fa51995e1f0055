//! The memory behind a device tensor.

use std::any::Any;
use std::sync::Arc;

use super::driver::{DeviceAddress, Stream};
use crate::Result;
use crate::target::argument::require_room;
use crate::target::{DeviceMemory, DeviceTensor};

/// Device memory that `_owner` frees.
pub(super) struct Allocation {
    pub address: DeviceAddress,
    pub bytes: usize,
    pub stream: Arc<Stream>,
    pub _owner: Box<dyn Any + Send + Sync>,
}

impl Allocation {
    pub fn new(stream: Arc<Stream>, bytes: usize) -> Result<Self> {
        let buffer = stream.device().allocate(bytes)?;
        Ok(Self { address: buffer.address(), bytes, stream, _owner: Box::new(buffer) })
    }
}

impl DeviceMemory for Allocation {
    fn address(&self) -> u64 {
        self.address
    }

    fn capacity(&self) -> usize {
        self.bytes
    }

    fn read(&self, to: &mut [u8]) -> Result<()> {
        require_room(self, to.len())?;
        self.stream.download(to, self.address())
    }

    fn write(&self, from: &[u8]) -> Result<()> {
        require_room(self, from.len())?;
        self.stream.upload(self.address(), from)
    }
}

/// Queues a copy to a dense tensor of the same type and shape.
pub(super) fn queue_copy(stream: &Stream, from: &DeviceTensor, to: &DeviceTensor) -> Result<()> {
    let (bytes, [stretch, pitch]) = (from.bytes().min(to.bytes()), from.stretch_and_pitch());
    (0..bytes).step_by(stretch.max(1)).enumerate().try_for_each(|(number, done)| {
        let (to, from) = (to.address() + done as u64, from.address() + (number * pitch) as u64);
        stream.copy(to, from, stretch.min(bytes - done))
    })
}
