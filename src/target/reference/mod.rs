//! The reference target: plain loops that accumulate in f64 or i128, written to be obviously right.
//!
//! It is the oracle for the other targets, and what constant folding computes with.

mod contraction;
mod indexing;
mod interpreter;
mod movement;
mod pointwise;
mod reduction;
mod scalar;
mod suppression;
#[cfg(test)]
mod tests;
mod wide;
mod window;

pub(super) use interpreter::Reference;
pub use scalar::apply;
pub(super) use suppression::overlaps;
use wide::widely;

use crate::ir::{Dim, Op, Range, ReduceKind, Sizes, Sliding, Type, infer};
use crate::tensor::Scalar;
use crate::{DType, Error, Result, Tensor};

/// The results of any primitive but a parameter or control flow.
pub fn evaluate(op: &Op, inputs: &[Tensor], sizes: &Sizes) -> Result<Vec<Tensor>> {
    let op = with_sizes(op, sizes)?;
    let input_types: Vec<_> = inputs.iter().map(Type::of).collect();
    let types = infer(&op, &input_types.iter().collect::<Vec<_>>())?;
    let result = match (&op, inputs) {
        (Op::Parameter { .. } | Op::If { .. } | Op::Loop { .. }, _) => {
            return Err(Error::internal(format!("`{}` is the executor's to run", op.name())));
        }
        (Op::Sort { axis, descending, count }, [x]) => {
            return indexing::sort(x, *axis, *descending, number(count) as usize);
        }
        (Op::NonZero { count }, [x]) => indexing::non_zero(x, number(count) as usize)?,
        (Op::Literal(tensor), _) => tensor.clone(),
        (Op::Size(size), _) => Tensor::scalar(Scalar::new(size.evaluate(sizes)?)),
        (Op::BindSizes(_) | Op::CopyToDevice | Op::CopyToHost, [x]) => x.clone(),
        (Op::Reshape(_), [x]) => x.reshape(&types[0].evaluate(sizes)?)?,
        _ => {
            let mut result = Tensor::zeros(types[0].dtype, &types[0].evaluate(sizes)?)?;
            if !result.is_empty() {
                fill(&op, inputs, &mut result)?;
            }
            result
        }
    };
    Ok(vec![result])
}

/// Computes an operation whose sizes are numbers and whose inputs fit it. `out` starts as zeros.
fn fill(op: &Op, inputs: &[Tensor], out: &mut Tensor) -> Result<()> {
    match (op, inputs) {
        (Op::Iota(_), _) => {
            out.as_slice_mut::<i64>()?.iter_mut().zip(0..).for_each(|(slot, at)| *slot = at);
        }
        (Op::Permute(axes), [x]) => movement::permute(x, axes, out),
        (Op::Broadcast(_), [x]) => movement::broadcast(x, out),
        (Op::Slice(ranges), [x]) => movement::slice(x, ranges, out),
        (Op::Pad { amounts, fill }, [x]) => movement::pad(x, amounts, *fill, out),
        (&Op::Concat { axis }, parts) => movement::concat(parts, axis, out),
        (&Op::Pointwise(op), operands) => pointwise::map(op, operands, out),
        (Op::Reduce { kind: ReduceKind::Sum, .. }, [x]) if x.dtype() == DType::I32 => {
            reduction::sum_words(x, out)
        }
        (&Op::Reduce { kind, .. }, [x]) => widely!(x, reduction::reduce, kind, x, out),
        (&Op::Scan { kind, axis }, [x]) => widely!(x, reduction::scan, kind, x, axis, out),
        (Op::Window { kind, window, sliding }, [x]) => {
            widely!(x, window::reduce, *kind, x, window, sliding, out);
        }
        (Op::Dot, [a, b]) => widely!(a, contraction::dot, a, b, out),
        (Op::PackedDot, [x, codes, scales, zeros @ ..]) => {
            contraction::packed_dot(x, codes, scales, zeros.first(), out);
        }
        (Op::Convolution { sliding, groups }, [x, weights, gaps @ ..]) => {
            widely!(x, window::convolve, x, weights, gaps.first(), sliding, *groups, out);
        }
        (&Op::Attention { scale, zero_empty_rows }, [q, k, v, bias @ ..]) => {
            contraction::attention([q, k, v], bias.first(), scale.to_f64(), zero_empty_rows, out);
        }
        (&Op::Gather { axis }, [data, indices @ ..]) => indexing::gather(data, axis, indices, out)?,
        (&Op::Scatter { axis, combine }, [data, updates, indices @ ..]) => {
            indexing::scatter(data, axis, indices, updates, combine, out)?;
        }
        (&Op::ScatterAlong { combine }, [data, updates, indices]) => {
            indexing::scatter_along(data, indices, updates, combine, out)?;
        }
        (Op::Suppress { .. }, [boxes, ranks, limit]) => {
            suppression::suppress([boxes, ranks, limit], out)?
        }
        _ => return Err(Error::internal(format!("the reference cannot run `{}`", op.name()))),
    }
    Ok(())
}

/// The operation with each of its sizes replaced by a number.
fn with_sizes(op: &Op, sizes: &Sizes) -> Result<Op> {
    let number = |dim: &Dim| dim.evaluate(sizes).map(Dim::from);
    let numbers = |dims: &[Dim]| dims.iter().map(number).collect::<Result<Vec<_>>>();
    let slide = |axes: &[Sliding]| {
        let each = |axis: &Sliding| {
            Ok(Sliding { before: number(&axis.before)?, after: number(&axis.after)?, ..*axis })
        };
        axes.iter().map(each).collect::<Result<Vec<_>>>()
    };
    Ok(match op {
        Op::Reshape(shape) => Op::Reshape(numbers(shape)?),
        Op::Broadcast(shape) => Op::Broadcast(numbers(shape)?),
        Op::Slice(ranges) => {
            let each = |range: &Range| {
                Ok(Range { start: number(&range.start)?, length: number(&range.length)?, ..*range })
            };
            Op::Slice(ranges.iter().map(each).collect::<Result<_>>()?)
        }
        Op::Pad { amounts, fill } => {
            let each = |(before, after): &(Dim, Dim)| Ok((number(before)?, number(after)?));
            Op::Pad { amounts: amounts.iter().map(each).collect::<Result<_>>()?, fill: *fill }
        }
        Op::Window { kind, window, sliding } => {
            Op::Window { kind: *kind, window: window.clone(), sliding: slide(sliding)? }
        }
        Op::Convolution { sliding, groups } => {
            Op::Convolution { sliding: slide(sliding)?, groups: *groups }
        }
        Op::Sort { axis, descending, count } => {
            Op::Sort { axis: *axis, descending: *descending, count: number(count)? }
        }
        Op::NonZero { count } => Op::NonZero { count: number(count)? },
        Op::Suppress { count } => Op::Suppress { count: number(count)? },
        other => other.clone(),
    })
}

/// The value of a size that [`with_sizes`] has replaced.
fn number(dim: &Dim) -> isize {
    dim.constant().expect("sizes were replaced by numbers") as isize
}

/// The element counts before an axis, along it and after it.
fn around(shape: &[usize], axis: usize) -> (usize, usize, usize) {
    (shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product())
}
