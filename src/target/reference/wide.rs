//! The two types that all arithmetic goes through: f64 for floats, i128 for the rest.

use std::ops::Range;

use ndarray::linalg::general_mat_mul;
use ndarray::{ArrayView2, ArrayViewMut2};

use super::scalar::{on_floats, on_integers};
use crate::ir::{ReduceKind, ScalarOp};
use crate::tensor::Element;
use crate::{DType, Tensor, with_element};

pub(super) trait Wide: Copy + Default + Send + Sync {
    fn from_element<T: Element>(element: T) -> Self;
    fn to_element<T: Element>(self) -> T;
    fn apply(op: ScalarOp, dtype: DType, a: Self, b: Self) -> Self;
    /// Row-major `[m, k]` times `[k, n]`.
    fn multiply(a: &[Self], b: &[Self], sizes: [usize; 3]) -> Vec<Self>;

    fn identity(kind: ReduceKind, dtype: DType) -> Self {
        Self::read(&Tensor::scalar(kind.identity(dtype)), 0..1)[0]
    }

    fn read(tensor: &Tensor, positions: Range<usize>) -> Vec<Self> {
        with_element!(tensor.dtype(), T => {
            let elements = &bytemuck::cast_slice::<u8, T>(tensor.bytes())[positions];
            elements.iter().map(|&element| Self::from_element(element)).collect()
        })
    }

    fn write(values: &[Self], dtype: DType, to: &mut [u8]) {
        with_element!(dtype, T => {
            let slots = bytemuck::cast_slice_mut::<u8, T>(to);
            slots.iter_mut().zip(values).for_each(|(slot, value)| *slot = value.to_element());
        });
    }
}

/// Calls a function that is generic over [`Wide`] with the type that suits a tensor.
macro_rules! widely {
    ($tensor:expr, $($function:ident)::+, $($argument:expr),*) => {
        match $tensor.dtype().is_float() {
            true => $($function)::+::<f64>($($argument),*),
            false => $($function)::+::<i128>($($argument),*),
        }
    };
}
pub(super) use widely;

impl Wide for f64 {
    fn from_element<T: Element>(element: T) -> Self {
        element.to_f64()
    }

    fn to_element<T: Element>(self) -> T {
        T::from_f64(self)
    }

    #[inline]
    fn apply(op: ScalarOp, _: DType, a: Self, b: Self) -> Self {
        on_floats(op, a, b)
    }

    fn multiply(a: &[Self], b: &[Self], [m, k, n]: [usize; 3]) -> Vec<Self> {
        let mut product = vec![0.0; m * n];
        let a = ArrayView2::from_shape((m, k), a).expect("a is m by k");
        let b = ArrayView2::from_shape((k, n), b).expect("b is k by n");
        let mut c = ArrayViewMut2::from_shape((m, n), &mut product).expect("it is m by n");
        general_mat_mul(1.0, &a, &b, 0.0, &mut c);
        product
    }
}

impl Wide for i128 {
    fn from_element<T: Element>(element: T) -> Self {
        element.to_i128()
    }

    fn to_element<T: Element>(self) -> T {
        T::from_i128(self)
    }

    #[inline(always)]
    fn apply(op: ScalarOp, dtype: DType, a: Self, b: Self) -> Self {
        on_integers(op, dtype, a, b)
    }

    fn multiply(a: &[Self], b: &[Self], [m, k, n]: [usize; 3]) -> Vec<Self> {
        // No type is wider than 64 bits, so the bits above them never matter.
        let mut product = vec![0_i64; m * n];
        for (row, sums) in product.chunks_mut(n).enumerate() {
            for (&left, rights) in a[row * k..][..k].iter().zip(b.chunks(n)) {
                for (sum, &right) in sums.iter_mut().zip(rights) {
                    *sum = sum.wrapping_add((left as i64).wrapping_mul(right as i64));
                }
            }
        }
        product.into_iter().map(Self::from).collect()
    }
}
