//! What kernels may ask of an adapter.

use crate::{Error, ErrorKind};

/// Every adapter takes a binding that starts at a multiple of this.
pub const BINDING_ALIGNMENT: usize = 256;

/// The cooperative matrices of f16 operands and f32 sums.
#[derive(Clone, Copy, Debug)]
pub struct Matrices {
    pub side: usize,
    /// The most that a subgroup may have.
    pub threads: usize,
}

#[derive(Clone, Debug)]
pub struct Facts {
    pub name: String,
    pub api: wgpu::Backend,
    /// The name and version of the driver, which compiles the kernels.
    pub driver: String,
    pub is_software: bool,
    /// A guess from the kind of adapter, as no API tells.
    pub multiprocessors: usize,
    /// The most in a workgroup.
    pub threads: usize,
    pub workgroup_bytes: usize,
    /// The most storage buffers that a kernel may bind.
    pub bindings: usize,
    /// The most that one binding holds.
    pub page_bytes: usize,
    pub has_f64: bool,
    /// The least and the greatest.
    pub subgroup_sizes: Option<[usize; 2]>,
    pub matrices: Option<Matrices>,
    /// See `require_whole_loops` in `kernels/wgsl/common.wgsl`.
    pub cuts_long_loops: bool,
}

impl Facts {
    /// How many bindings a buffer takes.
    pub fn pages(&self, bytes: usize) -> usize {
        bytes.div_ceil(self.page_bytes).max(1)
    }

    pub fn too_many_bindings(&self, needed: usize) -> Error {
        let Self { name, bindings, page_bytes, .. } = self;
        let message = format!(
            "a kernel needs {needed} storage bindings of up to {} MiB, and {name} allows {bindings}",
            page_bytes >> 20
        );
        Error::new(ErrorKind::OutOfMemory, message).help("use smaller inputs, or another target")
    }

    pub fn describe(&self) -> String {
        let extras = [
            (self.is_software, "software"),
            (self.subgroup_sizes.is_some(), "subgroups"),
            (self.matrices.is_some(), "cooperative matrices"),
            (self.has_f64, "f64"),
        ];
        let extras: String =
            extras.iter().filter(|it| it.0).map(|it| format!(", {}", it.1)).collect();
        let Self { name, api, bindings, page_bytes, .. } = self;
        format!("{name} ({api}{extras}, {bindings} bindings of {} MiB)", page_bytes >> 20)
    }
}
