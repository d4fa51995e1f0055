//! A step on its own, and the ways to carry it out.

use std::sync::Arc;

use super::Kernel;
use crate::ir::{Dim, Sizes};
use crate::plan::{BufferId, Contraction, Expr, Home, Plan, Region, Role, Step, Work};
use crate::{DType, Result};

/// Below this, indices take 32 bits. The margin lets a block's last threads count past the end.
pub const INDEX_LIMIT: i64 = (1 << 31) - (1 << 26);

/// What a kernel needs to know of a buffer. Each starts at a multiple of 16 bytes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Operand {
    pub dtype: DType,
    pub elements: Dim,
    /// A constant may be read before earlier kernels have ended.
    pub is_constant: bool,
    /// For a buffer of rows' moments, which `moments::gather` describes, the parts in a row.
    pub moment_parts: Option<usize>,
    pub packing: Packing,
}

impl Operand {
    pub fn new(dtype: DType, elements: Dim, is_constant: bool) -> Self {
        Self { dtype, elements, is_constant, moment_parts: None, packing: Packing::Tight }
    }
}

/// How a weight may be laid out, so that a program's weights take little more than their own size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Packing {
    /// In any way that takes about its own size.
    Tight,
    /// In up to twice its size.
    Roomy,
    /// In the order of the kernel that streams it for few rows, which those for more must read too.
    Streamed,
}

/// A device for which kernels are written, in one language.
pub trait Machine: Clone + Sync {
    fn name(&self) -> &str;

    /// What it runs, as a word fit for a file's name.
    fn architecture(&self) -> String;

    fn multiprocessors(&self) -> usize;

    /// The name of every contraction kernel in this release, for any problem and device, but for
    /// the reductions, whose knobs are fitted to the problem.
    fn catalogue() -> Vec<String>;

    /// Every legal candidate, the likeliest to be fastest first.
    fn candidates<'a>(problem: &'a Problem<Self>) -> Result<Vec<Candidate<'a, Self>>>;
}

/// A step with its buffers numbered from zero, so that equal layers are equal problems.
#[derive(Clone, Debug)]
pub struct Problem<'a, D> {
    pub work: Work,
    pub buffers: Vec<Operand>,
    pub device: &'a D,
    /// Likely values of the symbols, for ranking only: kernels must be right for any.
    pub sizes: Sizes,
    /// Whether indices need 64 bits.
    pub is_wide: bool,
}

impl<'a, D: Machine> Problem<'a, D> {
    /// Also gives the plan's buffer for each of the problem's.
    pub fn new(plan: &Plan, step: &Step, device: &'a D) -> (Self, Vec<BufferId>) {
        let (mut work, mut originals) = (step.work.clone(), Vec::new());
        for buffer in buffers_mut(&mut work) {
            let known = originals.iter().position(|original| original == buffer);
            originals.extend(known.is_none().then_some(*buffer));
            *buffer = known.unwrap_or(originals.len() - 1);
        }
        let buffers = originals.iter().map(|&id| &plan.buffers[id]).map(|buffer| {
            Operand::new(
                buffer.dtype,
                buffer.elements.clone(),
                matches!(buffer.home, Home::Constant(_)),
            )
        });
        let buffers = buffers.collect();
        (Self { work, buffers, device, sizes: Sizes::new(), is_wide: false }, originals)
    }

    /// The problem for runs of about these sizes.
    pub fn at(&self, sizes: &Sizes) -> Self {
        let is_large = |count: &Dim| count.evaluate(sizes).is_ok_and(|count| count >= INDEX_LIMIT);
        Self { sizes: sizes.clone(), is_wide: self.counts().iter().any(is_large), ..self.clone() }
    }

    /// What must stay below [`INDEX_LIMIT`] for indices to fit in 32 bits.
    pub fn counts(&self) -> Vec<Dim> {
        let mut counts: Vec<_> =
            self.buffers.iter().map(|buffer| buffer.elements.clone()).collect();
        for region in self.work.regions() {
            counts.extend([kept_points(region), region.extent(Role::Reduced)]);
            for guard in region.loads().flat_map(|load| &load.guards) {
                counts.push(&guard.bound - &guard.index.offset);
            }
        }
        counts
    }

    /// Zero exactly when there is nothing to do.
    pub fn results(&self) -> Dim {
        match &self.work {
            Work::Region(region) => kept_points(region),
            Work::Together(all) => all.iter().fold(Dim::ZERO, |sum, it| sum + kept_points(it)),
            Work::Attention(attention) => Dim::product(&attention.output.shape),
            Work::Primitive(primitive) => Dim::product(&primitive.outputs[0].shape),
        }
    }

    /// A size at the likely values of the symbols.
    pub fn likely(&self, dim: &Dim) -> f64 {
        dim.evaluate(&self.sizes).unwrap_or_else(|_| dim.estimate()) as f64
    }
}

fn kept_points(region: &Region) -> Dim {
    region.extent(Role::Batch) * region.extent(Role::Row) * region.extent(Role::Column)
}

