//! One caller's stream, arena and replays for a program.

use std::sync::Arc;
use std::time::Duration;

use super::binding::{Binder, Binding, Setting, Stamps};
use super::driver::{Device, DeviceAddress, DeviceBuffer, Graph, PinnedBuffer, Stream};
use super::follower::Follower;
use super::program::Program;
use super::repeater::Repeater;
use super::schedule::Schedule;
use super::staging::Staging;
use crate::ir::Sizes;
use crate::target::{
    Argument, DeviceTensor, NativeStream, Repetition, Runner, StepTime, index_error,
};
use crate::{ErrorKind, Result, Tensor};

/// How many sets of sizes and addresses keep their launches and graph.
const MOST_BINDINGS: usize = 32;
const MOST_REPEATS_IN_GRAPH: usize = 20;

pub struct GpuRunner {
    program: Arc<Program>,
    stream: Stream,
    arena: DeviceBuffer,
    /// The code of a lookup that failed. Kernels write it across the bus, so reading it costs no copy.
    status: Option<PinnedBuffer>,
    staging: Staging,
    /// The most recently used is last.
    bindings: Vec<Binding>,
    repeater: Repeater,
    follower: Option<Follower>,
    may_follow: bool,
    /// Whether the last run was the follower's.
    has_followed: bool,
    /// The one that was used last.
    schedule: Option<Arc<Schedule>>,
    uses_graphs: bool,
    /// Whether branches are faster side by side, once that has been tried.
    forks: Option<bool>,
    /// For each step, in two timed runs.
    stamps: Option<DeviceBuffer>,
}

