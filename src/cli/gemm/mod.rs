//! `gemm`: checks and times contraction problems.

mod arguments;
mod report;

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::builder::BoolishValueParser;

pub use self::arguments::expand;
use self::report::{Report, Row, Verdict};
use super::console;
use super::figures::Samples;
use super::target::TargetFlags;
use super::usage::Misuse;
use crate::autotune::{AutotuneConfig, Autotuner, Solver, Strategy, solution_index};
use crate::gemm::{BenchLine, Fill, Operands, Problem, ProblemOptions};
use crate::target::tuning::{DEFAULT_BUDGET, Pin, WRONG_RESULT};
use crate::target::{CompileOptions, Precision, Target};

/// `-v 1` checks as many elements as take about this many products.
const VERIFIED_PRODUCTS: usize = 1 << 28;
const FEWEST_VERIFIED: usize = 1024;

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Gemm {
    /// Read options from an INI file of Tensile's client. The command line beats it
    #[arg(long, value_name = "FILE")]
    config_file: Vec<PathBuf>,
    /// The keys of such files that only Tensile has a use for.
    #[arg(long, hide = true)]
    unused_key: Vec<String>,
    /// 1 checks the result against an f64 reference: all of a small one, a sample of a large one
    #[arg(short, long, aliases = ["norm_check", "unit_check", "allclose_check"], value_name = "0|1", num_args = 0..=1, default_missing_value = "1")]
    verify: Option<u8>,
    /// Check this many elements, or with -1 all
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = clap::value_parser!(i64).range(-1..))]
    num_elements_to_validate: Option<i64>,
    /// A's numbers: Random, rand_int, Normal, SerialIdx, TrigSin, Zero, One, NaN or a number. Also
    /// --init-b and --init-c, and --initialization for all three [default: Random]
    #[arg(long, value_name = "MODE", allow_negative_numbers = true)]
    init_a: Option<Fill>,
    #[arg(long, hide = true, allow_negative_numbers = true)]
    init_b: Option<Fill>,
    #[arg(long, hide = true, allow_negative_numbers = true)]
    init_c: Option<Fill>,
    #[arg(long, hide = true, allow_negative_numbers = true)]
    initialization: Option<Fill>,
    /// False times every legal solution, as `--algo_method all` does [default: true]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true", value_parser = BoolishValueParser::new())]
    best_solution: Option<bool>,
    /// The same as `--best-solution false`
    #[arg(long)]
    all_solutions: bool,
    #[arg(long = "algo_method", hide = true, value_parser = ["heuristic", "all", "index"])]
    algo_method: Option<String>,
    /// Time the cost model's best N, or with -1 all
    #[arg(long = "requested_solution", value_name = "N", allow_negative_numbers = true)]
    requested_solution: Option<i64>,
    /// Time the solution of this index. One of AMD's is passed over
    #[arg(long = "solution_index", value_name = "INDEX", allow_negative_numbers = true)]
    solution_index: Option<i64>,
    /// Print each problem's engines with their knobs, and time nothing
    #[arg(long)]
    list_engines: bool,
    /// Untimed runs
    #[arg(short = 'j', long, alias = "cold_iters", value_name = "N", default_value = "2")]
    num_warmups: usize,
    /// Runs between two readings of the clock
    #[arg(short = 'i', long, alias = "iters", value_name = "N", default_value = "10")]
    num_enqueues_per_sync: usize,
    /// How many such series to take the median of
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u16).range(1..))]
    num_syncs_per_benchmark: u16,
    /// How often to go through all problems
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u16).range(1..))]
    num_benchmarks: u16,
    /// Write a CSV file with a row for each problem: its winner, and each solution's GFLOP/s
    #[arg(long, value_name = "FILE")]
    results_file: Option<PathBuf>,
    #[command(flatten)]
    problems: ProblemOptions,
    #[command(flatten)]
    line: BenchLine,
    #[command(flatten)]
    target: TargetFlags,
}

/// A problem with its data, ready for any solution.
struct Trial<'a> {
    problem: &'a Problem,
    /// What it must equal too.
    convolution: Option<Problem>,
    operands: Operands,
    target: Target,
    options: &'a CompileOptions,
}

impl Gemm {
    pub fn execute(&self, out: &mut dyn Write) -> Result<()> {
        if !self.unused_key.is_empty() {
            tracing::info!("these keys have no use here: {}", self.unused_key.join(", "));
        }
        let problems = self.problems()?;
        let (target, options) = (self.target.choose(), self.options()?);
        if self.list_engines {
            let list = |problem| {
                report::engines(
                    out,
                    problem,
                    Autotuner::for_problem(problem, target, &options)?.engines(),
                )
            };
            return problems.iter().try_for_each(list);
        }
        let is_line = self.problems.problem_size.is_empty();
        let mut report = Report::new(out, &problems, is_line.then_some(&self.line));
        for run in 0..self.num_benchmarks.into() {
            for (at, problem) in problems.iter().enumerate() {
                let fills = [self.init_a, self.init_b, self.init_c];
                let operands = problem
                    .operands(fills.map(|it| it.or(self.initialization).unwrap_or(Fill::Random)))?;
                let convolution = self.problems.convolution_to_match(at, problem)?;
                let trial = Trial { problem, convolution, operands, target, options: &options };
                let solutions = self.solutions(&trial)?;
                for (number, solution) in solutions.iter().enumerate() {
                    let row = self.measure(&trial, solution.as_deref())?;
                    report.add(run, at, [number, solutions.len()], row)?;
                }
            }
        }
        if let Some(path) = &self.results_file {
            report.save_results(path)?;
        }
        let failed = report.failures();
        ensure!(failed == 0, "FAILED: {failed} of the results differ from the reference");
        Ok(())
    }

