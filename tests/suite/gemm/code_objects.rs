//! Code objects through HIP, CUDA and OpenCL, and the properties of devices.

use std::fs;

use bytemuck::bytes_of;
use hipwright::target::gpu::compiler::{Compiler, Source};
use hipwright::target::gpu::driver::{Arguments, Device, Launch};
use hipwright::target::gpu::opencl::{self, Argument};
use opencl3::context::Context;
use opencl3::program::Program;
use serde_json::{Value, json};

use crate::command::{assert_holds, hipwright};
use crate::emulator;
use crate::support::or_skip;

const SCALE: &str = r#"extern "C" __global__ void scale(char skipped, float* numbers, float by) {
    numbers[threadIdx.x] *= by;
}"#;
/// The emulator's kernels take one parameter.
const COUNT: &str =
    r#"extern "C" __global__ void count(unsigned* to) { to[threadIdx.x] = threadIdx.x; }"#;

fn compile(compiler: &Compiler, text: &str) -> hipwright::Result<Vec<u8>> {
    Ok(compiler.compile(&Source { name: "test".into(), text: text.into() })?.image)
}

/// A process has one compiler for each vendor, so the emulated ones cannot make real code.
const REAL_CODE: &str = "HIPWRIGHT_TEST_CODE_OBJECTS";

#[test]
fn files_for_other_architectures_are_refused_by_name() {
    const ARCHITECTURES: [&str; 4] = ["gfx942", "gfx1100", "sm_86", "sm_90a"];
    if let Some(folder) = std::env::var_os(REAL_CODE) {
        let device = Device::open(0).unwrap();
        let own = device.architecture().to_string();
        for other in ARCHITECTURES.into_iter().filter(|&it| it != own) {
            let path = std::path::Path::new(&folder).join(other);
            let error = device.load_module_file(&path).unwrap_err();
            assert_eq!(
                error.message(),
                format!(
                    "{}: the code object is for {other}, and the device is {own}",
                    path.display()
                )
            );
        }
        let whole = fs::read(std::path::Path::new(&folder).join(own)).unwrap();
        for length in [3, 40, whole.len() / 2, whole.len() - 1] {
            assert_holds(
                device.load_module(&whole[..length]).unwrap_err().message(),
                &["cut short"],
            );
        }
        assert_holds(
            device.load_module(&whole).unwrap_err().message(),
            &["not from the emulator's compiler"],
        );
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    for architecture in ARCHITECTURES {
        let compiler = Compiler::new(architecture.parse().unwrap());
        let Some(_) = or_skip(compiler.describe()) else { return };
        fs::write(folder.path().join(architecture), compile(&compiler, SCALE).unwrap()).unwrap();
    }
    for architecture in ["gfx942", "sm_90a"].into_iter().filter(|_| emulator::is_available()) {
        assert_holds(
            &emulator::this_test(architecture).env(REAL_CODE, folder.path()).stdout(),
            &[" 1 passed"],
        );
    }
}

#[test]
fn a_file_s_kernel_launches_by_name() {
    emulator::on_each(&["gfx942", "sm_86"], || {
        let (device, file) = (Device::open(0).unwrap(), tempfile::NamedTempFile::new().unwrap());
        fs::write(&file, compile(&Compiler::for_device(&device), COUNT).unwrap()).unwrap();
        let module = device.load_module_file(file.path()).unwrap();
        assert_holds(module.function("other").unwrap_err().message(), &["`other`"]);
        let counted = emulator::run_in_place(
            &device,
            &module.function("count").unwrap(),
            Launch::new(1, 3),
            &[9; 4],
        );
        assert_eq!(counted.unwrap(), [0, 1, 2, 9]);
        assert_holds(
            device.load_module_file("absent.co".as_ref()).unwrap_err().message(),
            &["absent.co"],
        );
    });
}

#[test]
#[ignore = "needs a GPU"]
fn this_gpu_loads_a_kernel_of_several_parameters() {
    let device = Device::open(0).unwrap();
    let module =
        device.load_module(&compile(&Compiler::for_device(&device), SCALE).unwrap()).unwrap();
    let (stream, buffer, mut numbers) =
        (device.stream().unwrap(), device.allocate(8).unwrap(), [1.0_f32, 2.0]);
    stream.upload(buffer.address(), bytes_of(&numbers)).unwrap();
    let mut arguments = Arguments::default();
    arguments.push(7_u8);
    arguments.push(buffer.address());
    arguments.push(1.5_f32);
    // SAFETY: these are the kernel's parameters, and the buffer outlives the download.
    unsafe { stream.launch(&module.function("scale").unwrap(), &Launch::new(1, 2), &arguments) }
        .unwrap();
    stream.download(bytemuck::bytes_of_mut(&mut numbers), buffer.address()).unwrap();
    assert_eq!(numbers, [1.5, 3.0]);
}

#[test]
fn opencl_loads_a_binary_and_launches_by_name() {
    const SOURCE: &str =
        "kernel void reverse(global float* numbers, float by, local float* shared) {
        shared[get_local_id(0)] = by * numbers[get_global_id(0)];
        barrier(CLK_LOCAL_MEM_FENCE);
        numbers[get_global_id(0)] = shared[get_local_size(0) - 1 - get_local_id(0)];
    }";
    let Some(device) = or_skip(opencl::Device::open(0)) else { return };
    let context = Context::from_device(&opencl3::device::Device::new(device.id())).unwrap();
    let binary = Program::create_and_build_from_source(&context, SOURCE, "")
        .unwrap()
        .get_binaries()
        .unwrap()
        .remove(0);
    let (queue, file) = (device.queue().unwrap(), tempfile::NamedTempFile::new().unwrap());
    fs::write(&file, &binary).unwrap();
    for module in
        [queue.load_module(&binary).unwrap(), queue.load_module_file(file.path()).unwrap()]
    {
        let (mut kernel, numbers) =
            (module.kernel("reverse").unwrap(), queue.upload(&[1.0_f32, 2.0, 3.0, 4.0]).unwrap());
        let mut launch = |block, by: &[u8], count| {
            let arguments = [Argument::Buffer(&numbers), Argument::Value(by), Argument::Local(8)];
            // SAFETY: the one launch that the driver accepts has the kernel's arguments.
            unsafe { queue.launch(&mut kernel, [2, 1, 1], [block, 1, 1], &arguments[..count]) }
        };
        let by = bytes_of(&10.0_f32);
        assert_holds(launch(2, by, 2).unwrap_err().message(), &["takes 3 arguments"]);
        assert_holds(
            launch(1 << 24, by, 3).unwrap_err().message(),
            &["running `reverse`", "CL_INVALID_WORK"],
        );
        launch(2, by, 3).unwrap();
        assert_eq!(queue.download::<f32>(&numbers).unwrap(), [20.0, 10.0, 40.0, 30.0]);
        assert_holds(
            &module.kernel("other").err().unwrap().to_string(),
            &["no kernel `other`", "reverse"],
        );
    }
    let refusal = |binary: &[u8]| queue.load_module(binary).err().unwrap().to_string();
    assert_holds(&refusal(SOURCE.as_bytes()), &["CL_INVALID_BINARY"]);
    assert_holds(
        &queue.load_module_file("absent.co".as_ref()).err().unwrap().to_string(),
        &["absent.co"],
    );
    assert_holds(opencl::Device::open(99).unwrap_err().message(), &["no OpenCL device 99"]);
    if let Some(image) = or_skip(compile(&Compiler::new("sm_75".parse().unwrap()), SCALE)) {
        assert_holds(&refusal(&image), &["the code object is for sm_75"]);
    }
}

