//! Checks results: against test data, and one target against another.

mod case;
mod compare;
mod excerpt;
mod kernels;

pub use case::{TestCase, find_cases, read_numbered, run_folder};
pub use compare::{Comparison, Mismatch, Tolerance, compare, require_close};
pub use excerpt::excerpt;
pub use kernels::{Sample, SampleBuilder};
