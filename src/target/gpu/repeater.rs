//! Queues all iterations of a loop, with no wait for the host.
//!
//! Iterations go in batches. Each writes its outputs to a slot of a ring, where the next finds them,
//! so all batches have the same addresses and one graph serves them. Between batches, the counters are
//! replaced and the rings of stacked outputs are copied out.

use super::binding::{Binder, Setting};
use super::call::Call;
use super::driver::{Device, DeviceAddress, DeviceBuffer, Graph, Stream};
use super::interop::ALIGNMENT;
use super::schedule::Schedule;
use super::staging::Staging;
use crate::ir::Sizes;
use crate::target::{Feed, Repetition};
use crate::{Result, interrupt};

/// The limits of one batch.
const MOST_ITERATIONS: usize = 64;
const MOST_LAUNCHES: usize = 256;
const MOST_STACKED_BYTES: usize = 16 << 20;
/// How many batches keep their launches and graph.
const MOST_BATCHES: usize = 8;
const SLOT_ALIGNMENT: usize = ALIGNMENT as usize;

pub struct Repeater {
    /// The counters, then the rings.
    memory: DeviceBuffer,
    /// The most recently used is last.
    batches: Vec<Batch>,
    uses_graphs: bool,
}

struct Batch {
    /// The first iteration's setting, the number of iterations and the arena.
    key: (Setting, usize, DeviceAddress),
    calls: Vec<Call>,
    graph: Option<Graph>,
}

/// Where one output lies in each iteration.
struct Ring {
    offset: usize,
    bytes: usize,
    slots: usize,
}

/// Where a loop's values lie in a repeater's memory.
struct Layout {
    /// In a whole batch. It is even, so that rings of two slots start each batch alike.
    iterations: usize,
    rings: Vec<Ring>,
    bytes: usize,
}

impl Layout {
    fn new(repetition: &Repetition, launches: usize) -> Self {
        let Repetition { output_bytes, stacks, .. } = repetition;
        let stacked: usize = stacks.iter().map(|&(output, _)| output_bytes[output]).sum();
        let most = (MOST_LAUNCHES / launches.max(1)).min(MOST_STACKED_BYTES / stacked.max(1));
        let iterations = most.clamp(2, MOST_ITERATIONS) / 2 * 2;
        let mut end = MOST_ITERATIONS * SLOT_ALIGNMENT;
        let ring = |(output, &bytes): (usize, &usize)| {
            let slots = if stacks.iter().any(|stack| stack.0 == output) { iterations } else { 2 };
            let ring = Ring { offset: end, bytes, slots };
            end += (ring.stride() * slots).next_multiple_of(super::call::ALIGNMENT);
            ring
        };
        let rings = output_bytes.iter().enumerate().map(ring).collect();
        Self { iterations, rings, bytes: end }
    }
}

impl Ring {
    fn stride(&self) -> usize {
        self.bytes.next_multiple_of(SLOT_ALIGNMENT)
    }

    fn slot(&self, memory: DeviceAddress, iteration: usize) -> DeviceAddress {
        memory + (self.offset + iteration % self.slots * self.stride()) as u64
    }

    fn slot_before(&self, memory: DeviceAddress, iteration: usize) -> DeviceAddress {
        self.slot(memory, iteration + self.slots - 1)
    }

    /// Queues copying the first `count` slots to a dense tensor.
    fn copy_out(
        &self,
        stream: &Stream,
        memory: DeviceAddress,
        count: usize,
        to: DeviceAddress,
    ) -> Result<()> {
        let together = if self.stride() == self.bytes { count } else { 1 };
        (0..count).step_by(together).try_for_each(|at| {
            stream.copy(to + (at * self.bytes) as u64, self.slot(memory, at), together * self.bytes)
        })
    }
}

impl Repeater {
    pub fn new(device: &Device, uses_graphs: bool) -> Result<Self> {
        Ok(Self { memory: device.allocate(0)?, batches: Vec::new(), uses_graphs })
    }

