//! Loaded code objects, their kernels, and what a launch passes to one.

use std::ffi::{CString, c_int, c_void};
use std::path::Path;
use std::sync::Arc;

use bytemuck::{NoUninit, Pod, Zeroable};

use super::api::Handle;
use super::{Device, image};
use crate::{Error, Result, file};

/// A code object on a device. It stays loaded while any of its functions lives.
#[derive(Clone, Debug)]
pub struct Module(Arc<Loaded>);

#[derive(Debug)]
struct Loaded {
    device: Device,
    handle: Handle,
    /// HIP may read the image again after loading it.
    _image: Arc<[u8]>,
}

impl Device {
    pub fn load_module_file(&self, path: &Path) -> Result<Module> {
        self.load_module(&file::read(path)?).map_err(|error| error.at(path.display()))
    }

    /// Loads an AMD code object or bundle, or NVIDIA's cubin, fat binary or PTX.
    pub fn load_module(&self, image: &[u8]) -> Result<Module> {
        image::check(image, Some(self.architecture()), &self.facts().name)?;
        // Zeros end PTX, and keep a driver that looks for a header within the image.
        let (image, mut handle) =
            (Arc::<[u8]>::from([image, &[0; 64]].concat()), Handle::default());
        // SAFETY: writes one handle; the image outlives the module.
        self.call("loading a kernel", |c| unsafe { (c.module_load)(&mut handle, image.as_ptr()) })?;
        Ok(Module(Arc::new(Loaded { device: self.clone(), handle, _image: image })))
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        // SAFETY: no function of the module is left.
        self.device.release(|c| unsafe { (c.module_unload)(self.handle) });
    }
}

impl Module {
    /// The `extern "C"` kernel of this name.
    pub fn function(&self, name: &str) -> Result<Function> {
        let symbol =
            CString::new(name).map_err(|_| Error::invalid_input("a kernel's name has a NUL"))?;
        let mut handle = Handle::default();
        // SAFETY: reads a C string and writes one handle.
        self.0.device.call(&format!("looking up kernel `{name}`"), |c| unsafe {
            (c.module_function)(&mut handle, self.0.handle, symbol.as_ptr())
        })?;
        Ok(Function { module: self.clone(), handle, name: name.into() })
    }
}

/// A kernel.
#[derive(Clone, Debug)]
pub struct Function {
    module: Module,
    pub(super) handle: Handle,
    name: Arc<str>,
}

impl Function {
    pub fn name(&self) -> &str {
        &self.name
    }

    fn device(&self) -> &Device {
        &self.module.0.device
    }

    /// Allows launches with up to `bytes` of dynamic shared memory; CUDA needs this above 48 KiB.
    pub fn allow_shared_bytes(&self, bytes: u32) -> Result<()> {
        let runtime = self.device().runtime()?;
        let status = runtime.allow_shared_bytes(self.handle, bytes as c_int);
        runtime.check(status, &format!("giving `{}` {bytes} bytes of shared memory", self.name))
    }

    /// Asks for the largest shared-memory carve-out. A multiprocessor must drain to change its
    /// carve-out, so kernels that are to overlap should agree on it.
    pub fn prefer_shared_memory(&self) -> Result<()> {
        let runtime = self.device().runtime()?;
        runtime.check(runtime.prefer_shared_memory(self.handle), "setting a kernel's carve-out")
    }
}

/// The shape of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Launch {
    /// Blocks. A grid with none launches nothing.
    pub grid: [u32; 3],
    /// Threads in a block.
    pub block: [u32; 3],
    /// Dynamic shared memory per block.
    pub shared_bytes: u32,
    /// Blocks in a cluster, which must divide the grid. From sm_90 on.
    pub cluster: Option<[u32; 3]>,
    /// Programmatic dependent launch: the kernel may start before the previous one in its stream
    /// ends, and orders itself with `griddepcontrol.wait`. From sm_90 on; ignored elsewhere.
    pub overlap: bool,
}

impl Launch {
    /// A one-dimensional launch.
    pub const fn new(blocks: u32, threads: u32) -> Self {
        Self {
            grid: [blocks, 1, 1],
            block: [threads, 1, 1],
            shared_bytes: 0,
            cluster: None,
            overlap: false,
        }
    }
}

/// An encoded tensor map: opaque bytes for [`Arguments::push_tensor_map`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorMap(pub(super) [u64; 16]);

/// A kernel's parameters, or the fields of its one struct, under C's layout rules.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Arguments {
    /// Whole lines, so that the struct's tail padding can be read too.
    lines: Vec<Line>,
    bytes: usize,
    offsets: Vec<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([u8; 64]);

impl Arguments {
    /// Appends a field at its type's alignment and returns its offset.
    pub fn push<T: NoUninit>(&mut self, value: T) -> usize {
        self.push_bytes(bytemuck::bytes_of(&value), align_of::<T>())
    }

    /// Appends a field that device code declares as 128 bytes with `alignas(64)`.
    pub fn push_tensor_map(&mut self, map: &TensorMap) -> usize {
        self.push_bytes(bytemuck::bytes_of(&map.0), align_of::<Line>())
    }

    /// Appends a field at a multiple of `alignment` and returns its offset.
    pub fn push_bytes(&mut self, field: &[u8], alignment: usize) -> usize {
        let offset = self.bytes.next_multiple_of(alignment);
        self.offsets.push(offset);
        self.bytes = offset + field.len();
        self.lines.resize(self.bytes.div_ceil(size_of::<Line>()), Line::zeroed());
        bytemuck::cast_slice_mut(&mut self.lines)[offset..self.bytes].copy_from_slice(field);
        offset
    }

    pub fn as_bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.lines)[..self.bytes]
    }

    /// The address of each. A runtime reads as many as the kernel has parameters, so the first
    /// serves for a struct of them all. An empty C++ struct has one byte.
    pub(super) fn as_parameters(&self) -> Vec<*mut c_void> {
        static EMPTY: Line = Line([0; 64]);
        let start = if self.lines.is_empty() { &raw const EMPTY } else { self.lines.as_ptr() };
        let offsets = if self.offsets.is_empty() { &[0][..] } else { &self.offsets };
        offsets.iter().map(|&offset| start.wrapping_byte_add(offset).cast_mut().cast()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_are_laid_out_as_in_c() {
        let mut arguments = Arguments::default();
        assert_eq!(arguments.push(1u8), 0);
        assert_eq!(arguments.push(2u32), 4);
        assert_eq!(arguments.push([3u64; 2]), 8);
        assert_eq!(arguments.push_tensor_map(&TensorMap([4; 16])), 64);
        assert_eq!(arguments.push(5u16), 192);
        assert_eq!(arguments.as_bytes()[..9], [1, 0, 0, 0, 2, 0, 0, 0, 3]);
        let parameters = arguments.as_parameters();
        assert_eq!(
            (parameters[0].addr() % 64, parameters[4].addr() - parameters[0].addr()),
            (0, 192)
        );
    }
}
