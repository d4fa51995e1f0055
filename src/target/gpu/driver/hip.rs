//! AMD's runtime.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::{fs, io, ptr};

use bytemuck::{Pod, Zeroable};

use super::api::{HIP_NAMES, Handle, Runtime, SharedCalls};
use super::library::{self, Search, entry_points};
use super::{Architecture, Arguments, DeviceFacts, DeviceProperties, Launch};
use crate::Result;

pub(super) const LIBRARY: Search = Search {
    title: "AMD's HIP runtime",
    variable: "HIPWRIGHT_HIP_LIBRARY",
    names: if cfg!(windows) {
        &["amdhip64_7.dll", "amdhip64_6.dll"]
    } else {
        &["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"]
    },
    wheel_folders: &["_rocm_sdk_core/lib", "_rocm_sdk_core/bin", "torch/lib"],
    help: "install ROCm 6 or later (its package `hip-runtime-amd` is enough)",
};

entry_points! {
    HipCalls {
        last_error() = ["hipGetLastError"];
        set_device(c_int) = ["hipSetDevice"];
        properties(*mut Properties, c_int) = ["hipGetDevicePropertiesR0600"];
        launch(
            Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle,
            *mut *mut c_void, *mut *mut c_void
        ) = ["hipModuleLaunchKernel"];
    }
}

/// The fields that we read of `hipDeviceProp_tR0600`, whose layout HIP 6 and 7 share.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Properties {
    pub name: [u8; 256],
    _identifiers: [u32; 8],
    pub total_memory: u64,
    pub shared_per_block: u64,
    _registers_and_pitch: [u32; 4],
    pub threads_per_block: u32,
    pub block_limits: [u32; 3],
    pub grid_limits: [u32; 3],
    pub clock_khz: u32,
    _versions_and_alignments: [u32; 9],
    pub multiprocessors: u32,
    _timeout: u32,
    pub integrated: u32,
    _textures: [[u32; 23]; 2],
    pub pci_bus: u32,
    pub pci_device: u32,
    _bus_and_clocks: [u32; 6],
    pub l2_bytes: u32,
    _capabilities: [[u32; 27]; 5],
    pub architecture: [u8; 256],
    pub shared_per_multiprocessor: u64,
    _amd_only: [u32; 12],
}

const _: () = {
    assert!(size_of::<Properties>() == 1472);
    assert!(std::mem::offset_of!(Properties, clock_khz) == 348);
    assert!(std::mem::offset_of!(Properties, pci_bus) == 584);
    assert!(std::mem::offset_of!(Properties, multiprocessors) == 388);
    assert!(std::mem::offset_of!(Properties, l2_bytes) == 616);
    assert!(std::mem::offset_of!(Properties, architecture) == 1160);
};

pub(super) struct Hip {
    shared: SharedCalls,
    calls: HipCalls,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Hip {
    fn read_properties(&self, ordinal: c_int) -> Result<Properties> {
        let mut properties = Properties::zeroed();
        // SAFETY: `Properties` has the size and alignment of the C struct.
        let status = unsafe { (self.calls.properties)(&mut properties, ordinal) };
        self.check(status, "reading its properties").map(|()| properties)
    }

    pub(super) fn load() -> Result<Self> {
        let library = library::keep(LIBRARY.load_runtime()?);
        Ok(Self {
            shared: SharedCalls::load(library, HIP_NAMES)?,
            calls: HipCalls::load(library, 0)?,
            // SAFETY: the type repeats the header, and the library stays loaded.
            error_string: unsafe { library::function(library, "hipGetErrorString")? },
        })
    }
}

impl Runtime for Hip {
    fn shared(&self) -> &SharedCalls {
        &self.shared
    }

    fn describe(&self, status: c_int) -> String {
        // SAFETY: HIP returns a static C string for any code.
        unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy().into_owned()
    }

    fn forget_failure(&self) {
        // SAFETY: takes no arguments.
        unsafe { (self.calls.last_error)() };
    }

