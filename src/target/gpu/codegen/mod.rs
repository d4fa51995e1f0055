//! What kernel families are built from: problems and their solutions, kernels, and the printer.

mod epilogue;
mod fields;
mod index;
mod kernel;
mod loops;
mod printer;
mod problem;
mod scalar;
mod source;

pub use epilogue::{accumulator, define_epilogue, epilogue_lanes};
pub use fields::Fields;
pub use index::{Indexer, PrintSizes};
pub use kernel::{Addresses, Field, Kernel};
pub use loops::{Lanes, Loops, power_of_two_factor};
pub use printer::{Printer, function};
pub use problem::{Candidate, INDEX_LIMIT, Machine, Operand, Problem, Solution};
pub use scalar::{Arithmetic, combiner, literal, stored_type, value_type};
pub use source::{Entry, Source, indent};
