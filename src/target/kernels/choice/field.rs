//! A problem's candidates, and the ways to narrow them without a timing.

use xxhash_rust::xxh3::xxh3_128;

use super::database::{Database, Thoroughness};
use super::{Choice, Contest, Tuning, key};
use crate::gemm::{PerformanceMetric, Requirements};
use crate::ir::Dim;
use crate::plan::{Step, Work};
use crate::target::CompileOptions;
use crate::target::kernels::{Candidate, Machine, Problem, Solution};
use crate::target::tuning::{
    AutotuneResult, Chooser, Footprint, Offer, Outcome, Search, StepRecord, WRONG_RESULT, admitted,
    engine_of, uses_matrix_units,
};
use crate::{Error, ErrorKind, Result};

/// A quick timing takes candidates whose estimate is within this factor of the best.
const QUICK_SLACK: f64 = 1.6;
/// How many of a search's fastest are tried again within a whole run.
const MOST_FINALISTS: usize = 8;

pub struct Field<'p, 'a, D> {
    problem: &'p Problem<'a, D>,
    options: &'p CompileOptions,
    /// The legal ones, the likeliest to win first, and then those that the user has excluded.
    pub candidates: Vec<Candidate<'p, D>>,
    legal: usize,
    pinned: Option<usize>,
    /// Everything about the problem that its kernels depend on.
    description: String,
    /// In the database.
    pub key: String,
}

impl<'p, 'a, D: Machine> Field<'p, 'a, D> {
    pub fn new(problem: &'p Problem<'a, D>, options: &'p CompileOptions) -> Result<Self> {
        let candidates = D::candidates(problem)?;
        let counts: Vec<_> = problem.counts().iter().map(|count| problem.likely(count)).collect();
        let mut field = Self {
            problem,
            options,
            legal: candidates.len(),
            candidates,
            pinned: None,
            description: format!(
                "{:?} {:?} {counts:?} {:?}",
                problem.work, problem.buffers, options.math
            ),
            key: String::new(),
        };
        if let Some(filter) = &options.kernel_filter {
            let mut kept = field.names().into_iter().map(String::from).collect();
            filter(&mut kept);
            field.keep(|_, name| kept.is_empty() || kept.iter().any(|it| it == name));
        }
        if field.is_contraction() {
            field.obey(&options.tuning.requirements)?;
            field.pinned = field.pin()?;
        }
        // A result holds only among the same candidates, and under the same metric.
        let key = format!("{} {:?} {}", field.description, field.names(), field.weighs_units());
        field.key = format!("{:032x}", xxh3_128(key.as_bytes()));
        tracing::debug!("{}: {}", &field.key[..8], field.step());
        Ok(field)
    }

    pub fn is_contraction(&self) -> bool {
        matches!(&self.problem.work, Work::Region(region) if region.contraction.is_some())
    }

    pub fn is_pinned(&self) -> bool {
        self.pinned.is_some()
    }

    pub fn work(&self) -> &Work {
        &self.problem.work
    }

    pub fn legal(&self) -> &[Candidate<'p, D>] {
        &self.candidates[..self.legal]
    }

    fn names(&self) -> Vec<&str> {
        self.legal().iter().map(|candidate| candidate.name.as_str()).collect()
    }

    pub fn offers(&self) -> Vec<Offer> {
        let offer = |it: &Candidate<D>| Offer { name: it.name.clone(), estimate: it.microseconds };
        self.legal().iter().map(offer).collect()
    }

    pub fn step(&self) -> Step {
        Step { work: self.problem.work.clone(), origins: Default::default() }
    }

    /// Excludes the legal candidates that `stays` does not pick by their position and name.
    fn keep(&mut self, stays: impl Fn(usize, &str) -> bool) {
        let all = std::mem::take(&mut self.candidates).into_iter().enumerate();
        let (kept, excluded): (Vec<_>, Vec<_>) =
            all.partition(|(at, it)| *at < self.legal && stays(*at, &it.name));
        self.legal = kept.len();
        self.candidates = kept.into_iter().chain(excluded).map(|(_, it)| it).collect();
    }

    fn weighs_units(&self) -> bool {
        let metric = self.options.tuning.requirements.performance_metric;
        self.is_contraction() && metric == PerformanceMetric::CuEfficiency
    }

