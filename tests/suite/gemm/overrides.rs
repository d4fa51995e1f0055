//! Override files: reading them, writing them, and obeying them.

use std::fs;
use std::path::Path;

use hipwright::autotune::solution_index;
use hipwright::gemm::{DataType, Overrides, Problem, ProblemKey};

use super::{problem, table};
use crate::command::{Invocation, assert_holds, hipwright};
use crate::emulator;

const HEADER: &str = "transA,transB,M,N,batch_count,K,alpha,beta,lda,ldb,ldc,stride_a,stride_b,stride_c,input_type,output_type,compute_type,solution_index\n";
const TENSILE: &str = "\
transA,transB,M,N,batch_count,K,alpha,beta,lda,ldb,ldc,input_type,output_type,compute_type,solution_index
T,N,1024,40,3,200,1,0.5,200,200,1024,f16_r,f16_r,f32_r,7
N,T,48,24,6,16,1,1,48,24,48,800,400,1200,s,s,s,-12
";
const CANONICAL: &str = "\
T,N,1024,40,3,200,1,0.5,200,200,1024,204800,8000,40960,f16_r,f16_r,f32_r,7
N,T,48,24,6,16,1,1,48,24,48,800,400,1200,f32_r,f32_r,f32_r,-12
";

fn with_file(contents: impl AsRef<[u8]>, test: impl FnOnce(&Path)) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("rows.csv");
    fs::write(&path, contents).unwrap();
    test(&path);
}

#[track_caller]
fn shows(contents: impl AsRef<[u8]>, rows: &str) {
    with_file(contents, |path| {
        assert_eq!(hipwright("tune --show").arg(path).stdout(), [HEADER, rows].concat())
    });
}

#[test]
fn both_of_tensile_s_forms_show_as_one() {
    shows(TENSILE, CANONICAL);
    shows([HEADER, CANONICAL].concat(), CANONICAL);
    shows("", "");
}

#[test]
fn files_from_spreadsheets_and_by_hand_read_the_same() {
    let utf16 = "\u{feff}"
        .encode_utf16()
        .chain(TENSILE.replace(',', "\t").encode_utf16().collect::<Vec<_>>());
    shows(Vec::from_iter(utf16.flat_map(u16::to_le_bytes)), CANONICAL);
    let each_line = |edit: &dyn Fn(&str) -> String| {
        String::from_iter(TENSILE.lines().map(|it| edit(it) + "\n"))
    };
    for text in [
        format!("\u{feff}{}", TENSILE.replace('\n', "\r\n")),
        TENSILE.replace('\n', "\r"),
        TENSILE.replace("batch_count", "batches"),
        format!(
            "sep=;\nTuned in May;;;\n;;;\n{}",
            TENSILE.replace(',', ";").replace("0.5", "0,5").replace("1024", "1 024")
        ),
        TENSILE.replace("1024", "\"1,024\"").replace(",40,", ",40.0,"),
        each_line(&|line| format!(",\"{}\",,,", line.replace(',', "\",\""))),
        each_line(&|line| {
            format!(
                "# a note, with a comma\n\n  {}  # why",
                line.to_lowercase().replace(',', " , ")
            )
        }),
        TENSILE.to_uppercase().replace(',', "  "),
    ] {
        shows(text, CANONICAL);
    }
    let reordered =
        "note,K,M,N,transB,transA,input_type,solution_index\nhot,16,48,24,T,N,f64_r,9\n";
    shows(reordered, "N,T,48,24,1,16,1,0,48,24,48,1,1,1,f64_r,f64_r,f64_r,9\n");
}

#[test]
fn a_row_that_cannot_be_read_is_an_error_with_its_line_and_value() {
    for (from, to, parts) in [
        ("f16_r,f16_r", "f16_r,f61_r", &["line 2", "output_type is `f61_r`"][..]),
        (",40,", ",4o,", &["line 2", "N is `4o`"]),
        (",40,", ",-40,", &["line 2", "N is `-40`"]),
        (",40,", ",1.040,", &["line 2", "N is `1.040`"]),
        ("N,T,", "N,X,", &["line 3", "transB is `X`"]),
        ("-12", "1.07374E+09", &["line 3", "`1.07374E+09`", "in digits"]),
        (",s,s,s", ",s,s", &["line 3", "has 17 of"]),
        ("N,T,48,", "N\nT,48,", &["line 3", "`N`"]),
    ] {
        with_file(TENSILE.replace(from, to), |path| {
            let printed = hipwright("tune --show").arg(path).exits(1);
            assert_holds(&printed.stderr, &[parts, &["rows.csv"]].concat());
            assert_eq!(printed.stdout, "");
        });
    }
    hipwright("tune --show models/example.onnx").refuses(1, &["example.onnx: line"]);
}

#[test]
fn hipblaslt_s_rows_apply_whatever_the_layout() {
    let text = "Git Version: 7d9fb683\n    \
        transA,transB,grouped_gemm,batch_count,m,n,k,alpha,lda,stride_a,beta,ldb,stride_b,ldc,stride_c,a_type,b_type,c_type,d_type,compute_type,us,solution_index,gcnArchName,CUs\n    \
        N,N,0,1,64,32,16,1,64,1024,0,16,512,64,2048,f8_r,bf8_r,f16_r,f16_r,f32_r,9.5,56537,gfx942:sramecc+:xnack-,304\n";
    let canonical = "N,N,64,32,1,16,1,0,64,16,64,1,1,1,f8_r/bf8_r,f16_r,f32_r,56537\n";
    shows(text, canonical);
    shows(canonical, canonical);
    let spaced = problem(
        "-p 64,32,1,16 --a-type Float8 --b-type BFloat8 --d-type Half --high-precision-accumulate --a-strides 1,80",
    );
    let pin =
        |text| Overrides::parse("file", text).unwrap().pin(&ProblemKey::try_from(&spaced).unwrap());
    assert_eq!((pin(text).unwrap().origin.as_str(), pin(canonical)), ("file: line 3", None));
}

