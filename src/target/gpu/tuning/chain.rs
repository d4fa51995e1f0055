//! Times kernels within a run.
//!
//! Alone, a kernel finds its weights in the cache and overlaps only with itself. In a run, its best
//! tile depends on what its neighbours leave free, so each choice is tried in place.

use std::ops::Range;
use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;

use super::bench::{self, Bench};
use super::{Choice, Contest};
use crate::plan::{Arena, BufferId, Home};
use crate::target::gpu::call::{ALIGNMENT, Call, runs_backwards};
use crate::target::gpu::codegen::Operand;
use crate::target::kernels::made_up::{self, unless_impossible};
use crate::target::kernels::posing::Run;
use crate::{DType, Result};

/// In a longer run, a kernel's differences drown in the noise, so only its neighbours are timed with it.
const LONGEST_RUN_MICROSECONDS: f64 = 2500.0;
/// The steps before and after it that are.
const NEIGHBOURS: [usize; 2] = [2, 1];
const LONG_RUN_REPLAYS: usize = 7;
/// A choice that is this much slower alone is not tried in place, in a short and in a long run.
const SLACK: [f64; 2] = [1.5, 1.15];
/// Sweeps over all problems stop once trials have cost about this much.
const BUDGET: Duration = Duration::from_secs(2);
const MOST_SWEEPS: usize = 2;

/// Moves to the front of each contest the choice that makes the whole run fastest.
pub(super) fn refine(bench: &mut Bench, run: &Run, contests: &mut [Contest]) -> Result<()> {
    let mut problems: Vec<_> = run.steps.iter().map(|(problem, _)| *problem).collect();
    let alone: f64 =
        problems.iter().map(|&problem| contests[problem].choices[0].microseconds).sum();
    let is_long = alone > LONGEST_RUN_MICROSECONDS;
    if run.steps.len() < 2 {
        return Ok(());
    }
    let mut seen = FxHashSet::default();
    problems.retain(|&problem| seen.insert(problem));
    for &problem in &problems {
        let limit = contests[problem].choices[0].microseconds * SLACK[usize::from(is_long)];
        contests[problem].choices.retain(|choice| choice.microseconds <= limit);
    }
    if problems.iter().all(|&problem| contests[problem].choices.len() < 2) {
        return Ok(());
    }
    let Some(calls) = unless_impossible(bind(bench, run, contests))?.flatten() else {
        return Ok(());
    };
    let timed_steps = |problem: usize| match run.steps.iter().position(|step| step.0 == problem) {
        Some(at) if is_long => {
            at.saturating_sub(NEIGHBOURS[0])..run.steps.len().min(at + 1 + NEIGHBOURS[1])
        }
        _ => 0..run.steps.len(),
    };

    let (mut picks, mut spent) = (vec![0; contests.len()], Duration::ZERO);
    for &problem in problems.iter().cycle().take(MOST_SWEEPS * problems.len()) {
        let Contest { key, choices, .. } = &contests[problem];
        if choices.len() < 2 || spent > BUDGET {
            continue;
        }
        let with = |steps: Range<usize>, pick: usize| -> Vec<_> {
            let chosen = |owner: usize| if owner == problem { pick } else { picks[owner] };
            steps.flat_map(|step| &calls[step][chosen(run.steps[step].0)]).collect()
        };
        let timed = timed_steps(problem);
        let lists: Vec<_> = (0..choices.len()).map(|pick| with(timed.clone(), pick)).collect();
        // The steps before them make their inputs, which later steps overwrite.
        let lead_in = (timed.start > 0).then(|| with(0..timed.start, 0));
        let (clock, replays) =
            (Instant::now(), if is_long { LONG_RUN_REPLAYS } else { made_up::REPLAYS });
        let mut times = bench.race(lead_in.as_deref(), &lists, replays)?;
        spent += clock.elapsed();
        times.iter_mut().for_each(|times| times.sort_by(f64::total_cmp));
        let medians: Vec<_> = times.iter().map(|times| times[replays / 2]).collect();
        for (choice, microseconds) in choices.iter().zip(&medians) {
            tracing::debug!("{}: {}: {microseconds:.1} us in place", &key[..8], choice.name);
        }
        let by_time = |a: &usize, b: &usize| medians[*a].total_cmp(&medians[*b]);
        picks[problem] = (0..choices.len()).min_by(by_time).unwrap_or(0);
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
        let first = choices[0].solution.problem.buffers.get(originals.len());
        wanted.push((
            first.map_or(DType::F16, |scratch| scratch.dtype),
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
    let steps = run.steps.iter().zip(&rest[1..]).enumerate().map(
        |(step, ((problem, originals), &scratch_start))| {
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
                    runs_backwards(step),
                )
            });
            calls.collect()
        },
    );
    steps.collect::<Result<_>>().map(Some)
}
