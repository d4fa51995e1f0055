//! Targets without a choice of kernels. Each is one engine, whose one solution is the whole program.

use super::{AutotuneResult, Chooser, StepRecord};
use crate::Result;
use crate::exec::{Context, Executable, ParameterMap, create_param_map};
use crate::target::gpu::driver::DeviceFacts;
use crate::target::kernels::Machine;
use crate::target::tuning::{Footprint, Offer, Search, Trials, TuningOptions, admitted};
use crate::target::{CompileOptions, Target};

const FOOTPRINT: Footprint = Footprint { workspace_bytes: 0, compute_units: 1, weight: 1.0 };

/// The record of the one solution, which the requirements and a pin must allow.
pub fn record(target: Target, options: &TuningOptions) -> Result<StepRecord> {
    let name = target.to_string();
    admitted(&options.requirements, &[&name])?;
    let pinned = options
        .pin
        .as_ref()
        .map(|pin| pin.position(&[&name], catalogue, "this problem"))
        .transpose()?;
    Ok(StepRecord {
        description: "the whole program".into(),
        is_contraction: false,
        key: None,
        solutions: vec![name.clone()],
        chosen: name,
        chooser: pinned.flatten().map_or(Chooser::CostModel, |_| Chooser::Override),
        footprint: FOOTPRINT,
        results: Vec::new(),
    })
}

pub fn search(
    search: &Search,
    executable: &Executable,
    options: &CompileOptions,
) -> Result<Vec<AutotuneResult>> {
    let offer = Offer { name: executable.target().to_string(), estimate: f64::INFINITY };
    let mut runs = Runs { context: executable.context()?, inputs: create_param_map(executable)? };
    Ok(search.run(&[vec![offer]], &mut runs, options.progress.as_ref())?.remove(0).results)
}

struct Runs {
    context: Context,
    inputs: ParameterMap,
}

impl Trials for Runs {
    fn footprint(&self, _: usize, _: usize) -> Result<Footprint> {
        Ok(FOOTPRINT)
    }

    fn time(&mut self, _: usize, _: usize) -> Result<f64> {
        Ok(self.context.time(&self.inputs, 1, 1)?[0].as_secs_f64() * 1e6)
    }
}

/// The solutions that an index may have been meant for.
fn catalogue() -> Vec<String> {
    DeviceFacts::catalogue().into_iter().chain(Target::ALL.map(|it| it.to_string())).collect()
}
