//! Runs tests on the emulated GPU of `tests/emulator`, and tests the driver and the emulator there.

mod amd_layouts;
mod driver;
mod faults;
mod schedule;

use std::process::Command;
use std::{env, thread};

use hipwright::Result;
use hipwright::target::gpu::compiler::{Compiler, Source};
use hipwright::target::gpu::driver::{Arguments, Device, Function, Launch, Module};

use crate::command::Invocation;
use crate::support::{or_skip, repository};

/// Whether this machine can run the emulator. If not, the test is announced as skipped.
pub fn is_available() -> bool {
    let has_compiler = Command::new("g++").arg("--version").output().is_ok();
    let runs_here = cfg!(all(target_os = "linux", target_arch = "x86_64")) && has_compiler;
    or_skip(runs_here.then_some(()).ok_or("the emulator needs x86-64 Linux and g++ 12")).is_some()
}

/// Timing emulated kernels tells nothing, so the cost model chooses unless a test says otherwise,
/// and no plain kernel stands in for a wrong one.
fn command(architecture: &str) -> Command {
    let mut command = Command::new(repository("tests/emulator/run"));
    command.arg(architecture).current_dir(repository(""));
    command.env("HIPWRIGHT_TUNING", env::var_os("HIPWRIGHT_TUNING").unwrap_or("unchecked".into()));
    command
}

/// The binary, with an emulated GPU. Check [`is_available`] first.
pub fn hipwright(architecture: &str, words: &str) -> Invocation {
    let mut command = command(architecture);
    command.arg(env!("CARGO_BIN_EXE_hipwright")).args(words.split_whitespace());
    Invocation(command)
}

/// The same on an AMD card, where hipRTC is not installed.
pub fn hipwright_without_compiler(architecture: &str, words: &str) -> Invocation {
    let bare = Invocation(command(architecture)).words("env HIPWRIGHT_HIPRTC_LIBRARY=absent.so");
    bare.arg(env!("CARGO_BIN_EXE_hipwright")).words(words)
}

/// The calling test, started again with an emulated GPU.
pub fn this_test(architecture: &str) -> Invocation {
    let name = thread::current().name().expect("test threads have names").to_owned();
    let tests = Invocation(command(architecture)).arg(env::current_exe().unwrap());
    tests.arg("--include-ignored").arg("--exact").arg(name)
}

/// Runs `test` once with each emulated GPU. A process has one set of devices, so the calling test
/// starts itself again for each, and must do nothing outside this call.
pub fn on_each(architectures: &[&str], test: impl FnOnce()) {
    if crate::gpu_case::is_on_wgpu() {
        test();
    } else if let Ok(emulated) = env::var("HIPWRIGHT_EMULATOR_ARCH") {
        if architectures.contains(&emulated.as_str()) {
            test();
        }
    } else if is_available() {
        for architecture in architectures {
            let report = this_test(architecture).stdout();
            assert!(report.contains(" 1 passed"), "{report}");
        }
    }
}

/// Compiles one of the test kernels' files for the first device.
fn load(text: &str) -> (Device, Module) {
    let device = Device::open(0).unwrap();
    let source = Source { name: "test".into(), text: text.into() };
    let code = Compiler::for_device(&device).compile(&source).unwrap_or_else(|e| panic!("{e}"));
    let module = device.load_module(&code.image).unwrap();
    (device, module)
}

/// Runs a kernel whose parameter is one pointer to `words`, and gives what it left there.
pub fn run_in_place(
    device: &Device,
    kernel: &Function,
    launch: Launch,
    words: &[u32],
) -> Result<Vec<u32>> {
    let (stream, buffer) = (device.stream()?, device.allocate(size_of_val(words))?);
    stream.upload(buffer.address(), bytemuck::cast_slice(words))?;
    let mut arguments = Arguments::default();
    arguments.push(buffer.address());
    // SAFETY: the buffer outlives the download, and the emulator contains a stray access.
    unsafe { stream.launch(kernel, &launch, &arguments)? };
    let mut result = words.to_vec();
    stream.download(bytemuck::cast_slice_mut(&mut result), buffer.address())?;
    Ok(result)
}
