//! Checks a result against the problem's definition, element by element in f64.
//!
//! It shares no address arithmetic with the program, and needs only the elements that it checks.

use std::fmt;
use std::ops::Range;

use rayon::prelude::*;

use super::TensorName::{self, A, B, C, D};
use super::{Activation, Complex64, DataType, Operands, Problem, Rounding, ensure};
use crate::{DType, Result, Tensor};

/// What a check of a result found.
#[derive(Clone, Debug, Default)]
pub struct Validation {
    pub checked: usize,
    pub wrong: usize,
    /// The first wrong element: its indices, its value and the reference's.
    pub first_wrong: Option<(Vec<usize>, Complex64, Complex64)>,
    /// The norm of the differences, over that of the reference.
    pub relative_error: f64,
}

impl Validation {
    pub fn passed(&self) -> bool {
        self.wrong == 0
    }
}

impl fmt::Display for Validation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { checked, wrong, relative_error, .. } = self;
        let Some((at, found, expected)) = &self.first_wrong else {
            return write!(f, "PASSED: {checked} elements, relative error {relative_error:.2e}");
        };
        let [found, expected] = [found, expected]
            .map(|it| if it.im == 0.0 { it.re.to_string() } else { it.to_string() });
        write!(f, "FAILED: {wrong} of {checked} elements; D{at:?} is {found}, not {expected}")
    }
}

impl Problem {
    /// Checks `count` elements of D's buffer, spread from its first to its last, or all of them.
    ///
    /// An element may be off by a rounding to D's type, and by `4 + 2 * sqrt(depth)` roundings of
    /// the sum of its terms' magnitudes. Integers must be exact.
    pub fn validate(
        &self,
        operands: &Operands,
        result: &Tensor,
        count: usize,
    ) -> Result<Validation> {
        self.validate_sums(operands, result, count, false)
    }

    /// With `are_cut`, sums may also be off by what is lost in keeping 14 bits through each 128 terms.
    pub(crate) fn validate_sums(
        &self,
        operands: &Operands,
        result: &Tensor,
        count: usize,
        are_cut: bool,
    ) -> Result<Validation> {
        self.check()?;
        let total: usize = self.sizes_of(D).iter().product();
        let count = count.min(total);
        for (name, dtype, _) in self.parameters() {
            let is_given = operands.get(name).is_some_and(|it| it.dtype() == dtype);
            ensure!(is_given, "the operands have no `{name}` of {dtype}");
        }
        let buffers =
            [A, B, C].map(|name| operands.get(name.buffer()).filter(|_| self.reads(name)));
        let reader = |name, buffer| Reader::new(self, name, buffer, operands);
        let readers = [A, B, C].map(|name| reader(name, buffers[name as usize]));
        let (reference, d) =
            (Reference { problem: self, operands, readers, are_cut }, reader(D, Some(result)));
        let check = |sample: usize| {
            let at = coordinates(sampled(sample, count, total), &self.sizes[..self.rank()]);
            let found = d.element(&d.start(&at), &d.step(&[]));
            let (expected, allowance) = reference.element(&at);
            let is_right = reference.accepts(found.re, expected.re, allowance)
                && reference.accepts(found.im, expected.im, allowance);
            let squares = [(found - expected).norm_sqr(), expected.norm_sqr()];
            let squares = if squares[0].is_finite() { squares } else { [0.0; 2] };
            (usize::from(!is_right), (!is_right).then_some((at, found, expected)), squares)
        };
        let (wrong, first_wrong, [error, norm]) =
            (0..count).into_par_iter().map(check).reduce(Default::default, |a, b| {
                (a.0 + b.0, a.1.or(b.1), [a.2[0] + b.2[0], a.2[1] + b.2[1]])
            });
        let relative_error = (error / norm.max(f64::MIN_POSITIVE)).sqrt();
        Ok(Validation { checked: count, wrong, first_wrong, relative_error })
    }
}

/// One position from each of `count` equal stretches, so that no row length is in step with them.
fn sampled(sample: usize, count: usize, total: usize) -> usize {
    let start = |sample: usize| (sample as u128 * total as u128 / count as u128) as usize;
    match sample {
        0 => 0,
        _ if sample + 1 == count => total - 1,
        _ => fastrand::Rng::with_seed(sample as u64).usize(start(sample)..start(sample + 1)),
    }
}

fn coordinates(mut position: usize, sizes: &[usize]) -> Vec<usize> {
    let next = |&size: &usize| {
        let rest = position / size;
        std::mem::replace(&mut position, rest) % size
    };
    sizes.iter().map(next).collect()
}

