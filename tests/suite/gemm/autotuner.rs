//! The autotuner's interface, and how requirements narrow a GPU's solutions.

use std::collections::BTreeSet;
use std::fs;

use hipwright::autotune::{
    AutotuneConfig, Autotuner, BENCHMARKING, Chooser, Mode, Solver, Strategy, Sweep, Variant,
};
use hipwright::gemm::Problem;
use hipwright::ir::Program;
use hipwright::target::gpu::driver::DeviceFacts;
use hipwright::target::kernels::Machine;
use hipwright::target::tuning::{Journal, StepRecord, engine_of};
use hipwright::target::{CompileOptions, Target};
use hipwright::{Result, exec::Executable, onnx};

use super::problem;
use crate::command::assert_holds;
use crate::emulator::on_each;
use crate::support::repository;

fn once(mode: Mode) -> AutotuneConfig {
    let strategy = Strategy::FixedAverage { iterations: 1 };
    AutotuneConfig { mode, strategy, warmup_iterations: 0, ..AutotuneConfig::default() }
}

/// What a closure logs.
fn logged(work: impl FnOnce()) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt().with_writer(file.reopen().unwrap()).finish();
    tracing::subscriber::with_default(subscriber, work);
    fs::read_to_string(file.path()).unwrap()
}

#[test]
fn candidates_are_checked_added_and_ranked() {
    on_each(&["gfx942"], || {
        let problem = problem("-p 40,24,1,64 --type Half");
        let mut tuner =
            Autotuner::for_problem(&problem, Target::Gpu, &CompileOptions::default()).unwrap();
        let engines: BTreeSet<_> = tuner.engines().iter().map(|it| it.name.as_str()).collect();
        assert!(engines.is_superset(&["fma", "mfma", "reduce"].into()));
        let refusal = |outcome: Result<&mut Autotuner>| outcome.err().unwrap().to_string();
        assert_holds(
            &refusal(tuner.add_engines(&["fma", "wgmma"])),
            &["no engine `wgmma`", "mfma"],
        );
        assert_holds(
            &refusal(tuner.add_engine("fma", &[("tiles", 1.into())])),
            &["no knob `tiles`"],
        );
        assert_holds(
            &refusal(tuner.add_engine("fma", &[("tile", 1.into())])),
            &["cannot be 1", "32x32"],
        );
        let axis = |id: &str, values: &[&str]| {
            (id.to_owned(), values.iter().map(|&it| it.into()).collect())
        };
        let sweep = |axes| {
            [Sweep { engine: "mfma".into(), axes, fixed: [("by".into(), "16x16".into())].into() }]
        };
        assert_holds(
            &refusal(tuner.add_engine_sweep(&sweep(vec![axis("tile", &["32x32"; 101]); 2]))),
            &["10201"],
        );
        assert!(tuner.variants().is_empty() && tuner.autotune(&once(Mode::Standard)).is_err());

        let warnings = logged(|| {
            let knobs = [("tile", "32x32".into()), (BENCHMARKING, 1.into())];
            tuner
                .add_engine("fma", &knobs)
                .unwrap()
                .add_engine_variants([Variant::new("fma", &knobs)])
                .unwrap();
            let axes = vec![
                axis("tile", &["32x32", "64x64"]),
                axis(BENCHMARKING, &["0", "1"]),
                axis("by", &[]),
            ];
            tuner.add_engine_sweep(&sweep(axes)).unwrap();
        });
        assert_eq!(warnings.matches("`global.benchmarking` is dropped").count(), 3);
        assert_holds(&warnings, &["drops the knob `by`"]);
        assert_eq!(tuner.variants().len(), 3);
        assert!(tuner.variants().iter().all(|it| !it.knobs.contains_key(BENCHMARKING)));

        let tuned = tuner.autotune(&once(Mode::Exhaustive)).unwrap();
        let [step] = &tuned.steps[..] else { panic!() };
        assert_eq!(Vec::from_iter(step.results.iter().map(|it| it.rank)), [Some(0), Some(1), None]);
        assert!(step.results[0].ran_exhaustive() && step.chooser == Chooser::Autotuner);
        assert_holds(
            &tuned.executable.to_string(),
            &[&format!("[{}:", step.results[0].solution.as_ref().unwrap())],
        );
        assert_eq!(
            Some(tuned.overrides().rows()[0].solution_index),
            step.results[0].solution_index()
        );
        let none_left = tuner.deselect_engines(&["fma", "mfma"]).autotune(&once(Mode::Standard));
        assert_holds(none_left.err().unwrap().message(), &["no candidate succeeded", "deselected"]);
    });
}

