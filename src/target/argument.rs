//! The tensors that go into a run and come out of it.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use super::Room;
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

/// A row-major tensor at the start of a device allocation. Clones share the memory.
///
/// It is dense, unless it is a cache with [spare room](Self::room).
#[derive(Clone)]
pub struct DeviceTensor {
    dtype: DType,
    shape: Arc<[usize]>,
    memory: Arc<dyn DeviceMemory>,
    room: Option<Arc<Room>>,
}

impl DeviceTensor {
    pub fn new(dtype: DType, shape: &[usize], memory: Arc<dyn DeviceMemory>) -> Result<Self> {
        let capacity = memory.capacity();
        match dtype.bytes_for(shape) {
            Some(bytes) if bytes <= capacity => {
                Ok(Self { dtype, shape: shape.into(), memory, room: None })
            }
            _ => Err(Error::invalid_input(format!(
                "a {dtype} tensor of shape {shape:?} does not fit in {capacity} bytes"
            ))),
        }
    }

    /// The first `length` positions of a dense tensor along `axis`, with the rest as spare room.
    pub(crate) fn with_room(self, axis: usize, length: usize) -> Self {
        let shape = self.shape_with(axis, length);
        Self { room: Some(Room::new(axis, self.shape[axis], &shape).into()), shape, ..self }
    }

    /// The tensor and some of its spare room, if that is free.
    pub(crate) fn extended(&self, length: usize) -> Option<Self> {
        let room = self.room.as_ref()?;
        let shape = self.shape_with(room.axis, length);
        room.claim(self.shape[room.axis], &shape).then(|| Self { shape, ..self.clone() })
    }

    fn shape_with(&self, axis: usize, length: usize) -> Arc<[usize]> {
        let sizes = self.shape.iter().enumerate();
        sizes.map(|(at, &size)| if at == axis { length } else { size }).collect()
    }

    /// For a cache that a run has left on the device: its memory is laid out as if one axis were longer.
    pub fn room(&self) -> Option<&Room> {
        self.room.as_deref()
    }

    /// The bytes of each unbroken stretch of elements, and those from its start to the next one's.
    pub(crate) fn stretch_and_pitch(&self) -> [usize; 2] {
        let Some(room) = &self.room else { return [self.bytes(); 2] };
        let position = self.shape[room.axis + 1..].iter().product::<usize>() * self.dtype.size();
        [self.shape[room.axis] * position, room.capacity * position]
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
        let [stretch, pitch] = self.stretch_and_pitch();
        if stretch == pitch || self.bytes() == 0 {
            return self.memory.read(tensor.bytes_mut()).map(|()| tensor);
        }
        let mut whole = Tensor::zeros(DType::U8, &[self.bytes() / stretch, pitch])?;
        self.memory.read(whole.bytes_mut())?;
        let stretches = tensor.bytes_mut().chunks_mut(stretch).zip(whole.bytes().chunks(pitch));
        stretches.for_each(|(to, from)| to.copy_from_slice(&from[..stretch]));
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

    /// Copies a host tensor that is [borrowed](Tensor::viewing).
    pub fn into_owned(self) -> Self {
        match self {
            Self::Host(tensor) => tensor.into_owned().into(),
            on_device => on_device,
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
