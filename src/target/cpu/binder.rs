//! What kernels are fitted to.

use super::simd::Isa;
use crate::ir::Sizes;
use crate::plan::{BufferId, Plan};

#[derive(Clone, Copy)]
pub struct Binder<'a> {
    pub plan: &'a Plan,
    pub sizes: &'a Sizes,
    /// The length of each buffer.
    pub elements: &'a [usize],
    /// The buffers that stay in cache as they pass between the layers of a band.
    pub passed: &'a [BufferId],
    pub isa: Isa,
    pub threads: usize,
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only AMX reads it"))]
    pub is_eager: bool,
}
