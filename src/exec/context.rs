//! One caller's state, and the loop that runs a routine's stages.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::pool::Pool;
use super::schedule::{Action, Routine, StageId};
use super::{Call, ParameterMap, Shared, binding};
use crate::ir::{Dim, Sizes, Type};
use crate::target::{Argument, Caches, DeviceTensor, NativeStream, Runner, StepTime};
use crate::{DType, Error, ErrorKind, Result, Tensor, fork, interrupt};

/// One caller's memory, stream and replays for one compiled variant of a program.
pub(super) struct Instance {
    shared: Arc<Shared>,
    state: State,
}

/// One execution of one step.
#[derive(Clone, Copy, Debug)]
pub struct StepProfile {
    /// A position in [`super::Executable::steps`].
    pub step: usize,
    /// Counted from the start of the run.
    pub start: Duration,
    pub duration: Duration,
    pub flops: u64,
    pub bytes: u64,
}

impl Instance {
    pub(super) fn new(shared: Arc<Shared>) -> Result<Self> {
        let mut state = State::default();
        for stage in &shared.schedule.stages {
            let pools = |count| std::iter::repeat_with(Pool::default).take(count).collect();
            state.runners.push(match &stage.action {
                Action::Segment { compiled, .. } => Some(compiled.clone().runner()?),
                _ => None,
            });
            state.stages.push(StageState {
                sizes: None,
                shapes: Vec::new(),
                uploads: pools(stage.inputs.len()),
                results: pools(stage.outputs.len()),
            });
        }
        Ok(Self { shared, state })
    }

    pub fn enqueue(&mut self, arguments: &ParameterMap, request: Call) -> Result<Vec<Argument>> {
        fork::revive_thread_pool();
        let (shared, state) = (&*self.shared, &mut self.state);
        let (main, on_device) = (&shared.schedule.main, shared.takes_device_buffers());
        let due = (on_device || request.gate.is_none()).then_some(on_device);
        let arguments = binding::arguments(&main.parameters, arguments, due)?;
        let mut run = Run { shared, state, request, appends: false };
        if run.may_append(&arguments) {
            // An earlier run's failure must not pass for that of the first try.
            run.state.wait()?;
            run.appends = true;
        }
        if let Some(gate) = request.gate {
            let state = &mut *run.state;
            // All else that touches the arguments waits for this runner first.
            let first = main.stages.iter().copied().find(|&id| state.runners[id].is_some());
            gate(first.map(|id| state.runner(id)).transpose()?.and_then(|runner| runner.stream()))?;
        }
        let mut results = run.call_main(arguments)?;
        if on_device || request.results_on_device {
            let stays = |at: &usize| on_device || !request.results_on_host.contains(at);
            (0..results.len()).filter(stays).try_for_each(|at| run.upload(&mut results[at]))?;
        }
        Ok(results)
    }

    pub fn wait(&mut self) -> Result<()> {
        self.state.wait()
    }

    /// The stream that has work in flight.
    pub fn stream(&self) -> Option<NativeStream> {
        self.state.runners[self.state.busy?].as_ref()?.stream()
    }

    /// Has the device repeat and time the run that was queued last, if one runner did all of it.
    pub fn time_repeats(&mut self, runs: usize, samples: usize) -> Result<Option<Vec<Duration>>> {
        let stages = self.shared.schedule.stages.iter();
        let working = stages.filter(|stage| !matches!(stage.action, Action::Require(_))).count();
        match self.state.busy.filter(|_| working == 1) {
            Some(id) => self.state.runner(id)?.time_repeats(runs, samples),
            None => Ok(None),
        }
    }

    pub fn profile(&mut self, arguments: &ParameterMap, call: Call) -> Result<Vec<StepProfile>> {
        self.wait()?;
        self.state.profile = Some(Profile::default());
        let outcome = self.enqueue(arguments, call).and_then(|_| self.wait());
        let profile = self.state.profile.take().unwrap_or_default();
        outcome.map(|()| profile.steps)
    }
}

#[derive(Default)]
pub(super) struct State {
    stages: Vec<StageState>,
    /// For each stage that is a segment.
    runners: Vec<Option<Box<dyn Runner>>>,
    /// The one runner that may have work in flight. Waiting for it before using another orders them.
    busy: Option<StageId>,
    profile: Option<Profile>,
    /// Whether the sequence that is being decoded has had to write into its caches' pasts.
    pub writes_into_pasts: bool,
}

struct StageState {
    /// The sizes that were last checked, or that `shapes` are for.
    sizes: Option<Sizes>,
    shapes: Vec<Vec<usize>>,
    /// Device copies of the inputs that arrive on the host.
    uploads: Vec<Pool>,
    results: Vec<Pool>,
}

#[derive(Default)]
struct Profile {
    steps: Vec<StepProfile>,
    /// When the last recorded stage ended.
    elapsed: Duration,
}

