//! DLPack's capsules, through which array libraries lend each other GPU memory.

use std::any::Any;
use std::ffi::{CStr, c_void};
use std::ptr::{self, NonNull};
use std::slice;

use hipwright::onnx::ElementType;
use hipwright::target::gpu::driver::{Device, Vendor};
use hipwright::target::gpu::interop::Exchange;
use hipwright::target::{DeviceTensor, NativeStream};
use hipwright::tensor::{Narrow, dense_strides};
use hipwright::{DType, Error};
use pyo3::exceptions::{PyBufferError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;
use pyo3::{ffi, intern};

use crate::errors::raise;

/// The first with 8-bit floats.
const VERSION: (u32, u32) = (1, 1);
const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

pub const CPU: i32 = 1;
pub const CUDA: i32 = 2;
pub const ROCM: i32 = 10;
pub const CUDA_MANAGED: i32 = 13;

/// `DLTensor`.
#[repr(C)]
struct View {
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
}

type Deleter<M> = Option<unsafe extern "C" fn(*mut M)>;

/// `DLManagedTensor`, from before 1.0.
#[repr(C)]
struct Legacy {
    view: View,
    manager: *mut c_void,
    deleter: Deleter<Self>,
}

/// `DLManagedTensorVersioned`. Another major version keeps only the fields up to the deleter.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    manager: *mut c_void,
    deleter: Deleter<Self>,
    flags: u64,
    view: View,
}

/// What a capsule holds.
trait Managed: Sized + 'static {
    /// The capsule's name before and after a consumer has taken it.
    const NAMES: [&CStr; 2];
    fn deleter(&self) -> Deleter<Self>;
    /// With its flags. Nothing if the version is unknown.
    fn view(&self) -> Option<(&View, u64)>;
}

impl Managed for Legacy {
    const NAMES: [&CStr; 2] = [c"dltensor", c"used_dltensor"];

    fn deleter(&self) -> Deleter<Self> {
        self.deleter
    }

    fn view(&self) -> Option<(&View, u64)> {
        Some((&self.view, 0))
    }
}

impl Managed for Versioned {
    const NAMES: [&CStr; 2] = [c"dltensor_versioned", c"used_dltensor_versioned"];

    fn deleter(&self) -> Deleter<Self> {
        self.deleter
    }

    fn view(&self) -> Option<(&View, u64)> {
        (self.version[0] == VERSION.0).then_some((&self.view, self.flags))
    }
}

/// `DLDataTypeCode`s with their types, which differ in size.
const CODES: [(u8, &[ElementType]); 10] = {
    use DType::*;
    use ElementType::{Narrow as Stored, Plain};
    [
        (0, &[Plain(I8), Plain(I16), Plain(I32), Plain(I64)]),
        (1, &[Plain(U8), Plain(U16), Plain(U32), Plain(U64)]),
        (2, &[Plain(F16), Plain(F32), Plain(F64)]),
        (4, &[Plain(BF16)]),
        (6, &[Plain(Bool)]),
        (10, &[Stored(Narrow::Float8E4M3)]),
        (11, &[Stored(Narrow::Float8E4M3Fnuz)]),
        (12, &[Stored(Narrow::Float8E5M2)]),
        (13, &[Stored(Narrow::Float8E5M2Fnuz)]),
        (14, &[Stored(Narrow::Float8E8M0)]),
    ]
};

/// A device as DLPack names it.
pub fn device_of(device: &Device) -> (i32, i32) {
    let kind = if device.architecture().vendor() == Vendor::Amd { ROCM } else { CUDA };
    (kind, device.ordinal())
}

/// An array on a GPU, whoever owns it.
#[derive(Clone)]
pub struct Elements {
    pub tensor: DeviceTensor,
    pub element: ElementType,
    pub is_read_only: bool,
}

impl Elements {
    pub fn writable(&self) -> PyResult<&DeviceTensor> {
        let refusal = || PyValueError::new_err("the array is read-only");
        (!self.is_read_only).then_some(&self.tensor).ok_or_else(refusal)
    }
}

/// A tensor that its producer keeps alive until this is dropped.
struct Loan<M: Managed>(NonNull<M>);

// SAFETY: DLPack lets any thread call the deleter, and nothing else is done with the pointer.
unsafe impl<M: Managed> Send for Loan<M> {}
// SAFETY: as for `Send`.
unsafe impl<M: Managed> Sync for Loan<M> {}

impl<M: Managed> Drop for Loan<M> {
    fn drop(&mut self) {
        // SAFETY: a consumer calls the deleter once.
        unsafe { self.0.as_ref().deleter().inspect(|deleter| deleter(self.0.as_ptr())) };
    }
}

/// Borrows a GPU array. Its producer makes `stream` wait until the elements are ready.
pub fn import(
    array: &Bound<PyAny>,
    exchange: &Exchange,
    stream: NativeStream,
) -> PyResult<Elements> {
    let py = array.py();
    // The protocol calls CUDA's default stream 1.
    let least = usize::from(device_of(exchange.device()).0 == CUDA);
    let keywords = [(intern!(py, "stream"), stream.handle().max(least))].into_py_dict(py)?;
    let ask = || array.call_method(intern!(py, "__dlpack__"), (), Some(&keywords));
    keywords.set_item(intern!(py, "max_version"), VERSION)?;
    let capsule = match ask() {
        // This is how the protocol tells a producer from before 1.0.
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            keywords.del_item(intern!(py, "max_version")).and_then(|()| ask())?
        }
        other => other?,
    };
    // SAFETY: it takes any object.
    match unsafe { ffi::PyCapsule_IsValid(capsule.as_ptr(), Versioned::NAMES[0].as_ptr()) } {
        0 => consume::<Legacy>(&capsule, exchange),
        _ => consume::<Versioned>(&capsule, exchange),
    }
}

