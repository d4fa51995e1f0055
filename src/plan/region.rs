//! Fused regions: the one form in which every target receives its kernels.
//!
//! A region is a nest of loops around a list of scalar expressions. Every address is an [`Affine`]
//! function of the loop counters: views have been dissolved by splitting loops, so a target never
//! meets a reshape or a transpose.

use super::{Affine, BufferId};
use crate::DType;
use crate::ir::{Dim, Origins, ReduceKind, ScalarOp};
use crate::tensor::Scalar;

/// What a loop is for. A region's loops are sorted by role, and within a role outermost first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Role {
    /// Both operands of a contraction may vary along it.
    Batch,
    /// In a contraction, only the left operand varies along it. In other regions, any loop that is
    /// not reduced.
    Row,
    /// Only the right operand of a contraction varies along it.
    Column,
    /// Reduced, by the contraction or by each [`Expr::Reduce`].
    Reduced,
}

/// A counter that runs over `0..extent`. Loops of constant extent 1 are left out.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Loop {
    pub extent: Dim,
    pub role: Role,
}

/// An element of a buffer, whose position is counted in elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Access {
    pub buffer: BufferId,
    pub at: Affine,
}

/// Holds where `0 <= index < bound`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Guard {
    pub index: Affine,
    pub bound: Dim,
}

/// Moves a load by `index * stride` elements, for an index that comes from data.
///
/// A negative index first has `bound` added. If it then lies outside `0..bound`, nothing is read,
/// and the run ends with an error that names `origins`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Lookup {
    pub index: ExprId,
    pub bound: Dim,
    pub stride: Dim,
    pub origins: Origins,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Load {
    pub access: Access,
    /// Where one fails, nothing is read and the value is `fill`.
    pub guards: Vec<Guard>,
    pub fill: Scalar,
    pub lookups: Vec<Lookup>,
}

impl Load {
    /// A load with no guards and no lookups.
    pub fn plain(access: Access, dtype: DType) -> Self {
        Self { access, guards: Vec::new(), fill: Scalar::from_i128(dtype, 0), lookups: Vec::new() }
    }
}

/// A position in [`Region::body`].
pub type ExprId = usize;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Expr {
    Constant(Scalar),
    /// An i64 that depends on the loop counters or on symbolic sizes.
    Index(Affine),
    Load(Load),
    Apply(ScalarOp, Vec<ExprId>),
    /// Combines the operand over all `Reduced` loops. Later expressions may use the result at every
    /// point of those loops, as a softmax uses its row's maximum. Never found in a contraction.
    Reduce(ReduceKind, ExprId),
    /// The contraction's sum, at its accumulator's precision.
    Product,
    /// The operand, for a store whose place the lookup moves. Only the plans of caches have one.
    Moved(ExprId, Lookup),
}

impl Expr {
    /// The same expression in a body where each operand has moved to `moved[operand]`.
    pub fn renamed(&self, moved: &[ExprId]) -> Self {
        let mut expr = self.clone();
        match &mut expr {
            Self::Load(load) => {
                load.lookups.iter_mut().for_each(|lookup| lookup.index = moved[lookup.index])
            }
            Self::Apply(_, operands) => {
                operands.iter_mut().for_each(|operand| *operand = moved[*operand])
            }
            Self::Reduce(_, operand) => *operand = moved[*operand],
            Self::Moved(operand, lookup) => {
                (*operand, lookup.index) = (moved[*operand], moved[lookup.index])
            }
            Self::Constant(_) | Self::Index(_) | Self::Product => {}
        }
        expr
    }

    pub fn operands(&self) -> Vec<ExprId> {
        match self {
            Self::Constant(_) | Self::Index(_) | Self::Product => Vec::new(),
            Self::Load(load) => load.lookups.iter().map(|lookup| lookup.index).collect(),
            Self::Apply(_, operands) => operands.clone(),
            Self::Reduce(_, operand) => vec![*operand],
            Self::Moved(operand, lookup) => vec![*operand, lookup.index],
        }
    }
}

