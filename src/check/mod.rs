//! Checks results: against test data, and one target against another.

mod compare;
mod excerpt;

pub use compare::{Comparison, Mismatch, Tolerance, compare, require_close};
pub use excerpt::excerpt;
