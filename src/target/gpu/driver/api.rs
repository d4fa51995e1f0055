//! What a vendor's runtime provides.
//!
//! HIP's module interface copies CUDA's driver interface, down to constants and status codes. So
//! most calls are one table of functions under two sets of names, and [`Runtime`] holds the rest.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr;

use super::library::entry_points;
use super::{
    Arguments, DeviceAddress, DeviceFacts, DeviceProperties, Launch, TensorMap, TensorMapLayout,
};
use crate::{Error, ErrorKind, Result};

/// An object of the runtime: a context, stream, event, module, function or graph.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub(super) struct Handle(pub *mut c_void);

// SAFETY: handles are never dereferenced here, and both runtimes accept them from any thread.
unsafe impl Send for Handle {}
// SAFETY: as for `Send`.
unsafe impl Sync for Handle {}

impl Default for Handle {
    fn default() -> Self {
        Self(ptr::null_mut())
    }
}

pub(super) const HIP_NAMES: usize = 0;
pub(super) const CUDA_NAMES: usize = 1;

pub(super) const SUCCESS: c_int = 0;
pub(super) const OUT_OF_MEMORY: c_int = 2;
pub(super) const NO_DEVICE: c_int = 100;
pub(super) const NOT_READY: c_int = 600;
/// After these the context is unusable: memory errors, a watchdog's timeout and kernels' faults.
/// 709 is left out: HIP gives it for a stream that does not exist, and goes on working.
const FATAL: &[c_int] =
    &[214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911];

entry_points! {
    /// The calls that the two runtimes share.
    SharedCalls {
        init(c_uint) = ["hipInit", "cuInit"];
        driver_version(*mut c_int) = ["hipDriverGetVersion", "cuDriverGetVersion"];
        device_count(*mut c_int) = ["hipGetDeviceCount", "cuDeviceGetCount"];
        memory_info(*mut usize, *mut usize) = ["hipMemGetInfo", "cuMemGetInfo_v2"];
        allocate(*mut DeviceAddress, usize) = ["hipMalloc", "cuMemAlloc_v2"];
        free(DeviceAddress) = ["hipFree", "cuMemFree_v2"];
        allocate_pinned(*mut *mut u8, usize, c_uint) = ["hipHostMalloc", "cuMemHostAlloc"];
        free_pinned(*mut u8) = ["hipHostFree", "cuMemFreeHost"];
        pin(*mut u8, usize, c_uint) = ["hipHostRegister", "cuMemHostRegister_v2"];
        unpin(*mut u8) = ["hipHostUnregister", "cuMemHostUnregister"];
        upload(DeviceAddress, *const u8, usize, Handle) =
            ["hipMemcpyHtoDAsync", "cuMemcpyHtoDAsync_v2"];
        download(*mut u8, DeviceAddress, usize, Handle) =
            ["hipMemcpyDtoHAsync", "cuMemcpyDtoHAsync_v2"];
        copy(DeviceAddress, DeviceAddress, usize, Handle) =
            ["hipMemcpyDtoDAsync", "cuMemcpyDtoDAsync_v2"];
        fill(DeviceAddress, u8, usize, Handle) = ["hipMemsetD8Async", "cuMemsetD8Async"];
        stream_create(*mut Handle, c_uint) = ["hipStreamCreateWithFlags", "cuStreamCreate"];
        stream_destroy(Handle) = ["hipStreamDestroy", "cuStreamDestroy_v2"];
        stream_synchronize(Handle) = ["hipStreamSynchronize", "cuStreamSynchronize"];
        stream_query(Handle) = ["hipStreamQuery", "cuStreamQuery"];
        stream_wait(Handle, Handle, c_uint) = ["hipStreamWaitEvent", "cuStreamWaitEvent"];
        event_create(*mut Handle, c_uint) = ["hipEventCreateWithFlags", "cuEventCreate"];
        event_destroy(Handle) = ["hipEventDestroy", "cuEventDestroy_v2"];
        event_record(Handle, Handle) = ["hipEventRecord", "cuEventRecord"];
        event_synchronize(Handle) = ["hipEventSynchronize", "cuEventSynchronize"];
        event_query(Handle) = ["hipEventQuery", "cuEventQuery"];
        // CUDA's `_v2` of this call is missing before 12.8.
        event_elapsed(*mut f32, Handle, Handle) = ["hipEventElapsedTime", "cuEventElapsedTime"];
        module_load(*mut Handle, *const u8) = ["hipModuleLoadData", "cuModuleLoadData"];
        module_unload(Handle) = ["hipModuleUnload", "cuModuleUnload"];
        module_function(*mut Handle, Handle, *const c_char) =
            ["hipModuleGetFunction", "cuModuleGetFunction"];
        capture_begin(Handle, c_int) = ["hipStreamBeginCapture", "cuStreamBeginCapture_v2"];
        capture_end(Handle, *mut Handle) = ["hipStreamEndCapture", "cuStreamEndCapture"];
        graph_instantiate(*mut Handle, Handle, u64) =
            ["hipGraphInstantiateWithFlags", "cuGraphInstantiateWithFlags"];
        graph_destroy(Handle) = ["hipGraphDestroy", "cuGraphDestroy"];
        replay_launch(Handle, Handle) = ["hipGraphLaunch", "cuGraphLaunch"];
        replay_destroy(Handle) = ["hipGraphExecDestroy", "cuGraphExecDestroy"];
    }
}

