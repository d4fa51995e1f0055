//! Tensors in host memory.

mod block;
mod borrowed;
mod dtype;
mod float8;
pub mod msgpack;
mod narrow;
pub mod npy;
mod pages;
mod recycler;
mod scalar;
mod strided;

use std::fmt;
use std::sync::Arc;

use block::{Block, Pin};
pub use dtype::{Bool, DType, Element};
pub use float8::Float8;
pub use half::{bf16, f16};
pub use narrow::{Minifloat, Narrow};
use ndarray::{ArrayBase, ArrayViewD, Data, Dimension};
pub(crate) use pages::Pages;
pub(crate) use recycler::Recycler;
pub use scalar::Scalar;
pub use strided::{dense_strides, strided_bytes, strided_offset};

use crate::{Error, ErrorKind, Result};

/// A dense row-major tensor in host memory. Clones and reshapes share the elements.
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    narrow: Option<Narrow>,
    shape: Vec<usize>,
    block: Arc<Block>,
}

impl Tensor {
    /// A tensor of zeros, or an error if it does not fit in memory.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self> {
        Self::allocated(dtype, shape, Block::zeroed)
    }

    /// As [`Self::zeros`], for a weight that is about to be read into it.
    pub(crate) fn for_weights(dtype: DType, shape: &[usize]) -> Result<Self> {
        Self::allocated(dtype, shape, Block::for_weights)
    }

    /// Zeros in pages of their own, which `pin` locks for a device. Its result is dropped first.
    pub(crate) fn pinned(
        dtype: DType,
        shape: &[usize],
        pin: impl FnOnce(&mut [u8]) -> Result<Pin>,
    ) -> Result<Self> {
        let mut tensor = Self::allocated(dtype, shape, Block::in_pages)?;
        let block = Arc::make_mut(&mut tensor.block);
        block.pin = Some(pin(block.bytes_mut())?);
        Ok(tensor)
    }

    fn allocated(
        dtype: DType,
        shape: &[usize],
        block: impl FnOnce(usize) -> Option<Block>,
    ) -> Result<Self> {
        let block = dtype.bytes_for(shape).and_then(block).ok_or_else(|| {
            let message = format!("a {dtype} tensor of shape {shape:?} does not fit in memory");
            Error::new(ErrorKind::OutOfMemory, message)
        })?;
        Ok(Self { dtype, narrow: None, shape: shape.to_vec(), block: Arc::new(block) })
    }

    /// Copies little-endian elements.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self> {
        let needed = dtype.bytes_for(shape);
        if needed != Some(bytes.len()) {
            let found = bytes.len();
            let message =
                format!("{found} bytes of data do not fill a {dtype} tensor of shape {shape:?}");
            return Err(Error::invalid_input(message));
        }
        let mut tensor = Self::zeros(dtype, shape)?;
        tensor.bytes_mut().copy_from_slice(bytes);
        Ok(tensor)
    }

    pub fn from_slice<T: Element>(shape: &[usize], elements: &[T]) -> Result<Self> {
        Self::from_bytes(T::DTYPE, shape, bytemuck::cast_slice(elements))
    }

    /// A tensor whose element at each row-major position is `element(position)`.
    pub fn from_fn<T: Element>(
        shape: &[usize],
        mut element: impl FnMut(usize) -> T,
    ) -> Result<Self> {
        let mut tensor = Self::zeros(T::DTYPE, shape)?;
        let slots = bytemuck::cast_slice_mut::<u8, T>(tensor.bytes_mut());
        slots.iter_mut().enumerate().for_each(|(position, slot)| *slot = element(position));
        Ok(tensor)
    }

    /// Copies an array of any layout.
    pub fn from_array<T: Element>(
        array: &ArrayBase<impl Data<Elem = T>, impl Dimension>,
    ) -> Result<Self> {
        match array.as_slice() {
            Some(elements) => Self::from_slice(array.shape(), elements),
            None => {
                let mut elements = array.iter().copied();
                Self::from_fn(array.shape(), |_| elements.next().unwrap_or_default())
            }
        }
    }

    /// A tensor of rank 0.
    pub fn scalar(value: Scalar) -> Self {
        Self {
            dtype: value.dtype(),
            narrow: None,
            shape: Vec::new(),
            block: Arc::new(Block::of_word(value.bits())),
        }
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The narrower format that the bytes hold, if any. Only files and comparisons look at it.
    pub fn narrow(&self) -> Option<Narrow> {
        self.narrow
    }

    /// Marks the format of the bytes. One that is not stored in this element type is ignored.
    pub fn with_narrow(self, narrow: Option<Narrow>) -> Self {
        Self { narrow: narrow.filter(|narrow| narrow.storage() == self.dtype), ..self }
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether another tensor holds the same elements, so that writing would copy them first.
    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.block) > 1
    }

    /// Whether a GPU can copy to the elements without the host's help.
    pub fn is_pinned(&self) -> bool {
        self.block.pin.is_some()
    }

    pub fn bytes(&self) -> &[u8] {
        &self.block.bytes()[..self.len() * self.dtype.size()]
    }

    /// The bytes for writing; they are copied first if a clone shares them.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let length = self.len() * self.dtype.size();
        &mut Arc::make_mut(&mut self.block).bytes_mut()[..length]
    }

    /// Frees what it can of some bytes that will not be read again, unless a clone shares them.
    pub(crate) fn discard(&mut self, bytes: std::ops::Range<usize>) {
        if let Some(block) = Arc::get_mut(&mut self.block) {
            block.discard(bytes);
        }
    }

    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.require::<T>()?;
        Ok(bytemuck::cast_slice(self.bytes()))
    }

    pub fn as_slice_mut<T: Element>(&mut self) -> Result<&mut [T]> {
        self.require::<T>()?;
        Ok(bytemuck::cast_slice_mut(self.bytes_mut()))
    }

    pub fn view<T: Element>(&self) -> Result<ArrayViewD<'_, T>> {
        ArrayViewD::from_shape(self.shape(), self.as_slice()?)
            .map_err(|cause| Error::invalid_input(cause.to_string()))
    }

    /// The element at a row-major position, which must be in range.
    pub fn get(&self, position: usize) -> Scalar {
        Scalar::from_bytes(self.dtype, &self.bytes()[position * self.dtype.size()..])
    }

    /// The elements in row-major order.
    pub fn scalars(&self) -> impl ExactSizeIterator<Item = Scalar> + '_ {
        self.bytes()
            .chunks_exact(self.dtype.size())
            .map(|bytes| Scalar::from_bytes(self.dtype, bytes))
    }

    /// The same bytes under another type and shape.
    pub fn reinterpret(&self, dtype: DType, shape: &[usize]) -> Result<Self> {
        let bytes = dtype.bytes_for(shape);
        if bytes != Some(self.bytes().len()) {
            return Err(Error::invalid_input(format!("cannot view {self:?} as {dtype} {shape:?}")));
        }
        let narrow = self.narrow.filter(|_| dtype == self.dtype);
        Ok(Self { dtype, narrow, shape: shape.to_vec(), block: self.block.clone() })
    }

    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        self.reinterpret(self.dtype, shape)
    }

    fn require<T: Element>(&self) -> Result<()> {
        match self.dtype == T::DTYPE {
            true => Ok(()),
            false => Err(Error::invalid_input(format!(
                "the tensor holds {}, not {}",
                self.dtype,
                T::DTYPE
            ))),
        }
    }
}

/// Equality is by bits.
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        (self.dtype, &self.shape) == (other.dtype, &other.shape)
            && (Arc::ptr_eq(&self.block, &other.block) || self.bytes() == other.bytes())
    }
}

impl Eq for Tensor {}

/// Only the ends are hashed, so that hashing weights stays cheap.
impl std::hash::Hash for Tensor {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        let bytes = self.bytes();
        let end = bytes.len().min(256);
        (self.dtype, &self.shape, &bytes[..end], &bytes[bytes.len() - end..]).hash(state);
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype, self.shape)?;
        if self.len() <= 10 {
            let elements: Vec<_> = self.scalars().map(|element| element.to_string()).collect();
            write!(f, " {{{}}}", elements.join(", "))?;
        }
        Ok(())
    }
}
