//! Memory for weights and arenas. Most of a load is page faults, and weights stream a third faster
//! without misses in the page table, so it comes in huge pages, which small blocks share.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::{Arc, Weak};

use memmap2::{MmapMut, MmapRaw};

use crate::{Error, ErrorKind, Result};

const HUGE_PAGE: usize = 2 << 20;

/// The size of a mapping, unless one block needs more.
const SLAB: usize = 32 * HUGE_PAGE;

/// Each block starts on a page, at least where pages are of the usual size.
const UNIT: usize = 4096;

thread_local! {
    /// For each [`Life`], the mapping from which this thread took its last block, and where that ends.
    static LAST: RefCell<[(Weak<MmapRaw>, usize); 2]> = RefCell::default();
}

/// How long a block is likely to be needed.
#[derive(Clone, Copy, PartialEq)]
enum Life {
    Loading,
    Running,
}

/// Zeroed bytes, which take up memory only once they are touched.
pub struct Pages {
    slab: Arc<MmapRaw>,
    /// No other block has any of these bytes of the slab.
    range: Range<usize>,
}

impl Pages {
    pub fn new(bytes: usize) -> Result<Self> {
        Self::take(bytes, Life::Running)
    }

    /// For a weight as it is imported, which a target will probably replace.
    pub(super) fn for_loading(bytes: usize) -> Result<Self> {
        Self::take(bytes, Life::Loading)
    }

    fn take(bytes: usize, life: Life) -> Result<Self> {
        let (last, start) = LAST.with_borrow(|last| last[life as usize].clone());
        let (slab, start) = match last.upgrade().filter(|slab| bytes <= slab.len() - start) {
            Some(slab) => (slab, start),
            None => (map(bytes)?, 0),
        };
        // A block that needed a slab of its own leaves the one before in use.
        if bytes < SLAB {
            let end = (start + bytes).next_multiple_of(UNIT);
            LAST.with_borrow_mut(|last| last[life as usize] = (Arc::downgrade(&slab), end));
        }
        let pages = Self { slab, range: start..start + bytes };
        #[cfg(target_os = "linux")]
        pages.ask_for_huge_pages(life);
        Ok(pages)
    }

    /// Covers each huge page that starts in this block, so the next blocks have the rest of the last.
    #[cfg(target_os = "linux")]
    fn ask_for_huge_pages(&self, life: Life) {
        // A small model should not pay for a huge page.
        let is_small = self.len() < HUGE_PAGE / 2;
        let first = self.range.start.max(usize::from(is_small)).next_multiple_of(HUGE_PAGE);
        if first < self.range.end && (life == Life::Running || self.is_quick_at(first)) {
            self.advise_huge(first..self.range.end.next_multiple_of(HUGE_PAGE));
        }
    }

    /// Huge pages are only faster, so a refusal does not matter.
    #[cfg(target_os = "linux")]
    fn advise_huge(&self, range: Range<usize>) {
        let _ = self.slab.advise_range(memmap2::Advice::HugePage, range.start, range.len());
    }

    /// Times the fault of one huge page. A virtual machine that gives free memory back to its host
    /// takes 25 times as long to fetch one again, which only a lasting block earns back.
    #[cfg(target_os = "linux")]
    fn is_quick_at(&self, first: usize) -> bool {
        const SLOW_NANOSECONDS: i64 = 2_000_000;
        /// After a slow fault, so many bytes come in ordinary pages before the next try.
        const PAUSE: usize = 64 << 20;
        thread_local! {
            static PAUSED: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
        }
        let length = (self.range.end - first).max(HUGE_PAGE);
        if PAUSED.replace(PAUSED.get().saturating_sub(length)) >= length {
            return false;
        }
        self.advise_huge(first..first + HUGE_PAGE);
        let began = thread_nanoseconds();
        // SAFETY: the byte is this block's, and is zero already.
        unsafe { self.slab.as_mut_ptr().add(first).write_volatile(0) };
        let is_quick = thread_nanoseconds() - began < SLOW_NANOSECONDS;
        PAUSED.set(if is_quick { 0 } else { PAUSE });
        is_quick
    }

    pub fn len(&self) -> usize {
        self.range.len()
    }

    pub fn as_ptr<T>(&self) -> *const T {
        self.slab.as_ptr().wrapping_add(self.range.start).cast()
    }

    pub fn as_mut_ptr<T>(&mut self) -> *mut T {
        self.slab.as_mut_ptr().wrapping_add(self.range.start).cast()
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the bytes are mapped, and are this block's alone.
        unsafe { std::slice::from_raw_parts(self.as_ptr(), self.len()) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts_mut(self.as_mut_ptr(), self.len()) }
    }

    /// Gives the whole pages among some bytes back to the system. They may then read as zeros.
    #[cfg_attr(not(unix), expect(unused_variables, reason = "only Unix takes advice"))]
    pub fn discard(&mut self, bytes: Range<usize>) {
        #[cfg(unix)]
        {
            // SAFETY: it only reads a setting.
            let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
            let start = (self.range.start + bytes.start).next_multiple_of(page);
            let end = self.range.start + bytes.end.min(self.len().next_multiple_of(UNIT));
            let length = (end / page * page).saturating_sub(start);
            // SAFETY: the pages are this block's alone, and it is borrowed exclusively.
            unsafe {
                // A refusal only costs memory.
                let _ = self.slab.unchecked_advise_range(
                    memmap2::UncheckedAdvice::DontNeed,
                    start,
                    length,
                );
            }
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if Arc::strong_count(&self.slab) > 1 && !self.range.is_empty() {
            // Or else Linux would in time fill the gap, to make a huge page again.
            #[cfg(target_os = "linux")]
            let _ =
                self.slab.advise_range(memmap2::Advice::NoHugePage, self.range.start, self.len());
            self.discard(0..usize::MAX);
        }
    }
}

/// The time for which this thread has run, which other programs do not lengthen.
#[cfg(target_os = "linux")]
fn thread_nanoseconds() -> i64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes only `time`.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    time.tv_sec * 1_000_000_000 + time.tv_nsec
}

/// Linux starts a mapping at a huge page only if it is a whole number of them long.
fn map(bytes: usize) -> Result<Arc<MmapRaw>> {
    let length = bytes.checked_next_multiple_of(HUGE_PAGE).unwrap_or(bytes).max(SLAB);
    let map = MmapMut::map_anon(length).map_err(|cause| {
        Error::new(ErrorKind::OutOfMemory, format!("cannot allocate {bytes} bytes: {cause}"))
    })?;
    Ok(Arc::new(map.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_start_as_zeros_and_outlive_their_neighbours() {
        let block = |bytes| {
            let mut pages = Pages::new(bytes).unwrap();
            assert!(pages.len() == bytes && pages.bytes() == vec![0; bytes]);
            pages.bytes_mut().fill(1);
            pages
        };
        let mut blocks = Vec::from([0, 5, 9000, 3 << 20, 70000, SLAB + 1, 1, 3 << 20].map(block));
        blocks.remove(3);
        blocks.remove(1);
        blocks[2].discard(100..69000);
        let kept = blocks.remove(2);
        assert!(kept.bytes()[..100] == [1; 100] && kept.bytes()[69000..] == [1; 1000]);
        assert!(blocks.iter().all(|pages| pages.bytes() == vec![1; pages.len()]));
        assert_eq!(Pages::new(usize::MAX).err().unwrap().kind(), ErrorKind::OutOfMemory);
    }
}
