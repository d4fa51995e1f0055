//! `time` and `perf`. Only the form of a report is checked here, never a speed.

use crate::command::{assert_holds, hipwright};

/// The text with each number replaced by `N`.
fn form(text: &str) -> String {
    let pieces = text.split(|letter: char| letter.is_ascii_digit() || ".-".contains(letter));
    let mut form = pieces.collect::<Vec<_>>().join("N");
    while form.contains("NN") {
        form = form.replace("NN", "N");
    }
    form
}

#[test]
fn time_prints_one_line() {
    assert_eq!(form(&hipwright("time --test --cpu -n 3").stdout()), "Total time: Nms\n");
}

#[test]
fn perf_counts_the_batch_that_the_inputs_have() {
    let report = hipwright("perf models/example.onnx --cpu -n 1 --input-dim @image 3 3 64 64");
    assert_holds(&report.stdout(), &["Batch size: 3\n"]);
    assert_holds(&hipwright("perf --test --cpu -n 1").stdout(), &["Batch size: 1\n"]);
}

#[test]
fn perf_prints_the_report_that_scripts_expect() {
    let report = hipwright("perf models/example.onnx --cpu -n 4 --batch 2").stdout();
    let (steps, rest) = report.split_once("\nSummary:\n").unwrap();
    let (summary, totals) = rest.split_once("\n\nBatch size: 2\n").unwrap();
    let convolution = steps.lines().find(|line| line.contains("conv2")).unwrap();
    assert_holds(&form(convolution), &[": Nms, N%, N TFLOP/s, N GB/s # "]);
    assert!(summary.lines().all(|line| form(line).ends_with(": Nms / N = Nms, N%")), "{summary}");
    let expected = "Rate: N inferences/sec\n\
        Total time: Nms (Min: Nms, Max: Nms, Mean: Nms, Median: Nms)\n\
        Percentiles (N%, N%, N%): (Nms, Nms, Nms)\n\
        Total instructions time: Nms\n\
        Overhead time: Nms, Nms\n\
        Overhead: N%, N%\n";
    assert_eq!(form(totals), expected);
}

#[test]
fn the_timeline_has_each_step_in_order() {
    let scratch = tempfile::tempdir().unwrap();
    let path = scratch.path().join("trace.json");
    let report = hipwright("perf models/example.onnx --cpu -n 2 -d --trace").arg(&path).stdout();
    let trace: serde_json::Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    assert_eq!(events.len(), report.lines().filter(|line| line.contains(" GB/s")).count());
    assert!(events.len() > 1 && events.is_sorted_by_key(|event| event["ts"].as_f64()));
    assert!(
        events.iter().all(|event| report.contains(event["args"]["instruction"].as_str().unwrap()))
    );
}
