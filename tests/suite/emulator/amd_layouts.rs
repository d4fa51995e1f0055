//! The emulator's matrix instructions against the tables of AMD's matrix instruction calculator.

use std::fs;

use hipwright::DType::{self, BF16, F8, F16, F32, I8, I32};
use hipwright::target::gpu::driver::Launch;
use hipwright::tensor::Scalar;

use super::{load, on_each, run_in_place};
use crate::support::{data_folder, or_skip};

const OPERAND_BYTES: usize = 32;

/// An architecture, a table, the builtin that it describes, and the operands' type.
const INSTRUCTIONS: &[(&str, &str, &str, DType)] = &[
    ("gfx90a", "cdna2/v_mfma_f32_16x16x16f16", "mfma_f32_16x16x16f16", F16),
    ("gfx90a", "cdna2/v_mfma_f32_16x16x16bf16_1k", "mfma_f32_16x16x16bf16_1k", BF16),
    ("gfx90a", "cdna2/v_mfma_f32_16x16x4f32", "mfma_f32_16x16x4f32", F32),
    ("gfx90a", "cdna2/v_mfma_i32_16x16x16i8", "mfma_i32_16x16x16i8", I8),
    ("gfx942", "cdna3/v_mfma_f32_16x16x16_f16", "mfma_f32_16x16x16f16", F16),
    ("gfx942", "cdna3/v_mfma_f32_16x16x16_bf16", "mfma_f32_16x16x16bf16_1k", BF16),
    ("gfx942", "cdna3/v_mfma_f32_16x16x4_f32", "mfma_f32_16x16x4f32", F32),
    ("gfx942", "cdna3/v_mfma_f32_16x16x8_xf32", "mfma_f32_16x16x8_xf32", F32),
    ("gfx942", "cdna3/v_mfma_i32_16x16x32_i8", "mfma_i32_16x16x32_i8", I8),
    ("gfx942", "cdna3/v_mfma_f32_16x16x32_fp8_fp8", "mfma_f32_16x16x32_fp8_fp8", F8),
    ("gfx1100", "rdna3/v_wmma_f32_16x16x16_f16", "wmma_f32_16x16x16_f16_w32", F16),
    ("gfx1100", "rdna3/v_wmma_f32_16x16x16_bf16", "wmma_f32_16x16x16_bf16_w32", BF16),
    ("gfx1100", "rdna3/v_wmma_i32_16x16x16_iu8", "wmma_i32_16x16x16_iu8_w32", I8),
    ("gfx1201", "rdna4/v_wmma_f32_16x16x16_f16", "wmma_f32_16x16x16_f16_w32_gfx12", F16),
    ("gfx1201", "rdna4/v_wmma_f32_16x16x16_bf16", "wmma_f32_16x16x16_bf16_w32_gfx12", BF16),
    ("gfx1201", "rdna4/v_wmma_i32_16x16x16_iu8", "wmma_i32_16x16x16_iu8_w32_gfx12", I8),
    ("gfx1201", "rdna4/v_wmma_f32_16x16x16_fp8_fp8", "wmma_f32_16x16x16_fp8_fp8_w32_gfx12", F8),
];

/// Lays A, B and C out as the table says, and requires D where it says.
fn check(table: &str, builtin: &str, dtype: DType) {
    let operands = if builtin.contains("iu8") { "true, a, true, b, d, false" } else { "a, b, d" };
    let call = format!("#define CALL __builtin_amdgcn_{builtin}({operands})\n");
    let (device, module) = load(&(call + include_str!("amd_layouts.hip")));
    let lanes = device.facts().wave_size;

    let mut rng = fastrand::Rng::with_seed(0);
    let [a, b, c] = [(); 3]
        .map(|()| ndarray::Array2::from_shape_simple_fn((32, 32), || f64::from(rng.i8(-9..9))));
    let entries: Vec<_> = (table.lines().skip(1))
        .map(|line| {
            let (matrix, numbers) = line.split_once(',').unwrap();
            let numbers: Vec<usize> =
                numbers.split(',').map(|it| it.trim().parse().unwrap()).collect();
            let [row, column, lane, register, bit, _] = numbers[..] else { panic!("{line}") };
            let operand = "ABD".find(matrix).unwrap();
            (operand, [row, column], (3 * lane + operand) * OPERAND_BYTES + 4 * register + bit / 8)
        })
        .collect();
    let depth =
        entries.iter().filter(|entry| entry.0 == 0).map(|entry| entry.1[1] + 1).max().unwrap();
    let product = a.slice(ndarray::s![.., ..depth]).dot(&b.slice(ndarray::s![..depth, ..]));

    let registers = |d: &ndarray::Array2<f64>| {
        let mut words = vec![0u32; 3 * lanes * OPERAND_BYTES / 4];
        for &(operand, at, byte) in &entries {
            let dtype = [dtype, dtype, if dtype == I8 { I32 } else { F32 }][operand];
            // CDNA 3 reads the bits of an fp8 number as half of it.
            let factor = if dtype == F8 && builtin.starts_with("mfma") { 2.0 } else { 1.0 };
            let value = Scalar::from_f64(dtype, factor * [&a, &b, d][operand][at]);
            bytemuck::cast_slice_mut(&mut words)[byte..][..dtype.size()]
                .copy_from_slice(value.bytes());
        }
        words
    };
    let launch = Launch::new(1, lanes as u32);
    let found =
        run_in_place(&device, &module.function("multiply").unwrap(), launch, &registers(&c));
    assert_eq!(found.unwrap(), registers(&(&c + product)), "{builtin}");
}

#[test]
#[ignore = "needs AMD's tables, which no registry serves: see docs/emulator.md"]
fn lanes_hold_what_amds_tables_say() {
    let folder = data_folder("HIPWRIGHT_AMD_LAYOUTS", ".tools/amd-matrix-layouts");
    let Some(folder) =
        or_skip(folder.map_err(|_| "HIPWRIGHT_AMD_LAYOUTS names no folder of AMD's tables"))
    else {
        return;
    };
    on_each(&["gfx90a", "gfx942", "gfx1100", "gfx1201"], || {
        let emulated = std::env::var("HIPWRIGHT_EMULATOR_ARCH").unwrap();
        for &(_, table, builtin, dtype) in INSTRUCTIONS.iter().filter(|it| it.0 == emulated) {
            check(
                &fs::read_to_string(folder.join(format!("{table}.csv"))).unwrap(),
                builtin,
                dtype,
            );
        }
    });
}