    fn problems(&self) -> Result<Vec<Problem>> {
        let has_line = self.line != BenchLine::default();
        if self.problems.problem_size.is_empty() && has_line {
            let mut problem = self.line.problem()?;
            self.problems.restrict(&mut problem)?;
            return Ok(vec![problem]);
        }
        if self.problems.problem_size.is_empty() || has_line {
            let message = "give either problem sizes, as in `-p 512,512,1,512`, or the flags of a \
                           bench line, as in `-m 512 -n 512 -k 512`";
            return Err(Misuse(message.into()).into());
        }
        Ok(self.problems.problems()?)
    }

    fn options(&self) -> Result<CompileOptions> {
        let mut options =
            CompileOptions { progress: Some(console::progress()), ..self.target.options()? };
        if options.precision != Precision::Original || !options.quantization.is_off() {
            return Err(Misuse("a problem has its own types: give --type or -r".into()).into());
        }
        options.tuning.pin = match self.solution_index {
            Some(index) if index > 1 << 30 => {
                Some(Pin { index, origin: "--solution_index".into() })
            }
            None | Some(-1 | 0) => None,
            Some(index) => {
                tracing::warn!("the solution index {index} is one of AMD's, and is passed over");
                None
            }
        };
        Ok(options)
    }

    /// The solutions to time. `None` is the one that a compile would choose.
    fn solutions(&self, trial: &Trial) -> Result<Vec<Option<String>>> {
        let wants_all = self.all_solutions
            || self.best_solution == Some(false)
            || self.algo_method.as_deref() == Some("all");
        let most = match self.requested_solution {
            Some(count @ 2..) => count as usize,
            Some(-1) => usize::MAX,
            _ if wants_all => usize::MAX,
            _ => return Ok(vec![None]),
        };
        let mut options = trial.options.clone();
        (options.tuning.pin, options.tuning.overrides) = (None, None);
        options.kernel_filter = Some(std::sync::Arc::new(move |names| names.truncate(most)));
        // One short search compiles them all side by side.
        let config = AutotuneConfig {
            strategy: Strategy::FixedAverage { iterations: 1 },
            warmup_iterations: 0,
            budget: Some(options.tuning.budget.unwrap_or(DEFAULT_BUDGET)),
            ..AutotuneConfig::default()
        };
        let mut tuner = Autotuner::for_problem(trial.problem, trial.target, &options)?;
        let mut results = tuner.add_all_solutions().autotune(&config)?.steps.remove(0).results;
        // A wrong solution stays, for the reference to judge.
        results.retain(|result| match (&result.solution, &result.outcome) {
            (Some(name), Err(reason)) if reason != WRONG_RESULT => {
                tracing::warn!("`{name}` is not timed: {reason}");
                false
            }
            _ => true,
        });
        Ok(results.into_iter().map(|result| result.solution).collect())
    }

    fn measure(&self, trial: &Trial, solution: Option<&str>) -> Result<Row> {
        let mut options = trial.options.clone();
        if let Some(name) = solution {
            options.tuning.pin = Some(Pin { index: solution_index(name), origin: name.into() });
            // The search has judged it already, and a wrong one must get its row.
            options.skip_vetting = true;
        }
        let mut solver = Solver::new(trial.problem, trial.target, &options)?;
        let verdict = self.check(trial, &mut solver)?;
        let (runs, samples) =
            (self.num_enqueues_per_sync.max(1), self.num_syncs_per_benchmark.into());
        let times: Vec<Duration> = solver.time(&trial.operands, self.num_warmups, runs, samples)?;
        Ok(Row {
            record: solver.record().clone(),
            verdict,
            time: Samples::new(times).percentile(50),
        })
    }

    fn check(&self, trial: &Trial, solver: &mut Solver) -> Result<Verdict> {
        let Trial { problem, operands, .. } = trial;
        let count = match self.num_elements_to_validate {
            Some(-1) => usize::MAX,
            Some(count @ 1..) => count as usize,
            _ if self.verify.is_some_and(|it| it > 0) || trial.convolution.is_some() => {
                (VERIFIED_PRODUCTS / problem.depth().max(1)).max(FEWEST_VERIFIED)
            }
            _ => return Ok(Verdict::Unchecked),
        };
        let result = solver.run(&mut operands.clone())?;
        let validation = solver.validate(problem, operands, &result, count)?;
        if let Some(convolution) = trial.convolution.as_ref().filter(|_| validation.passed()) {
            let validation = solver.validate(convolution, operands, &result, count)?;
            if !validation.passed() {
                tracing::error!("{problem} is not the convolution: {validation}");
                return Ok(Verdict::OtherConvolution);
            }
        }
        if !validation.passed() {
            tracing::error!("{problem}, by `{}`: {validation}", solver.record().chosen);
        }
        Ok(Verdict::Checked(validation))
    }
}
