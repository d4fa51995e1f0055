//! Times a solution on the device, on made-up data.

use std::ops::Range;

use crate::ir::{Dim, Sizes};
use crate::plan::{Attention, BufferId, Work};
use crate::target::gpu::call::{ALIGNMENT, Addresses, Call};
use crate::target::gpu::code::Code;
use crate::target::gpu::codegen::{Kernel, Operand, Problem, Solution};
use crate::target::gpu::driver::{Device, DeviceAddress, DeviceBuffer, Event, Graph, Stream};
use crate::target::kernels::made_up::{
    PATTERN_BYTES, REPLAYS, SAMPLE_ELEMENTS, factors, made_up_floats, repeats, unless_impossible,
};
use crate::{DType, Result, Tensor};

const SAMPLES_PER_BUFFER: usize = 8;

pub struct Bench<'a> {
    code: &'a Code,
    stream: Stream,
    events: [Event; 2],
    /// Made-up floats: of f16, and then of the other types.
    pattern: DeviceBuffer,
    status: DeviceBuffer,
    memory: DeviceBuffer,
}

impl<'a> Bench<'a> {
    pub fn new(device: &Device, code: &'a Code) -> Result<Self> {
        let (stream, pattern) = (device.stream()?, device.allocate(2 * PATTERN_BYTES)?);
        stream.upload(pattern.address(), &[DType::F16, DType::F32].map(made_up_floats).concat())?;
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

    /// A solution's time, and samples of its results. Nothing if the problem makes no sense at its
    /// stand-in sizes, or is too large for the device.
    pub fn measure(
        &mut self,
        solution: &Solution,
        estimate: f64,
    ) -> Result<Option<(f64, Vec<Tensor>)>> {
        let Some(starts) = unless_impossible(self.place(&solution.problem))? else {
            return Ok(None);
        };
        let bind = |at_load| {
            let kernels = solution.kernels.iter().filter(|kernel| kernel.runs_at_load == at_load);
            unless_impossible(self.bind(&solution.problem, kernels, &starts, false))
        };
        let (Some(setup), Some(calls)) = (bind(true)?, bind(false)?) else { return Ok(None) };
        self.enqueue(&setup)?;
        let repeats = repeats(estimate);
        let time = self.time(std::iter::repeat_n(&calls, repeats).flatten())? / repeats as f64;
        Ok(Some((time, self.samples(&solution.problem, &starts)?)))
    }

    /// The least time of a few replays of these calls, which must be bound to this bench's memory.
    pub fn time<'c>(&self, calls: impl Iterator<Item = &'c Call>) -> Result<f64> {
        let times = self.race(None, &[calls.collect()], REPLAYS)?;
        Ok(times[0].iter().copied().fold(f64::INFINITY, f64::min))
    }

    /// The times of `replays` runs of each list of calls. Each comes after `lead_in`, or else after
    /// itself, which keeps the device busy while it is launched. The lists take turns, since the
    /// clock falls as the device draws power.
    pub fn race(
        &self,
        lead_in: Option<&[&Call]>,
        lists: &[Vec<&Call>],
        replays: usize,
    ) -> Result<Vec<Vec<f64>>> {
        let (stream, [start, end]) = (&self.stream, &self.events);
        let capture = |calls: &[&Call]| stream.capture(|| self.enqueue(calls.iter().copied())).ok();
        let run = |calls: &[&Call], graph: &Option<Graph>| match graph {
            // SAFETY: as in `enqueue`.
            Some(graph) => unsafe { stream.replay(graph) },
            None => self.enqueue(calls.iter().copied()),
        };
        let lead_in = lead_in.map(|calls| (calls, capture(calls)));
        let graphs: Vec<_> = lists.iter().map(|calls| capture(calls)).collect();
        let mut times = vec![Vec::new(); lists.len()];
        for _ in 0..replays {
            for ((calls, graph), times) in lists.iter().zip(&graphs).zip(&mut times) {
                lead_in
                    .as_ref()
                    .map_or_else(|| run(calls, graph), |(calls, graph)| run(calls, graph))?;
                stream.record(start)?;
                run(calls, graph)?;
                stream.record(end)?;
                times.push(end.elapsed_since(start)?.as_secs_f64() * 1e6);
            }
        }
        Ok(times)
    }

