//! Turns a quoted bench line, and config files, into the flags that they stand for.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result, bail};
use clap::Args;

use super::Gemm;
use crate::gemm::config_file_arguments;

/// The starts of the keys by which Tensile's client finds its kernels, and logs and watches them.
const TENSILES_OWN: [&str; 38] = [
    "library-",
    "code-object",
    "log-",
    "print-",
    "init-",
    "dump-",
    "csv-",
    "use-",
    "hardware-",
    "perf-",
    "sleep-",
    "bounds-",
    "pristine-",
    "platform-",
    "device-idx",
    "exit-",
    "selection-",
    "max-",
    "min-",
    "granularity-",
    "solution-",
    "num-solutions",
    "problem-start",
    "num-problems",
    "sync-",
    "skip-",
    "flush-",
    "rotating-",
    "prediction-",
    "icache-",
    "cache-",
    "gpu-",
    "performance-reporter",
    "timing-",
    "streamk-",
    "run-",
    "results-",
    "memory-",
];

/// Gives the arguments of any other command back as they are.
pub fn expand(arguments: Vec<OsString>) -> Result<Vec<OsString>> {
    let mut command = 1;
    while let Some(flag) = arguments.get(command).and_then(|it| it.to_str()?.strip_prefix("--log-"))
    {
        command += if flag.contains('=') { 1 } else { 2 };
    }
    if arguments.get(command).is_none_or(|name| name != "gemm") {
        return Ok(arguments);
    }
    let (start, given) = arguments.split_at(command + 1);
    let mut words = Vec::new();
    for word in given {
        match word.to_str().filter(|text| text.contains("-bench ")) {
            Some(line) => words.extend(split(line)?),
            None => words.push(word.clone()),
        }
    }
    let mut settings = Vec::new();
    for (at, word) in words.iter().enumerate() {
        let joined =
            word.to_str().and_then(|word| word.strip_prefix("--config-file=")).map(Path::new);
        let next = words.get(at + 1).filter(|_| word == "--config-file").map(Path::new);
        if let Some(path) = joined.or(next) {
            settings.extend(flags_of(path, &words)?);
        }
    }
    Ok([start.to_vec(), settings, words].concat())
}

/// The words of a line from the client's name on. A log may put a time or a rank before it.
fn split(line: &str) -> Result<Vec<OsString>> {
    let name = line[..line.find("-bench ").unwrap_or(0)].rfind(|it: char| !it.is_alphanumeric());
    let line = &line[name.map_or(0, |at| line.ceil_char_boundary(at + 1))..];
    // Between spaces, shlex takes a line's continuation for an empty word.
    let joined = line.replace("\r\n", "\n").replace("\\\n", " ");
    let words =
        shlex::split(&joined).with_context(|| format!("a quote is not closed in `{line}`"))?;
    Ok(words.into_iter().map(OsString::from).collect())
}

/// A file's settings as flags, less those that the command line gives.
fn flags_of(path: &Path, given: &[OsString]) -> Result<Vec<OsString>> {
    let command = Gemm::augment_args(clap::Command::new("gemm"));
    let mut flags = Vec::new();
    for (key, value) in config_file_arguments(path)? {
        let Some(arg) = command.get_arguments().find(|arg| arg.get_long() == Some(&key)) else {
            if !TENSILES_OWN.iter().any(|start| key.starts_with(start)) {
                bail!(
                    "{}: `{}` is not an option\n help: `hipwright gemm --help` lists them",
                    path.display(),
                    key.escape_debug()
                );
            }
            flags.push(format!("--unused-key={key}"));
            continue;
        };
        let is_given = given.iter().filter_map(|word| word.to_str()).any(|word| {
            word.split('=').next() == Some(&format!("--{key}"))
                || arg.get_short().is_some_and(|short| word.starts_with(&format!("-{short}")))
        });
        let is_off = ["false", "0", "no", "off"].contains(&&*value.to_ascii_lowercase());
        match arg.get_action().takes_values() {
            _ if is_given => {}
            true => flags.push(format!("--{key}={value}")),
            false => flags.extend((!is_off).then(|| format!("--{key}"))),
        }
    }
    Ok(flags.into_iter().map(OsString::from).collect())
}
