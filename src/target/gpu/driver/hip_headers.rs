//! Checks what the driver assumes of HIP against HIP's own headers.

use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};
use std::{env, fs};

use super::api::{self, SharedCalls};
use super::hip::{HipCalls, Properties};
use super::stream;

/// The sizes of a function's result and arguments, each as a hexadecimal digit.
const SIZES: &str = "
#include <cstddef>
#define __HIP_DISABLE_CPP_FUNCTIONS__
#include <hip/hip_runtime_api.h>
template <class... Arguments> constexpr unsigned long long sizes(hipError_t (*)(Arguments...)) {
  unsigned long long digits = sizeof(hipError_t);
  ((digits = 16 * digits + sizeof(Arguments)), ...);
  return digits;
}
";

fn assumptions() -> Vec<String> {
    let functions = SharedCalls::signatures().into_iter().chain(HipCalls::signatures());
    let functions = functions.map(|(name, sizes)| {
        let digits: String = sizes.iter().map(|size| format!("{size:x}")).collect();
        format!("sizes(&{name}) == 0x4{digits}")
    });
    let fields = [
        ("name", offset_of!(Properties, name)),
        ("totalGlobalMem", offset_of!(Properties, total_memory)),
        ("sharedMemPerBlock", offset_of!(Properties, shared_per_block)),
        ("multiProcessorCount", offset_of!(Properties, multiprocessors)),
        ("integrated", offset_of!(Properties, integrated)),
        ("maxThreadsPerBlock", offset_of!(Properties, threads_per_block)),
        ("maxThreadsDim", offset_of!(Properties, block_limits)),
        ("maxGridSize", offset_of!(Properties, grid_limits)),
        ("clockRate", offset_of!(Properties, clock_khz)),
        ("pciBusID", offset_of!(Properties, pci_bus)),
        ("pciDeviceID", offset_of!(Properties, pci_device)),
        ("l2CacheSize", offset_of!(Properties, l2_bytes)),
        ("gcnArchName", offset_of!(Properties, architecture)),
        ("maxSharedMemoryPerMultiProcessor", offset_of!(Properties, shared_per_multiprocessor)),
    ];
    let fields = fields.map(|(name, at)| format!("offsetof(hipDeviceProp_tR0600, {name}) == {at}"));
    let constants = [
        ("sizeof(hipDeviceProp_tR0600)", size_of::<Properties>() as i64),
        ("hipSuccess", api::SUCCESS.into()),
        ("hipErrorOutOfMemory", api::OUT_OF_MEMORY.into()),
        ("hipErrorNoDevice", api::NO_DEVICE.into()),
        ("hipErrorNotReady", api::NOT_READY.into()),
        ("hipHostMallocMapped", super::memory::HOST_MAPPED.into()),
        ("hipStreamNonBlocking", stream::STREAM_NON_BLOCKING.into()),
        ("hipEventDisableTiming", stream::EVENT_DISABLE_TIMING.into()),
        ("hipStreamCaptureModeThreadLocal", stream::CAPTURE_THREAD_LOCAL.into()),
    ];
    let constants = constants.map(|(name, value)| format!("{name} == {value}"));
    functions.chain(fields).chain(constants).collect()
}

#[test]
#[ignore = "needs HIP's headers: see docs/emulator.md"]
fn signatures_layouts_and_constants_are_those_of_the_headers() {
    let root = env::var_os("HIPWRIGHT_HIP_HEADERS").expect("HIPWRIGHT_HIP_HEADERS is set");
    let versions: Vec<_> = fs::read_dir(root).unwrap().map(|it| it.unwrap().path()).collect();
    assert!(!versions.is_empty());
    let checks: String = assumptions().iter().map(|it| format!("static_assert({it});\n")).collect();
    for folder in versions {
        let mut compiler = Command::new("g++")
            .args([
                "-std=c++17",
                "-fsyntax-only",
                "-w",
                "-D__HIP_PLATFORM_AMD__",
                "-xc++",
                "-",
                "-I",
            ])
            .arg(&folder)
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();
        write!(compiler.stdin.take().unwrap(), "{SIZES}{checks}").unwrap();
        assert!(compiler.wait().unwrap().success(), "{} disagrees", folder.display());
    }
}
