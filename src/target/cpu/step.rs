//! Chooses a kernel for each step: what can be done once, and what depends on a run's sizes.

use std::ops::Range;

#[cfg(target_arch = "x86_64")]
use super::amx::Amx;
use super::attention::Attention;
use super::bands::Bands;
use super::binder::Binder;
use super::crossed::Crossed;
use super::doubles::Doubles;
use super::gemm::{Gemm, Problem, Window};
use super::memory::{Frame, Workspace};
use super::narrow::Narrow;
use super::planar::Planar;
use super::primitive::Primitive;
use super::region::Tiles;
use super::tile::View;
use super::weights::Weights;
use super::winograd::Winograd;
use crate::Result;
use crate::plan::{Loop, Step, Work};

/// A step at the sizes of a run.
pub enum Kernel {
    /// The step has no results at these sizes, or a later step's bands do its work.
    Nothing,
    Tiled(Box<Tiles>),
    Doubles(Box<Doubles>),
    Gemm(Box<Gemm>),
    #[cfg(target_arch = "x86_64")]
    Amx(Box<Amx>),
    Crossed(Box<Crossed>),
    Narrow(Box<Narrow>),
    Planar(Box<Planar>),
    Winograd(Box<Winograd>),
    Bands(Bands),
    Attention(Box<Attention>),
    Primitive(Primitive),
}

impl Kernel {
    /// `weights` are those that were packed for the step.
    pub fn bind(step: &Step, weights: Option<Weights>, binder: &Binder) -> Result<Self> {
        let region = match &step.work {
            Work::Region(region) => region,
            Work::Together(_) => unreachable!("only the gpu target joins steps"),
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
        let is_worth_packing = rows > 1 && columns > 1 && depth > 0;
        let doubles =
            region.contraction.as_ref().filter(|it| is_worth_packing && Doubles::takes(it));
        Ok(match (problem, weights) {
            _ if [batch, rows, columns].contains(&0) => Self::Nothing,
            (Some(problem), Some(Weights::Winograd(scheme, packed))) => {
                Self::Winograd(Winograd::new(&problem, scheme, packed, binder)?.into())
            }
            (Some(problem), Some(Weights::Balanced(weights))) => {
                Self::Crossed(Crossed::new(&problem, weights, binder)?.into())
            }
            (Some(problem), Some(Weights::Panels(packed))) => {
                match Narrow::new(&problem, &packed, binder)? {
                    Some(narrow) => Self::Narrow(narrow.into()),
                    None => Self::product(Gemm::new(&problem, Some(packed), binder)?, binder),
                }
            }
            (Some(problem), None) if is_worth_packing => {
                Self::product(Gemm::new(&problem, None, binder)?, binder)
            }
            (Some(problem), None)
                if columns > 1
                    && depth > 0
                    && let gemm = Gemm::new(&problem, None, binder)?
                    && gemm.reads_in_place() =>
            {
                Self::Gemm(gemm.into())
            }
            _ if depth > 0
                && let Some(window) = Window::of(region)
                && let Some(planar) = Planar::new(region, &window, binder)? =>
            {
                Self::Planar(planar.into())
            }
            _ if let Some(factors) = doubles => {
                Self::Doubles(Doubles::new(region, factors, binder)?.into())
            }
            _ => Self::Tiled(Tiles::of(&region.as_reduction(), binder)?.into()),
        })
    }

    #[cfg(target_arch = "x86_64")]
    fn product(gemm: Gemm, binder: &Binder) -> Self {
        Amx::if_faster(gemm.into(), binder).map_or_else(Self::Gemm, Self::Amx)
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn product(gemm: Gemm, _: &Binder) -> Self {
        Self::Gemm(gemm.into())
    }

    /// How much of [`Frame::shared`] it needs.
    pub fn shared_bytes(&self) -> usize {
        match self {
            Self::Gemm(gemm) => gemm.shared_bytes(),
            #[cfg(target_arch = "x86_64")]
            Self::Amx(amx) => amx.plain.shared_bytes(),
            Self::Winograd(winograd) => winograd.shared_bytes(),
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
                Self::Tiled(tiles) => tiles.run(frame, workspace, &|_, _, _| View::NONE),
                Self::Doubles(doubles) => doubles.run(frame, workspace),
                Self::Gemm(gemm) => gemm.run(frame, workspace),
                #[cfg(target_arch = "x86_64")]
                Self::Amx(amx) if frame.is_plain => amx.plain.run(frame, workspace),
                #[cfg(target_arch = "x86_64")]
                Self::Amx(amx) => amx.run(frame, workspace),
                Self::Crossed(crossed) => crossed.run(frame, workspace),
                Self::Narrow(narrow) => narrow.run(frame, workspace),
                Self::Planar(planar) => planar.run(frame, workspace),
                Self::Winograd(winograd) if frame.is_plain => winograd.direct.run(frame, workspace),
                Self::Winograd(winograd) => winograd.run(frame, workspace),
                Self::Bands(bands) => bands.run(frame, workspace),
                Self::Attention(attention) => attention.run(frame, workspace),
                Self::Primitive(primitive) => primitive.run(frame, workspace)?,
            }
        }
        Ok(())
    }

    /// Computes some rows of a layer of [`Bands`], on this thread.
    ///
    /// # Safety
    /// As [`Frame`] says. No other thread works on these rows.
    pub unsafe fn run_rows(&self, frame: &Frame, workspace: &mut Workspace, rows: Range<usize>) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Gemm(gemm) => gemm.run_rows(frame, workspace, rows),
                #[cfg(target_arch = "x86_64")]
                Self::Amx(amx) if frame.is_plain => amx.plain.run_rows(frame, workspace, rows),
                #[cfg(target_arch = "x86_64")]
                Self::Amx(amx) => amx.run_rows(frame, workspace, rows),
                Self::Crossed(crossed) => crossed.run_rows(frame, workspace, rows),
                Self::Narrow(narrow) => narrow.run_rows(frame, workspace, rows),
                _ => unreachable!("a layer has packed weights, or needs none"),
            }
        }
    }
}
