//! What a caller with streams and buffers of its own asks of one run.

use super::schedule::{Action, Schedule, Stage, StageId};
use crate::ir::Op;
use crate::target::{Argument, DeviceTensor, NativeStream};
use crate::{DType, Result};

/// Holds a stream back until the arguments are ready. Given no stream, it holds the host back.
pub(crate) type Gate<'a> = &'a dyn Fn(Option<NativeStream>) -> Result<()>;

#[derive(Clone, Copy, Default)]
pub(crate) struct Call<'a> {
    /// With one, a program with offload copies takes device buffers too.
    pub gate: Option<Gate<'a>>,
    /// Skips the offload copies of the results.
    pub results_on_device: bool,
    /// The positions of results that are copied all the same.
    pub results_on_host: &'a [usize],
    /// Whether caches that stay on the device may have spare room.
    pub grows_caches: bool,
    /// By result, a buffer that kernels may write instead of one from a pool. None of them overlaps
    /// an argument or another.
    pub destinations: &'a [Option<DeviceTensor>],
}

impl Call<'_> {
    /// Whether to skip the offload copy that stage `id` makes.
    pub(super) fn leaves_on_device(&self, schedule: &Schedule, id: StageId) -> bool {
        let is_made =
            |&at: &usize| schedule.main.outputs.get(at) == schedule.stages[id].outputs.first();
        self.results_on_device && !self.results_on_host.iter().any(is_made)
    }

    /// The caller's buffer for the value in a slot of stage `id`, if it has one that fits.
    pub(super) fn destination(
        &self,
        schedule: &Schedule,
        (id, position): (StageId, usize),
        (dtype, shape): (DType, &[usize]),
    ) -> Option<Argument> {
        let mut offered = schedule.main.outputs.iter().zip(self.destinations);
        offered.find_map(|(&output, buffer)| {
            let buffer = buffer.as_ref().filter(|it| (it.dtype(), it.shape()) == (dtype, shape))?;
            let mut stages = schedule.main.stages.iter().map(|&id| &schedule.stages[id]);
            let download = stages.find(|stage| is_download(stage) && stage.outputs == [output]);
            let slot = download.map_or(output, |stage| stage.inputs[0]);
            let is_made_here =
                schedule.stages[id].outputs[position] == slot && schedule.main.stages.contains(&id);
            is_made_here.then(|| buffer.clone().into())
        })
    }
}

fn is_download(stage: &Stage) -> bool {
    matches!(&stage.action, Action::Drive(driven) if driven.instruction.op == Op::CopyToHost)
}