/// An expression with its type.
///
/// f16 and bf16 values are held in f32 and not rounded between operations, except by a `Cast` to
/// the type, before a `Bitcast`, and when stored. A target may use an approximation for an operation
/// of such a type if its error is below that type's rounding.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Typed {
    pub expr: Expr,
    pub dtype: DType,
}

/// Writes a value of the buffer's type. No two points write one element, except that a store whose
/// address does not depend on the `Reduced` loops happens once for all of them, even if they are empty.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Store {
    pub access: Access,
    pub value: ExprId,
}

/// The sum of `left * right` over the `Reduced` loops: a GEMM, a convolution or any contraction.
///
/// A convolution's rows are (image, position..), its columns the output channels, its batch the
/// groups, and its reduced loops (tap.., input channel); guards on `left` express its padding.
/// Operands have no lookups, and `right` has no guards. They fill with zero, unless the target has
/// [`super::Abilities::pads_with_any_byte`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Contraction {
    pub left: Load,
    pub right: Load,
    /// Where it holds, `right` is a zero whose term is left out. That matters only if the sum is NaN.
    pub gaps: Option<Load>,
}

impl Contraction {
    pub fn loads(&self) -> impl Iterator<Item = &Load> {
        [&self.left, &self.right].into_iter().chain(&self.gaps)
    }

    pub fn loads_mut(&mut self) -> impl Iterator<Item = &mut Load> {
        [&mut self.left, &mut self.right].into_iter().chain(&mut self.gaps)
    }
}

/// One kernel. It never reads a buffer that it writes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Region {
    pub loops: Vec<Loop>,
    /// With one, the body is its epilogue and does not depend on the `Reduced` loops.
    pub contraction: Option<Contraction>,
    /// Each expression comes after its operands.
    pub body: Vec<Typed>,
    pub stores: Vec<Store>,
}

impl Region {
    pub fn push(&mut self, expr: Expr, dtype: DType) -> ExprId {
        self.body.push(Typed { expr, dtype });
        self.body.len() - 1
    }

    /// The positions of the loops with a role.
    pub fn loops_of(&self, role: Role) -> std::ops::Range<usize> {
        self.loops.partition_point(|each| each.role < role)
            ..self.loops.partition_point(|each| each.role <= role)
    }

    /// The product of the extents of the loops with a role.
    pub fn extent(&self, role: Role) -> Dim {
        Dim::product(self.loops[self.loops_of(role)].iter().map(|each| &each.extent))
    }

    /// How many tiles of these rows and columns cover a contraction's result.
    pub fn tiles(&self, [rows, columns]: [usize; 2]) -> Dim {
        self.extent(Role::Batch)
            * self.extent(Role::Row).ceil_div(rows)
            * self.extent(Role::Column).ceil_div(columns)
    }

    /// The one stride by which an index moves through all loops of a role, or `absent` if it has none.
    pub fn even_stride(&self, index: &Affine, role: Role, absent: Dim) -> Option<Dim> {
        let (mut loops, strides) = (self.loops_of(role), &index.strides);
        let adjoins =
            |inner: usize| strides[inner - 1] == &strides[inner] * &self.loops[inner].extent;
        let is_even = loops.clone().skip(1).all(adjoins);
        is_even.then(|| loops.next_back().map_or(absent, |inner| strides[inner].clone()))
    }

    /// Every load: the contraction's operands, then the body's.
    pub fn loads(&self) -> impl Iterator<Item = &Load> {
        let operands = self.contraction.iter().flat_map(Contraction::loads);
        operands.chain(self.body.iter().filter_map(|typed| match &typed.expr {
            Expr::Load(load) => Some(load),
            _ => None,
        }))
    }

