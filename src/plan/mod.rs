//! Planning: turns a straight-line module into fused steps over buffers, for any target.
//!
//! `planner` walks the module and decides where each value is computed, `inline` writes it as a
//! region's expressions, `anchors` starts the regions of contractions and windows, `storage` decides
//! how values lie in memory, and `finish` tidies and orders the result.

mod affine;
mod anchors;
mod arena;
mod caches;
mod coordinates;
mod describe;
mod finish;
mod group;
mod growth;
mod inline;
mod insertion;
mod planner;
mod region;
mod storage;
mod strided;
#[cfg(test)]
mod tests;

pub use affine::Affine;
pub use arena::Arena;
pub use caches::{Caches, has_caches};
pub use planner::{Abilities, plan, plan_with};
pub use region::{
    Access, Contraction, Expr, ExprId, Guard, Load, Lookup, Loop, Region, Role, Store, Typed,
};
pub use strided::Strided;

use crate::ir::{Dim, Op, Origins};
use crate::tensor::Scalar;
use crate::{DType, Tensor};

/// A position in [`Plan::buffers`].
pub type BufferId = usize;

/// Where a buffer's memory comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Home {
    /// The module's parameter at this position, dense and row-major.
    Input(usize),
    /// The module's output at this position, dense and row-major. Later steps may read it too.
    Output(usize),
    /// A weight, which a target may repack.
    Constant(Tensor),
    /// An intermediate, placed in the arena.
    Arena,
}

#[derive(Clone, Debug)]
pub struct Buffer {
    pub dtype: DType,
    pub elements: Dim,
    pub home: Home,
}

/// [`Op::Attention`] with its tensors placed. All have rank 4, `[batch, head, row, column]`.
///
/// The columns of `q`, `k`, `v` and `output` are contiguous, and their other strides and their
/// offsets are multiples of the column count's greatest common divisor with 8. `bias` has any
/// strides, zero included. `k` and `v` may have fewer heads, each of which serves several in a row.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    pub q: Strided,
    pub k: Strided,
    pub v: Strided,
    pub bias: Option<Strided>,
    pub output: Strided,
    pub scale: Scalar,
    pub zero_empty_rows: bool,
}

impl Attention {
    /// How many heads of queries share each head of one of the tensors.
    pub fn sharers(&self, tensor: &Strided) -> usize {
        self.q.shape[1].exact_div(&tensor.shape[1]).and_then(|it| it.constant()).unwrap_or(1).max(1)
            as usize
    }
}

/// A primitive that does not fuse, such as a scan or a sort. Each tensor fills its buffer
/// and is row-major.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Primitive {
    pub op: Op,
    pub inputs: Vec<Strided>,
    pub outputs: Vec<Strided>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(clippy::large_enum_variant, reason = "steps are few, and nearly all are regions")]
pub enum Work {
    Region(Region),
    Attention(Attention),
    Primitive(Primitive),
    /// Pointwise regions that do not depend on each other, or a norm and products of its rows. Only
    /// a target makes this, for itself.
    Together(Vec<Region>),
}

#[derive(Clone, Debug)]
pub struct Step {
    pub work: Work,
    pub origins: Origins,
}

impl Work {
    pub fn regions(&self) -> &[Region] {
        match self {
            Work::Region(region) => std::slice::from_ref(region),
            Work::Together(regions) => regions,
            Work::Attention(_) | Work::Primitive(_) => &[],
        }
    }

    pub fn reads(&self) -> Vec<BufferId> {
        match self {
            Work::Region(_) | Work::Together(_) => self
                .regions()
                .iter()
                .flat_map(Region::loads)
                .map(|load| load.access.buffer)
                .collect(),
            Work::Attention(Attention { q, k, v, bias, .. }) => {
                [q, k, v].into_iter().chain(bias).map(|input| input.buffer).collect()
            }
            Work::Primitive(primitive) => {
                primitive.inputs.iter().map(|input| input.buffer).collect()
            }
        }
    }

    /// Several steps may each write a part of one buffer, as for a concatenation.
    pub fn writes(&self) -> Vec<BufferId> {
        match self {
            Work::Region(_) | Work::Together(_) => self
                .regions()
                .iter()
                .flat_map(|region| &region.stores)
                .map(|store| store.access.buffer)
                .collect(),
            Work::Attention(attention) => vec![attention.output.buffer],
            Work::Primitive(primitive) => {
                primitive.outputs.iter().map(|output| output.buffer).collect()
            }
        }
    }
}

impl Step {
    pub fn reads(&self) -> Vec<BufferId> {
        self.work.reads()
    }

    pub fn writes(&self) -> Vec<BufferId> {
        self.work.writes()
    }
}

/// Steps in the order in which they run. Every symbol has a value before the first one does.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub buffers: Vec<Buffer>,
    pub steps: Vec<Step>,
    /// Their inputs and outputs may have spare room, and are otherwise row-major.
    pub caches: Vec<Caches>,
}
