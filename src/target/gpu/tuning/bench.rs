//! Times a solution on the device, on made-up data.

use std::ops::Range;

use crate::ir::{Dim, Sizes};
use crate::plan::{BufferId, Work};
use crate::target::gpu::code::Code;
use crate::target::gpu::codegen::{Addresses, Problem, Solution};
use crate::target::gpu::driver::{Device, DeviceAddress, DeviceBuffer, Event, Stream};
use crate::target::gpu::program::{ALIGNMENT, Call};
use crate::{ErrorKind, Result};

const PATTERN_BYTES: usize = 1 << 20;
/// A replay repeats the solution for about this long, so that the timer's resolution does not matter.
const REPLAY_MICROSECONDS: f64 = 100.0;
const MOST_REPEATS: f64 = 24.0;
const REPLAYS: usize = 3;

pub struct Bench<'a> {
    code: &'a Code,
    stream: Stream,
    events: [Event; 2],
    /// Numbers of about one, whichever float type reads them. Zeros would draw less power.
    pattern: DeviceBuffer,
    status: DeviceBuffer,
    memory: DeviceBuffer,
}

impl<'a> Bench<'a> {
    pub fn new(device: &Device, code: &'a Code) -> Result<Self> {
        let (stream, pattern) = (device.stream()?, device.allocate(PATTERN_BYTES)?);
        let mut rng = fastrand::Rng::with_seed(0);
        let halves: Vec<_> =
            (0..PATTERN_BYTES / 2).map(|_| rng.u16(..) & 0x83ff | 0x3c00).collect();
        stream.upload(pattern.address(), bytemuck::cast_slice(&halves))?;
        let events = [device.timed_event()?, device.timed_event()?];
        Ok(Self {
            code,
            stream,
            events,
            pattern,
            status: device.allocate(4)?,
            memory: device.allocate(0)?,
        })
    }

    /// Nothing if the problem makes no sense at its stand-in sizes, or is too large for the device.
    pub fn microseconds(&mut self, solution: &Solution, estimate: f64) -> Result<Option<f64>> {
        let (setup, calls) = match self.bind(solution) {
            Ok(bound) => bound,
            Err(error)
                if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::OutOfMemory) =>
            {
                return Ok(None);
            }
            Err(error) => return Err(error),
        };
        let repeats = (REPLAY_MICROSECONDS / estimate).clamp(2.0, MOST_REPEATS) as usize;
        let (stream, [start, end]) = (&self.stream, &self.events);
        // SAFETY: the calls use only `self`'s memory, and the stream is idle when this returns.
        let enqueue =
            |calls: &[Call]| calls.iter().try_for_each(|call| unsafe { call.enqueue(stream) });
        enqueue(&setup)?;
        let repeat = || (0..repeats).try_for_each(|_| enqueue(&calls));
        let graph = stream.capture(repeat).ok();
        let mut best = f64::INFINITY;
        for _ in 0..REPLAYS {
            stream.record(start)?;
            // SAFETY: as above.
            graph.as_ref().map_or_else(repeat, |graph| unsafe { stream.replay(graph) })?;
            stream.record(end)?;
            best = best.min(end.elapsed_since(start)?.as_secs_f64() * 1e6 / repeats as f64);
        }
        Ok(Some(best))
    }

    /// Places and fills the buffers. Gives the calls that run at load time, and the others.
    fn bind(&mut self, solution: &Solution) -> Result<(Vec<Call>, Vec<Call>)> {
        let (problem, device) = (&solution.problem, &self.stream.device().clone());
        problem
            .counts()
            .iter()
            .try_for_each(|count| count.evaluate_extent(&problem.sizes).map(drop))?;
        let (mut spans, mut starts, mut end) = (Vec::new(), Vec::new(), 0usize);
        for (operand, reach) in problem.buffers.iter().zip(reaches(problem)?) {
            let bytes = |elements: i64| {
                let bytes = (elements.unsigned_abs() as usize).saturating_mul(operand.dtype.size());
                bytes.min(1 << 48).next_multiple_of(ALIGNMENT)
            };
            starts.push(end + bytes(reach.start));
            spans.push(end..end + bytes(reach.start) + bytes(reach.end));
            end = spans[spans.len() - 1].end;
        }
        if end > self.memory.bytes() {
            self.memory = device.allocate(0)?;
            self.memory = device.allocate(end)?;
        }
        let base = self.memory.address();
        for (operand, span) in problem.buffers.iter().zip(spans) {
            // Zero is a valid index.
            match operand.dtype.is_float() {
                true => self.fill_with_pattern(base + span.start as u64, span.len())?,
                false => self.stream.fill(base + span.start as u64, 0, span.len())?,
            }
        }
        let at = Addresses {
            buffer: &|buffer| base + starts[buffer] as u64,
            fault: &|_| [self.status.address(), 1],
            stamps: 0,
        };
        let (mut setup, mut calls) = (Vec::new(), Vec::new());
        for kernel in solution.kernels.iter().filter(|_| problem.likely(&problem.results()) > 0.0) {
            let call =
                Call::new(kernel, &self.code.function(kernel)?, device, &problem.sizes, &at)?;
            if kernel.runs_at_load { &mut setup } else { &mut calls }.extend(call);
        }
        Ok((setup, calls))
    }

    fn fill_with_pattern(&self, to: DeviceAddress, bytes: usize) -> Result<()> {
        let mut filled = bytes.min(PATTERN_BYTES);
        self.stream.copy(to, self.pattern.address(), filled)?;
        while filled < bytes {
            self.stream.copy(to + filled as u64, to, filled.min(bytes - filled))?;
            filled *= 2;
        }
        Ok(())
    }
}

