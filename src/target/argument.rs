//! The tensors that go into a run and come out of it.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use crate::{DType, Error, Result, Tensor};

/// An allocation on a device, freed when dropped.
pub trait DeviceMemory: Any + Send + Sync {
    /// A pointer on `gpu`. On `wgpu`, which has none, a number that no other allocation has.
    fn address(&self) -> u64;
    /// The size in bytes.
    fn capacity(&self) -> usize;
    /// Copies the first `to.len()` bytes to the host, and waits for the copy.
    fn read(&self, to: &mut [u8]) -> Result<()>;
    /// Overwrites the first `from.len()` bytes, and waits for the copy.
    fn write(&self, from: &[u8]) -> Result<()>;
}

/// Refuses a copy that is longer than the memory.
pub(super) fn require_room(memory: &dyn DeviceMemory, bytes: usize) -> Result<()> {
    match memory.capacity() {
        capacity if bytes <= capacity => Ok(()),
        capacity => Err(Error::invalid_input(format!(
            "cannot copy {bytes} bytes of a buffer of {capacity}"
        ))),
    }
}

/// A `hipStream_t` or a `CUstream`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NativeStream(usize);

impl NativeStream {
    /// # Safety
    /// `handle` is a stream of the GPU that it is used with, and is not destroyed while in use.
    pub unsafe fn new(handle: usize) -> Self {
        Self(handle)
    }

    pub fn handle(self) -> usize {
        self.0
    }
}

/// A dense row-major tensor at the start of a device allocation. Clones share the memory.
#[derive(Clone)]
pub struct DeviceTensor {
    dtype: DType,
    shape: Arc<[usize]>,
    memory: Arc<dyn DeviceMemory>,
}

impl DeviceTensor {
    pub fn new(dtype: DType, shape: &[usize], memory: Arc<dyn DeviceMemory>) -> Result<Self> {
        let capacity = memory.capacity();
        match dtype.bytes_for(shape) {
            Some(bytes) if bytes <= capacity => Ok(Self { dtype, shape: shape.into(), memory }),
            _ => Err(Error::invalid_input(format!(
                "a {dtype} tensor of shape {shape:?} does not fit in {capacity} bytes"
            ))),
        }
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn address(&self) -> u64 {
        self.memory.address()
    }

    /// The size of the elements, which may be less than the allocation's.
    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }

    pub fn memory(&self) -> &Arc<dyn DeviceMemory> {
        &self.memory
    }

    /// Copies the elements to the host. The run that writes them must have been waited for.
    pub fn download(&self) -> Result<Tensor> {
        let mut tensor = Tensor::zeros(self.dtype, &self.shape)?;
        self.memory.read(tensor.bytes_mut())?;
        Ok(tensor)
    }
}

impl fmt::Debug for DeviceTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?} at device address {:#x}", self.dtype, self.shape, self.address())
    }
}

/// A parameter's value or a result.
#[derive(Clone, Debug)]
pub enum Argument {
    Host(Tensor),
    Device(DeviceTensor),
}

impl Argument {
    pub fn dtype(&self) -> DType {
        match self {
            Self::Host(tensor) => tensor.dtype(),
            Self::Device(tensor) => tensor.dtype(),
        }
    }

    pub fn shape(&self) -> &[usize] {
        match self {
            Self::Host(tensor) => tensor.shape(),
            Self::Device(tensor) => tensor.shape(),
        }
    }

    pub fn is_on_device(&self) -> bool {
        matches!(self, Self::Device(_))
    }

    /// The elements in host memory, downloaded if they are not there.
    pub fn to_host(&self) -> Result<Tensor> {
        match self {
            Self::Host(tensor) => Ok(tensor.clone()),
            Self::Device(tensor) => tensor.download(),
        }
    }

    pub fn as_host(&self) -> Result<&Tensor> {
        match self {
            Self::Host(tensor) => Ok(tensor),
            Self::Device(_) => Err(misplaced("host", "device")),
        }
    }

    pub fn as_host_mut(&mut self) -> Result<&mut Tensor> {
        match self {
            Self::Host(tensor) => Ok(tensor),
            Self::Device(_) => Err(misplaced("host", "device")),
        }
    }

    pub fn as_device(&self) -> Result<&DeviceTensor> {
        match self {
            Self::Host(_) => Err(misplaced("device", "host")),
            Self::Device(tensor) => Ok(tensor),
        }
    }
}

fn misplaced(expected: &str, found: &str) -> Error {
    Error::invalid_input(format!("expected a {expected} buffer, found a {found} buffer"))
}

impl From<Tensor> for Argument {
    fn from(tensor: Tensor) -> Self {
        Self::Host(tensor)
    }
}

impl From<DeviceTensor> for Argument {
    fn from(tensor: DeviceTensor) -> Self {
        Self::Device(tensor)
    }
}
