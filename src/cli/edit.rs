//! The flags that change a program after it has been read.

use anyhow::Result;
use rustc_hash::FxHashMap;

use super::usage::Misuse;
use crate::ir::{Builder, Module, Op, Program, Value};
use crate::target::{CompileOptions, Target};
use crate::{check, passes};

/// MIGraphX's passes, under the names of those that do their work here.
const ALIASES: &[(&str, &[&str])] = &[
    (
        "simplify",
        &[
            "simplify_algebra",
            "simplify_reshapes",
            "eliminate_common_subexpression",
            "eliminate_convert",
            "eliminate_identity",
        ],
    ),
    ("fold_constants", &["propagate_constant"]),
    ("dead_code", &["dead_code_elimination"]),
];

#[derive(clap::Args)]
pub struct EditFlags {
    /// Drop the last N instructions
    #[arg(short = 't', long, value_name = "N")]
    trim: Option<usize>,
    /// Keep only the M instructions before the cut, with their inputs as parameters
    #[arg(short = 's', long, value_name = "M", value_parser = clap::value_parser!(u32).range(1..))]
    trim_size: Option<u32>,
    /// Apply one pass, such as simplify or fold_constants. Repeat it for more
    #[arg(short = 'p', long, value_name = "PASS")]
    apply_pass: Vec<String>,
    /// Turn the weights into parameters
    #[arg(long)]
    replace_literals: bool,
}

impl EditFlags {
    /// Whether the result still computes what the model's file does.
    pub fn keeps_meaning(&self) -> bool {
        self.trim.is_none() && self.trim_size.is_none() && !self.replace_literals
    }

    pub fn apply(&self, program: Program) -> Result<Program> {
        let mut program = self.trimmed(program)?;
        for given in &self.apply_pass {
            let alias = ALIASES.iter().find(|(_, theirs)| theirs.contains(&given.as_str()));
            let backend = Target::Cpu.open(&CompileOptions::default())?;
            let result =
                passes::apply(alias.map_or(given, |(ours, _)| ours), &program.main, &*backend)?;
            let unknown = || {
                Misuse(format!(
                    "--apply-pass {given}: the passes are {}",
                    passes::names().join(", ")
                ))
            };
            program.main = result.ok_or_else(unknown)?;
        }
        if self.replace_literals {
            let main = without_weights(&program.main)?;
            program = Program { ranges: program.ranges, ..main.into() };
        }
        Ok(program)
    }

    fn trimmed(&self, program: Program) -> Result<Program> {
        if (self.trim, self.trim_size) == (None, None) {
            return Ok(program);
        }
        let (length, trim) = (program.main.len(), self.trim.unwrap_or(0));
        if trim >= length {
            return Err(
                Misuse(format!("--trim {trim} leaves none of {length} instructions")).into()
            );
        }
        let end = length - trim;
        let start = self.trim_size.map_or(0, |size| end.saturating_sub(size as usize));
        Ok(check::excerpt(&program, start..end)?)
    }
}

/// Integers and single numbers stay, since generated ones would not suit their uses.
fn without_weights(module: &Module) -> Result<Module> {
    let (b, mut copies) = (Builder::new(), FxHashMap::<Value, Value>::default());
    for (node, instruction) in module.instructions() {
        b.set_origins(instruction.origins.clone());
        let inputs: Vec<_> = instruction.inputs.iter().map(|input| copies[input]).collect();
        let results = match &instruction.op {
            Op::Literal(tensor) if tensor.dtype().is_float() && tensor.len() > 1 => {
                vec![
                    b.parameter(&format!("literal{}", node.index()), instruction.types[0].clone())?,
                ]
            }
            op => b.instruction_results(op.clone(), &inputs)?,
        };
        copies.extend((0..).map(|result| Value { node, result }).zip(results));
    }
    for assumption in module.assumptions() {
        b.assume_equal(&assumption.left, &assumption.right)?;
    }
    Ok(b.finish(module.outputs().iter().map(|output| copies[output]).collect()))
}