#[test]
fn a_target_without_a_choice_is_one_engine() {
    let model: Program =
        onnx::load(&repository("models/example.onnx"), &Default::default()).unwrap();
    let mut tuner = Autotuner::new(model, Target::Cpu, &CompileOptions::default()).unwrap();
    let tuned = tuner.add_all_engines().autotune(&once(Mode::Exhaustive)).unwrap();
    let [result] = &tuned.steps[0].results[..] else { panic!() };
    assert!(
        result.engine == "cpu"
            && !result.ran_exhaustive()
            && result.outcome.as_ref().unwrap().min > 0.0
    );
}

fn record(problem: &Problem) -> Result<StepRecord> {
    Ok(Solver::new(problem, Target::Gpu, &CompileOptions::default())?.record().clone())
}

#[test]
fn requirements_narrow_a_gpu_s_solutions() {
    on_each(&["sm_90a"], || {
        let with =
            |option: &str| record(&problem(&format!("-p 64,64,1,2048 --type Half {option}")));
        let engines = |option| {
            let solutions = with(option).unwrap().solutions;
            Vec::from_iter(BTreeSet::from_iter(solutions.iter().map(|it| engine_of(it)))).join(" ")
        };
        assert_eq!(engines("--arithmetic-unit MFMA"), "mma wgmma");
        assert_eq!(engines("--kernel-language Assembly"), "mma wgmma");
        assert_eq!(engines("--arithmetic-unit VALU"), "fma reduce");
        assert_eq!(engines("--kernel-language Source"), "fma reduce");
        let deep = record(&problem("-p 64,64,1,16384 --type Half --arithmetic-unit MFMA")).unwrap();
        assert!(deep.solutions.iter().any(|it| engine_of(it) == "deep"), "it multiplies by wgmma");
        let conflict = with("--arithmetic-unit MFMA --kernel-language Source").unwrap_err();
        assert_holds(
            conflict.message(),
            &["wgmma: the kernel language is Source", "fma: the arithmetic unit is MFMA"],
        );

        let (free, fixed) = (with("").unwrap(), with("--deterministic-mode").unwrap());
        let splits = |record: &StepRecord| record.solutions.iter().any(|it| it.contains("split"));
        assert!(splits(&free) && !splits(&fixed));
        let thrifty = with("--performance-metric CUEfficiency").unwrap();
        assert!(thrifty.footprint.compute_units < free.footprint.compute_units);

        let catalogue: BTreeSet<_> = DeviceFacts::catalogue().into_iter().collect();
        let mut solutions = free.solutions.iter().chain(&deep.solutions);
        assert!(solutions.all(|it| catalogue.contains(it) || engine_of(it) == "reduce"));
    });
}

#[test]
fn a_workspace_limit_fails_the_solutions_that_pass_it() {
    on_each(&["gfx1030"], || {
        let (problem, options) = (problem("-p 4,4,1,4096"), CompileOptions::default());
        let mut tuner = Autotuner::for_problem(&problem, Target::Gpu, &options).unwrap();
        tuner.add_engines(&["deep", "fma"]).unwrap().deselect_workspace_greater_than(0);
        let results = tuner.autotune(&once(Mode::Standard)).unwrap().steps.remove(0).results;
        assert_eq!((results[0].engine.as_str(), results[0].rank), ("fma", Some(0)));
        assert_holds(results[1].outcome.as_ref().unwrap_err(), &["workspace"]);
    });
}

#[test]
fn steps_of_plain_problems_have_their_keys() {
    on_each(&["gfx1030"], || {
        for words in [
            "-p 40,24,3,16 --init-beta 0 --a-strides 1,48,1000",
            "-p 40,1,1,16 --init-beta 1 --problem-identifier Contraction_l_Alik_Bljk_Cijk_Dijk",
        ] {
            let (problem, journal) = (problem(words), Journal::default());
            let mut options = CompileOptions::default();
            options.tuning.journal = Some(journal.clone());
            Executable::compile(&problem.program().unwrap(), Target::Gpu, &options).unwrap();
            assert_eq!(journal.take()[0].key, Some((&problem).try_into().unwrap()));
        }
    });
}
