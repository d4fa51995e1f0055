//! The lines along which scans, sorts and scatters work.

use super::{Machine, Problem};
use crate::DType;
use crate::ir::Dim;
use crate::plan::{Access, Affine, Expr, Load, Loop, Region, Role, Store, Strided, Typed};
use crate::tensor::Scalar;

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

    /// How many threads of a block scan each line. A line is split if it is contiguous, or if lines
    /// are too few to fill the device.
    pub fn scanning_threads(&self, problem: &Problem<impl Machine>, threads: usize) -> usize {
        let spare = (problem.device.multiprocessors() * 1024) as f64
            / problem.likely(&self.lines()).max(1.0);
        let wanted = if self.inner == 1 { spare.max(32.0) } else { spare };
        (wanted.min(problem.likely(&self.length) / 4.0) as usize)
            .clamp(1, threads)
            .next_power_of_two()
    }
}

/// Copies a row-major tensor to another of its shape.
pub fn copy(from: &Strided, to: &Strided, dtype: DType) -> Region {
    let access = |tensor: &Strided| Access { buffer: tensor.buffer, at: Affine::counter(0, 1) };
    let load = Load {
        access: access(from),
        guards: Vec::new(),
        fill: Scalar::from_i128(dtype, 0),
        lookups: Vec::new(),
    };
    Region {
        loops: vec![Loop { extent: Dim::product(&to.shape), role: Role::Row }],
        contraction: None,
        body: vec![Typed { expr: Expr::Load(load), dtype }],
        stores: vec![Store { access: access(to), value: 0 }],
    }
}
