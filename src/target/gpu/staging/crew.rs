//! A large copy in host memory that several cores share, since one is slower than the bus.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use crate::Result;

/// What a core copies at once, unless the last pieces would then be much of the wait.
pub const PIECE_BYTES: usize = 128 << 10;
/// Waking a core costs about as much as copying this much.
pub const HELPER_BYTES: usize = 256 << 10;
/// More fill the memory's bandwidth no better.
const MOST_HELPERS: usize = 8;
/// How long all helpers take to wake. One that has waited twice as long for the source sleeps again.
pub const WAKING: Duration = Duration::from_micros(150);

struct Piece<'a> {
    /// Only the thread that has claimed the piece locks it.
    to: Mutex<&'a mut [u8]>,
    from: &'a [u8],
    is_copied: AtomicBool,
}

pub struct Crew<'a> {
    pieces: Vec<Piece<'a>>,
    piece_bytes: usize,
    claimed: AtomicUsize,
    /// How much of the source may be read.
    readable: AtomicUsize,
    has_begun: OnceLock<()>,
}

impl<'a> Crew<'a> {
    /// Copies all of `from`, while `lead` runs on this thread and lets the crew [`read`](Self::read).
    /// The rest is read once `lead` has returned.
    pub fn copy(
        to: &'a mut [u8],
        from: &'a [u8],
        piece_bytes: usize,
        lead: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<()> {
        let pieces = to.chunks_mut(piece_bytes).zip(from.chunks(piece_bytes));
        let pieces =
            pieces.map(|(to, from)| Piece { to: to.into(), from, is_copied: false.into() });
        let crew = Self {
            pieces: pieces.collect(),
            piece_bytes,
            claimed: 0.into(),
            readable: 0.into(),
            has_begun: OnceLock::new(),
        };
        let helpers = MOST_HELPERS.min(rayon::current_num_threads() - 1);
        rayon::in_place_scope(|scope| {
            crew.recruit(scope, helpers.min(from.len() / HELPER_BYTES));
            let outcome = lead(&crew);
            crew.read(from.len());
            while crew.copy_piece() {}
            outcome
        })
    }

    /// Waking a core takes a while, so each helper wakes some of the others.
    fn recruit<'s>(&'s self, scope: &rayon::Scope<'s>, helpers: usize) {
        for share in [helpers.div_ceil(2), helpers / 2].into_iter().filter(|&share| share > 0) {
            scope.spawn(move |scope| {
                self.recruit(scope, share - 1);
                let woken = Instant::now();
                while self.has_begun.get().is_none() && woken.elapsed() < 2 * WAKING {
                    std::thread::yield_now();
                }
                self.has_begun.wait();
                while self.copy_piece() {}
            });
        }
    }

    /// Says that the source is ready up to here.
    pub fn read(&self, end: usize) {
        self.readable.store(end, Release);
        self.has_begun.get_or_init(|| ());
    }

    /// Copies pieces until these bytes are done, or waits if others have them in hand.
    pub fn help_until(&self, bytes: Range<usize>) {
        for piece in
            &self.pieces[bytes.start / self.piece_bytes..bytes.end.div_ceil(self.piece_bytes)]
        {
            while !piece.is_copied.load(Acquire) {
                if !self.copy_piece() {
                    std::thread::yield_now();
                }
            }
        }
    }

    /// Copies the next piece, once it is readable. False if none is left.
    fn copy_piece(&self) -> bool {
        let number = self.claimed.fetch_add(1, Relaxed);
        let Some(Piece { to, from, is_copied }) = self.pieces.get(number) else { return false };
        while self.readable.load(Acquire) < number * self.piece_bytes + from.len() {
            std::thread::yield_now();
        }
        copy_past_caches(&mut to.lock().unwrap_or_else(PoisonError::into_inner), from);
        is_copied.store(true, Release);
        true
    }
}

/// The bus takes more than twice as long over bytes that lie in a core's cache.
#[cfg(target_arch = "x86_64")]
pub fn copy_past_caches(to: &mut [u8], from: &[u8]) {
    use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};

    let (head, words, tail) = bytemuck::pod_align_to_mut::<u8, __m128i>(to);
    let (from_head, rest) = from.split_at(head.len());
    let (from_words, from_tail) = rest.as_chunks::<16>();
    head.copy_from_slice(from_head);
    tail.copy_from_slice(from_tail);
    // SAFETY: each word is aligned and ours to write, and the fence comes before any other access.
    unsafe {
        for (word, bytes) in words.iter_mut().zip(from_words) {
            _mm_stream_si128(word, bytemuck::cast(*bytes));
        }
        _mm_sfence();
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub fn copy_past_caches(to: &mut [u8], from: &[u8]) {
    to.copy_from_slice(from);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;

    #[test]
    fn any_length_and_alignment_is_copied_even_if_the_lead_fails() {
        let mut rng = fastrand::Rng::with_seed(1);
        let source: Vec<_> = (0..5 * HELPER_BYTES).map(|_| rng.u8(..)).collect();
        for (start, length) in
            [(0, 0), (3, 5), (1, 40), (7, PIECE_BYTES), (9, 4 * HELPER_BYTES + 3)]
        {
            let (from, mut to) = (&source[2..][..length], vec![0; start + length]);
            let outcome = Crew::copy(&mut to[start..], from, PIECE_BYTES, |crew| {
                crew.read(length);
                crew.help_until(0..length / 2);
                Err(Error::internal("the bus failed"))
            });
            assert!(outcome.is_err() && to[start..] == *from);
        }
    }
}
