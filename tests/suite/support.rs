//! What the suites share: paths, and the rule for checks that this machine cannot run.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::{env, fmt, fs, io, thread};

/// A path below the repository's root.
pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// The files in and below a folder, which need not exist.
pub fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

/// Passes on something that a test needs. If it is absent, says that the test is skipped and why;
/// with `HIPWRIGHT_REQUIRE_ALL=1`, fails instead.
pub fn or_skip<T>(needed: Result<T, impl fmt::Display>) -> Option<T> {
    let reason = match needed {
        Ok(found) => return Some(found),
        Err(reason) => reason.to_string().replace('\n', ";"),
    };
    let required = env::var_os("HIPWRIGHT_REQUIRE_ALL").is_some_and(|value| value == "1");
    assert!(!required, "HIPWRIGHT_REQUIRE_ALL forbids skipping: {reason}");
    announce_skip(&reason);
    None
}

/// Writes past the test harness, which would hide the output of a test that passes.
fn announce_skip(reason: &str) {
    let line = format!("SKIPPED {}: {reason}\n", thread::current().name().unwrap_or("a test"));
    io::stderr().write_all(line.as_bytes()).expect("stderr is open");
}

/// The folder that `variable` names, or else `default` below the repository, if it exists.
pub fn data_folder(variable: &str, default: &str) -> Result<PathBuf, String> {
    existing(env::var_os(variable).map_or_else(|| repository(default), PathBuf::from))
}

/// The test-data folder of a model that `models/fetch.py` writes.
pub fn model_folder(name: &str) -> Result<PathBuf, String> {
    existing(data_folder("HIPWRIGHT_MODELS", "models")?.join(name))
}

fn existing(folder: PathBuf) -> Result<PathBuf, String> {
    match folder.is_dir() {
        true => Ok(folder),
        false => Err(format!("{} is missing; scripts/test sets it up", folder.display())),
    }
}
