//! A region's loops and index functions at the sizes of one run.

use std::ops::Range;

use crate::Result;
use crate::ir::{Dim, Sizes};
use crate::plan::{self, Affine, Load, Role};

#[derive(Clone, Copy, Debug)]
pub struct Loop {
    pub extent: usize,
    pub role: Role,
    /// The region's loop whose strides this one has. A loop added for padding has none.
    pub source: Option<usize>,
}

/// As few loops as express a set of index functions. Within a role, points keep their order.
#[derive(Clone, Debug)]
pub struct Nest {
    pub loops: Vec<Loop>,
}

/// `offset + strides . counters`, with one stride for each loop of a [`Nest`].
#[derive(Clone, Debug)]
pub struct Index {
    pub offset: isize,
    pub strides: Vec<isize>,
}

/// A [`plan::Guard`] over a [`Nest`].
#[derive(Clone, Debug)]
pub struct Guard {
    pub index: Index,
    pub bound: isize,
}

pub fn evaluate(dim: &Dim, sizes: &Sizes) -> Result<isize> {
    Ok(dim.constant().map_or_else(|| dim.evaluate(sizes), Ok)? as isize)
}

/// The index functions of a load.
pub fn affines_of(load: &Load) -> impl Iterator<Item = &Affine> {
    std::iter::once(&load.access.at).chain(load.guards.iter().map(|guard| &guard.index))
}

impl Nest {
    /// Drops loops of extent 1, and merges neighbours that all of `affines` step through as one.
    pub fn new(loops: &[plan::Loop], affines: &[&Affine], sizes: &Sizes) -> Result<Self> {
        let mut merged: Vec<Loop> = Vec::new();
        let mut outer_strides = Vec::new();
        for (position, each) in loops.iter().enumerate() {
            let extent = each.extent.evaluate_extent(sizes)?;
            if extent == 1 {
                continue;
            }
            let strides = affines.iter().map(|affine| evaluate(&affine.strides[position], sizes));
            let strides = strides.collect::<Result<Vec<_>>>()?;
            let spans = strides.iter().map(|stride| stride.wrapping_mul(extent as isize));
            let continues = spans.eq(outer_strides.iter().copied());
            let outer = merged.pop_if(|outer| outer.role == each.role && continues);
            let extent = extent.saturating_mul(outer.map_or(1, |outer| outer.extent));
            merged.push(Loop { extent, role: each.role, source: Some(position) });
            outer_strides = strides;
        }
        Ok(Self { loops: merged })
    }

    /// Adds outer loops of extent 1 until a role has `count` loops.
    pub fn with_at_least(mut self, count: usize, role: Role) -> Self {
        while self.loops_of(role).len() < count {
            self.loops.insert(self.loops_of(role).start, Loop { extent: 1, role, source: None });
        }
        self
    }

    pub fn without(mut self, role: Role) -> Self {
        self.loops.drain(self.loops_of(role));
        self
    }

    pub fn loops_of(&self, role: Role) -> Range<usize> {
        self.loops.partition_point(|each| each.role < role)
            ..self.loops.partition_point(|each| each.role <= role)
    }

    /// The number of points in the loops of a role.
    pub fn extent(&self, role: Role) -> usize {
        let loops = self.loops[self.loops_of(role)].iter();
        loops.fold(1, |points, each| points.saturating_mul(each.extent))
    }

    /// One of the functions that the nest was made for.
    pub fn index(&self, affine: &Affine, sizes: &Sizes) -> Result<Index> {
        let stride =
            |each: &Loop| each.source.map_or(Ok(0), |at| evaluate(&affine.strides[at], sizes));
        let strides = self.loops.iter().map(stride).collect::<Result<_>>()?;
        Ok(Index { offset: evaluate(&affine.offset, sizes)?, strides })
    }

    pub fn guards(&self, load: &Load, sizes: &Sizes) -> Result<Vec<Guard>> {
        let guard = |guard: &plan::Guard| {
            Ok(Guard {
                index: self.index(&guard.index, sizes)?,
                bound: evaluate(&guard.bound, sizes)?,
            })
        };
        load.guards.iter().map(guard).collect()
    }

    /// Sets the counters of some loops to their point at a row-major position.
    pub fn seek(&self, loops: Range<usize>, mut position: usize, counters: &mut [usize]) {
        for at in loops.rev() {
            let extent = self.loops[at].extent;
            (position, counters[at]) = if position < extent {
                (0, position)
            } else {
                (position / extent, position % extent)
            };
        }
    }

    /// Moves the counters of some loops on, each by its own step. After the last point they are
    /// all zero again, and the result is false.
    #[inline]
    pub fn advance(
        &self,
        loops: Range<usize>,
        step: impl Fn(usize) -> usize,
        counters: &mut [usize],
    ) -> bool {
        for at in loops.rev() {
            counters[at] += step(at);
            if counters[at] < self.loops[at].extent {
                return true;
            }
            counters[at] = 0;
        }
        false
    }

    /// What some loops add to an index at each of their points, in row-major order.
    pub fn offsets(&self, loops: Range<usize>, index: &Index) -> Vec<isize> {
        loops.fold(vec![0], |outer, at| {
            let along = (0..self.loops[at].extent as isize).map(|step| step * index.strides[at]);
            outer.iter().flat_map(|outer| along.clone().map(move |inner| outer + inner)).collect()
        })
    }

    /// The least and the greatest that some loops add to an index.
    pub fn reach(&self, loops: Range<usize>, index: &Index) -> (isize, isize) {
        let ends =
            loops.map(|at| index.strides[at].saturating_mul(self.loops[at].extent as isize - 1));
        ends.fold((0, 0), |(least, greatest), end| {
            (least.saturating_add(end.min(0)), greatest.saturating_add(end.max(0)))
        })
    }
}

impl Index {
    #[inline]
    pub fn at(&self, counters: &[usize]) -> isize {
        let terms = self.strides.iter().zip(counters);
        terms.fold(self.offset, |sum, (stride, &counter)| {
            sum.wrapping_add(stride.wrapping_mul(counter as isize))
        })
    }
}

impl Guard {
    #[inline]
    pub fn admits(&self, value: isize) -> bool {
        (0..self.bound).contains(&value)
    }

    /// The steps within `0..count` at which the guard holds, from a value of `first` on.
    #[inline]
    pub fn span(&self, first: isize, stride: isize, count: usize) -> Range<usize> {
        let last = first + stride * (count as isize - 1);
        if self.admits(first) && self.admits(last) {
            return 0..count;
        }
        let (first, stride) = match stride {
            0 => return 0..0,
            ..0 => (self.bound - 1 - first, -stride),
            _ => (first, stride),
        };
        let steps_to =
            |value: isize| ((value - first).max(0) as usize).div_ceil(stride as usize).min(count);
        steps_to(0)..steps_to(self.bound)
    }
}
