//! Scatters: `kernels/primitives/scatter.hip`.

use super::sort::{self, Order};
use super::{LINES, THREADS, print};
use crate::ir::{Dim, Op, Origins, ReduceKind};
use crate::plan::{BufferId, Primitive};
use crate::target::gpu::codegen::{
    Entry, Problem, Solution, Source, combiner, function, power_of_two_factor,
};
use crate::target::kernels::lines::{Scattering, copy};
use crate::{DType, Result};

const SKELETON: &str = include_str!("../../../../../kernels/primitives/scatter.hip");
const FILES: &[&str] = &[LINES, sort::SKELETON, SKELETON];
/// The most shared memory that a line may take.
const LINE_BYTES: usize = 32 * 1024;
/// One block would take too long over more updates.
const LINE_UPDATES: i64 = 8192;

pub fn build(
    solution: &mut Solution,
    primitive: &Primitive,
    combine: Option<ReduceKind>,
) -> Result<()> {
    let (data, output) = (&primitive.inputs[0], &primitive.outputs[0]);
    if let Some(places) = short_lines(&solution.problem, primitive) {
        by_lines(solution, primitive, places, combine);
        return Ok(());
    }
    let (scattering, dtype) =
        (Scattering::new(primitive), solution.problem.buffers[data.buffer].dtype);
    solution.run(copy(data, output, dtype))?;
    let Scattering { places, count, .. } = &scattering;
    if *count == 0 {
        return Ok(());
    }
    let lanes = power_of_two_factor(&places.inner, 16 / dtype.size());
    let (function, order) = match combine {
        None => (format!("scatter_claimed<Places, {lanes}>(p, "), claim(solution, &scattering)),
        Some(kind) => {
            let order = Order {
                lines: Dim::ONE,
                length: count.clone(),
                count: count.clone(),
                has_wide_keys: solution.problem.is_wide,
                key: &|source| place_of_position(source, &scattering),
            };
            (format!("scatter_sorted<{}, {lanes}>(", combiner(kind)), order.records(solution))
        }
    };
    let mut source = start(&solution.problem, &scattering);
    let call = format!(
        "{function}{}, {}, {}, {}, {})",
        print(places, &mut source),
        source.size(count),
        source.read(order),
        source.read(primitive.inputs[1].buffer),
        source.write(output.buffer),
    );
    let blocks = (places.lines() * count).ceil_div(THREADS * lanes);
    solution.kernels.push(source.finish(Entry::new("scatter_kernel", call, blocks, THREADS)));
    Ok(())
}

/// The length of the data's lines, if each has updates of its own and suits one block.
fn short_lines(problem: &Problem, Primitive { op, inputs, .. }: &Primitive) -> Option<usize> {
    let places = usize::try_from(inputs[0].shape.last()?.constant()?).ok()?;
    let bytes = places * (4 + problem.buffers[inputs[0].buffer].dtype.arithmetic().size());
    let fits =
        (1..=LINE_BYTES).contains(&bytes) && inputs[1].shape.last()?.bounds().1 <= LINE_UPDATES;
    (matches!(op, Op::ScatterAlong { .. }) && fits).then_some(places)
}

fn by_lines(
    solution: &mut Solution,
    primitive: &Primitive,
    places: usize,
    combine: Option<ReduceKind>,
) {
    let Primitive { inputs, outputs, .. } = primitive;
    let (count, lines) = inputs[1].shape.split_last().expect("the updates have an axis");
    let threads = (places / 2).clamp(32, THREADS).next_power_of_two();
    let mut source = Source::new(&solution.problem, FILES);
    let tensors: Vec<_> = inputs.iter().map(|input| source.read(input.buffer)).collect();
    let call = format!(
        "scatter_line<{}, {threads}, {places}>({}, {}, {}, {})",
        combine.map_or("Replace", combiner),
        source.size(count),
        tensors.join(", "),
        source.write(outputs[0].buffer),
        source.fault(&Origins::default()),
    );
    let entry = Entry::new("scatter_kernel", call, Dim::product(lines), threads);
    solution.kernels.push(source.finish(entry));
}

/// Gives a buffer with the last update of each place that has one.
fn claim(solution: &mut Solution, scattering: &Scattering) -> BufferId {
    let dtype = if solution.problem.is_wide { DType::U64 } else { DType::U32 };
    let (claims, count) =
        (solution.scratch(dtype, scattering.places.length.clone()), &scattering.count);
    let fits_a_block = count.bounds().1 <= THREADS as i64;
    let stages: &[_] = if fits_a_block { &["true, true"] } else { &["true, false", "false, true"] };
    for stage in stages {
        let mut source = start(&solution.problem, scattering);
        source.read(claims);
        let call = format!(
            "claim_places<Places, {stage}>(p, {}, {})",
            source.size(count),
            source.write(claims)
        );
        let entry = Entry::new("claim_kernel", call, count.ceil_div(THREADS), THREADS);
        solution.kernels.push(source.finish(entry));
    }
    claims
}

fn start<'p>(problem: &'p Problem, scattering: &Scattering) -> Source<'p> {
    let mut source = Source::new(problem, FILES);
    let of =
        function("uindex_t", "of", "index_t position", &place_of_position(&mut source, scattering));
    source.define(&format!("struct Places {{\n{of}}};"));
    source
}

/// The body of a function that gives the place of the update at `position`, or all bits set.
fn place_of_position(source: &mut Source, scattering: &Scattering) -> String {
    let mut body = format!(
        "index_t place = position / {}, step;\n",
        source.size(&scattering.group.greatest(1))
    );
    for (index, bound) in &scattering.indices {
        let (index, bound, fault) =
            (source.read(*index), source.size(bound), source.fault(&Origins::default()));
        body += &format!(
            "if (!resolve({index}[position], {bound}, step, {fault})) return ~uindex_t(0);\n"
        );
        body += &format!("place = place * {bound} + step;\n");
    }
    body + "return place;"
}
