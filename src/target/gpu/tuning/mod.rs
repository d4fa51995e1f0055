//! Chooses a solution for each problem: from the database, or by timing the cost model's best few.

pub mod bench;
mod chain;
mod database;

use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_128;

use self::bench::Bench;
pub use self::chain::Run;
use self::database::Database;
use super::backend::{Gpu, no_device};
use super::codegen::{Candidate, Kernel, Machine, Problem, Solution};
use super::driver::DeviceFacts;
use crate::plan::Step;
use crate::target::CompileOptions;
use crate::{Error, Result, Tensor};

const VARIABLE: &str = "HIPWRIGHT_TUNING";
/// How many candidates one core compiles in the few seconds that a default compile may take.
const KERNELS_PER_CORE: usize = 12;
const MOST_CANDIDATES: usize = 12;

/// How hard to look for the fastest kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tuning {
    /// Take the cost model's best.
    Off,
    Quick,
    Exhaustive,
    /// Take any legal candidate, drawn from this seed: for testing those that are rarely chosen.
    Any(u64),
}

impl Tuning {
    /// As the options or else the environment ask.
    pub fn new(options: &CompileOptions) -> Result<Self> {
        if options.exhaustive_tune {
            return Ok(Self::Exhaustive);
        }
        if options.skip_tuning {
            return Ok(Self::Off);
        }
        let Some(value) = std::env::var_os(VARIABLE) else { return Ok(Self::Quick) };
        match &*value.to_string_lossy() {
            "off" => Ok(Self::Off),
            "quick" => Ok(Self::Quick),
            "exhaustive" => Ok(Self::Exhaustive),
            other => other
                .strip_prefix("any:")
                .and_then(|seed| seed.parse().ok())
                .map(Self::Any)
                .ok_or_else(|| {
                    Error::invalid_input(format!("{VARIABLE} is `{other}`"))
                        .help("set it to `off`, `quick`, `exhaustive` or `any:SEED`")
                }),
        }
    }

    /// Keeps, of the ranked candidates, those to try: by default `share` at most.
    fn shortlist<D>(self, candidates: &mut Vec<Candidate<D>>, description: &str, share: usize) {
        let (most, slack) = match self {
            Self::Off => (1, f64::INFINITY),
            Self::Quick => (share, 1.6),
            Self::Exhaustive => (32, 4.0),
            Self::Any(seed) => {
                let drawn =
                    xxh3_128(format!("{seed} {description}").as_bytes()) % candidates.len() as u128;
                candidates.swap(0, drawn as usize);
                (1, f64::INFINITY)
            }
        };
        let limit = candidates[0].microseconds * slack;
        let mut compiled = 0;
        let close = candidates.iter().take_while(|candidate| {
            compiled += usize::from(!candidate.is_relaunch);
            most > 1 && compiled <= most && candidate.microseconds <= limit
        });
        let count = close.count();
        candidates.truncate(count.max(1));
    }
}

/// A candidate, built.
pub struct Choice<'a, D = DeviceFacts> {
    pub name: String,
    pub solution: Solution<'a, D>,
    /// The cost model's guess until it has been timed alone.
    pub microseconds: f64,
}

/// The choices that remain for a problem, and its keys in the database and the artifacts.
pub struct Contest<'a, D = DeviceFacts> {
    key: String,
    artifact: String,
    choices: Vec<Choice<'a, D>>,
}

/// One choice for each problem, with its kernels compiled.
pub fn choose<'a>(gpu: &Gpu, problems: &[Problem<'a>], runs: &[Run]) -> Result<Vec<Choice<'a>>> {
    let tuning = match gpu.tuning {
        Tuning::Quick | Tuning::Exhaustive if gpu.device.is_none() => Tuning::Off,
        tuning => tuning,
    };
    let compile = |kernels: Vec<&Kernel>| gpu.code.compile(kernels.into_iter());
    choose_by(tuning, &gpu.options, &gpu.facts, problems, compile, |contests, open| {
        let mut bench = Bench::new(gpu.device.as_ref().ok_or_else(no_device)?, &gpu.code)?;
        for (done, &at) in open.iter().enumerate() {
            contests[at].time_alone(|solution, estimate| bench.measure(solution, estimate))?;
            gpu.options.report("timing kernels", done + 1, open.len());
        }
        runs.iter().try_for_each(|run| chain::refine(&mut bench, run, contests))
    })
}

