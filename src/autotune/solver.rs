//! A contraction problem, compiled.

use std::time::Duration;

use super::{StepRecord, compile};
use crate::exec::{Call, Context, ParameterMap};
use crate::gemm::{Natives, Operands, Problem, ProblemKey, TensorName, Validation};

use crate::ir::Program;
use crate::target::tuning::uses_nvidia_matrix_units;
use crate::target::{Argument, CompileOptions, MathMode, Target};
use crate::{DType, Result, Tensor};

/// Runs one problem with one solution.
pub struct Solver {
    context: Context,
    record: StepRecord,
    c_equals_d: bool,
    /// Whether it multiplies on NVIDIA's fp8 instructions, which keep 14 bits of a sum.
    cuts_sums: bool,
    /// Whether kernels may write D over C. The `gpu` target's store each element once, after they have
    /// loaded C's. But a complex one's parts are stored apart, and wgpu cannot bind a buffer twice.
    may_overwrite_c: bool,
}

/// A problem's program for a target, and the options with its requirements. Its own row takes the
/// place of the overrides: its step may have another key, since planning can copy an operand.
pub(super) fn pose(
    problem: &Problem,
    target: Target,
    options: &CompileOptions,
) -> Result<(Program, CompileOptions)> {
    let useful = if target == Target::Gpu { problem.useful_natives() } else { Natives::default() };
    let natives = Natives {
        float8: useful.float8 && target.open(options)?.has_float8_products(),
        fnuz: useful.fnuz && target.open(options)?.has_fnuz_products(),
        ..useful
    };
    let math = MathMode {
        truncates_f32: natives.xf32,
        promotes_f8: natives.float8,
        f8_is_fnuz: natives.fnuz,
    };
    let mut options = CompileOptions { offload_copy: false, math, ..options.clone() };
    let (tuning, key) = (&mut options.tuning, ProblemKey::try_from(problem).ok());
    let overridden = tuning.overrides.take().zip(key).and_then(|(rows, key)| rows.pin(&key));
    tuning.pin = tuning.pin.take().or(overridden);
    tuning.requirements = problem.requirements;
    Ok((problem.program_with(natives)?, options))
}

impl Solver {
    /// Chooses the solution as any compile does.
    pub fn new(problem: &Problem, target: Target, options: &CompileOptions) -> Result<Self> {
        let (program, options) = pose(problem, target, options)?;
        let has_f8_products = options.math.promotes_f8;
        let (executable, mut steps) = compile(&program, target, options, true)?;
        Ok(Self {
            context: executable.context()?,
            cuts_sums: has_f8_products && uses_nvidia_matrix_units(&steps[0].chosen),
            record: steps.remove(0),
            c_equals_d: problem.c_equals_d,
            may_overwrite_c: target == Target::Gpu && !problem.d.data_type.is_complex(),
        })
    }

    /// The solution, what chose it, and the others that are legal.
    pub fn record(&self) -> &StepRecord {
        &self.record
    }

    /// The compiled program's context.
    pub fn context(&mut self) -> &mut Context {
        &mut self.context
    }

    /// Gives D's buffer. Where C equals D, it also takes C's place among the operands.
    pub fn run(&mut self, operands: &mut Operands) -> Result<Tensor> {
        let result = self.enqueue(&mut self.upload(operands)?)?;
        self.context.wait()?;
        let result = result.to_host()?;
        if self.c_equals_d {
            operands.insert(TensorName::C.buffer(), result.clone());
        }
        Ok(result)
    }

    /// As [`Problem::validate`]. Only a solution on NVIDIA's fp8 instructions is allowed more: 2^-13
    /// of a sum's terms' magnitudes, and 2^-9 of the sum.
    pub fn validate(
        &self,
        problem: &Problem,
        operands: &Operands,
        result: &Tensor,
        count: usize,
    ) -> Result<Validation> {
        problem.validate_sums(operands, result, count, self.cuts_sums)
    }

    /// Queues a run on [uploaded](Self::upload) operands, and gives D's buffer. Where C equals D, a
    /// device's result is C's own memory, and a host's takes C's place among the arguments.
    pub fn enqueue(&mut self, arguments: &mut ParameterMap) -> Result<Argument> {
        let c = arguments.get(TensorName::C.buffer()).filter(|_| self.c_equals_d);
        let c = c.and_then(|c| c.as_device().ok()).cloned();
        let destinations = &[c.clone().filter(|_| self.may_overwrite_c)];
        let call = Call { destinations, ..Call::default() };
        let result = self.context.enqueue_call(arguments, call)?.remove(0);
        match c {
            Some(c) if result.as_device()?.address() != c.address() => {
                self.context.wait()?;
                c.memory().write(result.to_host()?.bytes())?;
                return Ok(c.into());
            }
            None if self.c_equals_d => {
                drop(arguments.insert(TensorName::C.buffer().into(), result.clone()))
            }
            _ => {}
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

    /// Puts operands where the target computes, in the types that its program takes.
    pub fn upload(&self, operands: &Operands) -> Result<ParameterMap> {
        let executable = self.context.executable();
        let upload = |(&name, tensor): (&&str, &Tensor)| {
            let is_float8 =
                executable.parameters().iter().any(|it| it.0 == name && it.1.dtype == DType::F8);
            let tensor = match is_float8 && tensor.dtype() == DType::U8 {
                true => tensor.clone().reinterpret(DType::F8, tensor.shape())?,
                false => tensor.clone(),
            };
            Ok((name.into(), executable.backend().upload(&tensor)?))
        };
        operands.iter().map(upload).collect()
    }
}
