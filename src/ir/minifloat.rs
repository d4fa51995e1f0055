//! Conversions to and from floats of 8 bits or fewer, in ordinary primitives.

use super::{Builder, Value};
use crate::tensor::{Minifloat, Narrow};
use crate::{DType, Result};

impl Builder {
    /// The f32 numbers that the bytes of a narrow float stand for.
    pub fn minifloat_value(&self, codes: Value, narrow: Narrow) -> Result<Value> {
        self.gather(self.literal(narrow.table()?), 0, &[self.cast(codes, DType::I32)?])
    }

    /// Rounds f32 to the nearest value of a small float format, halves to even.
    pub fn minifloat_code(
        &self,
        x: Value,
        format: Minifloat,
        width: usize,
        saturate: bool,
    ) -> Result<Value> {
        let b = self;
        let Minifloat { mantissa_bits, bias, largest, infinity, nan } = format;
        let (mantissa_bits, bias, largest) =
            (i64::from(mantissa_bits), i64::from(bias), i64::from(largest));
        let sign_bit = 1 << (width - 1);
        let bits = b.bitcast(x, DType::I32)?;
        let magnitude = b.and(bits, 0x7fff_ffff)?;

        // Normal values drop mantissa bits; a carry into the exponent is the right result.
        let dropped = 23 - mantissa_bits;
        let half = b.add(b.and(b.shift_right(magnitude, dropped), 1), (1 << (dropped - 1)) - 1);
        let normal =
            b.sub(b.shift_right(b.add(magnitude, half), dropped), (127 - bias) << mantissa_bits);
        let steps_per_unit = 2f64.powi((bias - 1 + mantissa_bits) as i32);
        let subnormal = b.cast(b.round(b.mul(b.abs(x), steps_per_unit)), DType::I32);
        let code = b.select(b.less(magnitude, (128 - bias) << 23), subnormal, normal)?;

        let overflow = infinity.or(nan).filter(|_| !saturate).map_or(largest, i64::from);
        let code = b.select(b.less(largest, code), overflow, code)?;
        let code = b.select(b.is_nan(x), nan.map_or(sign_bit, i64::from), code)?;
        let mut negative = b.less(bits, 0)?;
        if nan.map(i64::from) == Some(sign_bit) {
            negative = b.and(negative, b.less(0, code))?;
        }
        b.cast(b.select(negative, b.or(code, sign_bit), code), DType::U8)
    }
}
