//! A compiled module: the chosen kernels of each step, over buffers that all steps share.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::backend::{Gpu, no_device};
use super::code::file_stem;
use super::codegen::{Addresses, INDEX_LIMIT, Kernel, Problem};
use super::driver::{Arguments, Device, DeviceAddress, DeviceBuffer, Function, Launch, Stream};
use super::linker::Linker;
use super::runner::GpuRunner;
use super::tuning::{self, Choice, Run};
use super::{buckets, weights};
use crate::ir::{Dim, Module, Origins, Sizes};
use crate::plan::{self, BufferId, Plan};
use crate::target::{Compiled, Runner, StepInfo};
use crate::{Error, ErrorKind, Result, Tensor};

/// Of each buffer within an allocation.
pub const ALIGNMENT: usize = 256;

pub struct Program {
    pub device: Option<Device>,
    pub plain_launches: bool,
    pub buffers: Vec<Buffer>,
    pub steps: Vec<Step>,
    /// The nodes of each lookup, by its code less one.
    pub faults: Vec<Origins>,
    infos: Vec<StepInfo>,
    _weights: Option<DeviceBuffer>,
}

pub struct Buffer {
    pub bytes: Dim,
    pub place: Place,
}

pub enum Place {
    Input(usize),
    Output(usize),
    Arena,
    /// A constant that is still to be loaded: from the host, or else by a preparation.
    Pending(Option<Tensor>),
    Loaded(DeviceAddress),
}

pub struct Step {
    pub origins: Origins,
    results: Dim,
    /// The symbolic ones of [`Problem::counts`].
    counts: Vec<Dim>,
    pub variants: Vec<Variant>,
}

/// A step's solution for one bucket of sizes.
pub struct Variant {
    /// How many results the step has in that bucket.
    pub results: f64,
    pub microseconds: f64,
    pub is_wide: bool,
    /// The program's buffer for each of the solution's.
    pub buffers: Vec<BufferId>,
    pub kernels: Vec<Linked>,
}

pub struct Linked {
    pub kernel: Kernel,
    /// Absent without a device.
    pub function: Option<Function>,
    /// Whether other steps may fill the same scratch buffers. A run launches only the first to do so.
    pub is_shared: bool,
}

impl Step {
    /// The nearest variant, and how many times its bucket's results there are. Nothing if none.
    pub fn variant(&self, sizes: &Sizes) -> Result<Option<(&Variant, f64)>> {
        let results = self.results.evaluate_extent(sizes)?;
        if results == 0 {
            return Ok(None);
        }
        let largest = self
            .counts
            .iter()
            .try_fold(0, |most, count| Ok::<_, Error>(count.evaluate(sizes)?.max(most)))?;
        let distance = |variant: &&Variant| (variant.results.max(1.0) / results as f64).ln().abs();
        let fitting =
            self.variants.iter().filter(|variant| variant.is_wide || largest < INDEX_LIMIT);
        let nearest = fitting.min_by(|a, b| distance(a).total_cmp(&distance(b)));
        nearest
            .map(|variant| Some((variant, results as f64 / variant.results.max(1.0))))
            .ok_or_else(|| {
                let message = format!(
                    "a symbolic size comes to {largest} elements, and the limit is {INDEX_LIMIT}"
                );
                Error::new(ErrorKind::OutOfMemory, message)
                    .at_nodes(&self.origins)
                    .help("fix the sizes with `--input-dim`, which allows 64-bit indices")
            })
    }
}

/// A kernel with everything that one launch needs.
pub struct Call {
    function: Function,
    launch: Launch,
    arguments: Arguments,
}

impl Call {
    /// Nothing if the grid is empty.
    pub fn new(
        kernel: &Kernel,
        function: &Function,
        device: &Device,
        sizes: &Sizes,
        at: &Addresses,
    ) -> Result<Option<Self>> {
        let launch = kernel.launch(sizes)?;
        if launch.grid.contains(&0) {
            return Ok(None);
        }
        Ok(Some(Self {
            function: function.clone(),
            launch,
            arguments: kernel.arguments(device, sizes, at)?,
        }))
    }

