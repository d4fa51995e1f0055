//! `test` and `verify`.

use std::fs;
use std::path::Path;

use hipwright::{Tensor, onnx};

use crate::command::{assert_holds, hipwright};
use crate::support::repository;

/// Copies a one-output case, with its expected values raised by `error`.
fn copy_case(to: &Path, error: f32) {
    let from = repository("tests/cases/external_data");
    fs::create_dir_all(to.join("test_data_set_0")).unwrap();
    for name in ["model.onnx", "model.onnx.data", "fc2.weight", "test_data_set_0/input_0.pb"] {
        fs::copy(from.join(name), to.join(name)).unwrap();
    }
    let exact = onnx::read_tensor(&from.join("test_data_set_0/output_0.pb")).unwrap();
    let raised = Tensor::from_array(&(&exact.view::<f32>().unwrap() + error)).unwrap();
    onnx::write_tensor(&to.join("test_data_set_0/output_0.pb"), "", &raised).unwrap();
}

#[test]
fn the_regression_cases_pass() {
    let cases = fs::read_dir(repository("tests/cases")).unwrap();
    let count = cases.filter(|entry| entry.as_ref().unwrap().path().is_dir()).count();
    for target in ["--ref", "--cpu"] {
        let report = hipwright("test tests/cases --jobs 2").arg(target).stdout();
        assert!(report.ends_with(&format!("\n{count} passed, 0 failed\n")), "{report}");
    }
}

#[test]
fn test_goes_on_after_failures_and_honours_each_case_s_tolerance() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = |name: &str| scratch.path().join(name);
    for (name, error) in [("a_wrong", 0.5), ("b_lenient", 0.5), ("c_no_output", 0.0), ("d", 0.0)] {
        copy_case(&folder(name), error);
    }
    fs::write(folder("b_lenient/data.json"), r#"{"atol": 0.6, "url": "unused"}"#).unwrap();
    fs::remove_file(folder("c_no_output/test_data_set_0/output_0.pb")).unwrap();
    let report = hipwright("test --cpu absent").arg(scratch.path()).exits(1).stdout;
    assert_holds(&report, &["FAIL absent", "a_wrong: test_data_set_0: output", "elements differ"]);
    assert_holds(&report, &["0 output_N.pb files for 1 outputs", "\n2 passed, 3 failed\n"]);
    hipwright("test --cpu --atol 0.6").arg(folder("a_wrong")).stdout();
    hipwright("test --cpu --atol 0.1").arg(folder("b_lenient")).exits(1);
}

#[test]
fn verify_passes_in_every_mode() {
    for mode in ["", "--per-instruction", "--reduce", "--bisect", "--atol 1e-5"] {
        let report = hipwright(&format!("verify models/example.onnx --cpu {mode}")).stdout();
        assert!(report.ends_with("passed successfully.\n") && !report.contains("SKIP"), "{report}");
    }
}

/// The reference sums in f64, so with no tolerance the first convolution already differs.
#[test]
fn verify_finds_the_first_instruction_that_differs() {
    let strict =
        |mode: &str| hipwright(&format!("verify models/example.onnx --cpu --rms-tol 0 {mode}"));
    assert_holds(
        &strict("").exits(1).stdout,
        &["FAILED: probabilities", "RMS Error: ", "Max diff: "],
    );
    let report = strict("--bisect").exits(1).stdout;
    let (trim, culprit) =
        report.split_once("Failure starts at: ").unwrap().1.split_once('\n').unwrap();
    assert_holds(culprit, &["convolution", "# conv1"]);
    strict(&format!("--trim {trim}")).exits(1);
    strict(&format!("--trim {}", trim.parse::<usize>().unwrap() + 1)).exits(0);
    let alone = strict("--per-instruction").exits(1).stdout;
    assert!(alone.lines().any(|line| line.starts_with("FAIL @") && line.contains("convolution")));
}
