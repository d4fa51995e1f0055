//! A compiled module: the chosen kernels of each step, and its weights on the device.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::bench::Bench;
use super::device::Device;
use super::dispatch::Binder;
use super::facts::Facts;
use super::pipelines::Pipelines;
use super::wgsl::{self, View};
use crate::ir::{Module, Origins, Sizes};
use crate::plan::{self, BufferId};
use crate::target::kernels::buckets;
use crate::target::kernels::choice::{Choice, Rig, Tuning, choose_by};
use crate::target::kernels::dump_file;
use crate::target::kernels::linker::{Linker, Preparation};
use crate::target::kernels::posing::Posed;
use crate::target::kernels::steps::{Buffer, Place, Step};
use crate::target::kernels::{INDEX_LIMIT, Kernel, Problem, Solution};
use crate::target::{CompileOptions, StepInfo};
use crate::{Error, ErrorKind, Result, Tensor};

/// How much of the weights may wait in staging memory.
const STAGED_BYTES: usize = 64 << 20;

/// An opened adapter, for which programs are compiled.
pub struct Wgpu {
    pub device: &'static Device,
    pub facts: &'static Facts,
    pub pipelines: Arc<Pipelines>,
    pub options: CompileOptions,
    pub tuning: Tuning,
}

pub struct Program {
    pub pipelines: Arc<Pipelines>,
    pub buffers: Vec<Buffer>,
    /// The constants that steps read.
    pub weights: FxHashMap<BufferId, wgpu::Buffer>,
    pub steps: Vec<Step>,
    pub faults: Vec<Origins>,
    pub infos: Vec<StepInfo>,
}

impl Program {
    pub fn compile(target: &Wgpu, module: &Module) -> Result<Self> {
        let (plan, facts) = (plan::plan(module)?, target.facts);
        let stand_ins = buckets::for_plan(module, &plan, &target.options.expected_sizes, facts);
        let mut posed = Posed::new(&plan, &stand_ins, facts, |_, _| {});
        posed.distinct.iter_mut().try_for_each(keep_indices_short)?;
        let choices = choose(target, &posed.distinct)?;
        let mut linker = Linker::new(&plan);
        let (steps, infos) = posed.link(&choices, &mut linker);
        let Linker { buffers, preparations, faults, .. } = linker;
        let (pipelines, weights) = (target.pipelines.clone(), FxHashMap::default());
        let mut program = Self { pipelines, buffers, weights, steps, faults, infos };
        program.load_weights(&preparations)?;
        Ok(program)
    }

    /// Uploads the constants and runs the kernels that repack them. One that no step reads is freed
    /// after the last of those.
    fn load_weights(&mut self, preparations: &[Preparation]) -> Result<()> {
        let variants = self.steps.iter().flat_map(|step| &step.variants);
        let read = variants.flat_map(|it| {
            it.kernels.iter().flat_map(|linked| it.in_program(&linked.kernel.reads))
        });
        let kept: Vec<_> =
            read.filter(|&id| matches!(self.buffers[id].place, Place::Pending(_))).collect();
        let touched: Vec<Vec<_>> = preparations.iter().map(Preparation::touched).collect();
        let uses = touched.iter().chain([&kept]).enumerate();
        let last_use: FxHashMap<_, _> =
            uses.flat_map(|(at, ids)| ids.iter().map(move |&id| (id, at))).collect();

        let (pipelines, sizes, mut staged) = (self.pipelines.clone(), Sizes::new(), 0);
        let status = pipelines.device.allocate(4)?;
        let mut binder = Binder::new(&pipelines, &sizes, &status, &[]);
        for (at, (Preparation { kernel, buffers }, touched)) in
            preparations.iter().zip(&touched).enumerate()
        {
            self.upload(touched, &mut staged)?;
            let locate =
                |id| (&self.weights[&buffers[id]], self.weights[&buffers[id]].size() as usize);
            pipelines.device.enqueue([&binder.bind(kernel, locate)?])?;
            touched
                .iter()
                .filter(|id| last_use[id] == at)
                .for_each(|id| drop(self.weights.remove(id)));
        }
        self.upload(&kept, &mut staged)?;
        for buffer in &mut self.buffers {
            if let Place::Pending(tensor) = &mut buffer.place {
                *tensor = None;
            }
        }
        pipelines.device.flush()
    }

    fn upload(&mut self, constants: &[BufferId], staged: &mut usize) -> Result<()> {
        let device = self.pipelines.device;
        for id in constants {
            if self.weights.contains_key(id) {
                continue;
            }
            let bytes = self.buffers[*id].bytes.evaluate_extent(&Sizes::new())?;
            let buffer = device.allocate(bytes)?;
            if let Place::Pending(Some(tensor)) = &self.buffers[*id].place {
                device.write(&buffer, tensor.bytes())?;
            }
            self.weights.insert(*id, buffer);
            *staged += bytes;
            if *staged > STAGED_BYTES {
                *staged = 0;
                device.flush()?;
            }
        }
        Ok(())
    }
}

/// WGSL counts in 32 bits. A run checks the sizes that are symbolic.
fn keep_indices_short(problem: &mut Problem<Facts>) -> Result<()> {
    problem.is_wide = false;
    match problem
        .counts()
        .iter()
        .filter_map(|count| count.constant())
        .find(|&count| count >= INDEX_LIMIT)
    {
        None => Ok(()),
        Some(count) => {
            let message = format!(
                "a step has {count} elements, and the wgpu target's limit is {INDEX_LIMIT}"
            );
            Err(Error::new(ErrorKind::OutOfMemory, message).help("use the gpu or cpu target"))
        }
    }
}

/// One choice for each problem, with its kernels compiled.
fn choose<'a>(target: &Wgpu, problems: &[Problem<'a, Facts>]) -> Result<Vec<Choice<'a, Facts>>> {
    let mut rig = WgpuRig { target, bench: None };
    choose_by(target.tuning, &target.options, target.facts, problems, &mut rig)
}

struct WgpuRig<'a> {
    target: &'a Wgpu,
    /// Made by the first timing.
    bench: Option<Bench<'a>>,
}

impl Rig<Facts> for WgpuRig<'_> {
    fn compiler(&self) -> String {
        self.target.facts.driver.clone()
    }

    fn compile(&mut self, kernels: Vec<&Kernel>) -> Result<()> {
        let Wgpu { facts, pipelines, options, .. } = self.target;
        // Nearly all buffers take one page. A kernel is compiled again for those that take more.
        let single_pages =
            |kernel: &Kernel| vec![1; View::all(&kernel.fields, &kernel.writes).len()];
        let distinct: FxHashMap<_, _> =
            kernels.into_iter().map(|kernel| (&kernel.source, kernel)).collect();
        let done = AtomicUsize::new(0);
        distinct.par_iter().try_for_each(|(_, kernel)| {
            let source = || wgsl::declare(kernel, &single_pages(kernel), facts.page_bytes);
            if options.dump_kernels.is_some() {
                dump_file(options, kernel, "wgsl", source().as_bytes())?;
            }
            pipelines.get(kernel, single_pages(kernel))?;
            let done = done.fetch_add(1, Ordering::Relaxed) + 1;
            options.report("compiling kernels", done, distinct.len());
            Ok(())
        })
    }

    fn measure(
        &mut self,
        solution: &Solution<Facts>,
        estimate: f64,
    ) -> Result<Option<(f64, Vec<Tensor>)>> {
        let bench = self.bench.take().map_or_else(|| Bench::new(&self.target.pipelines), Ok)?;
        self.bench.insert(bench).measure(solution, estimate)
    }
}