/// The elements of each buffer that kernels may touch. Stand-in sizes need not be valid for the
/// model, so these can lie outside the buffer: a sequence may outrun its table of positions.
fn reaches(problem: &Problem) -> Result<Vec<Range<i64>>> {
    let sizes = &problem.sizes;
    let mut all: Vec<_> = problem
        .buffers
        .iter()
        .map(|buffer| Ok(0..buffer.elements.evaluate(sizes)?))
        .collect::<Result<_>>()?;
    let mut widen = |buffer: BufferId, offset: &Dim, steps: Vec<(&Dim, &Dim)>| {
        let reach = reach(offset, &steps, sizes)?;
        all[buffer] = all[buffer].start.min(reach.start)..all[buffer].end.max(reach.end);
        Ok(())
    };
    match &problem.work {
        Work::Region(region) => {
            let loads = region.loads().map(|load| (&load.access, &load.lookups[..]));
            loads.chain(region.stores.iter().map(|store| (&store.access, &[][..]))).try_for_each(
                |(access, lookups)| {
                    let steps =
                        region.loops.iter().map(|each| &each.extent).zip(&access.at.strides);
                    let jumps = lookups.iter().map(|lookup| (&lookup.bound, &lookup.stride));
                    widen(access.buffer, &access.at.offset, steps.chain(jumps).collect())
                },
            )
        }
        Work::Attention(a) => {
            [&a.q, &a.k, &a.v, &a.output].into_iter().chain(&a.bias).try_for_each(|tensor| {
                widen(
                    tensor.buffer,
                    &tensor.offset,
                    tensor.shape.iter().zip(&tensor.strides).collect(),
                )
            })
        }
        Work::Primitive(_) => Ok(()),
    }
    .map(|()| all)
}

/// The range of `offset + index . strides`, given each extent with its stride.
fn reach(offset: &Dim, steps: &[(&Dim, &Dim)], sizes: &Sizes) -> Result<Range<i64>> {
    let first = offset.evaluate(sizes)?;
    steps.iter().try_fold(first..first.saturating_add(1), |range, (extent, stride)| {
        let span = (extent.evaluate_extent(sizes)?.saturating_sub(1) as i64)
            .saturating_mul(stride.evaluate(sizes)?);
        Ok(range.start.saturating_add(span.min(0))..range.end.saturating_add(span.max(0)))
    })
}