    /// # Safety
    /// The program, the arena and the repetition's tensors must live until the work has run.
    pub unsafe fn run(
        &mut self,
        (binder, schedule, sizes): (&Binder, &Schedule, &Sizes),
        repetition: &Repetition,
        stream: &Stream,
        staging: &mut Staging,
    ) -> Result<()> {
        let layout = Layout::new(repetition, schedule.picks.len());
        if layout.bytes > self.memory.bytes() {
            stream.synchronize()?;
            self.batches.clear();
            self.memory = stream.device().allocate(layout.bytes)?;
        }
        let (memory, rings) = (self.memory.address(), &layout.rings);
        let setting = |iteration: usize| {
            let input = |feed: &Feed| match feed {
                Feed::Counter => memory + (iteration * SLOT_ALIGNMENT) as u64,
                Feed::Fixed(tensor) => tensor.address(),
                Feed::Carried { output, .. } => rings[*output].slot_before(memory, iteration),
            };
            let outputs = rings.iter().map(|ring| ring.slot(memory, iteration)).collect();
            let inputs = repetition.feeds.iter().map(input).collect();
            Setting { sizes: sizes.clone(), inputs, outputs, stamps: None }
        };

        for feed in &repetition.feeds {
            if let Feed::Carried { first, output } = feed {
                stream.copy(
                    rings[*output].slot_before(memory, 0),
                    first.address(),
                    first.bytes(),
                )?;
            }
        }
        for first in (0..repetition.count).step_by(layout.iterations) {
            interrupt::check()?;
            let count = layout.iterations.min(repetition.count - first);
            if repetition.feeds.iter().any(|feed| matches!(feed, Feed::Counter)) {
                let counters = (first..first + count).map(|at| [at as i64; SLOT_ALIGNMENT / 8]);
                staging.upload(stream, memory, bytemuck::cast_slice(&Vec::from_iter(counters)))?;
            }
            let bind = || {
                let mut calls = Vec::new();
                for iteration in 0..count {
                    calls.extend(
                        binder.calls(schedule, &setting(iteration))?.collect::<Result<Vec<_>>>()?,
                    );
                }
                Ok(calls)
            };
            // SAFETY: passed on to the caller.
            unsafe { self.launch((setting(0), count, binder.arena), &bind, stream)? };
            for (output, stack) in &repetition.stacks {
                let ring = &rings[*output];
                ring.copy_out(
                    stream,
                    memory,
                    count,
                    stack.address() + (first * ring.bytes) as u64,
                )?;
            }
        }
        repetition.lasts.iter().try_for_each(|(output, last)| {
            stream.copy(
                last.address(),
                rings[*output].slot(memory, repetition.count - 1),
                last.bytes(),
            )
        })
    }

    /// Queues a batch: by plain launches the first time that it is seen, and as a graph from then on.
    unsafe fn launch(
        &mut self,
        key: (Setting, usize, DeviceAddress),
        bind: &dyn Fn() -> Result<Vec<Call>>,
        stream: &Stream,
    ) -> Result<()> {
        let known = self.batches.iter().rposition(|batch| batch.key == key);
        let mut batch = match known {
            Some(position) => self.batches.remove(position),
            None => Batch { key, calls: bind()?, graph: None },
        };
        // SAFETY: the key holds every address that the calls were bound to, and the caller answers for those.
        let enqueue = || batch.calls.iter().try_for_each(|call| unsafe { call.enqueue(stream) });
        if known.is_some() && batch.graph.is_none() && self.uses_graphs {
            let captured = stream.capture(enqueue);
            batch.graph =
                captured.inspect_err(|error| tracing::warn!("using plain launches: {error}")).ok();
            self.uses_graphs = batch.graph.is_some();
        }
        // SAFETY: as above.
        batch.graph.as_ref().map_or_else(enqueue, |graph| unsafe { stream.replay(graph) })?;
        if self.batches.len() == MOST_BATCHES {
            self.batches.remove(0);
        }
        self.batches.push(batch);
        Ok(())
    }
}
