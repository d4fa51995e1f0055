//! The parts of `onnxruntime_ep_c_api.h` that `ort-sys` lacks, as they are in version 1.23.

use std::ffi::{c_char, c_void};

use ort_sys::{
    OrtEpDevice, OrtGraph, OrtHardwareDevice, OrtKernelContext, OrtKeyValuePairs, OrtLogger,
    OrtNode, OrtSessionOptions, OrtStatusPtr as Status,
};

/// Tells ONNX Runtime that our structs end where these do.
pub const VERSION: u32 = 23;

/// A callback that we do not provide.
pub type Absent = Option<unsafe extern "system" fn()>;

/// The start of `OrtEpApi`.
#[repr(C)]
pub struct ProviderApi {
    pub create_device: unsafe extern "system" fn(
        *mut Factory,
        *const OrtHardwareDevice,
        *const OrtKeyValuePairs,
        *const OrtKeyValuePairs,
        *mut *mut OrtEpDevice,
    ) -> Status,
    _release_device: Absent,
    pub add_nodes_to_fuse: unsafe extern "system" fn(
        *mut c_void,
        *const *const OrtNode,
        usize,
        *const FusionOptions,
    ) -> Status,
}

/// `OrtNodeFusionOptions`.
#[repr(C)]
pub struct FusionOptions {
    pub version: u32,
    pub drop_constant_initializers: bool,
}

/// `OrtEpFactory`.
#[repr(C)]
pub struct Factory {
    pub version: u32,
    pub name: extern "system" fn(*const Self) -> *const c_char,
    pub vendor: extern "system" fn(*const Self) -> *const c_char,
    pub supported_devices: unsafe extern "system" fn(
        *mut Self,
        *const *const OrtHardwareDevice,
        usize,
        *mut *mut OrtEpDevice,
        usize,
        *mut usize,
    ) -> Status,
    pub create_provider: unsafe extern "system" fn(
        *mut Self,
        *const *const OrtHardwareDevice,
        *const *const OrtKeyValuePairs,
        usize,
        *const OrtSessionOptions,
        *const OrtLogger,
        *mut *mut Provider,
    ) -> Status,
    pub release_provider: unsafe extern "system" fn(*mut Self, *mut Provider),
    pub vendor_id: extern "system" fn(*const Self) -> u32,
    pub release: extern "system" fn(*const Self) -> *const c_char,
    pub validate_compiled_model: Absent,
    pub create_allocator: unsafe extern "system" fn(
        *mut Self,
        *const c_void,
        *const c_void,
        *mut *mut c_void,
    ) -> Status,
    pub release_allocator: extern "system" fn(*mut Self, *mut c_void),
    pub create_data_transfer: unsafe extern "system" fn(*mut Self, *mut *mut c_void) -> Status,
    pub is_stream_aware: extern "system" fn(*const Self) -> bool,
    pub create_stream: unsafe extern "system" fn(
        *mut Self,
        *const c_void,
        *const c_void,
        *mut *mut c_void,
    ) -> Status,
}

/// `OrtEp`.
#[repr(C)]
pub struct Provider {
    pub version: u32,
    pub name: extern "system" fn(*const Self) -> *const c_char,
    pub capability: unsafe extern "system" fn(*mut Self, *const OrtGraph, *mut c_void) -> Status,
    pub compile: unsafe extern "system" fn(
        *mut Self,
        *const *const OrtGraph,
        *const *const OrtNode,
        usize,
        *mut *mut Kernel,
        *mut *mut OrtNode,
    ) -> Status,
    pub release_kernels: unsafe extern "system" fn(*mut Self, *mut *mut Kernel, usize),
    /// Layouts, dynamic options, the start and end of a run, allocators, streams and compatibility.
    pub optional: [Absent; 8],
}

/// `OrtNodeComputeInfo`.
#[repr(C)]
pub struct Kernel {
    pub version: u32,
    pub create_state: unsafe extern "system" fn(*mut Self, *mut c_void, *mut *mut c_void) -> Status,
    pub compute: unsafe extern "system" fn(*mut Self, *mut c_void, *mut OrtKernelContext) -> Status,
    pub release_state: extern "system" fn(*mut Self, *mut c_void),
}

/// One of the structs above with our state behind it. ONNX Runtime knows only the first field.
#[repr(C)]
pub struct Object<Callbacks, State> {
    callbacks: Callbacks,
    state: State,
}

impl<Callbacks, State> Object<Callbacks, State> {
    pub fn hand_over(callbacks: Callbacks, state: State) -> *mut Callbacks {
        Box::into_raw(Box::new(Self { callbacks, state })).cast()
    }

    /// # Safety
    /// `this` came from [`Self::hand_over`], and is not released while the reference lives.
    pub unsafe fn state<'a>(this: *mut Callbacks) -> &'a State {
        // SAFETY: passed on to the caller.
        unsafe { &(*this.cast::<Self>()).state }
    }

    /// # Safety
    /// `this` is null, or came from [`Self::hand_over`] and is not used again.
    pub unsafe fn release(this: *mut Callbacks) {
        if !this.is_null() {
            // SAFETY: passed on to the caller.
            drop(unsafe { Box::from_raw(this.cast::<Self>()) });
        }
    }
}
