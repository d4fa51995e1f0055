//! Saved programs.

use std::fs;

use hipwright::saved::SavedProgram;
use hipwright::target::gpu::compiler::Compiler;
use tempfile::tempdir;

use crate::command::{assert_holds, hipwright};
use crate::emulator;
use crate::support::{files, or_skip};

#[test]
fn a_saved_program_keeps_its_symbolic_sizes_whatever_its_name() {
    let scratch = tempdir().unwrap();
    let path = scratch.path().join("model.mxr");
    hipwright("compile models/example.onnx --cpu -o").arg(&path).stdout();
    for flags in ["--batch 3", "--dim-param @batch 3", "--input-dim @image 3 3 64 64"] {
        let saved = hipwright("run").arg(&path).words(flags).exits(0);
        assert_eq!(saved.stdout, hipwright("run models/example.onnx --cpu --batch 3").stdout());
        assert_eq!(saved.stderr, "");
    }
    let misspelt = hipwright("run").arg(&path).words("--dim-param @bacth 3").exits(0);
    assert_holds(&misspelt.stderr, &["no effect", "bacth"]);
    let other_shape = hipwright("run").arg(&path).words("--input-dim @image 1 3 32 32");
    other_shape.refuses(2, &["no input \"image\" of that shape"]);
}

#[test]
fn external_data_goes_into_the_file() {
    let (case, scratch) = ("tests/cases/external_data", tempdir().unwrap());
    let path = scratch.path().join("model.hwp");
    hipwright(&format!("compile {case}/model.onnx --cpu -o")).arg(&path).stdout();
    let original = hipwright(&format!("run {case}/model.onnx --cpu")).stdout();
    assert_eq!(hipwright("run").arg(&path).stdout(), original);
}

#[test]
fn settings_are_restored_and_a_flag_that_disagrees_gets_a_hint() {
    let scratch = tempdir().unwrap();
    let path = scratch.path().join("model.hwp");
    let flags = "models/example.onnx --cpu --fp16 --batch 2";
    hipwright(&format!("compile {flags} --enable-offload-copy -o")).arg(&path).stdout();
    assert!(SavedProgram::load(&path).unwrap().compile().unwrap().is_offload_copy_set());
    assert_eq!(hipwright("run").arg(&path).stdout(), hipwright(&format!("run {flags}")).stdout());
    assert_holds(&hipwright("run --bf16").arg(&path).exits(0).stderr, &["saved at fp16"]);
    assert_holds(&hipwright("run --ref").arg(&path).exits(0).stderr, &["saved for the cpu"]);
}

#[test]
fn saved_kernels_need_no_compiler() {
    let scratch = tempdir().unwrap();
    let path = scratch.path().join("model.hwp");
    let Some(_) = or_skip(Compiler::new("sm_90a".parse().unwrap()).describe()) else { return };
    hipwright("compile models/example.onnx --arch sm_90a -o").arg(&path).stdout();
    let bare = |words| {
        let invocation = hipwright(words).arg(&path).without_gpu_libraries(scratch.path());
        invocation.env("HIPWRIGHT_CACHE_DIR", scratch.path().join("empty"))
    };
    let fresh = hipwright("compile models/example.onnx --arch sm_90a").stdout();
    let expected = fresh.replace("by cost model", "by saved program");
    assert_eq!(bare("compile --arch sm_90a").stdout(), expected);
    bare("compile --arch sm_80").refuses(1, &["NVRTC"]);
    assert_holds(&bare("run").exits(0).stderr, &["compiling it again for cpu"]);
}

#[test]
fn a_program_compiled_without_a_gpu_runs_on_one_with_its_own_kernels() {
    if !emulator::is_available() {
        return;
    }
    let scratch = tempdir().unwrap();
    let model = "tests/cases/attention_with_unusual_scales/model.onnx";
    // Off Hopper, a trial of the matrix instructions is compiled if there is a compiler to do it.
    for (arch, trials) in [("sm_90a", 0), ("gfx942", 1)] {
        let (path, cache) = (scratch.path().join("model.hwp"), scratch.path().join(arch));
        emulator::hipwright(arch, &format!("compile {model} --arch {arch} -o")).arg(&path).stdout();
        let verify = emulator::hipwright(arch, "verify --gpu").arg(&path);
        verify.env("HIPWRIGHT_CACHE_DIR", &cache).stdout();
        assert_eq!(files(&cache.join("kernels")).len(), trials, "{arch}");
    }
}

#[test]
fn damaged_and_foreign_files_are_refused() {
    let scratch = tempdir().unwrap();
    let path = scratch.path().join("model.hwp");
    hipwright("compile models/example.onnx --cpu -o").arg(&path).stdout();
    let mut bytes = fs::read(&path).unwrap();
    bytes[10_000] ^= 1;
    fs::write(&path, bytes).unwrap();
    hipwright("run").arg(&path).refuses(1, &["model.hwp", "damaged"]);
    fs::write(&path, b"\x85\xa7version\x08\xb0migraphx_version\xa62.16.0").unwrap();
    hipwright("run").arg(&path).refuses(1, &["MIGraphX", "use the ONNX file"]);
}

#[test]
fn format_1_still_loads() {
    let case = "tests/cases/cache_grows_from_empty";
    let run =
        |model: &str| hipwright(&format!("run {model} --cpu --inputs {case}/test_data_set_2"));
    assert_eq!(
        run("tests/saved/format_1.hwp").stdout(),
        run(&format!("{case}/model.onnx")).stdout()
    );
}
