//! Writes kernels in WGSL: items from `kernels/wgsl`, around a region that is printed here.

mod library;
mod printer;
mod scalar;
mod source;
mod views;

pub use printer::{Printer, words};
pub use scalar::{apply, decode, encode, literal, value_type};
pub use source::Source;
pub use views::{View, declare};
