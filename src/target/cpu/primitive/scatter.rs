//! Copies the data, and applies rows of updates to it in order.

use std::ops::Range;
use std::sync::OnceLock;

use super::{Dense, combine_floats, combine_integers, share};
use crate::ir::ReduceKind;
use crate::target::cpu::memory::{Frame, Workspace};
use crate::target::index_error;
use crate::tensor::Element;
use crate::{DType, Result};

pub struct Scatter<'a> {
    pub axis: usize,
    pub combine: Option<ReduceKind>,
    pub data: &'a Dense,
    pub updates: &'a Dense,
    pub indices: &'a [Dense],
    pub out: &'a Dense,
}

impl Scatter<'_> {
    /// # Safety
    /// As [`Frame`] says, and all tensors but the indices hold `T`.
    pub unsafe fn run<T: Element>(&self, frame: &Frame, workspace: &mut Workspace) -> Result<()> {
        let [outer, rows, inner] = self.data.around(self.axis..self.axis + self.indices.len());
        let mut places = std::mem::take(&mut workspace.counters);
        // SAFETY: a step does not write its inputs.
        let (data, updates) = unsafe {
            self.locate(frame, 0..self.indices[0].len(), &mut places)?;
            (self.data.elements::<T>(frame), self.updates.elements::<T>(frame))
        };
        share(frame, workspace, [data.len(), 1], &|span, _| {
            // SAFETY: each span belongs to one task.
            unsafe { self.out.part(frame, span.start, span.len()) }.copy_from_slice(&data[span]);
        });
        let (block, changed) = (rows * inner, places.len() * inner);
        share(frame, workspace, [outer, changed], &|items, _| {
            for item in items {
                // SAFETY: each outer position belongs to one task.
                let to = unsafe { self.out.part::<T>(frame, item * block, block) };
                if inner == 1 {
                    self.apply_each(to, &places, &updates[item * changed..]);
                    continue;
                }
                for (update, place) in updates[item * changed..].chunks(inner).zip(&places) {
                    self.apply(&mut to[place * inner..][..inner], update);
                }
            }
        });
        workspace.counters = places;
        Ok(())
    }

    /// The same, where each line of the last axis has updates of its own.
    ///
    /// # Safety
    /// As for [`Self::run`].
    pub unsafe fn run_along<T: Element>(
        &self,
        frame: &Frame,
        workspace: &mut Workspace,
    ) -> Result<()> {
        let ([lines, length, _], count) =
            (self.data.around(self.axis..self.axis + 1), self.updates.shape[self.axis]);
        // SAFETY: a step does not write its inputs.
        let (data, updates) =
            unsafe { (self.data.elements::<T>(frame), self.updates.elements::<T>(frame)) };
        let failure = OnceLock::new();
        share(frame, workspace, [lines, length + count], &|lines, workspace| {
            for line in lines {
                let (own, places) = (line * count..(line + 1) * count, &mut workspace.counters);
                // SAFETY: the caller's promise.
                if let Err(error) = unsafe { self.locate(frame, own.clone(), places) } {
                    return drop(failure.set(error));
                }
                // SAFETY: each line belongs to one task.
                let to = unsafe { self.out.part::<T>(frame, line * length, length) };
                to.copy_from_slice(&data[line * length..][..length]);
                self.apply_each(to, places, &updates[own]);
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// Finds the row of the data that each of these rows of the updates goes to.
    ///
    /// # Safety
    /// As [`Frame`] says.
    unsafe fn locate(
        &self,
        frame: &Frame,
        rows: Range<usize>,
        places: &mut Vec<usize>,
    ) -> Result<()> {
        places.clear();
        places.resize(rows.len(), 0);
        for (indices, &bound) in self.indices.iter().zip(&self.data.shape[self.axis..]) {
            // SAFETY: indices have one of these two types, and a step does not write its inputs.
            unsafe {
                match indices.dtype {
                    DType::I32 => {
                        descend::<i32>(places, &indices.elements(frame)[rows.clone()], bound)
                    }
                    _ => descend::<i64>(places, &indices.elements(frame)[rows.clone()], bound),
                }?;
            }
        }
        Ok(())
    }

    fn apply_each<T: Element>(&self, to: &mut [T], places: &[usize], updates: &[T]) {
        for (&place, &new) in places.iter().zip(updates) {
            to[place] = self.combined(to[place], new);
        }
    }

    fn apply<T: Element>(&self, row: &mut [T], update: &[T]) {
        row.iter_mut().zip(update).for_each(|(slot, &new)| *slot = self.combined(*slot, new));
    }

    #[inline]
    fn combined<T: Element>(&self, old: T, new: T) -> T {
        match self.combine {
            None => new,
            Some(ReduceKind::Sum) if T::DTYPE.is_float() => {
                T::from_f64(old.to_f64() + new.to_f64())
            }
            Some(kind) if T::DTYPE.is_float() => {
                T::from_f64(combine_floats(kind, old.to_f64(), new.to_f64()))
            }
            Some(kind) => T::from_i128(combine_integers(kind, old.to_i128(), new.to_i128())),
        }
    }
}

/// Takes row-major places one axis further in.
fn descend<I: Copy + Into<i64>>(places: &mut [usize], indices: &[I], bound: usize) -> Result<()> {
    for (place, &index) in places.iter_mut().zip(indices) {
        let index: i64 = index.into();
        let index = if index < 0 { index + bound as i64 } else { index };
        if !(0..bound as i64).contains(&index) {
            // The runner names the node.
            return Err(index_error(&Default::default()));
        }
        *place = *place * bound + index as usize;
    }
    Ok(())
}
