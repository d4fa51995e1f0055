//! Offload copies, in pieces through pinned memory, so that the host's copying overlaps the bus's.

mod crew;

use std::ops::Range;
use std::slice;
use std::time::{Duration, Instant};

use self::crew::{Crew, HELPER_BYTES, PIECE_BYTES, WAKING, copy_past_caches};
use super::driver::{DeviceAddress, Event, PinnedBuffer, Stream};
use crate::Result;

/// Each transfer delays the bus by about 128 KiB, and a long one makes it wait for the host.
const TRANSFER_BYTES: [usize; 2] = [512 << 10, 4 << 20];
const MOST_BYTES: usize = 64 << 20;

#[derive(Default)]
pub struct Staging {
    memory: Option<PinnedBuffer>,
    /// Queued copies may still use the bytes before this.
    used: usize,
    arrivals: Vec<Event>,
    /// From queuing the last large download until its first bytes came.
    last_wait: Duration,
}

impl Staging {
    /// Says that the stream is idle.
    pub fn reset(&mut self) {
        self.used = 0;
    }

    pub fn upload(&mut self, stream: &Stream, to: DeviceAddress, from: &[u8]) -> Result<()> {
        for (batch, to) in from.chunks(MOST_BYTES).zip((to..).step_by(MOST_BYTES)) {
            let (memory, span) = self.take(stream, batch.len())?;
            let staged = &mut memory[span];
            if batch.len() < HELPER_BYTES {
                copy_past_caches(staged, batch);
                // SAFETY: `take` hands these bytes out again, or frees them, only once the stream is idle.
                unsafe { stream.enqueue_upload(to, staged)? };
                continue;
            }
            let start = staged.as_mut_ptr();
            // SAFETY: the same bytes, so that the crew's borrow and `start` have one origin.
            let staged = unsafe { slice::from_raw_parts_mut(start, batch.len()) };
            Crew::copy(staged, batch, PIECE_BYTES, |crew| {
                crew.read(batch.len());
                transfers(batch.len()).into_iter().try_for_each(|range| {
                    crew.help_until(range.clone());
                    // SAFETY: as above, and the crew has done with these bytes.
                    unsafe {
                        let copied = slice::from_raw_parts(start.add(range.start), range.len());
                        stream.enqueue_upload(to + range.start as u64, copied)
                    }
                })
            })?;
        }
        Ok(())
    }

    /// Waits for the copy.
    pub fn download(&mut self, stream: &Stream, to: &mut [u8], from: DeviceAddress) -> Result<()> {
        for (batch, from) in to.chunks_mut(MOST_BYTES).zip((from..).step_by(MOST_BYTES)) {
            let transfers = transfers(batch.len());
            while self.arrivals.len() < transfers.len() {
                self.arrivals.push(stream.device().event()?);
            }
            let span = self.take(stream, batch.len())?.1;
            let staged = self.memory.as_deref_mut().map_or(&mut [][..], |memory| &mut memory[span]);
            for (range, arrival) in transfers.iter().zip(&self.arrivals) {
                // SAFETY: as in `upload`; the bytes are read only after their event.
                unsafe {
                    stream
                        .enqueue_download(&mut staged[range.clone()], from + range.start as u64)?
                };
                stream.record(arrival)?;
            }
            if batch.len() < HELPER_BYTES {
                self.arrivals[0].synchronize()?;
                batch.copy_from_slice(staged);
            } else {
                // Helpers wake while the run before the copy ends, if it takes as long as the last.
                let began = Instant::now();
                self.arrivals[0].wait_until(began + self.last_wait.saturating_sub(WAKING))?;
                let piece =
                    (batch.len() / 128).clamp(PIECE_BYTES / 4, PIECE_BYTES).next_power_of_two();
                Crew::copy(batch, staged, piece, |crew| {
                    self.arrivals[0].synchronize()?;
                    self.last_wait = began.elapsed();
                    transfers.iter().zip(&self.arrivals).try_for_each(|(range, arrival)| {
                        arrival.synchronize().map(|()| crew.read(range.end))
                    })
                })?;
            }
            self.reset();
        }
        Ok(())
    }

    /// Finds `bytes` unused bytes. When it runs out, it waits for the stream and grows.
    fn take(&mut self, stream: &Stream, bytes: usize) -> Result<(&mut PinnedBuffer, Range<usize>)> {
        let needed = self.used + bytes;
        let memory = match self.memory.take() {
            Some(memory) if needed <= memory.len() => memory,
            full => {
                stream.synchronize()?;
                self.reset();
                match full {
                    Some(memory) if memory.len() == MOST_BYTES => memory,
                    _ => stream
                        .device()
                        .allocate_pinned(needed.next_power_of_two().min(MOST_BYTES))?,
                }
            }
        };
        let start = self.used;
        self.used = (start + bytes).next_multiple_of(256);
        Ok((self.memory.insert(memory), start..start + bytes))
    }
}

/// Cuts a copy into transfers that are shorter at its ends, where host and bus cannot overlap.
fn transfers(bytes: usize) -> Vec<Range<usize>> {
    let after = |start: usize| {
        let length = (start.min(bytes - start) / 2).clamp(TRANSFER_BYTES[0], TRANSFER_BYTES[1]);
        (start < bytes).then(|| start..bytes.min(start + length))
    };
    std::iter::successors(after(0), |last| after(last.end)).collect()
}
