//! Packs a plan's constant operands once, and lets go of the originals.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Cpu;
use super::gemm::{Packer, Problem};
use super::memory::{Address, Pages, Workspace};
use super::winograd::Scheme;
use crate::ir::Sizes;
use crate::plan::{Home, Load, Plan, Role, Work};
use crate::{Result, Tensor};

/// A step's right operand, ready for the micro-kernel.
#[derive(Clone)]
pub struct Weights {
    pub packed: Arc<Pages>,
    /// The transform that they have been through, if any.
    pub winograd: Option<Scheme>,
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
        let (id, winograd) = (right.access.buffer, Scheme::choose(&problem));
        let buffer = &mut plan.buffers[id];
        let Home::Constant(tensor) = &buffer.home else { continue };
        let packed =
            match known.entry((id, &right.access.at.offset, problem.right_layout(), winograd)) {
                Entry::Occupied(entry) => Arc::clone(entry.get()),
                Entry::Vacant(entry) => {
                    let packer = Packer::new(cpu.isa, &problem, right, &Sizes::new())?;
                    entry.insert(Arc::new(pack_one(tensor, &packer, winograd, cpu)?)).clone()
                }
            };
        *weights = Some(Weights { packed, winograd });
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
    cpu: &Cpu,
) -> Result<Pages> {
    let source = Address(tensor.bytes().as_ptr().cast_mut());
    if let Some(scheme) = winograd {
        // SAFETY: `source` is the operand's buffer.
        return unsafe { scheme.transform(cpu, packer, source) };
    }
    let mut pages = Pages::new(packer.bytes())?;
    // SAFETY: `source` is the operand's buffer, and the pages were made for it.
    unsafe {
        packer.pack(&cpu.pool, &mut Workspace::default(), source, Address(pages.as_mut_ptr()))
    };
    Ok(pages)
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
