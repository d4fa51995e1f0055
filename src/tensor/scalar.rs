//! One element of any type.

use std::fmt;

use super::{DType, Element};
use crate::with_element;

/// A typed number. Equality is by bits, so NaN equals itself and -0 differs from 0.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Scalar {
    dtype: DType,
    bytes: [u8; 8],
}

impl Scalar {
    pub fn new<T: Element>(value: T) -> Self {
        Self::from_bytes(T::DTYPE, bytemuck::bytes_of(&value))
    }

    /// Reads one element from the start of `source`.
    #[inline]
    pub fn from_bytes(dtype: DType, source: &[u8]) -> Self {
        let mut bytes = [0; 8];
        // A copy of a known length is no call.
        with_element!(dtype, T => bytes[..size_of::<T>()].copy_from_slice(&source[..size_of::<T>()]));
        Self { dtype, bytes }
    }

    pub fn from_f64(dtype: DType, value: f64) -> Self {
        with_element!(dtype, T => Self::new(<T as Element>::from_f64(value)))
    }

    pub fn from_i128(dtype: DType, value: i128) -> Self {
        with_element!(dtype, T => Self::new(T::from_i128(value)))
    }

    /// The least value of a type: negative infinity for floats.
    pub fn lowest(dtype: DType) -> Self {
        Self::from_f64(dtype, if dtype == DType::Bool { 0.0 } else { f64::NEG_INFINITY })
    }

    /// The greatest value of a type: infinity for floats.
    pub fn highest(dtype: DType) -> Self {
        Self::from_f64(dtype, f64::INFINITY)
    }

    pub fn dtype(self) -> DType {
        self.dtype
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.dtype.size()]
    }

    /// The element's bits, zero-extended.
    pub fn bits(self) -> u64 {
        u64::from_le_bytes(self.bytes)
    }

    #[inline]
    pub fn to_f64(self) -> f64 {
        with_element!(self.dtype, T => Element::to_f64(self.read::<T>()))
    }

    pub fn to_i128(self) -> i128 {
        with_element!(self.dtype, T => self.read::<T>().to_i128())
    }

    #[inline(always)]
    fn read<T: Element>(self) -> T {
        bytemuck::pod_read_unaligned(&self.bytes[..size_of::<T>()])
    }

    pub fn cast(self, to: DType) -> Self {
        match self.dtype.is_float() {
            true => Self::from_f64(to, self.to_f64()),
            false => Self::from_i128(to, self.to_i128()),
        }
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.dtype {
            DType::F64 => write!(f, "{:?}", self.to_f64()),
            dtype if dtype.is_float() => write!(f, "{:?}", self.to_f64() as f32),
            _ => write!(f, "{}", self.to_i128()),
        }
    }
}

impl fmt::Debug for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}:{}", self.dtype)
    }
}
