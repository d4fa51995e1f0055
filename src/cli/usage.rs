//! Wrong usage, which exits with status 2.

use clap::error::{ContextKind, ContextValue, ErrorKind};

/// A mistake on the command line that the flag parser cannot see.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Misuse(pub String);

/// The words of `migraphx-driver` that hipwright leaves out, each group with the way round.
const LEFT_OUT: &[(&[&str], &str)] = &[
    (
        &["tf", "--tf", "--nhwc", "--nchw", "--output-names"],
        "TensorFlow graphs are not imported: convert the graph with tf2onnx",
    ),
    (
        &["--mlir"],
        "MLIR is not used: `compile --gpu --dump-kernels DIR` keeps the generated source",
    ),
    (
        &["--cpp", "--py", "--python", "--netron"],
        "programs are printed as --text, --json or --graphviz; Netron opens the ONNX file itself",
    ),
    (&["--load-arg"], "give the input as `--input NAME=FILE`, in a .npy or .pb file"),
    (&["-c", "--compiled-model"], "a saved program holds its model: run `verify FILE`"),
    (&["--ref-use-double"], "the reference sums in f64 already"),
    (&["roctx"], "`perf --trace FILE` writes a timeline of the kernels"),
    (&["op"], "`read` prints a model's primitives, and `onnx --list` the operators"),
    (&["--skip-unknown-operators"], "an unknown operator is an error: see `onnx --list`"),
    (&["-p", "--apply-pass"], "`read --optimize --stop-after PASS` shows the program after a pass"),
];

/// Adds the way round to the parser's complaint about something that was left out, or about
/// a misplaced model.
pub fn with_advice(mut error: clap::Error) -> clap::Error {
    let word = error.get(ContextKind::InvalidArg).or(error.get(ContextKind::InvalidSubcommand));
    let word = word.map(ToString::to_string).unwrap_or_default();
    let advice = match LEFT_OUT.iter().find(|(words, _)| words.contains(&word.as_str())) {
        Some((_, advice)) => advice,
        None if word.contains("<MODEL>") => "the model goes before any flag that takes a list",
        None if word.ends_with(".onnx") && error.kind() == ErrorKind::InvalidSubcommand => {
            "a command comes first, as in `hipwright run MODEL`"
        }
        None => return error,
    };
    error.remove(ContextKind::SuggestedArg);
    error.remove(ContextKind::SuggestedSubcommand);
    error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![advice.into()]));
    error
}
