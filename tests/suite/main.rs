//! The integration tests. They form one binary, so that the crate is linked once.

mod amd_code;
mod attention;
#[cfg(target_os = "linux")]
mod cgroups;
mod cli;
mod command;
mod conformance;
mod cores;
mod decoding;
mod differential;
mod emulator;
mod faults;
mod gemm;
mod gpu_case;
mod gpu_kernels;
mod gpu_primitives;
mod hopper;
mod large;
mod memory;
mod planning;
mod quantization;
mod real_models;
mod support;
#[cfg(feature = "wgpu")]
mod wgpu;
