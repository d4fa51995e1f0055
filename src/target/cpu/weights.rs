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
    for (step, weights) in plan.steps.iter().zip(&mut all) {
        let Work::Region(region) = &step.work else { continue };
        let Some(problem) = Problem::of(region, cpu.isa) else { continue };
        let Some(right) = problem.right.filter(|right| is_fixed(&problem, right)) else { continue };
        let (id, winograd) = (right.access.buffer, Scheme::choose(&problem, cpu));
        let buffer = &mut plan.buffers[id];
        let Home::Constant(tensor) = &buffer.home else { continue };
        let crosses = Balanced::suits(&problem, cpu.isa);
        let key = (id, &right.access.at.offset, problem.right_layout(), winograd, crosses);
        let packed = match known.entry(key) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let packer = Packer::new(cpu.isa, &problem, right, &Sizes::new())?;
                entry.insert(pack_one(tensor, &packer, winograd, crosses, cpu)?)
            }
        };
        *weights = Some(packed.clone());
        // Winograd's method goes back to the original weights when a result is not finite.
        readers[id] -= usize::from(winograd.is_none());
        if readers[id] == 0 {
            buffer.home = Home::Constant(Tensor::zeros(buffer.dtype, &[0])?);
        }
    }
    Ok(all)
}

fn pack_one(
    tensor: &Tensor,
    packer: &Packer,
    winograd: Option<Scheme>,
    crosses: bool,
    cpu: &Cpu,
) -> Result<Weights> {
    let source = Address(tensor.bytes().as_ptr().cast_mut());
    if let Some(scheme) = winograd {
        // SAFETY: `source` is the operand's buffer.
        return Ok(Weights::Winograd(
            scheme,
            unsafe { scheme.transform(cpu, packer, source) }?.into(),
        ));
    }
    // SAFETY: as above.
    if crosses && let Some(balanced) = unsafe { Balanced::new(cpu, packer.clone(), source) }? {
        return Ok(Weights::Balanced(balanced.into()));
    }
    let mut pages = Pages::new(packer.bytes())?;
    // SAFETY: `source` is the operand's buffer, and the pages were made for it.
    unsafe {
        packer.pack(&cpu.pool, &mut Workspace::default(), source, Address(pages.as_mut_ptr()))
    };
    Ok(Weights::Panels(pages.into()))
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
