//! `verify`: a target against the reference interpreter, whole or in parts.

use std::collections::HashSet;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::inputs::Inputs;
use super::run::RunFlags;
use super::{environment, target};
use crate::check::{self, Comparison, Tolerance};
use crate::exec::{ParameterMap, fill_param_map};
use crate::inputs::{self, Generator};
use crate::ir::{Module, Pending, Program};
use crate::saved::SavedProgram;
use crate::target::{CompileOptions, Precision, Target};
use crate::{DType, Tensor};

#[derive(clap::Args)]
pub struct Verify {
    /// Check each distinct instruction alone, on generated data
    #[arg(short = 'i', long, group = "mode")]
    per_instruction: bool,
    /// Check ever shorter beginnings of the program
    #[arg(short, long, group = "mode")]
    reduce: bool,
    /// Search for the first instruction that goes wrong
    #[arg(short, long, group = "mode")]
    bisect: bool,
    /// The limit on RMS difference over greatest magnitude [default: 1e-3; 8e-2 with 16 bits or fewer]
    #[arg(long, value_parser = tolerance)]
    rms_tol: Option<f64>,
    /// Also check each element, with this absolute tolerance [default: 1e-3; 4e-2]
    #[arg(long, value_parser = tolerance)]
    atol: Option<f64>,
    /// Also check each element, with this relative tolerance [default: 1e-3; 4e-2]
    #[arg(long, value_parser = tolerance)]
    rtol: Option<f64>,
    /// Take the target's side from this saved program
    #[arg(short, long, value_name = "FILE", conflicts_with = "mode")]
    compiled_model: Option<PathBuf>,
    /// Accepted for MIGraphX's scripts: the reference always computes in f64
    #[arg(long, hide = true)]
    ref_use_double: bool,
    #[command(flatten)]
    flags: RunFlags,
}

pub fn tolerance(word: &str) -> Result<f64> {
    let value = word.parse()?;
    ensure!(value >= 0.0, "a tolerance is zero or more");
    Ok(value)
}

impl Verify {
    pub fn execute(&self, out: &mut dyn Write) -> Result<()> {
        let (mut model, mut stand_in) = (self.flags.model.load()?, None);
        if let Some(path) = &self.compiled_model {
            let saved = SavedProgram::load(path)?;
            stand_in = Some(saved.program().map_err(|error| error.at(path.display()))?);
            model.compiled = Some((saved.target, saved.options));
        }
        let inputs = self.flags.inputs.gather(&model)?;
        let (target, options) = self.flags.target.settings(&model, &inputs.sizes)?;
        let program = model.program;
        let is_narrowed =
            options.precision != Precision::Original || !options.quantization.is_off();
        let (rms_limit, each) = match is_narrowed || has_16_bit_floats(&program.main) {
            true => (8e-2, 4e-2),
            false => (1e-3, 1e-3),
        };
        let mut verifier = Verifier {
            out,
            target,
            options,
            stand_in,
            inputs,
            rms_limit: self.rms_tol.unwrap_or(rms_limit),
            tolerance: Tolerance {
                rtol: self.rtol.unwrap_or(each),
                atol: self.atol.unwrap_or(each),
            },
            every_element: self.atol.or(self.rtol).is_some()
                || environment::is_on(environment::ALLCLOSE),
            compared: 0,
        };
        verifier.target.open(&verifier.options)?;
        let passed = match self {
            Self { per_instruction: true, .. } => verifier.each_instruction(&program)?,
            Self { reduce: true, .. } => verifier.each_beginning(&program)?,
            Self { bisect: true, .. } => verifier.bisect(&program)?,
            _ => verifier.whole(&program)?,
        };
        ensure!(verifier.compared > 0, "nothing could be compared");
        ensure!(passed, "the {} target differs from the reference", verifier.target);
        // Scripts written for `migraphx-driver` look for this line.
        tracing::info!("MIGraphX verification passed successfully.");
        Ok(writeln!(out, "Verification passed successfully.")?)
    }
}

