//! The element types of contraction problems, under Tensile's and rocBLAS's names.

use std::fmt;
use std::str::FromStr;

use crate::tensor::{Narrow, Scalar};
use crate::{DType, Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum DataType {
    Float,
    Double,
    ComplexFloat,
    ComplexDouble,
    Half,
    BFloat16,
    Int8,
    /// Four neighbouring 8-bit terms of a sum in one element.
    Int8x4,
    Int32,
    /// Stored as f32, and multiplied with ten bits of mantissa.
    XFloat32,
    /// OCP's e4m3.
    Float8,
    /// OCP's e5m2.
    BFloat8,
    Float8Fnuz,
    BFloat8Fnuz,
}

use DataType::*;

/// Tensile's name, rocBLAS's name, and other spellings.
const NAMES: [(DataType, &[&str]); 14] = [
    (Float, &["Float", "f32_r", "s", "f32"]),
    (Double, &["Double", "f64_r", "d", "f64"]),
    (ComplexFloat, &["ComplexFloat", "f32_c", "c"]),
    (ComplexDouble, &["ComplexDouble", "f64_c", "z"]),
    (Half, &["Half", "f16_r", "h", "f16"]),
    (BFloat16, &["BFloat16", "bf16_r", "bf16"]),
    (Int8, &["Int8", "i8_r", "i8"]),
    (Int8x4, &["Int8x4", "i8x4_r"]),
    (Int32, &["Int32", "i32_r", "i32"]),
    (XFloat32, &["XFloat32", "xf32_r", "xf32"]),
    (Float8, &["Float8", "f8_r", "f8", "fp8"]),
    (BFloat8, &["BFloat8", "bf8_r", "bf8"]),
    (Float8Fnuz, &["Float8_fnuz", "f8_fnuz_r"]),
    (BFloat8Fnuz, &["BFloat8_fnuz", "bf8_fnuz_r"]),
];

impl DataType {
    pub fn rocblas_name(self) -> &'static str {
        NAMES[self as usize].1[1]
    }

    /// Reads a compute type, which hipBLASLt and rocBLAS's 8-bit calls decorate: `c_f32_r`,
    /// `f32_bf16_r`, `f8_bf8_f32`.
    pub(super) fn from_compute_name(name: &str) -> Result<Self> {
        let plain = name.strip_prefix("c_").unwrap_or(name);
        let is_f32 = plain.starts_with("f32_") || plain.ends_with("_f32");
        plain.parse().or_else(|error| if is_f32 { Ok(Float) } else { Err(error) })
    }

    /// The type of a buffer that holds these elements, each as [`Self::components`] of its own.
    pub fn storage(self) -> DType {
        match self {
            Float | ComplexFloat | XFloat32 => DType::F32,
            Double | ComplexDouble => DType::F64,
            Half => DType::F16,
            BFloat16 => DType::BF16,
            Int8 | Int8x4 => DType::I8,
            Int32 => DType::I32,
            Float8 | BFloat8 | Float8Fnuz | BFloat8Fnuz => DType::U8,
        }
    }

    /// The plain type that is stored as `dtype`.
    pub fn of(dtype: DType) -> Option<Self> {
        let plain = [Float, Double, Half, BFloat16, Int8, Int32];
        plain
            .into_iter()
            .find(|it| it.storage() == dtype)
            .or((dtype == DType::F8).then_some(Float8))
    }

    pub fn components(self) -> usize {
        match self {
            ComplexFloat | ComplexDouble => 2,
            Int8x4 => 4,
            _ => 1,
        }
    }

    /// Bytes per element.
    pub fn size(self) -> usize {
        self.components() * self.storage().size()
    }

    pub fn is_complex(self) -> bool {
        matches!(self, ComplexFloat | ComplexDouble)
    }

    pub fn is_integer(self) -> bool {
        matches!(self, Int8 | Int8x4 | Int32)
    }

    /// The type in which its products are summed with high-precision accumulation.
    pub fn accumulator(self) -> Self {
        match self {
            Double | ComplexFloat | ComplexDouble => self,
            _ if self.is_integer() => Int32,
            _ => Float,
        }
    }

    /// The format of an 8-bit float.
    pub fn narrow(self) -> Option<Narrow> {
        match self {
            Float8 => Some(Narrow::Float8E4M3),
            BFloat8 => Some(Narrow::Float8E5M2),
            Float8Fnuz => Some(Narrow::Float8E4M3Fnuz),
            BFloat8Fnuz => Some(Narrow::Float8E5M2Fnuz),
            _ => None,
        }
    }

    /// The distance between the type's values around `value`.
    pub(super) fn spacing(self, value: f64) -> f64 {
        let (mantissa_bits, bias) = match (self.narrow().and_then(Narrow::minifloat), self) {
            (Some(format), _) => (format.mantissa_bits as i32, format.bias),
            (_, Half) => (10, 15),
            (_, BFloat16) => (7, 127),
            (_, Float | ComplexFloat | XFloat32) => (23, 127),
            (_, Double | ComplexDouble) => (52, 1023),
            _ => return 1.0,
        };
        libm::ldexp(1.0, libm::ilogb(value).clamp(1 - bias, bias + 1) - mantissa_bits)
    }

    /// The number that a stored component stands for.
    pub fn decode(self, stored: Scalar) -> f64 {
        self.narrow().map_or_else(|| stored.to_f64(), |it| it.decode(stored.bytes()[0]))
    }

    /// The nearest component. Integers and 8-bit floats saturate.
    pub fn encode(self, value: f64) -> Scalar {
        let Some(format) = self.narrow().and_then(Narrow::minifloat) else {
            let value = if self.is_integer() { value.round_ties_even() } else { value };
            return Scalar::from_f64(self.storage(), value);
        };
        let magnitude = value.abs().min(self.decode(Scalar::new(format.largest)));
        let spacing = self.spacing(magnitude);
        let binade = libm::ilogb(spacing) - libm::ilogb(self.spacing(0.0));
        let code = (binade << format.mantissa_bits) as u8;
        let code = code + (magnitude / spacing).round_ties_even() as u8;
        Scalar::new(match format.nan {
            Some(nan) if value.is_nan() => nan,
            _ if value < 0.0 && code > 0 => code | 0x80,
            _ => code,
        })
    }

    /// The nearest value of the type.
    pub fn round(self, value: f64) -> f64 {
        self.decode(self.encode(value))
    }
}

