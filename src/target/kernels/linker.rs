//! Gives solutions' buffers their places in a program, and lets steps share equal preparations.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::choice::Choice;
use super::steps::{Buffer, Linked, Place, Variant};
use super::{Field, Kernel, Machine};
use crate::ir::{Dim, Origins};
use crate::plan::{BufferId, Home, Plan};

/// A kernel that runs at load time, with the program's buffer for each of its solution's.
pub struct Preparation {
    pub kernel: Kernel,
    pub buffers: Vec<BufferId>,
}

impl Preparation {
    /// The program's buffers that it reads and writes.
    pub fn touched(&self) -> Vec<BufferId> {
        self.kernel.reads.iter().chain(&self.kernel.writes).map(|&id| self.buffers[id]).collect()
    }
}

/// A kernel's identity, and the buffers that it reads.
type Job = ((Arc<str>, Vec<Dim>), Vec<BufferId>);

pub struct Linker {
    pub buffers: Vec<Buffer>,
    pub preparations: Vec<Preparation>,
    pub faults: Vec<Origins>,
    /// How many kernels the steps have so far.
    linked: usize,
    /// The scratch buffers that hold each job's results.
    results: FxHashMap<Job, Vec<BufferId>>,
}

impl Linker {
    pub fn new(plan: &Plan) -> Self {
        let buffers = plan.buffers.iter().map(|buffer| Buffer {
            bytes: &buffer.elements * buffer.dtype.size(),
            place: match &buffer.home {
                Home::Input(position) => Place::Input(*position),
                Home::Output(position) => Place::Output(*position),
                Home::Constant(tensor) => Place::Pending(Some(tensor.clone())),
                Home::Arena => Place::Arena,
            },
        });
        Self {
            linked: 0,
            buffers: buffers.collect(),
            preparations: Vec::new(),
            faults: Vec::new(),
            results: FxHashMap::default(),
        }
    }

    /// `originals` are the plan's buffers for the problem's own.
    pub fn link(
        &mut self,
        Choice { solution, microseconds, .. }: &Choice<impl Machine>,
        originals: &[BufferId],
        origins: &Origins,
    ) -> Variant {
        let (problem, mut buffers) = (&solution.problem, originals.to_vec());
        for scratch in &problem.buffers[originals.len()..] {
            buffers.push(self.buffers.len());
            let place = if scratch.is_constant { Place::Pending(None) } else { Place::Arena };
            self.buffers.push(Buffer { bytes: &scratch.elements * scratch.dtype.size(), place });
        }
        let owns = |id: &BufferId| {
            let writers = solution.kernels.iter().filter(|kernel| kernel.writes.contains(id));
            *id >= originals.len() && writers.count() == 1
        };
        let mut kernels = Vec::new();
        for mut kernel in solution.kernels.iter().cloned() {
            let is_shared = kernel.writes.iter().all(owns);
            let is_repeat = is_shared && self.reuse(&kernel, &mut buffers);
            if kernel.runs_at_load {
                self.preparations
                    .extend((!is_repeat).then(|| Preparation { kernel, buffers: buffers.clone() }));
                continue;
            }
            for field in &mut kernel.fields {
                if let Field::Fault(nodes) = field {
                    *nodes = if nodes.is_empty() { origins } else { &*nodes }.clone();
                    self.faults.push(nodes.clone());
                }
            }
            kernels.push(Linked { kernel, number: self.linked, is_shared });
            self.linked += 1;
        }
        let results = problem.likely(&problem.results());
        let (forecast, is_wide) = (solution.forecast.clone(), problem.is_wide);
        Variant { results, microseconds: *microseconds, forecast, is_wide, buffers, kernels }
    }

    /// If an equal kernel came before, points `buffers` at its results. An element of a plan's
    /// buffer is written only once, so equal kernels read equal values.
    fn reuse(&mut self, kernel: &Kernel, buffers: &mut [BufferId]) -> bool {
        let Some(identity) = kernel.identity() else { return false };
        let in_program = |ids: &[BufferId]| ids.iter().map(|&id| buffers[id]).collect();
        match self.results.entry((identity, in_program(&kernel.reads))) {
            Entry::Occupied(earlier) => {
                kernel
                    .writes
                    .iter()
                    .zip(earlier.get())
                    .for_each(|(&id, &result)| buffers[id] = result);
                true
            }
            Entry::Vacant(place) => {
                place.insert(in_program(&kernel.writes));
                false
            }
        }
    }
}
