//! Scan, sort and scatter: `kernels/primitives.hip`.

use crate::ir::{Dim, Op, Origins, ReduceKind};
use crate::plan::{BufferId, Primitive, Strided};
use crate::target::gpu::codegen::{
    Candidate, Entry, Solution, Source, combiner, function, literal,
};
use crate::target::kernels::lines::{Axis, copy};
use crate::{DType, Result};

const SKELETON: &str = include_str!("../../../../kernels/primitives.hip");
const THREADS: usize = 256;
/// The longest run that one block sorts.
const SORT_TILE: usize = 2048;

pub fn candidates<'a>(primitive: &'a Primitive) -> Vec<Candidate<'a>> {
    let Primitive { op, inputs, outputs } = primitive;
    let only = match *op {
        Op::Scan { kind, axis } => {
            Candidate::new("scan", 0.0, move |s| scan(s, &inputs[0], &outputs[0], kind, axis))
        }
        Op::Sort { axis, descending } => {
            Candidate::new("sort", 0.0, move |s| sort(s, &inputs[0], outputs, axis, descending))
        }
        Op::Scatter { axis, combine } => {
            Candidate::new("scatter", 0.0, move |s| scatter(s, inputs, &outputs[0], axis, combine))
        }
        _ => return Vec::new(),
    };
    vec![only]
}

impl Axis {
    /// As the device's `Axis`.
    fn print(&self, source: &mut Source) -> String {
        let sizes = [&self.outer, &self.length, &self.inner].map(|size| source.size(size));
        format!("Axis{{{}}}", sizes.join(", "))
    }
}

fn scan(
    solution: &mut Solution,
    input: &Strided,
    output: &Strided,
    kind: ReduceKind,
    axis: usize,
) -> Result<()> {
    let (problem, axis) = (&solution.problem, Axis::new(&input.shape, axis..axis + 1));
    let parts = axis.scanning_threads(problem, THREADS);
    let mut source = Source::new(problem, &[SKELETON]);
    let call = format!(
        "scan<{}, {THREADS}, {parts}>({}, {}, {}, {})",
        combiner(kind),
        axis.print(&mut source),
        source.read(input.buffer),
        source.write(output.buffer),
        literal(kind.identity(problem.buffers[input.buffer].dtype)),
    );
    let kernel = source.finish(Entry::new(
        "scan_kernel",
        call,
        axis.lines().ceil_div(THREADS / parts),
        THREADS,
    ));
    solution.kernels.push(kernel);
    Ok(())
}

/// Sorts each line into records of a key and a position, and gives the buffer of the device's
/// `Sorted`. `key` prints the body of a function of `line` and `position`.
fn sort_records(
    solution: &mut Solution,
    axis: &Axis,
    key: impl FnOnce(&mut Source) -> String,
) -> BufferId {
    let longest = axis.length.bounds().1.min(if solution.problem.is_wide {
        i64::MAX
    } else {
        i32::MAX.into()
    }) as usize;
    let span = longest.clamp(2, SORT_TILE).next_power_of_two();
    let halves = if longest > span { 2 } else { 1 };
    let records = solution.scratch(DType::U64, axis.elements() * (2 * halves));

    let mut source = Source::new(&solution.problem, &[SKELETON]);
    let key = function("u64", "key", "index_t line, index_t position", &key(&mut source));
    source.define(&format!("struct Keys {{\n{key}}};"));
    let tile = span.max(2 * THREADS);
    let call = format!(
        "sort_spans<Keys, {THREADS}, {span}, {tile}>(p, {}, {})",
        axis.print(&mut source),
        source.write(records)
    );
    let blocks = (axis.lines() * axis.length.ceil_div(span)).ceil_div(tile / span);
    solution.kernels.push(source.finish(Entry::new("sort_kernel", call, blocks, THREADS)));

    // With a symbolic length, the merges that it turns out not to need have no blocks.
    for merge in (0..).take_while(|merge| span << merge < longest) {
        let is_needed = (&axis.length - (span << merge)).greatest(0).least(1);
        let mut source = Source::new(&solution.problem, &[SKELETON]);
        source.read(records);
        let call = format!(
            "merge_runs<{SORT_TILE}>({}, {}, {})",
            axis.print(&mut source),
            source.write(records),
            source.argument(merge),
        );
        let blocks = axis.elements().ceil_div(THREADS) * is_needed;
        solution.kernels.push(source.finish(Entry::new("merge_kernel", call, blocks, THREADS)));
    }
    records
}

fn sort(
    solution: &mut Solution,
    input: &Strided,
    outputs: &[Strided],
    axis: usize,
    descending: bool,
) -> Result<()> {
    let axis = Axis::new(&input.shape, axis..axis + 1);
    let records = sort_records(solution, &axis, |source| {
        let (flip, data, axis) =
            (if descending { "~" } else { "" }, source.read(input.buffer), axis.print(source));
        format!("return {flip}sort_key(load_one({data} + {axis}.at(line, position)));")
    });
    let mut source = Source::new(&solution.problem, &[SKELETON]);
    let call = format!(
        "write_sorted<{SORT_TILE}>({}, {}, {}, {}, {})",
        axis.print(&mut source),
        source.read(records),
        source.read(input.buffer),
        source.write(outputs[0].buffer),
        source.write(outputs[1].buffer),
    );
    solution.kernels.push(source.finish(Entry::new(
        "sorted_kernel",
        call,
        axis.elements().ceil_div(THREADS),
        THREADS,
    )));
    Ok(())
}

/// Sorts the updates by their places, which lets one thread apply all those of a place in order.
fn scatter(
    solution: &mut Solution,
    inputs: &[Strided],
    output: &Strided,
    axis: usize,
    combine: Option<ReduceKind>,
) -> Result<()> {
    let (data, updates, indices) = (&inputs[0], &inputs[1], &inputs[2..]);
    let places = Axis::new(&data.shape, axis..axis + indices.len());
    let order = Axis { outer: Dim::ONE, length: Dim::product(&indices[0].shape), inner: Dim::ONE };
    solution.run(copy(data, output, solution.problem.buffers[data.buffer].dtype))?;
    if order.length == 0 {
        return Ok(());
    }
    let records = sort_records(solution, &order, |source| {
        let mut body = String::from("index_t key = 0, place;\n");
        for (index, bound) in indices.iter().zip(&data.shape[axis..]) {
            let (index, bound, fault) =
                (source.read(index.buffer), source.size(bound), source.fault(&Origins::default()));
            body += &format!(
                "if (!resolve({index}[position], {bound}, place, {fault})) return NOWHERE;\n"
            );
            body += &format!("key = key * {bound} + place;\n");
        }
        body + "return key;"
    });
    let mut source = Source::new(&solution.problem, &[SKELETON]);
    let call = format!(
        "scatter<{}, {SORT_TILE}>({}, {}, {}, {}, {})",
        combine.map_or("Replace", combiner),
        places.print(&mut source),
        order.print(&mut source),
        source.read(records),
        source.read(updates.buffer),
        source.write(output.buffer),
    );
    let blocks = (places.lines() * &order.length).ceil_div(THREADS);
    solution.kernels.push(source.finish(Entry::new("scatter_kernel", call, blocks, THREADS)));
    Ok(())
}
