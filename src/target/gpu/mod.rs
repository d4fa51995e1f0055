//! The `gpu` target: generated HIP C++, compiled by hipRTC on AMD and NVRTC on NVIDIA.
//!
//! Each step of a plan becomes a problem, for which the `families` list candidates. `tuning` picks
//! one, `program` joins the picks and loads their weights, and a `runner` launches them.

mod backend;
mod binding;
mod branches;
pub(super) mod buckets;
pub(super) mod code;
pub mod codegen;
pub mod compiler;
pub mod driver;
pub mod families;
pub mod interop;
pub(super) mod linker;
mod moments;
pub mod opencl;
pub(super) mod posing;
pub(super) mod program;
mod runner;
mod staging;
mod trial;
pub(super) mod tuning;
mod weights;

pub(super) use backend::open;
