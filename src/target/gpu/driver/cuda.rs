//! NVIDIA's driver.
//!
//! Structs and constants come from `cudarc`. Its loader is not used: it panics on a missing library
//! or function, cannot be pointed at a file, and reads status codes as a closed Rust enum.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::{mem, ptr};

use cudarc::driver::sys::{
    CUDA_KERNEL_NODE_PARAMS_v2_st as KernelNode, CUdevice_attribute as DeviceAttribute,
    CUfunction_attribute as FunctionAttribute, CUlaunchAttribute, CUlaunchAttributeID,
    CUlaunchConfig, CUtensorMap, CUtensorMapDataType, CUtensorMapFloatOOBfill,
    CUtensorMapInterleave, CUtensorMapL2promotion, CUtensorMapSwizzle,
};

use super::api::{CUDA_NAMES, Handle, Runtime, SharedCalls};
use super::library::{self, Search, entry_points};
use super::{
    Architecture, Arguments, DeviceAddress, DeviceFacts, DeviceProperties, Launch, Swizzle,
    TensorMap, TensorMapLayout,
};
use crate::{DType, Error, Result};

pub(super) const LIBRARY: Search = Search {
    title: "NVIDIA's driver",
    variable: "HIPWRIGHT_CUDA_LIBRARY",
    names: if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so.1"] },
    wheel_folders: &[],
    help: "install driver 525 or later, and give a container `--gpus all`",
};

pub(super) const SETUP_ADVICE: &str =
    "check that `nvidia-smi` lists the card and that CUDA_VISIBLE_DEVICES does not hide it";

const EDITING: &str = "changing a graph";

entry_points! {
    CudaCalls {
        error_string(c_int, *mut *const c_char) = ["cuGetErrorString"];
        device(*mut c_int, c_int) = ["cuDeviceGet"];
        device_name(*mut u8, c_int, c_int) = ["cuDeviceGetName"];
        device_attribute(*mut c_int, DeviceAttribute, c_int) = ["cuDeviceGetAttribute"];
        device_memory(*mut usize, c_int) = ["cuDeviceTotalMem_v2"];
        primary_context(*mut Handle, c_int) = ["cuDevicePrimaryCtxRetain"];
        set_context(Handle) = ["cuCtxSetCurrent"];
        set_function_attribute(Handle, FunctionAttribute, c_int) = ["cuFuncSetAttribute"];
        launch(*const CUlaunchConfig, Handle, *mut *mut c_void, *mut *mut c_void) =
            ["cuLaunchKernelEx"];
        graph_nodes(Handle, *mut Handle, *mut usize) = ["cuGraphGetNodes"];
        node_parameters(Handle, *mut KernelNode) = ["cuGraphKernelNodeGetParams_v2"];
        set_node_parameters(Handle, Handle, *const KernelNode) = ["cuGraphExecKernelNodeSetParams_v2"];
        encode_tiled(
            *mut CUtensorMap, CUtensorMapDataType, u32, DeviceAddress, *const u64, *const u64,
            *const u32, *const u32,
            CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill
        ) = ["cuTensorMapEncodeTiled"];
    }
}

pub(super) struct Cuda {
    shared: SharedCalls,
    calls: CudaCalls,
}

impl Cuda {
    pub(super) fn load() -> Result<Self> {
        let library = library::keep(LIBRARY.load_runtime()?);
        Ok(Self {
            shared: SharedCalls::load(library, CUDA_NAMES)?,
            calls: CudaCalls::load(library, 0)?,
        })
    }

    fn attribute(&self, device: c_int, attribute: DeviceAttribute) -> Result<usize> {
        let mut value = 0;
        // SAFETY: writes one integer.
        let status = unsafe { (self.calls.device_attribute)(&mut value, attribute, device) };
        self.check(status, "reading its properties").map(|()| value as usize)
    }

    fn device(&self, ordinal: c_int) -> Result<c_int> {
        let mut device = 0;
        // SAFETY: writes one integer.
        self.check(unsafe { (self.calls.device)(&mut device, ordinal) }, "looking up a device")?;
        Ok(device)
    }
}

impl Runtime for Cuda {
    fn shared(&self) -> &SharedCalls {
        &self.shared
    }

