//! The driver's handles against both stand-in runtimes, and the binary when their calls fail.

use std::{fs, thread};

use hipwright::target::gpu::driver::{
    Arguments, Device, DeviceBuffer, Function, Launch, Stream, Vendor,
};
use hipwright::{ErrorKind, Result};

use super::{command, hipwright, is_available, load, on_each};
use crate::command::{Invocation, assert_holds};

const VENDORS: &[&str] = &["gfx942", "sm_90a"];
const WORDS: usize = 128;
const WHOLE: Launch = Launch::new(2, 64);

/// A zeroed buffer, and a kernel that maps each of its words `x` to `x * factor + addend`.
struct Bench {
    device: Device,
    stream: Stream,
    buffer: DeviceBuffer,
    kernel: Function,
}

impl Bench {
    fn new() -> Self {
        let (device, module) = load(include_str!("driver.hip"));
        let (stream, buffer) = (device.stream().unwrap(), device.allocate(4 * WORDS).unwrap());
        stream.upload(buffer.address(), &[0; 4 * WORDS]).unwrap();
        Self { device, stream, buffer, kernel: module.function("update").unwrap() }
    }

    fn launch(&self, stream: &Stream, launch: Launch, factor_addend_waits: [u32; 3]) -> Result<()> {
        let mut arguments = Arguments::default();
        arguments.push(self.buffer.address());
        arguments.push(factor_addend_waits);
        // SAFETY: these are the kernel's parameters, and the emulator contains a stray access.
        unsafe { stream.launch(&self.kernel, &launch, &arguments) }
    }

    fn words(&self) -> [u32; WORDS] {
        let mut words = [0; WORDS];
        self.stream.download(bytemuck::bytes_of_mut(&mut words), self.buffer.address()).unwrap();
        words
    }
}

#[track_caller]
fn assert_rejected<T>(result: Result<T>, reason: &str) {
    assert_holds(&result.err().expect("the call fails").to_string(), &[reason]);
}

#[test]
fn devices_report_their_facts() {
    on_each(&["gfx90a", "gfx950", "gfx1100", "sm_80", "sm_90a"], || {
        let device = Device::open(0).unwrap();
        let (facts, architecture) = (device.facts(), device.architecture());
        assert_eq!(architecture.to_string(), std::env::var("HIPWRIGHT_EMULATOR_ARCH").unwrap());
        assert_eq!(facts.shared_bytes_per_block, architecture.shared_bytes_per_block());
        assert_eq!((facts.multiprocessors, facts.l2_bytes), (8, 4 << 20));
        assert_eq!(facts.memory_bytes, 4 << 30);
        assert_eq!(device.allocate(1 << 40).unwrap_err().kind(), ErrorKind::OutOfMemory);
        assert_rejected(Device::open(1), "there is no GPU 1");
    });
}

#[test]
fn handles_work_from_any_thread() {
    on_each(VENDORS, || {
        let bench = Bench::new();
        let [start, end] = [(); 2].map(|()| bench.device.timed_event().unwrap());
        bench.stream.record(&start).unwrap();
        thread::scope(|scope| {
            drop(scope.spawn(|| bench.launch(&bench.stream, WHOLE, [1, 7, 1]).unwrap()))
        });
        bench.stream.record(&end).unwrap();
        assert!(!end.elapsed_since(&start).unwrap().is_zero());
        assert_eq!(bench.words(), [7; WORDS]);
    });
}

#[test]
fn a_graph_with_a_fork_runs_only_when_replayed() {
    on_each(VENDORS, || {
        let bench = Bench::new();
        let (main, side) = (&bench.stream, bench.device.stream().unwrap());
        let event = bench.device.event().unwrap();
        let graph = main.capture(|| {
            bench.launch(main, WHOLE, [1, 1, 1])?;
            main.record(&event)?;
            side.wait(&event)?;
            bench.launch(&side, WHOLE, [10, 0, 1])?;
            side.record(&event)?;
            main.wait(&event)
        });
        let graph = graph.unwrap();
        assert_eq!(bench.words(), [0; WORDS]);
        for expected in [10, 110] {
            // SAFETY: the bench outlives the replay.
            unsafe { main.replay(&graph).unwrap() };
            assert_eq!(bench.words(), [expected; WORDS]);
        }
    });
}

/// The emulator runs nothing that a wait does not depend on.
#[test]
fn only_a_radeon_s_streams_are_one_queue() {
    on_each(&["gfx1100", "gfx942"], || {
        let bench = Bench::new();
        let (other, is_radeon) =
            (bench.device.stream().unwrap(), bench.device.facts().wave_size == 32);
        bench.launch(&other, WHOLE, [1, 7, 1]).unwrap();
        assert_eq!(bench.words() == [7; WORDS], is_radeon);
        assert_eq!(bench.stream.capture(|| Ok(())).is_err(), is_radeon);
    });
}

#[test]
fn a_failed_capture_leaves_the_stream_usable() {
    on_each(VENDORS, || {
        let bench = Bench::new();
        let (main, side) = (&bench.stream, bench.device.stream().unwrap());
        let event = bench.device.event().unwrap();
        assert_rejected(main.capture(|| bench.device.allocate(4).map(drop)), "during a capture");
        assert_rejected(main.capture(|| main.synchronize()), "during a capture");
        let unjoined = main.capture(|| {
            main.record(&event)?;
            side.wait(&event)?;
            bench.launch(&side, WHOLE, [1, 1, 1])
        });
        assert_rejected(unjoined, "not joined");
        bench.launch(main, WHOLE, [1, 2, 1]).unwrap();
        assert_eq!(bench.words(), [2; WORDS]);
    });
}

