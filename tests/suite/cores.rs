//! Contractions on MFMA, WMMA, `mma.sync` and packed dot products, against `ref` on emulated cards.

use std::path::Path;

use hipwright::DType::{BF16, F8, F16, F32, F64, I8, I32};
use hipwright::autotune::solution_index;
use hipwright::check::Sample;
use hipwright::target::CompileOptions;
use hipwright::target::gpu::compiler::{Compiler, Source};
use hipwright::target::gpu::driver::DeviceFacts;
use hipwright::target::gpu::families::core_trial;
use hipwright::{Result, Tensor};

use crate::command::{self, Invocation, assert_holds};
use crate::emulator::{hipwright, hipwright_without_compiler, is_available, on_each};
use crate::support::{model_folder, or_skip};

/// Checks the `count` best of a sample's solutions on cores, and says how many that were.
fn check_on_cores(sample: Result<Sample>, count: usize) -> usize {
    let (sample, options) = (sample.unwrap(), CompileOptions::default());
    let is_on_cores =
        |name: &String| ["mfma ", "wmma ", "mma ", "dot "].iter().any(|it| name.starts_with(it));
    let solutions = sample.solutions(&options).unwrap().into_iter().filter(is_on_cores).take(count);
    let check = |solution: &String| {
        sample
            .check(&options, solution)
            .unwrap_or_else(|why| panic!("{}, {solution}: {why}", sample.name));
    };
    solutions.inspect(check).count()
}

#[test]
fn every_tile_on_a_ragged_gemm() {
    on_each(&["gfx950", "gfx1100", "sm_80"], || {
        let gemm = Sample::new("gemm", F16, |s| s.gemm([290, 136, 152]));
        assert!(check_on_cores(gemm, usize::MAX) >= 6);
    });
}

#[test]
fn every_type_that_a_core_takes() {
    on_each(
        &["gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1201", "gfx906", "sm_89"],
        || {
            let architecture = std::env::var("HIPWRIGHT_EMULATOR_ARCH").unwrap();
            for (dtype, has_core) in [
                (F16, true),
                (I8, true),
                (BF16, !matches!(&*architecture, "gfx906" | "gfx1030")),
                (F8, matches!(&*architecture, "gfx942" | "gfx950" | "gfx1201" | "sm_89")),
                (F32, matches!(&*architecture, "gfx90a" | "gfx942" | "gfx950")),
            ] {
                let gemm = Sample::new("gemm", dtype, |s| s.gemm([70, 176, 40]));
                assert_eq!(check_on_cores(gemm, 1) == 1, has_core, "{dtype}");
            }
        },
    );
}

#[test]
fn doubles_on_nvidia_s_cores() {
    on_each(&["sm_80", "sm_90a"], || {
        assert!(
            check_on_cores(Sample::new("gemm", F64, |s| s.gemm([70, 75, 41])), usize::MAX) >= 4
        );
        let batched = Sample::new("batched product", F64, |s| s.batched_product([46, 37, 70]));
        assert_eq!(check_on_cores(batched, 1), 1);
    });
}

#[test]
fn odd_strided_and_padded_operands() {
    on_each(&["gfx942", "gfx1201"], || {
        for sample in [
            Sample::new("odd gemm", F16, |s| s.gemm([33, 75, 19])),
            Sample::new("odd gemm", I8, |s| s.gemm([33, 70, 18])),
            Sample::new("batched product", F16, |s| s.batched_product([45, 37, 70])),
            Sample::new("convolution", F16, |s| s.convolution([24, 40], 1)),
            Sample::new("convolution", I8, |s| s.convolution([48, 24], 1)),
            Sample::new("convolution", F8, |s| s.convolution([24, 40], 1)),
            Sample::new("grouped convolution", F16, |s| s.convolution([36, 60], 3)),
            Sample::new("first convolution", F16, |s| s.convolution([3, 32], 1)),
        ] {
            assert_eq!(check_on_cores(sample, 1), 1);
        }
    });
}

