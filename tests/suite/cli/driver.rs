//! The rest of `migraphx-driver`'s commands and flags.

use std::collections::BTreeSet;
use std::fs;

use hipwright::tensor::msgpack;
use hipwright::{Tensor, onnx};

use crate::command::{assert_holds, hipwright};
use crate::support::repository;

const EXAMPLE: &str = "models/example.onnx";

#[test]
fn op_lists_every_primitive_that_read_prints() {
    let listed = hipwright("op --list").stdout();
    let mut seen = BTreeSet::new();
    for case in fs::read_dir(repository("tests/cases")).unwrap() {
        let model = onnx::load(&case.unwrap().path().join("model.onnx"), &Default::default());
        seen.extend(model.iter().flat_map(|it| it.main.instructions()).map(|(_, it)| it.op.name()));
    }
    assert!(seen.len() > 20);
    seen.retain(|name| !listed.lines().any(|line| line == name));
    assert_eq!(seen, BTreeSet::new());
    assert_holds(&hipwright("op convolution").stdout(), &["\"groups\""]);
    hipwright("op gpu::gemm").refuses(2, &["op --list"]);
}

#[test]
fn flags_that_change_nothing_are_accepted_and_the_rest_refused_by_name() {
    let flags = "--onnx --skip-unknown-operators --strip-context -O --debug-symbols --cpu";
    for command in ["run", "time -n 1", "roctx", "verify --ref-use-double", "compile"] {
        hipwright(&format!("{command} --test {flags} --disable-fast-math")).stdout();
    }
    hipwright("read --test --mlir").refuses(2, &["--dump-kernels"]);
    hipwright("read --test --cpp").refuses(2, &["--graphviz"]);
    hipwright("tf --list").refuses(2, &["tf2onnx"]);
    hipwright("read tests/cases/output_listed_twice/test_data_set_0/input_0.pb")
        .refuses(1, &["tf2onnx"]);
    let printed = hipwright("params --test").env("MIGRAPHX_NSTREAMS", "2").exits(0);
    assert_holds(&printed.stderr, &["MIGRAPHX_NSTREAMS has no effect"]);
}

#[test]
fn passes_are_applied_by_either_name() {
    let read = |flags: &str| {
        hipwright(&format!("read tests/cases/reshape_chains_with_zero/model.onnx {flags}"))
    };
    let simplified = read("-p simplify_reshapes -p dead_code_elimination").stdout();
    assert_eq!(simplified, read("--apply-pass simplify").stdout());
    assert!(simplified.lines().count() < read("").stdout().lines().count());
    read("-p fuse_mlir").refuses(2, &["fold_constants"]);
}

#[test]
fn weights_become_parameters() {
    assert!(
        hipwright(&format!("params {EXAMPLE} --replace-literals")).stdout().lines().count() > 4
    );
    hipwright(&format!("run {EXAMPLE} --replace-literals --cpu")).stdout();
}

#[test]
fn saved_arguments_are_inputs() {
    let file = tempfile::NamedTempFile::new().unwrap();
    msgpack::write(file.path(), &Tensor::from_fn(&[4, 5], |_| 3.0_f32).unwrap()).unwrap();
    let run =
        |name: &str| hipwright("run --test --cpu --fill1 b --load-arg").arg(name).arg(file.path());
    assert_holds(&run("@a").stdout(), &["min 15.0, max 15.0"]);
    run("@c").refuses(2, &["no input \"c\""]);
}

#[test]
fn read_saves_a_program_that_is_compiled_later_and_verified_against_another() {
    let scratch = tempfile::tempdir().unwrap();
    let [plain, narrow] = ["plain.mxr", "narrow.mxr"].map(|name| scratch.path().join(name));
    hipwright(&format!("read {EXAMPLE} -o")).arg(&plain).stdout();
    let compiled = hipwright("compile --cpu --bf16").arg(&plain).arg("-o").arg(&narrow).exits(0);
    assert!(!compiled.stderr.contains("was saved"), "{}", compiled.stderr);
    let verify = |flags: &str| hipwright(&format!("verify {EXAMPLE} {flags} -c")).arg(&narrow);
    assert_holds(&verify("").exits(0).stderr, &["MIGraphX verification passed successfully."]);
    assert_holds(
        &verify("--rms-tol 1e-6").exits(1).stdout,
        &["FAILED", "\nref: 0.", "\ntarget: 0."],
    );
}

#[test]
fn compiled_programs_are_drawn() {
    assert_holds(
        &hipwright(&format!("compile {EXAMPLE} --cpu -g --brief")).stdout(),
        &["\"convolution\""],
    );
    let file = tempfile::NamedTempFile::new().unwrap();
    hipwright("read --test --netron -o").arg(file.path()).stdout();
    hipwright("read").arg(file.path()).refuses(1, &["unsupported operators: hipwright.dot"]);
}