    /// # Safety
    /// The addresses that it was made with must hold their buffers until it has run.
    pub unsafe fn enqueue(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the arguments follow the fields that the source declares.
        unsafe { stream.launch(&self.function, &self.launch, &self.arguments) }
    }
}

impl Program {
    pub fn compile(gpu: &Gpu, module: &Module) -> Result<Self> {
        let mut plan = plan::plan(module)?;
        let moments = super::moments::gather(&mut plan, &gpu.facts);
        let mut stand_ins = buckets::stand_ins(module, &gpu.options.expected_sizes);
        buckets::limit(&mut stand_ins, &plan, &gpu.facts);
        let (mut distinct, mut numbers, mut posed) = (Vec::new(), FxHashMap::default(), Vec::new());
        let mut runs: Vec<_> =
            stand_ins.iter().map(|sizes| Run { plan: &plan, sizes, steps: Vec::new() }).collect();
        for step in &plan.steps {
            let (mut problem, originals) = Problem::new(&plan, step, &gpu.facts);
            for (operand, original) in problem.buffers.iter_mut().zip(&originals) {
                operand.moment_parts = moments.get(original).copied();
            }
            let counts = problem.counts();
            let mut chosen = Vec::new();
            for (sizes, run) in stand_ins.iter().zip(&mut runs).filter(|_| problem.results() != 0) {
                let values: Vec<_> =
                    counts.iter().map(|count| count.evaluate(sizes).ok()).collect();
                let number = *numbers
                    .entry((problem.work.clone(), problem.buffers.clone(), values))
                    .or_insert_with(|| {
                        distinct.push(problem.at(sizes));
                        distinct.len() - 1
                    });
                chosen.push(number);
                run.steps.push((number, originals.clone()));
            }
            chosen.dedup();
            posed.push((problem, originals, chosen));
        }
        let choices = tuning::choose(gpu, &distinct, &runs)?;
        choices
            .iter()
            .flat_map(|choice| &choice.solution.kernels)
            .try_for_each(|kernel| gpu.code.keep(kernel))?;

        let mut linker = Linker::new(&plan, gpu.device.as_ref().map(|_| &gpu.code));
        let (mut steps, mut infos) = (Vec::new(), Vec::new());
        for (step, (problem, originals, chosen)) in plan.steps.iter().zip(&posed) {
            let chosen: Vec<_> = chosen.iter().map(|&number| &choices[number]).collect();
            let variants =
                chosen.iter().map(|choice| linker.link(choice, originals, &step.origins));
            steps.push(Step {
                origins: step.origins.clone(),
                results: problem.results(),
                counts: problem
                    .counts()
                    .into_iter()
                    .filter(|count| count.constant().is_none())
                    .collect(),
                variants: variants.collect::<Result<_>>()?,
            });
            infos.push(describe(&plan, step, &chosen));
        }
        let Linker { mut buffers, preparations, faults, .. } = linker;
        let load = |device| weights::load(device, &gpu.code, &mut buffers, &steps, &preparations);
        let weights = gpu.device.as_ref().map(load).transpose()?;
        buffers.iter_mut().for_each(|buffer| {
            if let Place::Pending(tensor) = &mut buffer.place {
                *tensor = None;
            }
        });
        let (device, plain_launches) = (gpu.device.clone(), gpu.options.plain_launches);
        Ok(Self { device, plain_launches, buffers, steps, faults, infos, _weights: weights })
    }
}

fn describe(plan: &Plan, step: &plan::Step, chosen: &[&Choice]) -> StepInfo {
    let name = |choice: &&Choice| {
        let main = choice.solution.kernels.last().map(file_stem);
        format!(" [{}: {}]", choice.name, main.unwrap_or_default())
    };
    let mut names: Vec<_> = chosen.iter().map(name).collect();
    names.dedup();
    StepInfo {
        name: step.name(),
        text: format!("{step}{}", names.concat()),
        origins: step.origins.clone(),
        flops: step.flops(),
        bytes: step.bytes(plan),
    }
}

impl Compiled for Program {
    fn steps(&self) -> Vec<StepInfo> {
        self.infos.clone()
    }

    fn runner(self: Arc<Self>) -> Result<Box<dyn Runner>> {
        let device = self.device.clone().ok_or_else(no_device)?;
        Ok(Box::new(GpuRunner::new(self, &device)?))
    }
}
