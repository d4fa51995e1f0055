//! Recognises a scatter that writes consecutive positions of a cache, from a start that data gives.

use super::Affine;
use super::coordinates::before_view;
use super::group::Group;
use super::region::{Loop, Role};
use crate::Tensor;
use crate::ir::{Dim, Module, NodeId, Op, ScalarOp, Value, row_major_strides};

/// The most instructions that are looked through behind an index.
const REACH: usize = 8;

pub struct Insertion {
    /// What the cache was before, and nothing else reads.
    pub past: Value,
    pub axis: usize,
    pub updates: Value,
    /// For each update's leading coordinates up to `axis`, its position along that.
    pub slots: Value,
}

impl Insertion {
    pub fn of(module: &Module, node: NodeId) -> Option<Self> {
        let (Op::Scatter { axis: 0, combine: None }, [data, updates, leading @ .., slots]) =
            (&module[node].op, &module[node].inputs[..])
        else {
            return None;
        };
        let (axis, shape) = (leading.len(), &module.ty(*slots).shape);
        let is_private = |value: Value| {
            module.users(value.node).count() == 1 && !module.outputs().contains(&value)
        };
        let past = match &module[data.node].op {
            Op::Pad { amounts, .. } => {
                let mut amounts = amounts.iter().enumerate();
                let appends = amounts
                    .all(|(at, (before, after))| *before == 0 && (at == axis || *after == 0));
                appends.then(|| module[data.node].inputs[0])?
            }
            _ => *data,
        };
        let whole = &module.ty(*data).shape;
        // Lanes lie along the last axis, and so share their slot.
        let is_aligned = shape.len() == axis + 1
            && shape[..axis] == whole[..axis]
            && whole[axis + 1..].last().is_some_and(|size| *size != 1);
        (is_aligned && is_private(*data) && is_private(past)).then_some(())?;

        let (group, counters) = Group::over(shape.iter().map(|size| (size.clone(), Role::Row)));
        let reader = Reader { module, loops: group.loops() };
        let mut indices = leading.iter().zip(&counters);
        let keeps_others =
            indices.all(|(&index, own)| reader.exactly(index, &counters).as_ref() == Some(own));
        let is_consecutive = (0..reader.loops.len())
            .filter(|&along| counters[axis].depends_on(along))
            .all(|along| reader.slope(*slots, &counters, along, REACH) == Some(Dim::ONE));
        (keeps_others && is_consecutive).then_some(Self {
            past,
            axis,
            updates: *updates,
            slots: *slots,
        })
    }
}

/// Reads integer tensors as functions of loop counters.
struct Reader<'a> {
    module: &'a Module,
    loops: &'a [Loop],
}

impl Reader<'_> {
    /// The first value behind the views, and the coordinates there.
    fn source(&self, mut value: Value, at: &[Affine]) -> Option<(Value, Vec<Affine>)> {
        let mut at = at.to_vec();
        for _ in 0..REACH {
            let instruction = &self.module[value.node];
            if !instruction.op.is_view() {
                return Some((value, at));
            }
            value = instruction.inputs[0];
            at =
                before_view(&instruction.op, &at, &self.module.ty(value).shape, self.loops).ok()?;
        }
        None
    }

    fn exactly(&self, value: Value, at: &[Affine]) -> Option<Affine> {
        let (source, at) = self.source(value, at)?;
        match &self.module[source.node].op {
            Op::Iota(_) => Some(at[0].clone()),
            Op::Literal(tensor) if tensor.scalars().all(|it| it.to_i128() == 0) => {
                Some(Affine::constant(0, self.loops.len()))
            }
            Op::Literal(tensor) => counted_axis(tensor).map(|axis| at[axis].clone()),
            _ => None,
        }
    }

    /// How much a value grows with each step of one loop.
    fn slope(&self, value: Value, at: &[Affine], along: usize, reach: usize) -> Option<Dim> {
        let (source, at) = self.source(value, at)?;
        let instruction = &self.module[source.node];
        let part = |position: usize| {
            self.slope(instruction.inputs[position], &at, along, reach.checked_sub(1)?)
        };
        match instruction.op {
            _ if !at.iter().any(|index| index.depends_on(along)) => Some(Dim::ZERO),
            Op::Pointwise(ScalarOp::Add) => Some(part(0)? + part(1)?),
            _ => Some(self.exactly(source, &at)?.strides[along].clone()),
        }
    }
}

/// The axis along which each element is its own position, as in a folded iota.
fn counted_axis(tensor: &Tensor) -> Option<usize> {
    let strides = row_major_strides(&crate::ir::shape(tensor.shape().iter().copied()));
    strides.iter().zip(tensor.shape()).position(|(stride, &size)| {
        let (stride, mut elements) = (stride.bounds().0 as usize, tensor.scalars().enumerate());
        elements.all(|(at, element)| element.to_i128() == (at / stride % size) as i128)
    })
}
