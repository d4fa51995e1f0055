//! Offload copies, in pieces through pinned memory, so that the host's copying overlaps the bus's.

use std::ops::Range;

use rayon::prelude::*;

use super::driver::{DeviceAddress, Event, PinnedBuffer, Stream};
use crate::Result;

/// One core copies more slowly than the bus, so cores take pieces side by side.
const PIECE_BYTES: usize = 512 << 10;
/// Waking another core costs more than copying fewer pieces.
const LEAST_PIECES: usize = 2;
const MOST_BYTES: usize = 64 << 20;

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
        for (batch, to) in from.chunks(MOST_BYTES).zip((to..).step_by(MOST_BYTES)) {
            let (memory, span) = self.take(stream, batch.len())?;
            let pieces =
                memory[span].par_chunks_mut(PIECE_BYTES).zip(batch.par_chunks(PIECE_BYTES));
            pieces.enumerate().with_min_len(LEAST_PIECES).try_for_each(
                |(number, (staged, piece))| {
                    staged.copy_from_slice(piece);
                    // SAFETY: `take` hands these bytes out again, or frees them, only once the stream is idle.
                    unsafe { stream.enqueue_upload(to + (number * PIECE_BYTES) as u64, staged) }
                },
            )?;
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
            let pieces = batch.par_chunks_mut(PIECE_BYTES).zip(pieces).with_min_len(LEAST_PIECES);
            pieces.try_for_each(|(target, (piece, arrival))| {
                arrival.synchronize().map(|()| target.copy_from_slice(piece))
            })?;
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
