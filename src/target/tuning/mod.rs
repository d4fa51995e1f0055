//! What callers say about the choice of kernels, and the autotuner's search, for any target.
//!
//! A *solution* is a kernel family, its *engine*, with a value for each of the engine's *knobs*.

mod config;
mod knobs;
mod search;
mod solution;
mod step;
#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub use config::{
    AutotuneConfig, AutotuneResult, Mode, PrimingFailure, Ranking, Statistics, Strategy,
};
pub use knobs::{
    BENCHMARKING, Constraint, Engine, Knob, KnobSettings, KnobValue, Variant, WORKSPACE_LIMIT,
};
pub use search::{Footprint, Offer, Outcome, Search, Selection, Trials};
pub(crate) use solution::{admitted, uses_matrix_units, uses_nvidia_matrix_units};
pub use solution::{engine_of, solution_index};

pub use crate::gemm::Pin;
use crate::gemm::{Overrides, ProblemKey, Requirements};

/// Why a solution fails that ran, and differs from those that agree.
pub const WRONG_RESULT: &str = "its result is wrong";
/// How long an exhaustive search may take, unless the options say otherwise.
pub const DEFAULT_BUDGET: Duration = Duration::from_secs(300);

/// How a compile chooses its kernels. The first of these that applies to a step decides it: `pin`,
/// `overrides`, `search`, a saved program's choice, the tuning database, and a quick timing of the
/// cost model's best.
#[derive(Clone, Default)]
pub struct TuningOptions {
    /// Of every contraction.
    pub requirements: Requirements,
    /// The solution of every contraction.
    pub pin: Option<Pin>,
    pub overrides: Option<Arc<Overrides>>,
    pub search: Option<Arc<Search>>,
    /// For [`super::CompileOptions::exhaustive_tune`]; by default [`DEFAULT_BUDGET`].
    pub budget: Option<Duration>,
    /// Receives a record of each distinct step.
    pub journal: Option<Journal>,
}

/// What chose a step's solution.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chooser {
    Override,
    SavedProgram,
    Database,
    Autotuner,
    Timing,
    CostModel,
}

impl fmt::Display for Chooser {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Override => "override",
            Self::SavedProgram => "saved program",
            Self::Database => "tuning database",
            Self::Autotuner => "autotuner",
            Self::Timing => "timing",
            Self::CostModel => "cost model",
        })
    }
}

/// How one distinct step of a program came by its solution.
#[derive(Clone, Debug)]
pub struct StepRecord {
    /// Its line of program text.
    pub description: String,
    pub is_contraction: bool,
    /// What an override file calls it, if it is a GEMM.
    pub key: Option<ProblemKey>,
    /// The legal solutions, the cost model's first choice first.
    pub solutions: Vec<String>,
    pub chosen: String,
    pub chooser: Chooser,
    pub footprint: Footprint,
    /// The autotuner's ranking, if it searched here.
    pub results: Vec<AutotuneResult>,
}

/// A list of records that clones share.
#[derive(Clone, Default)]
pub struct Journal(Arc<Mutex<Vec<StepRecord>>>);

impl Journal {
    pub(crate) fn push(&self, record: StepRecord) {
        self.records().push(record);
    }

    /// Removes and gives the records so far.
    pub fn take(&self) -> Vec<StepRecord> {
        std::mem::take(&mut self.records())
    }

    fn records(&self) -> MutexGuard<'_, Vec<StepRecord>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
