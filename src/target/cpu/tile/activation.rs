//! The usual activations as plain loops, which run about twice as fast as chains of their links.

use std::iter::Peekable;

use fearless_simd::prelude::*;

use super::chain::{Chain, Link};
use super::{Size, ValueId, View};
use crate::target::cpu::simd::{self, Isa, dispatch, math};

/// The rows that go through a formula together.
pub const ROWS: usize = 4;

#[derive(Clone, Copy)]
pub enum Activation {
    Gelu,
    /// `x * sigmoid(x)`
    Silu,
    /// `outer(x * clamp(inner(x)))`
    HardSwish {
        inner: Affine,
        bounds: [f32; 2],
        outer: Affine,
    },
}

/// `x * scale + shift`
#[derive(Clone, Copy)]
pub struct Affine {
    scale: f32,
    shift: f32,
}

/// A link, with its operand if that is a finite constant.
type Known = (Link, Option<f32>);

impl Affine {
    /// Takes a factor and then a term from the next links, as far as they have them.
    fn take(links: &mut Peekable<impl Iterator<Item = Known>>) -> Self {
        let mut constant =
            |wanted| links.next_if(|it| it.0 == wanted && it.1.is_some_and(f32::is_normal))?.1;
        let inverse = constant(Link::Div).map(f32::recip);
        Self {
            scale: inverse.or_else(|| constant(Link::Mul)).unwrap_or(1.0),
            shift: constant(Link::Add).unwrap_or(-0.0),
        }
    }

    #[inline(always)]
    fn apply<S: Simd>(self, _: S, x: S::f32s) -> S::f32s {
        x.mul_add(self.scale, self.shift)
    }
}

impl Activation {
    /// The one that a whole chain spells, if any.
    pub fn of(chain: &Chain, constant: impl Fn(ValueId) -> Option<f32>) -> Option<Self> {
        let gates =
            |(link, [by, ..]): &(Link, [ValueId; 3])| (*link, *by) == (Link::Mul, chain.first);
        let known = |links: &[(Link, [ValueId; 3])]| {
            Vec::from_iter(links.iter().map(|&(link, [a, ..])| (link, constant(a))))
                .into_iter()
                .peekable()
        };
        match &chain.links[..] {
            _ if chain.narrows => None,
            [(Link::Gelu, _)] => Some(Self::Gelu),
            [(Link::Sigmoid, _), last] if gates(last) => Some(Self::Silu),
            links => {
                let gate = links.iter().position(gates)?;
                let (mut before, mut after) = (known(&links[..gate]), known(&links[gate + 1..]));
                let (inner, outer) = (Affine::take(&mut before), Affine::take(&mut after));
                let [(Link::Max, Some(least)), (Link::Min, Some(greatest))] =
                    Vec::from_iter(before)[..]
                else {
                    return None;
                };
                after.next().is_none().then_some(Self::HardSwish {
                    inner,
                    bounds: [least, greatest],
                    outer,
                })
            }
        }
    }

    /// # Safety
    /// `x` covers `size` in whole blocks, and `out` covers it.
    pub(super) unsafe fn apply(self, isa: Isa, x: &View, out: &View, size: Size) {
        // SAFETY: the caller's promise.
        dispatch!(isa, simd => unsafe {
            match self {
                Self::Gelu => sweep(simd, [x, out], size, #[inline(always)] |x| math::gelu(simd, x)),
                Self::Silu => sweep(simd, [x, out], size, #[inline(always)] |x| {
                    let mut gates = math::sigmoid(simd, x);
                    gates.iter_mut().zip(x).for_each(|(gate, x)| *gate *= x);
                    gates
                }),
                Self::HardSwish { inner, bounds: [least, greatest], outer } => {
                    sweep(simd, [x, out], size, #[inline(always)] |mut all| {
                        for x in &mut all {
                            let gate = math::clamp(simd, inner.apply(simd, *x), least, greatest);
                            *x = outer.apply(simd, gate * *x);
                        }
                        all
                    })
                }
            }
        })
    }
}

#[inline(always)]
unsafe fn sweep<S: Simd>(
    simd: S,
    [&x, &out]: [&View; 2],
    size: Size,
    formula: impl Fn([S::f32s; ROWS]) -> [S::f32s; ROWS],
) {
    let lanes = S::f32s::LEN;
    for first in (0..size.rows).step_by(ROWS) {
        // The last row stands in for any that a group lacks.
        let (mut from, mut to) =
            ([std::ptr::null_mut::<f32>(); ROWS], [std::ptr::null_mut::<f32>(); ROWS]);
        for at in 0..ROWS {
            let row = (first + at).min(size.rows - 1);
            (from[at], to[at]) = (x.at(row, 0), out.at(row, 0));
        }
        for lane in (0..size.lanes).step_by(lanes) {
            let mut values = [S::f32s::splat(simd, 0.0); ROWS];
            // SAFETY: the caller's promise.
            unsafe {
                for (value, from) in values.iter_mut().zip(from) {
                    *value = simd::load(simd, from.add(lane), lanes);
                }
                for (value, to) in formula(values).into_iter().zip(to) {
                    simd::store(simd, to.add(lane), size.lanes - lane, value);
                }
            }
        }
    }
}
