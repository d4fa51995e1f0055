//! Kernel families. Each lists its legal candidates for a problem, with estimated times.

mod attention;
mod chunks;
mod contraction;
mod cores;
mod deep;
mod hopper;
mod packed;
mod pointwise;
mod primitive;
mod reduce;
mod stream;
mod transpose;
mod turned;

pub(super) use attention::has_kernel as has_attention_kernel;
pub(super) use cores::Core;
pub use cores::trial::kernel as core_trial;
pub(super) use packed::has_kernel as has_packed_kernel;
pub(super) use stream::{is_streamed, takes_norm, takes_second};

use super::codegen::{Candidate, Machine, Printer, Problem, Solution, function};
use super::driver::{DeviceFacts, Family};
use crate::ir::Op;
use crate::plan::{ExprId, Region, Work};
use crate::target::kernels::reduction::has_reduced_loops;
use crate::target::kernels::{cost, slices};
use crate::{DType, Error, Result};

pub use hopper::{channel_multiple, hopper_depth};

/// The instructions that all of Hopper's kernels use.
const HOPPER: &str = include_str!("../../../../kernels/hopper.hip");

/// Whether `wgmma` multiplies this type.
pub fn is_hopper_type(device: &DeviceFacts, dtype: DType) -> bool {
    device.architecture.family() == Family::Hopper
        && matches!(dtype, DType::F16 | DType::BF16 | DType::F32 | DType::I8 | DType::F8)
}

/// Every legal candidate, the likeliest to be fastest first.
pub fn candidates<'a>(problem: &'a Problem) -> Result<Vec<Candidate<'a>>> {
    let mut all = match &problem.work {
        Work::Region(region)
            if problem.buffers.iter().any(|buffer| buffer.moment_parts.is_some()) =>
        {
            hopper::candidates(problem, region)
        }
        Work::Region(region) if region.contraction.is_some() => products(problem, region)?,
        Work::Region(region) if has_reduced_loops(region) => {
            let mut all = reduce::candidates(problem, region)?;
            all.extend(turned::candidate(problem, region));
            all
        }
        Work::Region(region) => pointwise::candidates(problem, region),
        Work::Together(regions) if regions[1].contraction.is_some() => {
            normed_products(problem, &regions[0], &regions[1..])?
        }
        Work::Together(regions) => vec![pointwise::together(problem, regions)],
        Work::Attention(attention) => attention::candidates(problem, attention),
        Work::Primitive(it) if it.op == Op::PackedDot => packed::candidates(problem, it)?,
        Work::Primitive(primitive) => primitive::candidates(primitive),
    };
    all.sort_by(|a, b| a.microseconds.total_cmp(&b.microseconds));
    if all.is_empty() {
        return Err(Error::internal("no kernel family takes this step"));
    }
    Ok(all)
}

fn products<'a>(problem: &'a Problem, region: &'a Region) -> Result<Vec<Candidate<'a>>> {
    let mut all = hopper::candidates(problem, region);
    let shares_weights = !all.is_empty() && stream::shared_cut(problem, region).is_some();
    extend_as_reserves(&mut all, cores::contraction::candidates(problem, region));
    let mut plain = contraction::candidates(problem, region)?;
    plain.extend(deep::candidates(problem, region)?);
    match shares_weights {
        true => extend_as_reserves(&mut all, plain),
        false => all.extend(plain),
    }
    let mut streams =
        Vec::from_iter(stream::candidate(problem, None, std::slice::from_ref(region)));
    match stream::prevails(problem, region) {
        true => extend_as_reserves(&mut streams, all),
        false => streams.extend(all),
    }
    Ok(streams)
}

/// One kernel for all where the rows are few enough, and otherwise one for each.
fn normed_products<'a>(
    problem: &'a Problem,
    norm: &'a Region,
    regions: &'a [Region],
) -> Result<Vec<Candidate<'a>>> {
    let mut seconds = regions.get(1).map_or(Ok(Vec::new()), |second| products(problem, second))?;
    let apart = |first: Candidate<'a>| {
        // The products have one shape, and so take the same kernel where they can.
        let alike =
            seconds.iter().position(|it| it.name == first.name).map(|at| seconds.swap_remove(at));
        let build = move |solution: &mut Solution| {
            solution.run(norm.clone())?;
            (first.build)(solution)?;
            match &alike {
                Some(second) => (second.build)(solution),
                None => regions[1..].iter().try_for_each(|second| solution.run(second.clone())),
            }
        };
        let microseconds = first.microseconds * regions.len() as f64;
        Candidate {
            is_relaunch: first.is_relaunch,
            ..Candidate::new(first.name, microseconds, build)
        }
    };
    let mut all = Vec::from_iter(stream::candidate(problem, Some(norm), regions));
    extend_as_reserves(&mut all, products(problem, &regions[0])?.into_iter().map(apart).collect());
    Ok(all)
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

    fn catalogue() -> Vec<String> {
        let matrix = hopper::catalogue().chain(cores::contraction::catalogue());
        let mut all: Vec<_> =
            matrix.chain(contraction::catalogue()).chain([stream::NAME.into()]).collect();
        all.extend(deep::catalogue(&all));
        all
    }

    fn candidates<'a>(problem: &'a Problem) -> Result<Vec<Candidate<'a>>> {
        candidates(problem)
    }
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
