//! The primitives that do not fuse: `kernels/wgsl/primitives.wgsl`.

use super::{Candidate, Problem, Solution};
use crate::ir::{Dim, Op, Origins, ReduceKind, ScalarOp};
use crate::plan::{BufferId, Primitive, Strided};
use crate::target::kernels::Machine;
use crate::target::kernels::lines::{Axis, Scattering, copy, family};
use crate::target::kernels::{PrintSizes, stored_type};
use crate::target::wgpu::wgsl::{Source, apply, decode, encode, literal, value_type};
use crate::{DType, Error, Result};

const SKELETON: &str = include_str!("../../../../kernels/wgsl/primitives.wgsl");
const THREADS: usize = 128;
/// The length of the runs that a sort starts from.
const SPAN: usize = 64;

pub fn candidate(primitive: &Primitive) -> Option<Candidate<'_>> {
    let Primitive { op, inputs, outputs } = primitive;
    let along = |axis: usize| Axis::new(&inputs[0].shape, axis..axis + 1);
    let build = move |solution: &mut Solution| match *op {
        Op::Scan { kind, axis } => {
            scan(solution, &along(axis), [inputs[0].buffer, outputs[0].buffer], kind)
        }
        Op::NonZero { .. } => nonzero(solution, &inputs[0], &outputs[0]),
        Op::Sort { axis, descending, ref count } => {
            sort(solution, &along(axis), count, inputs[0].buffer, outputs, descending)
        }
        Op::Scatter { combine, .. } | Op::ScatterAlong { combine } => {
            scatter(solution, primitive, combine)
        }
        Op::Suppress { .. } => suppress(solution, inputs, &outputs[0]),
        _ => Err(Error::internal(format!("wgpu cannot run `{op}`"))),
    };
    Some(Candidate::new(family(op), 0.0, build))
}

fn start<'a>(problem: &'a Problem, axis: &Axis) -> Source<'a> {
    let mut source = Source::new(problem, &[SKELETON]);
    source.define_sizes(&[
        ("outer", &axis.outer),
        ("line_length", &axis.length),
        ("inner", &axis.inner),
    ]);
    source.define_constants(&[("SPAN", SPAN)]);
    source
}

/// Defines `load_{name}(at)`.
fn define_load(source: &mut Source, name: &str, buffer: BufferId) {
    let dtype = source.problem.buffers[buffer].dtype;
    let value = decode(dtype, &format!("{}(at)", source.reader(buffer, 1)));
    source
        .define(&format!("fn load_{name}(at: i32) -> {} {{ return {value}; }}", value_type(dtype)));
}

/// Defines `store_{name}(at, value)`.
fn define_store(source: &mut Source, name: &str, buffer: BufferId) {
    let (dtype, write) = (source.problem.buffers[buffer].dtype, source.writer(buffer, 1));
    let (ty, bits) = (value_type(dtype), encode(dtype, "value"));
    source.define(&format!("fn store_{name}(at: i32, value: {ty}) {{ {write}(at, {bits}); }}"));
}

/// Defines `Value`, `load_data`, `store_result` and `combine`, which without a kind replaces.
fn define_values(source: &mut Source, [data, result]: [BufferId; 2], kind: Option<ReduceKind>) {
    let dtype = source.problem.buffers[data].dtype;
    define_load(source, "data", data);
    define_store(source, "result", result);
    let combined =
        kind.map_or("b".into(), |kind| apply(kind.combiner(), dtype, &["a".into(), "b".into()]));
    source.define(&format!(
        "alias Value = {};\nfn combine(a: Value, b: Value) -> Value {{ return {combined}; }}",
        value_type(dtype)
    ));
}

/// How many threads of a block scan each line. A line is split if it is contiguous, or if lines are
/// too few to fill the device.
fn scanning_threads(problem: &Problem, axis: &Axis) -> usize {
    let spare =
        (problem.device.multiprocessors() * 1024) as f64 / problem.likely(&axis.lines()).max(1.0);
    let wanted = if axis.inner == 1 { spare.max(32.0) } else { spare };
    (wanted.min(problem.likely(&axis.length) / 4.0) as usize).clamp(1, THREADS).next_power_of_two()
}

