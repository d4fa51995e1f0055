//! ONNX Runtime's graph, behind handles that are safe to use.
//!
//! A handle comes only from [`Graph::new`] or from another handle, and borrows the graph, so its
//! pointer is alive in every call here.
#![expect(clippy::undocumented_unsafe_blocks, reason = "each rests on the invariant above")]

use std::marker::PhantomData;
use std::{ptr, slice};

use hipwright::onnx::Bytes;
use hipwright::onnx::proto::{DimensionProto, OperatorSetIdProto, TensorProto};
use hipwright::{Error, Result};
use ort_sys::{
    ONNXType, OrtGraph, OrtNode, OrtOpAttr, OrtOpAttrType, OrtTensorTypeAndShapeInfo, OrtValue,
    OrtValueInfo,
};

use crate::api::{self, check, get, get_list, ort, text};

pub struct Handle<'g, T>(pub *const T, PhantomData<&'g ()>);

impl<T> Clone for Handle<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<'_, T> {}

pub type Graph<'g> = Handle<'g, OrtGraph>;
pub type Node<'g> = Handle<'g, OrtNode>;
pub type Value<'g> = Handle<'g, OrtValueInfo>;
pub type Attribute<'g> = Handle<'g, OrtOpAttr>;

impl<T> Handle<'_, T> {
    /// # Safety
    /// `pointer` stays valid for the handle's lifetime.
    pub unsafe fn new(pointer: *const T) -> Self {
        Self(pointer, PhantomData)
    }
}

/// An input or output that a node leaves out is null.
fn optional<'g, T>(pointer: *const T) -> Option<Handle<'g, T>> {
    (!pointer.is_null()).then_some(Handle(pointer, PhantomData))
}

fn present<'g, T>(list: Vec<*const T>) -> Vec<Handle<'g, T>> {
    list.into_iter().filter_map(optional).collect()
}

impl<'g> Graph<'g> {
    /// In an order in which they can run.
    pub fn nodes(self) -> Result<Vec<Node<'g>>> {
        unsafe { get_list!(Graph_GetNumNodes, Graph_GetNodes, self.0) }.map(present)
    }

    pub fn inputs(self) -> Result<Vec<Value<'g>>> {
        unsafe { get_list!(Graph_GetNumInputs, Graph_GetInputs, self.0) }.map(present)
    }

    pub fn outputs(self) -> Result<Vec<Value<'g>>> {
        unsafe { get_list!(Graph_GetNumOutputs, Graph_GetOutputs, self.0) }.map(present)
    }

    pub fn initializers(self) -> Result<Vec<Value<'g>>> {
        unsafe { get_list!(Graph_GetNumInitializers, Graph_GetInitializers, self.0) }.map(present)
    }

    /// The branch or loop whose body this is.
    pub fn parent(self) -> Result<Option<Node<'g>>> {
        unsafe { get!(Graph_GetParentNode(self.0)) }.map(optional)
    }

    pub fn opsets(self) -> Result<Vec<OperatorSetIdProto>> {
        unsafe {
            let count = get!(Graph_GetNumOperatorSets(self.0))?;
            let (mut domains, mut versions) = (vec![ptr::null(); count], vec![0; count]);
            check(ort!(Graph_GetOperatorSets(
                self.0,
                domains.as_mut_ptr(),
                versions.as_mut_ptr(),
                count
            )))?;
            let opset = |(domain, version)| OperatorSetIdProto { domain: text(domain), version };
            Ok(domains.into_iter().zip(versions).map(opset).collect())
        }
    }
}

impl<'g> Node<'g> {
    pub fn name(self) -> Result<String> {
        unsafe { Ok(text(get!(Node_GetName(self.0))?)) }
    }

    pub fn operator(self) -> Result<String> {
        unsafe { Ok(text(get!(Node_GetOperatorType(self.0))?)) }
    }

    pub fn domain(self) -> Result<String> {
        unsafe { Ok(text(get!(Node_GetDomain(self.0))?)) }
    }

    /// Whether a provider has taken it already.
    pub fn is_assigned(self) -> Result<bool> {
        unsafe { Ok(!text(get!(Node_GetEpName(self.0))?).is_empty()) }
    }

    pub fn inputs(self) -> Result<Vec<Option<Value<'g>>>> {
        Ok(unsafe { get_list!(Node_GetNumInputs, Node_GetInputs, self.0) }?
            .into_iter()
            .map(optional)
            .collect())
    }

    pub fn outputs(self) -> Result<Vec<Option<Value<'g>>>> {
        Ok(unsafe { get_list!(Node_GetNumOutputs, Node_GetOutputs, self.0) }?
            .into_iter()
            .map(optional)
            .collect())
    }

    /// What its subgraphs read from around them.
    pub fn captures(self) -> Result<Vec<Value<'g>>> {
        unsafe { get_list!(Node_GetNumImplicitInputs, Node_GetImplicitInputs, self.0) }.map(present)
    }

    pub fn reads(self) -> Result<Vec<Value<'g>>> {
        Ok(self.inputs()?.into_iter().flatten().chain(self.captures()?).collect())
    }

    pub fn writes(self) -> Result<Vec<Value<'g>>> {
        Ok(self.outputs()?.into_iter().flatten().collect())
    }

    pub fn attributes(self) -> Result<Vec<Attribute<'g>>> {
        unsafe { get_list!(Node_GetNumAttributes, Node_GetAttributes, self.0) }.map(present)
    }

    /// Each with the name of its attribute.
    pub fn subgraphs(self) -> Result<Vec<(String, Graph<'g>)>> {
        unsafe {
            let count = get!(Node_GetNumSubgraphs(self.0))?;
            let (mut graphs, mut names) = (vec![ptr::null(); count], vec![ptr::null(); count]);
            if count > 0 {
                check(ort!(Node_GetSubgraphs(
                    self.0,
                    graphs.as_mut_ptr(),
                    count,
                    names.as_mut_ptr()
                )))?;
            }
            Ok(names.into_iter().map(|name| text(name)).zip(present(graphs)).collect())
        }
    }
}

