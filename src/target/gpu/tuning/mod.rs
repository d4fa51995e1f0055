//! Times kernels on the GPU, for `target::kernels::choice`.

mod bench;
mod chain;
mod rig;
#[cfg(test)]
mod tests;

pub use rig::choose;

use super::driver::DeviceFacts;
use crate::target::kernels::choice;

type Choice<'a> = choice::Choice<'a, DeviceFacts>;
type Contest<'a> = choice::Contest<'a, DeviceFacts>;
