//! What lies between the product of queries and keys and the softmax: scales, biases and masks.

use super::{REACH, before_adapter};
use crate::ir::{Dim, Module, NodeId, Op, ReduceKind, ScalarOp, Shape, Value};
use crate::passes::query::Query;
use crate::passes::rewrite::{Outcome, Rewrite, require};
use crate::tensor::{Scalar, bf16, f16};
use crate::{DType, Result, Tensor};

/// Adding a number below this leaves nothing of a score, as if it had been selected instead.
const ABSORBING: f64 = -1e30;
/// Beside any unmasked score, one below this has no weight at all.
const MASKING: f64 = -9000.0;

/// Heads' scales move into the queries, of which they may cost this much of the range.
const WIDEST_SCALE_RATIO: f64 = 256.0;

/// Each term is already multiplied by the scales that come after it.
enum Term {
    Added {
        bias: Value,
        factor: f64,
    },
    /// The score stays where `condition` equals `keeps`, and elsewhere becomes `fill`. As a bias,
    /// this no longer hides a score that is NaN or infinite.
    Selected {
        condition: Value,
        keeps: bool,
        fill: f64,
    },
}

/// `dot(q, k) * scale`, changed by each term in turn.
pub(super) struct Scores {
    pub q: Value,
    /// The keys as the dot reads them, one in each column.
    pub k: Value,
    pub scale: f64,
    /// A further constant factor for each head, at most 1, and the shape that it broadcasts to.
    head_scales: Option<(Tensor, Shape)>,
    terms: Vec<Term>,
    pub covered: Vec<NodeId>,
}

impl Scores {
    pub fn find(module: &Module, logits: Value, dtype: DType) -> Option<Self> {
        Self::search(module, logits, dtype, 1.0, REACH)
    }

    /// Takes apart `value * factor`.
    fn search(
        module: &Module,
        value: Value,
        dtype: DType,
        factor: f64,
        reach: usize,
    ) -> Option<Self> {
        let reach = reach.checked_sub(1)?;
        let within = |inner: Value, factor: f64, term: Option<Term>| {
            let mut scores = Self::search(module, inner, dtype, factor, reach)?;
            scores.terms.extend(term);
            scores.covered.push(value.node);
            Some(scores)
        };
        let added = |inner, bias, sign: f64| {
            within(inner, factor, Some(Term::Added { bias, factor: factor * sign }))
        };
        let selected = |condition, keeps, inner, fill| {
            let fill = module.splat(fill)?.to_f64() * factor;
            within(inner, factor, Some(Term::Selected { condition, keeps, fill }))
        };
        if let Some(input) = before_adapter(module, value, dtype) {
            return within(input, factor, None);
        }
        if let Some((input, scale)) = module.scaled(value) {
            return within(input, factor * scale, None);
        }
        match (&module[value.node].op, &module[value.node].inputs[..]) {
            (Op::Dot, &[q, k]) => {
                let covered = vec![value.node];
                Some(Self { q, k, scale: factor, head_scales: None, terms: Vec::new(), covered })
            }
            (Op::Pointwise(ScalarOp::Mul), &[a, b]) => {
                [(a, b), (b, a)].into_iter().find_map(|(inner, scales)| {
                    let (greatest, ratios) = head_scales(module, scales)?;
                    let scores = within(inner, factor * greatest, None)?;
                    let head_scales = Some((ratios, module.ty(value).shape.clone()));
                    (scores.terms.is_empty() && scores.head_scales.is_none())
                        .then_some(Self { head_scales, ..scores })
                })
            }
            (Op::Pointwise(ScalarOp::Add), &[a, b]) => {
                added(a, b, 1.0).or_else(|| added(b, a, 1.0))
            }
            (Op::Pointwise(ScalarOp::Sub), &[a, b]) => added(a, b, -1.0),
            (Op::Pointwise(ScalarOp::Select), &[condition, a, b]) => {
                selected(condition, true, a, b).or_else(|| selected(condition, false, b, a))
            }
            _ => None,
        }
    }

    /// Refuses the terms that no bias of type `dtype` can stand for.
    pub fn check_masks(&self, module: &Module, dtype: DType) -> Outcome<()> {
        self.terms.iter().enumerate().try_for_each(|(position, term)| match *term {
            Term::Added { bias, factor } => {
                require(is_held_by(module, bias, dtype), "the bias is wider than the queries")?;
                require(factor.abs() <= 1.0 || dtype != DType::F16, "the scaled bias may overflow")
            }
            Term::Selected { fill, .. } => {
                require(fill <= MASKING, "the selected value is no mask")?;
                let absorbs = fill.max(mask_value(fill, dtype)) <= ABSORBING;
                // The lowest f16 is as strong as any mask of that type that may be added later.
                let prevails =
                    position == 0 && (self.terms.len() == 1 || fill == mask_value(fill, dtype));
                require(absorbs || prevails, "a weak mask meets another term")
            }
        })
    }