fn scan(
    solution: &mut Solution,
    axis: &Axis,
    buffers: [BufferId; 2],
    kind: ReduceKind,
) -> Result<()> {
    let problem = &solution.problem;
    let parts = scanning_threads(problem, axis);
    let mut source = start(problem, axis);
    source.has_long_loops();
    source.define_constants(&[("PARTS", parts)]);
    define_values(&mut source, buffers, Some(kind));
    let identity = literal(kind.identity(problem.buffers[buffers[0]].dtype));
    source.define(&format!("fn identity() -> Value {{ return {identity}; }}"));
    let kernel = source.finish("scan", "scan", axis.lines().ceil_div(THREADS / parts), THREADS)?;
    solution.kernels.push(kernel);
    Ok(())
}

/// Counts the true elements of each span, scans the counts, and has each span write its own.
fn nonzero(solution: &mut Solution, flags: &Strided, output: &Strided) -> Result<()> {
    let axis = Axis::new(&flags.shape, 0..flags.shape.len());
    let spans = Axis::new(&[axis.length.ceil_div(SPAN)], 0..1);
    let [counts, ends] = [(); 2].map(|()| solution.scratch(DType::I32, spans.length.clone()));
    let blocks = spans.length.ceil_div(THREADS);
    let mut source = start(&solution.problem, &axis);
    define_load(&mut source, "flag", flags.buffer);
    define_store(&mut source, "count", counts);
    solution.kernels.push(source.finish("count", "count_flags", blocks.clone(), THREADS)?);
    scan(solution, &spans, [counts, ends], ReduceKind::Sum)?;

    let mut source = start(&solution.problem, &axis);
    source.define_sizes(&[("count", &output.shape[1])]);
    define_load(&mut source, "flag", flags.buffer);
    define_load(&mut source, "end", ends);
    define_store(&mut source, "position", output.buffer);
    let mut body = String::new();
    for (row, (extent, stride)) in flags.shape.iter().zip(&flags.strides).enumerate() {
        let coordinate =
            format!("remainder(quotient(at, {}), {})", source.size(stride), source.size(extent));
        body += &format!("store_position({row} * count() + rank, widen_i32({coordinate}));\n");
    }
    source.define(&format!("fn store_coordinates(rank: i32, at: i32) {{\n{body}}}"));
    solution.kernels.push(source.finish("nonzero", "list_flags", blocks, THREADS)?);
    Ok(())
}

/// Gives a buffer with the positions of each line of `keys` in order.
fn order(
    solution: &mut Solution,
    axis: &Axis,
    keys: BufferId,
    descending: bool,
) -> Result<BufferId> {
    let longest = axis.length.bounds().1.min(i32::MAX.into()) as usize;
    let order = solution.scratch(DType::I32, axis.elements() * if longest > SPAN { 2 } else { 1 });
    let (problem, blocks) = (&solution.problem, axis.elements().ceil_div(THREADS));
    let begin = || {
        let (mut source, dtype) = (start(problem, axis), problem.buffers[keys].dtype.arithmetic());
        define_load(&mut source, "key", keys);
        define_store(&mut source, "order", order);
        source.define(&format!(
            "alias Key = {};\nfn is_earlier(a: Key, b: Key) -> bool {{ return precedes_{}({}); }}",
            value_type(dtype),
            stored_type(dtype),
            if descending { "b, a" } else { "a, b" },
        ));
        source
    };
    solution.kernels.push(begin().finish("sort", "sort_spans", blocks.clone(), THREADS)?);
    // With a symbolic length, the merges that it turns out not to need have no blocks.
    let mut source = begin();
    define_load(&mut source, "order", order);
    for merge in (0..).take_while(|merge| SPAN << merge < longest) {
        let mut source = source.clone();
        let merges = source.argument(merge);
        source.define(&format!("fn merges() -> i32 {{ return {merges}; }}"));
        let is_needed = (&axis.length - (SPAN << merge)).greatest(0).least(1);
        solution.kernels.push(source.finish(
            "merge",
            "merge_runs",
            &blocks * is_needed,
            THREADS,
        )?);
    }
    Ok(order)
}

