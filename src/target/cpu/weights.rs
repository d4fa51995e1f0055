//! Packs a plan's constant operands once, and lets go of the originals.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Cpu;
use super::gemm::Packer;
use super::memory::{Address, Pages, Workspace};
use super::step::float_product;
use crate::ir::Sizes;
use crate::plan::{Home, Load, Plan, Region, Role, Work};
use crate::{Result, Tensor};

/// Gives each step's packed right operand, if it has one.
pub fn pack(plan: &mut Plan, cpu: &Cpu) -> Result<Vec<Option<Arc<Pages>>>> {
    let mut readers = vec![0_usize; plan.buffers.len()];
    plan.steps.iter().flat_map(|step| step.reads()).for_each(|buffer| readers[buffer] += 1);
    // Steps that read one weight in one way, as those of an unrolled recurrence do, share its copy.
    let mut known: FxHashMap<_, Arc<Pages>> = FxHashMap::default();
    let mut packed = vec![None; plan.steps.len()];
    for (step, packed) in plan.steps.iter().zip(&mut packed) {
        let Work::Region(region) = &step.work else { continue };
        let Some(right) = fixed_right_operand(region) else { continue };
        let buffer = &mut plan.buffers[right.access.buffer];
        let Home::Constant(tensor) = &buffer.home else { continue };
        let loops = region
            .loops
            .iter()
            .zip(&right.access.at.strides)
            .filter(|(each, _)| each.role != Role::Row);
        let key = (right.access.buffer, &right.access.at.offset, loops.collect::<Vec<_>>());
        if !known.contains_key(&key) {
            let packer = Packer::new(cpu.isa, &region.loops, right, &Sizes::new())?;
            let mut pages = Pages::new(packer.bytes())?;
            let (from, to) =
                (Address(tensor.bytes().as_ptr().cast_mut()), Address(pages.as_mut_ptr()));
            // SAFETY: `from` is the operand's buffer, and `to` was made for it.
            unsafe { packer.pack(&cpu.pool, &mut Workspace::default(), from, to) };
            known.insert(key.clone(), Arc::new(pages));
        }
        *packed = known.get(&key).cloned();
        readers[right.access.buffer] -= 1;
        if readers[right.access.buffer] == 0 {
            buffer.home = Home::Constant(Tensor::zeros(buffer.dtype, &[0])?);
        }
    }
    Ok(packed)
}

/// The right operand of a matrix product, if it is the same at all sizes.
fn fixed_right_operand(region: &Region) -> Option<&Load> {
    let right = &region.contraction.as_ref()?.right;
    let mut loops = region
        .loops
        .iter()
        .zip(&right.access.at.strides)
        .filter(|(each, _)| each.role != Role::Row);
    let is_fixed = right.access.at.offset.constant().is_some()
        && loops.all(|(each, stride)| {
            each.extent.constant().is_some_and(|extent| extent > 0) && stride.constant().is_some()
        });
    let has_columns = !region.loops_of(Role::Column).is_empty();
    (is_fixed && has_columns && float_product(region).is_some()).then_some(right)
}
