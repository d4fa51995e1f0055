//! The `gemm` command.

use std::fs;

use super::table;
use crate::command::{assert_holds, hipwright};
use crate::emulator;

#[test]
fn problems_are_checked_timed_and_written_as_csv() {
    let folder = tempfile::tempdir().unwrap();
    let results = folder.path().join("results.csv");
    let command = hipwright(
        "gemm --cpu -p 33,17,2,40 -p 8,8,1,8 --num-elements-to-validate -1 --results-file",
    );
    let rows = table(&command.arg(&results).stdout());
    assert_eq!(rows.len(), 2);
    assert_eq!(
        [&rows[0]["problem-sizes"], &rows[0]["validation"], &rows[0]["solution"]],
        ["(33,17,2,40)", "PASSED", "cpu"]
    );
    let [time, rate] = ["time-us", "gflops"].map(|name| rows[0][name].parse::<f64>().unwrap());
    assert!((time * rate * 1e3 / (2.0 * 33.0 * 17.0 * 2.0 * 40.0) - 1.0).abs() < 0.01);
    let results = table(&fs::read_to_string(results).unwrap());
    assert_eq!(
        [&results[0]["SizeL"], &results[0]["LDA"], &results[0]["cpu"]],
        ["40", "33", &rows[0]["gflops"]]
    );
    assert_eq!(table(&hipwright("gemm --ref -p 2,2,1,2").stdout())[0]["validation"], "NO_CHECK");
}

#[test]
fn bench_lines_run_as_they_are_logged() {
    let lines = [
        "./rocblas-bench -f gemm -r f32_r --transposeA T --transposeB N -m 20 -n 12 -k 30 --alpha -1.5 --lda 32 --ldb 30 --beta 1e-1 --ldc 20",
        "./rocblas-bench -f gemm_ex --transposeA N --transposeB T -m 20 -n 12 -k 30 --alpha 1 --a_type f16_r --lda 20 --b_type f16_r --ldb 12 --beta 0 --c_type f16_r --ldc 20 --d_type f16_r --ldd 24 --compute_type f32_r --algo 1 --solution_index -617 --flags 20 --atomics_not_allowed",
        "rocblas-bench -f gemm_strided_batched -r f64_c --transposeA C --transposeB T -m 20 -n 12 -k 30 --alpha 1 --alphai 2 --lda 30 --stride_a 0 --ldb 12 --stride_b 360 --beta 1 --betai -1 --ldc 20 --stride_c 300 --batch_count 3",
        "rocblas-bench -f gemm_batched_ex -m 20 -n 12 -k 30 --a_type i8_r --b_type i8_r --c_type i32_r --d_type i32_r --compute_type i32_r --batch_count 2 --beta 3 --initialization rand_int -i 1 -j 0",
        "hipblaslt-bench --api_method c -m 20 -n 12 -k 30 --lda 30 --ldb 30 --ldc 20 --ldd 20  --stride_a 0 --stride_b 0 --stride_c 0 --stride_d 0  --alpha 1.000000 --beta 1.000000 --transA T --transB N --batch_count 1 --scaleA 1 --scaleB 1 --a_type f8_r --b_type bf8_r --c_type bf16_r --d_type bf16_r --scale_type f32_r --bias_vector --bias_source d --bias_type f32_r --compute_type f32_r --algo_method index --solution_index 56073 --activation_type gelu --any_stride --rotating 0 --cold_iters 0 --iters 0",
        "hipblaslt-bench -m 20 -n 12 -k 30 --beta 2 --scaleC --scaleD --scaleAlpha_vector --activation_type relu --c_equal_d --compute_type c_f32_r",
    ];
    for line in lines {
        let continued = line.replace(" -m ", " \\\n  -m ");
        let quoted = hipwright("gemm --cpu -v 1").arg(format!("[rank 0] {continued}"));
        for command in [hipwright(&format!("gemm {line} --cpu -v")), quoted] {
            let row = table(&command.stdout()).remove(0);
            assert_eq!(
                [&row["M"], &row["N"], &row["K"], &row["validation"]],
                ["20", "12", "30", "PASSED"],
                "{line}"
            );
            assert!(row.contains_key(if line.contains("hipblaslt") {
                "hipblaslt-Gflops"
            } else {
                "rocblas-Gflops"
            }));
        }
    }
}

