//! Host tensors and their types, to and from NumPy's.

use std::ffi::c_int;
use std::{ptr, slice};

use hipwright::onnx::ElementType;
use hipwright::tensor::Narrow;
use hipwright::{DType, Tensor};
use numpy::npyffi::{
    _PyArray_GET_ITEM_DATA, NPY_ARRAY_CARRAY, NpyTypes, PY_ARRAY_API, get_type_object, npy_intp,
};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::errors::raise;

/// The likeliest come first. NumPy has those from bfloat16 onwards from `ml_dtypes`.
const NAMES: [(ElementType, &str); 25] = {
    use ElementType::{Narrow as Stored, Plain};
    [
        (Plain(DType::F32), "float32"),
        (Plain(DType::I64), "int64"),
        (Plain(DType::F16), "float16"),
        (Plain(DType::I32), "int32"),
        (Plain(DType::Bool), "bool"),
        (Plain(DType::U8), "uint8"),
        (Plain(DType::I8), "int8"),
        (Plain(DType::F64), "float64"),
        (Plain(DType::I16), "int16"),
        (Plain(DType::U16), "uint16"),
        (Plain(DType::U32), "uint32"),
        (Plain(DType::U64), "uint64"),
        (Plain(DType::BF16), "bfloat16"),
        (Stored(Narrow::Float8E4M3), "float8_e4m3fn"),
        (Stored(Narrow::Float8E4M3Fnuz), "float8_e4m3fnuz"),
        (Stored(Narrow::Float8E5M2), "float8_e5m2"),
        (Stored(Narrow::Float8E5M2Fnuz), "float8_e5m2fnuz"),
        (Stored(Narrow::Float8E8M0), "float8_e8m0fnu"),
        (Stored(Narrow::Float6E2M3), "float6_e2m3fn"),
        (Stored(Narrow::Float6E3M2), "float6_e3m2fn"),
        (Stored(Narrow::Float4E2M1), "float4_e2m1fn"),
        (Stored(Narrow::Int4), "int4"),
        (Stored(Narrow::Uint4), "uint4"),
        (Stored(Narrow::Int2), "int2"),
        (Stored(Narrow::Uint2), "uint2"),
    ]
};

fn dtypes(py: Python<'_>) -> PyResult<&'static [(ElementType, Py<PyArrayDescr>)]> {
    static DTYPES: PyOnceLock<Vec<(ElementType, Py<PyArrayDescr>)>> = PyOnceLock::new();
    let known = DTYPES.get_or_try_init(py, || {
        py.import("ml_dtypes")?;
        let entry = |&(element, name)| Ok((element, PyArrayDescr::new(py, name)?.unbind()));
        NAMES.iter().map(entry).collect::<PyResult<_>>()
    });
    known.map(Vec::as_slice)
}

pub fn dtype(py: Python<'_>, element: ElementType) -> PyResult<Bound<'_, PyArrayDescr>> {
    let found = dtypes(py)?.iter().find(|(known, _)| *known == element);
    let unnamed = || PyValueError::new_err(format!("NumPy has no type for {element:?}"));
    Ok(found.ok_or_else(unnamed)?.1.bind(py).clone())
}

/// The type that anything `numpy.dtype` takes stands for.
pub fn element_type(dtype: &Bound<PyAny>) -> PyResult<ElementType> {
    element_of(&PyArrayDescr::new(dtype.py(), dtype)?)
}

fn element_of(dtype: &Bound<PyArrayDescr>) -> PyResult<ElementType> {
    let known = dtypes(dtype.py())?;
    let same = known.iter().find(|(_, it)| it.is(dtype));
    let found =
        same.or_else(|| known.iter().find(|(_, it)| it.bind(dtype.py()).is_equiv_to(dtype)));
    let unusable = || PyValueError::new_err(format!("arrays of type {dtype} cannot be used"));
    Ok(found.ok_or_else(unusable)?.0)
}

fn data(array: &Bound<PyUntypedArray>) -> *mut u8 {
    // SAFETY: it is an array, and is alive.
    unsafe { (*_PyArray_GET_ITEM_DATA(array.as_array_ptr())).data.cast() }
}

/// Copies anything that NumPy can view as an array, whatever its strides.
pub fn to_tensor(value: &Bound<PyAny>) -> PyResult<Tensor> {
    view(value).map(Tensor::into_owned)
}

/// The same without a copy, where it can. The tensor must only be read.
pub fn view(value: &Bound<PyAny>) -> PyResult<Tensor> {
    let py = value.py();
    let array = match value.cast::<PyUntypedArray>() {
        Ok(array) if array.is_c_contiguous() => array.clone(),
        _ => py.import("numpy")?.call_method1("asarray", (value, py.None(), "C"))?.cast_into()?,
    };
    let element = element_of(&array.dtype())?;
    let length = array.len() * element.storage().size();
    let (dtype, shape, owner) = (element.storage(), array.shape(), array.clone().unbind());
    // SAFETY: the array is contiguous, and the tensor keeps it. As with NumPy's own functions, the
    // user's other threads must leave it alone meanwhile.
    let tensor = unsafe {
        let bytes = if length == 0 { &[] } else { slice::from_raw_parts(data(&array), length) };
        Tensor::viewing(dtype, shape, bytes, Box::new(owner))
    };
    let mut tensor = tensor.map_err(raise)?;
    if let ElementType::Narrow(narrow @ (Narrow::Int4 | Narrow::Int2)) = element {
        // NumPy keeps only the low bits, where tensors hold the value.
        let spare = 8 - narrow.bits();
        let extend = |byte: u8| ((byte << spare).cast_signed() >> spare).cast_unsigned();
        tensor = tensor.into_owned();
        tensor.bytes_mut().iter_mut().for_each(|byte| *byte = extend(*byte));
    }
    Ok(tensor.with_narrow(element.narrow()))
}

/// Keeps an array's elements alive.
#[pyclass(frozen, module = "hipwright._native")]
struct Storage {
    _tensor: Tensor,
}

/// A writable array whose elements nothing else sees. It takes over a large tensor's, if it can.
pub fn to_array(py: Python<'_>, mut tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    const LEAST_ADOPTED_BYTES: usize = 16 << 10;
    let dtype = dtype(py, ElementType::new(tensor.dtype(), tensor.narrow()))?;
    let mut shape: Vec<_> = tensor.shape().iter().map(|&length| length as npy_intp).collect();
    let adopted = (tensor.bytes().len() >= LEAST_ADOPTED_BYTES).then(|| tensor.exclusive_address());
    let adopted = adopted.flatten();
    // SAFETY: NumPy takes over the references to the type and to the storage, which never uses its
    // tensor. Given no address, NumPy allocates as many bytes as the tensor has.
    unsafe {
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            get_type_object(py, NpyTypes::PyArray_Type),
            dtype.into_dtype_ptr(),
            shape.len() as c_int,
            shape.as_mut_ptr(),
            ptr::null_mut(),
            adopted.unwrap_or_default().cast(),
            adopted.map_or(0, |_| NPY_ARRAY_CARRAY),
            ptr::null_mut(),
        );
        let array = Bound::from_owned_ptr_or_err(py, array)?;
        if adopted.is_none() {
            data(array.cast_unchecked())
                .copy_from_nonoverlapping(tensor.bytes().as_ptr(), tensor.bytes().len());
            return Ok(array);
        }
        let storage = Bound::new(py, Storage { _tensor: tensor })?.into_ptr();
        match PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_ptr().cast(), storage) {
            0 => Ok(array),
            _ => Err(PyErr::fetch(py)),
        }
    }
}
