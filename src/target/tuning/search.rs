//! The autotuner's search: primes engines, times candidates and ranks them, for many steps at once.

use std::time::Instant;

use super::step::Step;
use super::{AutotuneConfig, AutotuneResult, Mode, Statistics, Variant};
use crate::logging::{Progress, ProgressCallback};
use crate::{ErrorKind, Result};

/// Solutions are compiled this many to a core at a time, between looks at the clock.
const BATCH_PER_CORE: usize = 3;

/// A legal solution of a step.
#[derive(Clone, Debug)]
pub struct Offer {
    pub name: String,
    /// The cost model's guess, in microseconds.
    pub estimate: f64,
}

/// What a solution takes of its device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Footprint {
    /// Of scratch memory during a run.
    pub workspace_bytes: usize,
    pub compute_units: usize,
    /// What its time is multiplied by under the performance metric.
    pub weight: f64,
}

/// A target's side of a search. Solutions are named by their step's position and their own.
pub trait Trials {
    fn footprint(&self, step: usize, solution: usize) -> Result<Footprint>;

    /// Readies solutions together. What fails here fails again in [`Self::time`].
    fn prepare(&mut self, _solutions: &[(usize, usize)]) {}

    /// One timing, in microseconds. A wrong result is an error.
    fn time(&mut self, step: usize, solution: usize) -> Result<f64>;
}

/// The candidates. Each applies to the steps that have its engine.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub variants: Vec<Variant>,
    /// Every engine, with its knobs left open.
    pub all_engines: bool,
    /// Every legal solution.
    pub all_solutions: bool,
    pub deselected: Vec<String>,
    pub workspace_limit: Option<usize>,
    /// Leaves the steps that are no contractions as they would be.
    pub contractions_only: bool,
}

pub struct Search {
    pub selection: Selection,
    pub config: AutotuneConfig,
    deadline: Option<Instant>,
}

/// What a search found for one step.
#[derive(Default)]
pub struct Outcome {
    /// The successes by rank, then the others.
    pub results: Vec<AutotuneResult>,
    /// Each solution that ran well, with its weighted time: the winner, then the rest by that time.
    pub timed: Vec<(usize, f64)>,
    /// The solutions that failed, or gave a wrong result.
    pub failed: Vec<usize>,
    /// Whether the budget left anything out.
    pub is_cut_short: bool,
}

impl Search {
    /// Starts the clock of the budget.
    pub fn new(selection: Selection, config: AutotuneConfig) -> Result<Self> {
        config.check()?;
        let deadline = config.budget.and_then(|budget| Instant::now().checked_add(budget));
        Ok(Self { selection, config, deadline })
    }

    /// Whether its winners are the best of all solutions, and so serve any later compile.
    pub fn is_unrestricted(&self) -> bool {
        let (selection, config) = (&self.selection, &self.config);
        (selection.all_solutions || (selection.all_engines && config.mode == Mode::Exhaustive))
            && selection.deselected.is_empty()
            && selection.workspace_limit.is_none()
            && config.engine_filter.is_none()
            && config.ranking.is_none()
    }

    /// `steps` holds each step's solutions, the likeliest to be fastest first.
    pub fn run(
        &self,
        steps: &[Vec<Offer>],
        trials: &mut dyn Trials,
        progress: Option<&ProgressCallback>,
    ) -> Result<Vec<Outcome>> {
        let steps = steps.iter().enumerate().map(|(at, offers)| Step::new(self, at, offers));
        let mut steps: Vec<_> = steps.collect();
        let mut run = Run { search: self, trials, progress };
        if self.config.mode == Mode::Exhaustive {
            run.time_each(&mut steps, Stage::Priming, |step, trials| step.to_prime(trials))?;
            steps.iter().try_for_each(Step::require_primed)?;
        }
        run.time_each(&mut steps, Stage::Timing, |step, trials| step.settle(trials))?;
        steps.iter().map(|step| step.outcome(run.trials)).collect()
    }

    fn is_late(&self) -> bool {
        self.deadline.is_some_and(|deadline| Instant::now() >= deadline)
    }

    /// Why an engine is left out, if it is.
    pub(super) fn exclusion(&self, engine: &String) -> Option<&'static str> {
        if self.selection.deselected.contains(engine) {
            return Some("its engine is deselected");
        }
        let filter = self.config.engine_filter.as_ref();
        filter.is_some_and(|it| !it.contains(engine)).then_some("the filter leaves its engine out")
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Priming,
    Timing,
}

struct Run<'a> {
    search: &'a Search,
    trials: &'a mut dyn Trials,
    progress: Option<&'a ProgressCallback>,
}

impl Run<'_> {
    /// Times the solutions that `wanted` names in each step, the likeliest of all steps first.
    fn time_each(
        &mut self,
        steps: &mut [Step],
        stage: Stage,
        wanted: impl Fn(&mut Step, &dyn Trials) -> Result<Vec<usize>>,
    ) -> Result<()> {
        let (search, mut queue) = (self.search, Vec::new());
        for step in steps.iter_mut() {
            let mut solutions = wanted(step, self.trials)?;
            solutions.sort_unstable();
            solutions.dedup();
            queue.extend(solutions.into_iter().enumerate().map(|(place, at)| (place, step.at, at)));
        }
        queue.sort_unstable();
        let queue: Vec<_> = queue.into_iter().map(|(_, step, at)| (step, at)).collect();
        let title = if stage == Stage::Priming { "priming engines" } else { "timing candidates" };
        let mut done = 0;
        for batch in queue.chunks(BATCH_PER_CORE * rayon::current_num_threads()) {
            // However short the budget, a search times something.
            let is_spent = search.is_late() && (done > 0 || !steps[batch[0].0].primed.is_empty());
            if !is_spent {
                self.trials.prepare(batch);
            }
            for &(at, solution) in batch {
                let (step, mut once) = (&mut steps[at], || self.trials.time(at, solution));
                step.is_cut_short |= is_spent;
                let (times, statistics) = match (stage, step.primed.get(&solution)) {
                    (_, Some(known)) if is_spent || known.is_err() => {
                        (&mut step.timed, known.clone())
                    }
                    _ if is_spent => continue,
                    (Stage::Priming, _) => {
                        (&mut step.primed, reasoned(once().map(Statistics::single))?)
                    }
                    (Stage::Timing, _) => {
                        (&mut step.timed, reasoned(search.config.time(once, || search.is_late()))?)
                    }
                };
                times.insert(solution, statistics);
            }
            done += batch.len();
            self.progress.inspect(|tell| tell(Progress { stage: title, done, total: queue.len() }));
        }
        Ok(())
    }
}

/// Turns a solution's own failure into its reason. Any other ends the search.
fn reasoned<T>(outcome: Result<T>) -> Result<Result<T, String>> {
    use ErrorKind::{Compile, Device, InvalidInput, Mismatch, OutOfMemory};
    match outcome {
        Err(error)
            if matches!(error.kind(), Compile | Device | InvalidInput | Mismatch | OutOfMemory) =>
        {
            Ok(Err(error.message().into()))
        }
        other => other.map(Ok),
    }
}
