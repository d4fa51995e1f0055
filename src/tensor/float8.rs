//! The 8-bit float that matrix cores multiply.

use super::{DType, Element, Narrow};

/// OCP's E4M3, which has no infinity: a conversion saturates, and rounds halves to even.
#[derive(Clone, Copy, Debug, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct Float8(u8);

impl Float8 {
    pub const MAX: f64 = 448.0;
    const MANTISSA_BITS: i32 = 3;
    /// The exponent of the least normal number, whose spacing the subnormal ones share.
    const LEAST_EXPONENT: i32 = -6;
}

impl PartialOrd for Float8 {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        self.to_f64().partial_cmp(&other.to_f64())
    }
}

impl Element for Float8 {
    const DTYPE: DType = DType::F8;

    fn from_f64(value: f64) -> Self {
        if value.is_nan() {
            return Self(0x7f);
        }
        let magnitude = value.abs().min(Self::MAX);
        let exponent = libm::ilogb(magnitude).max(Self::LEAST_EXPONENT);
        // This counts the leading one, and so carries into the exponent when it rounds up.
        let steps = libm::scalbn(magnitude, Self::MANTISSA_BITS - exponent).round_ties_even();
        let code = ((exponent - Self::LEAST_EXPONENT) << Self::MANTISSA_BITS) + steps as i32;
        Self(code as u8 | u8::from(value.is_sign_negative()) << 7)
    }

    fn from_i128(value: i128) -> Self {
        Self::from_f64(value as f64)
    }

    fn to_f64(self) -> f64 {
        Narrow::Float8E4M3.decode(self.0)
    }

    fn to_i128(self) -> i128 {
        self.to_f64() as i128
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn conversions_keep_each_code_round_to_even_and_saturate() {
        for code in (0..=u8::MAX).filter(|&code| code != 0xff) {
            assert_eq!(Float8::from_f64(Float8(code).to_f64()), Float8(code));
        }
        for (value, rounded) in
            [(17.0, 16.0), (19.0, 20.0), (15.9, 16.0), (1e-3, 1.0 / 512.0), (-1e9, -448.0)]
        {
            assert_eq!(Float8::from_f64(value).to_f64(), rounded);
        }
    }
}
