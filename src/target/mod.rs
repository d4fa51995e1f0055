//! The places where a program can run.

pub mod cpu;
pub mod gpu;
