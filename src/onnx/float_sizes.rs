//! Sizes that a model works out in floats, such as `ceil(h / 7)` or the length of a float `arange`.
//!
//! Followed as exact fractions, they need not be read back from the device in the middle of a run.
//! Each run checks that they are small enough for floats to agree.

use super::facts::Facts;
use super::size_arithmetic::is_negative;
use crate::DType;
use crate::ir::{Builder, Dim, Instruction, Op, ScalarOp, Value};

/// Below this, f32 holds a numerator exactly, and rounds no quotient of it to a whole number.
const EXACT_BELOW: i64 = 1 << (f32::MANTISSA_DIGITS - 1);
const FINEST: i64 = 1 << 10;
const MOST_STEPS: usize = 32;

/// A size over a positive number. Only a quotient that is about to be rounded may be inexact in floats.
#[derive(Clone)]
struct Fraction(Dim, i64);

struct Follower<'a> {
    facts: &'a mut Facts,
    b: &'a Builder,
    numerators: Vec<Dim>,
    steps: usize,
}

/// One element of a small float tensor, cast to an integer.
pub fn truncated(facts: &mut Facts, b: &Builder, x: Value, position: usize) -> Option<Dim> {
    let mut follower = Follower { facts, b, numerators: Vec::new(), steps: 0 };
    let Fraction(size, over) = follower.follow(x, position)?;
    for numerator in follower.numerators {
        b.assume_equal(&numerator.least(EXACT_BELOW).greatest(-EXACT_BELOW), &numerator).ok()?;
    }
    Some(if over > 1 && is_negative(b, &size)? {
        size.ceil_div(over)
    } else {
        size.floor_div(over)
    })
}

impl Follower<'_> {
    fn follow(&mut self, x: Value, position: usize) -> Option<Fraction> {
        self.steps += 1;
        let fraction = match self.b.dtype(x) {
            _ if self.steps > MOST_STEPS => None,
            DType::F32 | DType::F64 => self.float(x, position),
            _ => Some(Fraction(self.facts.listed(self.b, x)?.swap_remove(position)?, 1)),
        };
        let fraction = fraction.filter(|it| it.1 <= EXACT_BELOW)?;
        self.numerators.push(fraction.0.clone());
        Some(fraction)
    }

    fn exactly(&mut self, x: Value, position: usize) -> Option<Fraction> {
        self.follow(x, position).filter(|Fraction(_, over)| over.count_ones() == 1)
    }

    fn float(&mut self, x: Value, position: usize) -> Option<Fraction> {
        if let Some(tensor) = self.facts.fold(self.b, x).ok()? {
            let steps = tensor.get(position).to_f64() * FINEST as f64;
            let common = 1 << (steps as i64 | FINEST).trailing_zeros();
            let is_exact = steps.fract() == 0.0 && steps.abs() < (FINEST * EXACT_BELOW) as f64;
            return is_exact.then(|| Fraction((steps as i64 / common).into(), FINEST / common));
        }
        let Instruction { op, inputs, .. } = self.b.producer(x);
        let op = match op {
            Op::Reshape(_) => return self.follow(inputs[0], position),
            Op::Pointwise(op) => op,
            _ => return None,
        };
        if let ScalarOp::Floor | ScalarOp::Ceil = op {
            let Fraction(size, over) = self.follow(inputs[0], position)?;
            let whole =
                if op == ScalarOp::Floor { size.floor_div(over) } else { size.ceil_div(over) };
            return Some(Fraction(whole, 1));
        }
        let operands = inputs.iter().map(|&input| self.exactly(input, position));
        match (op, &operands.collect::<Option<Vec<_>>>()?[..]) {
            (ScalarOp::Cast(_), [x]) => Some(x.clone()),
            (ScalarOp::Add, [Fraction(a, p), Fraction(b, q)]) => {
                Some(Fraction(a * *q + b * *p, p * q))
            }
            (ScalarOp::Sub, [Fraction(a, p), Fraction(b, q)]) => {
                Some(Fraction(a * *q - b * *p, p * q))
            }
            (ScalarOp::Mul, [Fraction(a, p), Fraction(b, q)]) => Some(Fraction(a * b, p * q)),
            (ScalarOp::Div, [Fraction(a, p), Fraction(b, q)]) => {
                Some(Fraction(a * *q, p.checked_mul(b.constant().filter(|&b| b > 0)?)?))
            }
            _ => None,
        }
    }
}