const PROFILE: &str = "\
- { rocblas_function: \"rocblas_sgemm\", atomics_mode: atomics_allowed, transA: 'N', transB: 'T', M: 12, N: 8, K: 20, alpha: 1, lda: 12, ldb: 8, beta: 0, ldc: 12, call_count: 4 }
- { rocblas_function: \"rocblas_sgemv\", transA: 'N', M: 12, N: 8, lda: 12 }
- rocblas_function: rocblas_gemm_strided_batched_ex
  <<: {}
  a_type: f16_r
  b_type: f16_r
  c_type: f16_r
  compute_type: f32_r
  transA: T
  transB: N
  M: 16
  N: 4
  K: 8
  stride_a: 200
  batch_count: 2
- { rocblas_function: \"rocblas_sgemm\", transA: 'N', transB: 'T', M: 12, N: 8, K: 20, lda: 12, ldb: 8, ldc: 12 }
";

#[test]
fn a_profile_log_is_tuned_once_for_each_gemm() {
    let index = solution_index("cpu");
    let rows = format!(
        "{HEADER}N,T,12,8,1,20,1,0,12,8,12,1,1,1,f32_r,f32_r,f32_r,{index}\nT,N,16,4,2,8,1,0,8,8,16,200,32,64,f16_r,f16_r,f32_r,{index}\n"
    );
    with_file(PROFILE, |path| assert_eq!(hipwright("tune --cpu --from").arg(path).stdout(), rows));
    let refuses = |text: String, parts: &[&str]| {
        with_file(text, |it| hipwright("tune --cpu --from").arg(it).refuses(1, parts))
    };
    refuses(PROFILE.replace("M: 16", "M: many"), &["line 3", "M is `many`"]);
    refuses(PROFILE.replace("ldc: 12, call", "ldc: 3, call"), &["line 1", "overlap"]);
}

#[test]
fn keys_convert_to_and_from_problems() {
    let mut keys: Vec<_> =
        Overrides::parse("", TENSILE).unwrap().rows().iter().map(|row| row.key).collect();
    assert_eq!(
        (keys[0].beta, keys[0].high_precision_accumulate(), keys[1].high_precision_accumulate()),
        (2, true, false)
    );
    keys.push(
        ProblemKey::packed([false; 2], [3, 4, 1, 5], DataType::Float)
            .with_compute_type(DataType::XFloat32),
    );
    for key in &keys {
        assert_eq!(ProblemKey::try_from(&Problem::from(*key)).unwrap(), *key);
    }
    assert!(keys[2] < keys[1] && keys[1] < keys[0]);
    assert!(ProblemKey::try_from(&problem("-p 2,2 --batch 1,1,0,0 --bound 0,0")).is_err());
}

#[test]
fn an_applied_row_must_be_able_to_solve_its_problem() {
    let row =
        |m: usize, index: i64| format!("N,N,{m},8,1,8,1,0,{m},8,{m},f32_r,f32_r,f32_r,{index}\n");
    let run = |rows: &[String], status| {
        let mut printed = None;
        with_file(rows.concat(), |path| {
            printed = Some(
                hipwright("gemm --cpu -p 8,8,1,8 --init-beta 0 --gemm-overrides")
                    .arg(path)
                    .exits(status),
            )
        });
        printed.unwrap()
    };
    let chooser = |rows: &[String]| table(&run(rows, 0).stdout).remove(0)["chosen-by"].clone();
    assert_eq!(chooser(&[row(8, 7), row(8, solution_index("cpu")), row(9, 7)]), "override");
    assert_eq!(chooser(&[row(8, 0)]), "cost model");
    assert_holds(
        &run(&[row(9, 1), row(8, 7)], 1).stderr,
        &["line 2", "index 7 is one of AMD's", "tune --from"],
    );
    let other = solution_index("wgmma 128x128");
    assert_holds(
        &run(&[row(8, other)], 1).stderr,
        &["line 1", &other.to_string(), "`wgmma 128x128`) cannot solve"],
    );
    assert_holds(
        &run(&[row(8, solution_index("wgmma 7x7"))], 0).stderr,
        &["line 1", "retired", "tuned afresh"],
    );
}

#[test]
fn a_tuned_model_s_rows_beat_the_database() {
    if !emulator::is_available() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("rows.csv");
    let gpu = |words: &str| -> Invocation {
        let command = emulator::hipwright("gfx1030", words).words("--gpu --test");
        command.env("HIPWRIGHT_TUNING", "quick").env("HIPWRIGHT_CACHE_DIR", folder.path())
    };
    assert_holds(
        &gpu("tune --tune-budget 0").arg("-o").arg(&path).stdout(),
        &["gemm[m=4,n=3,k=5]", "by autotuner"],
    );
    let written = fs::read_to_string(&path).unwrap();
    let row = table(&written).remove(0);
    assert_eq!(
        ["M", "N", "K", "lda", "ldb", "ldc"].map(|it| row[it].as_str()),
        ["3", "4", "5", "3", "5", "3"]
    );
    assert_holds(&gpu("perf -n 1").words("--gemm-overrides").arg(&path).stdout(), &["by override"]);

    gpu("compile").stdout();
    assert_holds(&gpu("compile").stdout(), &["by tuning database"]);
    fs::write(
        &path,
        written.replace(&row["solution_index"], &solution_index("fma 32x64").to_string()),
    )
    .unwrap();
    assert_holds(
        &gpu("compile").words("--gemm-overrides").arg(&path).stdout(),
        &["[fma 32x64:", "by override"],
    );
}
