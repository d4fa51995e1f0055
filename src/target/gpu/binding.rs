//! A program's launches at certain sizes and addresses.

use super::branches::{self, Job, MOST_STREAMS, Section};
use super::call::{ALIGNMENT, Addresses, Call, runs_backwards};
use super::code::no_device;
use super::driver::{Device, DeviceAddress, Function, Graph, Stream};
use super::program::Program;
use crate::ir::{Origins, Sizes};
use crate::plan::{Arena, BufferId};
use crate::target::kernels::Kernel;
use crate::target::kernels::steps::{Due, Linked, Place, due};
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

/// The kernels that run at certain sizes, and where their buffers lie in an arena.
pub struct Schedule<'a> {
    program: &'a Program,
    jobs: Vec<Job>,
    /// For each job, with the program's buffer for each of its solution's.
    kernels: Vec<(&'a Kernel, &'a Function, &'a [BufferId])>,
    sections: Vec<Section>,
    pub arena: Arena,
}

impl<'a> Schedule<'a> {
    pub fn new(program: &'a Program, sizes: &Sizes, may_fork: bool) -> Result<Self> {
        let (mut jobs, mut kernels) = (Vec::new(), Vec::new());
        for Due { step, variant, linked, scale } in due(&program.steps, sizes)? {
            let Linked { kernel, number, .. } = linked;
            let function = program.functions.get(*number).ok_or_else(no_device)?;
            let (reads, writes) =
                (variant.in_program(&kernel.reads), variant.in_program(&kernel.writes));
            let microseconds = variant.microseconds * scale.max(1.0) / variant.kernels.len() as f64;
            jobs.push(Job { step, reads, writes, microseconds });
            kernels.push((kernel, function, &variant.buffers[..]));
        }
        let sections = match may_fork {
            true => branches::sections(&jobs),
            false => {
                (0..jobs.len()).map(|at| Section { jobs: at..at + 1, streams: vec![0] }).collect()
            }
        };
        // The buffers of a section are all alive at once.
        let touched = sections.iter().map(|section| {
            jobs[section.jobs.clone()]
                .iter()
                .flat_map(|job| job.reads.iter().chain(&job.writes))
                .copied()
                .collect()
        });
        let touched: Vec<Vec<_>> = touched.collect();
        let mut lengths = vec![0; program.buffers.len()];
        for &id in touched.iter().flatten() {
            if matches!(program.buffers[id].place, Place::Arena) {
                lengths[id] = program.buffers[id].bytes.evaluate_extent(sizes)?;
            }
        }
        let arena = Arena::from_uses(&lengths, &touched, ALIGNMENT)?;
        Ok(Self { program, jobs, kernels, sections, arena })
    }

    pub fn bind(
        self,
        device: &Device,
        setting: Setting,
        arena: DeviceAddress,
        status: DeviceAddress,
    ) -> Result<Binding> {
        let Self { program, jobs, kernels, sections, arena: layout } = self;
        if let Some(address) = setting
            .inputs
            .iter()
            .chain(&setting.outputs)
            .find(|&address| address % super::interop::ALIGNMENT != 0)
        {
            return Err(Error::invalid_input(format!(
                "the device buffer at {address:#x} is not aligned to 16 bytes"
            )));
        }
        let address = |id: usize| match program.buffers[id].place {
            Place::Input(position) => setting.inputs[position],
            Place::Output(position) => setting.outputs[position],
            Place::Loaded(address) => address,
            Place::Arena => arena + layout.offsets[id] as u64,
            Place::Pending(_) => unreachable!("constants that steps read are loaded"),
        };
        let fault = |origins: &Origins| {
            let known = program.faults.iter().position(|known| known == origins);
            [status, known.map_or(0, |position| position as u64 + 1)]
        };
        let calls = jobs.iter().zip(kernels).map(|(job, (kernel, function, buffers))| {
            let stamps =
                setting.stamps.map_or(0, |first| first + (job.step * size_of::<Stamps>()) as u64);
            let at = Addresses {
                buffer: &|id| address(buffers[id]),
                fault: &fault,
                stamps,
                backwards: runs_backwards(job.step),
            };
            Call::new(kernel, function, device, &setting.sizes, &at)
                .map_err(|error| error.at_nodes(&program.steps[job.step].origins))
        });
        let calls = calls.filter_map(Result::transpose).collect::<Result<_>>()?;
        Ok(Binding { setting, calls, sections, graph: None })
    }
}

pub struct Binding {
    pub setting: Setting,
    pub calls: Vec<Call>,
    sections: Vec<Section>,
    pub graph: Option<Graph>,
}

impl Binding {
    pub fn has_branches(&self) -> bool {
        self.sections.len() < self.calls.len()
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
            for Section { jobs, streams } in &self.sections {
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