fn region_buffers_mut(Region { contraction, body, stores, .. }: &mut Region) -> Vec<&mut BufferId> {
    let operands = contraction.iter_mut().flat_map(Contraction::loads_mut);
    let loads = body.iter_mut().filter_map(|typed| match &mut typed.expr {
        Expr::Load(load) => Some(load),
        _ => None,
    });
    let read = operands.chain(loads).map(|load| &mut load.access.buffer);
    read.chain(stores.iter_mut().map(|store| &mut store.access.buffer)).collect()
}

fn buffers_mut(work: &mut Work) -> Vec<&mut BufferId> {
    let tensors: Vec<_> = match work {
        Work::Region(region) => return region_buffers_mut(region),
        Work::Together(all) => return all.iter_mut().flat_map(region_buffers_mut).collect(),
        Work::Attention(a) => {
            [&mut a.q, &mut a.k, &mut a.v, &mut a.output].into_iter().chain(&mut a.bias).collect()
        }
        Work::Primitive(op) => op.inputs.iter_mut().chain(&mut op.outputs).collect(),
    };
    tensors.into_iter().map(|tensor| &mut tensor.buffer).collect()
}

/// Kernels that carry out a problem, in order. None is launched if the problem has no results.
#[derive(Clone)]
pub struct Solution<'a, D> {
    /// The problem, with scratch buffers after its own.
    pub problem: Problem<'a, D>,
    pub kernels: Vec<Kernel>,
    pub forecast: Option<Forecast>,
}

/// The microseconds that a solution should take at other sizes than it was chosen for.
pub type Forecast = Arc<dyn Fn(&Sizes) -> Option<f64> + Send + Sync>;

impl<'a, D: Machine> Solution<'a, D> {
    pub fn empty(problem: &Problem<'a, D>) -> Self {
        Self { problem: problem.clone(), kernels: Vec::new(), forecast: None }
    }

    /// Adds an uninitialised buffer that lives while the step runs.
    pub fn scratch(&mut self, dtype: DType, elements: Dim) -> BufferId {
        self.problem.buffers.push(Operand::new(dtype, elements, false));
        self.problem.buffers.len() - 1
    }

    /// Adds the cost model's choice of kernels for a region over this solution's buffers.
    pub fn run(&mut self, region: Region) -> Result<()> {
        let problem = Problem { work: Work::Region(region), ..self.problem.clone() };
        // A forecast for a part is none for the whole.
        (D::candidates(&problem)?[0].build)(self).map(|()| self.forecast = None)
    }

    /// The microseconds that [`Self::run`] would add.
    pub fn estimate(&self, region: Region) -> f64 {
        let problem = Problem { work: Work::Region(region), ..self.problem.clone() };
        D::candidates(&problem).map_or(f64::INFINITY, |all| all[0].microseconds)
    }

    /// Fills scratch buffers by a region: once at load time if it reads only constants, as when it
    /// repacks a weight, and otherwise in each run.
    pub fn prepare(&mut self, region: Region) -> Result<()> {
        self.prepare_with(|solution| solution.run(region))
    }

    /// Lets `build` add kernels that are the only writers of some scratch buffers. If they read
    /// only constants, they run once at load time, and those buffers are constants too.
    pub fn prepare_with(&mut self, build: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let first = self.kernels.len();
        build(self)?;
        let buffers = &mut self.problem.buffers;
        for kernel in &mut self.kernels[first..] {
            let is_fixed =
                kernel.writes.iter().all(|&id| buffers[id].elements.constant().is_some());
            if is_fixed
                && kernel.is_static()
                && kernel.reads.iter().all(|&id| buffers[id].is_constant)
            {
                kernel.runs_at_load = true;
                kernel.writes.iter().for_each(|&id| buffers[id].is_constant = true);
            }
        }
        Ok(())
    }
}

type Build<'a, D> = Box<dyn Fn(&mut Solution<D>) -> Result<()> + Send + Sync + 'a>;

/// A kernel family with values for its knobs. Source is generated only if it ranks well.
pub struct Candidate<'a, D> {
    /// The family and its knobs, by which the tuning database knows it.
    pub name: String,
    /// The cost model's guess.
    pub microseconds: f64,
    pub build: Build<'a, D>,
    /// Whether it only launches a better-ranked candidate's code differently, and so costs no compile.
    pub is_relaunch: bool,
}

impl<'a, D: Machine> Candidate<'a, D> {
    pub fn new(
        name: impl Into<String>,
        microseconds: f64,
        build: impl Fn(&mut Solution<D>) -> Result<()> + Send + Sync + 'a,
    ) -> Self {
        Self { name: name.into(), microseconds, build: Box::new(build), is_relaunch: false }
    }

    pub fn solve<'d>(&self, problem: &Problem<'d, D>) -> Result<Solution<'d, D>> {
        let mut solution = Solution::empty(problem);
        (self.build)(&mut solution)?;
        Ok(solution)
    }
}