fn sort(
    solution: &mut Solution,
    axis: &Axis,
    count: &Dim,
    input: BufferId,
    outputs: &[Strided],
    descending: bool,
) -> Result<()> {
    let order = order(solution, axis, input, descending)?;
    let mut source = start(&solution.problem, axis);
    source.define_sizes(&[("count", count)]);
    define_values(&mut source, [input, outputs[0].buffer], None);
    define_load(&mut source, "order", order);
    define_store(&mut source, "position", outputs[1].buffer);
    let kernel = source.finish(
        "sorted",
        "write_sorted",
        (axis.lines() * count).ceil_div(THREADS),
        THREADS,
    )?;
    solution.kernels.push(kernel);
    Ok(())
}

fn suppress(solution: &mut Solution, inputs: &[Strided], picks: &Strided) -> Result<()> {
    let axis = Axis::new(&inputs[1].shape, 2..3);
    let order = order(solution, &axis, inputs[1].buffer, false)?;
    let mut source = start(&solution.problem, &axis);
    source.has_long_loops();
    source.define_sizes(&[("classes", &picks.shape[1]), ("count", &picks.shape[2])]);
    for (name, input) in ["corner", "rank", "limit"].into_iter().zip(inputs) {
        define_load(&mut source, name, input.buffer);
    }
    define_load(&mut source, "order", order);
    define_load(&mut source, "position", picks.buffer);
    define_store(&mut source, "position", picks.buffer);
    solution.kernels.push(source.finish("suppress", "suppress", axis.lines(), THREADS)?);
    Ok(())
}

/// Sorts the updates by their places, which lets one thread apply all those of a place in order.
fn scatter(
    solution: &mut Solution,
    primitive: &Primitive,
    combine: Option<ReduceKind>,
) -> Result<()> {
    let (data, updates, output) =
        (&primitive.inputs[0], &primitive.inputs[1], &primitive.outputs[0]);
    let scattering = Scattering::new(primitive);
    let list = Axis::new(std::slice::from_ref(&scattering.count), 0..1);
    solution.run(copy(data, output, solution.problem.buffers[data.buffer].dtype))?;
    if list.length == 0 {
        return Ok(());
    }
    let places = find_places(solution, &list, &scattering)?;
    let order = order(solution, &list, places, false)?;

    let axis = scattering.places;
    let mut source = start(&solution.problem, &axis);
    source.has_long_loops();
    source.define_sizes(&[("updates", &list.length)]);
    define_values(&mut source, [data.buffer, output.buffer], combine);
    for (name, buffer) in [("update", updates.buffer), ("order", order), ("place", places)] {
        define_load(&mut source, name, buffer);
    }
    let blocks = (axis.lines() * &list.length).ceil_div(THREADS);
    let kernel = source.finish("scatter", "scatter", blocks, THREADS)?;
    solution.kernels.push(kernel);
    Ok(())
}

/// Gives a buffer with each update's place among the indexed axes, or -1 if it has none.
fn find_places(solution: &mut Solution, list: &Axis, scattering: &Scattering) -> Result<BufferId> {
    let places = solution.scratch(DType::I32, list.length.clone());
    let mut source = start(&solution.problem, list);
    define_store(&mut source, "place", places);
    let (mut body, code) = (String::new(), source.fault(&Origins::default()));
    for (number, (index, bound)) in scattering.indices.iter().enumerate() {
        define_load(&mut source, &format!("index{number}"), *index);
        let (dtype, bound) = (source.problem.buffers[*index].dtype, source.size(bound));
        let index = apply(ScalarOp::Cast(DType::I64), dtype, &[format!("load_index{number}(at)")]);
        body += &format!("place = refine(place, {index}, {bound}, {code});\n");
    }
    let group = source.size(&scattering.group.greatest(1));
    source.define(&format!(
        "fn place_of(at: i32) -> i32 {{\nvar place = quotient(at, {group});\n{body}return place;\n}}"
    ));
    let kernel = source.finish("places", "find_places", list.length.ceil_div(THREADS), THREADS)?;
    solution.kernels.push(kernel);
    Ok(places)
}