#[test]
fn ping_pongs_take_any_number_of_slabs_and_padding() {
    on_each(&["gfx942", "gfx950"], || {
        let options = CompileOptions::default();
        for sample in [
            Sample::new("one slab", F16, |s| s.gemm([140, 24, 40])),
            Sample::new("padded weights", I8, |s| s.gemm([70, 512, 136])),
            Sample::new("convolution", F16, |s| s.convolution([24, 40], 1)),
        ] {
            let sample = sample.unwrap();
            for schedule in ["ping-pong", "ping-pong direct"] {
                let solution = format!("mfma 128x128 by 64x32 chunks=4 {schedule}");
                let outcome = sample.check(&options, &solution);
                outcome.unwrap_or_else(|why| panic!("{}, {solution}: {why}", sample.name));
            }
        }
    });
}

/// CDNA 3's fp8 reads negative zero as NaN, and NaN as a number.
#[test]
fn every_fp8_code_keeps_its_meaning() {
    on_each(&["gfx942", "gfx1201"], || {
        let codes = Sample::new("codes", F8, |s| {
            let diagonal = |at: usize| if at % 32 == at / 32 % 32 { (at / 32) as u8 } else { 0 };
            let codes =
                s.given(Tensor::from_fn(&[256, 32], diagonal)?.reinterpret(F8, &[256, 32])?)?;
            let weights = s.weight(&[32, 16])?;
            // Each result is one product, which is exact in 2^-18ths. NaN becomes zero.
            s.b.cast(s.b.mul(s.b.matmul(codes, weights), 1 << 18), I32)
        });
        assert_eq!(check_on_cores(codes, 1), 1);
    });
}

#[test]
fn cores_that_fail_their_trial_are_not_used() {
    if !is_available() {
        return;
    }
    let verify =
        |words| hipwright("gfx942", words).env("HIPWRIGHT_EMULATOR_BROKEN_CORES", "1").exits(0);
    assert_holds(&verify("verify --gpu models/example.onnx").stderr, &["they give wrong sums"]);
}

/// A command on a card that passes the trial of its matrix cores, but spoils larger kernels on them.
fn on_a_subtly_broken_card(words: &str, tuning: &str, cache: &Path) -> Invocation {
    hipwright("gfx942", words)
        .env("HIPWRIGHT_EMULATOR_BROKEN_CORES", "2")
        .env("HIPWRIGHT_TUNING", tuning)
        .env("HIPWRIGHT_CACHE_DIR", cache)
}

#[test]
fn a_matrix_kernel_that_differs_from_the_plain_one_is_not_used() {
    if !is_available() {
        return;
    }
    let cache = tempfile::tempdir().unwrap();
    let verify =
        |tuning| on_a_subtly_broken_card("verify --gpu models/example.onnx", tuning, cache.path());
    verify("unchecked").refuses(1, &["differs from the reference"]);
    assert_holds(&verify("off").exits(0).stderr, &["using a slower kernel"]);
}

#[test]
fn a_saved_program_is_checked_without_a_compiler() {
    if !is_available() {
        return;
    }
    let scratch = tempfile::tempdir().unwrap();
    let path = scratch.path().join("model.hwp");
    let words = "compile tests/cases/attention_with_unusual_scales/model.onnx --arch gfx942 -o";
    hipwright("gfx942", words).env("HIPWRIGHT_TUNING", "off").arg(&path).stdout();
    for (broken, is_replaced) in [("2", true), ("0", false)] {
        let verify = hipwright_without_compiler("gfx942", "verify --gpu").arg(&path);
        let verify = verify.env("HIPWRIGHT_EMULATOR_BROKEN_CORES", broken);
        let verify =
            verify.env("HIPWRIGHT_TUNING", "quick").env("HIPWRIGHT_CACHE_DIR", scratch.path());
        assert_eq!(verify.exits(0).stderr.contains("using a slower kernel"), is_replaced);
    }
}

#[test]
fn a_pinned_kernel_is_checked_once_for_each_cache() {
    if !is_available() {
        return;
    }
    let cache = tempfile::tempdir().unwrap();
    let index = solution_index("mfma 64x64 by 32x32 chunks=8");
    let words = format!("gemm --gpu -p 64,64,1,64 -i 1 -j 0 -v 1 --solution_index {index}");
    let gemm = || on_a_subtly_broken_card(&words, "off", cache.path());
    gemm().refuses(1, &["`mfma 64x64", "gives wrong results on this GPU"]);
    gemm().env("HIPWRIGHT_EMULATOR_BROKEN_CORES", "0").exits(0);
    assert_holds(&gemm().exits(1).stdout, &["FAILED"]);
}