    /// The scores' shape where it has the most axes, since there each bias is a plain broadcast.
    pub fn finest_shape(&self, module: &Module, logits: Value) -> Shape {
        let shapes = self.covered.iter().map(|&node| &module[node].types[0].shape);
        shapes.max_by_key(|shape| shape.len()).unwrap_or(&module.ty(logits).shape).clone()
    }

    /// All terms as one tensor to add.
    pub fn bias(&self, rewrite: &Rewrite, shape: &[Dim], dtype: DType) -> Result<Option<Value>> {
        let b = &rewrite.b;
        let shaped = |x: Value| b.reshape(rewrite.value(x), shape);
        let full = |number: f64| b.full(Scalar::from_f64(dtype, number), shape);
        let mut total = None;
        for term in &self.terms {
            total = Some(match *term {
                Term::Added { bias, factor } => {
                    let bias = b.mul(b.cast(shaped(bias), dtype), factor)?;
                    total.map_or(Ok(bias), |total| b.add(total, bias))?
                }
                Term::Selected { condition, keeps, fill } => {
                    let (kept, fill) =
                        (total.map_or_else(|| full(0.0), Ok), full(mask_value(fill, dtype)));
                    let (yes, no) = if keeps { (kept, fill) } else { (fill, kept) };
                    b.select(shaped(condition), yes, no)?
                }
            });
        }
        Ok(total)
    }

    pub fn scaled_queries(&self, rewrite: &Rewrite, q: Value, shape: &[Dim]) -> Result<Value> {
        let (b, Some((ratios, scaled))) = (&rewrite.b, &self.head_scales) else { return Ok(q) };
        let ratios = b.broadcast(b.literal(ratios.clone()), &column(scaled));
        let ratios = b.cast(b.reshape(ratios, &column(shape)), b.dtype(q).arithmetic());
        b.cast(b.mul(b.widen(q), ratios), b.dtype(q))
    }

    /// A row that is selected away whole has equal weights. A bias too small to absorb the scores
    /// would let them through, so such a row's query becomes zero.
    pub fn masked_queries(
        &self,
        rewrite: &Rewrite,
        q: Value,
        shape: &[Dim],
        dtype: DType,
    ) -> Result<Value> {
        let [Term::Selected { condition, keeps, fill }, ..] = self.terms[..] else { return Ok(q) };
        if mask_value(fill, dtype) <= ABSORBING {
            return Ok(q);
        }
        let (b, last) = (&rewrite.b, rewrite.old.ty(condition).rank() - 1);
        let small = rewrite.value(rewrite.old.before_broadcast(condition));
        let any_kept =
            b.reduce(ReduceKind::Max, if keeps { Ok(small) } else { b.not(small) }, &[last]);
        let any_kept = b.broadcast(any_kept, &column(&rewrite.old.ty(condition).shape));
        b.select(b.reshape(any_kept, &column(shape)), q, 0.0)
    }
}

fn column(shape: &[Dim]) -> Shape {
    [&shape[..shape.len() - 1], &[Dim::ONE]].concat()
}

/// The greatest of the constant factors of whole heads, and each as a share of that.
fn head_scales(module: &Module, scales: Value) -> Option<(f64, Tensor)> {
    let scales = module.constant(module.before_broadcast(scales))?;
    let numbers = || scales.scalars().map(Scalar::to_f64);
    let greatest = numbers().reduce(f64::max).filter(|greatest| greatest.is_normal())?;
    let ratios = Tensor::from_fn(scales.shape(), |at| scales.get(at).to_f64() / greatest).ok()?;
    let are_close = numbers().all(|scale| scale * WIDEST_SCALE_RATIO >= greatest);
    (scales.shape().ends_with(&[1, 1]) && are_close).then_some((greatest, ratios))
}

/// The bias for a selected `fill`. A finite one stays finite, so that no row turns into NaN, and a
/// weak one grows, so that no large score comes through it.
fn mask_value(fill: f64, dtype: DType) -> f64 {
    let lowest = match dtype {
        DType::F16 => f16::MIN.to_f64(),
        DType::BF16 => bf16::MIN.to_f64(),
        _ => f32::MIN.into(),
    };
    match () {
        () if fill.is_infinite() => fill,
        () if fill <= ABSORBING => fill.max(lowest),
        () => lowest,
    }
}

/// Whether a bias has type `dtype`, or was widened from it.
fn is_held_by(module: &Module, bias: Value, dtype: DType) -> bool {
    let source = module.through_views(bias).last().unwrap_or(bias);
    let before_cast = before_adapter(module, source, dtype).unwrap_or(source);
    [source, before_cast].iter().any(|&x| module.ty(x).dtype == dtype)
}