#[test]
fn launches_and_copies_past_their_limits_are_rejected() {
    on_each(VENDORS, || {
        let bench = Bench::new();
        let shared_bytes = bench.device.facts().shared_bytes_per_block as u32;
        let launch = |launch| bench.launch(&bench.stream, launch, [1, 1, 1]);
        assert_rejected(launch(Launch::new(1, 128)), "128 threads in a block, of 64");
        assert_rejected(launch(Launch { grid: [1, 1 << 17, 1], ..WHOLE }), "grid is too large");
        if bench.device.architecture().vendor() == Vendor::Amd {
            assert_rejected(launch(Launch::new(1 << 26, 64)), "2^32 threads");
        }
        bench.kernel.allow_shared_bytes(shared_bytes).unwrap();
        assert_rejected(
            launch(Launch { shared_bytes: shared_bytes + 1, ..WHOLE }),
            "shared memory",
        );
        launch(Launch { shared_bytes, ..WHOLE }).unwrap();
        launch(Launch::new(0, 64)).unwrap();
        assert_rejected(
            bench.stream.fill(bench.buffer.address(), 0, 4 * WORDS + 1),
            "not device memory",
        );
        let freed = bench.device.allocate(16).unwrap().address();
        assert_rejected(bench.stream.copy(bench.buffer.address(), freed, 16), "a freed buffer");
        assert_eq!(bench.words(), [1; WORDS]);
    });
}

#[test]
fn an_overlapping_kernel_is_ordered_only_by_its_own_wait() {
    on_each(&["sm_90a"], || {
        for waits in [true, false] {
            let bench = Bench::new();
            bench.launch(&bench.stream, WHOLE, [1, 1, 1]).unwrap();
            bench
                .launch(&bench.stream, Launch { overlap: true, ..WHOLE }, [10, 0, waits.into()])
                .unwrap();
            assert_eq!(bench.words() == [10; WORDS], waits);
        }
    });
}

#[test]
fn a_discrete_gpu_comes_before_an_integrated_one() {
    if is_available() {
        let listed = hipwright("gfx1100", "devices").env("HIPWRIGHT_EMULATOR_INTEGRATED", "1");
        assert_holds(&listed.stdout(), &["gpu 0: Emulated GPU", "gpu 1: Emulated integrated GPU"]);
    }
}

#[test]
fn a_missing_device_or_compiler_is_named_with_its_remedy() {
    if !is_available() {
        return;
    }
    let with = |architecture, setting: &str| {
        let binary = Invocation(command(architecture)).arg("env").arg(setting);
        binary.arg(env!("CARGO_BIN_EXE_hipwright")).arg("run").arg("--gpu").arg("--test")
    };
    with("gfx942", "HIPWRIGHT_EMULATOR_ARCH=")
        .refuses(1, &["HIP runtime", "finds no GPU", "help:"]);
    with("sm_90a", "HIPWRIGHT_EMULATOR_ARCH=").refuses(1, &["finds no GPU", "nvidia-smi"]);
    with("gfx942", "HIPWRIGHT_HIPRTC_LIBRARY=absent.so").refuses(1, &["hipRTC", "install ROCm"]);
    with("sm_90a", "HIPWRIGHT_NVRTC_LIBRARY=absent.so").refuses(1, &["NVRTC", "pip install"]);
    hipwright("gfx1036", "run --gpu --test").refuses(1, &["does not know gfx1036", "newer ROCm"]);
}

/// Fails each call of a whole run in turn.
#[test]
fn a_failure_of_any_call_is_a_clean_error_and_leaks_nothing() {
    if !is_available() {
        return;
    }
    let report = tempfile::NamedTempFile::new().unwrap();
    for architecture in VENDORS {
        let run = |failing_call: usize| {
            let mut invocation = hipwright(architecture, "time --gpu --test -n 3")
                .env("HIPWRIGHT_EMULATOR_FAIL", failing_call.to_string())
                .env("HIPWRIGHT_EMULATOR_REPORT", report.path());
            let output = invocation.0.output().unwrap();
            let stderr = String::from_utf8_lossy(&output.stderr);
            let counts = fs::read_to_string(report.path()).unwrap();
            let (calls, leaks) = counts.trim().split_once(' ').unwrap();
            let context = format!("{architecture}, call {failing_call}: {stderr}");
            assert_eq!(leaks, "0", "{context}");
            // A run survives a failure to free something, or to make a graph.
            match output.status.code() {
                Some(0) => {}
                Some(1) => assert!(stderr.contains("an injected failure"), "{context}"),
                _ => panic!("{context}"),
            }
            (calls.parse::<usize>().unwrap(), output.status.success())
        };
        let (calls, succeeded) = run(0);
        assert!(succeeded);
        let failed_runs = (1..=calls).filter(|&call| !run(call).1).count();
        assert!(failed_runs > calls / 3, "only {failed_runs} of {calls} failures were reported");
    }
}
