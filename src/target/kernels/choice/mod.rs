//! Chooses a solution for each problem: the user's, the database's, or the fastest when timed.

mod database;
mod field;
mod key;
pub mod trials;
mod vetting;

use std::time::Instant;

use rayon::prelude::*;

use self::database::{Database, Thoroughness};
use self::field::Field;
use self::trials::FieldTrials;
use super::{Kernel, Machine, Problem, Solution};
use crate::target::CompileOptions;
use crate::target::tuning::{AutotuneConfig, Chooser, DEFAULT_BUDGET, Outcome, Search, Selection};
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
    /// The same, and trust matrix kernels on any hardware: for tests, which must see a wrong one.
    Unchecked,
    Quick,
    /// Search with the autotuner, whose budget is counted from this time.
    Exhaustive(Instant),
    /// Take any legal candidate, drawn from this seed: for testing those that are rarely chosen.
    Any(u64),
}

impl Tuning {
    /// As the options or else the environment ask.
    pub fn new(options: &CompileOptions) -> Result<Self> {
        if options.exhaustive_tune {
            return Ok(Self::Exhaustive(Instant::now()));
        }
        let value = std::env::var_os(VARIABLE).unwrap_or("quick".into());
        match &*value.to_string_lossy() {
            "unchecked" => Ok(Self::Unchecked),
            _ if options.skip_tuning => Ok(Self::Off),
            "off" => Ok(Self::Off),
            "quick" => Ok(Self::Quick),
            "exhaustive" => Ok(Self::Exhaustive(Instant::now())),
            other => other
                .strip_prefix("any:")
                .and_then(|seed| seed.parse().ok())
                .map(Self::Any)
                .ok_or_else(|| {
                    Error::invalid_input(format!("{VARIABLE} is `{other}`"))
                        .help("set it to `off`, `quick`, `exhaustive`, `unchecked` or `any:SEED`")
                }),
        }
    }

    pub fn is_timed(self) -> bool {
        matches!(self, Self::Quick | Self::Exhaustive(_))
    }

    /// The search of all engines, while its budget lasts.
    fn search(self, options: &CompileOptions) -> Result<Option<Search>> {
        let Self::Exhaustive(start) = self else { return Ok(None) };
        let left = options.tuning.budget.unwrap_or(DEFAULT_BUDGET).checked_sub(start.elapsed());
        let selection = Selection { all_engines: true, ..Selection::default() };
        left.map(|left| Search::new(selection, AutotuneConfig::exhaustive(left))).transpose()
    }
}

/// A candidate, built.
pub struct Choice<'a, D> {
    pub name: String,
    pub solution: Solution<'a, D>,
    /// The cost model's guess until it has been timed alone.
    pub microseconds: f64,
    pub chooser: Chooser,
}

/// The choices that remain for a problem, the best so far first.
pub struct Contest<'a, D> {
    pub key: String,
    pub choices: Vec<Choice<'a, D>>,
    /// How the winner enters the database, if it does.
    worth: Option<Thoroughness>,
}

/// What tuning needs of a device.
pub trait Rig<D> {
    /// Names the compiler and its version.
    fn compiler(&self) -> String;

    fn compile(&mut self, kernels: Vec<&Kernel>) -> Result<()>;

    /// A solution's time, and samples of its results. Nothing if the problem makes no sense at its
    /// stand-in sizes, or is too large for the device.
    fn measure(
        &mut self,
        solution: &Solution<D>,
        estimate: f64,
    ) -> Result<Option<(f64, Vec<Tensor>)>>;

    /// Moves to the front of each contest the choice that makes a whole run fastest.
    fn refine(&mut self, _contests: &mut [Contest<D>]) -> Result<()> {
        Ok(())
    }

    /// Whether a matrix kernel must agree with a plain one before its first use.
    fn doubts_matrix_units(&self) -> bool {
        false
    }

    /// Whether there is a device, and not only a compiler.
    fn can_run(&self) -> bool {
        true
    }

    /// Adds compiled kernels to those that are saved with the program.
    fn keep(&self, _kernels: &[Kernel]) -> Result<()> {
        Ok(())
    }

