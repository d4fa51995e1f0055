//! The autotuner, for contraction problems and whole programs, after hipDNN's.
//!
//! It is the search that a compile runs for `exhaustive_tune`, with candidates of the caller's choice.

mod solver;
mod tuned;
mod whole;

use std::sync::Arc;

pub use solver::Solver;
pub use tuned::Tuned;

use crate::exec::Executable;
use crate::gemm::Problem;
use crate::ir::Program;
pub use crate::target::tuning::{
    AutotuneConfig, AutotuneResult, BENCHMARKING, Chooser, Constraint, Engine, Knob, KnobSettings,
    KnobValue, Mode, PrimingFailure, Statistics, StepRecord, Strategy, Variant, WORKSPACE_LIMIT,
    solution_index,
};
use crate::target::tuning::{Journal, Search, Selection};
use crate::target::{Artifacts, CompileOptions, Target};
use crate::{Error, ErrorKind, Result};

const LARGE_SWEEP: usize = 1_000;
const LARGEST_SWEEP: usize = 10_000;

/// Every combination of the axes' values, each with the fixed settings.
#[derive(Clone, Debug)]
pub struct Sweep {
    pub engine: String,
    pub axes: Vec<(String, Vec<KnobValue>)>,
    pub fixed: KnobSettings,
}

/// Collects candidates, then times and ranks them. A candidate applies to each step that has its
/// engine. Any other step is compiled as usual.
pub struct Autotuner {
    program: Program,
    target: Target,
    options: CompileOptions,
    engines: Vec<Engine>,
    selection: Selection,
}

impl Autotuner {
    /// Finds a program's engines, by compiling it with the cost model's choices.
    pub fn new(program: Program, target: Target, options: &CompileOptions) -> Result<Self> {
        Self::discover(program, target, options.clone(), false)
    }

    /// The same for a problem's contraction, within the problem's requirements.
    pub fn for_problem(
        problem: &Problem,
        target: Target,
        options: &CompileOptions,
    ) -> Result<Self> {
        let (program, options) = solver::pose(problem, target, options)?;
        Self::discover(program, target, options, true)
    }

