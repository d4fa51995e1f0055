//! The memory behind a tensor.

/// The size of a cache line.
const LINE: usize = 64;

/// At least the bytes that were asked for, aligned for every element type, and to a cache line
/// unless they are few.
pub(super) struct Block {
    words: Vec<u64>,
    skipped: usize,
}

impl Block {
    pub fn zeroed(bytes: usize) -> Option<Self> {
        let spare = if bytes >= 4 * LINE { LINE / 8 - 1 } else { 0 };
        let words: Vec<u64> = bytemuck::try_zeroed_vec(bytes.div_ceil(8) + spare).ok()?;
        Some(Self { skipped: words.as_ptr().align_offset(LINE).min(spare), words })
    }

    pub fn of_word(word: u64) -> Self {
        Self { words: vec![word], skipped: 0 }
    }

    pub fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.words[self.skipped..])
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.words[self.skipped..])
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
