//! Times short kernels within a whole run.
//!
//! Alone, a kernel finds its weights in the cache and overlaps only with itself. In a run, its best
//! tile depends on what its neighbours leave free, so each choice is tried in place.

use std::ops::Range;

use rustc_hash::FxHashSet;

use super::bench::{self, Bench, unless_impossible};
use super::{Choice, Contest};
use crate::ir::Sizes;
use crate::plan::{Arena, BufferId, Home, Plan};
use crate::target::gpu::codegen::Operand;
use crate::target::gpu::program::{ALIGNMENT, Call};
use crate::{DType, Result};

/// In a longer run, a short kernel's differences drown in the noise.
const LONGEST_RUN_MICROSECONDS: f64 = 2500.0;
/// A choice that is this much slower alone is not tried in place.
const SLACK: f64 = 1.5;
/// Sweeps over all problems stop once trials have cost about this much device time.
const BUDGET_MICROSECONDS: f64 = 1.5e6;
const MOST_SWEEPS: usize = 2;

/// A plan's steps at one set of sizes.
pub struct Run<'a> {
    pub plan: &'a Plan,
    pub sizes: &'a Sizes,
    /// Each step's problem, and the plan's buffer for each of that problem's.
    pub steps: Vec<(usize, Vec<BufferId>)>,
}

/// Moves to the front of each contest the choice that makes the whole run fastest.
pub(super) fn refine(bench: &mut Bench, run: &Run, contests: &mut [Contest]) -> Result<()> {
    let mut problems: Vec<_> = run.steps.iter().map(|(problem, _)| *problem).collect();
    let alone: f64 =
        problems.iter().map(|&problem| contests[problem].choices[0].microseconds).sum();
    if run.steps.len() < 2 || alone > LONGEST_RUN_MICROSECONDS {
        return Ok(());
    }
    let mut seen = FxHashSet::default();
    problems.retain(|&problem| seen.insert(problem));
    for &problem in &problems {
        let limit = contests[problem].choices[0].microseconds * SLACK;
        contests[problem].choices.retain(|choice| choice.microseconds <= limit);
    }
    let Some(calls) = unless_impossible(bind(bench, run, contests))?.flatten() else {
        return Ok(());
    };
    let time = |picks: &[usize]| {
        bench.time(
            run.steps.iter().zip(&calls).flat_map(|((problem, _), calls)| &calls[picks[*problem]]),
        )
    };

    let (mut picks, mut spent) = (vec![0; contests.len()], 0.0);
    for &problem in problems.iter().cycle().take(MOST_SWEEPS * problems.len()) {
        let Contest { key, choices, .. } = &contests[problem];
        if choices.len() < 2 || spent > BUDGET_MICROSECONDS {
            continue;
        }
        let mut best = (0, f64::INFINITY);
        for (pick, choice) in choices.iter().enumerate() {
            picks[problem] = pick;
            let microseconds = time(&picks)?;
            tracing::debug!(
                "{}: {}: {microseconds:.1} us for the whole run",
                &key[..8],
                choice.name
            );
            spent += microseconds * (2 * bench::REPLAYS) as f64;
            if microseconds < best.1 {
                best = (pick, microseconds);
            }
        }
        picks[problem] = best.0;
    }
    problems.into_iter().for_each(|problem| contests[problem].choices.swap(0, picks[problem]));
    Ok(())
}

/// The calls of each choice for each step, on made-up data that lies as the model's would.
/// Nothing if a kernel would reach outside its buffers at these stand-in sizes.
fn bind(bench: &mut Bench, run: &Run, contests: &[Contest]) -> Result<Option<Vec<Vec<Vec<Call>>>>> {
    let bytes = |Operand { dtype, elements, .. }: &Operand| {
        Ok((elements.evaluate_extent(run.sizes)?.min(1 << 44) * dtype.size())
            .next_multiple_of(ALIGNMENT))
    };
    let arena = Arena::new(run.plan, run.sizes, ALIGNMENT)?;
    let mut wanted = Vec::new();
    for buffer in &run.plan.buffers {
        let elements = if buffer.home == Home::Arena {
            0
        } else {
            buffer.elements.evaluate_extent(run.sizes)?
        };
        wanted.push((buffer.dtype, elements.saturating_mul(buffer.dtype.size())));
    }
    wanted.push((DType::F16, arena.bytes));
    // A step's choices share one place for their scratch buffers, packed weights among them.
    for (problem, originals) in &run.steps {
        let choices = &contests[*problem].choices;
        // Symbolic stand-ins need not be valid for the model.
        let posed = &choices[0].solution.problem;
        let overruns = |(reach, buffer): (Range<i64>, &Operand)| {
            reach.start < 0 || reach.end as f64 > posed.likely(&buffer.elements)
        };
        if !run.sizes.is_empty()
            && bench::reaches(posed)?.into_iter().zip(&posed.buffers).any(overruns)
        {
            return Ok(None);
        }
        let scratch = |choice: &Choice| {
            choice.solution.problem.buffers[originals.len()..]
                .iter()
                .map(bytes)
                .sum::<Result<usize>>()
        };
        wanted.push((
            DType::F16,
            choices
                .iter()
                .try_fold(0, |most, choice| Ok::<_, crate::Error>(scratch(choice)?.max(most)))?,
        ));
    }
    let starts = bench.allot(&wanted)?;
    let (own, rest) = starts.split_at(run.plan.buffers.len());
    let start_of = |&buffer: &BufferId| match run.plan.buffers[buffer].home {
        Home::Arena => rest[0] + arena.offsets[buffer] as u64,
        _ => own[buffer],
    };
    let steps = run.steps.iter().zip(&rest[1..]).map(|((problem, originals), &scratch_start)| {
        let calls = contests[*problem].choices.iter().map(|Choice { solution, .. }| {
            let (mut starts, mut next): (Vec<_>, _) =
                (originals.iter().map(start_of).collect(), scratch_start);
            for scratch in &solution.problem.buffers[originals.len()..] {
                starts.push(next);
                next += bytes(scratch)? as u64;
            }
            bench.bind(
                &solution.problem,
                solution.kernels.iter().filter(|kernel| !kernel.runs_at_load),
                &starts,
            )
        });
        calls.collect()
    });
    steps.collect::<Result<_>>().map(Some)
}
