//! What a caller with streams and buffers of its own asks of one run.

use super::schedule::{Schedule, StageId};
use crate::target::{DeviceTensor, NativeStream};
use crate::{DType, Result, Tensor};

/// Holds a stream back until the arguments are ready. Given no stream, it holds the host back.
pub(crate) type Gate<'a> = &'a dyn Fn(Option<NativeStream>) -> Result<()>;

/// May give the host tensor in which to write the result at a position. It is asked at most once for
/// each, when the result's type and shape are final.
pub type Placer<'a> = &'a dyn Fn(usize, DType, &[usize]) -> Result<Option<Tensor>>;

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
    pub place: Option<Placer<'a>>,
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

    /// The caller's host tensor for a result of stage `id`, if it has one.
    pub(super) fn placed(
        &self,
        schedule: &Schedule,
        (id, position): (StageId, usize),
        dtype: DType,
        shape: &[usize],
    ) -> Result<Option<Tensor>> {
        let Some(place) = self.place.filter(|_| schedule.closing.contains(&id)) else {
            return Ok(None);
        };
        let slot = schedule.stages[id].outputs[position];
        let output = (schedule.main.outputs.iter().zip(&schedule.sources))
            .position(|(&copied, &source)| copied == slot || source == slot);
        let tensor = output.map_or(Ok(None), |output| place(output, dtype, shape))?;
        Ok(tensor.filter(|tensor| (tensor.dtype(), tensor.shape()) == (dtype, shape)))
    }

    /// As [`Self::destination`], among the buffers that are arguments too.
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
