//! `run`: inputs, outputs and the choice of target.

use std::fs;

use hipwright::check::{Tolerance, require_close};
use hipwright::tensor::npy;
use hipwright::{Tensor, onnx};
use tempfile::tempdir;

use crate::command::{assert_holds, hipwright};
use crate::support::repository;

#[test]
fn numpy_files_go_in_and_come_out() {
    let scratch = tempdir().unwrap();
    let a = scratch.path().join("a=1.npy");
    npy::write(&a, &Tensor::from_fn(&[4, 5], |position| position as f32).unwrap()).unwrap();
    hipwright("run --test --cpu --fill1 b --output-format npy --outputs")
        .arg(scratch.path().join("new/folder"))
        .arg(format!("--input=a={}", a.display()))
        .stdout();
    let row_sums = Tensor::from_fn(&[4, 3], |position| (position / 3 * 25 + 10) as f32).unwrap();
    assert_eq!(npy::read(&scratch.path().join("new/folder/output_0.npy")).unwrap(), row_sums);
}

#[test]
fn a_misnamed_input_file_and_an_idle_flag_are_pointed_out() {
    let scratch = tempdir().unwrap();
    for name in ["a.npy", "B.npy"] {
        npy::write(&scratch.path().join(name), &Tensor::from_fn(&[4, 5], |_| 1f32).unwrap())
            .unwrap();
    }
    let printed =
        hipwright("run --test --cpu --exhaustive-tune --inputs").arg(scratch.path()).exits(0);
    assert_holds(
        &printed.stderr,
        &["no file for [\"b\"]", "B.npy", "--exhaustive-tune has no effect"],
    );
}

#[test]
fn test_data_goes_in_and_comes_out_in_graph_order() {
    let (case, scratch) = ("tests/cases/attention_with_unusual_scales", tempdir().unwrap());
    hipwright(&format!("run {case}/model.onnx --cpu --inputs {case}/test_data_set_0 --outputs"))
        .arg(scratch.path())
        .stdout();
    for name in ["output_0.pb", "output_1.pb", "output_2.pb"] {
        let expected = onnx::read_tensor(&repository(&format!("{case}/test_data_set_0/{name}")));
        let found = onnx::read_tensor(&scratch.path().join(name)).unwrap();
        require_close(&expected.unwrap(), &found, Tolerance::default()).unwrap();
    }
    assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 3);
}

#[test]
fn generated_inputs_repeat_from_run_to_run() {
    let summary = hipwright("run models/example.onnx --cpu --batch 2").stdout();
    assert_holds(&summary, &["probabilities: float_type [2, 10]", "mean 0.1000"]);
    assert_eq!(summary, hipwright("run models/example.onnx --cpu --batch 2").stdout());
    assert_holds(&hipwright("run --test --ref --fill0 a").stdout(), &["min 0.0, max 0.0"]);
}

#[test]
fn a_misshapen_input_is_named_with_what_was_expected() {
    let scratch = tempdir().unwrap();
    let path = scratch.path().join("a.npy");
    for tensor in [Tensor::from_fn(&[5, 4], |_| 0f32), Tensor::from_fn(&[4, 5], |_| 0f64)] {
        npy::write(&path, &tensor.unwrap()).unwrap();
        let flag = format!("--input=a={}", path.display());
        hipwright("run --test --cpu").arg(flag).refuses(1, &["`a`", "float_type", "4, 5"]);
    }
    hipwright("run --test --cpu --inputs docs").refuses(1, &["no data for any input", "NAME.npy"]);
    hipwright("run --test --cpu --inputs").arg(scratch.path()).refuses(1, &["`a`", "astype"]);
}

#[test]
fn the_gpu_target_says_what_is_missing_and_never_falls_back() {
    let scratch = tempdir().unwrap();
    let bare = |words| hipwright(words).without_gpu_libraries(scratch.path());
    let refusal = bare("run --test --gpu").exits(1);
    assert_holds(&refusal.stderr, &["driver", "ROCm", "help:"]);
    assert_eq!(refusal.stdout, "");
    bare("compile --test --gpu --arch sm_90a").refuses(1, &["NVRTC", "pip install"]);
    bare("compile --test --gpu --arch gfx942").refuses(1, &["hipRTC", "install ROCm"]);
    assert_holds(&bare("devices").stdout(), &["gpu: unavailable", "\ncpu: ", "\nref: "]);
}

#[test]
fn the_default_target_is_named_on_stderr_unless_logging_is_off() {
    let scratch = tempdir().unwrap();
    let log = scratch.path().join("log");
    let bare = |words| hipwright(words).without_gpu_libraries(scratch.path());
    assert_holds(&bare("run --test --log-file").arg(&log).exits(0).stderr, &["the cpu target"]);
    assert_holds(&fs::read_to_string(log).unwrap(), &["the cpu target"]);
    assert_eq!(bare("run --test --log-level none").exits(0).stderr, "");
}

#[test]
fn output_never_replaces_the_model() {
    let scratch = tempdir().unwrap();
    let path = scratch.path().join("model.onnx");
    fs::copy(repository("models/example.onnx"), &path).unwrap();
    for command in ["read", "compile --cpu"] {
        let same = scratch.path().join("./model.onnx");
        hipwright(command).arg(&path).arg("-o").arg(same).refuses(2, &["would replace"]);
    }
}

#[test]
fn a_failed_command_leaves_its_output_file_as_it_was() {
    let scratch = tempdir().unwrap();
    let path = scratch.path().join("program.txt");
    hipwright("read --test -o").arg(&path).stdout();
    hipwright("read Cargo.toml -o").arg(&path).exits(1);
    assert_eq!(fs::read_to_string(path).unwrap(), hipwright("read --test").stdout());
}
