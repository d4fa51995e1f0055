//! The memory behind a device tensor.

use std::any::Any;
use std::sync::atomic::{AtomicU64, Ordering};

use super::device::Device;
use crate::target::argument::require_room;
use crate::target::{DeviceMemory, DeviceTensor};
use crate::{Error, Result};

pub struct Allocation {
    device: &'static Device,
    buffer: wgpu::Buffer,
    bytes: usize,
    number: u64,
}

impl Allocation {
    pub fn new(device: &'static Device, bytes: usize) -> Result<Self> {
        static ALLOCATIONS: AtomicU64 = AtomicU64::new(1);
        let number = ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        Ok(Self { device, buffer: device.allocate(bytes)?, bytes, number })
    }
}

/// The buffer of a tensor, which must be on this device.
pub fn buffer_of<'t>(tensor: &'t DeviceTensor, device: &Device) -> Result<&'t wgpu::Buffer> {
    let memory: &dyn Any = &**tensor.memory();
    let own = memory.downcast_ref::<Allocation>().filter(|it| std::ptr::eq(it.device, device));
    own.map(|allocation| &allocation.buffer).ok_or_else(|| {
        Error::invalid_input(format!("a device buffer is not on {}", device.facts.name))
            .help("upload the tensor with the program that is to read it")
    })
}

impl DeviceMemory for Allocation {
    fn address(&self) -> u64 {
        self.number
    }

    fn capacity(&self) -> usize {
        self.bytes
    }

    fn read(&self, to: &mut [u8]) -> Result<()> {
        require_room(self, to.len())?;
        self.device.read(&self.buffer, 0, to)
    }

    fn write(&self, from: &[u8]) -> Result<()> {
        require_room(self, from.len())?;
        if from.len() == self.bytes || from.len().is_multiple_of(4) {
            return self.device.write(&self.buffer, from);
        }
        // Copies move whole words, and the rest of the last one has to stay.
        let mut last = [0; 4];
        self.device.read(&self.buffer, from.len() / 4 * 4, &mut last)?;
        self.device.write(&self.buffer, &[from, &last[from.len() % 4..]].concat())
    }
}
