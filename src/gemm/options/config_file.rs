//! The INI files that Tensile's client takes its options from.

use std::path::Path;

use ini::{Ini, ParseOption};

use crate::{Error, Result, file};

/// A file's keys and values, in order. Sections mean nothing, and a key may repeat.
pub fn config_file_arguments(path: &Path) -> Result<Vec<(String, String)>> {
    let text = file::read_text(path)?;
    // A `;` separates zero pads, so only `#` starts a comment within a line.
    let lines: Vec<_> =
        text.lines().map(|line| line.split('#').next().unwrap_or_default().trim()).collect();
    let is_setting =
        |line: &str| line.is_empty() || line.starts_with([';', '[']) || line.contains(['=', ':']);
    let invalid = |line: usize, cause: String| {
        Error::invalid_input(format!("{}: line {line}: {cause}", path.display()))
            .help("write one option on each line, as in `problem-size=128,128,1,128`")
    };
    if let Some(at) = lines.iter().position(|line| !is_setting(line)) {
        return Err(invalid(at + 1, format!("`{}` has no value", lines[at].escape_debug())));
    }
    let options = ParseOption { enabled_escape: false, ..ParseOption::default() };
    let ini = Ini::load_from_str_opt(&lines.join("\n"), options)
        .map_err(|cause| invalid(cause.line, cause.msg.into()))?;
    let pairs = ini.iter().flat_map(|(_, section)| section.iter());
    Ok(pairs
        .map(|(key, value)| (key.to_ascii_lowercase().replace('_', "-"), value.into()))
        .collect())
}
