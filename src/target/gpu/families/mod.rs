//! Kernel families. Each lists its legal candidates for a problem, with estimated times.

mod attention;
mod contraction;
mod cores;
pub mod cost;
mod deep;
mod hopper;
mod packed;
mod pointwise;
pub mod primitive;
pub mod reduce;
pub mod slices;

pub(super) use attention::has_kernel as has_attention_kernel;
pub(super) use cores::Core;
pub use cores::trial::kernel as core_trial;
pub(super) use packed::has_kernel as has_packed_kernel;

use super::codegen::{Candidate, Machine, Printer, Problem, Solution, function};
use super::driver::DeviceFacts;
use crate::ir::Op;
use crate::plan::{Expr, ExprId, Region, Work};
use crate::{Error, Result};

pub use hopper::{channel_multiple, hopper_depth, is_hopper_type};

/// Every legal candidate, the likeliest to be fastest first.
pub fn candidates<'a>(problem: &'a Problem) -> Result<Vec<Candidate<'a>>> {
    let mut all = match &problem.work {
        Work::Region(region)
            if problem.buffers.iter().any(|buffer| buffer.moment_parts.is_some()) =>
        {
            hopper::candidates(problem, region)
        }
        Work::Region(region) if region.contraction.is_some() => {
            let mut all = hopper::candidates(problem, region);
            extend_as_reserves(&mut all, cores::contraction::candidates(problem, region));
            all.extend(contraction::candidates(problem, region)?);
            all.extend(deep::candidates(problem, region)?);
            all
        }
        Work::Region(region) if has_reduced_loops(region) => reduce::candidates(problem, region)?,
        Work::Region(region) => pointwise::candidates(problem, region),
        Work::Attention(attention) => attention::candidates(problem, attention),
        Work::Primitive(it) if it.op == Op::PackedDot => packed::candidates(problem, it),
        Work::Primitive(primitive) => primitive::candidates(primitive),
    };
    all.sort_by(|a, b| a.microseconds.total_cmp(&b.microseconds));
    if all.is_empty() {
        return Err(Error::internal("no kernel family takes this step"));
    }
    Ok(all)
}

/// The name of every contraction kernel in this release, for any problem and device, but for the
/// reductions, whose knobs are fitted to the problem.
pub fn catalogue() -> impl Iterator<Item = String> {
    hopper::catalogue().chain(cores::contraction::catalogue()).chain(contraction::catalogue())
}

/// Adds candidates that are no match for those in `all`, if it has any: they then rank last, and run
/// only when asked for by name.
fn extend_as_reserves<'a>(all: &mut Vec<Candidate<'a>>, reserves: Vec<Candidate<'a>>) {
    let penalty = if all.is_empty() { 0.0 } else { f64::INFINITY };
    all.extend(
        reserves.into_iter().map(|it| Candidate { microseconds: it.microseconds + penalty, ..it }),
    );
}

impl Machine for DeviceFacts {
    fn name(&self) -> &str {
        &self.name
    }

    fn architecture(&self) -> String {
        self.architecture.to_string()
    }

    fn multiprocessors(&self) -> usize {
        self.multiprocessors
    }

    fn candidates<'a>(problem: &'a Problem) -> Result<Vec<Candidate<'a>>> {
        candidates(problem)
    }
}

impl<D: Machine> Solution<'_, D> {
    /// Adds the cost model's choice of kernels for a region over this solution's buffers.
    pub fn run(&mut self, region: Region) -> Result<()> {
        let problem = Problem { work: Work::Region(region), ..self.problem.clone() };
        (D::candidates(&problem)?[0].build)(self)
    }

    /// The microseconds that [`Self::run`] would add.
    fn estimate(&self, region: Region) -> f64 {
        let problem = Problem { work: Work::Region(region), ..self.problem.clone() };
        D::candidates(&problem).map_or(f64::INFINITY, |all| all[0].microseconds)
    }

    /// Fills scratch buffers by a region: once at load time if it reads only constants, as when it
    /// repacks a weight, and otherwise in each run.
    pub fn prepare(&mut self, region: Region) -> Result<()> {
        self.prepare_with(|solution| solution.run(region))
    }
}

pub fn has_reduced_loops(region: &Region) -> bool {
    !region.loops_of(crate::plan::Role::Reduced).is_empty()
        || region.body.iter().any(|typed| matches!(typed.expr, Expr::Reduce(..)))
}

/// The parameters by which generated functions name a point.
const POINT: &str = "const Row& row, index_t column";

/// The struct `holder` for these loads, with `prefetch{suffix}` to fill in the constants and
/// `fetch{suffix}` for the rest.
fn define_inputs(
    printer: &mut Printer,
    holder: &str,
    variable: &str,
    suffix: &str,
    loads: &[ExprId],
) -> String {
    let (constants, others): (Vec<_>, Vec<_>) =
        loads.iter().partition(|&&id| printer.is_constant(id));
    let parameters = format!("{POINT}, {holder}& {variable}");
    printer.holder(holder, variable, loads)
        + &function("void", &format!("prefetch{suffix}"), &parameters, &printer.fetch(&constants))
        + &function("void", &format!("fetch{suffix}"), &parameters, &printer.fetch(&others))
}
