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