fn first_of(json: &str, target: &str) -> Value {
    let listing: Value = serde_json::from_str(json).unwrap();
    listing["devices"].as_array().unwrap().iter().find(|it| it["target"] == target).unwrap().clone()
}

#[test]
fn devices_prints_their_properties() {
    if or_skip(opencl::Device::open(0)).is_some() {
        let device = first_of(&hipwright("devices --json").stdout(), "opencl");
        assert!(
            ["totalGlobalMem", "clockRate", "multiProcessorCount"]
                .iter()
                .all(|it| device[it].as_u64() > Some(0))
        );
        assert_eq!(device["maxGridSize"], json!([i32::MAX, i32::MAX, i32::MAX]));
    }
    for (architecture, id, wave) in [("gfx90a", 910, 64), ("gfx1201", 1201, 32), ("sm_86", 0, 32)] {
        if emulator::is_available() {
            let device =
                first_of(&emulator::hipwright(architecture, "devices --json").stdout(), "gpu");
            let expected = json!({
                "architecture": architecture, "gcnArch": id, "warpSize": wave, "maxThreadsPerBlock": 1024,
                "clockRate": 1_500_000, "multiProcessorCount": 8, "pciBusID": 3, "pciDeviceID": 1,
            });
            expected
                .as_object()
                .unwrap()
                .iter()
                .for_each(|(name, value)| assert_eq!(device[name], *value, "{name}"));
            assert_holds(
                &emulator::hipwright(architecture, "devices").stdout(),
                &["clockRate: 1500000", "maxThreadsDim: [1024,1024,"],
            );
        }
    }
}
