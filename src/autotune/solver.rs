//! A contraction problem, compiled.

use std::time::Duration;

use super::{StepRecord, compile};
use crate::exec::{Context, ParameterMap};
use crate::gemm::{Operands, Problem, ProblemKey, TensorName};
use crate::target::{CompileOptions, Target};
use crate::{Result, Tensor};

/// Runs one problem with one solution.
pub struct Solver {
    context: Context,
    record: StepRecord,
    c_equals_d: bool,
}

/// The options with a problem's requirements, and with its own row in place of the overrides: its
/// step may have another key, since planning can copy an operand.
pub(super) fn options_for(problem: &Problem, options: &CompileOptions) -> CompileOptions {
    let mut options = CompileOptions { offload_copy: false, ..options.clone() };
    let (tuning, key) = (&mut options.tuning, ProblemKey::try_from(problem).ok());
    let overridden = tuning.overrides.take().zip(key).and_then(|(rows, key)| rows.pin(&key));
    tuning.pin = tuning.pin.take().or(overridden);
    tuning.requirements = problem.requirements;
    options
}

impl Solver {
    /// Chooses the solution as any compile does.
    pub fn new(problem: &Problem, target: Target, options: &CompileOptions) -> Result<Self> {
        let (executable, mut steps) =
            compile(&problem.program()?, target, options_for(problem, options), true)?;
        Ok(Self {
            context: executable.context()?,
            record: steps.remove(0),
            c_equals_d: problem.c_equals_d,
        })
    }

    /// The solution, what chose it, and the others that are legal.
    pub fn record(&self) -> &StepRecord {
        &self.record
    }

    /// The compiled program's context, for operands that stay on the device.
    pub fn context(&mut self) -> &mut Context {
        &mut self.context
    }

    /// Gives D's buffer. Where C equals D, it also takes C's place among the operands.
    pub fn run(&mut self, operands: &mut Operands) -> Result<Tensor> {
        let arguments = self.upload(operands)?;
        let result = self.context.run(&arguments)?[0].to_host()?;
        if self.c_equals_d {
            operands.insert(TensorName::C.buffer(), result.clone());
        }
        Ok(result)
    }

    /// As [`Context::time`], after `warmups` runs.
    pub fn time(
        &mut self,
        operands: &Operands,
        warmups: usize,
        runs: usize,
        samples: usize,
    ) -> Result<Vec<Duration>> {
        let arguments = self.upload(operands)?;
        (0..warmups).try_for_each(|_| self.context.enqueue(&arguments).map(drop))?;
        self.context.time(&arguments, runs, samples)
    }

    fn upload(&self, operands: &Operands) -> Result<ParameterMap> {
        let backend = self.context.executable().backend();
        operands.iter().map(|(&name, tensor)| Ok((name.into(), backend.upload(tensor)?))).collect()
    }
}
