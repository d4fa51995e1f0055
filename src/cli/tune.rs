//! `tune`: the autotuner on a model or on a file of GEMMs, and the reader of such files.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::console;
use super::figures::significant;
use super::run::RunFlags;
use crate::autotune::{AutotuneConfig, Autotuner, StepRecord, solution_index};
use crate::gemm::{OverrideRow, Overrides, Problem};
use crate::target::CompileOptions;
use crate::target::tuning::DEFAULT_BUDGET;

#[derive(clap::Args)]
#[command(mut_arg("model", |model| model.required_unless_present_any(["from", "show"])))]
#[command(override_usage = "hipwright tune [OPTIONS] <MODEL|--from FILE|--show FILE>")]
pub struct Tune {
    /// Tune the GEMMs of an override file or of a rocBLAS profile log, and print the rows
    #[arg(long, value_name = "FILE", conflicts_with_all = ["model", "test", "gemm_overrides"])]
    from: Option<PathBuf>,
    /// Print such a file's rows in one canonical form, and tune nothing
    #[arg(long, value_name = "FILE", conflicts_with_all = ["model", "test", "from"])]
    show: Option<PathBuf>,
    /// Write the rows as an override file
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    flags: RunFlags,
}

impl Tune {
    pub fn execute(&self, out: &mut dyn Write) -> Result<()> {
        self.flags.model.protect_from(self.output.as_deref())?;
        let rows = match (&self.show, &self.from) {
            (Some(path), _) => Overrides::read(path)?,
            (_, Some(path)) => self.tune_rows(path)?,
            _ => self.tune_model(out)?,
        };
        match &self.output {
            Some(path) => rows.save(path)?,
            None if self.show.is_some() || self.from.is_some() => rows.write_csv(out)?,
            None => {}
        }
        Ok(())
    }

    fn tune_model(&self, out: &mut dyn Write) -> Result<Overrides> {
        let (start, model) = (Instant::now(), self.flags.model.load()?);
        let sizes = self.flags.inputs.given(&model)?.sizes;
        let (target, options) = self.flags.target.settings(&model, &sizes)?;
        let options = CompileOptions { progress: Some(console::progress()), ..options };
        let mut tuner = Autotuner::new(model.program, target, &options)?;
        let tuned = tuner
            .add_all_engines()
            .autotune(&AutotuneConfig::exhaustive(time_left(&options, start)))?;
        tuned.steps.iter().try_for_each(|step| writeln!(out, "{}", summary(step)))?;
        Ok(tuned.overrides())
    }

    fn tune_rows(&self, path: &Path) -> Result<Overrides> {
        let (start, given, mut seen) = (Instant::now(), Overrides::read(path)?, BTreeSet::new());
        let rows: Vec<_> = given.rows().iter().filter(|row| seen.insert(row.key)).collect();
        for row in &rows {
            Problem::from(row.key).check().map_err(|error| error.at(given.origin(row)))?;
        }
        let target = self.flags.target.choose();
        let options =
            CompileOptions { progress: Some(console::progress()), ..self.flags.target.options()? };
        let mut tuned_rows = Vec::new();
        for (done, &row) in rows.iter().enumerate() {
            let share = time_left(&options, start).div_f64((rows.len() - done) as f64);
            let tuned = Autotuner::for_problem(&row.key.into(), target, &options)
                .and_then(|mut tuner| {
                    tuner.add_all_engines().autotune(&AutotuneConfig::exhaustive(share))
                })
                .map_err(|error| error.at(given.origin(row)))?;
            let step = &tuned.steps[0];
            tracing::info!("{} of {}: {}", done + 1, rows.len(), summary(step));
            tuned_rows
                .push(OverrideRow { solution_index: solution_index(&step.chosen), ..row.clone() });
        }
        Ok(Overrides::new("the tuned rows", tuned_rows))
    }
}

fn time_left(options: &CompileOptions, start: Instant) -> Duration {
    options.tuning.budget.unwrap_or(DEFAULT_BUDGET).saturating_sub(start.elapsed())
}

/// A step's winner, and each engine's best time or the reason that it has none.
fn summary(step: &StepRecord) -> String {
    let mut text = format!("{}: {}, by {}", step.description, step.chosen, step.chooser);
    for result in &step.results {
        text += &match (&result.outcome, &result.solution) {
            (Ok(times), Some(name)) => format!("\n  {name}: {} us", significant(times.min)),
            (outcome, _) => {
                format!("\n  {}: {}", result.engine, outcome.as_ref().err().map_or("", |it| it))
            }
        };
    }
    text
}
