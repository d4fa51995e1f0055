//! One caller's stream, arena and replays for a program.

use std::sync::Arc;

use super::backend::no_device;
use super::codegen::Addresses;
use super::driver::{Device, DeviceAddress, DeviceBuffer, Graph, PinnedBuffer, Stream};
use super::program::{ALIGNMENT, Call, Linked, Place, Program, Variant};
use super::staging::Staging;
use crate::ir::{Origins, Sizes};
use crate::plan::Arena;
use crate::target::{Argument, DeviceTensor, Runner, StepTime, index_error};
use crate::{Error, Result, Tensor};

/// How many sets of sizes and addresses keep their launches and graph.
const MOST_BINDINGS: usize = 32;
/// A start and an end: see `kernels/stamps.hip`.
type Stamps = [u64; 2];

pub struct GpuRunner {
    program: Arc<Program>,
    stream: Stream,
    arena: DeviceBuffer,
    /// The code of a lookup that failed. Kernels write it across the bus, so reading it costs no copy.
    status: Option<PinnedBuffer>,
    staging: Staging,
    /// The most recently used is last.
    bindings: Vec<Binding>,
    uses_graphs: bool,
    /// For each step, in two timed runs.
    stamps: Option<DeviceBuffer>,
}

/// The launches of a run with certain sizes and addresses.
struct Binding {
    sizes: Sizes,
    /// Those of the inputs, then of the outputs.
    addresses: Vec<DeviceAddress>,
    stamps: DeviceAddress,
    calls: Vec<Call>,
    graph: Option<Graph>,
}

impl GpuRunner {
    pub fn new(program: Arc<Program>, device: &Device) -> Result<Self> {
        Ok(Self {
            stream: device.stream()?,
            arena: device.allocate(0)?,
            status: (!program.faults.is_empty()).then(|| device.allocate_pinned(4)).transpose()?,
            staging: Staging::default(),
            bindings: Vec::new(),
            uses_graphs: !program.plain_launches,
            stamps: None,
            program,
        })
    }

    /// Queues a run: by plain launches the first time that it is seen, and as a graph from then on.
    fn launch(
        &mut self,
        sizes: &Sizes,
        inputs: &[Argument],
        outputs: &[Argument],
        stamps: DeviceAddress,
    ) -> Result<()> {
        let addresses = || {
            inputs
                .iter()
                .chain(outputs)
                .map(|argument| argument.as_device().map(DeviceTensor::address))
        };
        let known = self.bindings.iter().rposition(|binding| {
            let is_same = binding
                .addresses
                .iter()
                .map(|&address| Some(address))
                .eq(addresses().map(Result::ok));
            is_same && binding.stamps == stamps && binding.sizes == *sizes
        });
        let mut binding = match known {
            Some(position) => self.bindings.remove(position),
            None => self.bind(sizes, addresses().collect::<Result<_>>()?, inputs.len(), stamps)?,
        };
        let stream = &self.stream;
        // SAFETY: the program and the arena outlive the bindings, the arguments are where they were
        // when bound, and freeing device memory waits for queued work.
        let enqueue = || binding.calls.iter().try_for_each(|call| unsafe { call.enqueue(stream) });
        if known.is_some() && binding.graph.is_none() && self.uses_graphs && binding.calls.len() > 1
        {
            let captured = stream.capture(enqueue);
            binding.graph =
                captured.inspect_err(|error| tracing::warn!("using plain launches: {error}")).ok();
            self.uses_graphs = binding.graph.is_some();
        }
        // SAFETY: as above.
        binding.graph.as_ref().map_or_else(enqueue, |graph| unsafe { stream.replay(graph) })?;
        if self.bindings.len() == MOST_BINDINGS {
            self.bindings.remove(0);
        }
        self.bindings.push(binding);
        Ok(())
    }

