//! Uses the memory of a host tensor again once its holders have let go. Fresh memory costs a fault
//! for each page, which takes several times as long as writing it.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use super::{Block, DType, Tensor};
use crate::Result;

/// The tensors that were handed out for one result.
#[derive(Default)]
pub(crate) struct Recycler {
    lent: Vec<Loan>,
    /// How many tensors in a row have had the memory and the shape of an earlier one.
    pub repeats: usize,
}

/// Holds a tensor's memory without reading it, and is counted apart from its other holders.
struct Loan(Tensor);

impl Drop for Loan {
    fn drop(&mut self) {
        self.0.block.is_lent.store(false, Ordering::SeqCst);
    }
}

impl Recycler {
    /// Enough for a caller who holds one or two tensors while asking for the next.
    pub const KEPT: usize = 3;

    /// A tensor that nobody else holds, with any contents.
    pub fn take(&mut self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let free = self.lent.iter().rposition(|loan| !loan.0.is_shared());
        let repeats = std::mem::take(&mut self.repeats);
        let (Some(free), Some(bytes)) = (free, dtype.bytes_for(shape)) else {
            return Tensor::zeros(dtype, shape);
        };
        let mut old = self.lent.remove(free).0.clone();
        let capacity = old.block.bytes().len();
        if (old.dtype, old.shape()) == (dtype, shape) {
            self.repeats = repeats + 1;
            Ok(old)
        } else if (capacity / 2..=capacity).contains(&bytes) {
            shape.clone_into(&mut old.shape);
            Ok(Tensor { dtype, narrow: None, ..old })
        } else {
            drop(old);
            // One that grows a little in each run, as a cache of keys does, gets headroom.
            let least = if bytes > capacity { capacity + capacity / 4 } else { 0 };
            Tensor::allocated(dtype, shape, |bytes| Block::zeroed(bytes.max(least)))
        }
    }

    /// Remembers a tensor that is being handed out, unless others have it already.
    pub fn lend(&mut self, tensor: &mut Tensor) {
        if tensor.is_shared() {
            return;
        }
        if self.lent.len() == Self::KEPT {
            self.lent.remove(0);
        }
        self.lent.push(Loan(tensor.clone()));
        tensor.block.is_lent.store(true, Ordering::SeqCst);
    }
}

impl Tensor {
    /// The address of the elements, if no other tensor reads them. They may be written through it
    /// for as long as this tensor is kept, and is not used in any other way.
    pub fn exclusive_address(&mut self) -> Option<*mut u8> {
        // No loan can begin meanwhile, and in this order one that ends counts as another reader.
        let holders = Arc::strong_count(&self.block);
        fence(Ordering::SeqCst);
        let loans = usize::from(self.block.is_lent.load(Ordering::SeqCst));
        (holders == 1 + loans).then(|| self.block.address())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lend(recycler: &mut Recycler, length: usize) -> Tensor {
        let mut tensor = recycler.take(DType::F32, &[length]).unwrap();
        assert_eq!(tensor.bytes().len(), 4 * length);
        recycler.lend(&mut tensor);
        tensor
    }

    #[test]
    fn memory_is_used_again_only_when_it_is_free_and_fits() {
        let mut recycler = Recycler::default();
        let held = lend(&mut recycler, 1000);
        let mut capacity = |length| {
            let tensor = lend(&mut recycler, length);
            assert_ne!(tensor.bytes().as_ptr(), held.bytes().as_ptr());
            tensor.block.bytes().len() / 4
        };
        let lengths = [1000, 1001, 1002, 1250, 700, 100];
        assert_eq!(lengths.map(&mut capacity), [1000, 1250, 1250, 1250, 1250, 100]);
    }

    #[test]
    fn only_the_last_reader_may_write() {
        let mut recycler = Recycler::default();
        let mut tensor = lend(&mut recycler, 100);
        assert_eq!(tensor.exclusive_address(), Some(tensor.bytes().as_ptr().cast_mut()));
        let other = tensor.clone();
        assert_eq!(tensor.exclusive_address(), None);
        drop(recycler);
        assert_eq!(tensor.exclusive_address(), None);
        drop(other);
        assert!(tensor.exclusive_address().is_some());
    }
}