fn has_16_bit_floats(module: &Module) -> bool {
    module.instructions().any(|(_, instruction)| {
        instruction.types.iter().any(|ty| matches!(ty.dtype, DType::F16 | DType::BF16))
            || instruction.op.submodules().into_iter().any(|inner| has_16_bit_floats(inner))
    })
}

struct Verifier<'a> {
    out: &'a mut dyn Write,
    target: Target,
    options: CompileOptions,
    /// What the target runs instead of the program that the reference does.
    stand_in: Option<Program>,
    inputs: Inputs,
    rms_limit: f64,
    tolerance: Tolerance,
    every_element: bool,
    /// How many programs or parts have been checked, and not skipped.
    compared: usize,
}

/// How one output compares, in words.
struct Verdict {
    passed: bool,
    text: String,
}

impl Verifier<'_> {
    fn whole(&mut self, program: &Program) -> Result<bool> {
        let verdicts = self.verdicts(program)?;
        verdicts.iter().try_for_each(|verdict| writeln!(self.out, "{}", verdict.text))?;
        Ok(verdicts.iter().all(|verdict| verdict.passed))
    }

    fn each_instruction(&mut self, program: &Program) -> Result<bool> {
        let (module, mut seen, mut passed) = (&program.main, HashSet::new(), true);
        for (node, instruction) in module.instructions() {
            let types: Vec<_> = instruction.inputs.iter().map(|&input| module.ty(input)).collect();
            if !types.is_empty() && seen.insert((&instruction.op, types)) {
                let alone = check::excerpt(program, node.index()..node.index() + 1)?;
                passed &= self.part(&alone, &module.line(node))?;
            }
        }
        Ok(passed)
    }

    fn each_beginning(&mut self, program: &Program) -> Result<bool> {
        (0..program.main.len())
            .try_fold(true, |passed, trim| Ok(self.trimmed(program, trim)? && passed))
    }

    fn bisect(&mut self, program: &Program) -> Result<bool> {
        if self.part(program, "the whole program")? {
            return Ok(true);
        }
        let (mut failing, mut passing) = (0, program.main.len());
        while passing - failing > 1 {
            let trim = failing.midpoint(passing);
            *(if self.trimmed(program, trim)? { &mut passing } else { &mut failing }) = trim;
        }
        writeln!(self.out, "Failure starts at: {failing}")?;
        if let Some((node, culprit)) = program.main.instructions().nth_back(failing) {
            let origins = culprit.origins.join(", ");
            writeln!(self.out, "{} # {}", program.main.line(node), origins.escape_debug())?;
        }
        Ok(false)
    }

    fn trimmed(&mut self, program: &Program, trim: usize) -> Result<bool> {
        let beginning = check::excerpt(program, 0..program.main.len() - trim)?;
        self.part(&beginning, &format!("--trim {trim}"))
    }

    /// Checks one of many parts, with details only where it fails.
    fn part(&mut self, part: &Program, label: &str) -> Result<bool> {
        let failures: Vec<_> = match self.verdicts(part) {
            Ok(verdicts) => {
                verdicts.into_iter().filter(|it| !it.passed).map(|it| it.text).collect()
            }
            Err(error) if error.is::<ReferenceFailed>() => {
                writeln!(self.out, "SKIP {label}: {error:#}")?;
                return Ok(true);
            }
            Err(error) => vec![format!("{error:#}")],
        };
        writeln!(self.out, "{} {label}", if failures.is_empty() { "PASS" } else { "FAIL" })?;
        failures.iter().try_for_each(|text| writeln!(self.out, "{text}"))?;
        Ok(failures.is_empty())
    }

    fn verdicts(&mut self, program: &Program) -> Result<Vec<Verdict>> {
        let inputs = self.inputs_for(program).context(ReferenceFailed)?;
        let expected = run(program, Target::Ref, CompileOptions::default(), inputs.clone());
        let expected = expected.context(ReferenceFailed)?;
        self.compared += 1;
        let found = run(
            self.stand_in.as_ref().unwrap_or(program),
            self.target,
            self.options.clone(),
            inputs,
        )?;
        ensure!(expected.len() == found.len(), "the targets differ in their number of outputs");
        // A sequence that is known only at run time has more tensors than names.
        let names = program
            .output_names
            .iter()
            .map(String::as_str)
            .chain(std::iter::repeat("a later output"));
        let outputs = names.zip(expected.iter().zip(&found));
        Ok(outputs.map(|(name, (expected, found))| self.judge(name, expected, found)).collect())
    }

    /// The model's own inputs, and generated ones for the parameters that a cut has made.
    fn inputs_for(&self, program: &Program) -> Result<ParameterMap> {
        let generators = Generator::for_program(program);
        let mut sizes = self.inputs.sizes.clone();
        sizes.extend(
            inputs::unknown_sizes(&generators, &sizes).into_iter().map(|symbol| (symbol, 1)),
        );
        let entry = |generator: &Generator| {
            let given = self.inputs.tensors.get(generator.name()).cloned();
            let tensor = given.map_or_else(|| generator.generate(&sizes), Ok)?;
            Ok((generator.name().to_owned(), tensor.into()))
        };
        let open = self.inputs.tensors.iter().filter(|_| program.pending == Some(Pending::Inputs));
        let open = open.map(|(name, tensor)| Ok((name.clone(), tensor.clone().into())));
        generators.iter().map(entry).chain(open).collect()
    }

    fn judge(&self, name: &str, expected: &Tensor, found: &Tensor) -> Verdict {
        let name = name.escape_debug();
        let comparison = match check::compare(expected, found, self.tolerance) {
            Ok(comparison) => comparison,
            Err(why) => return Verdict { passed: false, text: format!("FAILED: {name}\n{why}") },
        };
        let Comparison { rms_error, max_difference, non_finite_mismatches, .. } = comparison;
        let passed = rms_error <= self.rms_limit
            && non_finite_mismatches == 0
            && !(self.every_element && comparison.mismatches > 0);
        let mut figures =
            vec![format!("RMS Error: {rms_error:.3e}"), format!("Max diff: {max_difference:.3e}")];
        if self.options.precision != Precision::Original || !self.options.quantization.is_off() {
            figures.push(format!("Cosine similarity: {:.6}", comparison.cosine));
        }
        let mut lines = match passed {
            true => vec![format!("{name}: {}", figures.join(", "))],
            false => vec![format!("FAILED: {name}"), figures.join("\n")],
        };
        if !passed && expected.len() < 32 {
            let values = |tensor: &Tensor| {
                Vec::from_iter(tensor.scalars().map(|it| it.to_string())).join(", ")
            };
            lines.extend([
                format!("ref: {}", values(expected)),
                format!("target: {}", values(found)),
            ]);
        }
        if let (false, Some(it)) = (passed, comparison.first_mismatch) {
            lines.push(format!("Mismatch at {}: {} != {}", it.position, it.expected, it.found));
        }
        lines.extend(remark("reference", expected).into_iter().chain(remark("target", found)));
        Verdict { passed, text: lines.join("\n") }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the reference cannot run this")]
struct ReferenceFailed;

fn run(
    program: &Program,
    target: Target,
    options: CompileOptions,
    mut inputs: ParameterMap,
) -> Result<Vec<Tensor>> {
    let executable = target::compile(program.clone(), target, options)?;
    fill_param_map(&mut inputs, &executable)?;
    let results = executable.context()?.run(&inputs)?;
    results.iter().map(|result| Ok(result.to_host()?)).collect()
}

/// Points out data on which agreement would prove little.
fn remark(side: &str, tensor: &Tensor) -> Option<String> {
    let values = || tensor.scalars().map(|value| value.to_f64());
    match values().position(|value| !value.is_finite()) {
        Some(position) => Some(format!("Non-finite number in the {side} data at {position}")),
        None if !tensor.is_empty() && values().all(|value| value == 0.0) => {
            Some(format!("The {side} data is all zeros"))
        }
        None => None,
    }
}
