//! A compiled module: the chosen kernels of each step, over buffers that all steps share.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::backend::{Gpu, no_device};
use super::codegen::{Addresses, INDEX_LIMIT, Kernel};
use super::driver::{Arguments, Device, DeviceAddress, DeviceBuffer, Function, Launch, Stream};
use super::linker::Linker;
use super::posing::Posed;
use super::runner::GpuRunner;
use super::{buckets, families, tuning, weights};
use crate::ir::{Dim, Module, Origins, Sizes};
use crate::plan::{self, BufferId};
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
    pub results: Dim,
    /// The symbolic ones of the problem's counts.
    pub counts: Vec<Dim>,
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

impl Variant {
    /// The program's buffers for some of the solution's.
    pub fn in_program(&self, buffers: &[BufferId]) -> Vec<BufferId> {
        buffers.iter().map(|&id| self.buffers[id]).collect()
    }
}

/// A kernel that a run launches.
pub struct Due<'a> {
    pub step: usize,
    pub variant: &'a Variant,
    pub linked: &'a Linked,
    /// As [`Step::variant`] gives it.
    pub scale: f64,
}

/// The kernels that have something to do at these sizes, in order.
pub fn due<'a>(steps: &'a [Step], sizes: &Sizes) -> Result<Vec<Due<'a>>> {
    let (mut all, mut written) = (Vec::new(), FxHashSet::default());
    for (number, step) in steps.iter().enumerate() {
        let Some((variant, scale)) = step.variant(sizes)? else { continue };
        for linked in &variant.kernels {
            let writes = variant.in_program(&linked.kernel.writes);
            let is_repeat = linked.is_shared && writes.iter().all(|id| written.contains(id));
            if !is_repeat && !linked.kernel.launch(sizes)?.grid.contains(&0) {
                written.extend(writes);
                all.push(Due { step: number, variant, linked, scale });
            }
        }
    }
    Ok(all)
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
        let mut plan = plan::plan_with(module, &|dtype| {
            dtype.size() == 2 && families::is_hopper_type(&gpu.facts, dtype)
        })?;
        let moments = super::moments::gather(&mut plan, &gpu.facts);
        let stand_ins = buckets::for_plan(module, &plan, &gpu.options.expected_sizes, &gpu.facts);
        let posed =
            Posed::new(&plan, &stand_ins, &gpu.facts, |buffer| moments.get(&buffer).copied());
        let choices = tuning::choose(gpu, &posed.distinct, &posed.runs)?;
        choices
            .iter()
            .flat_map(|choice| &choice.solution.kernels)
            .try_for_each(|kernel| gpu.code.keep(kernel))?;

        let mut linker = Linker::new(&plan, gpu.device.as_ref().map(|_| &gpu.code));
        let (steps, infos) = posed.link(&choices, &mut linker)?;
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

impl Compiled for Program {
    fn steps(&self) -> Vec<StepInfo> {
        self.infos.clone()
    }

    fn runner(self: Arc<Self>) -> Result<Box<dyn Runner>> {
        let device = self.device.clone().ok_or_else(no_device)?;
        Ok(Box::new(GpuRunner::new(self, &device)?))
    }
}
