//! Runs the binary as a user would.

use std::ffi::OsStr;
use std::path::Path;
use std::process::{Command, Output};

use crate::support::repository;

/// A command line, split at spaces, that runs in the repository's root.
pub fn hipwright(words: &str) -> Invocation {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hipwright"));
    command.current_dir(repository(""));
    Invocation(command).words(words)
}

pub struct Invocation(pub Command);

/// What a command printed.
pub struct Printed {
    pub stdout: String,
    pub stderr: String,
}

impl Invocation {
    pub fn words(mut self, words: &str) -> Self {
        self.0.args(words.split_whitespace());
        self
    }

    pub fn arg(mut self, word: impl AsRef<OsStr>) -> Self {
        self.0.arg(word);
        self
    }

    pub fn env(mut self, variable: &str, value: impl AsRef<OsStr>) -> Self {
        self.0.env(variable, value);
        self
    }

    /// Points every GPU library at a file that is not there, so that any machine has none.
    pub fn without_gpu_libraries(self, scratch: &Path) -> Self {
        ["CUDA", "HIP", "NVRTC", "HIPRTC"].iter().fold(self, |invocation, library| {
            invocation.env(&format!("HIPWRIGHT_{library}_LIBRARY"), scratch.join("absent.so"))
        })
    }

    #[track_caller]
    pub fn exits(mut self, expected: i32) -> Printed {
        let Output { status, stdout, stderr } = self.0.output().expect("the binary starts");
        let [stdout, stderr] = [stdout, stderr].map(|it| String::from_utf8_lossy(&it).into_owned());
        assert_eq!(status.code(), Some(expected), "{:?}\n{stdout}\n{stderr}", self.0);
        assert!(!stderr.contains("panicked"), "{stderr}");
        Printed { stdout, stderr }
    }

    #[track_caller]
    pub fn stdout(self) -> String {
        self.exits(0).stdout
    }

    /// Requires this exit status, and a message that holds each of `parts`.
    #[track_caller]
    pub fn refuses(self, status: i32, parts: &[&str]) {
        assert_holds(&self.exits(status).stderr, parts);
    }
}

#[track_caller]
pub fn assert_holds(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}
