//! Strided tensors in flat buffers, written as a program's views.

use std::cmp::Reverse;

use super::{Problem, TensorName};
use crate::Result;
use crate::ir::{Builder, Dim, Value, shape};

/// Where a tensor lies in its buffer.
pub struct Placement {
    pub offset: usize,
    pub sizes: Vec<usize>,
    pub strides: Vec<usize>,
}

impl Placement {
    /// The axes along which the address changes, the widest stride first.
    fn moving_axes(&self) -> Vec<usize> {
        let moves = |&axis: &usize| self.sizes[axis] > 1 && self.strides[axis] > 0;
        let mut axes: Vec<_> = (0..self.sizes.len()).filter(moves).collect();
        axes.sort_by_key(|&axis| Reverse(self.strides[axis]));
        axes
    }

    fn extent(&self, axis: usize) -> usize {
        self.sizes[axis] * self.strides[axis]
    }

    /// The distance from the first element to the last along these axes.
    fn span(&self, axes: &[usize]) -> usize {
        axes.iter().map(|&axis| self.extent(axis) - self.strides[axis]).sum()
    }

    /// Whether each axis fits in one step of the next, so that slices and reshapes reach it.
    pub fn is_nested(&self) -> bool {
        self.moving_axes().windows(2).all(|pair| self.extent(pair[1]) <= self.strides[pair[0]])
    }

    /// Whether two elements may share a place.
    pub fn overlaps(&self) -> bool {
        let axes = self.moving_axes();
        let collides = |at: usize| self.span(&axes[at + 1..]) >= self.strides[axes[at]];
        let repeats = self.sizes.iter().filter(|&&size| size > 1).count() > axes.len();
        !self.sizes.contains(&0) && (repeats || (0..axes.len()).any(collides))
    }

    /// The elements in the buffer, with the whole last step of the widest stride.
    pub fn length(&self) -> usize {
        let axes = self.moving_axes();
        let outermost = axes.first().map_or(1, |&axis| self.extent(axis));
        self.offset + if self.sizes.contains(&0) { 0 } else { outermost.max(self.span(&axes) + 1) }
    }

    /// The same with a last axis for the components of an element, and counted in those.
    pub fn with_components(&self, components: usize) -> Self {
        Self {
            offset: self.offset * components,
            sizes: [&self.sizes[..], &[components]].concat(),
            strides: self.strides.iter().map(|stride| stride * components).chain([1]).collect(),
        }
    }

    /// The moving axes, and then the others.
    fn order(&self) -> Vec<usize> {
        let moving = self.moving_axes();
        let others = (0..self.sizes.len()).filter(|axis| !moving.contains(axis));
        moving.iter().copied().chain(others).collect()
    }

    /// Splits the start of the last axis of `rest` into `axis` and one step of it.
    fn split(&self, b: &Builder, rest: Value, axis: usize) -> Result<Value> {
        let last = b.rank(rest) - 1;
        let used = b.narrow(rest, last, 0, self.extent(axis));
        b.regroup(used, last..last + 1, &shape([self.sizes[axis], self.strides[axis]]))
    }

    /// A nested tensor, as a view of its buffer.
    pub fn view(&self, b: &Builder, buffer: Value) -> Result<Value> {
        let (moving, order) = (self.moving_axes(), self.order());
        let mut x = b.narrow(buffer, 0, self.offset, self.length() - self.offset)?;
        for &axis in &moving {
            x = self.split(b, x, axis)?;
        }
        let kept = order.iter().map(|it| if moving.contains(it) { self.sizes[*it] } else { 1 });
        let x = b.reshape(b.narrow(x, moving.len(), 0, 1), &shape(kept))?;
        let mut axes: Vec<_> = (0..order.len()).collect();
        axes.sort_by_key(|&axis| order[axis]);
        b.broadcast(b.permute(x, &axes), &shape(self.sizes.iter().copied()))
    }

    /// The buffer `background` with a nested tensor's elements replaced by `values`.
    pub fn embed(&self, b: &Builder, values: Value, background: Value) -> Result<Value> {
        let (values, rest) = (b.permute(values, &self.order())?, self.length() - self.offset);
        let tail = b.narrow(background, 0, self.offset, rest)?;
        let filled = self.fill(b, values, tail, &self.moving_axes())?;
        match self.offset {
            0 => Ok(filled),
            offset => b.concat(&[b.narrow(background, 0, 0, offset)?, filled], 0),
        }
    }

    /// Fills the last axis of `background`, in which `axes` are still to be laid.
    fn fill(&self, b: &Builder, values: Value, background: Value, axes: &[usize]) -> Result<Value> {
        let mut sizes = b.shape(background);
        let last = sizes.len() - 1;
        let used = axes.first().map_or(1, |&axis| self.extent(axis));
        let gap = std::mem::replace(&mut sizes[last], Dim::from(used)) - Dim::from(used);
        let filled = match axes {
            [] => values,
            [axis, inner @ ..] => self.fill(b, values, self.split(b, background, *axis)?, inner)?,
        };
        let filled = b.reshape(filled, &sizes)?;
        match gap == 0 {
            true => Ok(filled),
            false => b.concat(&[filled, b.narrow(background, last, used, gap)?], last),
        }
    }
}

impl Problem {
    pub(super) fn placement(&self, name: TensorName) -> Placement {
        let tensor = self.tensor(name);
        let whole = Placement {
            offset: tensor.offset,
            sizes: self.sizes_of(name),
            strides: tensor.strides.clone(),
        };
        if tensor.zero_pads.is_empty() {
            return whole;
        }
        // Only what is in memory counts: a padded window is one axis, in its finest steps.
        let (axes, mut stored) = (self.axes(name), whole);
        for pad in &tensor.zero_pads {
            let [anchor, bound] = [pad.anchor, pad.bound]
                .map(|index| axes.iter().position(|&it| it == index).expect("pads are checked"));
            let step = [stored.strides[anchor], stored.strides[bound], pad.leading];
            let step = step.into_iter().fold(0, greatest_common_divisor).max(1);
            let steps = self.unpadded(name, pad).len().div_ceil(step);
            (stored.sizes[anchor], stored.strides[anchor]) = (steps.max(1), step);
            stored.sizes[bound] = stored.sizes[bound].min(1);
        }
        stored
    }

    /// The elements in a tensor's buffer. The last step of its widest stride is there in full.
    pub fn buffer_length(&self, name: TensorName) -> usize {
        let convolution = self.convolution.as_ref().filter(|_| name == TensorName::A);
        let image = convolution.map_or(0, |it| self.a.offset + it.image_elements());
        self.placement(name).length().max(image)
    }
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
