//! The steps of a whole program, for printing and for reports.

use std::ops::Range;

use super::schedule::{Action, Driven, Routine, Schedule, StageId};
use crate::ir::{Dim, Op, Sizes};
use crate::target::StepInfo;
use crate::{Error, ErrorKind};

pub(super) struct Listing {
    pub steps: Vec<StepInfo>,
    /// Each stage's own steps.
    pub spans: Vec<Range<usize>>,
}

impl Listing {
    pub fn new(schedule: &Schedule) -> Self {
        let mut listing = Self { steps: Vec::new(), spans: vec![0..0; schedule.stages.len()] };
        listing.add(schedule, &schedule.main, "");
        listing
    }

    /// Memory is taken for a whole stage at once, so its largest step stands for the place.
    pub fn locate_shortage(&self, id: StageId, sizes: &Sizes, error: Error) -> Error {
        let steps = self.steps[self.spans[id].clone()].iter();
        match steps.max_by_key(|step| step.bytes.evaluate(sizes).ok()) {
            Some(largest) if error.kind() == ErrorKind::OutOfMemory && !error.has_place() => {
                error.at_nodes(&largest.origins)
            }
            _ => error,
        }
    }

    fn add(&mut self, schedule: &Schedule, routine: &Routine, indent: &str) {
        let indented = |step: StepInfo| StepInfo { text: format!("{indent}{}", step.text), ..step };
        for &id in &routine.stages {
            let first = self.steps.len();
            match &schedule.stages[id].action {
                Action::Require(_) => {}
                Action::Segment { compiled, .. } => {
                    self.steps.extend(compiled.steps().into_iter().map(indented));
                    self.spans[id] = first..self.steps.len();
                }
                Action::Drive(driven) => {
                    self.steps.push(indented(describe(driven)));
                    self.spans[id] = first..first + 1;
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
