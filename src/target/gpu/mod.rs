//! The `gpu` target: generated HIP C++, compiled by hipRTC on AMD and NVRTC on NVIDIA.

pub(super) fn open(_: &super::CompileOptions) -> crate::Result<std::sync::Arc<dyn super::Backend>> {
    Err(crate::Error::unsupported("the gpu target is not built yet"))
}

pub mod codegen;
pub mod compiler;
pub mod driver;
pub mod families;