    fn describe(&self, status: c_int) -> String {
        let mut text = ptr::null();
        // SAFETY: writes null or the address of a static C string.
        let text = unsafe {
            (self.calls.error_string)(status, &mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        text.to_string_lossy().into_owned()
    }

    fn facts(&self, ordinal: c_int) -> Result<DeviceFacts> {
        use DeviceAttribute as A;
        const DOING: &str = "reading its properties";
        let device = self.device(ordinal)?;
        let read = |attribute| self.attribute(device, attribute);
        let (mut name, mut memory_bytes) = ([0; 256], 0);
        // SAFETY: each call writes within its first argument.
        unsafe {
            self.check((self.calls.device_name)(name.as_mut_ptr(), 255, device), DOING)?;
            self.check((self.calls.device_memory)(&mut memory_bytes, device), DOING)?;
        }
        let major = read(A::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = read(A::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let architecture: Architecture = format!("sm_{major}{minor}").parse()?;
        Ok(DeviceFacts {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            multiprocessors: read(A::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes_per_block: read(A::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            shared_bytes_per_multiprocessor: read(
                A::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR,
            )?,
            l2_bytes: read(A::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?,
            memory_bytes,
            integrated: read(A::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
            ..DeviceFacts::typical(architecture)
        })
    }

    fn properties(&self, ordinal: c_int, known: DeviceProperties) -> Result<DeviceProperties> {
        use DeviceAttribute as A;
        let device = self.device(ordinal)?;
        let read = |attribute| self.attribute(device, attribute);
        Ok(DeviceProperties {
            max_threads_per_block: read(A::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?,
            max_threads_dim: [
                read(A::CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X)?,
                read(A::CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y)?,
                read(A::CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z)?,
            ],
            max_grid_size: [
                read(A::CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X)?,
                read(A::CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y)?,
                read(A::CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z)?,
            ],
            clock_rate: read(A::CU_DEVICE_ATTRIBUTE_CLOCK_RATE)?,
            pci_bus_id: read(A::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?,
            pci_device_id: read(A::CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?,
            ..known
        })
    }

    fn context(&self, ordinal: c_int) -> Result<Handle> {
        let mut context = Handle::default();
        // SAFETY: writes one handle. The context is kept until the process ends, as the CUDA
        // runtime keeps it: making one takes hundreds of milliseconds.
        let status = unsafe { (self.calls.primary_context)(&mut context, self.device(ordinal)?) };
        self.check(status, "creating a context").map(|()| context)
    }

    fn make_current(&self, _ordinal: c_int, context: Handle) -> c_int {
        // SAFETY: contexts are never released.
        unsafe { (self.calls.set_context)(context) }
    }

    fn allow_shared_bytes(&self, function: Handle, bytes: c_int) -> c_int {
        let attribute = FunctionAttribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the function's owner keeps its module loaded.
        unsafe { (self.calls.set_function_attribute)(function, attribute, bytes) }
    }

    fn prefer_shared_memory(&self, function: Handle) -> c_int {
        let attribute = FunctionAttribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
        let percent = 100;
        // SAFETY: the function's owner keeps its module loaded.
        unsafe { (self.calls.set_function_attribute)(function, attribute, percent) }
    }

    unsafe fn launch(
        &self,
        function: Handle,
        launch: &Launch,
        arguments: &Arguments,
        stream: Handle,
    ) -> c_int {
        let mut parameters = arguments.as_parameters();
        // SAFETY: the caller vouches for the kernel; CUDA copies the parameter before it returns.
        with_config(launch, stream, |config| unsafe {
            (self.calls.launch)(config, function, parameters.as_mut_ptr(), ptr::null_mut())
        })
    }

    fn editable_nodes(&self, template: Handle) -> Result<Vec<Handle>> {
        let mut count = 0;
        // SAFETY: writes one count.
        let status = unsafe { (self.calls.graph_nodes)(template, ptr::null_mut(), &mut count) };
        self.check(status, EDITING)?;
        let mut nodes = vec![Handle::default(); count];
        // SAFETY: writes at most `count` handles.
        let status = unsafe { (self.calls.graph_nodes)(template, nodes.as_mut_ptr(), &mut count) };
        self.check(status, EDITING)?;
        Ok(nodes)
    }

    fn edit_node(
        &self,
        [graph, node]: [Handle; 2],
        function: Handle,
        grid: [u32; 3],
        arguments: &Arguments,
    ) -> Result<()> {
        // SAFETY: the struct is numbers and pointers.
        let mut kernel: KernelNode = unsafe { mem::zeroed() };
        // SAFETY: writes that struct.
        self.check(unsafe { (self.calls.node_parameters)(node, &mut kernel) }, EDITING)?;
        // CUDA lists nodes in the order of their capture, but does not promise to.
        if kernel.func.cast() != function.0 {
            return Err(Error::unsupported("the driver lists a graph's nodes out of order"));
        }
        let mut parameters = arguments.as_parameters();
        [kernel.gridDimX, kernel.gridDimY, kernel.gridDimZ] = grid;
        (kernel.kernelParams, kernel.extra) = (parameters.as_mut_ptr(), ptr::null_mut());
        // SAFETY: nothing runs, and CUDA copies the parameter before it returns.
        self.check(unsafe { (self.calls.set_node_parameters)(graph, node, &kernel) }, EDITING)
    }

    fn tensor_map(&self, layout: &TensorMapLayout) -> Result<TensorMap> {
        layout.check_ranks()?;
        let mut map = CUtensorMap { opaque: [0; 16] };
        let dtype = match layout.dtype {
            DType::F16 => CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
            DType::BF16 => CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
            DType::F32 => CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
            DType::F64 => CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT64,
            DType::Bool | DType::I8 | DType::U8 | DType::F8 => {
                CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT8
            }
            DType::I16 | DType::U16 => CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
            DType::I32 | DType::U32 => CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT32,
            DType::I64 | DType::U64 => CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT64,
        };
        let swizzle = match layout.swizzle {
            Swizzle::None => CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_NONE,
            Swizzle::Bytes32 => CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_32B,
            Swizzle::Bytes64 => CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_64B,
            Swizzle::Bytes128 => CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
        };
        let interleave = CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE;
        let promotion = CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
        let zero_fill = CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
        let (rank, address) = (layout.sizes.len() as u32, layout.address);
        let (sizes, strides) = (layout.sizes.as_ptr(), layout.byte_strides.as_ptr());
        let unit_steps = [1; TensorMapLayout::MAX_RANK];
        // SAFETY: `check_ranks` saw that every list has the length that the rank implies.
        #[rustfmt::skip]
        let status = unsafe {
            (self.calls.encode_tiled)(
                &mut map, dtype, rank, address, sizes, strides, layout.tile.as_ptr(),
                unit_steps.as_ptr(), interleave, swizzle, promotion, zero_fill,
            )
        };
        self.check(status, "encoding a tensor map").map_err(|e| e.at(format!("{layout:?}")))?;
        Ok(TensorMap(map.opaque))
    }
}

/// Calls `call` with CUDA's form of `launch`, which points into this function's frame.
fn with_config(
    launch: &Launch,
    stream: Handle,
    call: impl FnOnce(&CUlaunchConfig) -> c_int,
) -> c_int {
    // SAFETY: all zeros is the attribute `IGNORE`.
    let mut attributes: [CUlaunchAttribute; 2] = unsafe { mem::zeroed() };
    let mut count = 0;
    if let Some([x, y, z]) = launch.cluster {
        attributes[count].id = CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
        attributes[count].value.clusterDim.x = x;
        attributes[count].value.clusterDim.y = y;
        attributes[count].value.clusterDim.z = z;
        count += 1;
    }
    if launch.overlap {
        attributes[count].id =
            CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        attributes[count].value.programmaticStreamSerializationAllowed = 1;
        count += 1;
    }
    call(&CUlaunchConfig {
        gridDimX: launch.grid[0],
        gridDimY: launch.grid[1],
        gridDimZ: launch.grid[2],
        blockDimX: launch.block[0],
        blockDimY: launch.block[1],
        blockDimZ: launch.block[2],
        sharedMemBytes: launch.shared_bytes,
        hStream: stream.0.cast(),
        attrs: attributes.as_mut_ptr(),
        numAttrs: count as u32,
    })
}
