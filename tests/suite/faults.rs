//! Faults around a program that is itself sound: each gives a clear error or a right result.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use hipwright::check::{Tolerance, require_close};
use hipwright::exec::{ParameterMap, run_once};
use hipwright::onnx::proto::{
    DimensionProto, EntryProto, GraphProto, NodeProto, OperatorSetIdProto, TensorProto,
    ValueInfoProto,
};
use hipwright::session::{Model, RunOptions};
use hipwright::target::Target;
use hipwright::target::gpu::driver::Device;
use hipwright::{DType, ErrorKind, Result, Tensor, inputs, onnx};
use tempfile::tempdir;

use crate::command::assert_holds;
use crate::emulator;
use crate::support::files;

/// Long enough that no file of it is kept in memory.
const WEIGHTS: usize = 1 << 20;

/// Writes a model that reduces equal weights along the axes that a run gives, so each new list of axes
/// reads the files again.
fn write_model(folder: &Path, weight: f32, is_external: bool) -> PathBuf {
    let weights = Tensor::from_fn(&[2, WEIGHTS / 2], |_| weight).unwrap();
    let mut stored = TensorProto::new("w", &weights);
    if is_external {
        fs::write(folder.join("data"), stored.raw_data.take().unwrap()).unwrap();
        stored.external_data = vec![EntryProto { key: "location".into(), value: "data".into() }];
        stored.data_location = 1;
    }
    let (input, output) = (vec!["w".into(), "axes".into()], vec!["y".into()]);
    let one = DimensionProto { dim_value: Some(1), ..Default::default() };
    let graph = GraphProto {
        node: vec![NodeProto { op_type: "ReduceMax".into(), input, output, ..Default::default() }],
        initializer: vec![stored],
        input: vec![ValueInfoProto::tensor("axes", 7, Some(vec![one]))],
        output: vec![ValueInfoProto::named("y")],
        ..Default::default()
    };
    let opsets = vec![OperatorSetIdProto { domain: String::new(), version: 21 }];
    fs::write(folder.join("model.onnx"), graph.into_model(opsets)).unwrap();
    folder.join("model.onnx")
}

#[test]
fn a_loaded_model_outlasts_its_files_or_says_that_they_changed() {
    let weight = |model: &Model| -> Result<f64> {
        let axes = ParameterMap::from([("axes".into(), Tensor::from_slice(&[1], &[1i64])?.into())]);
        Ok(model.session()?.run(&axes, &RunOptions::default())?.to_host()?[0].get(0).to_f64())
    };
    for is_external in [false, true] {
        let (folder, other) = (tempdir().unwrap(), tempdir().unwrap());
        let open = |value| {
            let path = write_model(folder.path(), value, is_external);
            let mut model = Model::open(&path, Default::default()).unwrap();
            model.compile(Target::Cpu).map(|_| model).unwrap()
        };
        let replaced = open(1.0);
        write_model(other.path(), 2.0, is_external);
        for file in files(other.path()) {
            fs::rename(&file, folder.path().join(file.file_name().unwrap())).unwrap();
        }
        assert_eq!(weight(&replaced).unwrap(), 1.0);
        let saved = replaced.to_saved().to_bytes().unwrap();
        let mut restored = Model::from_bytes(saved.into(), None, Default::default()).unwrap();
        restored.restore().unwrap();
        assert_eq!(weight(&restored).unwrap(), 1.0);

        let rewritten = open(3.0);
        // File times are coarse.
        thread::sleep(Duration::from_millis(20));
        write_model(folder.path(), 4.0, is_external);
        for error in [weight(&rewritten).unwrap_err(), rewritten.to_saved().to_bytes().unwrap_err()]
        {
            assert_holds(&error.to_string(), &["has changed since it was loaded"]);
        }
    }
}

