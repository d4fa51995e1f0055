//! Device memory, and host memory that the device can copy without the host's help.

use std::ops::{Deref, DerefMut};
use std::{ptr, slice};

use super::Device;
use crate::Result;

/// An address in a device's memory.
pub type DeviceAddress = u64;

/// Device memory, aligned to 256 bytes. Dropping it waits for the work queued on the device.
#[derive(Debug)]
pub struct DeviceBuffer {
    device: Device,
    address: DeviceAddress,
    bytes: usize,
}

impl Device {
    /// Allocates uninitialised memory. An empty buffer has an address too.
    pub fn allocate(&self, bytes: usize) -> Result<DeviceBuffer> {
        let mut address = 0;
        let doing = format!("allocating {bytes} bytes");
        // SAFETY: writes one address.
        self.call(&doing, |c| unsafe { (c.allocate)(&mut address, bytes.max(1)) })?;
        Ok(DeviceBuffer { device: self.clone(), address, bytes })
    }

    /// Allocates zeroed, page-locked host memory.
    pub fn allocate_pinned(&self, bytes: usize) -> Result<PinnedBuffer> {
        let mut start = ptr::null_mut();
        let doing = format!("allocating {bytes} bytes of pinned memory");
        // SAFETY: writes one address.
        self.call(&doing, |c| unsafe { (c.allocate_pinned)(&mut start, bytes.max(1), 0) })?;
        // SAFETY: the allocation has at least `bytes` bytes.
        unsafe { start.write_bytes(0, bytes) };
        Ok(PinnedBuffer { device: self.clone(), start, bytes })
    }
}

impl DeviceBuffer {
    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn address(&self) -> DeviceAddress {
        self.address
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        // SAFETY: we own the allocation.
        self.device.release(|c| unsafe { (c.free)(self.address) });
    }
}

/// Page-locked host memory, read and written as a byte slice.
#[derive(Debug)]
pub struct PinnedBuffer {
    device: Device,
    start: *mut u8,
    bytes: usize,
}

// SAFETY: the buffer owns its bytes, as a `Vec` does.
unsafe impl Send for PinnedBuffer {}
// SAFETY: as for `Send`.
unsafe impl Sync for PinnedBuffer {}

impl PinnedBuffer {
    /// The address at which kernels reach these bytes: with unified addressing, the host's own.
    pub fn address(&self) -> DeviceAddress {
        self.start as DeviceAddress
    }
}

impl Deref for PinnedBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are ours and initialised.
        unsafe { slice::from_raw_parts(self.start, self.bytes) }
    }
}

impl DerefMut for PinnedBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the bytes are ours and initialised.
        unsafe { slice::from_raw_parts_mut(self.start, self.bytes) }
    }
}

impl Drop for PinnedBuffer {
    fn drop(&mut self) {
        // SAFETY: we own the allocation.
        self.device.release(|c| unsafe { (c.free_pinned)(self.start) });
    }
}
