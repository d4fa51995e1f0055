//! Chooses a solution for each problem: from the database, or by timing the cost model's best few.

mod bench;
mod database;

use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_128;

use self::bench::Bench;
use self::database::Database;
use super::backend::Gpu;
use super::codegen::{Candidate, Problem, Solution};
use super::families;
use crate::{Error, Result};

const VARIABLE: &str = "HIPWRIGHT_TUNING";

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
    pub fn from_environment() -> Result<Self> {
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

    /// Keeps, of the ranked candidates, those to try.
    fn shortlist(self, candidates: &mut Vec<Candidate>, description: &str) {
        let (most, slack) = match self {
            Self::Off => (1, f64::INFINITY),
            Self::Quick => (4, 1.5),
            Self::Exhaustive => (32, 4.0),
            Self::Any(seed) => {
                let drawn =
                    xxh3_128(format!("{seed} {description}").as_bytes()) % candidates.len() as u128;
                candidates.swap(0, drawn as usize);
                (1, f64::INFINITY)
            }
        };
        let limit = candidates[0].microseconds * slack;
        let close =
            candidates.iter().take(most).take_while(|candidate| candidate.microseconds <= limit);
        candidates.truncate(close.count().max(1));
    }
}

/// A candidate, built.
pub struct Choice<'a> {
    pub name: String,
    pub solution: Solution<'a>,
    pub estimate: f64,
}

/// The choices that remain for a problem, and its keys in the database and the artifacts.
struct Contest<'a> {
    key: String,
    artifact: String,
    choices: Vec<Choice<'a>>,
}

/// One choice for each problem, with its kernels compiled.
pub fn choose<'a>(gpu: &Gpu, problems: &[Problem<'a>]) -> Result<Vec<Choice<'a>>> {
    let tuning = match gpu.tuning {
        Tuning::Quick | Tuning::Exhaustive if gpu.device.is_none() => Tuning::Off,
        tuning => tuning,
    };
    let mut database = Database::open(&gpu.facts);
    let mut contests: Vec<_> = problems
        .par_iter()
        .map(|problem| Contest::new(problem, tuning, &database, gpu))
        .collect::<Result<_>>()?;
    let choices = contests.iter().flat_map(|contest| &contest.choices);
    gpu.code.compile(choices.flat_map(|choice| &choice.solution.kernels))?;

    let mut open: Vec<_> = contests
        .iter_mut()
        .zip(problems)
        .filter(|(contest, _)| contest.choices.len() > 1)
        .collect();
    if let Some(device) = gpu.device.as_ref().filter(|_| !open.is_empty()) {
        let (mut bench, total) = (Bench::new(device, &gpu.code)?, open.len());
        for (done, (contest, problem)) in open.iter_mut().enumerate() {
            contest.decide(problem, &mut bench)?;
            database.insert(&contest.key, &contest.choices[0].name);
            gpu.options.report("timing kernels", done + 1, total);
        }
        database.save();
    }
    for Contest { artifact, choices, .. } in &contests {
        gpu.options.artifacts.insert(&[artifact], choices[0].name.clone().into());
    }
    Ok(contests.into_iter().map(|mut contest| contest.choices.swap_remove(0)).collect())
}

impl<'a> Contest<'a> {
    fn new(problem: &Problem<'a>, tuning: Tuning, database: &Database, gpu: &Gpu) -> Result<Self> {
        let mut candidates = families::candidates(problem)?;
        let counts: Vec<_> = problem.counts().iter().map(|count| problem.likely(count)).collect();
        let description = format!("{:?} {:?} {counts:?}", problem.work, problem.buffers);
        // A saved program holds the code of its own choice only, so that choice stands.
        let artifact = format!("{} {description}", gpu.facts.architecture);
        let saved =
            gpu.options.artifacts.get(&[&artifact]).filter(|_| tuning != Tuning::Exhaustive);
        if let Some(at) =
            candidates.iter().position(|it| Some(it.name.as_bytes()) == saved.as_deref())
        {
            candidates = vec![candidates.swap_remove(at)];
        }
        tuning.shortlist(&mut candidates, &description);
        // A result holds only for the same contestants.
        let names: Vec<_> = candidates.iter().map(|candidate| candidate.name.as_str()).collect();
        let key = format!("{:032x}", xxh3_128(format!("{description} {names:?}").as_bytes()));
        if let Some(winner) = database.get(&key).filter(|winner| names.contains(winner)) {
            candidates.retain(|candidate| candidate.name == winner);
            candidates.truncate(1);
        }
        let choices = candidates.iter().map(|candidate| {
            let (name, estimate) = (candidate.name.clone(), candidate.microseconds);
            Ok(Choice { name, solution: candidate.solve(problem)?, estimate })
        });
        Ok(Self { key, artifact, choices: choices.collect::<Result<_>>()? })
    }

    /// Moves the fastest choice to the front.
    fn decide(&mut self, problem: &Problem, bench: &mut Bench) -> Result<()> {
        let mut best = (0, f64::INFINITY);
        for (position, Choice { name, solution, estimate }) in self.choices.iter().enumerate() {
            let Some(time) = bench.microseconds(solution, *estimate)? else { continue };
            let results = problem.likely(&problem.results());
            tracing::debug!(
                "{} ({results} results): {name}: {time:.2} us, estimated {estimate:.2}",
                &self.key[..8]
            );
            if time < best.1 {
                best = (position, time);
            }
        }
        self.choices.swap(0, best.0);
        Ok(())
    }
}
