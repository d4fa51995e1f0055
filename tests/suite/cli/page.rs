//! `perf --report`, whose page is opened in Chromium.

use std::fs;
use std::path::Path;
use std::process::Command;

use hipwright::onnx::proto::{
    DimensionProto, GraphProto, NodeProto, OperatorSetIdProto, ValueInfoProto,
};

use crate::command::{assert_holds, hipwright};
use crate::support::or_skip;

const NAME: &str = "</script><b id=injected>{{script}}";

/// Sorts the table and chooses the product's dot, as a reader would.
const READER: &str = r##"<script>
    [...document.querySelectorAll("th button")].find((it) => it.textContent === "#").click();
    document.querySelector("circle").dispatchEvent(new MouseEvent("click", { bubbles: true }));
</script>"##;

/// Two steps: the square of a matrix, under an awkward name, and its softmax.
fn write_model(path: &Path) {
    let node = |name: &str, op_type: &str, input: &[&str], output: &str| NodeProto {
        name: name.into(),
        op_type: op_type.into(),
        input: input.iter().map(|&it| it.into()).collect(),
        output: vec![output.into()],
        ..Default::default()
    };
    let side = DimensionProto { dim_value: Some(64), ..Default::default() };
    let graph = GraphProto {
        input: vec![ValueInfoProto::tensor("x", 1, Some(vec![side; 2]))],
        node: vec![node(NAME, "MatMul", &["x", "x"], "a"), node(NAME, "Softmax", &["a"], "y")],
        output: vec![ValueInfoProto::named("y")],
        ..Default::default()
    };
    fs::write(
        path,
        graph.into_model(vec![OperatorSetIdProto { domain: String::new(), version: 21 }]),
    )
    .unwrap();
}

/// The document once its scripts have run.
fn open(page: &Path, profile: &Path) -> Result<String, String> {
    let mut browser = Command::new("chromium");
    browser.args([
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        "--disable-quic",
        "--disable-sync",
    ]);
    browser.args(["--disable-background-networking", "--disable-component-update", "--dump-dom"]);
    if Command::new("id").arg("-u").output().is_ok_and(|id| id.stdout == b"0\n") {
        // It does not start as root otherwise.
        browser.arg("--no-sandbox");
    }
    let output = browser.arg(format!("--user-data-dir={}", profile.display())).arg(page).output();
    let output = output.map_err(|cause| format!("chromium does not start: {cause}"))?;
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

#[test]
fn the_page_draws_every_step_of_the_json_and_keeps_names_as_text() {
    let scratch = tempfile::tempdir().unwrap();
    let [model, json, page] = ["m.onnx", "r.json", "r.html"].map(|name| scratch.path().join(name));
    write_model(&model);
    let perf = || hipwright("perf --cpu -n 2").arg(&model).arg("--report");
    perf().arg("r.txt").refuses(2, &[".json or .html"]);
    perf().arg(&json).stdout();
    let report: serde_json::Value = serde_json::from_slice(&fs::read(json).unwrap()).unwrap();
    let steps = report["steps"].as_array().unwrap();
    assert!(steps[0]["flops"].as_u64().unwrap() >= 2 * 64 * 64 * 64);
    assert!(report["roof"]["bytes_per_second"].as_f64().unwrap() > 0.0);

    perf().arg(&page).stdout();
    fs::write(&page, fs::read_to_string(&page).unwrap() + READER).unwrap();
    let Some(document) = or_skip(open(&page, &scratch.path().join("profile"))) else { return };
    let drawn = document.split_once("<script id=\"data\"").expect("the page loads").0;
    let count = |part: &str| drawn.matches(part).count();
    let with_arithmetic = steps.iter().filter(|step| step["flops"] != 0).count();
    assert_eq!(
        [count("<rect"), count("<tr data-step"), count("<circle")],
        [steps.len(), steps.len(), with_arithmetic]
    );
    assert_eq!([count("<polyline"), count("class=\"chosen\""), count("NaN")], [1, 3, 0]);
    assert_holds(drawn, &["<th aria-sort=\"other\"><button>#"]);
    assert_holds(drawn.split_once("<pre id=\"detail\"").unwrap().1, &["&lt;/script&gt;&lt;b id="]);
    assert!(!document.contains("<b id"), "a node's name became markup");
}
