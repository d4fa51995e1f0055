//! The memory behind a tensor.

use std::any::Any;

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
    words: Vec<u64>,
    skipped: usize,
}

impl Block {
    pub fn zeroed(bytes: usize) -> Option<Self> {
        Self::aligned(bytes, if bytes >= 4 * LINE { LINE } else { 8 })
    }

    /// Whole pages, which hold nothing else.
    pub fn in_pages(bytes: usize) -> Option<Self> {
        let bytes = bytes.checked_next_multiple_of(PAGE)?;
        let mut block = Self::aligned(bytes, PAGE)?;
        block.words.truncate(block.skipped + bytes / 8);
        Some(block)
    }

    fn aligned(bytes: usize, alignment: usize) -> Option<Self> {
        let spare = alignment / 8 - 1;
        let words: Vec<u64> = bytemuck::try_zeroed_vec(bytes.div_ceil(8) + spare).ok()?;
        #[cfg(target_os = "linux")]
        prefer_huge_pages(&words);
        Some(Self { pin: None, skipped: words.as_ptr().align_offset(alignment).min(spare), words })
    }

    pub fn of_word(word: u64) -> Self {
        Self { pin: None, words: vec![word], skipped: 0 }
    }

    pub fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.words[self.skipped..])
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.words[self.skipped..])
    }
}

/// Page faults are most of the time that it takes to fill or free a large tensor.
#[cfg(target_os = "linux")]
fn prefer_huge_pages(words: &[u64]) {
    const HUGE_PAGE: usize = 2 << 20;
    let bytes: &[u8] = bytemuck::cast_slice(words);
    let inner = bytes.get(bytes.as_ptr().align_offset(HUGE_PAGE)..).unwrap_or_default();
    if inner.len() >= HUGE_PAGE {
        let (start, length) =
            (inner.as_ptr().cast_mut().cast(), inner.len() / HUGE_PAGE * HUGE_PAGE);
        // SAFETY: the pages are this block's, and the advice changes no contents.
        unsafe { libc::madvise(start, length, libc::MADV_HUGEPAGE) };
    }
}

impl Clone for Block {
    fn clone(&self) -> Self {
        let (bytes, layout) = (self.bytes(), std::alloc::Layout::for_value(self.bytes()));
        let mut copy =
            Self::zeroed(bytes.len()).unwrap_or_else(|| std::alloc::handle_alloc_error(layout));
        copy.bytes_mut()[..bytes.len()].copy_from_slice(bytes);
        copy
    }
}