#[test]
fn the_device_check_reports_each_family() {
    if !is_available() {
        return;
    }
    let report = hipwright("gfx1100", "devices --check").stdout();
    assert_holds(
        &report,
        &[
            "gfx1100",
            "ok      gemm in f16: wmma ",
            "softmax",
            "sort",
            "scatter",
            "packed",
            "checks passed",
        ],
    );
}

/// The trial uses each of an architecture's instructions.
#[test]
fn the_real_compilers_take_every_instruction() {
    for name in
        ["gfx906", "gfx90a", "gfx942", "gfx1030", "gfx1100", "gfx1151", "gfx1201", "sm_80", "sm_89"]
    {
        let compiler = Compiler::new(name.parse().unwrap());
        let Some(_) = or_skip(compiler.describe()) else { continue };
        let trial = core_trial(&DeviceFacts::typical(compiler.architecture())).unwrap();
        let code = compiler.compile(&Source { name: name.into(), text: trial.source.to_string() });
        assert!(code.unwrap_or_else(|error| panic!("{error}")).image.starts_with(b"\x7fELF"));
    }
}

#[test]
fn an_architecture_that_hiprtc_does_not_know_is_refused_before_it_can_crash() {
    let Some(_) = or_skip(Compiler::new("gfx942".parse().unwrap()).describe()) else { return };
    command::hipwright("compile --gpu --test --arch gfx1999")
        .refuses(1, &["does not know gfx1999"]);
}

#[test]
fn a_temporary_folder_that_hiprtc_cannot_write_is_named() {
    let Some(_) = or_skip(Compiler::new("gfx942".parse().unwrap()).describe()) else { return };
    let cache = tempfile::tempdir().unwrap();
    command::hipwright("compile --gpu --test --arch gfx942")
        .env("HIPWRIGHT_CACHE_DIR", cache.path())
        .env("TMPDIR", cache.path().join("absent"))
        .refuses(1, &["absent", "set TMPDIR to a writable folder"]);
}

#[test]
fn the_real_hip_runtime_has_every_function() {
    let devices = command::hipwright("devices").env("HIP_VISIBLE_DEVICES", "-1");
    let listed = devices.env("CUDA_VISIBLE_DEVICES", "-1").stdout();
    let is_installed = !listed.contains("libamdhip64.so.7) was not found");
    if or_skip(is_installed.then_some(()).ok_or("HIP is not installed")).is_some() {
        assert_holds(&listed, &["HIP runtime is installed but finds no GPU"]);
    }
}

#[test]
fn a_runtime_that_the_process_has_loaded_is_found_wherever_it_lies() {
    let Some(compiler) = or_skip(Compiler::new("gfx942".parse().unwrap()).describe()) else {
        return;
    };
    let hiprtc = compiler.trim_start_matches("hipRTC (").trim_end_matches(')');
    let runtime = hiprtc.replace("libhiprtc", "libamdhip64");
    let mut devices = command::hipwright("devices");
    devices.0.env_clear();
    let listed = devices.env("LD_PRELOAD", runtime).env("HIP_VISIBLE_DEVICES", "-1");
    let listed = listed.env("CUDA_VISIBLE_DEVICES", "-1").stdout();
    assert_holds(&listed, &["HIP runtime is installed but finds no GPU"]);
}

#[test]
fn a_transformer_and_a_convolutional_network_verify_in_both_wave_sizes() {
    let Some(minilm) = or_skip(model_folder("minilm")).filter(|_| is_available()) else { return };
    for architecture in ["gfx942", "gfx1100"] {
        let verify = |flags: &str| hipwright(architecture, &format!("verify --gpu --fp16 {flags}"));
        verify("--batch 2 models/example.onnx").stdout();
        verify("--dim-param @sequence_length 9 --batch 1").arg(minilm.join("model.onnx")).stdout();
    }
}