impl GpuRunner {
    pub fn new(program: Arc<Program>, device: &Device) -> Result<Self> {
        let uses_graphs = !program.plain_launches && device.replays_graphs();
        Ok(Self {
            stream: device.stream()?,
            arena: device.allocate(0)?,
            status: (!program.faults.is_empty()).then(|| device.allocate_pinned(4)).transpose()?,
            staging: Staging::default(),
            bindings: Vec::new(),
            repeater: Repeater::new(device, uses_graphs)?,
            follower: None,
            may_follow: uses_graphs && !program.caches.is_empty(),
            has_followed: false,
            schedule: None,
            uses_graphs,
            forks: None,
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
        stamps: Option<DeviceAddress>,
    ) -> Result<()> {
        let addresses = |arguments: &[Argument]| {
            arguments
                .iter()
                .map(|argument| Ok(argument.as_device()?.address()))
                .collect::<Result<_>>()
        };
        let setting = Setting {
            sizes: sizes.clone(),
            inputs: addresses(inputs)?,
            outputs: addresses(outputs)?,
            stamps,
        };
        self.has_followed = self.follow(&setting)?;
        if self.has_followed {
            return Ok(());
        }
        let binding = match self.bindings.iter().rposition(|binding| binding.setting == setting) {
            Some(position) => {
                let known = self.bindings.remove(position);
                self.launch_again(known)?
            }
            None => self.launch_new(setting)?,
        };
        if self.bindings.len() == MOST_BINDINGS {
            self.bindings.remove(0);
        }
        self.bindings.push(binding);
        Ok(())
    }

    /// Replays the follower, if this run of a program with caches launches the kernels that it has, or
    /// those that the run before launched at other sizes.
    fn follow(&mut self, setting: &Setting) -> Result<bool> {
        if !self.may_follow || setting.stamps.is_some() {
            return Ok(false);
        }
        let program = self.program.clone();
        if !self.follower.as_ref().is_some_and(|follower| follower.expects(setting)) {
            let schedule = self.schedule_for(setting)?;
            match self.move_follower(schedule, setting) {
                Ok(true) => {}
                Err(error) if error.kind() == ErrorKind::Unsupported => {
                    tracing::debug!("using plain launches for new sizes: {error}");
                    (self.follower, self.may_follow) = (None, false);
                    return Ok(false);
                }
                other => return other,
            }
        }
        let binder = binder(&program, &self.stream, &self.arena, &self.status);
        let Some(follower) = &mut self.follower else { return Ok(false) };
        // SAFETY: as in `launch_again`.
        unsafe { follower.run(&binder, &self.stream, setting.clone()) }.map(|()| true)
    }

    fn move_follower(&mut self, schedule: Arc<Schedule>, setting: &Setting) -> Result<bool> {
        if self.follower.as_ref().is_none_or(|follower| follower.schedule.picks != schedule.picks) {
            let is_alike = |last: &mut Binding| {
                !self.has_followed
                    && last.setting.sizes != setting.sizes
                    && last.schedule.picks == schedule.picks
            };
            let Some(last) = self.bindings.pop_if(is_alike) else { return Ok(false) };
            self.follower = Some(Follower::new(last, &self.stream)?);
        }
        let binder = binder(&self.program, &self.stream, &self.arena, &self.status);
        let moved = self.follower.as_mut().map(|it| it.move_to(&binder, schedule, setting.clone()));
        Ok(moved.transpose()?.is_some())
    }

    /// Also makes room for it in the arena.
    fn schedule_for(&mut self, Setting { sizes, stamps, .. }: &Setting) -> Result<Arc<Schedule>> {
        let program = &*self.program;
        // Steps that overlap have no times of their own, and a follower has one stream.
        let may_fork = self.uses_graphs
            && self.forks != Some(false)
            && stamps.is_none()
            && program.caches.is_empty();
        let schedule = match self.schedule.take() {
            Some(last) if last.suits(program, sizes, may_fork)? => last,
            last => Schedule::new(program, sizes, may_fork, last.as_deref())?.into(),
        };
        self.reserve(schedule.arena.bytes)?;
        Ok(self.schedule.insert(schedule).clone())
    }

    fn launch_new(&mut self, setting: Setting) -> Result<Binding> {
        let schedule = self.schedule_for(&setting)?;
        let binder = binder(&self.program, &self.stream, &self.arena, &self.status);
        // SAFETY: the program and the arena outlive the bindings, and freeing device memory waits
        // for queued work.
        unsafe { Binding::launch(&binder, schedule, setting, &self.stream) }
    }

    fn launch_again(&mut self, mut binding: Binding) -> Result<Binding> {
        if binding.graph.is_none() && self.uses_graphs && binding.calls.len() > 1 {
            let captured = self.capture(&binding);
            binding.graph =
                captured.inspect_err(|error| tracing::warn!("using plain launches: {error}")).ok();
            self.uses_graphs = binding.graph.is_some();
        }
        // SAFETY: as in `launch_new`; the arguments are where they were when bound.
        unsafe {
            match &binding.graph {
                Some(graph) => self.stream.replay(graph)?,
                None => binding.enqueue(&self.stream)?,
            }
        }
        Ok(binding)
    }

    /// Drivers differ in what a fork costs, so the first graph with branches is raced against one
    /// without. Both give the same bits.
    fn capture(&mut self, binding: &Binding) -> Result<Graph> {
        match self.forks {
            Some(true) if binding.has_branches() => return binding.capture_branches(&self.stream),
            None if binding.has_branches() => {}
            _ => return binding.capture(&self.stream),
        }
        let serial = binding.capture(&self.stream)?;
        self.forks = Some(false);
        let forked = binding.capture_branches(&self.stream);
        let Ok(forked) = forked.inspect_err(|error| tracing::debug!("no forks: {error}")) else {
            return Ok(serial);
        };
        let (serial_time, forked_time) = (self.time(&serial)?, self.time(&forked)?);
        tracing::debug!("a run takes {serial_time:?} in one stream and {forked_time:?} with forks");
        self.forks = Some(forked_time < serial_time);
        Ok(if forked_time < serial_time { forked } else { serial })
    }

    /// A run writes only its outputs and the arena, so it can be repeated.
    fn time(&self, graph: &Graph) -> Result<Duration> {
        let [start, end] =
            [self.stream.device().timed_event()?, self.stream.device().timed_event()?];
        // The first replay uploads the graph.
        for event in [&start, &end, &end] {
            // SAFETY: as in `launch_again`.
            unsafe { self.stream.replay(graph)? };
            self.stream.record(event)?;
        }
        end.elapsed_since(&start)
    }

    /// Grows the arena, by at least an eighth so that slowly rising sizes do not move it every time.
    fn reserve(&mut self, bytes: usize) -> Result<()> {
        let held = self.arena.bytes();
        if bytes > held {
            self.stream.synchronize()?;
            self.bindings.clear();
            self.follower.iter_mut().for_each(Follower::unbind);
            self.arena = self.stream.device().allocate(0)?;
            self.arena = self.stream.device().allocate(bytes.max(held + held / 8))?;
        }
        Ok(())
    }
}

fn binder<'a>(
    program: &'a Program,
    stream: &'a Stream,
    arena: &DeviceBuffer,
    status: &Option<PinnedBuffer>,
) -> Binder<'a> {
    let status = status.as_ref().map_or(0, PinnedBuffer::address);
    Binder { program, device: stream.device(), arena: arena.address(), status }
}

