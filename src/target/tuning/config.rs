//! How the autotuner times candidates, and what it reports of each.

use std::sync::Arc;
use std::time::Duration;

use super::{KnobSettings, solution_index};
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// The cost model fills in the knobs that a candidate leaves out.
    #[default]
    Standard,
    /// Each engine that lists `global.benchmarking` is primed first: it times its own solutions, and
    /// then fills in knobs by those times. The list of candidates stays the same.
    Exhaustive,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Strategy {
    FixedAverage {
        iterations: usize,
    },
    /// Stops once the deviation of the last `window` times is under `threshold` of their mean.
    RunUntilStable {
        window: usize,
        threshold: f64,
        max_iterations: usize,
    },
}

impl Default for Strategy {
    fn default() -> Self {
        Self::RunUntilStable { window: 3, threshold: 0.05, max_iterations: 100 }
    }
}

/// What to do when none of an engine's solutions works as it is primed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PrimingFailure {
    #[default]
    Abort,
    BenchmarkUnprimed,
}

/// Reorders the successes, which come with the fastest first. After an error that order stands.
pub type Ranking = Arc<dyn Fn(&mut [AutotuneResult]) -> Result<()> + Send + Sync>;

#[derive(Clone)]
pub struct AutotuneConfig {
    pub mode: Mode,
    pub strategy: Strategy,
    pub warmup_iterations: usize,
    /// Only these engines are timed. Names that no engine has are ignored.
    pub engine_filter: Option<Vec<String>>,
    pub ranking: Option<Ranking>,
    pub priming_failure: PrimingFailure,
    /// After this long nothing more is started. The likeliest solutions of all steps come first.
    pub budget: Option<Duration>,
    /// Leaves out solutions whose estimate is over this many times that of the best candidate.
    pub slack: Option<f64>,
}

impl Default for AutotuneConfig {
    fn default() -> Self {
        Self {
            mode: Mode::default(),
            strategy: Strategy::default(),
            warmup_iterations: 1,
            engine_filter: None,
            ranking: None,
            priming_failure: PrimingFailure::default(),
            budget: None,
            slack: None,
        }
    }
}

impl AutotuneConfig {
    /// What `--exhaustive-tune` and `hipwright tune` use.
    pub fn exhaustive(budget: Duration) -> Self {
        Self {
            mode: Mode::Exhaustive,
            priming_failure: PrimingFailure::BenchmarkUnprimed,
            budget: Some(budget),
            slack: Some(3.0),
            ..Self::default()
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        let is_valid = match self.strategy {
            Strategy::FixedAverage { iterations } => iterations > 0,
            Strategy::RunUntilStable { window, threshold, max_iterations } => {
                (2..=max_iterations).contains(&window) && threshold > 0.0
            }
        };
        if !is_valid {
            return Err(Error::invalid_input(format!("{:?} can time nothing", self.strategy)).help(
                "give at least one iteration, or a positive threshold and a window between 2 and \
                 the most iterations",
            ));
        }
        Ok(())
    }

    /// Ranks successes that come with the fastest first.
    pub(super) fn rank(&self, successes: &mut [AutotuneResult]) {
        if let Some(ranking) = &self.ranking {
            let mut reordered = successes.to_vec();
            match ranking(&mut reordered) {
                Ok(()) => successes.clone_from_slice(&reordered),
                Err(error) => tracing::warn!("ranking by time, since the ranking failed: {error}"),
            }
        }
        successes.iter_mut().enumerate().for_each(|(rank, result)| result.rank = Some(rank));
    }

    /// Takes timings, in microseconds, until the strategy is content or `is_late`.
    pub(super) fn time(
        &self,
        mut once: impl FnMut() -> Result<f64>,
        is_late: impl Fn() -> bool,
    ) -> Result<Statistics> {
        (0..self.warmup_iterations).try_for_each(|_| once().map(drop))?;
        let mut times = Vec::new();
        loop {
            times.push(once()?);
            let (converged, most) = match self.strategy {
                Strategy::FixedAverage { iterations } => (times.len() == iterations, iterations),
                Strategy::RunUntilStable { window, threshold, max_iterations } => {
                    let last = times.rchunks_exact(window).next().map(Statistics::of);
                    (last.is_some_and(|it| it.deviation < threshold * it.mean), max_iterations)
                }
            };
            if converged || times.len() == most || is_late() {
                return Ok(Statistics { converged, ..Statistics::of(&times) });
            }
        }
    }
}

/// Of a candidate's timings, in microseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Statistics {
    pub min: f64,
    pub mean: f64,
    pub deviation: f64,
    pub iterations: usize,
    /// Whether the strategy was content when the timing ended.
    pub converged: bool,
}

impl Statistics {
    pub(super) fn single(time: f64) -> Self {
        Self::of(&[time])
    }

    fn of(times: &[f64]) -> Self {
        let mean = times.iter().sum::<f64>() / times.len() as f64;
        let squares: f64 = times.iter().map(|time| (time - mean).powi(2)).sum();
        Self {
            min: times.iter().copied().fold(f64::INFINITY, f64::min),
            mean,
            deviation: (squares / times.len() as f64).sqrt(),
            iterations: times.len(),
            converged: false,
        }
    }
}

/// What became of one candidate.
#[derive(Clone, Debug)]
pub struct AutotuneResult {
    pub engine: String,
    /// As the candidate gave them.
    pub knob_settings: KnobSettings,
    /// The solution that they came to, if any.
    pub solution: Option<String>,
    /// Its times, or why it failed or was left out.
    pub outcome: Result<Statistics, String>,
    /// From 0, among the successes.
    pub rank: Option<usize>,
    /// The cost model's guess, in microseconds.
    pub estimate: Option<f64>,
    pub workspace_bytes: usize,
    pub mode: Mode,
    pub strategy: Strategy,
    pub supports_exhaustive: bool,
    /// Why its engine was not primed, unless it was.
    pub unprimed_because: Option<String>,
}

impl AutotuneResult {
    pub fn solution_index(&self) -> Option<i64> {
        self.solution.as_deref().map(solution_index)
    }

    pub fn ran_exhaustive(&self) -> bool {
        self.unprimed_because.is_none()
    }
}
