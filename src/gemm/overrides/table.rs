//! Reads override rows from a table, as libraries write it and as people then edit it.

use super::cells::{Cells, column};
use super::{COLUMNS, OverrideRow};
use crate::gemm::{DataType, ensure};
use crate::{Error, Result};

/// The three stride columns, which Tensile's shorter form leaves out.
const STRIDES: std::ops::Range<usize> = 11..14;
/// A line before a header is taken for a title if it has fewer cells than this.
const FEWEST_CELLS: usize = 8;

pub fn rows(text: &str) -> Result<Vec<OverrideRow>> {
    let lines: Vec<_> = text.lines().map(without_comment).collect();
    let delimiter = delimiter(&lines);
    let records: Vec<_> = lines.iter().map(|line| split(line, delimiter)).collect::<Result<_>>()?;
    let is_header = |cells: &[String]| cells.iter().any(|it| column(it) == Some("transa"));
    let first_header = records.iter().position(|cells| is_header(cells));
    let (mut header, mut rows, mut first_note) = (&[][..], Vec::new(), None);
    for (at, cells) in records.iter().enumerate() {
        let filled: Vec<_> = cells.iter().filter(|cell| !cell.is_empty()).collect();
        let is_title = Some(at) < first_header && filled.len() < FEWEST_CELLS;
        match filled.first() {
            None => {}
            _ if is_header(cells) => header = cells,
            Some(first) if (filled.len() == 1 || is_title) && !starts_row(first) => {
                first_note.get_or_insert(at + 1);
            }
            _ => {
                let row = named(header, cells).and_then(|cells| cells.row(at + 1));
                rows.push(row.map_err(|error| error.at(format!("line {}", at + 1)))?);
            }
        }
    }
    match first_note.filter(|_| rows.is_empty() && first_header.is_none()) {
        Some(line) => Err(misshapen(&records[line - 1]).at(format!("line {line}"))),
        None => Ok(rows),
    }
}

fn without_comment(line: &str) -> &str {
    let is_comment = line.trim_start_matches([' ', '\t', '"']).starts_with(['#', '/']);
    let end = line.match_indices('#').find(|(at, _)| line[..*at].ends_with([' ', '\t']));
    if is_comment { "" } else { end.map_or(line, |(at, _)| &line[..at]) }.trim_end()
}

/// The separator that occurs most. Tabs may only pad the cells between others.
fn delimiter(lines: &[&str]) -> u8 {
    let count =
        |mark: u8| lines.iter().flat_map(|line| line.bytes()).filter(|&it| it == mark).count();
    let is_wide = |&mark: &u8| {
        lines.iter().any(|line| line.matches(char::from(mark)).count() >= FEWEST_CELLS)
    };
    let mark = b",;|".iter().copied().filter(is_wide).max_by_key(|&mark| count(mark));
    mark.or(Some(b'\t').filter(is_wide)).unwrap_or(b',')
}

/// A line's cells, less the empty ones at its end. Each line stands alone, so that a stray quote
/// cannot swallow the next.
fn split(line: &str, delimiter: u8) -> Result<Vec<String>> {
    let record = match line.contains(['"', '\u{feff}']) {
        // Making a reader takes far longer than a line does.
        false => line.split(char::from(delimiter)).collect(),
        true => {
            let mut builder = csv::ReaderBuilder::new();
            builder.has_headers(false).delimiter(delimiter).buffer_capacity(256);
            let record = builder.from_reader(line.as_bytes()).into_records().next().transpose();
            record.map_err(|cause| Error::invalid_input(cause.to_string()))?.unwrap_or_default()
        }
    };
    let bare = |cell: &str| {
        cell.trim().trim_matches(['"', '\'', '\u{201c}', '\u{201d}']).trim().to_owned()
    };
    let mut cells: Vec<_> = record.iter().map(bare).collect();
    if cells.len() == 1 && line.split_whitespace().count() >= COLUMNS.len() - STRIDES.len() {
        let words: Vec<_> = line.split_whitespace().map(bare).collect();
        if starts_row(&words[0]) || column(&words[0]).is_some() {
            cells = words;
        }
    }
    cells.truncate(cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1));
    Ok(cells)
}

/// Whether text begins with a transpose, or holds a whole row under another separator.
fn starts_row(text: &str) -> bool {
    let words: Vec<_> = text.split(|it: char| !it.is_alphanumeric() && it != '_').collect();
    let names_type =
        words.iter().any(|word| word.contains('_') && word.parse::<DataType>().is_ok());
    ["N", "T", "C"].iter().any(|it| it.eq_ignore_ascii_case(words[0]))
        || (names_type && words.len() >= FEWEST_CELLS)
}

/// Names a row's cells by their count, since a file may mix both of Tensile's forms, unless the
/// header has other columns or another order.
fn named(header: &[String], cells: &[String]) -> Result<Cells> {
    let bare = &cells[cells.iter().take_while(|cell| cell.is_empty()).count()..];
    let mut standard = COLUMNS.to_vec();
    if bare.len() < standard.len() {
        standard.drain(STRIDES);
    }
    let is_in_place =
        |(name, usual): (&String, &&str)| column(name).is_none_or(|it| Some(it) == column(usual));
    let is_standard = bare.len() == standard.len();
    let is_usual =
        is_standard && header.len() == bare.len() && header.iter().zip(&standard).all(is_in_place);
    let needed = header.iter().rposition(|name| column(name).is_some()).map(|last| last + 1);
    let (names, values) = match needed {
        Some(needed) if !is_usual && (needed..=header.len()).contains(&cells.len()) => {
            (header.iter().map(String::as_str).collect(), cells)
        }
        _ if is_standard => (standard, bare),
        _ => return Err(misshapen(cells)),
    };
    let mut named = Cells::default();
    names.iter().zip(values).for_each(|(name, value)| named.insert(name, value));
    ensure!(named.has("solutionindex"), "the header has no column `solution_index`");
    Ok(named)
}

fn misshapen(cells: &[String]) -> Error {
    let shown: String = cells.join(",").chars().take(200).collect();
    let message =
        format!("`{}` has {} of a row's 15 or 18 fields", shown.escape_debug(), cells.len());
    Error::invalid_input(message).help(format!(
        "the columns are {}; the three strides may be left out, and a header may name others",
        COLUMNS.join(",")
    ))
}
