//! Wrong usage, which exits with status 2.

use clap::error::{ContextKind, ContextValue, ErrorKind};

/// A mistake on the command line that the flag parser cannot see.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Misuse(pub String);

pub const NO_TENSORFLOW: &str =
    "TensorFlow graphs are not imported: convert the graph with tf2onnx";
pub const NO_TEXT_PROGRAMS: &str =
    "programs are not read from JSON or Python: use the ONNX file, or one from `compile -o`";

/// Words that hipwright does not take, most of them `migraphx-driver`'s, each group with the way round.
const LEFT_OUT: &[(&[&str], &str)] = &[
    (&["tf", "--tf", "--nhwc", "--nchw", "--output-names"], NO_TENSORFLOW),
    (&["--migraphx-json"], NO_TEXT_PROGRAMS),
    (
        &["--mlir"],
        "MLIR is not used: `compile --gpu --dump-kernels DIR` keeps the generated source",
    ),
    (
        &["--cpp", "--py", "--python"],
        "no C++ or Python is generated: use --text, --json, --graphviz or --netron",
    ),
    (&["--cuda", "--rocm", "--hip"], "--gpu runs on an AMD or NVIDIA GPU"),
    (&["--vulkan", "--metal", "--webgpu"], "--wgpu runs through Vulkan, Metal or DirectX 12"),
    (&["-o"], "`run --outputs DIR` writes a run's results, and `compile -o FILE` a program"),
    (&["--model"], "the only built-in model is --test: give an ONNX file"),
    (&["--ort-sha"], "no ONNX Runtime commit is pinned: the plugin loads in 1.23 and later"),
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
        None if word.ends_with(".npy") => "an input is given as `--input NAME=FILE`",
        None => return error,
    };
    error.remove(ContextKind::SuggestedArg);
    error.remove(ContextKind::SuggestedSubcommand);
    error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![advice.into()]));
    error
}