    fn obey(&mut self, requirements: &Requirements) -> Result<()> {
        if *requirements == Requirements::default() {
            return Ok(());
        }
        let positions = admitted(requirements, &self.names()).map_err(|it| it.at(self.step()))?;
        self.keep(|at, _| positions.contains(&at));
        if self.weighs_units() {
            for at in 0..self.legal {
                self.candidates[at].microseconds *= self.footprint(&self.solve(at)?).weight;
            }
            self.candidates[..self.legal].sort_by(|a, b| a.microseconds.total_cmp(&b.microseconds));
        }
        Ok(())
    }

    fn pin(&self) -> Result<Option<usize>> {
        let tuning = &self.options.tuning;
        let overridden = || {
            let overrides = tuning.overrides.as_ref()?;
            key::accepted(self.problem).iter().find_map(|key| overrides.pin(key))
        };
        let pin = tuning.pin.clone().or_else(overridden);
        pin.map_or(Ok(None), |pin| {
            pin.position(&self.names(), D::catalogue, &self.step().to_string())
        })
    }

    pub fn solve(&self, at: usize) -> Result<Solution<'a, D>> {
        self.candidates[at].solve(self.problem)
    }

    pub fn choice(&self, at: usize, chooser: Chooser) -> Result<Choice<'a, D>> {
        let Candidate { name, microseconds, .. } = &self.candidates[at];
        Ok(Choice {
            name: name.clone(),
            solution: self.solve(at)?,
            microseconds: *microseconds,
            chooser,
        })
    }

    pub fn footprint(&self, solution: &Solution<D>) -> Footprint {
        let (problem, units) = (&solution.problem, self.problem.device.multiprocessors());
        let scratch =
            problem.buffers[self.problem.buffers.len()..].iter().filter(|it| !it.is_constant);
        let bytes = scratch.map(|it| problem.likely(&it.elements) as usize * it.dtype.size());
        let kernels = solution.kernels.iter().filter(|kernel| !kernel.runs_at_load);
        let blocks = kernels.map(|kernel| problem.likely(&Dim::product(&kernel.grid)) as usize);
        let compute_units = blocks.max().unwrap_or(1).clamp(1, units.max(1));
        let weight = if self.weighs_units() { compute_units as f64 / units as f64 } else { 1.0 };
        Footprint { workspace_bytes: bytes.sum(), compute_units, weight }
    }

    /// The database's winner, unless its kernels have changed since.
    pub fn recorded(
        &self,
        database: &Database,
        least: Thoroughness,
    ) -> Result<Option<Choice<'a, D>>> {
        for entry in database.entries(&self.key, least) {
            let at = self.names().iter().position(|&name| name == entry.solution);
            let choice = at.map(|at| self.choice(at, Chooser::Database)).transpose()?;
            if let Some(choice) = choice.filter(|choice| entry.is_for(&choice.solution)) {
                return Ok(Some(choice));
            }
        }
        Ok(None)
    }

    /// A saved program holds the code of its own choice only, so that choice stands.
    fn saved(&self) -> Option<usize> {
        let saved = self.options.artifacts.get(&[&self.artifact()])?;
        self.names().iter().position(|name| name.as_bytes() == saved)
    }

    /// The candidate to hold matrix kernels against. Its name is saved with the program, since a
    /// card of another size may rank the candidates otherwise.
    pub fn plain(&self) -> Result<usize> {
        let (artifacts, key) = (&self.options.artifacts, ["plain", &self.artifact()]);
        let first = |is_meant: &dyn Fn(&str) -> bool| {
            self.candidates.iter().position(|it| is_meant(&it.name))
        };
        let saved = artifacts.get(&key).and_then(|saved| first(&|name| name.as_bytes() == saved));
        // Cards of all sizes have the same `fma` candidates.
        let at = saved
            .or_else(|| first(&|name| engine_of(name) == "fma"))
            .or_else(|| first(&|name| !uses_matrix_units(name)))
            .ok_or_else(|| Error::internal("no plain kernel takes this step").at(self.step()))?;
        artifacts.insert(&key, self.candidates[at].name.clone().into());
        Ok(at)
    }

    fn artifact(&self) -> String {
        format!("{} {}", self.problem.device.architecture(), self.description)
    }

    /// The candidates to try: by default `share` at most.
    fn shortlist(&self, tuning: Tuning, share: usize, failed: &[usize]) -> Vec<usize> {
        let mut all: Vec<_> = (0..self.legal).filter(|at| !failed.contains(at)).collect();
        if all.is_empty() {
            // Nothing could run at the stand-in sizes.
            return vec![0];
        }
        if let Tuning::Any(seed) = tuning {
            let drawn = xxh3_128(format!("{seed} {}", self.description).as_bytes());
            return vec![all[(drawn % all.len() as u128) as usize]];
        }
        let (limit, mut compiled) = (self.candidates[all[0]].microseconds * QUICK_SLACK, 0);
        let close = all.iter().map(|&at| &self.candidates[at]).take_while(|candidate| {
            compiled += usize::from(!candidate.is_relaunch);
            tuning.is_timed() && share > 1 && compiled <= share && candidate.microseconds <= limit
        });
        let count = close.count();
        all.truncate(count.max(1));
        all
    }

    /// The contest where no search has found a winner.
    pub fn contest(
        &self,
        tuning: Tuning,
        share: usize,
        database: &Database,
        outcome: &Outcome,
    ) -> Result<Contest<'a, D>> {
        let settled =
            |choice| Ok(Contest { key: self.key.clone(), choices: vec![choice], worth: None });
        if let Some(at) = self.pinned {
            return settled(self.choice(at, Chooser::Override)?);
        }
        let is_wrong =
            |it: &AutotuneResult| it.outcome.as_ref().is_err_and(|why| why == WRONG_RESULT);
        if outcome.results.iter().any(is_wrong) {
            return self.after_wrong_results(outcome).and_then(settled);
        }
        // A search that found nothing has spent its time, and may have found faults.
        let tuning = if outcome.results.is_empty() { tuning } else { Tuning::Off };
        if let Some(at) = self.saved().filter(|_| !matches!(tuning, Tuning::Exhaustive(_))) {
            return settled(self.choice(at, Chooser::SavedProgram)?);
        }
        if tuning.is_timed()
            && let Some(choice) = self.recorded(database, Thoroughness::Quick)?
        {
            return settled(choice);
        }
        match &self.shortlist(tuning, share, &outcome.failed)[..] {
            &[only] => settled(self.choice(only, Chooser::CostModel)?),
            several => Ok(Contest {
                key: self.key.clone(),
                choices: several
                    .iter()
                    .map(|&at| self.choice(at, Chooser::Timing))
                    .collect::<Result<_>>()?,
                worth: Some(Thoroughness::Quick),
            }),
        }
    }

    /// With no success to go by, no engine that has given a wrong result is trusted.
    fn after_wrong_results(&self, outcome: &Outcome) -> Result<Choice<'a, D>> {
        let names = self.names();
        let has_failed =
            |name| outcome.failed.iter().any(|&at| engine_of(names[at]) == engine_of(name));
        let at = names.iter().position(|name| !has_failed(name)).ok_or_else(|| {
            Error::new(ErrorKind::Device, "every engine that may solve it gives a wrong result")
                .at(self.step())
                .help("`hipwright devices --check` tests this GPU")
        })?;
        self.choice(at, Chooser::CostModel)
    }

    /// The contest among a search's fastest. Only the user's own candidates bind it to the winner.
    pub fn finalists(
        &self,
        search: &Search,
        outcome: &Outcome,
        share: usize,
    ) -> Result<Contest<'a, D>> {
        let is_open = search.is_unrestricted() && !search.selection.contractions_only;
        let finalists = outcome.timed.iter().take(if is_open { MOST_FINALISTS } else { 1 });
        let choice = |&(at, microseconds)| {
            Ok(Choice { microseconds, ..self.choice(at, Chooser::Autotuner)? })
        };
        let is_as_good_as_quick =
            || outcome.timed.len() >= self.shortlist(Tuning::Quick, share, &[]).len();
        let worth = match outcome.is_cut_short {
            false => Some(Thoroughness::Exhaustive),
            true => is_as_good_as_quick().then_some(Thoroughness::Quick),
        };
        Ok(Contest {
            key: self.key.clone(),
            choices: finalists.map(choice).collect::<Result<_>>()?,
            worth: worth.filter(|_| search.is_unrestricted()),
        })
    }

    /// Tells the artifacts and the journal of the winner.
    pub fn publish(&self, winner: &Choice<D>, results: Vec<AutotuneResult>) {
        self.options.artifacts.insert(&[&self.artifact()], winner.name.clone().into());
        if let Some(journal) = &self.options.tuning.journal {
            journal.push(StepRecord {
                description: self.step().to_string(),
                is_contraction: self.is_contraction(),
                key: key::accepted(self.problem).first().copied(),
                solutions: self.names().into_iter().map(String::from).collect(),
                chosen: winner.name.clone(),
                chooser: winner.chooser,
                footprint: self.footprint(&winner.solution),
                results,
            });
        }
    }
}
