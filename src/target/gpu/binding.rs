//! A program's launches at certain sizes and addresses.

use std::sync::Arc;

use super::branches::{MOST_STREAMS, Section};
use super::call::{Addresses, Call, runs_backwards};
use super::code::no_device;
use super::driver::{Device, DeviceAddress, Graph, Stream};
use super::program::Program;
use super::schedule::{Pick, Schedule};
use crate::ir::{Origins, Sizes};
use crate::target::kernels::steps::{Linked, Place};
use crate::{Error, Result};

/// A start and an end: see `kernels/stamps.hip`.
pub type Stamps = [u64; 2];

/// All that can differ between two runs of one runner.
#[derive(Clone, PartialEq, Eq)]
pub struct Setting {
    pub sizes: Sizes,
    pub inputs: Vec<DeviceAddress>,
    pub outputs: Vec<DeviceAddress>,
    /// Of one [`Stamps`] for each step, if the run is timed.
    pub stamps: Option<DeviceAddress>,
}

/// What a runner binds every run to.
pub struct Binder<'a> {
    pub program: &'a Program,
    pub device: &'a Device,
    /// It has the bytes that the schedule needs.
    pub arena: DeviceAddress,
    pub status: DeviceAddress,
}

impl Binder<'_> {
    /// A call for each pick of a schedule that suits the setting.
    pub fn calls(
        &self,
        schedule: &Schedule,
        setting: &Setting,
    ) -> Result<impl Iterator<Item = Result<Call>>> {
        let mut arguments = setting.inputs.iter().chain(&setting.outputs);
        match arguments.find(|&address| address % super::interop::ALIGNMENT != 0) {
            Some(address) => Err(Error::invalid_input(format!(
                "the device buffer at {address:#x} is not aligned to 16 bytes"
            ))),
            None => Ok(schedule.picks.iter().map(|&pick| self.call(pick, schedule, setting))),
        }
    }

    fn call(
        &self,
        Pick { step, variant, kernel }: Pick,
        schedule: &Schedule,
        setting: &Setting,
    ) -> Result<Call> {
        let (program, variant) = (self.program, &self.program.steps[step].variants[variant]);
        let address = |id: usize| match program.buffers[id].place {
            Place::Input(position) => setting.inputs[position],
            Place::Output(position) => setting.outputs[position],
            Place::Loaded(address) => address,
            Place::Arena => self.arena + schedule.arena.offsets[id] as u64,
            Place::Pending(_) => unreachable!("constants that steps read are loaded"),
        };
        let fault = |origins: &Origins| {
            let known = program.faults.iter().position(|known| known == origins);
            [self.status, known.map_or(0, |position| position as u64 + 1)]
        };
        let at = Addresses {
            buffer: &|id| address(variant.buffers[id]),
            fault: &fault,
            stamps: setting.stamps.map_or(0, |first| first + (step * size_of::<Stamps>()) as u64),
            backwards: runs_backwards(step),
        };
        let Linked { kernel, number, .. } = &variant.kernels[kernel];
        let function = program.functions.get(*number).ok_or_else(no_device)?;
        Call::new(kernel, function, self.device, &setting.sizes, &at)
            .map_err(|error| error.at_nodes(&program.steps[step].origins))?
            .ok_or_else(|| Error::internal("a scheduled kernel has no blocks"))
    }
}

pub struct Binding {
    pub setting: Setting,
    pub calls: Vec<Call>,
    pub schedule: Arc<Schedule>,
    pub graph: Option<Graph>,
}

impl Binding {
    /// Queues each launch as soon as it is bound, so that the device works while the rest are.
    ///
    /// # Safety
    /// As for [`Self::enqueue`].
    pub unsafe fn launch(
        binder: &Binder,
        schedule: Arc<Schedule>,
        setting: Setting,
        stream: &Stream,
    ) -> Result<Self> {
        // SAFETY: passed on to the caller.
        let launch = |call: Call| unsafe { call.enqueue(stream) }.map(|()| call);
        let calls =
            binder.calls(&schedule, &setting)?.map(|call| launch(call?)).collect::<Result<_>>()?;
        Ok(Self { setting, calls, schedule, graph: None })
    }

    pub fn has_branches(&self) -> bool {
        self.schedule.sections.len() < self.calls.len()
    }

    /// Queues the launches one after another.
    ///
    /// # Safety
    /// The program, and all memory that this was bound to, must live until they have run.
    pub unsafe fn enqueue(&self, stream: &Stream) -> Result<()> {
        // SAFETY: passed on to the caller.
        self.calls.iter().try_for_each(|call| unsafe { call.enqueue(stream) })
    }

    pub fn capture(&self, stream: &Stream) -> Result<Graph> {
        // SAFETY: nothing runs during a capture.
        stream.capture(|| unsafe { self.enqueue(stream) })
    }

    /// A graph in which the branches run side by side.
    pub fn capture_branches(&self, main: &Stream) -> Result<Graph> {
        let device = main.device();
        let sides: Vec<_> = (1..MOST_STREAMS).map(|_| device.stream()).collect::<Result<_>>()?;
        let event = device.event()?;
        let follow = |later: &Stream, earlier: &Stream| {
            earlier.record(&event).and_then(|()| later.wait(&event))
        };
        main.capture(|| {
            for Section { jobs, streams } in &self.schedule.sections {
                let used = || sides.iter().zip(1..).filter(|(_, number)| streams.contains(number));
                used().try_for_each(|(side, _)| follow(side, main))?;
                for (call, &stream) in self.calls[jobs.clone()].iter().zip(streams) {
                    // SAFETY: nothing runs during a capture.
                    unsafe {
                        call.enqueue(stream.checked_sub(1).map_or(main, |side| &sides[side]))?
                    };
                }
                used().try_for_each(|(side, _)| follow(main, side))?;
            }
            Ok(())
        })
    }
}
