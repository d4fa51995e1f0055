//! ONNX's element types.

use crate::tensor::Narrow;
use crate::{DType, Error, Result};

/// A type that programs compute in, or a narrower one that they only store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ElementType {
    Plain(DType),
    Narrow(Narrow),
}

/// Each type with its number and name in `TensorProto.DataType`.
const TYPES: [(i64, &str, ElementType); 25] = [
    (1, "FLOAT", ElementType::Plain(DType::F32)),
    (2, "UINT8", ElementType::Plain(DType::U8)),
    (3, "INT8", ElementType::Plain(DType::I8)),
    (4, "UINT16", ElementType::Plain(DType::U16)),
    (5, "INT16", ElementType::Plain(DType::I16)),
    (6, "INT32", ElementType::Plain(DType::I32)),
    (7, "INT64", ElementType::Plain(DType::I64)),
    (9, "BOOL", ElementType::Plain(DType::Bool)),
    (10, "FLOAT16", ElementType::Plain(DType::F16)),
    (11, "DOUBLE", ElementType::Plain(DType::F64)),
    (12, "UINT32", ElementType::Plain(DType::U32)),
    (13, "UINT64", ElementType::Plain(DType::U64)),
    (16, "BFLOAT16", ElementType::Plain(DType::BF16)),
    (17, "FLOAT8E4M3FN", ElementType::Narrow(Narrow::Float8E4M3)),
    (18, "FLOAT8E4M3FNUZ", ElementType::Narrow(Narrow::Float8E4M3Fnuz)),
    (19, "FLOAT8E5M2", ElementType::Narrow(Narrow::Float8E5M2)),
    (20, "FLOAT8E5M2FNUZ", ElementType::Narrow(Narrow::Float8E5M2Fnuz)),
    (21, "UINT4", ElementType::Narrow(Narrow::Uint4)),
    (22, "INT4", ElementType::Narrow(Narrow::Int4)),
    (23, "FLOAT4E2M1", ElementType::Narrow(Narrow::Float4E2M1)),
    (24, "FLOAT8E8M0", ElementType::Narrow(Narrow::Float8E8M0)),
    (25, "UINT2", ElementType::Narrow(Narrow::Uint2)),
    (26, "INT2", ElementType::Narrow(Narrow::Int2)),
    (27, "FLOAT6E2M3", ElementType::Narrow(Narrow::Float6E2M3)),
    (28, "FLOAT6E3M2", ElementType::Narrow(Narrow::Float6E3M2)),
];

impl ElementType {
    pub fn new(dtype: DType, narrow: Option<Narrow>) -> Self {
        narrow.map_or(Self::Plain(dtype), Self::Narrow)
    }

    pub fn from_code(code: impl Into<i64>) -> Result<Self> {
        let code = code.into();
        let found = TYPES.iter().find(|entry| entry.0 == code);
        found.map(|entry| entry.2).ok_or_else(|| match code {
            8 => Error::unsupported("tensors of strings are not supported"),
            14 | 15 => Error::unsupported("tensors of complex numbers are not supported"),
            _ => Error::invalid_model(format!("{code} is not an element type")),
        })
    }

    pub fn from_name(name: &str) -> Result<Self> {
        let found = TYPES.iter().find(|entry| entry.1 == name).map(|entry| entry.2);
        found.ok_or_else(|| Error::unsupported(format!("{name:?} is not a numeric element type")))
    }

    pub fn code(self) -> i32 {
        TYPES.iter().find(|entry| entry.2 == self).map_or(0, |entry| entry.0 as i32)
    }

    /// The type of the elements in memory.
    pub fn storage(self) -> DType {
        match self {
            Self::Plain(dtype) => dtype,
            Self::Narrow(narrow) => narrow.storage(),
        }
    }

    pub fn narrow(self) -> Option<Narrow> {
        match self {
            Self::Plain(_) => None,
            Self::Narrow(narrow) => Some(narrow),
        }
    }

    /// The bits that one element takes in a file.
    pub fn bits(self) -> usize {
        self.narrow().map_or(self.storage().size() * 8, |narrow| narrow.bits() as usize)
    }
}