/// One vendor's runtime, loaded and initialised. The defaults describe a runtime without Hopper's
/// features.
pub(super) trait Runtime: Send + Sync {
    fn shared(&self) -> &SharedCalls;

    /// The runtime's words for a status code.
    fn describe(&self, status: c_int) -> String;

    /// Clears this thread's last error. A runtime that keeps it would hand it to its next user, such
    /// as PyTorch, who would take it for their own.
    fn forget_failure(&self) {}

    fn facts(&self, ordinal: c_int) -> Result<DeviceFacts>;

    /// Adds the launch limits, the clock and the PCI position to what the facts tell.
    fn properties(&self, ordinal: c_int, known: DeviceProperties) -> Result<DeviceProperties>;

    /// The context that the whole process shares on a device, where the runtime has contexts.
    fn context(&self, _ordinal: c_int) -> Result<Handle> {
        Ok(Handle::default())
    }

    /// Directs this thread's calls to a device.
    fn make_current(&self, ordinal: c_int, context: Handle) -> c_int;

    /// Lets `function` be launched with this much dynamic shared memory.
    fn allow_shared_bytes(&self, _function: Handle, _bytes: c_int) -> c_int {
        SUCCESS
    }

    /// Gives shared memory all it can take from the L1 cache while `function` runs.
    fn prefer_shared_memory(&self, _function: Handle) -> c_int {
        SUCCESS
    }

    /// # Safety
    /// As for [`super::Stream::launch`].
    unsafe fn launch(
        &self,
        function: Handle,
        launch: &Launch,
        arguments: &Arguments,
        stream: Handle,
    ) -> c_int;

    /// The nodes of a captured graph, if those of its instances can be changed.
    fn editable_nodes(&self, _template: Handle) -> Result<Vec<Handle>> {
        Err(Error::unsupported("this runtime cannot change a graph"))
    }

    /// Gives one of those nodes, which launches `function`, another grid and other arguments.
    fn edit_node(
        &self,
        _graph_and_node: [Handle; 2],
        _function: Handle,
        _grid: [u32; 3],
        _arguments: &Arguments,
    ) -> Result<()> {
        Err(Error::unsupported("this runtime cannot change a graph"))
    }

    fn tensor_map(&self, _layout: &TensorMapLayout) -> Result<TensorMap> {
        Err(Error::unsupported("this GPU has no tensor maps"))
    }

    /// Turns a status into an error that says what we were `doing`.
    fn check(&self, status: c_int, doing: &str) -> Result<()> {
        let kind = match status {
            SUCCESS => return Ok(()),
            OUT_OF_MEMORY => ErrorKind::OutOfMemory,
            NO_DEVICE => ErrorKind::DeviceLost,
            _ if FATAL.contains(&status) => ErrorKind::DeviceLost,
            _ => ErrorKind::Device,
        };
        let cause = self.describe(status);
        self.forget_failure();
        Err(Error::new(kind, format!("the GPU failed while {doing}: {cause} (error {status})")))
    }
}
