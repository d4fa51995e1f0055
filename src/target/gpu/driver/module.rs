//! Loaded code objects, their kernels, and what a launch passes to one.

use std::ffi::{CString, c_int, c_void};
use std::sync::Arc;

use bytemuck::{NoUninit, Pod, Zeroable};

use super::api::Handle;
use super::{Device, TensorMap};
use crate::{Error, Result};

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
    /// Loads what the compiler made: a cubin or an AMD code object.
    pub fn load_module(&self, image: &[u8]) -> Result<Module> {
        let (image, mut handle) = (Arc::<[u8]>::from(image), Handle::default());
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
            CString::new(name).map_err(|_| Error::internal("a kernel's name has a NUL"))?;
        let mut handle = Handle::default();
        // SAFETY: reads a C string and writes one handle.
        self.0.device.call(&format!("looking up kernel `{name}`"), |c| unsafe {
            (c.module_function)(&mut handle, self.0.handle, symbol.as_ptr())
        })?;
        Ok(Function { module: self.clone(), handle, name: name.into() })
    }
}

/// A kernel. It takes one struct, by value.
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

    /// How many blocks of this launch one multiprocessor holds at once.
    pub fn resident_blocks(&self, launch: &Launch) -> Result<usize> {
        let (threads, mut count) = (launch.block.iter().product::<u32>() as c_int, 0);
        // SAFETY: writes one integer.
        self.device().call("counting resident blocks", |c| unsafe {
            (c.resident_blocks)(&mut count, self.handle, threads, launch.shared_bytes as usize)
        })?;
        Ok(count as usize)
    }
}
