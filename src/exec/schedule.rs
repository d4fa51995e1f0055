//! What a run does, in order.

use std::sync::Arc;

use super::requirement::Requirements;
use crate::Tensor;
use crate::ir::{Instruction, Type};
use crate::target::Compiled;

/// A place for a value that outlives the stage which makes it. A routine's parameters come first.
pub(super) type Slot = usize;

/// A position in [`Schedule::stages`].
pub(super) type StageId = usize;

pub(super) struct Schedule {
    pub stages: Vec<Stage>,
    pub main: Routine,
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
