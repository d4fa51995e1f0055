//! Device memory, and host memory that the device can copy without the host's help.

use std::ffi::c_uint;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{env, ptr, slice};

use super::Device;
use crate::{DType, Error, ErrorKind, Result, Tensor};

/// Lets kernels reach pinned memory. On AMD it also makes it coherent, so that an event's end is
/// enough for the host to see what the device wrote.
pub(super) const HOST_MAPPED: c_uint = 2;

/// An address in a device's memory.
pub type DeviceAddress = u64;

/// Device memory, aligned to 256 bytes. Dropping it waits for the work queued on the device.
#[derive(Debug)]
pub struct DeviceBuffer {
    device: Device,
    address: DeviceAddress,
    bytes: usize,
}

/// How much of one device's memory this process holds, and may hold.
pub(super) struct Budget {
    held: AtomicUsize,
    limit: AtomicUsize,
}

impl Budget {
    const VARIABLE: &str = "HIPWRIGHT_DEVICE_MEMORY_MB";

    pub fn from_environment() -> Result<Self> {
        let text = env::var(Self::VARIABLE).ok().filter(|text| !text.is_empty());
        let megabytes = text.map_or(Ok(usize::MAX), |text| {
            let message = format!("{} is `{text}`, not a number of MiB", Self::VARIABLE);
            text.parse::<usize>().map_err(|_| Error::invalid_input(message))
        })?;
        Ok(Self { held: 0.into(), limit: megabytes.saturating_mul(1 << 20).into() })
    }

    fn take(&self, bytes: usize) -> Result<()> {
        let limit = self.limit.load(Relaxed);
        let within = |held: usize| held.checked_add(bytes).filter(|&total| total <= limit);
        self.held.fetch_update(Relaxed, Relaxed, within).map(drop).map_err(|held| {
            let message = format!(
                "{bytes} more bytes of device memory, with {held} in use, pass the cap of {limit}"
            );
            Error::new(ErrorKind::OutOfMemory, message)
                .help(format!("raise the cap ({}), or use smaller inputs", Self::VARIABLE))
        })
    }

    fn give_back(&self, bytes: usize) {
        self.held.fetch_sub(bytes, Relaxed);
    }
}

impl Device {
    /// Caps what all of this process's programs together may allocate on this device.
    pub fn limit_memory(&self, bytes: usize) {
        self.budget().limit.store(bytes, Relaxed);
    }

    /// The bytes that this process's programs and tensors hold on this device.
    pub fn allocated_bytes(&self) -> usize {
        self.budget().held.load(Relaxed)
    }

    /// Allocates uninitialised memory. An empty buffer has an address too.
    pub fn allocate(&self, bytes: usize) -> Result<DeviceBuffer> {
        let mut address = 0;
        let doing = format!("allocating {bytes} bytes");
        self.budget().take(bytes)?;
        // SAFETY: writes one address.
        self.call(&doing, |c| unsafe { (c.allocate)(&mut address, bytes.max(1)) })
            .inspect_err(|_| self.budget().give_back(bytes))?;
        Ok(DeviceBuffer { device: self.clone(), address, bytes })
    }

    /// Allocates zeroed, page-locked host memory.
    pub fn allocate_pinned(&self, bytes: usize) -> Result<PinnedBuffer> {
        let mut start = ptr::null_mut();
        let doing = format!("allocating {bytes} bytes of pinned memory");
        // SAFETY: writes one address.
        self.call(&doing, |c| unsafe {
            (c.allocate_pinned)(&mut start, bytes.max(1), HOST_MAPPED)
        })?;
        // SAFETY: the allocation has at least `bytes` bytes.
        unsafe { start.write_bytes(0, bytes) };
        Ok(PinnedBuffer { device: self.clone(), start, bytes })
    }

    /// A tensor in ordinary memory that is then locked. Unlike the driver's own pinned memory, it
    /// can still be read after a fork.
    pub fn pinned_tensor(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        Tensor::pinned(dtype, shape, |pages| {
            let (start, bytes) = (pages.as_mut_ptr(), pages.len());
            // SAFETY: the tensor drops the lock before it frees the pages.
            self.call("pinning a tensor", |c| unsafe { (c.pin)(start, bytes, 0) })?;
            Ok(Box::new(PageLock { device: self.clone(), start: start.expose_provenance() }))
        })
    }
}

struct PageLock {
    device: Device,
    start: usize,
}

impl Drop for PageLock {
    fn drop(&mut self) {
        // SAFETY: the pages are still allocated, and this lock pinned them.
        self.device.release(|c| unsafe { (c.unpin)(ptr::with_exposed_provenance_mut(self.start)) });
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
        self.device.budget().give_back(self.bytes);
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