impl Value<'_> {
    pub fn name(self) -> Result<String> {
        unsafe { Ok(text(get!(GetValueInfoName(self.0))?)) }
    }

    pub fn is_constant(self) -> Result<bool> {
        unsafe { get!(ValueInfo_IsConstantInitializer(self.0)) }
    }

    pub fn is_captured(self) -> Result<bool> {
        unsafe { get!(ValueInfo_IsFromOuterScope(self.0)) }
    }

    /// A copy of an initializer's data.
    pub fn constant(self) -> Result<TensorProto> {
        unsafe {
            let value = get!(ValueInfo_GetInitializerValue(self.0))?;
            if value.is_null() {
                return Err(Error::unsupported("an initializer has no data"));
            }
            Ok(TensorProto { name: self.name()?, ..copy_tensor(value)? })
        }
    }

    /// Its element type's code and its axes, if they are known. It is an error if it is no tensor.
    pub fn tensor_type(self) -> Result<(i32, Option<Vec<DimensionProto>>)> {
        unsafe {
            let ty = get!(GetValueInfoTypeInfo(self.0))?;
            if ty.is_null() || get!(GetOnnxTypeFromTypeInfo(ty))? != ONNXType::ONNX_TYPE_TENSOR {
                return Err(Error::unsupported("it handles values that are not tensors"));
            }
            let info = get!(CastTypeInfoToTensorInfo(ty))?;
            let (code, lengths) = type_and_shape(info)?;
            let mut names = vec![ptr::null(); lengths.len()];
            check(ort!(GetSymbolicDimensions(info, names.as_mut_ptr(), names.len())))?;
            // Before 1.24 a scalar cannot be told from a tensor of unknown rank.
            let has_shape = !lengths.is_empty()
                || (!api::is_before([1, 24, 0]) && ort!(TensorTypeAndShape_HasShape(info)));
            let dim = |(length, name): (i64, _)| DimensionProto {
                dim_value: (length >= 0).then_some(length),
                dim_param: text(name),
            };
            Ok((code, has_shape.then(|| lengths.into_iter().zip(names).map(dim).collect())))
        }
    }
}

impl Attribute<'_> {
    pub fn name(self) -> Result<String> {
        unsafe { Ok(text(get!(OpAttr_GetName(self.0))?)) }
    }

    pub fn kind(self) -> Result<OrtOpAttrType> {
        unsafe { get!(OpAttr_GetType(self.0)) }
    }

    /// The numbers, or the strings with a zero after each.
    pub fn bytes(self) -> Result<Vec<u8>> {
        let (kind, mut length) = (self.kind()?, 0);
        unsafe {
            // This fails for lack of room, and says how much is needed.
            _ = check(ort!(ReadOpAttr(self.0, kind, ptr::null_mut(), 0, &mut length)));
            let mut words = vec![0_u64; length.div_ceil(8)];
            if length > 0 {
                check(ort!(ReadOpAttr(
                    self.0,
                    kind,
                    words.as_mut_ptr().cast(),
                    length,
                    &mut length
                )))?;
            }
            Ok(words.iter().flat_map(|word| word.to_ne_bytes()).take(length).collect())
        }
    }

    pub fn tensor(self) -> Result<TensorProto> {
        unsafe {
            let value = get!(OpAttr_GetTensorAttributeAsOrtValue(self.0))?;
            let copy = copy_tensor(value);
            ort!(ReleaseValue(value));
            copy
        }
    }
}

/// The code is read as a number, since later releases have types that `ort-sys` does not list.
unsafe fn type_and_shape(info: *const OrtTensorTypeAndShapeInfo) -> Result<(i32, Vec<i64>)> {
    unsafe {
        let (mut code, mut lengths) = (0_i32, vec![0; get!(GetDimensionsCount(info))?]);
        check(ort!(GetTensorElementType(info, (&raw mut code).cast())))?;
        check(ort!(GetDimensions(info, lengths.as_mut_ptr(), lengths.len())))?;
        Ok((code, lengths))
    }
}

/// A tensor's type code, shape and bytes.
///
/// # Safety
/// `value` is a tensor in host memory, which outlives the bytes.
pub unsafe fn view_tensor<'a>(value: *const OrtValue) -> Result<(i32, Vec<i64>, &'a [u8])> {
    unsafe {
        let info = get!(GetTensorTypeAndShape(value))?;
        let described = type_and_shape(info);
        ort!(ReleaseTensorTypeAndShapeInfo(info));
        let ((code, shape), length) = (described?, get!(GetTensorSizeInBytes(value))?);
        let start = get!(GetTensorData(value))?.cast::<u8>();
        Ok((code, shape, if length == 0 { &[] } else { slice::from_raw_parts(start, length) }))
    }
}

unsafe fn copy_tensor(value: *const OrtValue) -> Result<TensorProto> {
    let (data_type, dims, bytes) = unsafe { view_tensor(value) }?;
    Ok(TensorProto {
        data_type,
        dims,
        raw_data: Some(Bytes::copy_from_slice(bytes)),
        ..Default::default()
    })
}