    fn facts(&self, ordinal: c_int) -> Result<DeviceFacts> {
        let properties = self.read_properties(ordinal)?;
        let text = |bytes| CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy();
        let architecture: Architecture = text(&properties.architecture).parse()?;
        Ok(DeviceFacts {
            name: text(&properties.name).into_owned(),
            multiprocessors: properties.multiprocessors as usize,
            shared_bytes_per_block: properties.shared_per_block as usize,
            shared_bytes_per_multiprocessor: properties.shared_per_multiprocessor as usize,
            l2_bytes: properties.l2_bytes as usize,
            memory_bytes: properties.total_memory as usize,
            integrated: properties.integrated != 0,
            ..DeviceFacts::typical(architecture)
        })
    }

    fn properties(&self, ordinal: c_int, known: DeviceProperties) -> Result<DeviceProperties> {
        let properties = self.read_properties(ordinal)?;
        Ok(DeviceProperties {
            max_threads_per_block: properties.threads_per_block as usize,
            max_threads_dim: properties.block_limits.map(|limit| limit as usize),
            max_grid_size: properties.grid_limits.map(|limit| limit as usize),
            clock_rate: properties.clock_khz as usize,
            pci_bus_id: properties.pci_bus as usize,
            pci_device_id: properties.pci_device as usize,
            ..known
        })
    }

    fn make_current(&self, ordinal: c_int, _context: Handle) -> c_int {
        // SAFETY: takes no pointers.
        unsafe { (self.calls.set_device)(ordinal) }
    }

    unsafe fn launch(
        &self,
        function: Handle,
        launch: &Launch,
        arguments: &Arguments,
        stream: Handle,
    ) -> c_int {
        let ([gx, gy, gz], [bx, by, bz]) = (launch.grid, launch.block);
        let mut parameters = arguments.as_parameters();
        let (parameters, extra) = (parameters.as_mut_ptr(), ptr::null_mut());
        let shared = launch.shared_bytes;
        // SAFETY: the caller vouches for the kernel; HIP copies the parameter before it returns.
        unsafe {
            (self.calls.launch)(function, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra)
        }
    }
}

/// The likeliest reason that HIP sees no device.
pub(super) fn setup_advice() -> String {
    let opened = fs::File::options().read(true).write(true).open("/dev/kfd");
    advice(opened.err().map(|it| it.kind()), std::env::var("HSA_OVERRIDE_GFX_VERSION").ok())
}

fn advice(kfd_failure: Option<io::ErrorKind>, overridden: Option<String>) -> String {
    match kfd_failure {
        Some(io::ErrorKind::PermissionDenied) => {
            "you may not open /dev/kfd: join the groups `render` and `video`, then log in again".into()
        }
        Some(_) if cfg!(target_os = "linux") => "there is no /dev/kfd: load the `amdgpu` driver, \
             and give a container `--device /dev/kfd --device /dev/dri`"
            .into(),
        _ => match overridden {
            Some(version) => format!("check that HSA_OVERRIDE_GFX_VERSION={version} suits your card"),
            None => "check HIP_VISIBLE_DEVICES and ROCR_VISIBLE_DEVICES; a card that ROCm does \
                       not list may need HSA_OVERRIDE_GFX_VERSION (10.3.0 for RDNA 2, 11.0.0 for RDNA 3)"
                .into(),
        },
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn each_usual_fault_has_its_remedy() {
        for (kfd_failure, overridden, remedy) in [
            (Some(io::ErrorKind::PermissionDenied), Some("10.3.0"), "join the groups"),
            (Some(io::ErrorKind::NotFound), None, "--device /dev/kfd"),
            (None, Some("9.0.0"), "HSA_OVERRIDE_GFX_VERSION=9.0.0 suits"),
            (None, None, "may need HSA_OVERRIDE_GFX_VERSION"),
        ] {
            assert!(advice(kfd_failure, overridden.map(String::from)).contains(remedy), "{remedy}");
        }
    }
}
