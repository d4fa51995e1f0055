//! Lets go of a mapped file's pages as they are copied, so that loading never holds a weight twice.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use bytes::Bytes;
use memmap2::Mmap;
use rayon::prelude::*;

/// Bytes do not say where they lie, and only the pages of a file may be dropped.
static MAPS: Mutex<Vec<Weak<Mmap>>> = Mutex::new(Vec::new());

/// The bytes that one thread copies and then drops.
const PIECE: usize = 1 << 19;

#[cfg(unix)]
const HUGE_PAGE: usize = 2 << 20;

struct Shared(Arc<Mmap>);

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

pub(super) fn share(map: Mmap) -> Bytes {
    let (map, mut maps) = (Arc::new(map), MAPS.lock().unwrap_or_else(PoisonError::into_inner));
    maps.retain(|known| known.strong_count() > 0);
    maps.push(Arc::downgrade(&map));
    Bytes::from_owner(Shared(map))
}

/// Copies bytes that will probably not be read again.
pub(crate) fn copy_once(from: &[u8], to: &mut [u8]) {
    let map = (MAPS.lock().unwrap_or_else(PoisonError::into_inner).iter())
        .filter_map(Weak::upgrade)
        .find(|map| map.as_ptr_range().contains(&from.as_ptr()));
    let copy = |(from, to): (&[u8], &mut [u8])| {
        to.copy_from_slice(from);
        if let Some(map) = map.as_ref().filter(|_| from.len() >= PIECE / 8) {
            drop_pages(map, from);
        }
    };
    match from.len() < PIECE {
        true => copy((from, to)),
        false => from.par_chunks(PIECE).zip(to.par_chunks_mut(PIECE)).for_each(copy),
    }
}

#[cfg_attr(not(unix), expect(unused_variables, reason = "only Unix takes advice"))]
fn drop_pages(map: &Mmap, part: &[u8]) {
    #[cfg(unix)]
    // SAFETY: the map is of a file and is never written, so a dropped page reads the same again.
    unsafe {
        // A fault maps up to a huge page around it, and so brings back what was dropped before.
        let end = part.as_ptr_range().end.addr() - map.as_ptr().addr();
        let offset = (end - part.len()) / HUGE_PAGE * HUGE_PAGE;
        // A refusal only costs memory.
        let _ =
            map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, offset, end - offset);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copying_leaves_its_source_readable_wherever_that_lies() {
        let contents = Vec::from_iter((0..3 * PIECE).map(|at| (at % 251) as u8));
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, &contents).unwrap();
        for source in [crate::file::read(file.path()).unwrap(), contents.clone().into()] {
            let mut copy = vec![0; contents.len() - 7];
            copy_once(&source[7..], &mut copy);
            assert!(copy == contents[7..] && source == contents);
        }
    }
}
