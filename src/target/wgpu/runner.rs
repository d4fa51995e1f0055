//! One caller's intermediate buffers and bound kernels for a program.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use wgpu::Buffer;

use super::allocation::buffer_of;
use super::device::{Device, padded};
use super::dispatch::{Binder, Dispatch};
use super::program::Program;
use super::status;
use crate::ir::Sizes;
use crate::plan::{Arena, BufferId};
use crate::target::kernels::steps::{Due, Place, due};
use crate::target::{Argument, DeviceTensor, Runner, StepTime};
use crate::{Result, Tensor};

/// How many sets of sizes and arguments keep their bound kernels, and with them their buffers.
const MOST_BINDINGS: usize = 8;

/// The sizes of a run, and the allocations of its inputs and outputs.
type Setting = (Sizes, Vec<u64>);
/// A class of sizes, and a position within it.
type Slot = (u32, usize);

pub struct WgpuRunner {
    program: Arc<Program>,
    device: &'static Device,
    status: Buffer,
    /// Whether a run has been queued whose status has not been read.
    may_have_fault: bool,
    slots: BTreeMap<Slot, Buffer>,
    /// The kernels of each step. The most recently used is last.
    bindings: Vec<(Setting, Vec<Vec<Dispatch>>)>,
}

impl WgpuRunner {
    pub fn new(program: Arc<Program>) -> Result<Self> {
        let device = program.pipelines.device;
        let (status, slots, bindings) = (device.allocate(4)?, BTreeMap::new(), Vec::new());
        Ok(Self { program, device, status, may_have_fault: false, slots, bindings })
    }

    /// The kernels of each step, for a run that is about to be queued.
    fn prepare(
        &mut self,
        sizes: &Sizes,
        inputs: &[Argument],
        outputs: &[Argument],
    ) -> Result<&[Vec<Dispatch>]> {
        let tensors = || inputs.iter().chain(outputs).map(Argument::as_device);
        let setting =
            (sizes.clone(), tensors().map(|it| Ok(it?.address())).collect::<Result<_>>()?);
        let binding = match self.bindings.iter().rposition(|(known, _)| *known == setting) {
            Some(position) => self.bindings.remove(position),
            None => {
                let buffers =
                    tensors().map(|it| buffer_of(it?, self.device)).collect::<Result<Vec<_>>>()?;
                let (inputs, outputs) = buffers.split_at(inputs.len());
                (setting, self.bind(sizes, inputs, outputs)?)
            }
        };
        if self.bindings.len() == MOST_BINDINGS {
            self.bindings.remove(0);
        }
        self.may_have_fault = !self.program.faults.is_empty();
        Ok(&self.bindings.push_mut(binding).1)
    }

    fn bind(
        &mut self,
        sizes: &Sizes,
        inputs: &[&Buffer],
        outputs: &[&Buffer],
    ) -> Result<Vec<Vec<Dispatch>>> {
        let program = self.program.clone();
        let kernels = due(&program.steps, sizes)?;
        let touched = kernels.iter().map(|Due { variant, linked, .. }| {
            variant.in_program(&[&linked.kernel.reads[..], &linked.kernel.writes].concat())
        });
        let (touched, mut lengths): (Vec<_>, _) =
            (touched.collect(), vec![0; program.buffers.len()]);
        for &id in touched.iter().flatten() {
            lengths[id] = program.buffers[id].bytes.evaluate_extent(sizes)?;
        }
        let slots = self.reserve(&lengths, &touched)?;

        let mut steps: Vec<_> = program.steps.iter().map(|_| Vec::new()).collect();
        let mut binder = Binder::new(&program.pipelines, sizes, &self.status, &program.faults);
        for Due { step, variant, linked, .. } in kernels {
            let locate = |own: BufferId| {
                let id = variant.buffers[own];
                let buffer = match program.buffers[id].place {
                    Place::Input(position) => inputs[position],
                    Place::Output(position) => outputs[position],
                    Place::Arena => &self.slots[&slots[&id]],
                    _ => &program.weights[&id],
                };
                (buffer, lengths[id])
            };
            let dispatch = binder.bind(&linked.kernel, locate);
            steps[step]
                .push(dispatch.map_err(|error| error.at_nodes(&program.steps[step].origins))?);
        }
        Ok(steps)
    }

    /// Gives each intermediate a slot that is large enough. wgpu tracks whole buffers, so they cannot
    /// be ranges of one: instead, those of about one size take turns in a few buffers, by liveness.
    fn reserve(
        &mut self,
        lengths: &[usize],
        touched: &[Vec<BufferId>],
    ) -> Result<BTreeMap<BufferId, Slot>> {
        let mut classes = BTreeMap::<_, Vec<_>>::new();
        for &id in touched.iter().flatten() {
            if matches!(self.program.buffers[id].place, Place::Arena) {
                let class = padded(lengths[id]).ilog2() / 2;
                classes.entry(class).or_insert_with(|| vec![0; lengths.len()])[id] = 1;
            }
        }
        let (mut slots, mut needs) = (BTreeMap::new(), BTreeMap::new());
        for (class, members) in classes {
            let turns = Arena::from_uses(&members, touched, 1)?;
            for id in (0..members.len()).filter(|&id| members[id] == 1) {
                let slot = (class, turns.offsets[id]);
                slots.insert(id, slot);
                let need = needs.entry(slot).or_insert(0);
                *need = lengths[id].max(*need);
            }
        }
        for (slot, bytes) in needs {
            if self.slots.get(&slot).is_none_or(|buffer| buffer.size() < bytes as u64) {
                if self.slots.remove(&slot).is_some() {
                    // They would keep the old buffer alive.
                    self.bindings.clear();
                }
                self.slots.insert(slot, self.device.allocate(bytes)?);
            }
        }
        Ok(slots)
    }
}

impl Runner for WgpuRunner {
    fn enqueue(
        &mut self,
        sizes: &Sizes,
        inputs: &[Argument],
        outputs: &mut [Argument],
    ) -> Result<()> {
        let device = self.device;
        device.enqueue(self.prepare(sizes, inputs, outputs)?.iter().flatten())
    }

    fn wait(&mut self) -> Result<()> {
        if !self.may_have_fault {
            return self.device.wait();
        }
        status::take(self.device, &self.status, &self.program.faults)?;
        self.may_have_fault = false;
        Ok(())
    }

    fn time_steps(
        &mut self,
        sizes: &Sizes,
        inputs: &[Argument],
        outputs: &mut [Argument],
    ) -> Result<Vec<StepTime>> {
        let device = self.device;
        let steps: Vec<_> =
            self.prepare(sizes, inputs, outputs)?.iter().map(Vec::from_iter).collect();
        let times = device.time(&steps)?;
        self.wait()?;
        Ok(times)
    }

    fn time_repeats(&mut self, runs: usize, samples: usize) -> Result<Option<Vec<Duration>>> {
        let Some((_, steps)) = self.bindings.last().filter(|_| self.device.has_timer()) else {
            return Ok(None);
        };
        let sample: Vec<_> = std::iter::repeat_n(steps, runs).flatten().flatten().collect();
        let times = self.device.time(&vec![sample; samples])?;
        Ok(Some(times.iter().map(|time| time.duration.div_f64(runs as f64)).collect()))
    }

    fn copy_to_device(&mut self, from: &Tensor, to: &DeviceTensor) -> Result<()> {
        to.memory().write(from.bytes())
    }
}
