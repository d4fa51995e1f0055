//! An opened adapter: its memory, its queue, and its failures as errors.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use wgpu::{Buffer, BufferUsages, CommandEncoder, ErrorFilter};

use super::facts::Facts;
use crate::{Error, ErrorKind, Result, interrupt};

/// Buffers and bindings are multiples of the widest word.
pub const WORD_BYTES: usize = 16;
/// Longer copies go in pieces, so that staging them takes little memory.
const COPY_BYTES: usize = 32 << 20;
const COPY_ALIGNMENT: usize = wgpu::COPY_BUFFER_ALIGNMENT as usize;
const CHECK_INTERVAL: Duration = Duration::from_millis(20);

pub struct Device {
    pub inner: wgpu::Device,
    pub queue: wgpu::Queue,
    pub facts: &'static Facts,
    /// Why the device was lost, once it has been.
    loss: Arc<OnceLock<String>>,
}

/// What a buffer or a binding of this many bytes takes.
pub fn padded(bytes: usize) -> usize {
    bytes.max(1).checked_next_multiple_of(WORD_BYTES).unwrap_or(usize::MAX)
}

impl Device {
    pub fn open(
        adapter: &wgpu::Adapter,
        required_features: wgpu::Features,
        required_limits: wgpu::Limits,
        facts: &'static Facts,
    ) -> Result<Self> {
        let descriptor = wgpu::DeviceDescriptor {
            required_features,
            required_limits,
            // SAFETY: this admits only cooperative matrices, which the kernels keep within their arrays.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            ..Default::default()
        };
        let (inner, queue) =
            pollster::block_on(adapter.request_device(&descriptor)).map_err(|cause| {
                Error::new(ErrorKind::Unavailable, format!("{}: {cause}", facts.name))
            })?;
        let loss = Arc::<OnceLock<String>>::default();
        let noted = loss.clone();
        inner.set_device_lost_callback(move |_, cause| drop(noted.set(cause)));
        Ok(Self { inner, queue, facts, loss })
    }

    /// Makes calls whose failure wgpu would otherwise report by a panic.
    pub fn checked<T>(&self, calls: impl FnOnce() -> T) -> Result<T> {
        // What could not be allocated makes later calls invalid, so that cause is reported first.
        let filters = [ErrorFilter::Validation, ErrorFilter::Internal, ErrorFilter::OutOfMemory];
        let scopes = filters.map(|filter| self.inner.push_error_scope(filter));
        let result = calls();
        let errors: Vec<_> =
            scopes.into_iter().rev().filter_map(|scope| pollster::block_on(scope.pop())).collect();
        if let Some(cause) = self.loss.get() {
            return Err(self.lost(cause));
        }
        match errors.first() {
            None => Ok(result),
            Some(wgpu::Error::OutOfMemory { .. }) => Err(Error::new(
                ErrorKind::OutOfMemory,
                format!("{} is out of memory", self.facts.name),
            )),
            Some(error) => Err(self.failure(error)),
        }
    }

    /// A storage buffer, of zeros.
    pub fn allocate(&self, bytes: usize) -> Result<Buffer> {
        self.buffer(bytes, BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST)
    }

    pub fn buffer(&self, bytes: usize, usage: BufferUsages) -> Result<Buffer> {
        let (size, limit) = (padded(bytes) as u64, self.inner.limits().max_buffer_size);
        if size > limit {
            let message =
                format!("a buffer needs {bytes} bytes, and {} allows {limit}", self.facts.name);
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        let descriptor =
            wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        self.checked(|| self.inner.create_buffer(&descriptor))
    }

    /// Queues the commands that `record` makes, after all earlier ones.
    pub fn submit(&self, record: impl FnOnce(&mut CommandEncoder)) -> Result<()> {
        self.checked(|| {
            let mut encoder = self.inner.create_command_encoder(&Default::default());
            record(&mut encoder);
            self.queue.submit([encoder.finish()]);
        })
    }

    /// Waits for all that has been queued, or until the thread's work is interrupted.
    pub fn wait(&self) -> Result<()> {
        let mut submission_index = None;
        loop {
            let timeout = interrupt::is_limited().then_some(CHECK_INTERVAL);
            let wait = wgpu::PollType::Wait { submission_index: submission_index.clone(), timeout };
            // wgpu panics if the device is lost meanwhile.
            let polled = catch_unwind(AssertUnwindSafe(|| self.inner.poll(wait)));
            match polled.map_err(|_| self.lost("it failed during a wait"))? {
                Err(wgpu::PollError::Timeout) => interrupt::check()?,
                polled => return polled.map(drop).map_err(|cause| self.failure(cause)),
            }
            // What other threads queue from here on is not waited for.
            if submission_index.is_none() {
                submission_index = self.checked(|| self.queue.submit([]))?;
            }
        }
    }

    /// Overwrites the start of a buffer before the next commands run, with zeros up to a whole word.
    pub fn write(&self, buffer: &Buffer, bytes: &[u8]) -> Result<()> {
        for (piece, start) in bytes.chunks(COPY_BYTES).zip((0..).step_by(COPY_BYTES)) {
            if start > 0 {
                self.flush()?;
            }
            let (words, rest) = piece.as_chunks::<COPY_ALIGNMENT>();
            let mut last = rest.to_vec();
            last.resize(rest.len().next_multiple_of(COPY_ALIGNMENT), 0);
            self.checked(|| {
                self.queue.write_buffer(buffer, start, words.as_flattened());
                self.queue.write_buffer(buffer, start + size_of_val(words) as u64, &last);
            })?;
        }
        Ok(())
    }

    /// Makes the pending writes, which frees their staging memory.
    pub fn flush(&self) -> Result<()> {
        self.submit(|_| ())?;
        self.wait()
    }

    /// Copies from a buffer at `offset`, a multiple of four, after all queued work.
    pub fn read(&self, buffer: &Buffer, offset: usize, to: &mut [u8]) -> Result<()> {
        let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
        for (piece, start) in to.chunks_mut(COPY_BYTES).zip((offset as u64..).step_by(COPY_BYTES)) {
            let (staging, length) =
                (self.buffer(piece.len(), usage)?, piece.len().next_multiple_of(COPY_ALIGNMENT));
            self.submit(|encoder| {
                encoder.copy_buffer_to_buffer(buffer, start, &staging, 0, length as u64)
            })?;
            let (sender, mapped) = mpsc::channel();
            self.checked(|| {
                staging.map_async(wgpu::MapMode::Read, .., move |result| drop(sender.send(result)))
            })?;
            self.wait()?;
            mapped
                .recv()
                .map_err(|cause| self.failure(cause))?
                .map_err(|cause| self.failure(cause))?;
            let view = staging.get_mapped_range(..).map_err(|cause| self.failure(cause))?;
            piece.copy_from_slice(&view[..piece.len()]);
        }
        Ok(())
    }

    fn lost(&self, cause: &str) -> Error {
        Error::new(ErrorKind::DeviceLost, format!("{} was lost: {cause}", self.facts.name))
            .help("restart the process")
    }

    fn failure(&self, cause: impl std::fmt::Display) -> Error {
        Error::new(ErrorKind::Device, format!("{}: {}", self.facts.name, cause.to_string().trim()))
    }
}
