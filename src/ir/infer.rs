//! The typing rule of each primitive.

use super::{Dim, Op, ReduceKind, ScalarOp, Shape, Sliding, Type};
use crate::error::require;
use crate::{DType, Error, Result};

/// The types of an instruction's results, or why its inputs do not fit it.
pub fn infer(op: &Op, inputs: &[&Type]) -> Result<Vec<Type>> {
    let types = match (op, inputs) {
        (Op::Sort { axis, count, .. }, [x]) => {
            require_axis(*axis, x)?;
            let mut shape = x.shape.clone();
            let length = std::mem::replace(&mut shape[*axis], count.clone());
            require!(
                !(&length + 1).at_most(count),
                "cannot take the top {count} of {length} elements"
            );
            vec![Type::new(x.dtype, &shape), Type::new(DType::I64, &shape)]
        }
        (Op::If { then, otherwise, results }, [condition, arguments @ ..]) => {
            require_scalar(condition, DType::Bool)?;
            for branch in [then, otherwise] {
                require!(
                    branch.parameters().len() == arguments.len(),
                    "a branch has the wrong number of inputs"
                );
                require!(
                    branch.outputs().len() == results.len(),
                    "a branch has the wrong number of outputs"
                );
            }
            results.clone()
        }
        (Op::Loop { body, carried, results }, [limit, condition, values @ ..]) => {
            require_scalar(limit, DType::I64)?;
            require_scalar(condition, DType::Bool)?;
            require!(
                *carried <= values.len().min(results.len()),
                "a loop carries more values than it has"
            );
            require!(
                body.parameters().len() == inputs.len(),
                "a loop's body has the wrong number of inputs"
            );
            require!(
                body.outputs().len() == 1 + results.len(),
                "a loop's body has the wrong number of outputs"
            );
            results.clone()
        }
        _ => vec![single_result(op, inputs)?],
    };
    for ty in &types {
        require!(
            ty.shape.iter().all(|dim| dim.bounds().1 >= 0),
            "the shape {:?} has a negative size",
            ty.shape
        );
    }
    Ok(types)
}

