//! The primitives that do not fuse: `kernels/primitives/`.

mod scan;
mod scatter;
mod sort;
mod suppress;

use crate::Error;
use crate::ir::Op;
use crate::plan::Primitive;
use crate::target::gpu::codegen::{Candidate, Solution, Source};
use crate::target::kernels::lines::{Axis, family};

const LINES: &str = include_str!("../../../../../kernels/primitives/lines.hip");
const THREADS: usize = 256;

pub fn candidates<'a>(primitive: &'a Primitive) -> Vec<Candidate<'a>> {
    let Primitive { op, inputs, outputs } = primitive;
    let (input, output) = (&inputs[0], &outputs[0]);
    let build = move |solution: &mut Solution| {
        match *op {
            Op::Scan { kind, axis } => scan::running(solution, input, output, kind, axis),
            Op::NonZero { .. } => scan::nonzero(solution, input, output),
            Op::Sort { axis, descending, .. } => {
                sort::top(solution, input, outputs, axis, descending)
            }
            Op::Scatter { combine, .. } | Op::ScatterAlong { combine } => {
                scatter::build(solution, primitive, combine)?
            }
            Op::Suppress { .. } => suppress::build(solution, inputs, output),
            _ => return Err(Error::internal(format!("the GPU cannot run `{op}`"))),
        }
        Ok(())
    };
    vec![Candidate::new(family(op), 0.0, build)]
}

/// As the device's `Axis`.
fn print(axis: &Axis, source: &mut Source) -> String {
    let sizes = [&axis.outer, &axis.length, &axis.inner].map(|size| source.size(size));
    format!("Axis{{{}}}", sizes.join(", "))
}
