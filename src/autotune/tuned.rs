//! What the autotuner gives back.

use std::collections::BTreeMap;

use super::{StepRecord, solution_index};
use crate::exec::Executable;
use crate::gemm::{OverrideRow, Overrides, ProblemKey};
use crate::{Error, Result};

pub struct Tuned {
    /// The program, with the winners.
    pub executable: Executable,
    /// Each distinct step with its ranked results. A problem has one.
    pub steps: Vec<StepRecord>,
}

impl Tuned {
    pub(super) fn new(executable: Executable, steps: Vec<StepRecord>) -> Result<Self> {
        let outcomes =
            || steps.iter().flat_map(|step| &step.results).map(|it| (&it.engine, &it.outcome));
        if outcomes().any(|(_, outcome)| outcome.is_ok()) {
            return Ok(Self { executable, steps });
        }
        let reasons = outcomes()
            .filter_map(|(engine, it)| Some(format!("\n  {engine}: {}", it.as_ref().err()?)));
        let mut reasons: Vec<_> = reasons.collect();
        reasons.sort();
        reasons.dedup();
        Err(match reasons.is_empty() {
            true => Error::invalid_input("there is no candidate to time")
                .help("add engines, and leave some step without an override"),
            false => Error::unsupported(format!("no candidate succeeded:{}", reasons.concat())),
        })
    }

    /// A row for each GEMM. Steps with one key and different epilogues share a solution that is
    /// legal for all of them.
    pub fn overrides(&self) -> Overrides {
        let mut groups = BTreeMap::<_, Vec<&StepRecord>>::new();
        for step in &self.steps {
            step.key.into_iter().for_each(|key| groups.entry(key).or_default().push(step));
        }
        let row = |(key, steps): (&ProblemKey, &Vec<&StepRecord>)| {
            let mut all = steps.iter().map(|step| &step.chosen).chain(&steps[0].solutions);
            let shared = all.find(|name| steps.iter().all(|step| step.solutions.contains(name)))?;
            Some(OverrideRow::new(*key, solution_index(shared)))
        };
        Overrides::new("the autotuner's choices", groups.iter().filter_map(row).collect())
    }
}
