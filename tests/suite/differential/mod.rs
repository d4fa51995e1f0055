//! Seeded random graphs, run on each target and compared with the reference.
//!
//! `HIPWRIGHT_GRAPHS` sets how many graphs run, and `HIPWRIGHT_SEED` the seed of the first. Failures
//! and progress are printed as they come, so that a run which is cut short still tells which seeds
//! it covered. At the end, the first few graphs that failed are shrunk and printed.

mod graph;
mod layers;
mod noise;
mod steps;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use graph::{Case, Recipe};
use hipwright::exec::{Context, Executable, ParameterMap};
use hipwright::target::{Argument, CompileOptions, Target};
use hipwright::{Result, Tensor};
use noise::Oracle;

use crate::emulator;

/// The most failures that one test shrinks and prints.
const REPORTED: usize = 4;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

#[test]
fn cpu_agrees_with_the_reference() {
    agree(Target::Cpu, 300);
}

#[test]
fn emulated_gpus_agree_with_the_reference() {
    emulator::on_each(&["gfx942", "sm_90a"], || agree(Target::Gpu, 8));
}

#[test]
#[ignore = "needs a GPU"]
fn this_gpu_agrees_with_the_reference() {
    agree(Target::Gpu, 100);
}

fn setting(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |text| text.parse().expect(variable))
}

pub fn agree(target: Target, default_count: u64) {
    let (first, count) = (setting("HIPWRIGHT_SEED", 0), setting("HIPWRIGHT_GRAPHS", default_count));
    let (mut compared, mut failed, mut reported) = (0, Vec::new(), Instant::now());
    for seed in first..first + count {
        match judge(&Recipe::random(seed), target) {
            Ok(runs) => compared += u64::from(runs > 0),
            Err(fault) => {
                println!("HIPWRIGHT_SEED={seed} on {target}: {fault}");
                failed.push((seed, fault));
            }
        }
        if reported.elapsed() > PROGRESS_INTERVAL || seed + 1 == first + count {
            let failures = failed.len();
            println!("seeds {first} to {seed} on {target}: {compared} agree, {failures} differ");
            reported = Instant::now();
        }
    }
    for (seed, fault) in failed.iter().take(REPORTED) {
        let (recipe, fault) = shrink(Recipe::random(*seed), fault.clone(), target);
        println!("seed {seed}, shrunk: {fault}\n{}", recipe.build().program);
    }
    assert!(failed.is_empty(), "{} graphs differ", failed.len());
    assert!(compared >= count * 3 / 4, "the reference refused too many graphs");
}

/// Drops one step after another for as long as the graph still fails.
fn shrink(mut recipe: Recipe, mut fault: String, target: Target) -> (Recipe, String) {
    loop {
        let fails = |smaller: Recipe| judge(&smaller, target).err().map(|fault| (smaller, fault));
        let Some(smaller) = recipe.smaller().into_iter().find_map(fails) else {
            return (recipe, fault);
        };
        (recipe, fault) = smaller;
    }
}

/// How many runs of a graph were compared, or what went wrong.
fn judge(recipe: &Recipe, target: Target) -> Result<usize, String> {
    let case = recipe.build();
    catch_unwind(AssertUnwindSafe(|| compare(&case, target)))
        .unwrap_or_else(|_| Err("it panicked".into()))
}

fn compare(case: &Case, target: Target) -> Result<usize, String> {
    let options =
        CompileOptions { offload_copy: true, threads: Some(2), ..CompileOptions::default() };
    let context = |target| Executable::compile(&case.program, target, &options)?.context();
    let mut oracle = context(Target::Ref).map_err(|error| error.to_string())?;
    let mut subject = context(target).map_err(|error| error.to_string())?;
    let mut compared = 0;
    // One context serves all sizes, so that stale buffers and cached choices show.
    for (sizes, inputs) in case.runs() {
        let names = case.program.main.parameters().map(|(_, name, _)| name.to_owned());
        let arguments = names.zip(inputs.iter().cloned().map(Argument::from)).collect();
        // Not every size suits a graph: a window may not fit, or an axis to index be empty.
        let Ok(expected) = run(&mut oracle, &arguments) else { continue };
        let found =
            run(&mut subject, &arguments).map_err(|error| format!("at {sizes:?}: {error}"))?;
        Oracle { module: &case.program.main, inputs: &inputs, sizes: &sizes, expected: &expected }
            .explain(&found)
            .map_err(|difference| format!("at {sizes:?}: {difference}"))?;
        compared += 1;
    }
    Ok(compared)
}

fn run(context: &mut Context, arguments: &ParameterMap) -> Result<Vec<Tensor>> {
    context.run(arguments)?.iter().map(Argument::to_host).collect()
}
