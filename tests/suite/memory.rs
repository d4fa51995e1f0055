//! Weights are kept once, and caches are bounded: runs at ever new sizes leave the memory in use flat.
#![cfg(target_os = "linux")]

use std::path::Path;
use std::process::Command;
use std::{env, fs, thread};

use hipwright::exec::{Executable, ParameterMap};
use hipwright::ir::{Dim, Op, Program, Value};
use hipwright::session::{Model, RunOptions};
use hipwright::target::gpu::driver::Device;
use hipwright::target::{CompileOptions, Target};
use hipwright::{DType, Tensor, inputs, onnx};

use crate::command::Invocation;
use crate::emulator::on_each;
use crate::gpu_case::{Case, NVIDIA, compile, sliding};
use crate::support::{data_folder, or_skip};

const DECODER_STEP: &str = "tests/cases/cache_grows_from_empty";
const RUNS: usize = 10_000;
/// By then every cache is full.
const SETTLING_RUNS: usize = 2_000;
/// A leak of 300 bytes in each later run is more than this.
const SLACK: usize = 2 << 20;
const GREATEST_SIZE: usize = 100;

#[test]
fn flat_on_the_cpu() {
    alone(|| {
        stays_flat(DECODER_STEP.as_ref(), Target::Cpu, resident_bytes);
    });
}

#[test]
fn flat_when_each_run_needs_a_variant() {
    let cases = data_folder("HIPWRIGHT_ONNXRUNTIME_CASES", ".tools/onnxruntime");
    let Some(cases) = or_skip(cases) else { return };
    alone(|| stays_flat(&cases.join("one_name_for_two_sizes"), Target::Cpu, resident_bytes));
}

#[test]
#[ignore = "needs a GPU that nothing else uses"]
fn flat_on_this_gpu() {
    alone(|| {
        let device = Device::open(0).unwrap();
        let free = device.free_bytes().unwrap();
        let in_use = || resident_bytes() + free.saturating_sub(device.free_bytes().unwrap());
        stays_flat(DECODER_STEP.as_ref(), Target::Gpu, in_use);
    });
}

#[test]
fn eight_threads_share_a_session_on_the_cpu() {
    alone(|| shared_by_threads(Target::Cpu));
}

#[test]
#[ignore = "needs a GPU"]
fn eight_threads_share_a_session_on_this_gpu() {
    alone(|| shared_by_threads(Target::Gpu));
}

/// 100,000 runs at a few sizes, each with the bits that one thread alone got.
fn shared_by_threads(target: Target) {
    const THREADS: usize = 8;
    const ROUNDS: usize = 10;
    let case = Path::new(DECODER_STEP).join("model.onnx");
    let mut model = Model::open(&case, Default::default()).unwrap();
    model.options.offload_copy = true;
    let session = model.compile(target).unwrap();
    let run = |arguments: &ParameterMap| {
        session.run(arguments, &RunOptions::default()).unwrap().to_host().unwrap()
    };
    let sample = |seed: usize| {
        let random = session.executable().parameters().iter().map(|(name, ty)| {
            let size = |dim: &Dim| dim.constant().map_or(1 + seed % 3, |fixed| fixed as usize);
            let shape: Vec<_> = ty.shape.iter().map(size).collect();
            (name.clone(), inputs::random(ty.dtype, &shape, seed as u64).unwrap().into())
        });
        let arguments = random.collect();
        (run(&arguments), arguments)
    };
    let samples = Vec::from_iter((0..THREADS).map(sample));
    let round = |_| {
        thread::scope(|scope| {
            for first in 0..THREADS {
                let turns = samples.iter().cycle().skip(first).take(100_000 / THREADS / ROUNDS);
                scope.spawn(|| {
                    turns.for_each(|(right, arguments)| assert_eq!(run(arguments), *right))
                });
            }
        });
        resident_bytes()
    };
    let in_use = Vec::from_iter((0..ROUNDS).map(round));
    println!("bytes after each round: {in_use:?}");
    assert!(in_use[ROUNDS - 1] <= in_use[ROUNDS / 4] + SLACK, "memory grew: {in_use:?}");
}

#[test]
fn weights_are_on_the_device_about_once() {
    let held = |case: Case, output: Value| {
        let device = Device::open(0).unwrap();
        let before = device.allocated_bytes();
        let _kept = compile(&Program::from(case.b.finish(vec![output])), Target::Gpu, "");
        device.allocated_bytes() - before
    };
    on_each(NVIDIA, || {
        let case = Case::new();
        let rows = case.input(DType::F16, [Dim::symbol("batch"), 1024.into()]);
        let y = case.b.matmul(rows, case.weight(DType::F16, &[1024, 1024])).unwrap();
        assert_eq!(held(case, y), 2 << 20);

        // Together these filters are too large to keep split.
        let (case, filter) = (Case::new(), [256, 256, 3, 3]);
        let y = (0..11).fold(case.image(DType::F32, [1, 256, 14, 14]), |x, _| {
            let convolution = Op::Convolution { sliding: sliding(1, 1, 1), groups: 1 };
            case.b.instruction(convolution, &[x, case.weight(DType::F32, &filter)]).unwrap()
        });
        assert_eq!(held(case, y), 11 * 4 * filter.iter().product::<usize>());
    });
}

/// Starts the calling test again in a process of its own, where no other test uses memory.
fn alone(test: impl FnOnce()) {
    const MARK: &str = "HIPWRIGHT_TEST_IS_ALONE";
    if env::var_os(MARK).is_some() {
        return test();
    }
    let this_test = Invocation(Command::new(env::current_exe().unwrap())).env(MARK, "1");
    let name = thread::current().name().expect("test threads have names").to_owned();
    let report = this_test.words("--include-ignored --nocapture --exact").arg(name).stdout();
    assert!(report.contains(" 1 passed"), "{report}");
    println!("{report}");
}

fn resident_bytes() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<usize>().unwrap() << 10
}

fn stays_flat(case: &Path, target: Target, in_use: impl Fn() -> usize) {
    let program = onnx::load(&case.join("model.onnx"), &Default::default()).unwrap();
    let options = CompileOptions { offload_copy: true, ..CompileOptions::default() };
    let executable = Executable::compile(&program, target, &options).unwrap();
    let (mut context, mut rng) = (executable.context().unwrap(), fastrand::Rng::with_seed(0));
    let mut settled = 0;
    for run in 0..RUNS {
        // The first run is the largest, so that later growth is no working memory.
        let mut size = |dim: &Dim| match dim.constant() {
            Some(fixed) => fixed as usize,
            None if run == 0 => GREATEST_SIZE,
            None => rng.usize(1..=GREATEST_SIZE),
        };
        let zeros = executable.parameters().iter().map(|(name, ty)| {
            let shape: Vec<_> = ty.shape.iter().map(&mut size).collect();
            (name.clone(), Tensor::zeros(ty.dtype, &shape).unwrap().into())
        });
        let arguments: ParameterMap = zeros.collect();
        // A GPU records a graph only for sizes that it sees again.
        for _ in 0..if run % 4 == 0 { 3 } else { 1 } {
            context.run(&arguments).unwrap();
        }
        if run <= SETTLING_RUNS {
            settled = settled.max(in_use());
        }
    }
    let last = in_use();
    println!("{settled} bytes within {SETTLING_RUNS} runs, and {last} after {RUNS}");
    assert!(last <= settled + SLACK, "memory grew from {settled} to {last} bytes");
}
