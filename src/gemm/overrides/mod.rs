//! Override files: the solution that a user wants for each of some GEMMs.

mod cells;
mod key;
mod profile;
mod table;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;

pub use key::ProblemKey;

use crate::{Result, file};

/// The columns of Tensile's longer form.
const COLUMNS: [&str; 18] = [
    "transA",
    "transB",
    "M",
    "N",
    "batch_count",
    "K",
    "alpha",
    "beta",
    "lda",
    "ldb",
    "ldc",
    "stride_a",
    "stride_b",
    "stride_c",
    "input_type",
    "output_type",
    "compute_type",
    "solution_index",
];

#[derive(Clone, Debug, PartialEq)]
pub struct OverrideRow {
    pub key: ProblemKey,
    /// As written. Neither matters beyond the key's beta.
    pub alpha: f64,
    pub beta: f64,
    /// As written. 0 and -1 leave the choice open.
    pub solution_index: i64,
    /// Whether it applies whatever the leading dimensions, strides and beta, as hipBLASLt's rows do.
    pub ignores_layout: bool,
    /// Counted from 1, or 0 if it was not read from a file.
    pub line: usize,
}

impl OverrideRow {
    pub fn new(key: ProblemKey, solution_index: i64) -> Self {
        Self {
            key,
            alpha: 1.0,
            beta: key.beta.into(),
            solution_index,
            ignores_layout: false,
            line: 0,
        }
    }
}

/// A user's choice of a solution, by its index.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pin {
    pub index: i64,
    /// Where the user said so, for messages.
    pub origin: String,
}

/// The rows of an override file, in order. Of those for one key, the last holds.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    /// What messages call the file.
    name: String,
    rows: Vec<OverrideRow>,
    /// The last row that chooses, by its key and whether it ignores the layout.
    latest: BTreeMap<(ProblemKey, bool), usize>,
}

impl Overrides {
    pub fn new(name: &str, rows: Vec<OverrideRow>) -> Self {
        let choosing =
            rows.iter().zip(0..).filter(|(row, _)| !matches!(row.solution_index, -1 | 0));
        let entry = |(row, at): (&OverrideRow, usize)| match row.ignores_layout {
            true => ((row.key.without_layout(), true), at),
            false => ((row.key, false), at),
        };
        Self { name: name.into(), latest: choosing.map(entry).collect(), rows }
    }

    pub fn read(path: &Path) -> Result<Self> {
        let overrides = Self::parse(&path.display().to_string(), &file::read_text(path)?)?;
        if overrides.rows.is_empty() {
            tracing::warn!("{} has no rows", path.display());
        }
        Ok(overrides)
    }

    /// Reads Tensile's rows of 15 or 18 columns, hipBLASLt's rows, or the calls in a rocBLAS
    /// profile log, which choose nothing.
    pub fn parse(name: &str, text: &str) -> Result<Self> {
        let rows = if profile::is_log(text) { profile::rows(text) } else { table::rows(text) };
        Ok(Self::new(name, rows.map_err(|error| error.at(name))?))
    }

    pub fn rows(&self) -> &[OverrideRow] {
        &self.rows
    }

    /// The file and line of a row.
    pub fn origin(&self, row: &OverrideRow) -> String {
        match row.line {
            0 => self.name.clone(),
            line => format!("{}: line {line}", self.name),
        }
    }

    /// The solution that is wanted for a problem.
    pub fn pin(&self, key: &ProblemKey) -> Option<Pin> {
        let matches = [(*key, false), (key.without_layout(), true)];
        let row = &self.rows[*matches.iter().filter_map(|it| self.latest.get(it)).max()?];
        Some(Pin { index: row.solution_index, origin: self.origin(row) })
    }

    /// Writes a header and every row, in Tensile's form of 18 columns.
    pub fn write_csv(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut csv = csv::Writer::from_writer(out);
        csv.write_record(COLUMNS)?;
        for OverrideRow { key, alpha, beta, solution_index, .. } in &self.rows {
            let mut inputs = key.input_types.map(|it| it.rocblas_name()).to_vec();
            inputs.dedup();
            let mut cells = key.transposes.map(|it| if it { "T" } else { "N" }.to_owned()).to_vec();
            cells.extend(key.sizes.map(|size| size.to_string()));
            cells.extend([alpha, beta].map(f64::to_string));
            cells.extend(
                key.leading_dimensions.iter().chain(&key.batch_strides).map(usize::to_string),
            );
            cells.push(inputs.join("/"));
            cells
                .extend([key.output_type, key.compute_type].map(|it| it.rocblas_name().to_owned()));
            cells.push(solution_index.to_string());
            csv.write_record(cells)?;
        }
        csv.flush()
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        file::replace(path, |out| self.write_csv(out))
    }
}