impl FromStr for DataType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_spelt = |names: &[&str]| names.iter().any(|name| name.eq_ignore_ascii_case(text));
        NAMES.iter().find(|(_, names)| is_spelt(names)).map(|(it, _)| *it).ok_or_else(|| {
            let known: Vec<_> = NAMES.iter().map(|(_, names)| names[..2].join(" or ")).collect();
            Error::invalid_input(format!("`{}` is not a type", text.escape_debug()))
                .help(format!("the types are {}", known.join(", ")))
        })
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(NAMES[*self as usize].1[0])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_names_read_back() {
        for (data_type, _) in NAMES {
            assert_eq!(data_type.to_string().parse::<DataType>().unwrap(), data_type);
            assert_eq!(data_type.rocblas_name().parse::<DataType>().unwrap(), data_type);
        }
    }

    #[test]
    fn every_finite_8_bit_float_encodes_as_itself() {
        for data_type in [Float8, BFloat8, Float8Fnuz, BFloat8Fnuz] {
            let values = (0..=255_u8).map(|code| data_type.decode(Scalar::new(code)));
            for value in values.filter(|value| value.is_finite()) {
                assert_eq!(data_type.round(value), value, "{data_type}");
            }
        }
        assert_eq!([17.0, 19.0, -1e9].map(|it| Float8.round(it)), [16.0, 20.0, -448.0]);
    }
}
