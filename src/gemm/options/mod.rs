//! Builds problems from the options of Tensile's client, and of rocBLAS's and hipBLASLt's.

mod bench_line;
mod config_file;
mod lists;
mod tensile;

pub use bench_line::BenchLine;
pub use config_file::config_file_arguments;
pub use tensile::ProblemOptions;
