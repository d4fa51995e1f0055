//! What `gemm` prints: CSV, in the columns of the client whose options it was given.

use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use crate::autotune::{Engine, StepRecord, solution_index};
use crate::cli::figures::significant;
use crate::file;
use crate::gemm::{BenchLine, PerformanceMetric, Problem, TensorName, Validation};

pub enum Verdict {
    Unchecked,
    Checked(Validation),
    /// The contraction is right, but is not the convolution that it was said to be.
    OtherConvolution,
}

impl Verdict {
    fn word(&self) -> &'static str {
        match self {
            Self::Unchecked => "NO_CHECK",
            Self::Checked(validation) if validation.passed() => "PASSED",
            Self::Checked(_) => "FAILED",
            Self::OtherConvolution => "FAILED_CONV",
        }
    }

    fn has_failed(&self) -> bool {
        self.word().starts_with("FAILED")
    }
}

/// One solution of one problem.
pub struct Row {
    pub record: StepRecord,
    pub verdict: Verdict,
    pub time: Duration,
}

impl Row {
    fn microseconds(&self) -> f64 {
        self.time.as_secs_f64() * 1e6
    }

    /// Billions a second.
    fn rate(&self, amount: f64) -> f64 {
        amount / self.microseconds().max(1e-3) / 1e3
    }

    /// GFLOP/s under the problem's metric.
    fn performance(&self, problem: &Problem) -> f64 {
        let units = if is_per_unit(problem) { self.record.footprint.compute_units } else { 1 };
        self.rate(problem.flops()) / units as f64
    }
}

fn is_per_unit(problem: &Problem) -> bool {
    problem.requirements.performance_metric == PerformanceMetric::CuEfficiency
}

/// The bytes of the buffers that are read, and of the one that is written.
fn traffic(problem: &Problem) -> [usize; 2] {
    let read = problem.parameters().into_iter().map(|(_, dtype, length)| length * dtype.size());
    [read.sum(), problem.buffer_length(TensorName::D) * problem.d.data_type.size()]
}

type Cells = Vec<(String, String)>;

macro_rules! cells {
    ($($name:expr => $value:expr),* $(,)?) => {
        vec![$(($name.to_string(), $value.to_string())),*]
    };
}

pub struct Report<'a> {
    csv: csv::Writer<&'a mut dyn Write>,
    problems: &'a [Problem],
    line: Option<&'a BenchLine>,
    /// Each with the position of its problem.
    rows: Vec<(usize, Row)>,
}

impl<'a> Report<'a> {
    pub fn new(
        out: &'a mut dyn Write,
        problems: &'a [Problem],
        line: Option<&'a BenchLine>,
    ) -> Self {
        Self { csv: csv::Writer::from_writer(out), problems, line, rows: Vec::new() }
    }

    /// Prints the row for the solution at a position, of so many.
    pub fn add(
        &mut self,
        run: usize,
        at: usize,
        [solution, solutions]: [usize; 2],
        row: Row,
    ) -> Result<()> {
        let (problem, record) = (&self.problems[at], &row.record);
        let mut cells = match self.line {
            Some(line) => bench_cells(problem, line, &row),
            None => {
                let sizes = Vec::from_iter(problem.sizes.iter().map(usize::to_string)).join(",");
                let [read, written] = traffic(problem);
                cells![
                    "run" => run,
                    "problem-progress" => format!("{at}/{}", self.problems.len() - 1),
                    "solution-progress" => format!("{solution}/{}", solutions - 1),
                    "operation" => problem.identifier(),
                    "problem-sizes" => format!("({sizes})"),
                    "solution" => record.chosen,
                    "validation" => row.verdict.word(),
                    "time-us" => significant(row.microseconds()),
                    if is_per_unit(problem) { "gflops-per-cu" } else { "gflops" } => significant(row.performance(problem)),
                    "mem-read-bytes" => read,
                    "mem-write-bytes" => written,
                ]
            }
        };
        let error = match &row.verdict {
            Verdict::Checked(validation) => format!("{:.2e}", validation.relative_error),
            _ => String::new(),
        };
        cells.extend(cells![
            "solution-index" => solution_index(&record.chosen),
            "chosen-by" => record.chooser,
            "cost-model-rank" => record.solutions.iter().take_while(|&it| *it != record.chosen).count(),
            "relative-error" => error,
        ]);
        write(&mut self.csv, cells, self.rows.is_empty())?;
        self.rows.push((at, row));
        Ok(())
    }