/// A distance in a buffer, and along each padded window.
struct Distance {
    elements: i64,
    windows: Vec<usize>,
}

struct Reader<'a> {
    problem: &'a Problem,
    name: TensorName,
    buffer: Option<&'a Tensor>,
    pointers: Option<&'a Tensor>,
    /// By index.
    strides: Vec<usize>,
    unpadded: Vec<Range<usize>>,
    dropped_bits: Option<(u32, Rounding)>,
    /// For A and B, the distance to each term of a sum.
    steps: Vec<Distance>,
}

impl<'a> Reader<'a> {
    fn new(
        problem: &'a Problem,
        name: TensorName,
        buffer: Option<&'a Tensor>,
        operands: &'a Operands,
    ) -> Self {
        let is_factor = matches!(name, A | B) && buffer.is_some();
        let pads = &problem.tensor(name).zero_pads;
        let mut reader = Self {
            problem,
            name,
            buffer,
            pointers: operands.get(name.pointers()).filter(|_| problem.has_pointers(name)),
            strides: (0..problem.sizes.len()).map(|index| problem.stride(name, index)).collect(),
            unpadded: pads.iter().map(|pad| problem.unpadded(name, pad)).collect(),
            dropped_bits: problem.dropped_bits(name).filter(|_| is_factor),
            steps: Vec::new(),
        };
        if reader.pointers.is_some() {
            problem.indices.batch.iter().for_each(|index| reader.strides[index.d] = 0);
        }
        let summed = &problem.sizes[problem.rank()..];
        let terms = if is_factor { summed.iter().product() } else { 0 };
        reader.steps = (0..terms).map(|term| reader.step(&coordinates(term, summed))).collect();
        reader
    }

    fn distance(&self, at: &[usize]) -> Distance {
        let along = |index: usize| at.get(index).map_or(0, |it| it * self.strides[index]);
        let pads = &self.problem.tensor(self.name).zero_pads;
        Distance {
            elements: (0..at.len()).map(along).sum::<usize>() as i64,
            windows: pads.iter().map(|pad| along(pad.anchor) + along(pad.bound)).collect(),
        }
    }

    /// To the first term for the element of D at `at`.
    fn start(&self, at: &[usize]) -> Distance {
        let mut start = self.distance(at);
        start.elements += self.problem.tensor(self.name).offset as i64;
        start.elements -= self.unpadded.iter().map(|range| range.start as i64).sum::<i64>();
        if let Some(pointers) = self.pointers {
            let batch = at.iter().zip(self.problem.pointer_strides()).map(|(at, step)| at * step);
            start.elements +=
                component(pointers, DataType::Double, batch.sum::<usize>() as i64) as i64;
        }
        start
    }

    /// From there to the term at these values of the bound indices.
    fn step(&self, term: &[usize]) -> Distance {
        let (problem, rank) = (self.problem, self.problem.rank());
        let mut at = vec![0; rank];
        for ((&value, index), size) in
            term.iter().zip(&problem.indices.bound).zip(&problem.sizes[rank..])
        {
            at.push(if index.mirrored[self.name as usize] { size - 1 - value } else { value });
        }
        self.distance(&at)
    }

    fn component(&self, start: &Distance, step: &Distance, part: usize) -> f64 {
        let mut windows = self.unpadded.iter().zip(&start.windows).zip(&step.windows);
        let is_stored = windows.all(|((range, start), step)| range.contains(&(start + step)));
        let (true, Some(buffer)) = (is_stored, self.buffer) else { return 0.0 };
        let data_type = self.problem.tensor(self.name).data_type;
        let position = (start.elements + step.elements) * data_type.components() as i64;
        let value = component(buffer, data_type, position + part as i64);
        match self.dropped_bits {
            None => value,
            Some((_, Rounding::Nearest)) => DataType::BFloat16.round(value),
            Some((count, _)) => f32::from_bits((value as f32).to_bits() >> count << count).into(),
        }
    }

    fn element(&self, start: &Distance, step: &Distance) -> Complex64 {
        let tensor = self.problem.tensor(self.name);
        let im = if tensor.data_type.is_complex() { self.component(start, step, 1) } else { 0.0 };
        Complex64::new(self.component(start, step, 0), if tensor.conjugate { -im } else { im })
    }
}

/// NaN outside the buffer, which then fails the check.
fn component(buffer: &Tensor, data_type: DataType, position: i64) -> f64 {
    let position = usize::try_from(position).ok().filter(|&it| it < buffer.len());
    position.map_or(f64::NAN, |position| data_type.decode(buffer.get(position)))
}

