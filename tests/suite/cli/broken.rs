//! The models of `tests/broken`: each is refused at once, with its cause and its place.
#![cfg(unix)]

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::command::Invocation;
use crate::emulator;
use crate::support::{data_folder, or_skip};

/// Runs the cases whose names start with `prefix`, each with the command that `run` gives.
fn refused(prefix: &str, run: impl Fn() -> Invocation) {
    let Some(root) = or_skip(data_folder("HIPWRIGHT_BROKEN_CASES", ".tools/broken")) else {
        return;
    };
    let is_named = |folder: &Path, start: &str| {
        folder.file_name().unwrap().to_str().unwrap().starts_with(start)
    };
    let folders = fs::read_dir(root).unwrap().map(|entry| entry.unwrap().path());
    let folders: Vec<_> = folders.filter(|folder| is_named(folder, prefix)).collect();
    assert!(!folders.is_empty());
    for folder in folders {
        let message = fs::read_to_string(folder.join("message.txt")).unwrap();
        let mut run = run().arg(folder.join("model.onnx"));
        if is_named(&folder, "index") {
            run = run.arg("--inputs").arg(&folder);
        }
        run.refuses(1, &Vec::from_iter(message.lines()));
    }
}

#[test]
fn within_four_gib_and_a_second_of_cpu_time() {
    for target in ["--cpu", "--ref"] {
        refused("", || {
            Invocation(Command::new("sh"))
                .arg("-c")
                .arg(r#"ulimit -v 4194304 && ulimit -t 1 && exec "$0" "$@""#)
                .arg(env!("CARGO_BIN_EXE_hipwright"))
                .words("run")
                .arg(target)
        });
    }
}

#[test]
fn indices_on_an_emulated_gpu() {
    if emulator::is_available() {
        refused("index", || emulator::hipwright("gfx942", "run --gpu"));
    }
}
