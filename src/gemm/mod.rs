//! Contraction problems, `D = alpha * contraction(A, B) + beta * C`, as Tensile poses them.
//!
//! A [`Problem`] becomes a small program, which any target compiles like a model.
//! [`crate::autotune`] compiles, runs and tunes it.

mod convolution;
mod data_type;
mod identifier;
mod lowering;
mod operands;
mod options;
mod overrides;
mod placement;
mod problem;
mod reference;
mod requirements;
mod validity;

pub use convolution::Convolution;
pub use data_type::DataType;
pub(crate) use lowering::Natives;
pub use num_complex::Complex64;
pub use operands::{Fill, Operands};
pub use options::{BenchLine, ProblemOptions, config_file_arguments};
pub use overrides::{OverrideRow, Overrides, Pin, ProblemKey};
pub use problem::{
    Activation, Coefficient, Descriptor, Epilogue, Problem, Rounding, TensorName, ZeroPad,
};
pub use reference::Validation;
pub use requirements::{ArithmeticUnit, KernelLanguage, PerformanceMetric, Requirements};

pub use crate::ir::{BatchIndex, BoundIndex, FreeIndex, Indices};

/// Returns an invalid-input error unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err($crate::Error::invalid_input(format!($($message)*)));
        }
    };
}
use ensure;
