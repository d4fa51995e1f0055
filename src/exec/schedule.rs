//! What a run does, in order.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::requirement::Requirements;
use crate::Tensor;
use crate::ir::{Instruction, Op, Type};
use crate::target::Compiled;

/// A place for a value that outlives the stage which makes it. A routine's parameters come first.
pub(super) type Slot = usize;

/// A position in [`Schedule::stages`].
pub(super) type StageId = usize;

pub(super) struct Schedule {
    pub stages: Vec<Stage>,
    pub main: Routine,
    /// The slot of each of `main`'s outputs before its offload copy.
    pub sources: Vec<Slot>,
    /// Whether data says where some cache is written.
    pub overwrites_caches: bool,
    /// `main`'s last segment and offload copies, unless a later stage could send a run to a variant.
    pub closing: Vec<StageId>,
}

impl Schedule {
    pub fn new(stages: Vec<Stage>, main: Routine) -> Self {
        let downloads = main.stages.iter().filter_map(|&id| match &stages[id] {
            Stage { action: Action::Drive(driven), inputs, outputs }
                if driven.instruction.op == Op::CopyToHost =>
            {
                Some((outputs[0], inputs[0]))
            }
            _ => None,
        });
        let downloads: FxHashMap<_, _> = downloads.collect();
        let sources =
            main.outputs.iter().map(|slot| *downloads.get(slot).unwrap_or(slot)).collect();
        let overwrites_caches = stages.iter().any(|stage| match &stage.action {
            Action::Segment { compiled, .. } => compiled.caches().iter().any(|set| set.overwrites),
            _ => false,
        });
        let mut closing = Vec::new();
        for &id in main.stages.iter().rev() {
            match &stages[id].action {
                Action::Drive(it) if it.instruction.op == Op::CopyToHost => closing.push(id),
                Action::Segment { .. } => {
                    closing.push(id);
                    break;
                }
                _ => break,
            }
        }
        Self { stages, main, sources, overwrites_caches, closing }
    }
}

/// A module, cut into stages.
#[derive(Default)]
pub(super) struct Routine {
    pub parameters: Vec<(String, Type)>,
    /// Literals that are read between segments, and so stay on the host.
    pub constants: Vec<(Slot, Tensor)>,
    pub slots: usize,
    pub stages: Vec<StageId>,
    pub outputs: Vec<Slot>,
}

pub(super) struct Stage {
    pub action: Action,
    pub inputs: Vec<Slot>,
    pub outputs: Vec<Slot>,
}

pub(super) enum Action {
    /// Checks the sizes that later stages rely on.
    Require(Requirements),
    Segment {
        compiled: Arc<dyn Compiled>,
        results: Vec<Type>,
    },
    /// An instruction that the executor carries out itself.
    Drive(Driven),
}

pub(super) struct Driven {
    /// Its sub-modules are replaced by `routines`.
    pub instruction: Instruction,
    pub routines: Vec<Routine>,
    /// The next segment, whose stream an offload copy goes on.
    pub next_segment: Option<StageId>,
}
