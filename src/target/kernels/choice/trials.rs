//! Times candidates, and keeps those with wrong results from winning.

use std::cell::RefCell;

use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::field::Field;
use super::{Choice, Contest, Rig};
use crate::plan::Work;
use crate::target::kernels::{Candidate, Machine, Solution};
use crate::target::tuning::{Chooser, Footprint, Trials, WRONG_RESULT, uses_matrix_units};
use crate::tensor::Scalar;
use crate::{Error, ErrorKind, Result, Tensor};

/// The difference that another order of summing explains, relative to the norm of a sample.
const TOLERANCE: f64 = 0.01;
/// A softmax magnifies the rounding of its scores.
const ATTENTION_TOLERANCE: f64 = 0.032;
const MOST_WITNESSES: usize = 4;

/// Samples of a problem's right results, and a candidate that gives them.
type Verdict = Option<(usize, Vec<Tensor>)>;

/// Runs candidates until two agree. One of the two does without the matrix units, if any does, so
/// that a fault which a whole family shares cannot confirm itself.
fn referee<D: Machine>(field: &Field<D>, rig: &mut dyn Rig<D>) -> Result<Verdict> {
    let mut seen: Vec<(usize, Vec<Tensor>)> = Vec::new();
    for at in witnesses(field) {
        let solution = field.solve(at)?;
        rig.compile(solution.kernels.iter().collect())?;
        let Some((_, samples)) = rig.measure(&solution, f64::INFINITY)? else { continue };
        if let Some(first) = seen.iter().position(|(_, other)| agree(field.work(), other, &samples))
        {
            return Ok(Some(seen.swap_remove(first)));
        }
        seen.push((at, samples));
    }
    Ok(seen.pop().filter(|_| seen.is_empty()))
}

fn witnesses<D: Machine>(field: &Field<D>) -> Vec<usize> {
    let (mut plain, others): (Vec<_>, Vec<_>) =
        (0..field.candidates.len()).partition(|&at| !uses_matrix_units(&field.candidates[at].name));
    match (plain.is_empty(), others.first()) {
        (true, _) => plain = others,
        (false, Some(&best)) => plain.insert(1, best),
        (false, None) => {}
    }
    plain.truncate(MOST_WITNESSES);
    plain
}

pub fn agree(work: &Work, expected: &[Tensor], found: &[Tensor]) -> bool {
    let tolerance =
        if matches!(work, Work::Attention(_)) { ATTENTION_TOLERANCE } else { TOLERANCE };
    expected.iter().zip(found).all(|(a, b)| a == b || is_close(a, b, tolerance))
}

/// NaN must meet NaN. An infinity counts as the type's largest number, since a sum may just overflow.
fn is_close(expected: &Tensor, found: &Tensor, tolerance: f64) -> bool {
    let highest = Scalar::highest(expected.dtype());
    let largest =
        Scalar::from_bytes(highest.dtype(), &highest.bits().wrapping_sub(1).to_le_bytes());
    let largest = largest.to_f64().abs().min(1e150);
    let number = |it: Scalar| it.to_f64();
    let (mut error, mut norm) = (0.0, 0.0);
    for (a, b) in expected.scalars().map(number).zip(found.scalars().map(number)) {
        if a != b && !(a.is_nan() && b.is_nan()) {
            let [a, b] = [a, b].map(|it| if it.is_infinite() { largest.copysign(it) } else { it });
            error += (a - b).powi(2);
        }
        norm += if a.is_finite() { a * a } else { 0.0 };
    }
    error <= tolerance.powi(2) * norm
}

/// Sorts a contest's choices by their time alone. If their results differ, a referee decides.
pub fn time_alone<'a, D: Machine>(
    field: &Field<'_, 'a, D>,
    contest: &mut Contest<'a, D>,
    rig: &mut dyn Rig<D>,
) -> Result<()> {
    let (key, mut samples) = (&field.key[..8], Vec::new());
    for (at, Choice { name, solution, microseconds, .. }) in contest.choices.iter_mut().enumerate()
    {
        let estimate = std::mem::replace(microseconds, f64::INFINITY);
        let Some((time, found)) = rig.measure(solution, estimate)? else { continue };
        tracing::debug!("{key}: {name}: {time:.2} us alone, estimated {estimate:.2}");
        *microseconds = time * field.footprint(solution).weight;
        samples.push((at, found));
    }
    if samples.is_empty() {
        // The device may be short of memory only for now, and a guess must not pass for a winner.
        contest.choices.truncate(1);
        contest.worth = None;
    }
    if !samples.iter().all(|(_, found)| agree(field.work(), &samples[0].1, found)) {
        let (witness, right) = referee(field, rig)?.unwrap_or_else(|| (0, samples[0].1.clone()));
        samples.retain(|(_, found)| !agree(field.work(), &right, found));
        for (at, _) in samples.into_iter().rev() {
            let wrong = contest.choices.remove(at);
            tracing::debug!("{key}: {}: its results differ", wrong.name);
        }
        if contest.choices.is_empty() {
            tracing::warn!("using a slower kernel, since the fastest give wrong results here");
            contest.choices.push(field.choice(witness, Chooser::Timing)?);
        }
    }
    contest.choices.sort_by(|a, b| a.microseconds.total_cmp(&b.microseconds));
    Ok(())
}

