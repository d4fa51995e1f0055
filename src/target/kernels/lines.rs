//! The lines along which scans, sorts and scatters work.

use crate::DType;
use crate::ir::{Dim, Op};
use crate::plan::{
    Access, Affine, BufferId, Expr, Load, Loop, Primitive, Region, Role, Store, Strided, Typed,
};

/// A row-major tensor seen as `[outer, length, inner]`. A line runs along the middle axis.
pub struct Axis {
    pub outer: Dim,
    pub length: Dim,
    pub inner: Dim,
}

impl Axis {
    pub fn new(shape: &[Dim], axes: std::ops::Range<usize>) -> Self {
        let (outer, inner) = (Dim::product(&shape[..axes.start]), Dim::product(&shape[axes.end..]));
        Self { outer, length: Dim::product(&shape[axes]), inner }
    }

    pub fn lines(&self) -> Dim {
        &self.outer * &self.inner
    }

    pub fn elements(&self) -> Dim {
        self.lines() * &self.length
    }
}

/// Where a scatter's updates go.
pub struct Scattering {
    /// The data, with the axes that an update's place counts through as its middle one.
    pub places: Axis,
    /// How many updates each line of that has.
    pub count: Dim,
    /// A place starts as the update's position divided by this.
    pub group: Dim,
    /// The indices that then refine it, each with its bound.
    pub indices: Vec<(BufferId, Dim)>,
}

impl Scattering {
    pub fn new(Primitive { op, inputs, .. }: &Primitive) -> Self {
        let (data, list, indices) = (&inputs[0].shape, &inputs[2].shape, &inputs[2..]);
        let (first, indexed, group) = match *op {
            Op::Scatter { axis, .. } => (axis, axis, Dim::product(list)),
            _ => (0, data.len() - 1, list[list.len() - 1].clone()),
        };
        Self {
            places: Axis::new(data, first..indexed + indices.len()),
            count: Dim::product(list),
            group,
            indices: indices
                .iter()
                .map(|it| it.buffer)
                .zip(data[indexed..].iter().cloned())
                .collect(),
        }
    }
}

/// The name of a primitive's one kernel family.
pub fn family(op: &Op) -> String {
    op.name().split('_').next().unwrap_or_default().into()
}

/// Copies a row-major tensor to another of its shape.
pub fn copy(from: &Strided, to: &Strided, dtype: DType) -> Region {
    let access = |tensor: &Strided| Access { buffer: tensor.buffer, at: Affine::counter(0, 1) };
    let load = Load::plain(access(from), dtype);
    Region {
        loops: vec![Loop { extent: Dim::product(&to.shape), role: Role::Row }],
        contraction: None,
        body: vec![Typed { expr: Expr::Load(load), dtype }],
        stores: vec![Store { access: access(to), value: 0 }],
    }
}
