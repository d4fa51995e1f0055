//! The search, on a device whose times are made up.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use super::*;
use crate::gemm::{ArithmeticUnit, KernelLanguage};
use crate::target::gpu::driver::DeviceFacts;
use crate::target::kernels::Machine;
use crate::{Error, ErrorKind, Result};

/// Each solution, in the cost model's order, with its true time. A time of 0 is a wrong result.
const SOLUTIONS: [(&str, f64); 6] = [
    ("wgmma 128x128", 9.0),
    ("wgmma 128x64 split 2", 5.0),
    ("wgmma 64x64 compact", 7.0),
    ("wgmma 64x64 split 4", 0.0),
    ("fma 64x64", 8.0),
    ("reduce along lanes=4 slices=8", 0.0),
];

#[derive(Default)]
struct Device {
    calls: HashMap<usize, usize>,
    /// What the first timings of each solution are multiplied by.
    noise: Vec<f64>,
}

impl Trials for Device {
    fn footprint(&self, _: usize, solution: usize) -> Result<Footprint> {
        let workspace_bytes = if SOLUTIONS[solution].0.contains("split") { 1000 } else { 0 };
        Ok(Footprint { workspace_bytes, compute_units: 1, weight: 1.0 })
    }

    fn time(&mut self, _: usize, solution: usize) -> Result<f64> {
        let calls = self.calls.entry(solution).or_default();
        *calls += 1;
        match SOLUTIONS[solution].1 {
            0.0 => Err(Error::new(ErrorKind::Mismatch, "its result is wrong")),
            time => Ok(time * self.noise.get(*calls - 1).unwrap_or(&1.0)),
        }
    }
}

fn search(device: &mut Device, selection: Selection, config: AutotuneConfig) -> Result<Outcome> {
    let offer = |(at, (name, _)): (usize, &(&str, f64))| Offer {
        name: name.to_string(),
        estimate: at as f64 + 1.0,
    };
    let offers = SOLUTIONS.iter().enumerate().map(offer).collect();
    Ok(Search::new(selection, config)?.run(&[offers], device, None)?.remove(0))
}

/// Each result's solution, and its rank or its reason.
fn ranking(selection: Selection, config: AutotuneConfig) -> Vec<String> {
    let line = |result: AutotuneResult| {
        let verdict =
            result.outcome.map_or_else(|reason| reason, |_| format!("{:?}", result.rank.unwrap()));
        format!("{}: {verdict}", result.solution.unwrap_or(result.engine))
    };
    search(&mut Device::default(), selection, config)
        .unwrap()
        .results
        .into_iter()
        .map(line)
        .collect()
}

fn all_engines() -> Selection {
    Selection { all_engines: true, ..Selection::default() }
}

fn wgmma(knobs: &[(&str, KnobValue)]) -> Selection {
    Selection { variants: vec![Variant::new("wgmma", knobs)], ..Selection::default() }
}

fn exhaustive() -> AutotuneConfig {
    AutotuneConfig { mode: Mode::Exhaustive, ..AutotuneConfig::default() }
}

#[test]
fn knobs_are_read_from_names() {
    let engines = Engine::all(SOLUTIONS.map(|(name, _)| name));
    let knobs = |engine: &Engine| {
        Vec::from_iter(
            engine.knobs.iter().map(|it| format!("{}={} of {}", it.id, it.default, it.constraint)),
        )
    };
    assert_eq!(
        knobs(&engines[0])[..4],
        [
            "compact=0 of 0, 1",
            "split=1 of 1, 2, 4",
            "tile=128x128 of 128x128, 128x64, 64x64",
            "global.benchmarking=0 of 0 to 1"
        ]
    );
    assert_eq!(knobs(&engines[2])[..3], ["along=1 of 1", "lanes=4 of 4", "slices=8 of 8"]);
    assert_eq!(
        Vec::from_iter(engines.iter().map(Engine::supports_exhaustive)),
        [true, false, false]
    );
    assert!(
        engines[0].check("split", &"2".into()).is_ok()
            && engines[0].check("split", &2.0.into()).is_err()
    );
}

#[test]
fn exhaustive_mode_primes_engines_and_adds_no_candidate() {
    let wrong = "reduce along lanes=4 slices=8: its result is wrong";
    assert_eq!(
        ranking(all_engines(), AutotuneConfig::default()),
        ["fma 64x64: 0", "wgmma 128x128: 1", wrong]
    );
    assert_eq!(
        ranking(all_engines(), exhaustive()),
        ["wgmma 128x64 split 2: 0", "fma 64x64: 1", wrong]
    );
    let outcome = search(&mut Device::default(), all_engines(), exhaustive()).unwrap();
    assert_eq!(
        Vec::from_iter(outcome.results.iter().map(AutotuneResult::ran_exhaustive)),
        [true, false, false]
    );
    assert_eq!(
        (outcome.timed, outcome.failed),
        (vec![(1, 5.0), (2, 7.0), (4, 8.0), (0, 9.0)], vec![3, 5])
    );
}

#[test]
fn knobs_that_are_given_bind_the_engine() {
    assert_eq!(
        ranking(wgmma(&[("tile", "64x64".into())]), exhaustive()),
        ["wgmma 64x64 compact: 0"]
    );
    let clash = wgmma(&[("tile", "128x128".into()), ("split", 2.into())]);
    assert_eq!(ranking(clash, exhaustive()), ["wgmma: no legal solution has these knobs together"]);
}

