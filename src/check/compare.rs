//! Measures how far a tensor lies from the one that was expected.

use std::fmt;

use serde::Deserialize;

use crate::tensor::{Element, Scalar};
use crate::{Tensor, with_element};

/// A float passes if `|found - expected| <= atol + rtol * |expected|`. Other types must be equal.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default)]
pub struct Tolerance {
    pub rtol: f64,
    pub atol: f64,
}

impl Default for Tolerance {
    fn default() -> Self {
        Self { rtol: 1e-3, atol: 1e-5 }
    }
}

impl Tolerance {
    /// NaN matches only NaN, and an infinity only itself.
    pub fn accepts(self, expected: Scalar, found: Scalar) -> bool {
        if !expected.dtype().is_float() {
            return expected == found;
        }
        let (expected, found) = (expected.to_f64(), found.to_f64());
        match expected.is_finite() && found.is_finite() {
            true => (found - expected).abs() <= self.atol + self.rtol * expected.abs(),
            false => expected == found || (expected.is_nan() && found.is_nan()),
        }
    }
}

/// One element that lies outside the tolerance.
#[derive(Clone, Debug)]
pub struct Mismatch {
    /// The row-major position.
    pub position: usize,
    pub expected: Scalar,
    pub found: Scalar,
}

#[derive(Clone, Debug, Default)]
pub struct Comparison {
    pub elements: usize,
    pub mismatches: usize,
    pub first_mismatch: Option<Mismatch>,
    /// The places where one side is NaN or infinite and the other is not the same.
    pub non_finite_mismatches: usize,
    /// The greatest difference between finite elements.
    pub max_difference: f64,
    /// The root-mean-square difference of finite elements over their greatest magnitude.
    pub rms_error: f64,
    /// The cosine of the angle between the finite elements of the two.
    pub cosine: f64,
}

/// Compares element by element. The error says how the types or the shapes differ.
pub fn compare(expected: &Tensor, found: &Tensor, within: Tolerance) -> Result<Comparison, String> {
    if (expected.dtype(), expected.shape()) != (found.dtype(), found.shape()) {
        let describe = |tensor: &Tensor| format!("{} {:?}", tensor.dtype(), tensor.shape());
        return Err(format!("expected {}, found {}", describe(expected), describe(found)));
    }
    let mut comparison = Comparison { elements: expected.len(), ..Comparison::default() };
    let (mut squares, mut magnitude) = (0.0, 0.0f64);
    let (mut product, mut norms) = (0.0, [0.0; 2]);
    for (position, (expected, found)) in expected.scalars().zip(found.scalars()).enumerate() {
        let accepted = within.accepts(expected, found);
        if !accepted {
            comparison.mismatches += 1;
            comparison.first_mismatch.get_or_insert(Mismatch { position, expected, found });
        }
        let (expected, found) = (expected.to_f64(), found.to_f64());
        if expected.is_finite() && found.is_finite() {
            squares += (found - expected).powi(2);
            product += expected * found;
            norms = [norms[0] + expected * expected, norms[1] + found * found];
            magnitude = magnitude.max(expected.abs()).max(found.abs());
            comparison.max_difference = comparison.max_difference.max((found - expected).abs());
        } else if !accepted {
            comparison.non_finite_mismatches += 1;
        }
    }
    comparison.cosine = 1.0;
    if squares > 0.0 {
        comparison.cosine = product / (norms[0].sqrt() * norms[1].sqrt()).max(f64::MIN_POSITIVE);
        comparison.rms_error = (squares / expected.len() as f64).sqrt() / magnitude;
    }
    Ok(comparison)
}

/// Succeeds if every element is within the tolerance, and otherwise says where not.
pub fn require_close(expected: &Tensor, found: &Tensor, within: Tolerance) -> Result<(), String> {
    let is_alike = (expected.dtype(), expected.shape()) == (found.dtype(), found.shape());
    if expected == found
        || is_alike && with_element!(found.dtype(), T => all_close::<T>(expected, found, within))
    {
        return Ok(());
    }
    match compare(expected, found, within)? {
        Comparison { mismatches: 0, .. } => Ok(()),
        comparison => Err(comparison.to_string()),
    }
}

/// A quick test that passes only finite floats, since a [`Comparison`] of a large tensor takes seconds.
fn all_close<T: Element>(
    expected: &Tensor,
    found: &Tensor,
    Tolerance { rtol, atol }: Tolerance,
) -> bool {
    let (Ok(expected), Ok(found)) = (expected.as_slice::<T>(), found.as_slice::<T>()) else {
        return false;
    };
    let is_close = |a: f64, b: f64| a.is_finite() && (b - a).abs() - rtol * a.abs() < atol;
    T::DTYPE.is_float() && expected.iter().zip(found).all(|(a, b)| is_close(a.to_f64(), b.to_f64()))
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} elements differ", self.mismatches, self.elements)?;
        if let Some(Mismatch { position, expected, found }) = &self.first_mismatch {
            write!(f, ", first at {position}: expected {expected}, found {found}")?;
        }
        write!(f, " (greatest difference {:.3e})", self.max_difference)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn comparison(expected: &[f32], found: &[f32]) -> Comparison {
        let tensor = |values: &[f32]| Tensor::from_slice(&[values.len()], values).unwrap();
        compare(&tensor(expected), &tensor(found), Tolerance::default()).unwrap()
    }

    #[test]
    fn non_finite_values_match_only_themselves() {
        let (nan, infinity) = (f32::NAN, f32::INFINITY);
        assert_eq!(comparison(&[nan, infinity, 0.0], &[nan, infinity, -0.0]).mismatches, 0);
        let differing = comparison(&[nan, infinity, infinity, 1.0], &[1.0, -infinity, 1e38, nan]);
        assert_eq!((differing.mismatches, differing.non_finite_mismatches), (4, 4));
    }

    #[test]
    fn the_rms_error_is_relative_to_the_greatest_magnitude() {
        let result = comparison(&[10.0, 0.0, 0.0, 0.0], &[10.0, 0.0, 2.0, 0.0]);
        assert_eq!((result.rms_error, result.max_difference), (0.1, 2.0));
        assert_eq!(result.first_mismatch.unwrap().position, 2);
    }

    #[test]
    fn integers_types_and_shapes_must_be_equal() {
        let large = |value: i64| Tensor::from_slice(&[1], &[value]).unwrap();
        let close = |a: &Tensor, b: &Tensor| require_close(a, b, Tolerance::default()).is_ok();
        assert!(close(&large(1 << 60), &large(1 << 60)));
        assert!(!close(&large(1 << 60), &large((1 << 60) + 1)));
        assert!(!close(&large(0), &large(0).reshape(&[1, 1]).unwrap()));
        assert!(!close(&large(0), &large(0).reinterpret(crate::DType::U64, &[1]).unwrap()));
    }
}
