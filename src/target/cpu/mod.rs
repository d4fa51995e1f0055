//! The `cpu` target: SIMD kernels chosen at run time, on a pool of threads.

pub(super) fn open(_: &super::CompileOptions) -> crate::Result<std::sync::Arc<dyn super::Backend>> {
    Err(crate::Error::unsupported("the cpu target is not built yet"))
}