#[test]
fn a_failed_priming_aborts_or_is_recorded() {
    let broken = || wgmma(&[("split", 4.into())]);
    let error = search(&mut Device::default(), broken(), exhaustive()).err().unwrap();
    assert_eq!(error.message(), "priming the engine `wgmma` failed: its result is wrong");
    let config =
        AutotuneConfig { priming_failure: PrimingFailure::BenchmarkUnprimed, ..exhaustive() };
    let outcome = search(&mut Device::default(), broken(), config).unwrap();
    assert_eq!(
        outcome.results[0].unprimed_because.as_deref(),
        Some("priming failed: its result is wrong")
    );
    assert!(outcome.timed.is_empty());
}

#[test]
fn limits_and_filters_leave_their_reasons() {
    assert_eq!(
        ranking(wgmma(&[(WORKSPACE_LIMIT, 999.into())]), exhaustive()),
        ["wgmma 64x64 compact: 0"]
    );
    let limited = Selection { workspace_limit: Some(999), ..wgmma(&[("split", 2.into())]) };
    assert_eq!(
        ranking(limited, exhaustive()),
        ["wgmma 128x64 split 2: it needs 1000 bytes of workspace, over the limit of 999"]
    );
    let selection = Selection { deselected: vec!["wgmma".into()], ..all_engines() };
    let config = AutotuneConfig {
        engine_filter: Some(["wgmma", "fma", "other"].map(String::from).into()),
        ..exhaustive()
    };
    assert_eq!(
        ranking(selection, config),
        [
            "fma 64x64: 0",
            "wgmma 128x128: its engine is deselected",
            "reduce along lanes=4 slices=8: the filter leaves its engine out"
        ]
    );
    let config = AutotuneConfig { slack: Some(1.5), ..exhaustive() };
    assert_eq!(
        ranking(all_engines(), config)[..2],
        ["wgmma 128x128: 0", "fma 64x64: the cost model puts it far behind the others"]
    );
}

#[test]
fn strategies_decide_when_to_stop() {
    let times = |strategy, noise: &[f64]| {
        let mut device = Device { noise: noise.to_vec(), ..Device::default() };
        let config = AutotuneConfig { strategy, ..AutotuneConfig::default() };
        let times =
            search(&mut device, wgmma(&[]), config).unwrap().results.remove(0).outcome.unwrap();
        assert_eq!(device.calls[&0], times.iterations + 1, "one warm-up");
        (times.iterations, times.converged, times.min, times.mean)
    };
    assert_eq!(
        times(Strategy::FixedAverage { iterations: 4 }, &[100.0, 5.0]),
        (4, true, 9.0, 18.0)
    );
    assert_eq!(times(Strategy::default(), &[100.0, 3.0, 4.0]), (5, true, 9.0, 18.0));
    let impatient = Strategy::RunUntilStable { window: 3, threshold: 0.05, max_iterations: 4 };
    assert_eq!(times(impatient, &[1.0, 1.0, 3.0, 1.0, 3.0]), (4, false, 9.0, 18.0));
    let config =
        AutotuneConfig { strategy: Strategy::FixedAverage { iterations: 0 }, ..exhaustive() };
    assert!(Search::new(all_engines(), config).is_err());
}

#[test]
fn a_ranking_reorders_the_successes_unless_it_fails() {
    let winner = |fails: bool| {
        let reversed: Ranking = Arc::new(move |results| {
            results.reverse();
            if fails { Err(Error::invalid_input("no")) } else { Ok(()) }
        });
        let config = AutotuneConfig { ranking: Some(reversed), ..exhaustive() };
        SOLUTIONS[search(&mut Device::default(), all_engines(), config).unwrap().timed[0].0].0
    };
    assert_eq!([false, true].map(winner), ["fma 64x64", "wgmma 128x64 split 2"]);
}

#[test]
fn a_spent_budget_still_gives_a_winner() {
    let (config, mut device) =
        (AutotuneConfig { budget: Some(Duration::ZERO), ..exhaustive() }, Device::default());
    let one_thread = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    let outcome = one_thread.install(|| search(&mut device, all_engines(), config)).unwrap();
    assert!(outcome.is_cut_short && device.calls.len() == 3);
    assert_eq!(outcome.results[0].solution.as_deref(), Some("wgmma 128x64 split 2"));
    assert_eq!(outcome.results[1].outcome, Err("the time budget ran out".into()));
}

#[test]
fn requirements_admit_solutions_by_their_names() {
    let names = [
        "wgmma 64x64 split 2",
        "mma 64x64 by 32x32",
        "mfma 64x64 by 32x32",
        "fma 64x64",
        "reduce along slices=8",
    ];
    let admit = |requirements| admitted(&requirements, &names).unwrap();
    let any = Requirements::default();
    assert_eq!(admit(Requirements { deterministic: true, ..any }), [1, 2, 3]);
    assert_eq!(admit(Requirements { arithmetic_unit: ArithmeticUnit::Matrix, ..any }), [0, 1, 2]);
    assert_eq!(admit(Requirements { arithmetic_unit: ArithmeticUnit::Vector, ..any }), [3, 4]);
    assert_eq!(admit(Requirements { kernel_language: KernelLanguage::Assembly, ..any }), [0, 1]);
    assert_eq!(admit(Requirements { kernel_language: KernelLanguage::Source, ..any }), [2, 3, 4]);
}

#[test]
fn indices_are_distinct_and_clear_of_amd_s() {
    let names: HashSet<_> =
        DeviceFacts::catalogue().into_iter().chain(["reduce along lanes=4".into()]).collect();
    let indices: HashSet<_> = names.iter().map(|name| solution_index(name)).collect();
    assert_eq!(indices.len(), names.len(), "two solutions share an index: rename one");
    assert!(indices.iter().all(|index| ((1 << 30) + 1..1 << 31).contains(index)));
    assert_eq!(solution_index("fma 64x64"), 1335818964, "users' files hold this");
}
