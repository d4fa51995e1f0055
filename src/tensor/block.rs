//! The memory behind tensors and packed weights.

use memmap2::MmapMut;

/// The size of a cache line.
const LINE: usize = 64;
const HUGE_PAGE: usize = 2 << 20;

/// Zeroed pages, which take up memory only once they are touched, and give it back when dropped.
pub(crate) struct Pages {
    map: MmapMut,
    length: usize,
}

impl Pages {
    pub fn new(length: usize) -> std::io::Result<Self> {
        // Linux starts a mapping at a huge page only if it is a whole number of them long.
        let rounded =
            length.checked_next_multiple_of(if length < HUGE_PAGE { LINE } else { HUGE_PAGE });
        let map = MmapMut::map_anon(rounded.unwrap_or(length).max(LINE))?;
        // Huge pages are only faster, so a refusal does not matter.
        #[cfg(target_os = "linux")]
        if length >= HUGE_PAGE {
            let _ = map.advise_range(memmap2::Advice::HugePage, 0, length / HUGE_PAGE * HUGE_PAGE);
        }
        Ok(Self { map, length })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.map[..self.length]
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.map[..self.length]
    }
}

/// At least the bytes that were asked for, aligned for every element type, and to a cache line
/// unless they are few.
pub(super) enum Block {
    /// Words, of which the first few are skipped.
    Heap(Vec<u64>, usize),
    Mapped(Pages),
}

impl Block {
    pub fn zeroed(bytes: usize) -> Option<Self> {
        if bytes >= 2 * HUGE_PAGE {
            return Pages::new(bytes).ok().map(Self::Mapped);
        }
        let spare = if bytes >= 4 * LINE { LINE / 8 - 1 } else { 0 };
        let words: Vec<u64> = bytemuck::try_zeroed_vec(bytes.div_ceil(8) + spare).ok()?;
        let skipped = words.as_ptr().align_offset(LINE).min(spare);
        Some(Self::Heap(words, skipped))
    }

    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Heap(words, skipped) => bytemuck::cast_slice(&words[*skipped..]),
            Self::Mapped(pages) => pages.bytes(),
        }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Heap(words, skipped) => bytemuck::cast_slice_mut(&mut words[*skipped..]),
            Self::Mapped(pages) => pages.bytes_mut(),
        }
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
