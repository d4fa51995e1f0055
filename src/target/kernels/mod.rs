//! What the targets that generate kernels share, whatever their language and driver.
//!
//! `posing` turns a plan's steps into problems, for which a [`Machine`] lists candidates. `choice`
//! picks one for each, and the `linker` joins the picks into a program's `steps`. The other modules
//! help to write a kernel family.

mod arithmetic;
pub mod buckets;
pub mod choice;
pub mod cost;
mod fields;
mod index;
mod kernel;
pub mod lines;
pub mod linker;
mod loops;
pub mod made_up;
mod points;
pub mod posing;
mod problem;
pub mod reduction;
pub mod rewrite;
pub mod slices;
pub mod steps;
pub mod tensor_map;
mod text;

pub use arithmetic::{Arithmetic, accumulator};
pub use fields::Fields;
pub use index::PrintSizes;
pub use kernel::{Field, Kernel};
pub use loops::{Lanes, Loops, power_of_two_factor};
pub use points::Points;
pub use problem::{Candidate, Forecast, INDEX_LIMIT, Machine, Operand, Packing, Problem, Solution};
pub use text::{dump_file, file_stem, indent, stored_type};
