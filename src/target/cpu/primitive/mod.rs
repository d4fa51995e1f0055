//! The primitives that do not fuse.

mod nonzero;
mod packed;
mod scan;
mod scatter;
mod sort;
mod suppress;

use std::ops::Range;
use std::slice;

pub use packed::takes_blocks_of;

use super::binder::Binder;
use super::memory::{Frame, Workspace};
use crate::ir::{Op, ReduceKind};
use crate::plan::{self, BufferId, Strided};
use crate::{DType, Error, Result, with_element};

/// The fewest elements worth a task.
const TASK: usize = 8192;

pub struct Primitive {
    op: Op,
    inputs: Vec<Dense>,
    outputs: Vec<Dense>,
}

/// A row-major tensor that fills its buffer.
struct Dense {
    buffer: BufferId,
    dtype: DType,
    shape: Vec<usize>,
}

impl Primitive {
    pub fn new(primitive: &plan::Primitive, binder: &Binder) -> Result<Self> {
        let dense = |Strided { buffer, shape, .. }: &Strided| {
            let shape = shape.iter().map(|size| size.evaluate_extent(binder.sizes));
            let dtype = binder.plan.buffers[*buffer].dtype;
            Ok(Dense { buffer: *buffer, dtype, shape: shape.collect::<Result<_>>()? })
        };
        let inputs = primitive.inputs.iter().map(dense).collect::<Result<_>>()?;
        let outputs = primitive.outputs.iter().map(dense).collect::<Result<Vec<_>>>()?;
        Ok(Self { op: primitive.op.clone(), inputs, outputs })
    }

    /// # Safety
    /// As [`Frame`] says.
    pub unsafe fn run(&self, frame: &Frame, workspace: &mut Workspace) -> Result<()> {
        // SAFETY: the caller's promise; each kernel gets the element type of its tensors.
        unsafe {
            match (&self.op, &self.inputs[..], &self.outputs[..]) {
                (_, _, [out, ..]) if out.len() == 0 => {}
                (&Op::Scan { kind, axis }, [x], [out]) => {
                    with_element!(x.dtype, T => scan::run::<T>(frame, workspace, kind, axis, x, out));
                }
                (&Op::Sort { axis, descending, .. }, [x], [values, positions]) => {
                    let sort = sort::Sort { axis, descending, x, values, positions };
                    with_element!(x.dtype, T => sort.run::<T>(frame, workspace));
                }
                (&Op::Scatter { axis, combine }, [data, updates, indices @ ..], [out]) => {
                    let scatter = scatter::Scatter { axis, combine, data, updates, indices, out };
                    with_element!(data.dtype, T => scatter.run::<T>(frame, workspace))?;
                }
                (&Op::ScatterAlong { combine }, [data, updates, indices], [out]) => {
                    let (axis, indices) = (data.shape.len() - 1, slice::from_ref(indices));
                    let scatter = scatter::Scatter { axis, combine, data, updates, indices, out };
                    with_element!(data.dtype, T => scatter.run_along::<T>(frame, workspace))?;
                }
                (Op::PackedDot, [x, codes, scales, zeros @ ..], [out]) => {
                    packed::run(frame, workspace, [x, codes, scales], zeros.first(), out);
                }
                (Op::NonZero { .. }, [flags], [out]) => {
                    nonzero::run(
                        flags.elements(frame),
                        &flags.shape,
                        out.part(frame, 0, out.len()),
                    );
                }
                (Op::Suppress { .. }, [boxes, ranks, limit], [picks]) => {
                    suppress::run(frame, workspace, [boxes, ranks, limit], picks);
                }
                (op, ..) => return Err(Error::internal(format!("the CPU cannot run `{op}`"))),
            }
        }
        Ok(())
    }
}

impl Dense {
    fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// The element counts before some axes, within them and after them.
    fn around(&self, axes: Range<usize>) -> [usize; 3] {
        [0..axes.start, axes.clone(), axes.end..self.shape.len()]
            .map(|part| self.shape[part].iter().product())
    }

    /// # Safety
    /// `T` is the element type, and nothing writes the buffer meanwhile.
    unsafe fn elements<'a, T>(&self, frame: &Frame<'a>) -> &'a [T] {
        // SAFETY: the caller's promise, and the tensor fills its buffer.
        unsafe { slice::from_raw_parts(frame.element(self.buffer, 0), self.len()) }
    }

    /// # Safety
    /// `T` is the element type, the part lies within the tensor, and nothing else touches it.
    unsafe fn part<'a, T>(&self, frame: &Frame<'a>, start: usize, length: usize) -> &'a mut [T] {
        // SAFETY: the caller's promise.
        unsafe { slice::from_raw_parts_mut(frame.element(self.buffer, start as isize), length) }
    }
}

/// Shares `count` items of about `size` elements each among the threads.
fn share(
    frame: &Frame,
    workspace: &mut Workspace,
    [count, size]: [usize; 2],
    work: &(dyn Fn(Range<usize>, &mut Workspace) + Sync),
) {
    let per_task = TASK.div_ceil(size.max(1));
    frame.pool.run(count.div_ceil(per_task), workspace, &|task, workspace| {
        work(task * per_task..count.min((task + 1) * per_task), workspace);
    });
}

/// Combines floats, of any width, in f64.
#[inline]
fn combine_floats(kind: ReduceKind, a: f64, b: f64) -> f64 {
    match kind {
        ReduceKind::Sum => a + b,
        ReduceKind::Product => a * b,
        ReduceKind::Max if a < b || b.is_nan() => b,
        ReduceKind::Min if a > b || b.is_nan() => b,
        ReduceKind::Max | ReduceKind::Min => a,
    }
}

/// Combines integers, whose sums and products keep only their low bits when they are stored.
#[inline]
fn combine_integers(kind: ReduceKind, a: i128, b: i128) -> i128 {
    match kind {
        ReduceKind::Sum => a.wrapping_add(b),
        ReduceKind::Product => a.wrapping_mul(b),
        ReduceKind::Max => a.max(b),
        ReduceKind::Min => a.min(b),
    }
}
