//! ONNX's conformance cases, and cases whose outputs come from ONNX Runtime.

use std::fs;
use std::path::Path;

use hipwright::check::{TestCase, find_cases};
use hipwright::exec::Executable;
use hipwright::ir::{Program, SizeRange};
use hipwright::onnx::{self, Extent, ImportOptions};
use hipwright::target::{CompileOptions, Target};
use hipwright::{ErrorKind, Result};
use rayon::prelude::*;

use crate::emulator;
use crate::support::{data_folder, or_skip, repository};

const NODE: (&str, &str) = ("HIPWRIGHT_NODE_CASES", ".tools/node");
const OLD_OPSETS: (&str, &str) = ("HIPWRIGHT_PYTORCH_CASES", ".tools/pytorch");
const ONNX_RUNTIME: (&str, &str) = ("HIPWRIGHT_ONNXRUNTIME_CASES", ".tools/onnxruntime");

/// How a listed case is allowed to fail.
#[derive(PartialEq)]
enum Exception {
    /// It must be refused as unsupported.
    Refused,
    /// It must run, and give other values.
    Differs,
    /// It must run; rounding decides whether it passes.
    Borderline,
}

fn exception(name: &str) -> Option<Exception> {
    let mut lines = include_str!("conformance_exceptions.txt").lines();
    lines.find_map(|line| {
        let (kind, pattern) = line.split_once(' ').filter(|(kind, _)| *kind != "#")?;
        let matches =
            pattern.strip_suffix('*').map_or(name == pattern, |start| name.starts_with(start));
        matches.then(|| match kind {
            "refused" => Exception::Refused,
            "differs" => Exception::Differs,
            "borderline" => Exception::Borderline,
            other => panic!("{other} is not a kind of exception"),
        })
    })
}

fn as_declared(model: &Path) -> Result<Program> {
    onnx::load(model, &ImportOptions::default())
}

/// Every axis of every input gets a symbol of its own.
fn with_symbolic_sizes(model: &Path) -> Result<Program> {
    let any = Extent::Range(SizeRange { min: 0, max: 1 << 30, optimals: Vec::new() });
    let declared = as_declared(model)?;
    let shapes =
        declared.main.parameters().map(|(_, name, ty)| (name.into(), vec![any.clone(); ty.rank()]));
    let input_dims = shapes.filter(|(_, shape)| !shape.is_empty()).collect();
    onnx::load(model, &ImportOptions { input_dims, ..ImportOptions::default() })
}

/// Runs every `stride`th case of a suite.
fn check(
    (variable, default): (&str, &str),
    target: Target,
    load: fn(&Path) -> Result<Program>,
    stride: usize,
) {
    let Some(folder) = or_skip(data_folder(variable, default)) else { return };
    let options = CompileOptions { threads: Some(1), ..CompileOptions::default() };
    let surprise = |folder: &Path| {
        let case = TestCase::open(folder).unwrap();
        let outcome = load(&case.model)
            .and_then(|program| case.check(&Executable::compile(&program, target, &options)?));
        let name = folder.file_name().unwrap().to_str().unwrap();
        match (exception(name), outcome.as_ref().map_err(|error| error.kind())) {
            (None | Some(Exception::Borderline), Ok(()))
            | (Some(Exception::Refused), Err(ErrorKind::Unsupported))
            | (Some(Exception::Differs | Exception::Borderline), Err(ErrorKind::Mismatch)) => None,
            _ => Some(outcome.map_or_else(
                |error| format!("{name}: {error}"),
                |()| format!("{name} passes, but is listed"),
            )),
        }
    };
    let cases = find_cases(&folder);
    let surprises: Vec<_> =
        cases.par_iter().step_by(stride).filter_map(|case| surprise(case)).collect();
    assert!(surprises.is_empty(), "{} cases:\n{}", surprises.len(), surprises.join("\n"));
}

#[test]
fn node_cases_on_ref() {
    check(NODE, Target::Ref, as_declared, 1);
}

pub fn check_node_cases(target: Target) {
    check(NODE, target, as_declared, 1);
}

#[test]
fn node_cases_on_cpu() {
    check_node_cases(Target::Cpu);
}

#[test]
fn node_cases_with_symbolic_sizes() {
    check(NODE, Target::Cpu, with_symbolic_sizes, 1);
}

#[test]
fn some_node_cases_on_an_emulated_gpu() {
    emulator::on_each(&["gfx942"], || check(NODE, Target::Gpu, as_declared, 151));
}

#[test]
fn old_opsets() {
    check(OLD_OPSETS, Target::Ref, as_declared, 1);
    check(OLD_OPSETS, Target::Cpu, as_declared, 1);
}

#[test]
fn onnx_runtime_cases() {
    check(ONNX_RUNTIME, Target::Ref, as_declared, 1);
    check(ONNX_RUNTIME, Target::Cpu, as_declared, 1);
}

#[test]
fn the_manual_lists_the_operators() {
    let manual = fs::read_to_string(repository("docs/operators.md")).unwrap();
    let mut listed = Vec::new();
    for row in manual.lines().filter_map(|line| line.strip_prefix("| Domain `")) {
        let (domain, names) = row.trim_end_matches(" |").split_once("` | ").unwrap();
        let prefix = if domain == "ai.onnx" { String::new() } else { format!("{domain}.") };
        listed.extend(names.split(", ").map(|name| format!("{prefix}{name}")));
    }
    listed.sort();
    assert_eq!(listed, onnx::operators());
}
