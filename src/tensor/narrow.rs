//! Number formats of 8 bits or fewer, which are stored but never computed in.

use super::{DType, Tensor};
use crate::Result;

/// How to read the bytes of a `U8` or `I8` tensor that holds a narrower format, one element a byte.
///
/// Programs convert these formats with ordinary primitives, so no target knows about them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Narrow {
    Float8E4M3,
    Float8E4M3Fnuz,
    Float8E5M2,
    Float8E5M2Fnuz,
    Float8E8M0,
    Float6E2M3,
    Float6E3M2,
    Float4E2M1,
    Int4,
    Uint4,
    Int2,
    Uint2,
}

/// The layout of a small signed float.
#[derive(Clone, Copy, Debug)]
pub struct Minifloat {
    pub mantissa_bits: u32,
    pub bias: i32,
    /// The code of the greatest finite value.
    pub largest: u8,
    pub infinity: Option<u8>,
    /// Where this is the sign bit alone, the format has no negative zero.
    pub nan: Option<u8>,
}

impl Narrow {
    pub fn bits(self) -> u32 {
        match self {
            Self::Int2 | Self::Uint2 => 2,
            Self::Int4 | Self::Uint4 | Self::Float4E2M1 => 4,
            Self::Float6E2M3 | Self::Float6E3M2 => 6,
            _ => 8,
        }
    }

    /// Integers are stored by value, and floats by their bits.
    pub fn storage(self) -> DType {
        if matches!(self, Self::Int4 | Self::Int2) { DType::I8 } else { DType::U8 }
    }

    pub fn is_integer(self) -> bool {
        matches!(self, Self::Int4 | Self::Uint4 | Self::Int2 | Self::Uint2)
    }

    /// `None` for the integers and for the bare exponent `Float8E8M0`.
    pub fn minifloat(self) -> Option<Minifloat> {
        let (mantissa_bits, bias, largest, infinity, nan) = match self {
            Self::Float8E4M3 => (3, 7, 0x7e, None, Some(0x7f)),
            Self::Float8E4M3Fnuz => (3, 8, 0x7f, None, Some(0x80)),
            Self::Float8E5M2 => (2, 15, 0x7b, Some(0x7c), Some(0x7e)),
            Self::Float8E5M2Fnuz => (2, 16, 0x7f, None, Some(0x80)),
            Self::Float6E2M3 => (3, 1, 0x1f, None, None),
            Self::Float6E3M2 => (2, 3, 0x1f, None, None),
            Self::Float4E2M1 => (1, 1, 0x07, None, None),
            _ => return None,
        };
        Some(Minifloat { mantissa_bits, bias, largest, infinity, nan })
    }

    /// What each of the 256 bytes stands for, in f32.
    pub fn table(self) -> Result<Tensor> {
        Tensor::from_fn(&[256], |code| self.decode(code as u8) as f32)
    }

    /// The number that a stored byte stands for.
    pub fn decode(self, byte: u8) -> f64 {
        let Some(format) = self.minifloat() else {
            return match self {
                Self::Float8E8M0 if byte == 0xff => f64::NAN,
                Self::Float8E8M0 => 2f64.powi(i32::from(byte) - 127),
                Self::Int4 | Self::Int2 => byte.cast_signed().into(),
                _ => byte.into(),
            };
        };
        let sign_bit = 1 << (self.bits() - 1);
        let code = byte & (sign_bit - 1);
        let magnitude = if Some(code) == format.infinity {
            f64::INFINITY
        } else if code > format.largest || Some(byte) == format.nan {
            f64::NAN
        } else {
            let exponent = i32::from(code >> format.mantissa_bits);
            let fraction = (f64::from(code) / f64::from(1 << format.mantissa_bits)).fract();
            (fraction + f64::from(exponent.min(1))) * 2f64.powi(exponent.max(1) - format.bias)
        };
        if byte & sign_bit == 0 { magnitude } else { -magnitude }
    }
}

#[cfg(test)]
mod tests {
    use super::Narrow::*;

    #[test]
    fn extremes_are_those_of_the_formats() {
        let cases = [
            (Float8E4M3, 0x7e, 448.0),
            (Float8E4M3, 0x81, -1.0 / 512.0),
            (Float8E4M3Fnuz, 0x7f, 240.0),
            (Float8E5M2, 0x7b, 57344.0),
            (Float8E5M2, 0xfc, f64::NEG_INFINITY),
            (Float8E8M0, 128, 2.0),
            (Float6E3M2, 0x1f, 28.0),
            (Float4E2M1, 0x0f, -6.0),
            (Int4, 0xf8, -8.0),
        ];
        for (format, byte, value) in cases {
            assert_eq!(format.decode(byte), value, "{format:?} {byte:#x}");
        }
        assert!(Float8E4M3.decode(0xff).is_nan() && Float8E5M2Fnuz.decode(0x80).is_nan());
    }
}