/// Compiles and runs a model, and requires the reference's result of a run that ends.
fn run_example() -> Result<()> {
    let program = onnx::load(
        "tests/cases/transposes_around_matmul/model.onnx".as_ref(),
        &Default::default(),
    )?;
    let random = |(_, _, ty): (_, _, &hipwright::ir::Type)| {
        let shape: Vec<_> =
            ty.shape.iter().map(|size| size.constant().unwrap_or(3) as usize).collect();
        inputs::random(DType::F32, &shape, 0)
    };
    let inputs = program.main.parameters().map(random).collect::<Result<Vec<_>>>()?;
    let found = run_once(&program, Target::Gpu, &inputs)?;
    for (expected, found) in run_once(&program, Target::Ref, &inputs)?.iter().zip(&found) {
        require_close(expected, found, Tolerance::default()).unwrap();
    }
    Ok(())
}

/// Gives a program ever more room, so that one allocation after another is the one to fail.
fn survives_shortages(device: &Device, mut leave_only: impl FnMut(usize) -> usize) {
    for (refusals, room) in (4..32).flat_map(|power| [2 << power, 3 << power]).enumerate() {
        let (held, outcome) = (leave_only(room), run_example());
        assert_eq!(device.allocated_bytes(), held, "with room for {room} bytes");
        match outcome {
            Ok(()) => return assert!(refusals > 0, "memory never ran out"),
            Err(error) => assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}"),
        }
    }
    panic!("no room was enough");
}

#[test]
fn a_cap_on_device_memory_fails_cleanly_wherever_it_strikes() {
    emulator::on_each(&["sm_90a"], || {
        let device = Device::open(0).unwrap();
        survives_shortages(&device, |room| {
            device.limit_memory(room);
            0
        });
    });
}

#[test]
#[ignore = "needs a GPU that nothing else uses"]
fn this_gpu_recovers_from_running_out_of_memory() {
    let device = Device::open(0).unwrap();
    let mut ballast = Vec::new();
    survives_shortages(&device, |room| {
        let spared = device.allocate(room).or_else(|_| {
            ballast.clear();
            device.allocate(room)
        });
        for bytes in (16..38).rev().map(|power| 1 << power) {
            ballast.extend(std::iter::from_fn(|| device.allocate(bytes).ok()));
        }
        drop(spared);
        device.allocated_bytes()
    });
}

#[test]
#[cfg(unix)]
fn ctrl_c_during_tuning_loses_no_file_and_no_finished_kernel() {
    if !emulator::is_available() {
        return;
    }
    let scratch = tempdir().unwrap();
    let (cache, rows) = (scratch.path().join("cache"), scratch.path().join("rows.csv"));
    let old = "N,N,32,32,1,32,1,0,32,32,32,f32_r,f32_r,f32_r,0\n";
    fs::write(&rows, old).unwrap();
    let tune = || {
        let tune = emulator::hipwright("gfx1100", "tune --gpu --from").arg(&rows);
        tune.arg("-o").arg(&rows).env("HIPWRIGHT_CACHE_DIR", &cache)
    };
    let kernels = || {
        Vec::from_iter(files(&cache).into_iter().filter(|it| it.file_name().unwrap().len() == 32))
    };
    let mut command = tune().0;
    // A shell's background job ignores Ctrl-C, and hands that on to its children.
    let heed_interrupts = || {
        // SAFETY: the default action needs no handler.
        unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) };
        Ok(())
    };
    // SAFETY: `signal` may be called between a fork and an exec.
    unsafe { std::os::unix::process::CommandExt::pre_exec(&mut command, heed_interrupts) };
    let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
    while kernels().is_empty() {
        assert_eq!(child.try_wait().unwrap(), None);
        thread::sleep(Duration::from_millis(5));
    }
    let finished = kernels();
    Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]).status().unwrap();
    // The compilers share the pipe, so this also waits until none is left.
    let ended = child.wait_with_output().unwrap();
    assert!(
        !ended.status.success() && !String::from_utf8_lossy(&ended.stderr).contains("panicked")
    );
    assert_eq!(fs::read_to_string(&rows).unwrap(), old);
    assert!(finished.iter().all(|kernel| kernel.exists()));
}
