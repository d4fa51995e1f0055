//! Offload copies, in pieces through pinned memory, so that the host's copying overlaps the bus's.

use std::ops::Range;

use rayon::prelude::*;

use super::driver::{DeviceAddress, Event, PinnedBuffer, Stream};
use crate::Result;

const PIECE_BYTES: usize = 2 << 20;
const MOST_BYTES: usize = 8 * PIECE_BYTES;
/// One core copies more slowly than the bus, so larger copies are shared out in parts of this size.
const PART_BYTES: usize = 256 << 10;

#[derive(Default)]
pub struct Staging {
    memory: Option<PinnedBuffer>,
    /// Queued copies may still use the bytes before this.
    used: usize,
    arrivals: Vec<Event>,
}

impl Staging {
    /// Says that the stream is idle.
    pub fn reset(&mut self) {
        self.used = 0;
    }

    pub fn upload(&mut self, stream: &Stream, to: DeviceAddress, from: &[u8]) -> Result<()> {
        for (number, piece) in from.chunks(PIECE_BYTES).enumerate() {
            let (memory, span) = self.take(stream, piece.len())?;
            copy(&mut memory[span.clone()], piece);
            // SAFETY: `take` hands these bytes out again, or frees them, only once the stream is idle.
            unsafe { stream.enqueue_upload(to + (number * PIECE_BYTES) as u64, &memory[span])? };
        }
        Ok(())
    }

    /// Waits for the copy.
    pub fn download(
        &mut self,
        stream: &Stream,
        to: &mut [u8],
        mut from: DeviceAddress,
    ) -> Result<()> {
        for batch in to.chunks_mut(MOST_BYTES) {
            while self.arrivals.len() < batch.len().div_ceil(PIECE_BYTES) {
                self.arrivals.push(stream.device().event()?);
            }
            let span = self.take(stream, batch.len())?.1;
            let staged = self
                .memory
                .iter_mut()
                .flat_map(|memory| memory[span.clone()].chunks_mut(PIECE_BYTES));
            let mut pieces: Vec<_> = staged.zip(&self.arrivals).collect();
            for (piece, arrival) in &mut pieces {
                // SAFETY: as in `upload`; the piece is read only after its event.
                unsafe { stream.enqueue_download(piece, from)? };
                stream.record(arrival)?;
                from += piece.len() as u64;
            }
            for (target, (piece, arrival)) in batch.chunks_mut(PIECE_BYTES).zip(pieces) {
                arrival.synchronize()?;
                copy(target, piece);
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

fn copy(to: &mut [u8], from: &[u8]) {
    if to.len() <= 2 * PART_BYTES {
        return to.copy_from_slice(from);
    }
    let parts = to.par_chunks_mut(PART_BYTES).zip(from.par_chunks(PART_BYTES));
    parts.for_each(|(to, from)| to.copy_from_slice(from));
}
