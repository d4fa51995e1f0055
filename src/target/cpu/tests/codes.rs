//! Products of 8-bit codes with zero points, and with 4-bit weights.

use super::*;
use crate::ir::Codes;

#[test]
fn convolutions_pad_with_the_zero_point() {
    for (dtype, channels, groups) in [(I8, 3, 1), (U8, 12, 1), (U8, 12, 2), (I8, 20, 20)] {
        check(EXACT, &[1, 9], |b, n| {
            let image = input(b, dtype, [2.into(), channels.into(), 4.into(), n]);
            let image = Codes::new(b, image, Some(b.scalar(Scalar::new(77))?))?;
            let weights = Codes::new(b, weight(b, I8, &[20, channels / groups, 3, 3]), None)?;
            b.integer_convolution(image, weights, sliding(2, 2, 1, 1), groups)
        });
    }
}

#[test]
fn packed_weights_meet_few_rows_and_many() {
    for (columns, blocks, block, count) in [(3, 1, 16, 3), (70, 3, 32, 4), (5, 23, 48, 4)] {
        check(EXACT, &[0, 1, 2, 3, 6, 13, 110], |b, n| {
            let operands = [
                input(b, F32, [n, (blocks * block).into()]),
                weight(b, U8, &[columns, blocks, block / 2]),
                weight(b, F32, &[columns, blocks]),
                weight(b, U8, &[columns, blocks]),
            ];
            b.instruction(Op::PackedDot, &operands[..count])
        });
    }
}

/// Rounds to a byte, as `QuantizeLinear` does.
fn quantize(b: &Builder, x: Value, [step, zero]: [f64; 2], dtype: DType) -> Result<Value> {
    b.cast(b.add(b.round(b.div(x, step)), zero), dtype)
}

#[test]
fn roundings_to_bytes_and_their_near_misses() {
    type Formula = fn(&Builder, Value, Value) -> Result<Value>;
    let formulas: [Formula; 12] = [
        |b, x, _| quantize(b, x, [0.5, 3.0], U8),
        |b, x, y| quantize(b, b.add(b.mul(b.sub(x, y)?, y), x)?, [0.007, -5.0], I8),
        |b, x, _| quantize(b, b.clamp(x, -0.3, 1.1)?, [0.125, 127.0], U8),
        |b, x, y| {
            let sums = b.add(b.cast(x, I32), b.cast(y, I32));
            b.cast(b.sub(b.cast(quantize(b, b.cast(sums, F32)?, [2.0, 7.0], U8), I32), 128), I8)
        },
        |b, x, y| {
            let real = b.mul(b.sub(b.cast(quantize(b, x, [0.01, 9.0], I8), F32), 9), 0.25);
            quantize(b, b.add(real, y)?, [0.5, 1.0], I8)
        },
        |b, x, _| b.cast(b.sub(b.cast(quantize(b, x, [0.5, 0.0], I8), I32), 3), F32),
        |b, x, _| b.sub(b.cast(quantize(b, x, [0.5, 0.0], I8), I32), 300),
        |b, x, _| quantize(b, x, [0.5, -0.5], I8),
        |b, x, _| quantize(b, b.max(x, 0)?, [-0.5, 3.0], I8),
        |b, x, _| quantize(b, x, [0.0, 3.0], U8),
        |b, x, _| quantize(b, b.max(x, f64::NAN)?, [0.5, 3.0], U8),
        |b, x, y| b.cast(b.round(b.div(x, y)), I8),
    ];
    for formula in formulas {
        for columns in [5, 16, 150] {
            check_with(EXACT, &[1, 3, 22], add_extremes, |b, n| {
                formula(b, input(b, F32, [n, columns.into()]), input(b, F32, [columns]))
            });
        }
    }
}
