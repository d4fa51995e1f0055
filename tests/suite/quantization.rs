//! Quantised models: their GPU kernels on emulated cards, the command line, and MiniLM's loss.

use hipwright::DType::{self, BF16, F8, F16, F32, U8};
use hipwright::check::Sample;
use hipwright::ir::ScalarOp;
use hipwright::target::CompileOptions;
use hipwright::tensor::npy;
use hipwright::{Result, Tensor, onnx};
use ndarray::{Array1, Axis, s};

use crate::command::{assert_holds, hipwright};
use crate::emulator::{self, on_each};
use crate::support::{data_folder, model_folder, or_skip};

fn check_solutions(sample: Result<Sample>, is_wanted: impl Fn(&str) -> bool) -> usize {
    let (sample, options) = (sample.unwrap(), CompileOptions::default());
    let solutions = sample.solutions(&options).unwrap().into_iter().filter(|it| is_wanted(it));
    let check = |solution: &String| {
        let outcome = sample.check(&options, solution);
        outcome.unwrap_or_else(|why| panic!("{}, {solution}: {why}", sample.name));
    };
    solutions.inspect(check).count()
}

#[test]
fn packed_weights_multiply_in_each_tile_and_unpacked() {
    on_each(&["gfx942", "sm_90a"], || {
        let packed = |dtype: DType, rows, block, has_zeros| {
            Sample::new("packed dot", dtype, |s| s.packed_dot([rows, 2176, 13], block, has_zeros))
        };
        let is_wanted = |name: &str| name.ends_with("64 threads") || name.starts_with("unpacked");
        assert_eq!(check_solutions(packed(F16, 11, 32, false), is_wanted), 7);
        for (dtype, rows) in [(F32, 1), (BF16, 3)] {
            let is_wanted =
                |name: &str| name == "packed 1x4, 32 threads" || name.starts_with("unpacked");
            assert_eq!(check_solutions(packed(dtype, rows, 128, true), is_wanted), 2);
        }
    });
}

#[test]
fn every_half_converts_to_fp8_as_on_the_host() {
    on_each(&["gfx1201", "sm_90a"], || {
        let conversions = Sample::new("conversion", F32, |s| {
            let halves = Tensor::from_fn(&[1 << 16], |bits| bits as u16)?;
            let halves = s.given(halves.reinterpret(F16, &[1 << 16])?)?;
            let b = &s.b;
            let [codes, numbers] = [b.cast(halves, F8)?, b.cast(b.cast(halves, F8), F32)?];
            let codes = b.pointwise(ScalarOp::Bitcast(U8), vec![codes.into()]);
            let steps = b.cast(b.mul(numbers, 512), DType::I32);
            b.stack(&[b.cast(codes, DType::I32)?, steps?], 0)
        });
        assert!(check_solutions(conversions, |name| name.contains("256")) > 0);
    });
}

#[test]
fn each_flag_verifies_on_emulated_cards_and_reports_its_loss() {
    if !emulator::is_available() {
        return;
    }
    for (architecture, flags) in
        [("gfx942", "--fp8 --int4-weights --fp16"), ("gfx1100", "--int8"), ("sm_90a", "--fp8")]
    {
        let words = format!("verify --gpu {flags} --batch 2 models/example.onnx");
        assert_holds(
            &emulator::hipwright(architecture, &words).stdout(),
            &["Cosine similarity: 0.99"],
        );
    }
}

#[test]
fn quantised_models_multiply_their_codes() {
    let cases = data_folder("HIPWRIGHT_ONNXRUNTIME_CASES", ".tools/onnxruntime");
    let Some(cases) = or_skip(cases).filter(|_| emulator::is_available()) else { return };
    for case in ["qdq_gemm", "qdq_convolution", "quantized_10_MatMulIntegerToFloat"] {
        let program = hipwright("read -O").arg(cases.join(case).join("model.onnx")).stdout();
        let is_product = |line: &&str| line.contains("= dot") || line.contains("= convolution");
        let products: Vec<_> = program.lines().filter(is_product).collect();
        assert!(
            !products.is_empty() && products.iter().all(|it| it.contains("int32_type")),
            "{program}"
        );
    }
    for case in ["qdq_int4_weights", "packed_8_MatMulNBits"] {
        let gpu = |command| emulator::hipwright("gfx942", command);
        gpu("test --gpu").arg(cases.join(case)).stdout();
        let steps = gpu("compile --gpu").arg(cases.join(case).join("model.onnx")).stdout();
        assert_holds(&steps, &["packed_dot["]);
    }
}

#[test]
fn calibration_reads_folders_and_is_saved() {
    let scratch = tempfile::tempdir().unwrap();
    let [data, saved] = ["data", "model.hwp"].map(|name| scratch.path().join(name));
    let calibrated = |command: &str| {
        hipwright(&format!("{command} --cpu --int8 models/example.onnx --calibration")).arg(&data)
    };
    calibrated("run").refuses(1, &["data"]);
    std::fs::create_dir_all(data.join("first")).unwrap();
    calibrated("run").refuses(1, &["first", "no data for any input", "NAME.npy"]);
    let write = |shape: &[usize]| {
        let image = Tensor::from_fn(shape, |at| (at as f32).sin()).unwrap();
        npy::write(&data.join("first/image.npy"), &image).unwrap();
    };
    write(&[2, 3, 64]);
    calibrated("run").refuses(1, &["calibration batch 0", "image"]);
    write(&[2, 3, 64, 64]);
    calibrated("compile").arg("-o").arg(&saved).stdout();
    let results = calibrated("run").stdout();
    assert_eq!(hipwright("run").arg(&saved).stdout(), results);
    assert_ne!(hipwright("run --cpu --int8 models/example.onnx").stdout(), results);
    hipwright("run models/example.onnx --calibration data").refuses(2, &["--int8"]);
}

/// Calibration sees neither of the sentences that are compared.
#[test]
fn minilm_keeps_each_sentence_s_direction() {
    let Some(folder) = or_skip(model_folder("minilm")) else { return };
    let data = folder.join("test_data_set_1");
    let [mask, expected] =
        ["input_1.pb", "output_0.pb"].map(|it| onnx::read_tensor(&data.join(it)).unwrap());
    let embedding = |tokens: &Tensor, sentence: usize| -> Array1<f32> {
        let length = mask.view::<i64>().unwrap().index_axis(Axis(0), sentence).sum() as usize;
        tokens.view::<f32>().unwrap().slice(s![sentence, ..length, ..]).sum_axis(Axis(0))
    };
    for (flag, calibrates, least) in [
        ("--int8", false, 0.98),
        ("--int8", true, 0.98),
        ("--fp8", true, 0.98),
        ("--int4-weights", false, 0.95),
    ] {
        let scratch = tempfile::tempdir().unwrap();
        let mut run = hipwright("run --cpu").arg(flag).arg(folder.join("model.onnx"));
        if calibrates {
            run = run.arg("--calibration").arg(folder.join("test_data_set_0"));
        }
        run.arg("--inputs").arg(&data).arg("--outputs").arg(scratch.path()).stdout();
        let found = onnx::read_tensor(&scratch.path().join("output_0.pb")).unwrap();
        for sentence in 0..2 {
            let [a, b] = [&expected, &found].map(|it| embedding(it, sentence));
            let cosine = a.dot(&b) / (a.dot(&a) * b.dot(&b)).sqrt();
            assert!((least..0.99999).contains(&cosine), "{flag}, {calibrates}: {cosine}");
        }
    }
}