    /// Tells apart what two compilers made of the same kernels.
    fn code_digest(&self, _kernels: &[Kernel]) -> Result<u64> {
        Ok(0)
    }

    /// Whether another process loaded the device when the timing began, or does so now.
    fn was_shared(&mut self) -> Result<bool> {
        Ok(false)
    }
}

/// One choice for each problem, with its kernels compiled, on any kind of device.
pub fn choose_by<'a, D: Machine>(
    tuning: Tuning,
    options: &CompileOptions,
    device: &D,
    problems: &[Problem<'a, D>],
    rig: &mut dyn Rig<D>,
) -> Result<Vec<Choice<'a, D>>> {
    let database = Database::open(device, &rig.compiler());
    let fields: Vec<_> =
        problems.par_iter().map(|problem| Field::new(problem, options)).collect::<Result<_>>()?;
    let own_search = tuning.search(options)?;
    let search = options.tuning.search.as_deref().or(own_search.as_ref());
    let outcomes = search_fields(search, &fields, &database, options, rig)?;

    let budget = KERNELS_PER_CORE * rayon::current_num_threads();
    let share = budget.div_ceil(problems.len().max(1)).min(MOST_CANDIDATES);
    let contest = |(field, outcome): (&Field<'_, 'a, D>, &Outcome)| match search {
        Some(search) if !outcome.timed.is_empty() => field.finalists(search, outcome, share),
        _ => field.contest(tuning, share, &database, outcome),
    };
    let mut contests: Vec<_> =
        fields.par_iter().zip(&outcomes).map(contest).collect::<Result<_>>()?;
    let choices = contests.iter().flat_map(|contest| &contest.choices);
    rig.compile(choices.flat_map(|choice| &choice.solution.kernels).collect())?;

    let is_open = |&at: &usize| contests[at].choices[0].chooser == Chooser::Timing;
    let open: Vec<_> = (0..contests.len()).filter(is_open).collect();
    for (done, &at) in open.iter().enumerate() {
        trials::time_alone(&fields[at], &mut contests[at], rig)?;
        options.report("timing kernels", done + 1, open.len());
    }
    if contests.iter().any(|contest| contest.choices.len() > 1) {
        rig.refine(&mut contests)?;
    }
    let trusts = options.skip_vetting || matches!(tuning, Tuning::Unchecked | Tuning::Any(_));
    if rig.doubts_matrix_units() && !trusts {
        vetting::vet(&fields, &mut contests, &database, rig)?;
    }
    if contests.iter().any(|contest| contest.worth.is_some()) {
        match rig.was_shared()? {
            true => {
                tracing::warn!("another process is using the GPU, so these timings are not kept")
            }
            false => contests.iter().for_each(|contest| database.record(contest)),
        }
    }
    let finish =
        |((field, mut contest), outcome): ((&Field<'_, 'a, D>, Contest<'a, D>), Outcome)| {
            let winner = contest.choices.swap_remove(0);
            field.publish(&winner, outcome.results);
            winner
        };
    Ok(fields.iter().zip(contests).zip(outcomes).map(finish).collect())
}

/// An outcome for each field, which is empty where nothing was searched.
fn search_fields<D: Machine>(
    search: Option<&Search>,
    fields: &[Field<D>],
    database: &Database,
    options: &CompileOptions,
    rig: &mut dyn Rig<D>,
) -> Result<Vec<Outcome>> {
    let Some(search) = search else {
        return Ok(fields.iter().map(|_| Outcome::default()).collect());
    };
    let offers = |field: &Field<D>| {
        let is_searched = match options.tuning.search.is_some() {
            true => field.is_contraction() || !search.selection.contractions_only,
            // `--exhaustive-tune` repeats no search, and needs no time of a lone solution.
            false => {
                field.legal().len() > 1
                    && field.recorded(database, Thoroughness::Exhaustive)?.is_none()
            }
        };
        Ok(if is_searched && !field.is_pinned() { field.offers() } else { Vec::new() })
    };
    let offers: Vec<_> = fields.iter().map(offers).collect::<Result<_>>()?;
    search.run(&offers, &mut FieldTrials::new(fields, rig), options.progress.as_ref())
}
