//! Reads the GEMMs of a rocBLAS profile log (`ROCBLAS_LAYER=4`), a YAML list with an item for each call.

use yaml_rust2::parser::{Event, Parser};

use super::OverrideRow;
use super::cells::Cells;
use crate::{Error, Result};

const FUNCTION: &str = "rocblas_function";

pub fn is_log(text: &str) -> bool {
    text.lines().any(|line| !line.trim_start().starts_with('#') && line.contains(FUNCTION))
}

/// A row for each call of a GEMM. Calls of other functions are passed over.
pub fn rows(text: &str) -> Result<Vec<OverrideRow>> {
    // Events keep their lines, and never expand an alias.
    let (mut parser, mut rows) = (Parser::new_from_str(text), Vec::new());
    // For each open mapping its first line, and for it or a list the scalars so far.
    let mut open: Vec<(usize, Vec<String>)> = Vec::new();
    loop {
        let (event, mark) = parser.next_token().map_err(|cause| {
            Error::invalid_input(format!("line {}: {}", cause.marker().line(), cause.info()))
        })?;
        let scalar = match event {
            Event::StreamEnd => return Ok(rows),
            Event::MappingStart(..) | Event::SequenceStart(..) => {
                open.push((mark.line(), Vec::new()));
                continue;
            }
            Event::MappingEnd | Event::SequenceEnd => {
                let (line, scalars) = open.pop().unwrap_or_default();
                rows.extend(row(line, &scalars).map_err(|error| error.at(format!("line {line}")))?);
                String::new()
            }
            Event::Scalar(text, ..) => text,
            Event::Alias(_) => String::new(),
            _ => continue,
        };
        if let Some((_, scalars)) = open.last_mut() {
            scalars.push(scalar);
        }
    }
}

/// `scalars` are a mapping's keys and values in turn.
fn row(line: usize, scalars: &[String]) -> Result<Option<OverrideRow>> {
    let pairs = || scalars.chunks_exact(2).map(|pair| (pair[0].as_str(), pair[1].trim()));
    let function = pairs().find(|(key, _)| *key == FUNCTION).map_or("", |(_, name)| name);
    let function = function.strip_prefix("rocblas_").unwrap_or(function);
    let Some((precision @ ("" | "h" | "s" | "d" | "c" | "z"), form)) = function.split_once("gemm")
    else {
        return Ok(None);
    };
    if !(form.is_empty() || form.starts_with('_')) {
        return Ok(None);
    }
    let mut cells = Cells::default();
    if !precision.is_empty() {
        cells.insert("input_type", precision);
    }
    let is_read = |key: &str| form.contains("strided") || !key.starts_with("stride");
    pairs().filter(|(key, _)| is_read(key)).for_each(|(key, value)| cells.insert(key, value));
    Ok(Some(OverrideRow { solution_index: 0, ignores_layout: false, ..cells.row(line)? }))
}
