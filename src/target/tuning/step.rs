//! One step's part in a search: its candidates, the solutions that they come to, and their ranks.

use rustc_hash::FxHashMap;

use super::{
    AutotuneResult, Engine, KnobSettings, KnobValue, Mode, Offer, Outcome, PrimingFailure, Search,
    Statistics, Trials, WORKSPACE_LIMIT,
};
use crate::{Error, ErrorKind, Result};

const OUT_OF_TIME: &str = "the time budget ran out";

type Times = FxHashMap<usize, Result<Statistics, String>>;

pub struct Step<'a> {
    search: &'a Search,
    pub at: usize,
    offers: &'a [Offer],
    engines: Vec<Engine>,
    /// Each with the position of its engine, and the solutions that have its knobs.
    candidates: Vec<(usize, KnobSettings, Vec<usize>)>,
    /// The greatest estimate that is worth a timing.
    hopeless_above: f64,
    pub primed: Times,
    /// Each candidate's solution, or why it has none.
    settled: Vec<Result<usize, String>>,
    pub timed: Times,
    pub is_cut_short: bool,
}

impl<'a> Step<'a> {
    pub fn new(search: &'a Search, at: usize, offers: &'a [Offer]) -> Self {
        let engines = Engine::all(offers.iter().map(|offer| offer.name.as_str()));
        let positions: FxHashMap<_, _> =
            offers.iter().map(|it| it.name.as_str()).zip(0..).collect();
        let (selection, mut candidates) = (&search.selection, Vec::new());
        let mut least = f64::INFINITY;
        for (number, engine) in engines.iter().enumerate() {
            let given = selection.variants.iter().filter(|variant| variant.engine == engine.name);
            let mut all: Vec<_> = given.map(|variant| variant.knobs.clone()).collect();
            let open = selection.all_engines.then(KnobSettings::new);
            let every = engine.solutions.iter().filter(|_| selection.all_solutions);
            let more = open.into_iter().chain(every.map(|(_, knobs)| knobs.clone()));
            let more: Vec<_> = more.filter(|knobs| !all.contains(knobs)).collect();
            all.extend(more);
            for knobs in all {
                let solutions: Vec<usize> =
                    engine.matching(&knobs).map(|it| positions[it]).collect();
                if let (Some(&first), None) = (solutions.first(), search.exclusion(&engine.name)) {
                    least = least.min(offers[first].estimate);
                }
                candidates.push((number, knobs, solutions));
            }
        }
        Self {
            search,
            at,
            offers,
            engines,
            candidates,
            hopeless_above: search.config.slack.map_or(f64::INFINITY, |slack| slack * least),
            primed: Times::default(),
            settled: Vec::new(),
            timed: Times::default(),
            is_cut_short: false,
        }
    }

    /// The solutions that a candidate may come to, or why there is none.
    fn eligible(
        &self,
        candidate: usize,
        trials: &dyn Trials,
    ) -> Result<Result<Vec<usize>, String>> {
        let (engine, knobs, solutions) = &self.candidates[candidate];
        if let Some(reason) = self.search.exclusion(&self.engines[*engine].name) {
            return Ok(Err(reason.into()));
        }
        let own_limit = match knobs.get(WORKSPACE_LIMIT) {
            Some(KnobValue::Int(bytes)) => usize::try_from(*bytes).ok(),
            _ => None,
        };
        let limit = own_limit.into_iter().chain(self.search.selection.workspace_limit).min();
        let (mut eligible, mut reason) = (Vec::new(), None);
        for &solution in solutions {
            let bytes = limit.map(|_| trials.footprint(self.at, solution)).transpose()?;
            match bytes.map(|it| it.workspace_bytes).zip(limit) {
                Some((bytes, limit)) if bytes > limit => reason.get_or_insert(format!(
                    "it needs {bytes} bytes of workspace, over the limit of {limit}"
                )),
                _ if self.offers[solution].estimate > self.hopeless_above => {
                    reason.get_or_insert("the cost model puts it far behind the others".into())
                }
                _ => {
                    eligible.push(solution);
                    continue;
                }
            };
        }
        let reason = reason.unwrap_or_else(|| "no legal solution has these knobs together".into());
        Ok(if eligible.is_empty() { Err(reason) } else { Ok(eligible) })
    }

    pub fn to_prime(&self, trials: &dyn Trials) -> Result<Vec<usize>> {
        let mut all = Vec::new();
        for (candidate, (engine, ..)) in self.candidates.iter().enumerate() {
            if self.engines[*engine].supports_exhaustive() {
                all.extend(self.eligible(candidate, trials)?.unwrap_or_default());
            }
        }
        Ok(all)
    }

    /// Why an engine's priming failed, if all that it tried did.
    fn priming_failure(&self, engine: &Engine) -> Option<&String> {
        let own = self.primed_of(engine);
        own.clone().all(Result::is_err).then(|| own.filter_map(|it| it.as_ref().err()).min())?
    }