/// The same for any kind of device. `time` puts the fastest first in the contests at these positions.
pub fn choose_by<'a, D: Machine>(
    tuning: Tuning,
    options: &CompileOptions,
    device: &D,
    problems: &[Problem<'a, D>],
    compile: impl FnOnce(Vec<&Kernel>) -> Result<()>,
    time: impl FnOnce(&mut [Contest<'a, D>], &[usize]) -> Result<()>,
) -> Result<Vec<Choice<'a, D>>> {
    let mut database = Database::open(device);
    let budget = KERNELS_PER_CORE * rayon::current_num_threads();
    let share = budget.div_ceil(problems.len().max(1)).min(MOST_CANDIDATES);
    let mut contests: Vec<_> = problems
        .par_iter()
        .map(|problem| Contest::new(problem, tuning, share, &database, options))
        .collect::<Result<_>>()?;
    let choices = contests.iter().flat_map(|contest| &contest.choices);
    compile(choices.flat_map(|choice| &choice.solution.kernels).collect())?;

    let open: Vec<_> = (0..contests.len()).filter(|&at| contests[at].choices.len() > 1).collect();
    if !open.is_empty() {
        time(&mut contests, &open)?;
        open.iter()
            .for_each(|&at| database.insert(&contests[at].key, &contests[at].choices[0].name));
        database.save();
    }
    for Contest { artifact, choices, .. } in &contests {
        options.artifacts.insert(&[artifact], choices[0].name.clone().into());
    }
    Ok(contests.into_iter().map(|mut contest| contest.choices.swap_remove(0)).collect())
}

impl<'a, D: Machine> Contest<'a, D> {
    fn new(
        problem: &Problem<'a, D>,
        tuning: Tuning,
        share: usize,
        database: &Database,
        options: &CompileOptions,
    ) -> Result<Self> {
        let mut candidates = D::candidates(problem)?;
        if let Some(filter) = &options.kernel_filter {
            let mut kept = candidates.iter().map(|candidate| candidate.name.clone()).collect();
            filter(&mut kept);
            candidates.retain(|candidate| kept.is_empty() || kept.contains(&candidate.name));
        }
        let counts: Vec<_> = problem.counts().iter().map(|count| problem.likely(count)).collect();
        let description = format!("{:?} {:?} {counts:?}", problem.work, problem.buffers);
        // A saved program holds the code of its own choice only, so that choice stands.
        let artifact = format!("{} {description}", problem.device.architecture());
        let saved = options.artifacts.get(&[&artifact]).filter(|_| tuning != Tuning::Exhaustive);
        if let Some(at) =
            candidates.iter().position(|it| Some(it.name.as_bytes()) == saved.as_deref())
        {
            candidates = vec![candidates.swap_remove(at)];
        }
        // A result holds only among the same candidates, and after as thorough a search.
        let names: Vec<_> = candidates.iter().map(|candidate| candidate.name.as_str()).collect();
        let key =
            format!("{:032x}", xxh3_128(format!("{description} {tuning:?} {names:?}").as_bytes()));
        if let Some(at) = names.iter().position(|&name| Some(name) == database.get(&key)) {
            candidates = vec![candidates.swap_remove(at)];
        }
        tuning.shortlist(&mut candidates, &description, share);
        tracing::debug!(
            "{}: {}",
            &key[..8],
            Step { work: problem.work.clone(), origins: Default::default() }
        );
        let choices = candidates.iter().map(|candidate| {
            let (name, microseconds) = (candidate.name.clone(), candidate.microseconds);
            Ok(Choice { name, solution: candidate.solve(problem)?, microseconds })
        });
        Ok(Self { key, artifact, choices: choices.collect::<Result<_>>()? })
    }

    /// Sorts the choices by their time alone. One whose results differ from most others' cannot win.
    /// `measure` is as [`Bench::measure`].
    pub fn time_alone(
        &mut self,
        mut measure: impl FnMut(&Solution<D>, f64) -> Result<Option<(f64, Vec<Tensor>)>>,
    ) -> Result<()> {
        let mut factions: Vec<(Vec<Tensor>, Vec<usize>)> = Vec::new();
        for (at, Choice { name, solution, microseconds }) in self.choices.iter_mut().enumerate() {
            let estimate = std::mem::replace(microseconds, f64::INFINITY);
            let Some((time, samples)) = measure(solution, estimate)? else { continue };
            tracing::debug!(
                "{}: {name}: {time:.2} us alone, estimated {estimate:.2}",
                &self.key[..8]
            );
            *microseconds = time;
            match factions.iter_mut().find(|(results, _)| bench::agree(results, &samples)) {
                Some((_, members)) => members.push(at),
                None => factions.push((samples, vec![at])),
            }
        }
        factions.sort_by_key(|(_, members)| std::cmp::Reverse(members.len()));
        for &at in factions.iter().skip(1).flat_map(|(_, members)| members) {
            tracing::debug!("{}: {}: its results differ", &self.key[..8], self.choices[at].name);
            self.choices[at].microseconds = f64::INFINITY;
        }
        self.choices.sort_by(|a, b| a.microseconds.total_cmp(&b.microseconds));
        Ok(())
    }
}