    pub fn failures(&self) -> usize {
        self.rows.iter().filter(|(_, row)| row.verdict.has_failed()).count()
    }

    /// A row for each problem. A solution that was wrong for it, or not timed, has -1.
    pub fn save_results(&self, path: &Path) -> Result<()> {
        let mut solutions: Vec<_> = self.rows.iter().map(|(_, row)| &row.record.chosen).collect();
        solutions.sort();
        solutions.dedup();
        let results = |(at, problem): (usize, &Problem)| {
            let right =
                || self.rows.iter().filter(move |(of, row)| *of == at && !row.verdict.has_failed());
            let best = |name: Option<&String>| {
                let rows = right()
                    .map(|(_, row)| row)
                    .filter(|it| name.is_none_or(|name| it.record.chosen == *name));
                rows.max_by(|a, b| a.performance(problem).total_cmp(&b.performance(problem)))
            };
            let performance = |row: Option<&Row>| {
                row.map_or("-1".into(), |it| significant(it.performance(problem)))
            };
            let (winner, mut cells) = (best(None), cells!["Problem" => at]);
            cells.extend(
                ('I'..)
                    .zip(&problem.sizes)
                    .map(|(index, size)| (format!("Size{index}"), size.to_string())),
            );
            for name in [TensorName::D, TensorName::C, TensorName::A, TensorName::B] {
                cells.extend(cells![format!("LD{name}") => problem.tensor(name).strides.get(1).unwrap_or(&1)]);
            }
            cells.extend(cells![
                "WinnerGFlops" => performance(winner),
                "WinnerTimeUS" => winner.map_or("-1".into(), |it| significant(it.microseconds())),
                "WinnerIdx" => winner.map_or(-1, |it| solution_index(&it.record.chosen)),
                "WinnerName" => winner.map_or("", |it| &it.record.chosen),
                "TotalFlops" => problem.flops(),
            ]);
            cells.extend(
                solutions.iter().map(|&name| (name.clone(), performance(best(Some(name))))),
            );
            cells
        };
        Ok(file::replace(path, |out| {
            let mut csv = csv::Writer::from_writer(out);
            let mut rows = self.problems.iter().enumerate();
            rows.try_for_each(|(at, problem)| write(&mut csv, results((at, problem)), at == 0))
        })?)
    }
}

fn write(csv: &mut csv::Writer<impl Write>, cells: Cells, is_first: bool) -> io::Result<()> {
    if is_first {
        csv.write_record(cells.iter().map(|(name, _)| name))?;
    }
    csv.write_record(cells.iter().map(|(_, value)| value))?;
    csv.flush()
}

fn bench_cells(problem: &Problem, line: &BenchLine, row: &Row) -> Cells {
    let Problem { a, b, c, d, sizes, .. } = problem;
    let [transpose_a, transpose_b] = line.transposes();
    let mut cells = cells![
        "transA" => transpose_a, "transB" => transpose_b, "M" => sizes[0], "N" => sizes[1], "K" => sizes[3],
        "alpha" => problem.alpha.value.re, "lda" => a.strides[1], "beta" => problem.beta.value.re,
        "ldb" => b.strides[1], "ldc" => c.strides[1], "ldd" => d.strides[1], "batch_count" => sizes[2],
    ];
    let rate = |amount| significant(row.rate(amount));
    cells.extend(match line.is_hipblaslt() {
        true => cells![
            "hipblaslt-Gflops" => rate(problem.flops()),
            "hipblaslt-GB/s" => rate(traffic(problem).iter().sum::<usize>() as f64),
        ],
        false => cells!["rocblas-Gflops" => rate(problem.flops())],
    });
    cells.extend(cells![
        "us" => significant(row.microseconds()),
        "validation" => row.verdict.word(),
        "solution" => row.record.chosen,
    ]);
    cells
}

pub fn engines(out: &mut dyn Write, problem: &Problem, engines: &[Engine]) -> Result<()> {
    writeln!(out, "{problem}")?;
    for engine in engines {
        writeln!(out, " {}: {} legal", engine.name, engine.solutions.len())?;
        for knob in &engine.knobs {
            writeln!(out, "  {} = {}, of {}", knob.id, knob.default, knob.constraint)?;
        }
    }
    Ok(())
}