impl State {
    pub(super) fn wait(&mut self) -> Result<()> {
        let runner = self.busy.and_then(|id| self.runners[id].as_mut());
        let outcome = runner.map_or(Ok(()), |runner| runner.wait());
        if !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Interrupted) {
            self.busy = None;
        }
        outcome
    }

    pub(super) fn is_profiling(&self) -> bool {
        self.profile.is_some()
    }

    pub(super) fn runner(&mut self, id: StageId) -> Result<&mut dyn Runner> {
        if self.busy != Some(id) {
            self.wait()?;
            self.busy = Some(id);
        }
        match &mut self.runners[id] {
            Some(runner) => Ok(&mut **runner),
            None => Err(Error::internal("a stage that is no segment has no runner")),
        }
    }
}

/// A run in progress.
pub(super) struct Run<'a> {
    pub shared: &'a Shared,
    pub state: &'a mut State,
    pub request: Call<'a>,
    /// Whether caches that could be written anywhere are expected to be written only at their ends.
    pub appends: bool,
}

impl Run<'_> {
    /// Runs a routine in which the symbols of `sizes` have values.
    pub fn call(
        &mut self,
        routine: &Routine,
        arguments: Vec<Argument>,
        mut sizes: Sizes,
    ) -> Result<Vec<Argument>> {
        interrupt::check()?;
        binding::bind(routine.parameters.iter().map(|(_, ty)| ty), &arguments, &mut sizes)
            .map_err(|(at, error)| error.at(binding::place(&routine.parameters[at].0)))?;
        let mut slots = Vec::with_capacity(routine.slots);
        slots.extend(arguments.into_iter().map(Some));
        slots.resize(routine.slots, None);
        for (slot, tensor) in &routine.constants {
            slots[*slot] = Some(tensor.clone().into());
        }
        let read = |slots: &[Option<Argument>], list: &[usize]| {
            let value = |&slot: &usize| slots[slot].clone().expect("stages run in order");
            list.iter().map(value).collect::<Vec<_>>()
        };
        for &id in &routine.stages {
            let stage = &self.shared.schedule.stages[id];
            let inputs = read(&slots, &stage.inputs);
            let results = match &stage.action {
                Action::Require(requirements) => {
                    let checked = &mut self.state.stages[id].sizes;
                    if checked.as_ref() != Some(&sizes) {
                        requirements.check(&sizes)?;
                        *checked = Some(sizes.clone());
                    }
                    continue;
                }
                Action::Segment { compiled, results } => self
                    .segment(id, inputs, results, compiled.caches(), &sizes)
                    .map_err(|error| self.shared.listing.locate_shortage(id, &sizes, error))?,
                Action::Drive(driven) => self.drive(id, driven, inputs, &mut sizes)?,
            };
            stage.outputs.iter().zip(results).for_each(|(&slot, value)| slots[slot] = Some(value));
        }
        Ok(read(&slots, &routine.outputs))
    }

    fn segment(
        &mut self,
        id: StageId,
        mut inputs: Vec<Argument>,
        types: &[Type],
        caches: &[Caches],
        sizes: &Sizes,
    ) -> Result<Vec<Argument>> {
        let backend = &*self.shared.backend;
        let on_device = backend.has_device_memory();
        for (position, input) in inputs.iter_mut().enumerate() {
            if on_device && let Argument::Host(tensor) = input {
                *input = self.queue_upload(tensor, (id, position), id)?;
            }
        }
        let stage = &mut self.state.stages[id];
        if stage.sizes.as_ref() != Some(sizes) {
            stage.shapes = types.iter().map(|ty| ty.evaluate(sizes)).collect::<Result<_>>()?;
            stage.sizes = Some(sizes.clone());
        }
        let offer = |(position, (ty, shape)): (usize, (&Type, &Vec<usize>))| {
            let (schedule, result) = (&self.shared.schedule, (id, position));
            if !on_device {
                return Ok(self.request.placed(schedule, result, ty.dtype, shape)?.map(Into::into));
            }
            let fits = |it: &&DeviceTensor| (it.dtype(), it.shape()) == (ty.dtype, shape);
            Ok(self.request.destination(schedule, result).filter(fits).map(|it| it.clone().into()))
        };
        let offers = types.iter().zip(&stage.shapes).enumerate().map(offer);
        let mut placed = offers.collect::<Result<Vec<Option<Argument>>>>()?;
        let (mut sizes, mut is_cache) = (Cow::Borrowed(sizes), vec![false; inputs.len()]);
        for set in caches {
            self.place_caches(id, set, &mut inputs, &mut placed, sizes.to_mut())?;
            set.ports.iter().for_each(|&(input, _)| is_cache[input] = true);
        }
        let mut others = inputs.iter_mut().zip(is_cache).filter(|(_, is_cache)| !is_cache);
        others.try_for_each(|(input, _)| self.make_dense(input))?;

        let (stage, sizes) = (&mut self.state.stages[id], &*sizes);
        let is_placed: Vec<_> = placed.iter().map(Option::is_some).collect();
        let mut results = Vec::with_capacity(types.len());
        for (((pool, ty), shape), place) in
            stage.results.iter_mut().zip(types).zip(&stage.shapes).zip(placed)
        {
            results.push(match place {
                Some(buffer) => buffer,
                None if on_device => pool.device(backend, ty.dtype, shape)?.into(),
                None => pool.host(ty.dtype, shape)?.into(),
            });
        }
        if self.state.profile.is_some() {
            let times = self.state.runner(id)?.time_steps(sizes, &inputs, &mut results)?;
            self.record(id, &times, sizes);
        } else {
            self.state.runner(id)?.enqueue(sizes, &inputs, &mut results)?;
        }
        let pools = &mut self.state.stages[id].results;
        let lend = |(position, result): (usize, _)| match is_placed[position] {
            true => result,
            false => pools[position].lend(result),
        };
        Ok(results.into_iter().enumerate().map(lend).collect())
    }

    /// A buffer for a segment's result, with room for `capacity` positions along `axis`.
    pub fn roomy_result(
        &mut self,
        (id, position): (StageId, usize),
        dtype: DType,
        axis: usize,
        capacity: usize,
    ) -> Result<DeviceTensor> {
        let mut shape = self.state.stages[id].shapes[position].clone();
        let length = std::mem::replace(&mut shape[axis], capacity);
        Ok(self.pooled_result((id, position), dtype, &shape)?.with_room(axis, length))
    }

    /// A device buffer from the pool of a stage's result.
    pub fn pooled_result(
        &mut self,
        (id, position): (StageId, usize),
        dtype: DType,
        shape: &[usize],
    ) -> Result<DeviceTensor> {
        let pool = &mut self.state.stages[id].results[position];
        let buffer = pool.device(&*self.shared.backend, dtype, shape)?;
        pool.lend(buffer.clone().into());
        Ok(buffer)
    }

    /// Copies one input of a stage to the device, on the stream of `segment`.
    pub fn queue_upload(
        &mut self,
        tensor: &Tensor,
        (id, position): (StageId, usize),
        segment: StageId,
    ) -> Result<Argument> {
        let pool = &mut self.state.stages[id].uploads[position];
        let copy = pool.device(&*self.shared.backend, tensor.dtype(), tensor.shape())?;
        self.state.runner(segment)?.copy_to_device(tensor, &copy)?;
        Ok(self.state.stages[id].uploads[position].lend(copy.into()))
    }

    /// Moves a value to where the target computes, unless it is there.
    pub fn upload(&mut self, argument: &mut Argument) -> Result<()> {
        if let Argument::Host(tensor) = argument {
            *argument = self.shared.backend.upload(tensor)?;
        }
        Ok(())
    }

    /// Copies a stage's result to the host, behind all queued work.
    pub fn download(&mut self, id: StageId, argument: &Argument) -> Result<Argument> {
        let argument = &mut argument.clone();
        self.make_dense(argument)?;
        let (Argument::Device(from), Some(busy)) = (&*argument, self.state.busy) else {
            return Ok(argument.to_host()?.into());
        };
        if interrupt::is_limited() {
            // A copy cannot be abandoned, but this wait can.
            self.state.wait()?;
        }
        let schedule = &self.shared.schedule;
        if let Some(mut to) = self.request.placed(schedule, (id, 0), from.dtype(), from.shape())? {
            return self.state.runner(busy)?.copy_to_host(from, &mut to).map(|()| to.into());
        }
        let mut to = self.state.stages[id].results[0].destination(&*self.shared.backend, from)?;
        self.state.runner(busy)?.copy_to_host(from, &mut to)?;
        Ok(self.state.stages[id].results[0].lend(to.into()))
    }

    /// Does a stage's work, which in a profile is timed by the host's clock.
    pub fn timed<T>(
        &mut self,
        id: StageId,
        sizes: &Sizes,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        if self.state.profile.is_none() {
            return work(self);
        }
        let clock = Instant::now();
        let result = work(self)?;
        self.state.wait()?;
        self.record(id, &[StepTime { start: Duration::ZERO, duration: clock.elapsed() }], sizes);
        Ok(result)
    }

    fn record(&mut self, id: StageId, times: &[StepTime], sizes: &Sizes) {
        let (listing, Some(profile)) = (&self.shared.listing, &mut self.state.profile) else {
            return;
        };
        let count = |dim: &Dim| dim.evaluate_extent(sizes).unwrap_or(0) as u64;
        let origin = profile.elapsed;
        for (step, &StepTime { start, duration }) in listing.spans[id].clone().zip(times) {
            let (flops, bytes) =
                (count(&listing.steps[step].flops), count(&listing.steps[step].bytes));
            profile.steps.push(StepProfile { step, start: origin + start, duration, flops, bytes });
            profile.elapsed = profile.elapsed.max(origin + start + duration);
        }
    }
}
