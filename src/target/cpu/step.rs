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
use crate::ir::Sizes;
use crate::plan::{Loop, Plan, Step, Work};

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
        Ok(match (problem, weights) {
            _ if [batch, rows, columns].contains(&0) => Self::Nothing,
            (Some(problem), Some(Weights { packed, winograd: Some(scheme) })) => {
                Self::Winograd(Winograd::new(&problem, scheme, packed, binder)?.into())
            }
            (Some(problem), Some(weights)) => {
                Self::Gemm(Gemm::new(&problem, Some(weights.packed), binder)?.into())
            }
            // Packing an operand pays only if several rows then use it.
            (Some(problem), None) if rows > 1 && columns > 1 && depth > 0 => {
                Self::Gemm(Gemm::new(&problem, None, binder)?.into())
            }
            _ => Self::Tiled(TiledRegion::new(&region.as_reduction(), binder)?.into()),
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
                Self::Primitive(primitive) => primitive.run(frame, workspace)?,
            }
        }
        Ok(())
    }
}