    fn enqueue<'c>(&self, calls: impl IntoIterator<Item = &'c Call>) -> Result<()> {
        // SAFETY: the calls use only `self`'s memory, and freeing that waits for the device.
        calls.into_iter().try_for_each(|call| unsafe { call.enqueue(&self.stream) })
    }

    /// The calls of kernels whose problem's buffers start at `starts`.
    pub fn bind<'k>(
        &self,
        problem: &Problem,
        kernels: impl Iterator<Item = &'k Kernel>,
        starts: &[DeviceAddress],
        backwards: bool,
    ) -> Result<Vec<Call>> {
        let at = Addresses {
            buffer: &|buffer| starts[buffer],
            fault: &|_| [self.status.address(), 1],
            stamps: 0,
            backwards,
        };
        let kernels = kernels.filter(|_| problem.likely(&problem.results()) > 0.0);
        let (summaries, kernels): (Vec<&Kernel>, _) = kernels.partition(|kernel| kernel.is_summary);
        for &buffer in summaries.iter().flat_map(|kernel| &kernel.writes) {
            let Operand { dtype, elements, .. } = &problem.buffers[buffer];
            self.stream.fill(
                starts[buffer],
                0,
                elements.evaluate_extent(&problem.sizes)? * dtype.size(),
            )?;
        }
        let call = |kernel| {
            Call::new(
                kernel,
                &self.code.function(kernel)?,
                self.stream.device(),
                &problem.sizes,
                &at,
            )
        };
        kernels.into_iter().filter_map(|kernel| call(kernel).transpose()).collect()
    }

    /// Gives the addresses of buffers of these types and byte lengths, freshly filled. Calls that
    /// were bound before must not run again.
    pub fn allot(&mut self, buffers: &[(DType, usize)]) -> Result<Vec<DeviceAddress>> {
        let length = |bytes: usize| bytes.min(1 << 48).next_multiple_of(ALIGNMENT);
        let total =
            buffers.iter().fold(0_usize, |sum, &(_, bytes)| sum.saturating_add(length(bytes)));
        if total > self.memory.bytes() {
            let device = self.stream.device();
            self.memory = device.allocate(0)?;
            self.memory = device.allocate(total)?;
        }
        let (mut starts, mut next) = (Vec::new(), self.memory.address());
        for &(dtype, bytes) in buffers {
            match dtype {
                DType::F16 => self.fill_with_pattern(0, next, length(bytes))?,
                // A byte is a quantised number, and no index.
                _ if dtype.is_float() || dtype == DType::I8 => {
                    self.fill_with_pattern(PATTERN_BYTES, next, length(bytes))?
                }
                // Zero is a valid index.
                _ => self.stream.fill(next, 0, bytes)?,
            }
            starts.push(next);
            next += length(bytes) as u64;
        }
        Ok(starts)
    }

    fn place(&mut self, problem: &Problem) -> Result<Vec<DeviceAddress>> {
        problem
            .counts()
            .iter()
            .try_for_each(|count| count.evaluate_extent(&problem.sizes).map(drop))?;
        let (mut buffers, mut margins) = (Vec::new(), Vec::new());
        for (operand, reach) in problem.buffers.iter().zip(reaches(problem)?) {
            let bytes = |elements: i64| {
                (elements.unsigned_abs().min(1 << 44) as usize * operand.dtype.size())
                    .next_multiple_of(ALIGNMENT)
            };
            margins.push(bytes(reach.start) as u64);
            buffers.push((operand.dtype, bytes(reach.start) + bytes(reach.end)));
        }
        if let Work::Attention(Attention { bias: Some(mask), .. }) = &problem.work {
            // Integers are filled with zeros.
            buffers[mask.buffer].0 = DType::U8;
        }
        // As any type, the pattern of f32 has numbers near 1.
        factors(&problem.work).into_iter().for_each(|buffer| buffers[buffer].0 = DType::F32);
        Ok(self
            .allot(&buffers)?
            .into_iter()
            .zip(margins)
            .map(|(start, margin)| start + margin)
            .collect())
    }

    /// Stretches from end to end of each buffer that the problem writes.
    fn samples(&self, problem: &Problem, starts: &[DeviceAddress]) -> Result<Vec<Tensor>> {
        let mut samples = Vec::new();
        // How a row's moments are shared among its parts depends on the tile.
        let is_plain = |&buffer: &BufferId| problem.buffers[buffer].moment_parts.is_none();
        for buffer in problem.work.writes().into_iter().filter(is_plain) {
            let Operand { dtype, elements, .. } = &problem.buffers[buffer];
            let elements = elements.evaluate_extent(&problem.sizes)?;
            let mut sample = Tensor::zeros(*dtype, &[elements.min(SAMPLE_ELEMENTS)])?;
            let last = elements.div_ceil(SAMPLE_ELEMENTS).clamp(2, SAMPLES_PER_BUFFER) - 1;
            for first in (0..=last).map(|at| at * elements.saturating_sub(SAMPLE_ELEMENTS) / last) {
                self.stream
                    .download(sample.bytes_mut(), starts[buffer] + (first * dtype.size()) as u64)?;
                samples.push(sample.clone());
            }
        }
        Ok(samples)
    }

    fn fill_with_pattern(&self, from: usize, to: DeviceAddress, bytes: usize) -> Result<()> {
        let mut filled = bytes.min(PATTERN_BYTES);
        self.stream.copy(to, self.pattern.address() + from as u64, filled)?;
        while filled < bytes {
            self.stream.copy(to + filled as u64, to, filled.min(bytes - filled))?;
            filled *= 2;
        }
        Ok(())
    }
}

/// The elements of each buffer that kernels may touch. Stand-in sizes need not be valid for the
/// model, so these can lie outside the buffer: a sequence may outrun its table of positions.
pub fn reaches(problem: &Problem) -> Result<Vec<Range<i64>>> {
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
        Work::Region(_) | Work::Together(_) => {
            problem.work.regions().iter().try_for_each(|region| {
                let loads = region.loads().map(|load| (&load.access, &load.lookups[..]));
                loads
                    .chain(region.stores.iter().map(|store| (&store.access, &[][..])))
                    .try_for_each(|(access, lookups)| {
                        let steps =
                            region.loops.iter().map(|each| &each.extent).zip(&access.at.strides);
                        let jumps = lookups.iter().map(|lookup| (&lookup.bound, &lookup.stride));
                        widen(access.buffer, &access.at.offset, steps.chain(jumps).collect())
                    })
            })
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
