//! The source of a reduction's kernels.

use std::collections::BTreeSet;

use super::{Shape, Total, is_for_each_point, passes, passes_before, totals, totals_bytes};
use crate::DType;
use crate::ir::{Dim, ScalarOp};
use crate::plan::{Expr, ExprId, Region, Role};
use crate::target::gpu::codegen::{
    Printer, Problem, Solution, Source, combiner, function, literal, value_type,
};
use crate::target::gpu::families::{HOPPER, POINT, cost, define_inputs};

pub const SKELETON: &str = include_str!("../../../../../kernels/reduce.hip");
const CLUSTER: &str = include_str!("../../../../../kernels/reduce_cluster.hip");

pub fn build(solution: &mut Solution, region: &Region, shape: &Shape) {
    let rows = cost::extent(region, &shape.loops.rows);
    let blocks = rows.ceil_div(shape.rows_per_block());
    if shape.ranks > 1 {
        let call = "reduce_in_cluster<Body, Shape>(p)".into();
        let mut entry = shape.entry("reduce_cluster_kernel", call, blocks * shape.ranks);
        entry.cluster = Some([shape.ranks as u32, 1, 1]);
        solution.kernels.push(generate(&solution.problem, region, shape).finish(entry));
        return;
    }
    if shape.slices == 1 {
        let entry = shape.entry("reduce_kernel", "reduce<Body, Shape>(p)".into(), blocks);
        solution.kernels.push(generate(&solution.problem, region, shape).finish(entry));
        return;
    }
    let (passes, slices) = (passes(&totals(region)), shape.slices);
    let bytes = rows.ceil_div(shape.row_lanes()) * (passes * slices * totals_bytes(region, shape));
    let found = solution.scratch(DType::U8, bytes);
    let stores_points = region.stores.iter().any(|store| is_for_each_point(region, store));
    for pass in 0..=passes {
        let mut source = generate(&solution.problem, region, shape);
        source.read(found);
        let call =
            format!("reduce_slices<Body, Shape, {pass}, {slices}>(p, {})", source.write(found));
        let mut entry = shape.entry("reduce_slices_kernel", call, blocks.clone());
        entry.grid[1] = if pass < passes || stores_points { slices.into() } else { Dim::ONE };
        solution.kernels.push(source.finish(entry));
    }
}

fn generate<'a>(problem: &'a Problem, region: &Region, shape: &Shape) -> Source<'a> {
    let files: &[_] = if shape.ranks > 1 { &[HOPPER, SKELETON, CLUSTER] } else { &[SKELETON] };
    let mut source = Source::new(problem, files);
    define(&mut source, region, shape);
    source
}

/// Defines `Shape` and `Body`.
pub(super) fn define(source: &mut Source, region: &Region, shape: &Shape) {
    let columns = region.extent(Role::Reduced).constant().filter(|&columns| columns > 0);
    let is_exact = shape.slices == 1
        && columns.is_some_and(|columns| {
            columns % (shape.ranks * shape.step() * shape.items) as i64 == 0
        });
    source.define_constants(
        "Shape",
        &[
            ("THREADS", &shape.threads),
            ("PARTS", &shape.parts),
            ("ITEMS", &shape.items),
            ("RANKS", &shape.ranks),
            ("HOLDS", &shape.holds),
            ("IS_EXACT", &is_exact),
        ],
    );
    let mut printer = Printer::new(source, region, shape.loops.clone(), shape.lanes);
    let varies = region.varies_along(region.loops_of(Role::Reduced));
    let (by_point, by_row): (Vec<_>, Vec<_>) =
        printer.early_loads().into_iter().partition(|&id| varies[id]);
    let (point_stores, row_stores): (Vec<_>, Vec<_>) =
        region.stores.iter().partition(|store| is_for_each_point(region, store));
    let totals = totals(region);
    let members = [
        format!("static constexpr int PASSES = {};\n", passes(&totals)),
        format!(
            "static constexpr bool LANES_ARE_ROWS = {}, STORES_POINTS = {};\n",
            shape.lanes_are_rows,
            !point_stores.is_empty()
        ),
        printer.extent("rows", &shape.loops.rows),
        printer.extent("columns", &shape.loops.columns),
        define_inputs(&mut printer, "RowInputs", "row_inputs", "_row", &by_row),
        define_inputs(&mut printer, "Inputs", "inputs", "", &by_point),
        define_totals(&mut printer, region, shape, &totals),
        function(
            "void",
            "finish_row",
            &format!("{POINT}, {ROW_VALUES}, const Totals& totals"),
            &printer.stores(&row_stores),
        ),
        function(
            "void",
            "finish",
            &format!("{POINT}, {ROW_VALUES}, const Inputs& inputs, const Totals& totals"),
            &printer.stores(&point_stores),
        ),
    ];
    printer.finish("Body", &members.concat());
}

