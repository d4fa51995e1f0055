//! What real compilers make of the AMD kernels.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use hipwright::exec::Executable;
use hipwright::gemm::{DataType, Problem};
use hipwright::target::gpu::compiler::{CodeObject, Compiler};
use hipwright::target::{CompileOptions, MathMode, Target};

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
    // The plain kernels, against which these are checked, would only take time.
    let command = command.env("HIPWRIGHT_TUNING", "unchecked");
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
            // A load that goes straight to shared memory is as good as one to registers.
            assert!(
                code.replace("_lds_", "_").contains(instruction),
                "{name} has no {instruction}"
            );
        }
    }
}

/// A ping-pong's products all lie between two barriers, with no access to memory among them, and
/// the wave's reads and writes of shared memory have ended before the first.
#[track_caller]
fn assert_ping_pongs(name: &str, code: &str) {
    let instructions = code.lines().filter_map(|line| line.strip_prefix('\t')?.split("//").next());
    let ordered = ["s_barrier", "s_setprio", "v_mfma", "ds_", "global_", "buffer_", "scratch_"];
    let mut outline: Vec<_> = instructions
        .filter_map(|it| match it.starts_with("s_waitcnt") {
            true => it.contains("lgkmcnt(0)").then_some("wait"),
            false => ordered.into_iter().find(|kind| it.starts_with(kind)),
        })
        .collect();
    // Older compilers repeat the wait among the products.
    outline.dedup_by(|next, last| {
        next == last || (*next == "wait" && ["s_setprio", "v_mfma"].contains(last))
    });
    let outline = outline.join(" ");
    let turns = outline.matches("wait s_barrier s_setprio v_mfma s_setprio s_barrier").count();
    assert!(turns > 0 && turns == outline.matches("v_mfma").count(), "{name}: {outline}");
}

fn has_tools() -> bool {
    let disassembler = Command::new(DISASSEMBLER).arg("--version").output();
    or_skip(disassembler.map_err(|cause| format!("{DISASSEMBLER}: {cause}"))).is_some()
        && or_skip(Compiler::new("gfx942".parse().unwrap()).describe()).is_some()
}

/// `products` are the instructions for f16, int8 and, if there is one, fp8.
fn check(architecture: &str, products: &[&str], loads: [&str; 2]) {
    let Some(minilm) = or_skip(model_folder("minilm")).filter(|_| has_tools()) else { return };
    let Some(resnet) = or_skip(model_folder("resnet50")) else { return };

    let flags = "--fp16 --batch 8 --dim-param @sequence_length 256";
    let kernels = compile(architecture, flags, &minilm.join("model.onnx"));
    assert_uses(&kernels, "core_contraction", &[products[0], loads[0], loads[1]]);
    if !products[0].starts_with("v_dot") {
        assert_uses(&kernels, "core_attention", &[products[0], loads[0], loads[1]]);
    }
    let kernels = compile(architecture, "--fp16 --batch 8", &resnet.join("model.onnx"));
    assert_uses(&kernels, "core_contraction", &[products[0], loads[0], loads[1]]);
    let ping_pongs = kernels.iter().filter(|(_, code)| code.contains("s_setprio"));
    let count = ping_pongs.inspect(|(name, code)| assert_ping_pongs(name, code)).count();
    assert_eq!(count > 0, products[0].starts_with("v_mfma"));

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
fn gfx942_has_direct_loads_and_xf32() {
    if !has_tools() {
        return;
    }
    let product = |data_type, truncates_f32, solution: &'static str| {
        let folder = tempfile::tempdir().unwrap();
        let options = CompileOptions {
            arch: Some("gfx942".into()),
            math: MathMode { truncates_f32, ..MathMode::default() },
            kernel_filter: Some(Arc::new(move |names| names.retain(|it| it.ends_with(solution)))),
            dump_kernels: Some(folder.path().into()),
            ..CompileOptions::default()
        };
        let program = Problem::gemm([true, false], [300, 200, 1, 1000], data_type).program();
        Executable::compile(&program.unwrap(), Target::Gpu, &options).unwrap();
        disassemble(folder.path()).remove(0)
    };
    let (name, code) = product(DataType::Half, false, "direct");
    assert_ping_pongs(&name, &code);
    assert!(code.contains("global_load_lds_dword") && !code.contains("ds_write"));
    assert_holds(&product(DataType::Float, true, "ping-pong").1, &["v_mfma_f32_16x16x8_xf32"]);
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
