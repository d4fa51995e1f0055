//! The `gpu` target: generated HIP C++, compiled by hipRTC on AMD and NVRTC on NVIDIA.
//!
//! Each step of a plan becomes a problem, for which the `families` list candidates. `tuning` picks
//! one, `program` joins the picks and loads their weights, and a `runner` launches them.

mod allocation;
mod backend;
mod binding;
mod branches;
mod call;
mod code;
pub mod codegen;
pub mod compiler;
pub mod driver;
pub mod families;
mod follower;
pub mod interop;
mod moments;
pub mod opencl;
mod opened;
mod packing;
mod program;
mod repeater;
mod runner;
mod schedule;
mod staging;
mod together;
mod trial;
mod tuning;
mod weights;

pub(super) use backend::open;
