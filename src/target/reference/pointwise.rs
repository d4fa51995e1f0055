//! Element-wise operations, a block at a time.

use rayon::prelude::*;

use super::wide::{Wide, widely};
use crate::ir::ScalarOp;
use crate::{DType, Tensor};

/// Few enough elements that their wide copies stay in cache.
const BLOCK: usize = 4096;

pub(super) fn map(op: ScalarOp, operands: &[Tensor], out: &mut Tensor) {
    match (op, operands) {
        (ScalarOp::Bitcast(_), [x]) => out.bytes_mut().copy_from_slice(x.bytes()),
        // Folding widens whole quantised weights, so that loop is compiled apart.
        (ScalarOp::Cast(DType::I32), [x]) if x.dtype() == DType::I8 => {
            let slots = bytemuck::cast_slice_mut::<u8, i32>(out.bytes_mut()).iter_mut();
            slots.zip(x.bytes()).for_each(|(slot, &byte)| *slot = i32::from(byte as i8));
        }
        (ScalarOp::Select, [condition, a, b]) => {
            let size = a.dtype().size();
            let choices = a.bytes().chunks_exact(size).zip(b.bytes().chunks_exact(size));
            let slots = out.bytes_mut().chunks_exact_mut(size).zip(condition.bytes());
            for ((slot, &holds), (a, b)) in slots.zip(choices) {
                slot.copy_from_slice(if holds != 0 { a } else { b });
            }
        }
        _ => widely!(operands[0], compute, op, operands, out),
    }
}

fn compute<W: Wide>(op: ScalarOp, operands: &[Tensor], out: &mut Tensor) {
    let (dtype, result) = (operands[0].dtype(), out.dtype());
    out.bytes_mut().par_chunks_mut(BLOCK * result.size()).enumerate().for_each(|(block, to)| {
        let positions = block * BLOCK..block * BLOCK + to.len() / result.size();
        let mut values = W::read(&operands[0], positions.clone());
        match operands.get(1) {
            None if matches!(op, ScalarOp::Cast(_)) => {}
            None => values.iter_mut().for_each(|a| *a = W::apply(op, dtype, *a, *a)),
            Some(second) => {
                let pairs = values.iter_mut().zip(W::read(second, positions));
                pairs.for_each(|(a, b)| *a = W::apply(op, dtype, *a, b));
            }
        }
        W::write(&values, result, to);
    });
}