fn consume<M: Managed>(capsule: &Bound<PyAny>, exchange: &Exchange) -> PyResult<Elements> {
    let [unused, used] = M::NAMES.map(CStr::as_ptr);
    // SAFETY: anything but a capsule of that name gives null.
    let pointer = unsafe { ffi::PyCapsule_GetPointer(capsule.as_ptr(), unused) };
    let loan = Loan::<M>(NonNull::new(pointer.cast()).ok_or_else(|| PyErr::fetch(capsule.py()))?);
    // SAFETY: the new name tells the producer that the tensor is ours to release.
    let managed = unsafe {
        ffi::PyCapsule_SetName(capsule.as_ptr(), used);
        loan.0.as_ref()
    };
    let (view, flags) =
        managed.view().ok_or_else(|| PyBufferError::new_err("its DLPack version is too new"))?;
    let list = |start: *const i64| {
        // SAFETY: each list that is present has an entry for each axis.
        let list =
            (!start.is_null()).then(|| unsafe { slice::from_raw_parts(start, view.rank as usize) });
        Vec::from_iter(list.unwrap_or_default().iter().map(|&size| size as usize))
    };
    let (shape, strides) = (list(view.shape), list(view.strides));
    let mut axes = shape.iter().zip(strides).zip(dense_strides(&shape));
    if !shape.contains(&0) && axes.any(|((&length, stride), dense)| length > 1 && stride != dense) {
        let error = Error::invalid_input("a tensor on the GPU must be dense and row-major");
        return Err(raise(error.help("in PyTorch, pass `tensor.contiguous()`")));
    }
    let types = CODES.iter().filter(|(code, _)| *code == view.code && view.lanes == 1);
    let element =
        types.flat_map(|(_, types)| *types).find(|it| it.bits() == usize::from(view.bits));
    let element =
        *element.ok_or_else(|| PyValueError::new_err("the tensor's type cannot be used"))?;
    let address = view.data as u64 + view.byte_offset;
    // SAFETY: the producer vouches for the memory until the loan ends.
    let tensor = unsafe { exchange.borrow((element.storage(), &shape), address, Box::new(loan)) };
    Ok(Elements { tensor: tensor.map_err(raise)?, element, is_read_only: flags & READ_ONLY != 0 })
}

#[repr(C)]
struct Export<M> {
    managed: M,
    _shape_and_strides: [Vec<i64>; 2],
    _owners: (DeviceTensor, Option<Box<dyn Any + Send>>),
}

/// A capsule that lends `elements`, and drops `lender` when its consumer has finished. Without a
/// lender they are a copy, which the consumer alone has.
pub fn export<'py>(
    py: Python<'py>,
    (elements, device): (&Elements, (i32, i32)),
    max_version: Option<(u32, u32)>,
    lender: Option<Box<dyn Any + Send>>,
) -> PyResult<Bound<'py, PyAny>> {
    let Elements { tensor, element, is_read_only } = elements;
    let code = CODES.iter().find(|(_, types)| types.contains(element));
    let signed = |sizes: &[usize]| Vec::from_iter(sizes.iter().map(|&size| size as i64));
    let lists = [signed(tensor.shape()), signed(&dense_strides(tensor.shape()))];
    let view = View {
        data: if tensor.bytes() == 0 { ptr::null_mut() } else { tensor.address() as *mut c_void },
        device: device.into(),
        rank: lists[0].len() as i32,
        code: code.ok_or_else(|| PyBufferError::new_err("DLPack has no such type"))?.0,
        bits: element.bits() as u8,
        lanes: 1,
        shape: lists[0].as_ptr(),
        strides: lists[1].as_ptr(),
        byte_offset: 0,
    };
    let flags = READ_ONLY * u64::from(*is_read_only) + IS_COPIED * u64::from(lender.is_none());
    let _owners = (tensor.clone(), lender);
    if max_version.is_some_and(|(major, _)| major >= VERSION.0) {
        let managed = Versioned {
            version: VERSION.into(),
            manager: ptr::null_mut(),
            deleter: Some(delete),
            flags,
            view,
        };
        capsule(py, Export { managed, _shape_and_strides: lists, _owners })
    } else if *is_read_only {
        Err(PyBufferError::new_err("DLPack before 1.0 cannot lend an array that is read-only"))
    } else {
        let managed = Legacy { view, manager: ptr::null_mut(), deleter: Some(delete) };
        capsule(py, Export { managed, _shape_and_strides: lists, _owners })
    }
}

unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: it is the first field of a boxed `Export`.
    drop(unsafe { Box::from_raw(managed.cast::<Export<M>>()) });
}

fn capsule<M: Managed>(py: Python<'_>, export: Export<M>) -> PyResult<Bound<'_, PyAny>> {
    unsafe extern "C" fn release_if_unused<M: Managed>(capsule: *mut ffi::PyObject) {
        let unused = M::NAMES[0].as_ptr();
        // SAFETY: a capsule that still has its first name still owns the tensor.
        unsafe {
            if ffi::PyCapsule_IsValid(capsule, unused) == 1 {
                delete::<M>(ffi::PyCapsule_GetPointer(capsule, unused).cast());
            }
        }
    }
    let pointer = Box::into_raw(Box::new(export)).cast();
    // SAFETY: the capsule owns the box, and its name is static.
    unsafe {
        let capsule =
            ffi::PyCapsule_New(pointer, M::NAMES[0].as_ptr(), Some(release_if_unused::<M>));
        Bound::from_owned_ptr_or_err(py, capsule)
    }
}
