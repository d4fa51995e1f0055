//! What real compilers make of the AMD kernels.

use std::fs;
use std::path::Path;
use std::process::Command;

use hipwright::target::gpu::compiler::{CodeObject, Compiler};

use crate::command::{self, Invocation, assert_holds};
use crate::emulator;
use crate::support::{model_folder, or_skip, repository};

const DISASSEMBLER: &str = "llvm-objdump-22";
const CDNA_LOADS: [&str; 2] = ["global_load_dwordx4", "ds_read_b128"];
const RDNA_LOADS: [&str; 2] = ["global_load_b128", "ds_load_b128"];

/// The disassembly of each kernel in a folder, with its file's name.
fn disassemble(folder: &Path) -> Vec<(String, String)> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let objects = paths.filter(|path| path.extension().is_some_and(|it| it == "hsaco"));
    let disassemble = |path: std::path::PathBuf| {
        let log = fs::read_to_string(path.with_extension("log")).unwrap();
        assert_holds(&log, &["VGPRs Spill: "]);
        let notes = CodeObject { image: Vec::new(), log };
        assert_eq!(notes.slow_code_notes().next(), None, "{}", path.display());
        let code = Invocation(Command::new(DISASSEMBLER)).arg("-d").arg(&path).stdout();
        (path.file_name().unwrap().to_string_lossy().into_owned(), code)
    };
    objects.map(disassemble).collect()
}

/// Compiles a model with default solutions. None may spill, and a compile itself refuses one that
/// takes more LDS than the card has.
fn compile(architecture: &str, flags: &str, model: &Path) -> Vec<(String, String)> {
    let (kernels, words) =
        (tempfile::tempdir().unwrap(), format!("compile --gpu --arch {architecture} {flags}"));
    let command = match architecture {
        // No hipRTC that a registry serves knows it.
        "gfx950" => emulator::hipwright(architecture, &words)
            .env("HIPWRIGHT_EMULATOR_COMPILER", repository("tests/emulator/clang"))
            .env("HIPWRIGHT_CACHE_DIR", kernels.path()),
        _ => command::hipwright(&words),
    };
    command.arg("--dump-kernels").arg(kernels.path()).arg(model).stdout();
    disassemble(kernels.path())
}

/// Each kernel of this family, of which there must be some, holds the instructions.
#[track_caller]
fn assert_uses(kernels: &[(String, String)], family: &str, instructions: &[&str]) {
    let members: Vec<_> = kernels.iter().filter(|(name, _)| name.starts_with(family)).collect();
    assert!(!members.is_empty(), "there is no {family}");
    for (name, code) in members {
        for instruction in instructions {
            assert!(code.contains(instruction), "{name} has no {instruction}");
        }
    }
}

/// `products` are the instructions for f16, int8 and, if there is one, fp8.
fn check(architecture: &str, products: &[&str], loads: [&str; 2]) {
    let disassembler = Command::new(DISASSEMBLER).arg("--version").output();
    let Some(_) = or_skip(disassembler.map_err(|cause| format!("{DISASSEMBLER}: {cause}"))) else {
        return;
    };
    let Some(_) = or_skip(Compiler::new("gfx942".parse().unwrap()).describe()) else { return };
    let Some(minilm) = or_skip(model_folder("minilm")) else { return };
    let Some(resnet) = or_skip(model_folder("resnet50")) else { return };

    let flags = "--fp16 --batch 8 --dim-param @sequence_length 256";
    let kernels = compile(architecture, flags, &minilm.join("model.onnx"));
    assert_uses(&kernels, "core_contraction", &[products[0], loads[0], loads[1]]);
    if !products[0].starts_with("v_dot") {
        assert_uses(&kernels, "core_attention", &[products[0], loads[0], loads[1]]);
    }
    let kernels = compile(architecture, "--fp16 --batch 8", &resnet.join("model.onnx"));
    assert_uses(&kernels, "core_contraction", &[products[0], loads[0], loads[1]]);

    for (flag, product) in ["--int8", "--fp8"].into_iter().zip(&products[1..]) {
        let flags = format!("{flag} --fp16 --batch 64");
        let kernels = compile(architecture, &flags, &repository("models/example.onnx"));
        assert!(kernels.iter().any(|(_, code)| code.contains(product)), "no {product}");
    }
}

#[test]
fn gfx906() {
    check("gfx906", &["v_dot2_f32_f16", "v_dot4_i32_i8"], CDNA_LOADS);
}

#[test]
fn gfx90a() {
    check("gfx90a", &["v_mfma_f32_16x16x16f16", "v_mfma_i32_16x16x16i8"], CDNA_LOADS);
}

#[test]
fn gfx942() {
    let products =
        ["v_mfma_f32_16x16x16_f16", "v_mfma_i32_16x16x32_i8", "v_mfma_f32_16x16x32_fp8_fp8"];
    check("gfx942", &products, CDNA_LOADS);
}

#[test]
fn gfx950() {
    let products =
        ["v_mfma_f32_16x16x32_f16", "v_mfma_i32_16x16x64_i8", "v_mfma_f32_16x16x32_fp8_fp8"];
    if emulator::is_available() {
        check("gfx950", &products, CDNA_LOADS);
    }
}

#[test]
fn gfx1030() {
    check("gfx1030", &["v_dot2", "v_dot4"], CDNA_LOADS);
}

#[test]
fn gfx1100() {
    check("gfx1100", &["v_wmma_f32_16x16x16_f16", "v_wmma_i32_16x16x16_iu8"], RDNA_LOADS);
}

#[test]
fn gfx1201() {
    let products =
        ["v_wmma_f32_16x16x16_f16", "v_wmma_i32_16x16x16_iu8", "v_wmma_f32_16x16x16_fp8_fp8"];
    check("gfx1201", &products, RDNA_LOADS);
}
