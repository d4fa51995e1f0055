//! DLPack's capsules, through which array libraries lend each other GPU memory.

use std::any::Any;
use std::ffi::{CStr, c_void};
use std::ptr::{self, NonNull};
use std::slice;

use hipwright::target::gpu::driver::Vendor;
use hipwright::target::gpu::interop::Exchange;
use hipwright::target::{DeviceTensor, NativeStream};
use hipwright::tensor::dense_strides;
use hipwright::{DType, Error};
use pyo3::exceptions::{PyBufferError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;
use pyo3::{ffi, intern};

use crate::errors::raise;

const UNUSED: &CStr = c"dltensor";
const USED: &CStr = c"used_dltensor";

pub const CUDA: i32 = 2;
pub const ROCM: i32 = 10;

/// `DLManagedTensor`.
#[repr(C)]
struct Managed {
    data: *mut c_void,
    device: [i32; 2],
    rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// In elements, or null for a dense tensor.
    strides: *const i64,
    byte_offset: u64,
    manager: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Managed)>,
}

/// `DLDataTypeCode`s with their types, which differ in size.
const CODES: [(u8, &[DType]); 5] = {
    use DType::*;
    [
        (0, &[I8, I16, I32, I64]),
        (1, &[U8, U16, U32, U64]),
        (2, &[F16, F32, F64]),
        (4, &[BF16]),
        (6, &[Bool]),
    ]
};

/// A device as DLPack names it.
pub fn device_of(device: &hipwright::target::gpu::driver::Device) -> (i32, i32) {
    let kind = if device.architecture().vendor() == Vendor::Amd { ROCM } else { CUDA };
    (kind, device.ordinal())
}

/// A tensor that its producer keeps alive until this is dropped.
struct Loan(NonNull<Managed>);

// SAFETY: DLPack lets any thread call the deleter, and nothing else is done with the pointer.
unsafe impl Send for Loan {}
// SAFETY: as for `Send`.
unsafe impl Sync for Loan {}

impl Drop for Loan {
    fn drop(&mut self) {
        // SAFETY: a consumer calls the deleter once.
        unsafe { self.0.as_ref().deleter.inspect(|deleter| deleter(self.0.as_ptr())) };
    }
}

/// Borrows a GPU array. Its producer makes `stream` wait until the elements are ready.
pub fn import(
    array: &Bound<PyAny>,
    exchange: &Exchange,
    stream: NativeStream,
) -> PyResult<DeviceTensor> {
    let py = array.py();
    // The protocol calls CUDA's default stream 1.
    let least = usize::from(device_of(exchange.device()).0 == CUDA);
    let keywords = [(intern!(py, "stream"), stream.handle().max(least))].into_py_dict(py)?;
    let capsule = array.call_method(intern!(py, "__dlpack__"), (), Some(&keywords))?;
    // SAFETY: anything but a capsule of that name gives null.
    let pointer = unsafe { ffi::PyCapsule_GetPointer(capsule.as_ptr(), UNUSED.as_ptr()) };
    let loan = Loan(NonNull::new(pointer.cast()).ok_or_else(|| PyErr::fetch(py))?);
    // SAFETY: the new name tells the producer that the tensor is ours to release.
    let managed = unsafe {
        ffi::PyCapsule_SetName(capsule.as_ptr(), USED.as_ptr());
        loan.0.as_ref()
    };
    let list = |start: *const i64| {
        // SAFETY: each list that is present has an entry for each axis.
        let list = (!start.is_null())
            .then(|| unsafe { slice::from_raw_parts(start, managed.rank as usize) });
        Vec::from_iter(list.unwrap_or_default().iter().map(|&size| size as usize))
    };
    let (shape, strides) = (list(managed.shape), list(managed.strides));
    let mut axes = shape.iter().zip(strides).zip(dense_strides(&shape));
    if !shape.contains(&0) && axes.any(|((&length, stride), dense)| length > 1 && stride != dense) {
        let error = Error::invalid_input("a tensor on the GPU must be dense and row-major");
        return Err(raise(error.help("in PyTorch, pass `tensor.contiguous()`")));
    }
    let types = CODES.iter().filter(|(code, _)| *code == managed.code && managed.lanes == 1);
    let dtype =
        types.flat_map(|(_, types)| *types).find(|it| it.size() * 8 == usize::from(managed.bits));
    let dtype = *dtype.ok_or_else(|| PyValueError::new_err("the tensor's type cannot be used"))?;
    let address = managed.data as u64 + managed.byte_offset;
    // SAFETY: the producer vouches for the memory until the loan ends.
    unsafe { exchange.borrow((dtype, &shape), address, Box::new(loan)) }.map_err(raise)
}

#[repr(C)]
struct Export {
    managed: Managed,
    _shape_and_strides: [Vec<i64>; 2],
    _owner: Box<dyn Any + Send>,
}

/// A capsule that lends `tensor`, and drops `owner` when its consumer has finished.
pub fn export<'py>(
    py: Python<'py>,
    tensor: &DeviceTensor,
    device: (i32, i32),
    owner: Box<dyn Any + Send>,
) -> PyResult<Bound<'py, PyAny>> {
    unsafe extern "C" fn delete(managed: *mut Managed) {
        // SAFETY: it is the first field of a boxed `Export`.
        drop(unsafe { Box::from_raw(managed.cast::<Export>()) });
    }
    unsafe extern "C" fn release_if_unused(capsule: *mut ffi::PyObject) {
        // SAFETY: a capsule that still has its first name still owns the tensor.
        unsafe {
            if ffi::PyCapsule_IsValid(capsule, UNUSED.as_ptr()) == 1 {
                delete(ffi::PyCapsule_GetPointer(capsule, UNUSED.as_ptr()).cast());
            }
        }
    }
    let code = CODES.iter().find(|(_, types)| types.contains(&tensor.dtype()));
    let signed = |sizes: &[usize]| Vec::from_iter(sizes.iter().map(|&size| size as i64));
    let (shape, strides) = (signed(tensor.shape()), signed(&dense_strides(tensor.shape())));
    let managed = Managed {
        data: tensor.address() as *mut c_void,
        device: device.into(),
        rank: shape.len() as i32,
        code: code.ok_or_else(|| PyBufferError::new_err("DLPack has no such type"))?.0,
        bits: tensor.dtype().size() as u8 * 8,
        lanes: 1,
        shape: shape.as_ptr(),
        strides: strides.as_ptr(),
        byte_offset: 0,
        manager: ptr::null_mut(),
        deleter: Some(delete),
    };
    let export = Box::new(Export { managed, _shape_and_strides: [shape, strides], _owner: owner });
    // SAFETY: the capsule owns the box, and its name is static.
    unsafe {
        let capsule = ffi::PyCapsule_New(
            Box::into_raw(export).cast(),
            UNUSED.as_ptr(),
            Some(release_if_unused),
        );
        Bound::from_owned_ptr_or_err(py, capsule)
    }
}