    fn primed_of(
        &self,
        engine: &Engine,
    ) -> impl Iterator<Item = &Result<Statistics, String>> + Clone {
        let name = engine.name.clone();
        let is_own = move |at: usize| super::engine_of(&self.offers[at].name) == name;
        self.primed.iter().filter(move |(at, _)| is_own(**at)).map(|(_, times)| times)
    }

    pub fn require_primed(&self) -> Result<()> {
        let aborts = self.search.config.priming_failure == PrimingFailure::Abort;
        for engine in self.engines.iter().filter(|_| aborts) {
            if let Some(reason) = self.priming_failure(engine) {
                let message = format!("priming the engine `{}` failed: {reason}", engine.name);
                return Err(Error::new(ErrorKind::Device, message)
                    .help("`PrimingFailure::BenchmarkUnprimed` carries on without it"));
            }
        }
        Ok(())
    }

    fn unprimed_because(&self, engine: &Engine) -> Option<String> {
        match self.priming_failure(engine) {
            _ if self.search.config.mode == Mode::Standard => Some("the mode is standard".into()),
            _ if !engine.supports_exhaustive() => Some("it has only one solution".into()),
            Some(reason) => Some(format!("priming failed: {reason}")),
            None if self.primed_of(engine).next().is_some() => None,
            None if self.is_cut_short => Some(OUT_OF_TIME.into()),
            None => Some("none of its solutions is eligible".into()),
        }
    }

    /// A solution's least time, under the performance metric.
    fn cost(&self, times: &Times, solution: usize, trials: &dyn Trials) -> Result<Option<f64>> {
        let Some(Ok(statistics)) = times.get(&solution) else { return Ok(None) };
        Ok(Some(statistics.min * trials.footprint(self.at, solution)?.weight))
    }

    /// Gives each candidate its solution: the fastest in priming, or else the cost model's best.
    pub fn settle(&mut self, trials: &dyn Trials) -> Result<Vec<usize>> {
        for candidate in 0..self.candidates.len() {
            let eligible = self.eligible(candidate, trials)?;
            let mut fastest = None;
            for &solution in eligible.iter().flatten() {
                let cost = self.cost(&self.primed, solution, trials)?;
                if let Some(cost) = cost.filter(|&it| fastest.is_none_or(|(_, least)| it < least)) {
                    fastest = Some((solution, cost));
                }
            }
            self.settled.push(eligible.map(|all| fastest.map_or(all[0], |(solution, _)| solution)));
        }
        Ok(self.settled.iter().flatten().copied().collect())
    }

    pub fn outcome(&self, trials: &dyn Trials) -> Result<Outcome> {
        let (config, mut all) = (&self.search.config, Vec::new());
        for ((engine, knobs, solutions), settled) in self.candidates.iter().zip(&self.settled) {
            let (engine, solution) =
                (&self.engines[*engine], settled.as_ref().ok().or(solutions.first()));
            let footprint = solution.map(|&it| trials.footprint(self.at, it)).transpose()?;
            let times =
                |solution| self.timed.get(&solution).cloned().unwrap_or(Err(OUT_OF_TIME.into()));
            let outcome = settled.clone().and_then(times);
            let cost =
                outcome.as_ref().ok().zip(footprint).map(|(times, it)| times.min * it.weight);
            let result = AutotuneResult {
                engine: engine.name.clone(),
                knob_settings: knobs.clone(),
                solution: solution.map(|&it| self.offers[it].name.clone()),
                outcome,
                rank: None,
                estimate: solution.map(|&it| self.offers[it].estimate),
                workspace_bytes: footprint.map_or(0, |it| it.workspace_bytes),
                mode: config.mode,
                strategy: config.strategy,
                supports_exhaustive: engine.supports_exhaustive(),
                unprimed_because: self.unprimed_because(engine),
            };
            all.push((cost.unwrap_or(f64::INFINITY), result));
        }
        all.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut results: Vec<_> = all.into_iter().map(|(_, result)| result).collect();
        let successes = results.iter().filter(|result| result.outcome.is_ok()).count();
        config.rank(&mut results[..successes]);

        let winner = results.first().filter(|_| successes > 0).and_then(|it| it.solution.as_ref());
        let (mut timed, mut failed) = (Vec::new(), Vec::new());
        for solution in 0..self.offers.len() {
            let times = if self.timed.contains_key(&solution) { &self.timed } else { &self.primed };
            timed.extend(self.cost(times, solution, trials)?.map(|cost| (solution, cost)));
            failed.extend(times.get(&solution).is_some_and(Result::is_err).then_some(solution));
        }
        timed.sort_by(|a, b| a.1.total_cmp(&b.1));
        timed.sort_by_key(|&(solution, _)| Some(&self.offers[solution].name) != winner);
        Ok(Outcome { results, timed, failed, is_cut_short: self.is_cut_short })
    }
}
