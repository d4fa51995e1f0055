//! `read` and `params`, sizes, and wrong usage.

use std::process::Stdio;

use crate::command::{assert_holds, hipwright};

fn image_parameter(flags: &str) -> String {
    hipwright(&format!("params models/example.onnx {flags}")).stdout()
}

#[test]
fn sizes_stay_symbolic_until_a_flag_binds_them() {
    assert_holds(&image_parameter(""), &["image: float_type, {batch, 3, 64, 64}"]);
    for flags in [
        "--batch 5",
        "--dim-param @batch 5",
        "--input-dim @image 5 3 64 64 --batch 2",
        "--dyn-input-dim @image [{min:5,max:5},3,64,64]",
    ] {
        assert_eq!(
            image_parameter(flags),
            "image: float_type, {5, 3, 64, 64}, {12288, 4096, 64, 1}\n"
        );
    }
}

#[test]
fn one_list_flag_takes_several_names() {
    let model = "params tests/cases/cache_grows_from_empty/model.onnx";
    let listing = hipwright(model).stdout();
    let fixed = listing.lines().map(|line| {
        let (name, ty) = line.split_once(": ").unwrap();
        let dims = ty.split(['{', '}']).nth(1).unwrap().split(", ");
        let dims = dims.map(|dim| dim.parse().unwrap_or(7).to_string());
        format!("@{name} {}", dims.collect::<Vec<_>>().join(" "))
    });
    let flags = fixed.collect::<Vec<_>>().join(" ");
    assert_eq!(flags.matches('@').count(), 2);
    let by_name = hipwright(&format!("{model} --input-dim {flags}")).stdout();
    assert_eq!(by_name, hipwright(&format!("{model} --batch 7")).stdout());
    assert_ne!(by_name, listing);
}

#[test]
fn a_size_with_a_range_runs_at_the_batch_size_or_its_first_optimum() {
    let run = "run models/example.onnx --cpu --default-dyn-dim {min:2,max:8,optimals:[4]}";
    assert_holds(&hipwright(run).stdout(), &["[4, 10]"]);
    assert_holds(&hipwright(&format!("{run} --batch 3")).stdout(), &["[3, 10]"]);
}

#[test]
fn a_size_outside_its_range_is_refused() {
    for range in [
        "--default-dyn-dim {min:2,max:8}",
        "--dim-param @batch {min:2,max:8}",
        "--dyn-input-dim @image [{min:2,max:8},3,64,64]",
    ] {
        let run = |flags| hipwright(&format!("run models/example.onnx --cpu {range} {flags}"));
        assert_holds(&run("").stdout(), &["[2, 10]"]);
        assert_holds(&run("--batch 8").stdout(), &["[8, 10]"]);
        run("--batch 9").refuses(1, &["`image`", "length 9", "2 to 8"]);
        run("--batch 1").refuses(1, &["`image`", "length 1", "2 to 8"]);
    }
}

#[test]
fn wrong_usage_exits_with_two_and_says_what_to_write() {
    for (flags, message) in [
        ("--input-dim image 1", "starts with @"),
        ("--input-dim @image one", "`one` is not a size"),
        ("--dim-param @batch {min:3,max:2}", "min 3 exceeds max 2"),
        ("--dim-param @batch {least:3}", "a range such as"),
        ("--cpu --ref", "cannot be used with"),
        ("--threads 0", "--threads"),
        ("--trim 100000", "leaves none"),
        ("--fill1 picture", "its inputs are [\"image\"]"),
        ("--input image", "NAME=FILE"),
        ("--tf", "tf2onnx"),
    ] {
        hipwright(&format!("run models/example.onnx {flags}")).refuses(2, &[message]);
    }
    hipwright("").refuses(2, &["Usage"]);
}

#[test]
fn a_bad_model_exits_with_one_and_names_the_file() {
    hipwright("read absent.onnx").refuses(1, &["absent.onnx"]);
    hipwright("read Cargo.toml").refuses(1, &["Cargo.toml", "ONNX"]);
    hipwright("read models").refuses(1, &["models"]);
}

#[test]
fn trimming_keeps_a_window_of_instructions() {
    let lines = |flags: &str| {
        let text = hipwright(&format!("read models/example.onnx --batch 1 {flags}")).stdout();
        text.lines().filter(|line| line.contains(" = ")).map(String::from).collect::<Vec<_>>()
    };
    let whole = lines("");
    assert_eq!(lines("--trim 3"), whole[..whole.len() - 3]);
    let last = lines("--trim-size 1");
    assert!(last.len() <= 3 && last[0].contains("@param"), "{last:?}");
    hipwright("run models/example.onnx --cpu --trim 2 --trim-size 5").stdout();
}

#[test]
fn programs_print_as_json_and_as_graphs() {
    let json = hipwright("read --test --json").stdout();
    let json: serde_json::Value = serde_json::from_str(&json).unwrap();
    assert_eq!(json["main"]["instructions"][2]["op"], "dot");
    assert_eq!(json["main"]["instructions"][2]["types"][0]["shape"], serde_json::json!([4, 3]));
    let graph = hipwright("read --test --graphviz --brief").stdout();
    assert_holds(&graph, &["n2 [label=\"dot\"]", "n0 -> n2", "n1 -> n2", "n2 -> output0"]);
    assert_holds(&hipwright("read models/example.onnx --debug-symbols").stdout(), &["# conv2"]);
}

#[test]
fn the_operator_list_has_a_name_on_each_line() {
    assert!(hipwright("onnx --list").stdout().lines().any(|line| line == "Conv"));
}

#[test]
fn a_closed_pipe_changes_no_exit_status() {
    for (words, status) in [("read models/example.onnx", 0), ("test --ref docs", 1)] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut invocation = hipwright(words);
        invocation.0.stdout(Stdio::from(writer));
        assert!(!invocation.exits(status).stderr.contains("pipe"));
    }
}
