//! Packs a plan's constant operands once, and lets go of the originals.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Cpu;
use super::crossed::Balanced;
use super::gemm::{Packer, Problem};
use super::memory::{Address, Pages, Workspace};
use super::winograd::Scheme;
use crate::ir::Sizes;
use crate::plan::{Home, Load, Plan, Role, Work};
use crate::{Result, Tensor};

/// A step's right operand, ready for the micro-kernel.
#[derive(Clone)]
pub enum Weights {
    Panels(Arc<Pages>),
    Winograd(Scheme, Arc<Pages>),
    Balanced(Arc<Balanced>),
}

impl Weights {
    pub fn words(&self) -> usize {
        match self {
            Self::Panels(pages) | Self::Winograd(_, pages) => pages.len() / 4,
            Self::Balanced(balanced) => balanced.words(),
        }
    }
}

/// Gives each step's packed right operand, if it has one.
pub fn pack(plan: &mut Plan, cpu: &Cpu) -> Result<Vec<Option<Weights>>> {
    let mut readers = vec![0_usize; plan.buffers.len()];
    plan.steps.iter().flat_map(|step| step.reads()).for_each(|buffer| readers[buffer] += 1);
    // Steps that read one weight in one way, as those of an unrolled recurrence do, share its copy.
    let mut known = FxHashMap::default();
    let mut all = vec![None; plan.steps.len()];
    let sizes = plan.buffers.iter().map(|buffer| match &buffer.home {
        Home::Constant(tensor) => tensor.bytes().len(),
        _ => 0,
    });
    let dominant = (sizes.sum::<usize>() / 8).max(if cpu.is_eager { 1 << 19 } else { 16 << 20 });
    for (step, weights) in plan.steps.iter().zip(&mut all) {
        let Work::Region(region) = &step.work else { continue };
        let Some(problem) = Problem::of(region, cpu.isa) else { continue };
        let Some(right) = problem.right.filter(|right| is_fixed(&problem, right)) else { continue };
        let (id, winograd) = (right.access.buffer, Scheme::choose(&problem, cpu));
        let Home::Constant(original) = &mut plan.buffers[id].home else { continue };
        // Winograd's method goes back to the original weights when it has doubts.
        readers[id] -= usize::from(winograd.is_none());
        let tensor = match readers[id] {
            0 => std::mem::replace(original, Tensor::zeros(original.dtype(), &[0])?),
            _ => original.clone(),
        };
        // Crossing needs the whole original until it ends, which for this one would take too much memory.
        let is_consumed = !tensor.is_shared() && tensor.bytes().len() > dominant;
        let crosses = Balanced::suits(&problem, cpu);
        let key = (id, &right.access.at.offset, problem.right_layout(), winograd, crosses);
        let packed = match known.entry(key) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let packer = Packer::new(cpu.isa, &problem, right, &Sizes::new())?;
                let source = Address(tensor.bytes().as_ptr().cast_mut());
                // SAFETY: `source` is the operand's buffer.
                entry.insert(unsafe {
                    if let Some(scheme) = winograd {
                        Weights::Winograd(scheme, scheme.transform(cpu, &packer, source)?.into())
                    } else if crosses
                        && !is_consumed
                        && let Some(crossed) = Balanced::new(cpu, &problem, packer.clone(), source)?
                    {
                        Weights::Balanced(crossed.into())
                    } else {
                        let mut pages = Pages::new(packer.bytes())?;
                        let packed = Address(pages.as_mut_ptr());
                        match is_consumed {
                            true => packer.consume(&cpu.pool, tensor, packed),
                            false => {
                                packer.pack(&cpu.pool, &mut Workspace::default(), source, packed)
                            }
                        }
                        Weights::Panels(pages.into())
                    }
                })
            }
        };
        *weights = Some(packed.clone());
    }
    Ok(all)
}

/// Whether the right operand is a matrix that is the same at all sizes.
fn is_fixed(problem: &Problem, right: &Load) -> bool {
    let layout = problem.right_layout();
    right.access.at.offset.constant().is_some()
        && layout.iter().any(|(each, _)| each.role == Role::Column)
        && layout.iter().all(|(each, stride)| {
            each.extent.constant().is_some_and(|extent| extent > 0) && stride.constant().is_some()
        })
}
