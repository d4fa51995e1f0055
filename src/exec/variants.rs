//! The escape hatch: where one program cannot serve a run, the model is imported again.
//!
//! A program may end early, with a value that the model's structure depends on, or it may assume
//! something about sizes that a run proves wrong. What the run has found out then selects a
//! variant, which is compiled once and kept in a bounded cache.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::context::{Instance, StepProfile};
use super::{Call, Executable, ParameterMap, binding};
use crate::ir::{Findings, Pending, Source};
use crate::target::{Argument, NativeStream};
use crate::{Error, ErrorKind, Result};

/// How many whole variants are kept. Each has its own packed weights and working memory.
const KEPT_VARIANTS: usize = 8;

/// How many of the programs that only answer a question, which are mostly tiny, take the place of one.
const ANSWERS_PER_VARIANT: usize = 16;

/// The variants that were used last, the latest first, each with something that belongs to it.
struct Recent<T>(VecDeque<(Findings, Executable, T)>);

impl<T> Recent<T> {
    /// Moves the entry for `findings` to the front, making it if there is none.
    fn select(
        &mut self,
        findings: &Findings,
        make: impl FnOnce() -> Result<(Executable, T)>,
    ) -> Result<&mut (Findings, Executable, T)> {
        let kept = self
            .0
            .iter()
            .position(|entry| entry.0 == *findings)
            .and_then(|place| self.0.remove(place));
        let entry = match kept {
            Some(entry) => entry,
            None => make().map(|(executable, own)| (findings.clone(), executable, own))?,
        };
        self.0.push_front(entry);
        let mut room = KEPT_VARIANTS * ANSWERS_PER_VARIANT;
        self.0.retain(|(_, executable, _)| {
            let size = if executable.0.pending.is_some() { 1 } else { ANSWERS_PER_VARIANT };
            room.checked_sub(size).map(|left| room = left).is_some()
        });
        Ok(&mut self.0[0])
    }
}

/// The variants of one program, which all its contexts share.
pub(super) struct Variants {
    source: Arc<dyn Source>,
    compiled: Mutex<Recent<()>>,
    may_compile: AtomicBool,
}

impl Variants {
    pub fn new(source: Arc<dyn Source>) -> Self {
        Self { source, compiled: Mutex::new(Recent(VecDeque::new())), may_compile: true.into() }
    }
}

impl Executable {
    /// Says whether runs may compile variants, and tells whether any has.
    pub(crate) fn allow_compiles(&self, allowed: bool) -> bool {
        self.0.variants.as_ref().is_some_and(|variants| {
            variants.may_compile.store(allowed, Ordering::Relaxed);
            !variants.compiled.lock().unwrap_or_else(PoisonError::into_inner).0.is_empty()
        })
    }

    fn variant(&self, findings: &Findings) -> Result<Self> {
        let variants = self.0.variants.as_ref();
        let variants =
            variants.ok_or_else(|| Error::internal("an unfinished program has no source"))?;
        let compile = || {
            if !variants.may_compile.load(Ordering::Relaxed) {
                return Err(Error::invalid_input("these inputs need a compile, after the warm-up")
                    .help("if they suit the model, give the warm-up a sample like them"));
            }
            tracing::debug!("compiling a variant for {findings:?}");
            Ok((self.compile_alike(variants.source.import(findings)?)?, ()))
        };
        let mut compiled = variants.compiled.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(compiled.select(findings, compile)?.1.clone())
    }
}

/// One caller's memory, stream and replays for an [`Executable`].
///
/// Results stay valid for as long as they are held. Once dropped, their memory serves a later run.
pub struct Context {
    executable: Executable,
    own: Instance,
    variants: Recent<Instance>,
    /// Whether the latest of `variants` ran last. Only the instance that did has work in flight.
    is_in_variant: bool,
}

impl Context {
    pub(super) fn new(executable: Executable) -> Result<Self> {
        let own = Instance::new(executable.0.clone())?;
        Ok(Self { executable, own, variants: Recent(VecDeque::new()), is_in_variant: false })
    }

    /// Runs the program, waits for it, and gives its results in order.
    pub fn run(&mut self, arguments: &ParameterMap) -> Result<Vec<Argument>> {
        let results = self.enqueue(arguments)?;
        self.wait().map(|()| results)
    }

    /// Queues a run behind this context's earlier ones. Results on a device may be passed to this
    /// context again at once, but hold their values for anyone else only after [`Self::wait`].
    pub fn enqueue(&mut self, arguments: &ParameterMap) -> Result<Vec<Argument>> {
        self.enqueue_call(arguments, self.plain_call())
    }

