//! The steps of a whole program, for printing and for reports.

use super::schedule::{Action, Driven, Routine, Schedule};
use crate::ir::{Dim, Op};
use crate::target::StepInfo;

pub(super) struct Listing {
    pub steps: Vec<StepInfo>,
    /// Where each stage's steps start.
    pub first_steps: Vec<usize>,
}

impl Listing {
    pub fn new(schedule: &Schedule) -> Self {
        let mut listing = Self { steps: Vec::new(), first_steps: vec![0; schedule.stages.len()] };
        listing.add(schedule, &schedule.main, "");
        listing
    }

    fn add(&mut self, schedule: &Schedule, routine: &Routine, indent: &str) {
        let indented = |step: StepInfo| StepInfo { text: format!("{indent}{}", step.text), ..step };
        for &id in &routine.stages {
            self.first_steps[id] = self.steps.len();
            match &schedule.stages[id].action {
                Action::Require(_) => {}
                Action::Segment { compiled, .. } => {
                    self.steps.extend(compiled.steps().into_iter().map(indented));
                }
                Action::Drive(driven) => {
                    self.steps.push(indented(describe(driven)));
                    let marks: &[_] = match driven.instruction.op {
                        Op::If { .. } => &["then", "else"],
                        _ => &["body"],
                    };
                    for (inner, mark) in driven.routines.iter().zip(marks) {
                        self.add(schedule, inner, &format!("{indent}  {mark}: "));
                    }
                }
            }
        }
    }
}

fn describe(Driven { instruction, .. }: &Driven) -> StepInfo {
    let types: Vec<_> = instruction.types.iter().map(ToString::to_string).collect();
    let bytes = match (&instruction.op, &instruction.types[..]) {
        (Op::CopyToDevice | Op::CopyToHost, [ty]) => ty.elements() * ty.dtype.size(),
        _ => Dim::ZERO,
    };
    StepInfo {
        name: instruction.op.name(),
        text: format!("{} -> {}", instruction.op, types.join("; ")),
        origins: instruction.origins.clone(),
        flops: Dim::ZERO,
        bytes,
    }
}
