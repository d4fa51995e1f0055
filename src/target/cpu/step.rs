//! Chooses a kernel for each step: what can be done once, and what depends on a run's sizes.

use super::attention::Attention;
use super::gemm::{Gemm, Problem};
use super::memory::{Frame, Workspace};
use super::primitive::Primitive;
use super::region::TiledRegion;
use super::simd::Isa;
use super::weights::Weights;
use super::winograd::Winograd;
use crate::Result;
use crate::ir::{ReduceKind, ScalarOp, Sizes};
use crate::plan::{Contraction, Expr, Loop, Plan, Region, Role, Step, Typed, Work};

/// What kernels are fitted to.
pub struct Binder<'a> {
    pub plan: &'a Plan,
    pub sizes: &'a Sizes,
    /// The length of each buffer.
    pub elements: &'a [usize],
    pub isa: Isa,
    pub threads: usize,
}

/// A step at the sizes of a run.
pub enum Kernel {
    /// The step has no results at these sizes.
    Nothing,
    Tiled(Box<TiledRegion>),
    Gemm(Box<Gemm>),
    Winograd(Box<Winograd>),
    Attention(Box<Attention>),
    Primitive(Primitive),
}

impl Kernel {
    /// `weights` are those that were packed for the step.
    pub fn bind(step: &Step, weights: Option<Weights>, binder: &Binder) -> Result<Self> {
        let region = match &step.work {
            Work::Region(region) => region,
            Work::Attention(attention) => {
                return Ok(Self::Attention(Attention::new(attention, binder)?.into()));
            }
            Work::Primitive(primitive) => {
                return Ok(Self::Primitive(Primitive::new(primitive, binder)?));
            }
        };
        let problem = Problem::of(region, binder.isa);
        let mut points = [1_usize; 4];
        for Loop { extent, role } in
            problem.as_ref().map_or(&region.loops, |problem| &problem.loops)
        {
            points[*role as usize] =
                points[*role as usize].saturating_mul(extent.evaluate_extent(binder.sizes)?);
        }
        let [batch, rows, columns, depth] = points;
        Ok(match (problem, weights, &region.contraction) {
            _ if [batch, rows, columns].contains(&0) => Self::Nothing,
            (Some(problem), Some(Weights { packed, winograd: Some(scheme) }), _) => {
                Self::Winograd(Winograd::new(&problem, scheme, packed, binder)?.into())
            }
            (Some(problem), Some(weights), _) => {
                Self::Gemm(Gemm::new(&problem, Some(weights.packed), binder)?.into())
            }
            // Packing an operand pays only if several rows then use it.
            (Some(problem), None, _) if rows > 1 && columns > 1 && depth > 0 => {
                Self::Gemm(Gemm::new(&problem, None, binder)?.into())
            }
            (.., Some(contraction)) => {
                Self::Tiled(TiledRegion::new(&as_reduction(region, contraction), binder)?.into())
            }
            (.., None) => Self::Tiled(TiledRegion::new(region, binder)?.into()),
        })
    }

    /// How much of [`Frame::shared`] it needs.
    pub fn shared_bytes(&self) -> usize {
        match self {
            Self::Gemm(gemm) => gemm.shared_bytes(),
            Self::Winograd(winograd) => winograd.direct.shared_bytes(),
            _ => 0,
        }
    }

    /// # Safety
    /// As [`Frame`] says.
    pub unsafe fn run(&self, frame: &Frame, workspace: &mut Workspace) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Nothing => {}
                Self::Tiled(region) => region.run(frame, workspace),
                Self::Gemm(gemm) => gemm.run(frame, workspace),
                Self::Winograd(winograd) => winograd.run(frame, workspace),
                Self::Attention(attention) => attention.run(frame, workspace),
                Self::Primitive(primitive) => primitive.run(frame)?,
            }
        }
        Ok(())
    }
}

/// A contraction as a plain sum of products, for the types and shapes that no micro-kernel suits.
fn as_reduction(region: &Region, Contraction { left, right }: &Contraction) -> Region {
    let mut plain = Region { contraction: None, body: Vec::new(), ..region.clone() };
    let mut renamed = Vec::new();
    for Typed { expr, dtype } in &region.body {
        let mut expr = expr.renamed(&renamed);
        if expr == Expr::Product {
            let wide = dtype.arithmetic();
            let factors = [left, right].map(|load| {
                let factor = plain.push(Expr::Load(load.clone()), load.fill.dtype());
                plain.push(Expr::Apply(ScalarOp::Cast(wide), vec![factor]), wide)
            });
            expr = Expr::Reduce(
                ReduceKind::Sum,
                plain.push(Expr::Apply(ScalarOp::Mul, factors.into()), wide),
            );
        }
        renamed.push(plain.push(expr, *dtype));
    }
    plain.stores.iter_mut().for_each(|store| store.value = renamed[store.value]);
    plain
        .loops
        .iter_mut()
        .filter(|each| each.role != Role::Reduced)
        .for_each(|each| each.role = Role::Row);
    plain
}