const ROW_VALUES: &str = "const RowInputs& row_inputs, const Derived& derived";

/// The values that are computed once for a row and used at each of its points, such as a mean.
fn derived(printer: &Printer, region: &Region) -> Vec<ExprId> {
    let varies = region.varies_along(region.loops_of(Role::Reduced));
    let users = region
        .body
        .iter()
        .zip(&varies)
        .filter(|(typed, varies)| **varies && matches!(typed.expr, Expr::Apply(..)));
    let is_computed = |&id: &ExprId| {
        !varies[id] && !printer.is_held(id) && matches!(region.body[id].expr, Expr::Apply(..))
    };
    let found: BTreeSet<_> =
        users.flat_map(|(typed, _)| typed.expr.operands()).filter(is_computed).collect();
    found.into_iter().collect()
}

/// `Derived`, and `derive` for the start of each pass and for the end of the last.
fn define_derived(
    printer: &mut Printer,
    region: &Region,
    shape: &Shape,
    totals: &[Total],
) -> String {
    let (all, passes_before) = (derived(printer, region), passes_before(region));
    let (mut members, mut functions) = (String::new(), String::new());
    for pass in 0..=passes(totals) {
        let ready: Vec<_> = all.iter().copied().filter(|&id| passes_before[id] == pass).collect();
        let mut assignments = String::new();
        for &id in &ready {
            let (count, lane) =
                if printer.varies_by_lane(id) { (shape.row_lanes(), "lane") } else { (1, "0") };
            members += &format!("{} v{id}[{count}];\n", value_type(region.body[id].dtype));
            assignments += &format!("derived.v{id}[{lane}] = v{id};\n");
        }
        let parameters = format!(
            "Tag<{pass}>, {POINT}, const RowInputs& row_inputs, const Totals& totals, Derived& derived"
        );
        functions += &function(
            "void",
            "derive",
            &parameters,
            &printer.for_lanes(shape.row_lanes(), &ready, &assignments),
        );
        ready.iter().for_each(|&id| printer.hold(id, format!("derived.v{id}"), true));
    }
    format!("struct Derived {{\n{members}}};\n{functions}")
}

/// `Totals` and `start`, `Derived` and `derive`, and for each pass `accumulate` and `each_total`.
fn define_totals(
    printer: &mut Printer,
    region: &Region,
    shape: &Shape,
    totals: &[Total],
) -> String {
    let count = shape.row_lanes();
    let (mut members, mut start) = (String::new(), String::new());
    for &Total { id, kind, .. } in totals {
        let dtype = region.body[id].dtype;
        members += &format!("{} v{id}[{count}];\n", value_type(dtype));
        start += &format!(
            "FOR_LANES({count}) totals.v{id}[lane] = {};\n",
            literal(kind.identity(dtype))
        );
        printer.hold(id, format!("totals.v{id}"), count > 1);
    }
    let mut text = format!(
        "struct Totals {{\n{members}}};\nstatic DEVICE Totals start() {{\nTotals totals;\n{start}return totals;\n}}\n"
    );
    text += &define_derived(printer, region, shape, totals);
    let lane = if count > 1 { "lane" } else { "0" };
    for pass in 0..passes(totals) {
        let made: Vec<_> = totals.iter().filter(|total| total.pass == pass).collect();
        let roots: Vec<_> =
            made.iter().flat_map(|total| terms(region, total, total.operand)).collect();
        let (mut steps, mut visits) = (String::new(), String::new());
        for total in made {
            let (id, combine) = (total.id, combiner(total.kind));
            for term in terms(region, total, total.operand) {
                steps += &format!(
                    "totals.v{id}[{lane}] = {combine}()(totals.v{id}[{lane}], v{term});\n"
                );
            }
            visits += &format!("visit(totals.v{id}, others.v{id}, {combine}());\n");
        }
        let parameters =
            format!("Tag<{pass}>, {POINT}, {ROW_VALUES}, const Inputs& inputs, Totals& totals");
        text += &function(
            "void",
            "accumulate",
            &parameters,
            &printer.for_lanes(shape.lanes.count, &roots, &steps),
        );
        text += &format!(
            "template <class Visit>\n\
             static DEVICE void each_total(Tag<{pass}>, Totals& totals, const Totals& others, Visit visit) {{\n{visits}}}\n"
        );
    }
    text
}

/// Splits a chain of products that are combined as the reduction combines. Taking them into the
/// total one by one lets each fuse with its addition.
fn terms(region: &Region, total: &Total, id: ExprId) -> Vec<ExprId> {
    let is_product = |id: &ExprId| matches!(region.body[*id].expr, Expr::Apply(ScalarOp::Mul, _));
    match &region.body[id].expr {
        Expr::Apply(op, operands) if *op == total.kind.combiner() && is_product(&operands[1]) => {
            [terms(region, total, operands[0]), vec![operands[1]]].concat()
        }
        _ => vec![id],
    }
}