    fn discover(
        program: Program,
        target: Target,
        mut options: CompileOptions,
        contractions_only: bool,
    ) -> Result<Self> {
        if let Some(arch) = &options.arch {
            let message =
                format!("nothing can be timed when compiling for {arch} without a device");
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        (options.exhaustive_tune, options.tuning.search) = (false, None);
        let untimed = CompileOptions {
            skip_tuning: true,
            skip_vetting: true,
            artifacts: Artifacts::default(),
            ..options.clone()
        };
        let (_, steps) = compile(&program, target, untimed, contractions_only)?;
        let engines =
            Engine::all(steps.iter().flat_map(|step| &step.solutions).map(String::as_str));
        let selection = Selection { contractions_only, ..Selection::default() };
        Ok(Self { program, target, options, engines, selection })
    }

    /// The engines that can do some step, with their knobs.
    pub fn engines(&self) -> &[Engine] {
        &self.engines
    }

    fn engine(&self, name: &str) -> Result<&Engine> {
        self.engines.iter().find(|engine| engine.name == name).ok_or_else(|| {
            let names: Vec<_> = self.engines.iter().map(|engine| engine.name.as_str()).collect();
            Error::invalid_input(format!("there is no engine `{name}` here"))
                .help(format!("the engines are {}", names.join(", ")))
        })
    }

    /// Adds one candidate. The engine chooses the knobs that are left out.
    pub fn add_engine(&mut self, engine: &str, knobs: &[(&str, KnobValue)]) -> Result<&mut Self> {
        self.add_engine_variants([Variant::new(engine, knobs)])
    }

    pub fn add_engines(&mut self, engines: &[&str]) -> Result<&mut Self> {
        self.add_engine_variants(engines.iter().map(|engine| Variant::new(engine, &[])))
    }

    /// Adds a candidate for each engine, with all knobs left to it.
    pub fn add_all_engines(&mut self) -> &mut Self {
        self.selection.all_engines = true;
        self
    }

    /// Adds a candidate for each legal solution of each engine.
    pub fn add_all_solutions(&mut self) -> &mut Self {
        self.selection.all_solutions = true;
        self
    }

    /// Adds all of the candidates, or after an error none. Repeats are dropped.
    pub fn add_engine_variants(
        &mut self,
        variants: impl IntoIterator<Item = Variant>,
    ) -> Result<&mut Self> {
        let mut variants: Vec<_> = variants.into_iter().collect();
        for Variant { engine, knobs } in &mut variants {
            let engine = self.engine(engine)?;
            if knobs.remove(BENCHMARKING).is_some() {
                warn_of_benchmarking(&engine.name);
            }
            knobs.iter().try_for_each(|(id, value)| engine.check(id, value))?;
        }
        for variant in variants {
            if !self.selection.variants.contains(&variant) {
                self.selection.variants.push(variant);
            }
        }
        Ok(self)
    }

    /// Adds up to 10,000 combinations for each sweep. One that is no legal solution fails when tuned.
    pub fn add_engine_sweep(&mut self, sweeps: &[Sweep]) -> Result<&mut Self> {
        let variants = sweeps.iter().map(Sweep::variants).collect::<Result<Vec<_>>>()?;
        self.add_engine_variants(variants.concat())
    }

    /// Keeps these engines' candidates from being timed. They appear among the failures.
    pub fn deselect_engines(&mut self, engines: &[&str]) -> &mut Self {
        self.selection.deselected.extend(engines.iter().map(|&engine| engine.to_owned()));
        self
    }

    /// The same for solutions that need more scratch memory than this.
    pub fn deselect_workspace_greater_than(&mut self, bytes: usize) -> &mut Self {
        self.selection.workspace_limit = Some(bytes);
        self
    }

    /// The candidates that were added one by one.
    pub fn variants(&self) -> &[Variant] {
        &self.selection.variants
    }

    /// Times the candidates, and compiles the program with the winners. It is an error if none works.
    pub fn autotune(&self, config: &AutotuneConfig) -> Result<Tuned> {
        let search = Arc::new(Search::new(self.selection.clone(), config.clone())?);
        let mut options = self.options.clone();
        options.tuning.search = Some(search.clone());
        let (executable, mut steps) =
            compile(&self.program, self.target, options, self.selection.contractions_only)?;
        if let [step] = &mut steps[..]
            && step.chosen == self.target.to_string()
        {
            step.results = whole::search(&search, &executable, &self.options)?;
        }
        Tuned::new(executable, steps)
    }
}

impl Sweep {
    fn variants(&self) -> Result<Vec<Variant>> {
        let (engine, mut fixed, mut axes) = (&self.engine, self.fixed.clone(), Vec::new());
        let is_axis = self.axes.iter().any(|(id, _)| id == BENCHMARKING);
        if fixed.remove(BENCHMARKING).is_some() || is_axis {
            warn_of_benchmarking(engine);
        }
        for (id, values) in self.axes.iter().filter(|(id, _)| id != BENCHMARKING) {
            match values.is_empty() {
                true => tracing::warn!(
                    "the sweep of `{engine}` drops the knob `{id}`, which has no values"
                ),
                false => axes.push((id, values)),
            }
        }
        let count = axes.iter().map(|(_, values)| values.len()).fold(1, usize::saturating_mul);
        let size = format!("the sweep of `{engine}` has {count} combinations");
        if count > LARGEST_SWEEP {
            return Err(Error::invalid_input(format!("{size}, and the limit is {LARGEST_SWEEP}")));
        } else if count > LARGE_SWEEP {
            tracing::warn!("{size}, which will take long");
        }
        let mut all = vec![Variant { engine: engine.clone(), knobs: fixed }];
        for (id, values) in axes {
            let with = |variant: &Variant, value: &KnobValue| {
                let mut variant = variant.clone();
                variant.knobs.insert(id.clone(), value.clone());
                variant
            };
            all = all.iter().flat_map(|it| values.iter().map(|value| with(it, value))).collect();
        }
        Ok(all)
    }
}

fn warn_of_benchmarking(engine: &str) {
    tracing::warn!(
        "`{BENCHMARKING}` is dropped from `{engine}`: exhaustive mode sets it by itself"
    );
}

/// Compiles, and gives the records of the steps that are of interest. Where there is nothing to
/// choose, one record stands for the whole program.
fn compile(
    program: &Program,
    target: Target,
    mut options: CompileOptions,
    contractions_only: bool,
) -> Result<(Executable, Vec<StepRecord>)> {
    let journal = options.tuning.journal.insert(Journal::default()).clone();
    let executable = Executable::compile(program, target, &options)?;
    let mut steps = journal.take();
    steps.retain(|step| step.is_contraction || !contractions_only);
    if steps.is_empty() {
        steps.push(whole::record(target, &options.tuning)?);
    }
    Ok((executable, steps))
}
