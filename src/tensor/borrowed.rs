//! Tensors in memory that is the caller's, so that a run copies neither arguments nor results.

use std::ptr::NonNull;
use std::slice;
use std::sync::Arc;

use super::block::{Block, Pin};
use super::{DType, Tensor};
use crate::Result;

/// Bytes that are aligned for every element type, and valid for as long as this value lives.
pub(super) struct Borrowed {
    start: NonNull<u8>,
    length: usize,
    _owner: Pin,
}

// SAFETY: `Tensor::over` asks for bytes that any thread may use.
unsafe impl Send for Borrowed {}
// SAFETY: as for `Send`.
unsafe impl Sync for Borrowed {}

impl Borrowed {
    pub fn address(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the type's invariant.
        unsafe { slice::from_raw_parts(self.address(), self.length) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the same, and `Tensor::over` says who may write.
        unsafe { slice::from_raw_parts_mut(self.address(), self.length) }
    }
}

impl Tensor {
    /// A tensor whose elements start at `start`, unless that is null or not aligned to 8 bytes. It
    /// keeps `owner` until its last clone has gone.
    ///
    /// # Safety
    /// Until then the elements exist and nothing else writes them. If they are written through the
    /// tensor, they are writable, and nothing else reads them meanwhile.
    pub unsafe fn over(dtype: DType, shape: &[usize], start: *mut u8, owner: Pin) -> Option<Self> {
        let start = NonNull::new(start).filter(|start| start.cast::<u64>().is_aligned())?;
        let memory = Borrowed { start, length: dtype.bytes_for(shape)?, _owner: owner };
        let block = Arc::new(Block::borrowing(memory));
        Some(Self { dtype, narrow: None, shape: shape.to_vec(), block })
    }

    /// As [`Self::from_bytes`], without the copy where it can. Any byte but zero is a true boolean.
    ///
    /// # Safety
    /// `bytes` stay as they are until the last clone has dropped `owner`, and the tensor is only read.
    pub unsafe fn viewing(dtype: DType, shape: &[usize], bytes: &[u8], owner: Pin) -> Result<Self> {
        let is_canonical = dtype != DType::Bool || bytes.iter().fold(0, |all, it| all | it) <= 1;
        if is_canonical
            && dtype.bytes_for(shape) == Some(bytes.len())
            // SAFETY: passed on to the caller.
            && let Some(view) = unsafe { Self::over(dtype, shape, bytes.as_ptr().cast_mut(), owner) }
        {
            return Ok(view);
        }
        Self::from_bytes(dtype, shape, bytes).map(Self::with_plain_booleans)
    }

    /// Asks for huge pages under a large tensor that is about to be written.
    pub fn in_huge_pages(self) -> Self {
        #[cfg(target_os = "linux")]
        super::block::prefer_huge_pages(self.bytes());
        self
    }

    /// The tensor in memory of its own.
    pub fn into_owned(mut self) -> Self {
        if self.block.is_borrowed() {
            self.block = Arc::new(Block::clone(&self.block));
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn view(dtype: DType, bytes: &[u8]) -> Tensor {
        let shape = [bytes.len() / dtype.size()];
        // SAFETY: each test keeps its bytes for longer than the tensors.
        unsafe { Tensor::viewing(dtype, &shape, bytes, Box::new(())) }.unwrap()
    }

    #[test]
    fn only_aligned_bytes_that_need_no_change_are_shared() {
        let words = [0x0100_0001_0100_0001_u64, 0x0700];
        let bytes: &[u8] = bytemuck::cast_slice(&words);
        let shares = |tensor: &Tensor| bytes.as_ptr_range().contains(&tensor.bytes().as_ptr());
        assert!(shares(&view(DType::F32, bytes)) && shares(&view(DType::Bool, &bytes[..8])));

        let (shifted, owned) = (view(DType::F32, &bytes[4..]), view(DType::U8, bytes).into_owned());
        assert!(!shares(&shifted) && shifted.bytes() == &bytes[4..]);
        assert!(!shares(&owned) && owned.bytes() == bytes);
        assert_eq!(view(DType::Bool, &bytes[8..12]).bytes(), [0, 1, 0, 0]);
    }
}
