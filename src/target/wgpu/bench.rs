//! Times the solutions of a problem on the device, on made-up data.

use wgpu::Buffer;

use super::device::padded;
use super::dispatch::Binder;
use super::facts::Facts;
use super::pipelines::Pipelines;
use crate::target::kernels::made_up::{
    REPLAYS, SAMPLE_ELEMENTS, factors, made_up_floats, repeats, unless_impossible,
};
use crate::target::kernels::{Operand, Solution};
use crate::{Result, Tensor};

pub struct Bench<'a> {
    pipelines: &'a Pipelines,
    pattern: Buffer,
    status: Buffer,
    /// One for each of a solution's buffers. They only grow.
    buffers: Vec<Buffer>,
}

impl<'a> Bench<'a> {
    pub fn new(pipelines: &'a Pipelines) -> Result<Self> {
        let (device, floats) = (pipelines.device, made_up_floats(crate::DType::F32));
        let pattern = device.allocate(floats.len())?;
        device.write(&pattern, &floats)?;
        Ok(Self { pipelines, pattern, status: device.allocate(4)?, buffers: Vec::new() })
    }

    /// A solution's time, and samples of its results. Nothing if the problem makes no sense at its
    /// stand-in sizes, or is too large for the device.
    pub fn measure(
        &mut self,
        solution: &Solution<Facts>,
        estimate: f64,
    ) -> Result<Option<(f64, Vec<Tensor>)>> {
        unless_impossible(self.run(solution, estimate))
    }

    pub fn run(
        &mut self,
        Solution { problem, kernels, .. }: &Solution<Facts>,
        estimate: f64,
    ) -> Result<(f64, Vec<Tensor>)> {
        let (device, mut lengths) = (self.pipelines.device, Vec::new());
        for (id, Operand { dtype, elements, .. }) in problem.buffers.iter().enumerate() {
            lengths.push(elements.evaluate_extent(&problem.sizes)?.saturating_mul(dtype.size()));
            // Zero is a valid index.
            self.fill(id, lengths[id], dtype.is_float() || factors(&problem.work).contains(&id))?;
        }
        let mut binder = Binder::new(self.pipelines, &problem.sizes, &self.status, &[]);
        let (mut setup, mut dispatches) = (Vec::new(), Vec::new());
        for kernel in kernels {
            let dispatch = binder.bind(kernel, |id| (&self.buffers[id], lengths[id]))?;
            if kernel.runs_at_load { &mut setup } else { &mut dispatches }.push(dispatch);
        }
        device.enqueue(&setup)?;
        let replay: Vec<_> =
            std::iter::repeat_n(&dispatches, repeats(estimate)).flatten().collect();
        let times = device.time(&vec![replay; REPLAYS])?;
        let least = times.iter().map(|time| time.duration).min().unwrap_or_default();

        // Both ends of each result: ragged tiles are at the far one.
        let mut samples = Vec::new();
        for id in problem.work.writes() {
            let dtype = problem.buffers[id].dtype;
            let mut sample =
                Tensor::zeros(dtype, &[SAMPLE_ELEMENTS.min(lengths[id] / dtype.size())])?;
            for start in [0, (lengths[id] - sample.bytes().len()) / 4 * 4] {
                device.read(&self.buffers[id], start, sample.bytes_mut())?;
                samples.push(sample.clone());
            }
        }
        Ok((least.as_secs_f64() * 1e6 / repeats(estimate) as f64, samples))
    }

    /// Makes buffer `id` hold this many bytes, of the pattern or else of zeros.
    fn fill(&mut self, id: usize, bytes: usize, has_pattern: bool) -> Result<()> {
        let (device, size) = (self.pipelines.device, padded(bytes) as u64);
        match self.buffers.get_mut(id) {
            None => self.buffers.push(device.allocate(bytes)?),
            Some(buffer) if buffer.size() < size => *buffer = device.allocate(bytes)?,
            Some(_) => {}
        }
        let (buffer, period) = (&self.buffers[id], self.pattern.size());
        device.submit(|encoder| match has_pattern {
            false => encoder.clear_buffer(buffer, 0, Some(size)),
            true => (0..size).step_by(period as usize).for_each(|start| {
                encoder.copy_buffer_to_buffer(
                    &self.pattern,
                    0,
                    buffer,
                    start,
                    period.min(size - start),
                );
            }),
        })
    }
}
