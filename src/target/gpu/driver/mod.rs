//! The vendors' runtimes, loaded at run time, behind owning handles.
//!
//! Every handle keeps its [`Device`] alive, may be used from any thread, and frees what it owns
//! when dropped. Device memory is named by plain addresses, as kernels name it.

mod api;
mod architecture;
mod cuda;
mod device;
mod hip;
#[cfg(test)]
mod hip_headers;
pub(super) mod image;
pub(super) mod library;
mod memory;
mod module;
mod properties;
mod stream;

pub use architecture::{Architecture, Family, Vendor};
pub use device::{Device, DeviceFacts};
pub use memory::{DeviceAddress, DeviceBuffer, PinnedBuffer};
pub use module::{Arguments, Function, Launch, Module, TensorMap};
pub use properties::DeviceProperties;
pub use stream::{EditableGraph, Event, Graph, Stream};

pub use crate::target::kernels::tensor_map::{Swizzle, TensorMapLayout};
