//! One caller's arena, and the plan's kernels at the sizes of its latest run.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use super::Program;
use super::bands::{Bands, Chain};
use super::binder::Binder;
use super::memory::{Address, Frame, LINE, Pages, Workspace};
use super::step::Kernel;
use super::tile::lookups_in;
use crate::ir::Sizes;
use crate::plan::{Arena, Home, Step, Work};
use crate::target::{Argument, Runner, StepTime, index_error};
use crate::{Error, Result};

/// What holds for as long as the sizes stay the same.
struct Binding {
    sizes: Sizes,
    elements: Vec<usize>,
    arena: Arena,
    kernels: Vec<Kernel>,
}

pub struct CpuRunner {
    program: Arc<Program>,
    binding: Option<Binding>,
    /// The intermediates, then the scratch that a step's tasks share.
    memory: Pages,
    addresses: Vec<Address>,
    workspace: Workspace,
}

impl CpuRunner {
    pub fn new(program: Arc<Program>) -> Result<Self> {
        let (memory, workspace) = (Pages::new(0)?, Workspace::default());
        Ok(Self { program, binding: None, memory, addresses: Vec::new(), workspace })
    }

    fn bind(&mut self, sizes: &Sizes) -> Result<Binding> {
        let Program { plan, weights, cpu, .. } = &*self.program;
        let elements = plan.buffers.iter().map(|buffer| buffer.elements.evaluate_extent(sizes));
        let elements = elements.collect::<Result<Vec<_>>>()?;
        let (isa, threads, is_eager) = (cpu.isa, cpu.pool.threads(), cpu.is_eager);
        let binder =
            Binder { plan, sizes, elements: &elements, passed: &[], isa, threads, is_eager };
        let chains = Chain::find(weights, &binder)?;
        let arena = lay_out(&chains, &binder)?;
        // Sizes that no memory could hold are refused before any table is built for them.
        reserve(&mut self.memory, arena.bytes)?;
        let bind = |steps: Range<usize>, binder: &Binder| {
            let kernels =
                steps.map(|at| (&plan.steps[at], weights[at].clone())).map(|(step, weights)| {
                    Kernel::bind(step, weights, binder)
                        .map_err(|error| error.at_nodes(&step.origins))
                });
            kernels.collect::<Result<Vec<_>>>()
        };
        let mut kernels = Vec::new();
        for chain in chains {
            kernels.extend(bind(kernels.len()..chain.steps.start, &binder)?);
            let passed = Vec::from_iter(chain.passed());
            let layers =
                bind(chain.steps.clone(), &Binder { passed: &passed, threads: 1, ..binder })?;
            kernels.resize_with(chain.steps.end - 1, || Kernel::Nothing);
            kernels.push(Kernel::Bands(Bands::new(chain, layers, &binder)));
        }
        kernels.extend(bind(kernels.len()..plan.steps.len(), &binder)?);
        let shared = kernels.iter().map(Kernel::shared_bytes).max().unwrap_or(0);
        reserve(&mut self.memory, arena.bytes.saturating_add(shared))?;
        Ok(Binding { sizes: sizes.clone(), elements, arena, kernels })
    }