fn single_result(op: &Op, inputs: &[&Type]) -> Result<Type> {
    Ok(match (op, inputs) {
        (Op::Parameter { ty, .. }, []) => ty.clone(),
        (Op::Literal(tensor), []) => Type::of(tensor),
        (Op::Size(_), []) => Type::new(DType::I64, Shape::new()),
        (Op::Iota(length), []) => Type::new(DType::I64, [length]),
        (Op::CopyToDevice | Op::CopyToHost, [x]) => (*x).clone(),
        (Op::Reshape(shape), [x]) => {
            let fits = !x.elements().differs_from(&Dim::product(shape));
            require!(fits, "cannot reshape {:?} to {shape:?}: the element counts differ", x.shape);
            Type::new(x.dtype, shape)
        }
        (Op::Permute(axes), [x]) => {
            let complete = axes.len() == x.rank() && (0..x.rank()).all(|axis| axes.contains(&axis));
            require!(complete, "{axes:?} is not a permutation of the axes of {:?}", x.shape);
            Type::new(x.dtype, axes.iter().map(|&axis| &x.shape[axis]))
        }
        (Op::Broadcast(shape), [x]) => {
            let fits = shape.len() == x.rank()
                && x.shape.iter().zip(shape).all(|(from, to)| from == to || *from == 1);
            require!(fits, "cannot broadcast {:?} to {shape:?}", x.shape);
            Type::new(x.dtype, shape)
        }
        (Op::Slice(ranges), [x]) => {
            require!(
                ranges.len() == x.rank(),
                "a slice needs one range for each axis of {:?}",
                x.shape
            );
            for (range, size) in ranges.iter().zip(&x.shape) {
                let last = &range.start + (&range.length - 1) * range.step;
                let outside = |index: &Dim| index.bounds().1 < 0 || size.at_most(index);
                let fits =
                    range.length.bounds().0 < 1 || !(outside(&range.start) || outside(&last));
                require!(
                    fits,
                    "elements {} to {last} lie outside an axis of length {size}",
                    range.start
                );
            }
            Type::new(x.dtype, ranges.iter().map(|range| &range.length))
        }
        (Op::Pad { amounts, fill }, [x]) => {
            require!(
                amounts.len() == x.rank(),
                "padding needs two amounts for each axis of {:?}",
                x.shape
            );
            require!(fill.dtype() == x.dtype, "cannot pad {} with {}", x.dtype, fill.dtype());
            let negative =
                amounts.iter().any(|(before, after)| before.bounds().1 < 0 || after.bounds().1 < 0);
            require!(!negative, "the padding {amounts:?} is negative");
            Type::new(
                x.dtype,
                x.shape.iter().zip(amounts).map(|(size, (before, after))| size + before + after),
            )
        }
        (&Op::Concat { axis }, [first, rest @ ..]) => {
            require_axis(axis, first)?;
            let mut joined = (*first).clone();
            for part in rest {
                let agree = |other: usize| other == axis || part.shape[other] == first.shape[other];
                let fits = part.rank() == first.rank() && (0..first.rank()).all(agree);
                require!(
                    fits,
                    "cannot join {:?} and {:?} along axis {axis}",
                    first.shape,
                    part.shape
                );
                require_same_dtype(first, part)?;
                joined.shape[axis] = &joined.shape[axis] + &part.shape[axis];
            }
            joined
        }
        (&Op::Pointwise(op), [.., last]) if inputs.len() == op.arity() => {
            for (position, operand) in inputs.iter().enumerate() {
                require!(
                    operand.shape == last.shape,
                    "the shapes {:?} and {:?} differ",
                    operand.shape,
                    last.shape
                );
                match op == ScalarOp::Select && position == 0 {
                    true => require!(
                        operand.dtype == DType::Bool,
                        "a condition is {}, not boolean",
                        operand.dtype
                    ),
                    false => require_same_dtype(operand, last)?,
                }
            }
            require!(op.accepts(last.dtype), "`{}` is not defined on {}", op.name(), last.dtype);
            Type::new(op.result(last.dtype), &last.shape)
        }
        (Op::Reduce { kind, axes }, [x]) => {
            require!(
                axes.is_sorted_by(|a, b| a < b),
                "the axes {axes:?} must be distinct and sorted"
            );
            axes.iter().try_for_each(|&axis| require_axis(axis, x))?;
            require!(kind.combiner().accepts(x.dtype), "{kind:?} is not defined on {}", x.dtype);
            let kept = |(axis, size): (usize, &Dim)| {
                if axes.contains(&axis) { Dim::ONE } else { size.clone() }
            };
            Type::new(x.dtype, x.shape.iter().enumerate().map(kept))
        }
        (Op::Scan { kind, axis }, [x]) => {
            require_axis(*axis, x)?;
            require!(kind.combiner().accepts(x.dtype), "{kind:?} is not defined on {}", x.dtype);
            (*x).clone()
        }
        (Op::Window { kind, window, sliding }, [x]) => {
            require!(
                window.len() <= x.rank(),
                "the window {window:?} has more axes than {:?}",
                x.shape
            );
            require!(kind.combiner().accepts(x.dtype), "{kind:?} is not defined on {}", x.dtype);
            let (kept, spatial) = x.shape.split_at(x.rank() - window.len());
            let positions =
                window_positions(spatial, &super::shape(window.iter().copied()), sliding)?;
            Type::new(x.dtype, kept.iter().chain(&positions))
        }
        (Op::Dot, [a, b]) => {
            let (shape_a, shape_b) = (&a.shape[..], &b.shape[..]);
            let mismatch =
                || Error::invalid_model(format!("cannot multiply {shape_a:?} by {shape_b:?}"));
            let ([batch @ .., m, k], [other_batch @ .., other_k, n]) = (shape_a, shape_b) else {
                return Err(mismatch());
            };
            if (batch, k) != (other_batch, other_k) {
                return Err(mismatch());
            }
            Type::new(product_dtype(a, b)?, batch.iter().chain([m, n]))
        }
        (Op::PackedDot, [x, codes, scales, zeros @ ..]) if zeros.len() <= 1 => {
            let mismatch = || Error::invalid_model(format!("cannot multiply {x} by codes {codes}"));
            let ([rows @ .., k], [n, blocks, bytes]) = (&x.shape[..], &codes.shape[..]) else {
                return Err(mismatch());
            };
            if !x.dtype.is_float() || codes.dtype != DType::U8 || *k != blocks * bytes * 2 {
                return Err(mismatch());
            }
            let fits = **scales == Type::new(x.dtype, [n, blocks])
                && zeros.iter().all(|zeros| **zeros == Type::new(DType::U8, [n, blocks]));
            require!(fits, "codes {codes} need a scale and a zero point for each block");
            Type::new(x.dtype, rows.iter().chain([n]))
        }
        (Op::Convolution { sliding, groups }, [x, w, gaps @ ..]) if gaps.len() < 2 => {
            let marks = Type::new(DType::Bool, &w.shape);
            require!(gaps.iter().all(|gaps| **gaps == marks), "the gaps are not {marks}");
            require!(
                x.rank() >= 2 && x.rank() == w.rank(),
                "cannot convolve {:?} with {:?}",
                x.shape,
                w.shape
            );
            let fits = x.shape[1] == &w.shape[1] * *groups
                && w.shape[0].exact_div(&(*groups).into()).is_some();
            require!(
                fits,
                "the channels of {:?} do not fit weights {:?} in {groups} groups",
                x.shape,
                w.shape
            );
            let positions = window_positions(&x.shape[2..], &w.shape[2..], sliding)?;
            Type::new(
                product_dtype(x, w)?,
                [&x.shape[0], &w.shape[0]].into_iter().chain(&positions),
            )
        }
        (Op::Gather { axis }, [data, indices @ ..]) => {
            Type::new(data.dtype, gathered_shape(data, *axis, indices)?)
        }
        (Op::Scatter { axis, combine }, [data, updates, indices @ ..]) => {
            let expected = gathered_shape(data, *axis, indices)?;
            require!(
                updates.shape == expected,
                "the updates are {:?}, not {expected:?}",
                updates.shape
            );
            scattered(data, updates, *combine)?
        }
        (Op::ScatterAlong { combine }, [data, updates, indices]) => {
            let last = data.rank().saturating_sub(1);
            gathered_shape(data, last, &[indices])?;
            let lines_up =
                updates.rank() == data.rank() && updates.shape[..last] == data.shape[..last];
            require!(
                lines_up && indices.shape == updates.shape,
                "the updates {:?} and indices {:?} do not fit the data {:?}",
                updates.shape,
                indices.shape,
                data.shape
            );
            scattered(data, updates, *combine)?
        }
        (Op::NonZero { count }, [x]) => {
            require!(
                x.dtype == DType::Bool && x.rank() > 0,
                "expected booleans with an axis, found {x}"
            );
            Type::new(DType::I64, [Dim::from(x.rank()), count.clone()])
        }
        (Op::Suppress { count }, [boxes, ranks, limit]) => {
            require_scalar(limit, DType::F32)?;
            let [images, classes, length] = &ranks.shape[..] else {
                return Err(Error::invalid_model(format!("the scores {ranks} need three axes")));
            };
            let expected = Type::new(DType::F32, [images, length, &4.into()]);
            require!(**boxes == expected, "the boxes are {boxes}, not {expected}");
            require_same_dtype(boxes, ranks)?;
            Type::new(DType::I64, [images, classes, count])
        }
        (Op::BindSizes(symbols), [x]) => {
            let fits = x.dtype == DType::I64 && x.elements() == Dim::from(symbols.len());
            require!(fits, "cannot read {} sizes from {x}", symbols.len());
            (*x).clone()
        }
        (Op::Attention { .. }, [q, k, v, bias @ ..]) if bias.len() <= 1 => {
            require!(
                q.dtype.is_float() && q.rank() >= 2 && k.rank() == q.rank(),
                "attention needs float matrices"
            );
            let mut keys = (*k).clone();
            keys.shape.swap(k.rank() - 2, k.rank() - 1);
            let scores = single_result(&Op::Dot, &[q, &keys])?;
            require!(
                bias.iter().all(|bias| **bias == scores),
                "an attention bias must be {scores}"
            );
            single_result(&Op::Dot, &[&scores, v])?
        }
        _ => {
            return Err(Error::invalid_model(format!(
                "`{}` cannot take {} inputs",
                op.name(),
                inputs.len()
            )));
        }
    })
}

