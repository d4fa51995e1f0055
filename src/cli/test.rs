//! `test`.

use std::io::Write;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::figures::milliseconds;
use super::target::TargetFlags;
use crate::check::{self, TestCase};
use crate::target::{CompileOptions, Target};

#[derive(clap::Args)]
pub struct Test {
    /// Folders that hold model.onnx and test_data_set_N, or folders of such folders
    #[arg(required = true, value_name = "DIR")]
    folders: Vec<PathBuf>,
    /// How many cases to run at once
    #[arg(short, long, value_name = "N", default_value = "1")]
    jobs: NonZeroUsize,
    /// Also time each case that passes: the best of five means of N runs
    #[arg(long, value_name = "N")]
    time: Option<NonZeroU32>,
    /// Relative tolerance [default: that of data.json, or else 1e-3]
    #[arg(long, value_parser = super::verify::tolerance)]
    rtol: Option<f64>,
    /// Absolute tolerance [default: that of data.json, or else 1e-5]
    #[arg(long, value_parser = super::verify::tolerance)]
    atol: Option<f64>,
    #[command(flatten)]
    target: TargetFlags,
}

impl Test {
    pub fn execute(&self, out: &mut dyn Write) -> Result<()> {
        if self.target.quantization.calibrates() {
            return Err(super::usage::Misuse(
                "--calibration is for one model: use `verify`".into(),
            )
            .into());
        }
        let cases: Vec<_> =
            self.folders.iter().flat_map(|folder| check::find_cases(folder)).collect();
        let (target, options) = (self.target.choose(), self.target.options()?);
        // A target that is missing is one error, not one for every case.
        target.open(&options)?;

        let (next, mut failed) = (AtomicUsize::new(0), 0);
        thread::scope(|scope| {
            let (sender, outcomes) = mpsc::channel();
            for sender in vec![sender; self.jobs.get().min(cases.len())] {
                let (cases, next, options) = (&cases, &next, &options);
                scope.spawn(move || {
                    while let Some(case) = cases.get(next.fetch_add(1, Ordering::Relaxed)) {
                        let outcome = super::contain_panic(|| self.run(case, target, options));
                        if sender.send((case, outcome)).is_err() {
                            break;
                        }
                    }
                });
            }
            outcomes.into_iter().try_for_each(|(case, outcome)| match outcome {
                Ok(None) => writeln!(out, "PASS {}", case.display()),
                Ok(Some(time)) => writeln!(out, "PASS {}: {}", case.display(), milliseconds(time)),
                Err(error) => {
                    failed += 1;
                    writeln!(out, "FAIL {}: {error:#}", case.display())
                }
            })
        })?;
        writeln!(out, "{} passed, {failed} failed", cases.len() - failed)?;
        ensure!(failed == 0, "{failed} of {} cases failed", cases.len());
        Ok(())
    }

    fn run(
        &self,
        folder: &Path,
        target: Target,
        options: &CompileOptions,
    ) -> Result<Option<Duration>> {
        let mut case = TestCase::open(folder)?;
        case.tolerance.rtol = self.rtol.unwrap_or(case.tolerance.rtol);
        case.tolerance.atol = self.atol.unwrap_or(case.tolerance.atol);
        Ok(match self.time {
            Some(runs) => Some(case.time(target, options, runs)?),
            None => case.run(target, options).map(|()| None)?,
        })
    }
}