    /// Every function of the loop counters in the region.
    pub fn affines_mut(&mut self) -> Vec<&mut Affine> {
        fn of_load(load: &mut Load) -> impl Iterator<Item = &mut Affine> {
            std::iter::once(&mut load.access.at)
                .chain(load.guards.iter_mut().map(|guard| &mut guard.index))
        }
        let mut affines: Vec<_> =
            self.stores.iter_mut().map(|store| &mut store.access.at).collect();
        let operands = self.contraction.iter_mut().flat_map(Contraction::loads_mut);
        affines.extend(operands.flat_map(of_load));
        for typed in &mut self.body {
            match &mut typed.expr {
                Expr::Index(index) => affines.push(index),
                Expr::Load(load) => affines.extend(of_load(load)),
                _ => {}
            }
        }
        affines
    }

    /// A contraction as a plain sum of products. That shares no loads between results, but takes any
    /// type and wastes no part of a tile, which suits a vector times a matrix.
    pub fn as_reduction(&self) -> Self {
        self.as_reduction_of(|_, factor| factor)
    }

    /// The same, with each factor changed by `adapt`.
    pub fn as_reduction_of(&self, adapt: impl Fn(&mut Self, ExprId) -> ExprId) -> Self {
        let Some(Contraction { left, right, gaps }) = &self.contraction else {
            return self.clone();
        };
        let mut plain = Self { contraction: None, body: Vec::new(), ..self.clone() };
        let mut renamed = Vec::new();
        for Typed { expr, dtype } in &self.body {
            let mut expr = expr.renamed(&renamed);
            if expr == Expr::Product {
                let wide = dtype.arithmetic();
                let factors = [left, right].map(|load| {
                    let factor = plain.push(Expr::Load(load.clone()), load.fill.dtype());
                    let factor = adapt(&mut plain, factor);
                    plain.push(Expr::Apply(ScalarOp::Cast(wide), vec![factor]), wide)
                });
                let mut term = plain.push(Expr::Apply(ScalarOp::Mul, factors.into()), wide);
                if let Some(gaps) = gaps {
                    term = plain.unless_gap(term, gaps);
                }
                expr = Expr::Reduce(ReduceKind::Sum, term);
            }
            renamed.push(plain.push(expr, *dtype));
        }
        plain.stores.iter_mut().for_each(|store| store.value = renamed[store.value]);
        let kept = plain.loops.iter_mut().filter(|each| each.role != Role::Reduced);
        kept.for_each(|each| each.role = Role::Row);
        plain
    }

    /// Drops only a NaN, as tiled kernels do: tuning compares the two on made-up weights and gaps.
    fn unless_gap(&mut self, term: ExprId, gaps: &Load) -> ExprId {
        let dtype = self.body[term].dtype;
        let zero = self.push(Expr::Constant(Scalar::from_i128(dtype, 0)), dtype);
        let is_gap = self.push(Expr::Load(gaps.clone()), DType::Bool);
        let is_number = self.push(Expr::Apply(ScalarOp::Equal, vec![term, term]), DType::Bool);
        let number = self.push(Expr::Apply(ScalarOp::Select, vec![is_number, term, zero]), dtype);
        self.push(Expr::Apply(ScalarOp::Select, vec![is_gap, number, term]), dtype)
    }

    /// For each expression, whether its value may change along any of these loops.
    pub fn varies_along(&self, loops: std::ops::Range<usize>) -> Vec<bool> {
        let moves = |affine: &Affine| loops.clone().any(|position| affine.depends_on(position));
        let has_kept_loop =
            loops.clone().any(|position| self.loops[position].role != Role::Reduced);
        let mut varies = Vec::with_capacity(self.body.len());
        for Typed { expr, .. } in &self.body {
            let inherited = expr.operands().iter().any(|&operand| varies[operand]);
            varies.push(match expr {
                Expr::Constant(_) | Expr::Apply(..) | Expr::Moved(..) => inherited,
                Expr::Index(index) => moves(index),
                Expr::Load(load) => {
                    inherited
                        || moves(&load.access.at)
                        || load.guards.iter().any(|guard| moves(&guard.index))
                }
                Expr::Reduce(..) | Expr::Product => has_kept_loop,
            });
        }
        varies
    }
}