    fn bind(
        &mut self,
        sizes: &Sizes,
        addresses: Vec<DeviceAddress>,
        inputs: usize,
        stamps: DeviceAddress,
    ) -> Result<Binding> {
        if let Some(address) = addresses.iter().find(|&address| address % 16 != 0) {
            return Err(Error::invalid_input(format!(
                "the device buffer at {address:#x} is not aligned to 16 bytes"
            )));
        }
        let program = self.program.clone();
        let (mut launches, mut is_written) = (Vec::new(), vec![false; program.buffers.len()]);
        for (number, step) in program.steps.iter().enumerate() {
            let Some(Variant { kernels, buffers, .. }) = step.variant(sizes)? else { continue };
            for Linked { kernel, function, is_shared } in kernels {
                if !(*is_shared && kernel.writes.iter().all(|&id| is_written[buffers[id]])) {
                    kernel.writes.iter().for_each(|&id| is_written[buffers[id]] = true);
                    launches.push((
                        number,
                        kernel,
                        function.as_ref().ok_or_else(no_device)?,
                        buffers,
                    ));
                }
            }
        }
        let touched: Vec<Vec<_>> = (launches.iter())
            .map(|(_, kernel, _, buffers)| {
                kernel.reads.iter().chain(&kernel.writes).map(|&id| buffers[id]).collect()
            })
            .collect();
        let mut lengths = vec![0; program.buffers.len()];
        for &id in touched
            .iter()
            .flatten()
            .filter(|&&id| matches!(program.buffers[id].place, Place::Arena))
        {
            lengths[id] = program.buffers[id].bytes.evaluate_extent(sizes)?;
        }
        let layout = Arena::from_uses(&lengths, &touched, ALIGNMENT)?;
        self.reserve(layout.bytes)?;

        let address = |id: usize| match program.buffers[id].place {
            Place::Input(position) => addresses[position],
            Place::Output(position) => addresses[inputs + position],
            Place::Loaded(address) => address,
            Place::Arena => self.arena.address() + layout.offsets[id] as u64,
            Place::Pending(_) => unreachable!("constants that steps read are loaded"),
        };
        let fault = |origins: &Origins| {
            let code = program
                .faults
                .iter()
                .position(|known| known == origins)
                .map_or(0, |position| position + 1);
            [self.status.as_ref().map_or(0, PinnedBuffer::address), code as u64]
        };
        let mut calls = Vec::with_capacity(launches.len());
        for (step, kernel, function, buffers) in launches {
            let stamps = if stamps == 0 { 0 } else { stamps + (step * size_of::<Stamps>()) as u64 };
            let at = Addresses { buffer: &|id| address(buffers[id]), fault: &fault, stamps };
            let call = Call::new(kernel, function, self.stream.device(), sizes, &at);
            calls.extend(call.map_err(|error| error.at_nodes(&program.steps[step].origins))?);
        }
        Ok(Binding { sizes: sizes.clone(), addresses, stamps, calls, graph: None })
    }

    /// Grows the arena, by at least an eighth so that slowly rising sizes do not move it every time.
    fn reserve(&mut self, bytes: usize) -> Result<()> {
        let held = self.arena.bytes();
        if bytes > held {
            self.stream.synchronize()?;
            self.bindings.clear();
            self.arena = self.stream.device().allocate(0)?;
            self.arena = self.stream.device().allocate(bytes.max(held + held / 8))?;
        }
        Ok(())
    }
}

impl Runner for GpuRunner {
    fn enqueue(
        &mut self,
        sizes: &Sizes,
        inputs: &[Argument],
        outputs: &mut [Argument],
    ) -> Result<()> {
        self.launch(sizes, inputs, outputs, 0)
    }

    fn wait(&mut self) -> Result<()> {
        self.stream.synchronize()?;
        self.staging.reset();
        let Some(status) = &mut self.status else { return Ok(()) };
        let code: u32 = bytemuck::pod_read_unaligned(status);
        status.fill(0);
        code.checked_sub(1)
            .map_or(Ok(()), |fault| Err(index_error(&self.program.faults[fault as usize])))
    }

    /// A step's time runs from the end of the one before to its own, so the times add up to the run's.
    fn time_steps(
        &mut self,
        sizes: &Sizes,
        inputs: &[Argument],
        outputs: &mut [Argument],
    ) -> Result<Vec<StepTime>> {
        let (device, steps) = (self.stream.device().clone(), self.program.steps.len());
        let bytes = steps * size_of::<Stamps>();
        let memory = self.stamps.take().map_or_else(|| device.allocate(2 * bytes), Ok)?;
        let address = self.stamps.insert(memory).address();
        self.stream.fill(address, 0, 2 * bytes)?;
        // Devices' clocks tick at various rates. The time between two runs' ends gives this one's.
        let ends = [device.timed_event()?, device.timed_event()?];
        for (run, end) in ends.iter().enumerate() {
            self.launch(sizes, inputs, outputs, address + (run * bytes) as u64)?;
            self.stream.record(end)?;
        }
        let mut stamps = vec![Stamps::default(); 2 * steps];
        self.stream.download(bytemuck::cast_slice_mut(&mut stamps), address)?;
        self.wait()?;

        let (first, second) = stamps.split_at(steps);
        let end_of = |run: &[Stamps]| run.iter().map(|[_, end]| *end).max().unwrap_or(0);
        let (period, ticks) =
            (ends[1].elapsed_since(&ends[0])?, end_of(second).saturating_sub(end_of(first)).max(1));
        let time = |count: u64| period.mul_f64(count as f64 / ticks as f64);
        let origin = second.iter().map(|[start, _]| *start).find(|&start| start != 0).unwrap_or(0);
        let mut now = origin;
        let times = second.iter().map(|&[_, end]| {
            let start = now;
            now = now.max(end);
            StepTime { start: time(start - origin), duration: time(now - start) }
        });
        Ok(times.collect())
    }

    fn copy_to_device(&mut self, from: &Tensor, to: &DeviceTensor) -> Result<()> {
        self.staging.upload(&self.stream, to.address(), from.bytes())
    }

    fn copy_to_host(&mut self, from: &DeviceTensor, to: &mut Tensor) -> Result<()> {
        self.staging.download(&self.stream, to.bytes_mut(), from.address())?;
        self.wait()
    }
}

impl Drop for GpuRunner {
    fn drop(&mut self) {
        // Queued work still uses the kernels, the status word and the staging memory.
        if let Err(error) = self.stream.synchronize() {
            tracing::debug!("{error}");
        }
    }
}
