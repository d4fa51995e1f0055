//! Running reductions and `nonzero`: `kernels/primitives/scan.hip`.

use super::{LINES, THREADS, print};
use crate::DType;
use crate::ir::ReduceKind;
use crate::plan::{BufferId, Strided};
use crate::target::gpu::codegen::{
    Entry, Solution, Source, combiner, literal, power_of_two_factor,
};
use crate::target::kernels::lines::Axis;

const SKELETON: &str = include_str!("../../../../../kernels/primitives/scan.hip");
const ITEMS: usize = 8;
/// Neighbouring threads that read together.
const WARP: usize = 32;

pub fn running(
    solution: &mut Solution,
    input: &Strided,
    output: &Strided,
    kind: ReduceKind,
    axis: usize,
) {
    let dtype = solution.problem.buffers[input.buffer].dtype;
    let axis = Axis::new(&input.shape, axis..axis + 1);
    build(solution, &axis, input.buffer, dtype.arithmetic(), |source, common| {
        let (to, identity) = (source.write(output.buffer), literal(kind.identity(dtype)));
        format!("scan<{}, Shape>({common}, {to}, {identity})", combiner(kind))
    });
}

pub fn nonzero(solution: &mut Solution, flags: &Strided, output: &Strided) {
    let counter = if solution.problem.is_wide { DType::I64 } else { DType::I32 };
    let axis = Axis::new(&flags.shape, 0..flags.shape.len());
    build(solution, &axis, flags.buffer, counter, |source, common| {
        let sizes = output.shape[1..].iter().chain(&flags.shape);
        let sizes: Vec<_> = sizes.map(|size| source.size(size)).collect();
        format!("nonzero<Shape>({common}, {}, {})", source.write(output.buffer), sizes.join(", "))
    });
}

/// `call` completes a call from its first arguments: the axis, the input and the segments' totals.
fn build(
    solution: &mut Solution,
    axis: &Axis,
    input: BufferId,
    total: DType,
    call: impl Fn(&mut Source, &str) -> String,
) {
    let problem = &solution.problem;
    let [lines, length] =
        [&axis.lines(), &axis.length].map(|it| problem.likely(it).max(1.0) as usize);
    let (across, filling) = (axis.inner != 1, problem.device.multiprocessors * 2048);
    let wanted = if across { filling / lines / 2 } else { (filling / lines / 2).max(WARP) };
    let most = if across { THREADS / lines.next_power_of_two().min(WARP) } else { THREADS };
    let parts = wanted.min(length.div_ceil(ITEMS)).clamp(1, most).next_power_of_two();
    // A second launch must save more than a few rounds.
    let segments = Some((filling / (lines * parts)).min(length / (parts * ITEMS)));
    let segments = segments.filter(|&count| count >= 4).unwrap_or(1);
    let widest = if across { 1 } else { ITEMS.min(16 / problem.buffers[input].dtype.size()) };
    let run = power_of_two_factor(&axis.length, widest);

    let totals = solution.scratch(total, axis.lines() * if segments > 1 { segments } else { 0 });
    for only_totals in [true, false].into_iter().filter(|&only| !only || segments > 1) {
        let mut source = Source::new(&solution.problem, &[LINES, SKELETON]);
        source.define_constants(
            "Shape",
            &[
                ("THREADS", &THREADS),
                ("PARTS", &parts),
                ("ITEMS", &ITEMS),
                ("RUN", &run),
                ("ACROSS", &across),
                ("SEGMENTS", &segments),
                ("ONLY_TOTALS", &only_totals),
            ],
        );
        source.read(totals);
        let common = [print(axis, &mut source), source.read(input), source.write(totals)];
        let call = call(&mut source, &common.join(", "));
        let mut entry =
            Entry::new("scan_kernel", call, axis.lines().ceil_div(THREADS / parts), THREADS);
        entry.grid[1] = segments.into();
        solution.kernels.push(source.finish(entry));
    }
}