/// The device's side of the autotuner's search.
pub struct FieldTrials<'f, 'a, D> {
    fields: &'f [Field<'f, 'a, D>],
    rig: &'f mut dyn Rig<D>,
    /// The solutions that were prepared last.
    built: FxHashMap<(usize, usize), Solution<'a, D>>,
    footprints: RefCell<FxHashMap<(usize, usize), Footprint>>,
    verdicts: FxHashMap<usize, Verdict>,
}

impl<'f, 'a, D: Machine> FieldTrials<'f, 'a, D> {
    pub fn new(fields: &'f [Field<'f, 'a, D>], rig: &'f mut dyn Rig<D>) -> Self {
        let (built, footprints, verdicts) = Default::default();
        Self { fields, rig, built, footprints, verdicts }
    }
}

impl<D: Machine> Trials for FieldTrials<'_, '_, D> {
    fn footprint(&self, step: usize, solution: usize) -> Result<Footprint> {
        let (field, mut known) = (&self.fields[step], self.footprints.borrow_mut());
        let footprint = match known.get(&(step, solution)) {
            Some(footprint) => *footprint,
            None => field.footprint(&field.solve(solution)?),
        };
        known.insert((step, solution), footprint);
        Ok(footprint)
    }

    fn prepare(&mut self, solutions: &[(usize, usize)]) {
        let (fields, mut all) = (self.fields, solutions.to_vec());
        for &(step, _) in solutions.iter().filter(|(step, _)| !self.verdicts.contains_key(step)) {
            all.extend(witnesses(&fields[step]).into_iter().take(2).map(|at| (step, at)));
        }
        all.sort_unstable();
        all.dedup();
        let build = |&(step, at): &(usize, usize)| Some(((step, at), fields[step].solve(at).ok()?));
        self.built = all.par_iter().filter_map(build).collect();
        let kernels = self.built.values().flat_map(|solution| &solution.kernels);
        if let Err(error) = self.rig.compile(kernels.collect()) {
            tracing::debug!("{error}");
        }
    }

    fn time(&mut self, step: usize, at: usize) -> Result<f64> {
        let field = &self.fields[step];
        let solution = self.built.remove(&(step, at)).map_or_else(|| field.solve(at), Ok)?;
        let solution = self.built.entry((step, at)).or_insert(solution);
        self.rig.compile(solution.kernels.iter().collect())?;
        let Candidate { name, microseconds: estimate, .. } = &field.candidates[at];
        let (time, samples) = self.rig.measure(solution, *estimate)?.ok_or_else(|| {
            Error::invalid_input(
                "it cannot run at the sizes that stand in, or they do not fit the device",
            )
        })?;
        tracing::debug!("{}: {name}: {time:.2} us alone, estimated {estimate:.2}", &field.key[..8]);
        if !self.verdicts.contains_key(&step) {
            self.verdicts.insert(step, referee(field, self.rig)?);
        }
        let wrong = |message: &str| Err(Error::new(ErrorKind::Mismatch, message));
        match &self.verdicts[&step] {
            Some((_, right)) if agree(field.work(), right, &samples) => Ok(time),
            Some(_) => wrong(WRONG_RESULT),
            None => wrong("its result cannot be confirmed, since no two solutions agree"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::f16;

    #[test]
    fn samples_agree_up_to_rounding_only() {
        let sample = |last: f32| {
            Tensor::from_fn(&[4096], |at| f16::from_f32(if at == 4095 { last } else { 300.0 }))
                .unwrap()
        };
        let close = |a, b| is_close(&sample(a), &sample(b), TOLERANCE);
        assert!(close(300.0, 300.25) && close(f32::NAN, f32::NAN) && close(65504.0, f32::INFINITY));
        assert!(!close(300.0, 0.0), "one element that was never written");
        assert!(!close(300.0, f32::NAN) && !close(f32::NAN, 300.0) && !close(300.0, f32::INFINITY));
    }
}