    fn plain_call(&self) -> Call<'static> {
        Call { grows_caches: self.executable.0.takes_device_buffers(), ..Call::default() }
    }

    pub(crate) fn enqueue_call(
        &mut self,
        arguments: &ParameterMap,
        call: Call,
    ) -> Result<Vec<Argument>> {
        self.check_ranges(arguments)?;
        let with_shapes = |is_exact| {
            let shapes = arguments.iter().map(|(name, given)| (name.clone(), given.shape().into()));
            Findings { shapes: Some(shapes.collect()), is_exact, answers: Vec::new() }
        };
        let overrides_default = arguments.len() > self.executable.parameters().len()
            && self.executable.ports().defaults.iter().any(|it| arguments.contains_key(&it.0.name));
        let is_open = overrides_default || self.executable.0.pending == Some(Pending::Inputs);
        let first = match self.follow(
            if is_open { with_shapes(false) } else { Findings::default() },
            arguments,
            call,
        ) {
            Err(error) if is_mismatch(&error) && self.executable.0.variants.is_some() => error,
            outcome => return outcome,
        };
        let outcome = match self.follow(with_shapes(false), arguments, call) {
            Err(error) if is_mismatch(&error) => self.follow(with_shapes(true), arguments, call),
            outcome => outcome,
        };
        outcome.map_err(|last| match last.kind() {
            ErrorKind::InvalidModel => Error::new(
                ErrorKind::SizeMismatch,
                format!("{}, so {}", first.message(), last.message()),
            )
            .help("check that the inputs' shapes suit the model and each other"),
            _ => last,
        })
    }

    /// Waits for the queued runs, and reports an index that was out of range in one of them.
    pub fn wait(&mut self) -> Result<()> {
        self.current().wait()
    }

    /// Runs the program, timing each step of [`Self::executable`]. A step in a loop appears once
    /// for each iteration.
    pub fn profile(&mut self, arguments: &ParameterMap) -> Result<Vec<StepProfile>> {
        self.profile_call(arguments, self.plain_call())
    }

    pub(crate) fn profile_call(
        &mut self,
        arguments: &ParameterMap,
        call: Call,
    ) -> Result<Vec<StepProfile>> {
        self.check_ranges(arguments)?;
        if !self.is_in_variant && self.executable.0.pending.is_none() {
            match self.own.profile(arguments, call) {
                Err(error) if is_mismatch(&error) => {}
                outcome => return outcome,
            }
        }
        self.enqueue_call(arguments, call)?;
        self.current().profile(arguments, call)
    }

    /// The mean time of a run in each of `samples` series of `runs`, after an untimed one. A GPU
    /// times them by its own clock where it can.
    pub fn time(
        &mut self,
        arguments: &ParameterMap,
        runs: usize,
        samples: usize,
    ) -> Result<Vec<Duration>> {
        let (runs, results) = (runs.max(1), self.enqueue(arguments)?);
        let by_device = self.current().time_repeats(runs, samples)?;
        self.wait()?;
        drop(results);
        let by_host = |_| {
            let began = Instant::now();
            (0..runs).try_for_each(|_| self.enqueue(arguments).map(drop))?;
            self.wait().map(|()| began.elapsed().div_f64(runs as f64))
        };
        by_device.map_or_else(|| (0..samples).map(by_host).collect(), Ok)
    }

    /// The program that gave the last run's results: the context's own, or a variant of it.
    pub fn executable(&self) -> &Executable {
        if self.is_in_variant { &self.variants.0[0].1 } else { &self.executable }
    }

    fn check_ranges(&self, arguments: &ParameterMap) -> Result<()> {
        binding::check_ranges(self.executable.parameters(), &self.executable.0.ranges, arguments)
    }

    /// The stream that has work in flight.
    pub(crate) fn stream(&mut self) -> Option<NativeStream> {
        self.current().stream()
    }

    fn current(&mut self) -> &mut Instance {
        if self.is_in_variant { &mut self.variants.0[0].2 } else { &mut self.own }
    }

    /// Runs one program after another, until one gives the outputs and not an answer.
    fn follow(
        &mut self,
        mut findings: Findings,
        arguments: &ParameterMap,
        call: Call,
    ) -> Result<Vec<Argument>> {
        loop {
            self.switch_to(&findings)?;
            let place = call.place.filter(|_| self.executable().0.pending.is_none());
            let results = self.current().enqueue(arguments, Call { place, ..call })?;
            let (Some(Pending::Answer), [answer]) = (self.executable().0.pending, &results[..])
            else {
                return Ok(results);
            };
            self.wait()?;
            findings.answers.push(answer.to_host()?.into_owned());
        }
    }

    fn switch_to(&mut self, findings: &Findings) -> Result<()> {
        let wants_variant = *findings != Findings::default();
        if self.is_in_variant || wants_variant {
            self.wait()?;
        }
        self.is_in_variant = false;
        if wants_variant {
            self.variants.select(findings, || {
                let variant = self.executable.variant(findings)?;
                Instance::new(variant.0.clone()).map(|instance| (variant, instance))
            })?;
            self.is_in_variant = true;
        }
        Ok(())
    }
}

fn is_mismatch(error: &Error) -> bool {
    error.kind() == ErrorKind::SizeMismatch
}
