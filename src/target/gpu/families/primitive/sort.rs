//! Sorts and top-k: `kernels/primitives/sort.hip`.

use super::{LINES, THREADS, print};
use crate::DType;
use crate::ir::Dim;
use crate::plan::{BufferId, Strided};
use crate::target::gpu::codegen::{Entry, Problem, Solution, Source, function};
use crate::target::kernels::lines::Axis;

pub const SKELETON: &str = include_str!("../../../../../kernels/primitives/sort.hip");
/// The longest run that one block sorts.
const LONGEST_SPAN: usize = 2048;
const ITEMS: usize = 4;

/// Prints a part of the device's `Order`.
type Print<'a> = &'a dyn Fn(&mut Source) -> String;

pub struct Order<'a> {
    pub lines: Dim,
    pub length: Dim,
    /// How many of each line's first records are wanted.
    pub count: Dim,
    pub has_wide_keys: bool,
    /// The body of a function of `line` and `position`.
    pub key: Print<'a>,
}

pub fn top(
    solution: &mut Solution,
    input: &Strided,
    outputs: &[Strided],
    axis: usize,
    descending: bool,
) {
    let [from, to] = [input, &outputs[0]].map(|it| Axis::new(&it.shape, axis..axis + 1));
    let order = Order {
        lines: from.lines(),
        length: from.length.clone(),
        count: to.length.clone(),
        has_wide_keys: solution.problem.buffers[input.buffer].dtype.size() == 8,
        key: &|source| element_key(source, input.buffer, &from, descending),
    };
    order.sort(solution, &|source| {
        format!(
            "write_sorted({}, {}, line, rank, record.position, {}, {}, {});",
            print(&from, source),
            print(&to, source),
            source.read(input.buffer),
            source.write(outputs[0].buffer),
            source.write(outputs[1].buffer),
        )
    });
}

/// The key of a tensor's own element.
pub fn element_key(source: &mut Source, buffer: BufferId, axis: &Axis, descending: bool) -> String {
    let (flip, data, axis) =
        (if descending { "~" } else { "" }, source.read(buffer), print(axis, source));
    format!("return {flip}sort_key<Key>(load_one({data} + {axis}.at(line, position)));")
}

impl Order<'_> {
    /// Gives a buffer with the device's `Record`s of each line in order.
    pub fn records(&self, solution: &mut Solution) -> BufferId {
        let sorted = solution.scratch(DType::U64, self.words(&solution.problem));
        self.sort(solution, &|source| {
            let sorted = source.write(sorted);
            format!("reinterpret_cast<Record<Key>*>({sorted})[line * length(p) + rank] = record;")
        });
        sorted
    }

    fn words(&self, problem: &Problem) -> Dim {
        &self.lines * &self.length * if self.has_wide_keys || problem.is_wide { 2 } else { 1 }
    }

    /// `emit` prints the body of a function of `line`, `rank` and `record`.
    fn sort(&self, solution: &mut Solution, emit: Print) {
        let problem = &solution.problem;
        // No device holds the records of a longer line.
        let limit = if problem.is_wide { 1 << 40 } else { i32::MAX.into() };
        let longest = self.length.bounds().1.clamp(0, limit) as usize;
        let span = longest.clamp(ITEMS, LONGEST_SPAN).next_power_of_two();
        // More ways take fewer launches, but more bisections, which matters where records are many.
        let survivors = &self.lines * self.length.ceil_div(span) * self.count.least(span);
        let ways: usize = if problem.likely(&survivors) < 1e5 { 8 } else { 4 };
        let halves = if longest > span { 2 } else { 0 };
        let runs = solution.scratch(DType::U64, self.words(&solution.problem) * halves);

        let mut source = self.start(&solution.problem, emit);
        let threads = (span / ITEMS).max(THREADS / 2);
        let call =
            format!("sort_spans<Order, {threads}, {ITEMS}, {span}>(p, {})", source.write(runs));
        let blocks = (&self.lines * self.length.ceil_div(span)).ceil_div(threads * ITEMS / span);
        solution.kernels.push(source.finish(Entry::new("sort_kernel", call, blocks, threads)));

        let sizes = std::iter::successors(Some(span), |size| Some(size * ways));
        for (merges, size) in (0..).zip(sizes.take_while(|&size| size < longest)) {
            let mut source = self.start(&solution.problem, emit);
            source.read(runs);
            let (scratch, merges) = (source.write(runs), source.argument(merges));
            let call = format!(
                "merge_runs<Order, {ways}>(p, {scratch}, {merges}, index_t({span}) << {merges} * {})",
                ways.ilog2()
            );
            let each = (self.length.ceil_div(size) * self.count.least(size)).least(&self.length);
            // With a symbolic length, the merges that it turns out not to need have no blocks.
            let is_needed = (&self.length - size).greatest(0).least(1);
            let blocks = (&self.lines * each).ceil_div(THREADS) * is_needed;
            solution.kernels.push(source.finish(Entry::new("merge_kernel", call, blocks, THREADS)));
        }
    }

    fn start<'p>(&self, problem: &'p Problem, emit: Print) -> Source<'p> {
        let mut source = Source::new(problem, &[LINES, SKELETON]);
        let mut members = format!("typedef u{} Key;\n", if self.has_wide_keys { 64 } else { 32 });
        for (name, size) in
            [("lines", &self.lines), ("length", &self.length), ("count", &self.count)]
        {
            members += &function("index_t", name, "", &format!("return {};", source.size(size)));
        }
        members +=
            &function("Key", "key", "index_t line, index_t position", &(self.key)(&mut source));
        let parameters = "index_t line, index_t rank, const Record<Key>& record";
        members += &function("void", "emit", parameters, &emit(&mut source));
        source.define(&format!("struct Order {{\n{members}}};"));
        source
    }
}
