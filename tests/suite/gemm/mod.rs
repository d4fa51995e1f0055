//! The GEMM library: problems, the `gemm` and `tune` commands, the autotuner and its database.

mod autotuner;
mod client;
mod code_objects;
mod database;
mod natives;
mod overrides;
mod problems;

use std::collections::BTreeMap;

use clap::Parser;
use hipwright::gemm::{Problem, ProblemOptions};

/// The problems of some of Tensile's options.
fn try_problems(words: &str) -> hipwright::Result<Vec<Problem>> {
    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        options: ProblemOptions,
    }
    let words = ["gemm"].into_iter().chain(words.split_whitespace());
    Line::try_parse_from(words).unwrap_or_else(|error| panic!("{error}")).options.problems()
}

fn problem(words: &str) -> Problem {
    try_problems(words).unwrap_or_else(|error| panic!("{words}: {error}")).remove(0)
}

/// The rows of a CSV text, by the names in its header.
fn table(text: &str) -> Vec<BTreeMap<String, String>> {
    csv::Reader::from_reader(text.as_bytes()).deserialize().map(Result::unwrap).collect()
}