    /// Runs every step. `marks` gets the time before the first, and after each.
    fn run(
        &mut self,
        sizes: &Sizes,
        inputs: &[Argument],
        outputs: &mut [Argument],
        mut marks: Option<&mut Vec<Instant>>,
    ) -> Result<()> {
        let binding = match self.binding.take() {
            Some(binding) if binding.sizes == *sizes => binding,
            _ => self.bind(sizes)?,
        };
        let Binding { elements, arena, kernels, .. } = self.binding.insert(binding);
        let Program { plan, cpu, .. } = &*self.program;
        let memory = self.memory.as_mut_ptr::<u8>();
        self.addresses.clear();
        for (id, buffer) in plan.buffers.iter().enumerate() {
            let checked =
                |start: *mut u8, bytes: usize| match bytes == elements[id] * buffer.dtype.size() {
                    true => Ok(start),
                    false => Err(Error::internal(format!("buffer b{id} has the wrong size"))),
                };
            self.addresses.push(Address(match &buffer.home {
                Home::Arena => memory.wrapping_add(arena.offsets[id]),
                Home::Constant(tensor) => tensor.bytes().as_ptr().cast_mut(),
                Home::Input(position) => {
                    let bytes = inputs[*position].as_host()?.bytes();
                    checked(bytes.as_ptr().cast_mut(), bytes.len())?
                }
                Home::Output(position) => {
                    let bytes = outputs[*position].as_host_mut()?.bytes_mut();
                    checked(bytes.as_mut_ptr(), bytes.len())?
                }
            }));
        }
        let mut frame = Frame {
            isa: cpu.isa,
            pool: &cpu.pool,
            buffers: &self.addresses,
            shared: Address(memory.wrapping_add(arena.bytes)),
            failed_lookup: AtomicUsize::new(usize::MAX),
            has_doubts: &AtomicBool::new(false),
            is_plain: false,
            is_timed: marks.is_some(),
        };
        let mut observe = || marks.iter_mut().for_each(|marks| marks.push(Instant::now()));
        observe();
        for (kernel, step) in kernels.iter().zip(&plan.steps) {
            crate::interrupt::check()?;
            loop {
                // SAFETY: the buffers have the sizes that the kernels were bound for. The arena and the
                // outputs are borrowed exclusively, and a plan writes nothing else.
                unsafe { kernel.run(&frame, &mut self.workspace) }
                    .map_err(|error| error.at_nodes(&step.origins))?;
                frame.is_plain = frame.has_doubts.load(Relaxed);
                if !frame.is_plain {
                    break;
                }
                tracing::debug!("{} is done again plainly", step.name());
                frame.has_doubts.store(false, Relaxed);
                *frame.failed_lookup.get_mut() = usize::MAX;
            }
            check_lookups(step, *frame.failed_lookup.get_mut())?;
            observe();
        }
        Ok(())
    }
}

/// The steps of a chain run at the same time, and what passes between them takes no room.
fn lay_out(chains: &[Chain], Binder { plan, elements, .. }: &Binder) -> Result<Arena> {
    let lengths = plan.buffers.iter().zip(*elements).map(|(buffer, count)| match buffer.home {
        Home::Arena => count.saturating_mul(buffer.dtype.size()),
        _ => 0,
    });
    let mut lengths = Vec::from_iter(lengths);
    let mut touched =
        Vec::from_iter(plan.steps.iter().map(|step| [step.reads(), step.writes()].concat()));
    for chain in chains {
        chain.passed().for_each(|buffer| lengths[buffer] = 0);
        let all = touched[chain.steps.clone()].concat();
        touched[chain.steps.clone()].fill(all);
    }
    Arena::from_uses(&lengths, &touched, LINE)
}

/// Grows by at least half, so that sizes which creep up, as in decoding, seldom move the arena.
fn reserve(memory: &mut Pages, bytes: usize) -> Result<()> {
    if memory.len() < bytes {
        *memory = Pages::new(bytes.max(memory.len() / 2 * 3))?;
    }
    Ok(())
}

fn check_lookups(step: &Step, failed: usize) -> Result<()> {
    match &step.work {
        Work::Region(region) if failed != usize::MAX => {
            let lookup = region.body.iter().flat_map(lookups_in).nth(failed);
            Err(index_error(lookup.map_or(&step.origins, |lookup| &lookup.origins)))
        }
        _ => Ok(()),
    }
}

impl Runner for CpuRunner {
    fn enqueue(
        &mut self,
        sizes: &Sizes,
        inputs: &[Argument],
        outputs: &mut [Argument],
    ) -> Result<()> {
        self.run(sizes, inputs, outputs, None)
    }

    fn time_steps(
        &mut self,
        sizes: &Sizes,
        inputs: &[Argument],
        outputs: &mut [Argument],
    ) -> Result<Vec<StepTime>> {
        let mut marks = Vec::with_capacity(self.program.plan.steps.len() + 1);
        self.run(sizes, inputs, outputs, Some(&mut marks))?;
        for (position, kernel) in self.binding.iter().flat_map(|it| &it.kernels).enumerate() {
            let Kernel::Bands(bands) = kernel else { continue };
            let shares = bands.shares_of(marks[position + 1] - marks[position]);
            for (end, share) in (0..=position + 1).rev().zip(shares[1..].iter().rev()) {
                marks[end - 1] = marks[end] - *share;
            }
        }
        Ok(marks
            .windows(2)
            .map(|pair| StepTime { start: pair[0] - marks[0], duration: pair[1] - pair[0] })
            .collect())
    }
}