impl Runner for GpuRunner {
    fn enqueue(
        &mut self,
        sizes: &Sizes,
        inputs: &[Argument],
        outputs: &mut [Argument],
    ) -> Result<()> {
        self.launch(sizes, inputs, outputs, None)
    }

    fn repeat(&mut self, sizes: &Sizes, repetition: &Repetition) -> Result<()> {
        let setting =
            Setting { sizes: sizes.clone(), inputs: vec![], outputs: vec![], stamps: None };
        let schedule = self.schedule_for(&setting)?;
        let binder = binder(&self.program, &self.stream, &self.arena, &self.status);
        let body = (&binder, &*schedule, sizes);
        // SAFETY: as in `launch_new`.
        unsafe { self.repeater.run(body, repetition, &self.stream, &mut self.staging) }
    }

    fn stream(&self) -> Option<NativeStream> {
        Some(self.stream.native())
    }

    fn wait(&mut self) -> Result<()> {
        self.stream.synchronize_unless(crate::interrupt::check)?;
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
            self.launch(sizes, inputs, outputs, Some(address + (run * bytes) as u64))?;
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
            let start = time(now - origin);
            now = now.max(end);
            // Perfetto drops a step that overlaps the one before, even by a rounded nanosecond.
            StepTime { start, duration: time(now - origin) - start }
        });
        Ok(times.collect())
    }

    /// The runs are captured together, so that the host's pace does not show.
    fn time_repeats(&mut self, runs: usize, samples: usize) -> Result<Option<Vec<Duration>>> {
        let Some(binding) = self.bindings.last().filter(|_| self.uses_graphs && !self.has_followed)
        else {
            return Ok(None);
        };
        let (stream, replays) = (&self.stream, runs.div_ceil(MOST_REPEATS_IN_GRAPH));
        let repeats = runs.div_ceil(replays);
        // SAFETY: as in `launch_again`; the caller still holds the last run's arguments and results.
        let enqueue = || (0..repeats).try_for_each(|_| unsafe { binding.enqueue(stream) });
        let Ok(graph) = stream.capture(enqueue) else { return Ok(None) };
        let [start, end] = [stream.device().timed_event()?, stream.device().timed_event()?];
        let sample = |replays: usize| {
            stream.record(&start)?;
            // SAFETY: as above.
            (0..replays).try_for_each(|_| unsafe { stream.replay(&graph) })?;
            stream.record(&end)?;
            Ok(end.elapsed_since(&start)?.div_f64((replays * repeats) as f64))
        };
        // The first replay uploads the graph.
        sample(1)?;
        (0..samples).map(|_| sample(replays)).collect::<Result<_>>().map(Some)
    }

    fn copy_to_device(&mut self, from: &Tensor, to: &DeviceTensor) -> Result<()> {
        self.staging.upload(&self.stream, to.address(), from.bytes())
    }

    fn copy_to_host(&mut self, from: &DeviceTensor, to: &mut Tensor) -> Result<()> {
        match to.is_pinned() {
            true => self.stream.download(to.bytes_mut(), from.address())?,
            false => self.staging.download(&self.stream, to.bytes_mut(), from.address())?,
        }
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
