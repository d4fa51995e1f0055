//! Pretrained models against ONNX Runtime's outputs, and their kernels against the GPU compilers.

use std::fs;

use hipwright::check::{TestCase, Tolerance, require_close};
use hipwright::onnx;
use hipwright::target::gpu::compiler::Compiler;
use hipwright::target::{CompileOptions, Target};

use crate::command::{assert_holds, hipwright};
use crate::support::{model_folder, or_skip};

fn matches_onnx_runtime_from_one_compile(model: &str, sizes: usize) {
    let Some(folder) = or_skip(model_folder(model)) else { return };
    let case = TestCase::open(&folder).unwrap();
    assert_eq!(case.data_sets.len(), sizes);
    case.run(Target::Cpu, &CompileOptions::default()).unwrap();
}

#[test]
fn minilm_matches_onnx_runtime_at_three_sizes() {
    matches_onnx_runtime_from_one_compile("minilm", 3);
}

#[test]
fn resnet50_matches_onnx_runtime_at_two_batch_sizes() {
    matches_onnx_runtime_from_one_compile("resnet50", 2);
}

#[test]
fn quantised_minilm_matches_onnx_runtime() {
    matches_onnx_runtime_from_one_compile("minilm_int8", 3);
}

#[test]
fn text_recognition_matches_onnx_runtime() {
    matches_onnx_runtime_from_one_compile("ocr_detector", 2);
    matches_onnx_runtime_from_one_compile("ocr_recogniser", 2);
}

#[test]
fn speech_models_match_onnx_runtime() {
    matches_onnx_runtime_from_one_compile("silero_vad", 3);
    matches_onnx_runtime_from_one_compile("piper", 3);
    matches_onnx_runtime_from_one_compile("kokoro", 1);
}

#[test]
fn models_that_amplify_rounding_match_closely_between_anchors() {
    for model in ["minilm_int8", "piper", "kokoro"] {
        matches_onnx_runtime_from_one_compile(&format!("{model}_anchored"), 1);
    }
}

#[test]
fn minilm_keeps_each_token_s_direction_in_16_bits() {
    let Some(folder) = or_skip(model_folder("minilm")) else { return };
    let data = folder.join("test_data_set_1");
    let expected = onnx::read_tensor(&data.join("output_0.pb")).unwrap();
    for flag in ["--fp16", "--bf16"] {
        let scratch = tempfile::tempdir().unwrap();
        let run = hipwright("run --cpu").arg(flag).arg(folder.join("model.onnx"));
        run.arg("--inputs").arg(&data).arg("--outputs").arg(scratch.path()).stdout();
        let found = onnx::read_tensor(&scratch.path().join("output_0.pb")).unwrap();
        assert!(require_close(&expected, &found, Tolerance::default()).is_err(), "{flag} is f32");
        let [expected, found] = [&expected, &found].map(|it| it.view::<f32>().unwrap());
        for (a, b) in expected.rows().into_iter().zip(found.rows()) {
            let cosine = a.dot(&b) / (a.dot(&a) * b.dot(&b)).sqrt();
            assert!(cosine >= 0.999, "{flag}: {cosine}");
        }
    }
}

#[test]
fn generated_inputs_suit_a_text_model() {
    let Some(folder) = or_skip(model_folder("minilm")) else { return };
    let run = hipwright("run --cpu --batch 3").arg(folder.join("model.onnx")).stdout();
    assert_holds(&run, &["[3, 3, 384]"]);
    assert!(!run.contains("NaN"), "{run}");
}

fn every_kernel_compiles(arch: &str) {
    let Some(_) = or_skip(Compiler::new(arch.parse().unwrap()).describe()) else { return };
    for model in ["minilm", "resnet50"] {
        let Some(folder) = or_skip(model_folder(model)) else { return };
        let kernels = tempfile::tempdir().unwrap();
        hipwright(&format!("compile --gpu --arch {arch} --dump-kernels"))
            .arg(kernels.path())
            .arg(folder.join("model.onnx"))
            .env("HIPWRIGHT_TUNING", "unchecked")
            .stdout();
        let files = fs::read_dir(kernels.path()).unwrap().map(|entry| entry.unwrap().path());
        let (sources, others): (Vec<_>, Vec<_>) =
            files.partition(|path| path.extension().is_some_and(|extension| extension == "hip"));
        let is_code = |path: &&_| fs::read(path).unwrap().starts_with(b"\x7fELF");
        assert!(!sources.is_empty());
        assert_eq!(others.iter().filter(is_code).count(), sources.len(), "{model}");
    }
}

#[test]
fn every_kernel_compiles_for_gfx942() {
    every_kernel_compiles("gfx942");
}

#[test]
fn every_kernel_compiles_for_gfx1100() {
    every_kernel_compiles("gfx1100");
}

#[test]
fn every_kernel_compiles_for_sm_90a() {
    every_kernel_compiles("sm_90a");
}
