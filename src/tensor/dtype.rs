//! Element types.

use std::fmt;

use half::{bf16, f16};

/// The type of a tensor's elements.
///
/// In memory every element takes whole bytes: types narrower than a byte are packed only in files
/// and in weights that a target has laid out for itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum DType {
    Bool,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    /// See [`super::Float8`]. Passes make it, for targets that multiply it; models do not hold it.
    F8,
    F16,
    BF16,
    F32,
    F64,
}

impl DType {
    /// Bytes per element.
    pub fn size(self) -> usize {
        match self {
            Self::Bool | Self::I8 | Self::U8 | Self::F8 => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::BF16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    /// The bytes of a dense tensor of this shape, unless they overflow.
    pub fn bytes_for(self, shape: &[usize]) -> Option<usize> {
        shape.iter().try_fold(self.size(), |bytes, &size| bytes.checked_mul(size))
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::F8 | Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    pub fn is_signed_integer(self) -> bool {
        matches!(self, Self::I8 | Self::I16 | Self::I32 | Self::I64)
    }

    pub fn is_integer(self) -> bool {
        !self.is_float() && self != Self::Bool
    }

    /// The type in which arithmetic on this type is done: f32 for the narrower floats.
    pub fn arithmetic(self) -> Self {
        match self {
            Self::F8 | Self::F16 | Self::BF16 => Self::F32,
            other => other,
        }
    }

    /// The name in program text, which follows MIGraphX.
    pub fn name(self) -> &'static str {
        match self {
            Self::Bool => "bool_type",
            Self::I8 => "int8_type",
            Self::I16 => "int16_type",
            Self::I32 => "int32_type",
            Self::I64 => "int64_type",
            Self::U8 => "uint8_type",
            Self::U16 => "uint16_type",
            Self::U32 => "uint32_type",
            Self::U64 => "uint64_type",
            Self::F8 => "fp8e4m3fn_type",
            Self::F16 => "half_type",
            Self::BF16 => "bf16_type",
            Self::F32 => "float_type",
            Self::F64 => "double_type",
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A boolean as it lies in memory: one byte, 0 or 1.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, bytemuck::Pod, bytemuck::Zeroable,
)]
#[repr(transparent)]
pub struct Bool(u8);

impl From<bool> for Bool {
    fn from(value: bool) -> Self {
        Self(value.into())
    }
}

impl From<Bool> for bool {
    fn from(value: Bool) -> Self {
        value.0 != 0
    }
}

/// A Rust type that tensors can hold.
///
/// Conversions follow `as`: integers wrap, and floats truncate and saturate on the way to an integer.
pub trait Element: bytemuck::Pod + Default + PartialOrd + fmt::Debug + Send + Sync {
    const DTYPE: DType;
    fn from_f64(value: f64) -> Self;
    fn from_i128(value: i128) -> Self;
    fn to_f64(self) -> f64;
    fn to_i128(self) -> i128;
}

macro_rules! primitive_elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
            fn from_f64(value: f64) -> Self { value as Self }
            fn from_i128(value: i128) -> Self { value as Self }
            fn to_f64(self) -> f64 { self as f64 }
            fn to_i128(self) -> i128 { self as i128 }
        }
    )*};
}
primitive_elements!(i8 => I8, i16 => I16, i32 => I32, i64 => I64, u8 => U8, u16 => U16, u32 => U32, u64 => U64, f32 => F32, f64 => F64);

macro_rules! half_elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
            fn from_f64(value: f64) -> Self { <$rust>::from_f64(value) }
            fn from_i128(value: i128) -> Self { <$rust>::from_f64(value as f64) }
            fn to_f64(self) -> f64 { <$rust>::to_f64(self) }
            fn to_i128(self) -> i128 { <$rust>::to_f64(self) as i128 }
        }
    )*};
}
half_elements!(f16 => F16, bf16 => BF16);

impl Element for Bool {
    const DTYPE: DType = DType::Bool;
    fn from_f64(value: f64) -> Self {
        (value != 0.0).into()
    }
    fn from_i128(value: i128) -> Self {
        (value != 0).into()
    }
    fn to_f64(self) -> f64 {
        bool::from(self).into()
    }
    fn to_i128(self) -> i128 {
        bool::from(self).into()
    }
}

/// Evaluates an expression with `$name` bound to the [`Element`] type of a [`DType`].
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, $name:ident => $body:expr) => {
        $crate::with_element!(@arms $dtype, $name, $body,
            Bool $crate::tensor::Bool, I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64,
            F8 $crate::tensor::Float8, F16 $crate::tensor::f16, BF16 $crate::tensor::bf16, F32 f32, F64 f64)
    };
    (@arms $dtype:expr, $name:ident, $body:expr, $($variant:ident $rust:ty),*) => {
        match $dtype {
            $($crate::DType::$variant => {
                type $name = $rust;
                $body
            })*
        }
    };
}