struct Reference<'a> {
    problem: &'a Problem,
    operands: &'a Operands,
    readers: [Reader<'a>; 3],
    are_cut: bool,
}

impl Reference<'_> {
    /// The sum for the element of D at `at`, and the sum of its terms' magnitudes.
    fn sum(&self, at: &[usize]) -> (Complex64, f64) {
        let [a, b, _] = &self.readers;
        let (from_a, from_b) = (a.start(at), b.start(at));
        let data_type = self.problem.a.data_type;
        let (mut sum, mut magnitude) = (Complex64::ZERO, 0.0);
        for (to_a, to_b) in a.steps.iter().zip(&b.steps) {
            if data_type.is_complex() {
                let (x, y) = (a.element(&from_a, to_a), b.element(&from_b, to_b));
                (sum, magnitude) = (sum + x * y, magnitude + x.l1_norm() * y.l1_norm());
                continue;
            }
            for part in 0..data_type.components() {
                let term = a.component(&from_a, to_a, part) * b.component(&from_b, to_b, part);
                (sum.re, magnitude) = (sum.re + term, magnitude + term.abs());
            }
        }
        (sum, magnitude)
    }

    /// An element of D before it is rounded, and how far arithmetic may have moved it.
    fn element(&self, at: &[usize]) -> (Complex64, f64) {
        let (problem, epilogue, c) = (self.problem, self.problem.epilogue, &self.readers[2]);
        let entry = |name: &str, data_type, position: usize| {
            self.operands.get(name).map(|it| component(it, data_type, position as i64))
        };
        let scale = |name: &str, position| entry(name, DataType::Float, position).unwrap_or(1.0);
        let row = at.first().copied().unwrap_or(0);
        let alpha = problem.alpha.rounded()
            * (scale(A.scale(), 0) * scale(B.scale(), 0) * scale("alpha_vector", row));
        let beta = problem.beta.rounded() * scale(C.scale(), 0);
        let bias = epilogue.bias.and_then(|it| entry("bias", it, row)).unwrap_or(0.0);

        let (mut sum, magnitude) = self.sum(at);
        let mut allowance = 0.0;
        if let Some(narrow) = problem.narrow_sum() {
            sum.re = narrow.round(sum.re);
            allowance = alpha.norm() * narrow.spacing(sum.re);
        }
        if self.are_cut {
            // They are cut toward zero, so terms of one sign lose the most.
            allowance += alpha.norm() * (magnitude / 8192.0 + sum.norm() / 512.0);
        }
        let addend = match problem.beta.is_zero() {
            true => Complex64::ZERO,
            false => beta * c.element(&c.start(at), &c.step(&[])),
        };
        let mut value = alpha * sum + addend + bias;
        let rounding = match problem.arithmetic() {
            DType::F64 => f64::EPSILON / 2.0,
            DType::F32 => f64::from(f32::EPSILON) / 2.0,
            _ => return (f64::from(value.re as i128 as i32).into(), 0.0),
        };
        let roundings = 4.0 + 2.0 * (problem.depth() as f64).sqrt();
        allowance += roundings * rounding * (alpha.norm() * magnitude + addend.norm() + bias.abs());
        let x = value.re;
        value.re = match epilogue.activation {
            Activation::Relu if x < 0.0 => 0.0,
            Activation::Gelu => {
                // A target's own exponential may be off by a part of a 16-bit rounding.
                allowance += x.abs() * problem.d.data_type.spacing(1.0).min(1e-3);
                let inner = (2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3));
                x / 2.0 * (1.0 + inner.tanh())
            }
            _ => x,
        };
        if !problem.d.data_type.is_complex() {
            value.im = 0.0;
        }
        let last = scale(D.scale(), 0);
        (value * last, allowance * last.abs())
    }

    /// Whether a number within the allowance of `expected` rounds to `found`.
    fn accepts(&self, found: f64, expected: f64, allowance: f64) -> bool {
        let data_type = self.problem.d.data_type;
        // The allowance is NaN beside a NaN, even for a real number's imaginary part.
        if !expected.is_finite() || found == expected {
            return found == data_type.round(expected) || (found.is_nan() && expected.is_nan());
        }
        let is_random = self.problem.stochastic_rounding.is_some() && data_type.narrow().is_some();
        let allowance = allowance + if is_random { data_type.spacing(expected) / 2.0 } else { 0.0 };
        (data_type.round(expected - allowance)..=data_type.round(expected + allowance))
            .contains(&found)
    }
}
