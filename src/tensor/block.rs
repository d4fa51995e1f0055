//! The memory behind a tensor.

use std::any::Any;
use std::ops::Range;
use std::sync::atomic::AtomicBool;

use super::Pages;
use super::borrowed::Borrowed;

/// The size of a cache line.
const LINE: usize = 64;
/// The largest size of an ordinary page of memory.
const PAGE: usize = 64 << 10;

/// Keeps pages where a device can reach them, until it is dropped.
pub type Pin = Box<dyn Any + Send + Sync>;

/// At least the bytes that were asked for, aligned for every element type, and to a cache line
/// unless they are few.
pub(super) struct Block {
    /// First, so that it is dropped before the words.
    pub pin: Option<Pin>,
    memory: Memory,
    /// Whether one of its holders is a recycler.
    pub is_lent: AtomicBool,
}

enum Memory {
    Heap { words: Vec<u64>, skipped: usize },
    Pages(Pages),
    Borrowed(Borrowed),
}

impl Block {
    fn new(memory: Memory) -> Self {
        Self { pin: None, memory, is_lent: false.into() }
    }

    pub fn zeroed(bytes: usize) -> Option<Self> {
        Self::aligned(bytes, if bytes >= 4 * LINE { LINE } else { 8 })
    }

    /// Whole pages, which hold nothing else.
    pub fn in_pages(bytes: usize) -> Option<Self> {
        Self::aligned(bytes.checked_next_multiple_of(PAGE)?, PAGE)
    }

    /// For bytes that are about to be written, once.
    pub fn for_weights(bytes: usize) -> Option<Self> {
        match bytes < PAGE {
            true => Self::zeroed(bytes),
            false => Some(Self::new(Memory::Pages(Pages::for_loading(bytes).ok()?))),
        }
    }

    fn aligned(bytes: usize, alignment: usize) -> Option<Self> {
        let spare = alignment / 8 - 1;
        let mut words: Vec<u64> = bytemuck::try_zeroed_vec(bytes.div_ceil(8) + spare).ok()?;
        #[cfg(target_os = "linux")]
        prefer_huge_pages(bytemuck::cast_slice(&words));
        let skipped = words.as_ptr().align_offset(alignment).min(spare);
        words.truncate(skipped + bytes.div_ceil(8));
        Some(Self::new(Memory::Heap { words, skipped }))
    }

    pub fn of_word(word: u64) -> Self {
        Self::new(Memory::Heap { words: vec![word], skipped: 0 })
    }

    pub fn borrowing(memory: Borrowed) -> Self {
        Self::new(Memory::Borrowed(memory))
    }

    pub fn is_borrowed(&self) -> bool {
        matches!(self.memory, Memory::Borrowed(_))
    }

    pub fn bytes(&self) -> &[u8] {
        match &self.memory {
            Memory::Heap { words, skipped } => bytemuck::cast_slice(&words[*skipped..]),
            Memory::Pages(pages) => pages.bytes(),
            Memory::Borrowed(memory) => memory.bytes(),
        }
    }

    /// Where the bytes start. It comes from no reference to them, so it may be written through.
    pub fn address(&self) -> *mut u8 {
        match &self.memory {
            Memory::Heap { words, skipped } => {
                words.as_ptr().wrapping_add(*skipped).cast_mut().cast()
            }
            Memory::Pages(pages) => pages.as_ptr::<u8>().cast_mut(),
            Memory::Borrowed(memory) => memory.address(),
        }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        match &mut self.memory {
            Memory::Heap { words, skipped } => bytemuck::cast_slice_mut(&mut words[*skipped..]),
            Memory::Pages(pages) => pages.bytes_mut(),
            Memory::Borrowed(memory) => memory.bytes_mut(),
        }
    }

    pub fn discard(&mut self, bytes: Range<usize>) {
        if let Memory::Pages(pages) = &mut self.memory {
            pages.discard(bytes);
        }
    }
}

/// Page faults are most of the time that it takes to fill or free a large tensor.
#[cfg(target_os = "linux")]
pub(super) fn prefer_huge_pages(bytes: &[u8]) {
    const HUGE_PAGE: usize = 2 << 20;
    let inner = bytes.get(bytes.as_ptr().align_offset(HUGE_PAGE)..).unwrap_or_default();
    if inner.len() >= HUGE_PAGE {
        let (start, length) =
            (inner.as_ptr().cast_mut().cast(), inner.len() / HUGE_PAGE * HUGE_PAGE);
        // SAFETY: the pages are mapped, and the advice changes no contents.
        unsafe { libc::madvise(start, length, libc::MADV_HUGEPAGE) };
    }
}

impl Clone for Block {
    fn clone(&self) -> Self {
        let (bytes, layout) = (self.bytes(), std::alloc::Layout::for_value(self.bytes()));
        let copy = match self.memory {
            Memory::Heap { .. } | Memory::Borrowed(_) => Self::zeroed(bytes.len()),
            Memory::Pages(_) => Self::for_weights(bytes.len()),
        };
        let mut copy = copy.unwrap_or_else(|| std::alloc::handle_alloc_error(layout));
        copy.bytes_mut()[..bytes.len()].copy_from_slice(bytes);
        copy
    }
}