#[test]
fn bad_requests_are_refused_with_their_cause() {
    for (words, status, parts) in [
        ("", 2, &["-p 512,512,1,512"][..]),
        ("-m 200 --lda 100", 1, &["lda is 100", "200 rows"]),
        ("-f gemv -m 8", 1, &["`gemv` is no GEMM"]),
        ("-m 8 --transposeA X", 1, &["N, T or C"]),
        ("-m 8 -r f17_r", 2, &["`f17_r` is not a type", "Half or f16_r"]),
        ("-m 8 --type Half", 1, &["not with a bench line"]),
        ("hipblaslt-bench -m 8 --gradient", 1, &["gradients"]),
        (
            "-p 8,8,1,8 --arithmetic-unit MFMA",
            1,
            &["no solution meets", "cpu: the arithmetic unit is MFMA"],
        ),
        ("-p 8,8,1,8 --kernel-language Assembly", 1, &["no inline assembly"]),
        ("-p 2000000,2000000,1,1", 1, &["does not fit in memory"]),
    ] {
        hipwright("gemm --cpu").words(words).refuses(status, parts);
    }
}

#[test]
fn a_config_file_gives_options_that_flags_beat() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("client.ini");
    let run = |text: &str, words: &str| {
        fs::write(&path, text).unwrap();
        hipwright("gemm --cpu --config-file").arg(&path).words(words)
    };
    let text = "\u{feff}# windows\r\nlibrary-file=C:\\t\\library.yaml\r\n[problem]\r\nproblem-size = 4,1,1,3\r\n\
                problem-size=5,2,1,3 # larger\r\na-strides=1,1\r\na-zero-pads=0,3,1,1;\r\ntype=Half\r\n\
                high-precision-accumulate=True\r\nnum-elements-to-validate=-1\r\n";
    let cells = |words: &str| {
        let rows = table(&run(text, words).stdout());
        Vec::from_iter(rows.iter().map(|it| {
            [&it["problem-sizes"], &it["mem-write-bytes"], &it["validation"]]
                .map(String::clone)
                .join(" ")
        }))
    };
    assert_eq!(cells(""), ["(4,1,1,3) 8 PASSED", "(5,2,1,3) 20 PASSED"]);
    assert_eq!(cells("-p 6,1,1,3 --type Double"), ["(6,1,1,3) 48 PASSED"]);
    run("problem-sise=4,4,1,4", "").refuses(1, &["client.ini", "`problem-sise` is not an option"]);
    run("type=Half\n4,4,1,4\n", "").refuses(1, &["line 2", "`4,4,1,4`"]);
}

#[test]
fn a_contraction_is_compared_with_its_convolution() {
    let command = |pads: &str| {
        hipwright(
            "gemm --cpu -p 6,4,2,3,5 --problem-identifier Contraction_lm_Alimk_Blmjk_Cijk_Dijk",
        )
        .words("--a-strides 1,1,6,30 --b-strides 1,3,15,0 --convolution-vs-contraction true")
        .words("--convolution-problem 6,1,1,3,1,1,1,1,1,1,1,1,1,0,0,1,0,0 --a-zero-pads")
        .arg(pads)
    };
    assert_eq!(table(&command("0,3,1,1").stdout())[0]["validation"], "PASSED");
    let printed = command("0,3,2,0").exits(1);
    assert_eq!(table(&printed.stdout)[0]["validation"], "FAILED_CONV");
    assert_holds(&printed.stderr, &["is not the convolution"]);
}

#[test]
fn several_solutions_are_each_checked() {
    if emulator::is_available() {
        let command = emulator::hipwright(
            "gfx942",
            "gemm --gpu -r f16_r -m 40 -n 24 -k 64 --requested_solution 3 -v 1 -i 2 -j 0",
        );
        let rows = table(&command.stdout());
        let mut ranks: Vec<_> = rows
            .iter()
            .map(|row| format!("{} {}", row["cost-model-rank"], row["validation"]))
            .collect();
        ranks.sort();
        assert_eq!(ranks, ["0 PASSED", "1 PASSED", "2 PASSED"]);
    }
}
