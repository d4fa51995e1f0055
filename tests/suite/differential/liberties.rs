//! The two ways in which a GPU may treat infinite and NaN operands unlike the reference. The
//! section on passes in `docs/architecture.md` states them.

use hipwright::Tensor;
use hipwright::ir::Op;
use hipwright::tensor::Scalar;

/// Changes a result as far as the liberties allow.
pub fn take(op: &Op, operands: &[Tensor], made: &mut Tensor) {
    let dtype = made.dtype();
    let fill = |bytes: &mut [u8], value: f64| {
        for slot in bytes.chunks_mut(dtype.size()) {
            slot.copy_from_slice(Scalar::from_f64(dtype, value).bytes());
        }
    };
    match (op, operands) {
        // Joined groups multiply each other's channels by zero.
        (Op::Convolution { groups: 2.., .. }, [x, _])
            if x.scalars().any(|x| !x.to_f64().is_finite()) =>
        {
            fill(made.bytes_mut(), f64::NAN);
        }
        // Attention gives zeros for a row without weights, whatever the values hold.
        (Op::Dot, [weights, _]) if dtype.is_float() && !made.is_empty() => {
            let last = made.shape().len() - 1;
            let (terms, row_bytes) = (weights.shape()[last], made.shape()[last] * dtype.size());
            for (row, bytes) in made.bytes_mut().chunks_mut(row_bytes).enumerate() {
                if (row * terms..(row + 1) * terms).all(|at| weights.get(at).to_f64() == 0.0) {
                    fill(bytes, 0.0);
                }
            }
        }
        _ => {}
    }
}
