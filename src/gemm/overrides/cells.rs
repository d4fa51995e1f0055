//! One GEMM's values by the names of their columns, whichever library named them.

use std::collections::BTreeMap;

use super::{OverrideRow, ProblemKey};
use crate::gemm::DataType;
use crate::{Error, Result};

/// The columns that are read. All others are passed over.
const KNOWN: [&str; 21] = [
    "transa",
    "transb",
    "m",
    "n",
    "batchcount",
    "k",
    "alpha",
    "beta",
    "lda",
    "ldb",
    "ldc",
    "stridea",
    "strideb",
    "stridec",
    "inputtype",
    "outputtype",
    "atype",
    "btype",
    "ctype",
    "computetype",
    "solutionindex",
];

/// A column's name without case, spaces and underscores, if it is one that is read.
pub fn column(name: &str) -> Option<&'static str> {
    // hipblaslt-bench starts its header with the number of the problem, as in `[0]:transA`.
    let name = name.rsplit(':').next().unwrap_or_default();
    let plain: String = name.chars().filter(char::is_ascii_alphanumeric).collect();
    KNOWN.into_iter().find(|known| known.eq_ignore_ascii_case(&plain))
}

#[derive(Default)]
pub struct Cells {
    /// Each value with its column's name as it was written.
    values: BTreeMap<&'static str, (String, String)>,
}

impl Cells {
    pub fn insert(&mut self, name: &str, value: &str) {
        self.values.extend(column(name).map(|column| (column, (name.into(), value.into()))));
    }

    pub fn has(&self, column: &str) -> bool {
        self.values.contains_key(column)
    }

    /// A value as `parse` reads it, or nothing if there is no such column.
    fn read<T>(
        &self,
        column: &str,
        wanted: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let read = |(name, value): &(String, String)| {
            parse(value).ok_or_else(|| {
                let (name, value) = (name.escape_debug(), value.escape_debug());
                Error::invalid_input(format!("{name} is `{value}`, which is not {wanted}"))
            })
        };
        self.values.get(column).map(read).transpose()
    }

    fn size(&self, column: &str) -> Result<Option<usize>> {
        self.read(column, "a size, written out in digits", |text| integer(text)?.try_into().ok())
    }

    fn transpose(&self, column: &str) -> Result<bool> {
        let parse = |text: &str| match text {
            "N" | "n" => Some(false),
            "T" | "t" | "C" | "c" => Some(true),
            _ => None,
        };
        required(self.read(column, "N, T or C", parse)?, column)
    }

    /// The first of these columns that there is. `input_type` may name A's and B's, as in `f8_r/bf8_r`.
    fn types(&self, columns: [&str; 2]) -> Result<Option<[DataType; 2]>> {
        let column = if self.has(columns[0]) { columns[0] } else { columns[1] };
        self.read(column, "a type, such as f16_r, bf16_r, f32_r or i8_r", |text| {
            let (first, second) = text.split_once('/').unwrap_or((text, text));
            Some([first.parse().ok()?, second.parse().ok()?])
        })
    }

    pub fn row(&self, line: usize) -> Result<OverrideRow> {
        let size = |column| required(self.size(column)?, column);
        let transposes = [self.transpose("transa")?, self.transpose("transb")?];
        let sizes = [size("m")?, size("n")?, self.size("batchcount")?.unwrap_or(1), size("k")?];
        let [a, _] = required(self.types(["atype", "inputtype"])?, "input_type")?;
        let mut key = ProblemKey::packed(transposes, sizes, a);
        for (leading, column) in key.leading_dimensions.iter_mut().zip(["lda", "ldb", "ldc"]) {
            *leading = self.size(column)?.unwrap_or(*leading);
        }
        key = key.with_batch_strides([
            self.size("stridea")?,
            self.size("strideb")?,
            self.size("stridec")?,
        ]);
        key.input_types[1] = self.types(["btype", "inputtype"])?.map_or(a, |[_, b]| b);
        key.output_type = self.types(["ctype", "outputtype"])?.map_or(a, |[c, _]| c);
        let compute = self.read("computetype", "a type, such as f32_r", |it| {
            DataType::from_compute_name(it).ok()
        })?;
        let beta = self.read("beta", "a number", real)?.unwrap_or(0.0);
        let index = self.read("solutionindex", "a whole number, written out in digits", integer)?;
        Ok(OverrideRow {
            key: key.with_beta(beta).with_compute_type(compute.unwrap_or(a)),
            // Tensile never reads alpha, so a file that works there may hold anything.
            alpha: self.read("alpha", "a number", real).ok().flatten().unwrap_or(1.0),
            beta,
            solution_index: index.unwrap_or(0),
            ignores_layout: self.has("atype"),
            line,
        })
    }
}

fn required<T>(value: Option<T>, column: &str) -> Result<T> {
    value.ok_or_else(|| Error::invalid_input(format!("there is no value for `{column}`")))
}

/// Reads `4096` also as a spreadsheet shows it: `4096.0`, `4096,00`, `4,096` or `4 096`. A number in
/// scientific form may have lost digits, and `4.096` may be a fraction, so neither is read.
fn integer(text: &str) -> Option<i64> {
    let text = text.replace('\u{2212}', "-");
    let whole = match text.rsplit_once(['.', ',']) {
        Some((whole, "" | "0" | "00")) => whole,
        _ => &text,
    };
    let is_dotted = whole.matches('.').count() > 1;
    let separates =
        |it: char| it.is_whitespace() || ",'_\u{2019}".contains(it) || (it == '.' && is_dotted);
    let groups: Vec<_> = whole.split(separates).collect();
    groups[1..].iter().all(|group| group.len() == 3).then(|| groups.concat().parse().ok())?
}

/// With a decimal point or comma.
fn real(text: &str) -> Option<f64> {
    let number = text.replace(',', ".").replace('\u{2212}', "-").parse::<f64>();
    // Adding zero turns -0 into 0.
    number.ok().filter(|it| it.is_finite()).map(|it| it + 0.0)
}