fn window_positions(spatial: &[Dim], window: &[Dim], sliding: &[Sliding]) -> Result<Shape> {
    require!(
        sliding.len() == spatial.len(),
        "{} strides do not fit {} spatial axes",
        sliding.len(),
        spatial.len()
    );
    let moves = sliding.iter().all(|axis| axis.stride > 0 && axis.dilation > 0);
    require!(
        moves && window.iter().all(|size| *size != 0),
        "window sizes, strides and dilations must be positive"
    );
    Ok(sliding
        .iter()
        .zip(spatial)
        .zip(window)
        .map(|((axis, size), window)| axis.positions(size, window))
        .collect())
}

fn scattered(data: &Type, updates: &Type, combine: Option<ReduceKind>) -> Result<Type> {
    require_same_dtype(data, updates)?;
    let defined = combine.is_none_or(|kind| kind.combiner().accepts(data.dtype));
    require!(defined, "this reduction is not defined on {}", data.dtype);
    Ok(data.clone())
}

fn gathered_shape(data: &Type, axis: usize, indices: &[&Type]) -> Result<Shape> {
    require!(!indices.is_empty(), "there are no indices");
    require!(
        axis + indices.len() <= data.rank(),
        "{:?} has too few axes for these indices",
        data.shape
    );
    for index in indices {
        require!(
            matches!(index.dtype, DType::I32 | DType::I64),
            "indices are {}, not int32 or int64",
            index.dtype
        );
        require!(index.shape == indices[0].shape, "the index tensors differ in shape");
    }
    Ok([&data.shape[..axis], &indices[0].shape, &data.shape[axis + indices.len()..]].concat())
}

fn product_dtype(a: &Type, b: &Type) -> Result<DType> {
    require_same_dtype(a, b)?;
    require!(a.dtype != DType::Bool, "cannot multiply booleans");
    Ok(match a.dtype {
        DType::I8 | DType::U8 => DType::I32,
        DType::F8 => DType::F32,
        other => other,
    })
}

fn require_same_dtype(a: &Type, b: &Type) -> Result<()> {
    require!(a.dtype == b.dtype, "the element types {} and {} differ", a.dtype, b.dtype);
    Ok(())
}

fn require_axis(axis: usize, ty: &Type) -> Result<()> {
    require!(axis < ty.rank(), "{:?} has no axis {axis}", ty.shape);
    Ok(())
}

fn require_scalar(ty: &Type, dtype: DType) -> Result<()> {
    require!(ty.dtype == dtype && ty.rank() == 0, "expected a {dtype} scalar, found {ty}");
    Ok(())
}
