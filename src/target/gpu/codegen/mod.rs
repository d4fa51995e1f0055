//! What kernel families are built from: `target::kernels` for HIP C++, and the printer.

mod epilogue;
mod printer;
mod scalar;
mod source;

pub use epilogue::{define_named_epilogue, epilogue_lanes};
pub use printer::{Printer, function};
pub use scalar::{combiner, literal, value_type};
pub use source::{Entry, Source};

use super::driver::DeviceFacts;
use crate::target::kernels;
pub use crate::target::kernels::{
    Field, Fields, INDEX_LIMIT, Kernel, Lanes, Loops, Machine, Operand, PrintSizes, accumulator,
    indent, power_of_two_factor, stored_type,
};

pub type Problem<'a> = kernels::Problem<'a, DeviceFacts>;
pub type Solution<'a> = kernels::Solution<'a, DeviceFacts>;
pub type Candidate<'a> = kernels::Candidate<'a, DeviceFacts>;
