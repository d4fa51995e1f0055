//! From a plan to the distinct problems that it poses, and from their solutions to a program's steps.

use rustc_hash::FxHashMap;

use super::choice::Choice;
use super::linker::Linker;
use super::steps::Step;
use super::{Machine, Operand, Problem, file_stem};
use crate::ir::Sizes;
use crate::plan::{self, BufferId, Plan};
use crate::target::StepInfo;

/// A plan's steps at one set of sizes.
pub struct Run<'a> {
    pub plan: &'a Plan,
    pub sizes: &'a Sizes,
    /// Each step's problem, and the plan's buffer for each of that problem's.
    pub steps: Vec<(usize, Vec<BufferId>)>,
}

pub struct Posed<'a, D> {
    plan: &'a Plan,
    pub distinct: Vec<Problem<'a, D>>,
    /// One for each stand-in.
    pub runs: Vec<Run<'a>>,
    /// For each step: its problem, the plan's buffers for that, and its positions in `distinct`.
    steps: Vec<(Problem<'a, D>, Vec<BufferId>, Vec<usize>)>,
}

impl<'a, D: Machine> Posed<'a, D> {
    pub fn new(
        plan: &'a Plan,
        stand_ins: &'a [Sizes],
        device: &'a D,
        annotate: impl Fn(BufferId, &mut Operand),
    ) -> Self {
        let (mut distinct, mut numbers, mut posed) = (Vec::new(), FxHashMap::default(), Vec::new());
        let mut runs: Vec<_> =
            stand_ins.iter().map(|sizes| Run { plan, sizes, steps: Vec::new() }).collect();
        for step in &plan.steps {
            let (mut problem, originals) = Problem::new(plan, step, device);
            for (operand, original) in problem.buffers.iter_mut().zip(&originals) {
                annotate(*original, operand);
            }
            let counts = problem.counts();
            let mut chosen = Vec::new();
            for (sizes, run) in stand_ins.iter().zip(&mut runs).filter(|_| problem.results() != 0) {
                let values: Vec<_> =
                    counts.iter().map(|count| count.evaluate(sizes).ok()).collect();
                let number = *numbers
                    .entry((problem.work.clone(), problem.buffers.clone(), values))
                    .or_insert_with(|| {
                        distinct.push(problem.at(sizes));
                        distinct.len() - 1
                    });
                chosen.push(number);
                run.steps.push((number, originals.clone()));
            }
            chosen.dedup();
            posed.push((problem, originals, chosen));
        }
        Self { plan, distinct, runs, steps: posed }
    }

    /// `choices` has one for each distinct problem.
    pub fn link(&self, choices: &[Choice<D>], linker: &mut Linker) -> (Vec<Step>, Vec<StepInfo>) {
        let (mut steps, mut infos) = (Vec::new(), Vec::new());
        for (step, (problem, originals, chosen)) in self.plan.steps.iter().zip(&self.steps) {
            let chosen: Vec<_> = chosen.iter().map(|&number| &choices[number]).collect();
            let variants =
                chosen.iter().map(|choice| linker.link(choice, originals, &step.origins));
            steps.push(Step {
                origins: step.origins.clone(),
                results: problem.results(),
                counts: problem
                    .counts()
                    .into_iter()
                    .filter(|count| count.constant().is_none())
                    .collect(),
                variants: variants.collect(),
            });
            infos.push(describe(self.plan, step, &chosen));
        }
        (steps, infos)
    }
}

fn describe<D>(plan: &Plan, step: &plan::Step, chosen: &[&Choice<D>]) -> StepInfo {
    let name = |choice: &&Choice<D>| {
        let main = choice.solution.kernels.last().map(file_stem);
        format!(" [{}: {}, by {}]", choice.name, main.unwrap_or_default(), choice.chooser)
    };
    let mut names: Vec<_> = chosen.iter().map(name).collect();
    names.dedup();
    StepInfo {
        name: step.name(),
        text: format!("{step}{}", names.concat()),
        origins: step.origins.clone(),
        flops: step.flops(),
        bytes: step.bytes(plan),
    }
}
