//! What a caller with streams and buffers of its own asks of one run.

use super::schedule::{Schedule, StageId};
use crate::Result;
use crate::target::{DeviceTensor, NativeStream};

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
    /// By result, a buffer that is also one argument, and overlaps nothing else. Only a cache is
    /// written there.
    pub updated: &'a [Option<DeviceTensor>],
}

impl Call<'_> {
    /// Whether to skip the offload copy that stage `id` makes.
    pub(super) fn leaves_on_device(&self, schedule: &Schedule, id: StageId) -> bool {
        let is_made =
            |&at: &usize| schedule.main.outputs.get(at) == schedule.stages[id].outputs.first();
        self.results_on_device && !self.results_on_host.iter().any(is_made)
    }

    /// The caller's buffer for a result of stage `id`, if it has one.
    pub(super) fn destination(
        &self,
        schedule: &Schedule,
        place: (StageId, usize),
    ) -> Option<&DeviceTensor> {
        buffer_among(self.destinations, schedule, place)
    }

    /// The same among the buffers that are arguments too.
    pub(super) fn updated(
        &self,
        schedule: &Schedule,
        place: (StageId, usize),
    ) -> Option<&DeviceTensor> {
        buffer_among(self.updated, schedule, place)
    }
}

fn buffer_among<'a>(
    buffers: &'a [Option<DeviceTensor>],
    schedule: &Schedule,
    (id, position): (StageId, usize),
) -> Option<&'a DeviceTensor> {
    let slot = schedule.stages[id].outputs[position];
    let mut offered = schedule.sources.iter().zip(buffers).filter(|(source, _)| **source == slot);
    offered.find_map(|(_, buffer)| buffer.as_ref()).filter(|_| schedule.main.stages.contains(&id))
}
