//! The `wgpu` target: generated WGSL, run through Vulkan, Metal or DirectX 12.
//!
//! It poses, tunes and links a plan's problems with `target::kernels`. Its own are the kernel
//! `families`, the `wgsl` that they write, and the way that kernels are bound and dispatched.

mod adapter;
mod allocation;
mod backend;
mod bench;
mod device;
mod dispatch;
mod facts;
mod families;
mod pipelines;
mod program;
mod runner;
mod status;
mod trial;
mod wgsl;

pub use adapter::describe_adapters;
pub(super) use backend::{has_hardware, open};
