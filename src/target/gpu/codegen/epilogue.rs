//! A contraction's epilogue, in phases that any main loop can hoist and prefetch.

use std::collections::BTreeSet;

use super::{Lanes, Loops, Printer, Problem, Source, function, value_type};
use crate::DType;
use crate::ir::Dim;
use crate::plan::{Access, Expr, ExprId, Region, Role, Store};

/// How many consecutive columns an epilogue can take at once, up to a power of two.
pub fn epilogue_lanes(region: &Region, limit: usize) -> usize {
    Lanes::along(region, &region.loops_of(Role::Column).collect::<Vec<_>>(), limit).count
}

/// Defines this struct. Each function also takes `const Params& p` first. `column` is a multiple of
/// `LANES`, and the caller checks that `batch`, `row` and `column` are in range.
///
/// ```text
/// struct Epilogue {
///   typedef f32 acc_t;
///   static constexpr int LANES;         // `epilogue_lanes(region, lane_limit)`
///   index_t batches(), rows(), columns();
///   Row locate(batch, row);                     // index arithmetic, once for each row
///   ColumnInputs load_columns(batch, column);   // constants such as a bias: may precede the wait
///   PointInputs load_points(Row, column);       // all other loads, such as a residual
///   void visit_points(Row, column, visit);      // calls `visit` with the plain ones' addresses
///   void finish(Row, column, const acc_t (&product)[LANES], ColumnInputs, PointInputs);
/// };
/// ```
///
/// Where buffers of rows' moments are involved, `MERGED_PARTS` and `WRITTEN_PARTS` are not zero.
/// `merged(Row)` and `written(Row)` then give a row's parts, `finish` takes the row's
/// `statistics(sum, deviations)` as well, and it returns the values whose moments are wanted.
pub fn define_named_epilogue(
    source: &mut Source,
    name: &str,
    region: &Region,
    acc: DType,
    lane_limit: usize,
) {
    let [batch, rows, columns] = [Role::Batch, Role::Row, Role::Column]
        .map(|role| region.loops_of(role).collect::<Vec<_>>());
    let lanes = Lanes::along(region, &columns, lane_limit);
    let loops = Loops { batch: Some(batch.clone()), rows: rows.clone(), columns: columns.clone() };
    let mut printer = Printer::new(source, region, loops, lanes);

    let varies_by_row = region.varies_along(region.loops_of(Role::Row));
    let moments = Moments::of(printer.source.problem, region);
    let (by_column, by_point): (Vec<_>, Vec<_>) = printer
        .early_loads()
        .into_iter()
        .filter(|id| !moments.loads.iter().any(|(load, _)| load == id))
        .partition(|&id| printer.is_constant(id) && !varies_by_row[id]);
    for id in (0..region.body.len()).filter(|&id| region.body[id].expr == Expr::Product) {
        printer.hold(id, "product".into(), true);
    }
    let members = [
        format!("typedef {} acc_t;\n", value_type(acc)),
        printer.holder("ColumnInputs", "column_inputs", &by_column),
        printer.holder("PointInputs", "point_inputs", &by_point),
        moments.addresses(&mut printer),
        moments.statistics(&mut printer, region),
        printer.extent("batches", &batch),
        printer.extent("rows", &rows),
        printer.extent("columns", &columns),
        function(
            "ColumnInputs",
            "load_columns",
            "index_t batch, index_t column",
            &format!(
                "const Row row = locate(p, batch, 0);\nColumnInputs column_inputs;\n{}return column_inputs;",
                printer.fetch(&by_column)
            ),
        ),
        function(
            "PointInputs",
            "load_points",
            "const Row& row, index_t column",
            &format!("PointInputs point_inputs;\n{}return point_inputs;", printer.fetch(&by_point)),
        ),
        "template <class Visit> ".to_owned()
            + &function(
                "void",
                "visit_points",
                "const Row& row, index_t column, Visit visit",
                &visits(&mut printer, region, &by_point),
            ),
        function(
            "auto",
            "finish",
            "const Row& row, index_t column, const acc_t (&product)[LANES], \
             const ColumnInputs& column_inputs, const PointInputs& point_inputs, \
             const Statistics& statistics = {}",
            &moments.stores(&mut printer, region),
        ),
    ];
    printer.finish(name, &members.concat());
}

fn visits(printer: &mut Printer, region: &Region, loads: &[ExprId]) -> String {
    let plain = loads.iter().filter_map(|&id| match &region.body[id].expr {
        Expr::Load(load) if load.guards.is_empty() && load.lookups.is_empty() => Some(load),
        _ => None,
    });
    let by_column = plain.filter(|load| {
        region.loops_of(Role::Column).any(|column| load.access.at.depends_on(column))
    });
    by_column
        .map(|load| {
            format!(
                "visit({} + ({}));\n",
                printer.source.read(load.access.buffer),
                printer.index(&load.access.at)
            )
        })
        .collect()
}

/// An epilogue's accesses to buffers of rows' moments.
struct Moments<'a> {
    loads: Vec<(ExprId, &'a Access)>,
    store: Option<&'a Store>,
}

impl<'a> Moments<'a> {
    fn of(problem: &Problem, region: &'a Region) -> Self {
        let is_moments = |access: &Access| problem.buffers[access.buffer].moment_parts.is_some();
        let loads = region.body.iter().enumerate().filter_map(|(id, typed)| match &typed.expr {
            Expr::Load(load) if is_moments(&load.access) => Some((id, &load.access)),
            _ => None,
        });
        Self {
            loads: loads.collect(),
            store: region.stores.iter().find(|store| is_moments(&store.access)),
        }
    }

    /// The body of `finish`.
    fn stores(&self, printer: &mut Printer, region: &Region) -> String {
        let plain: Vec<_> =
            region.stores.iter().filter(|&store| Some(store) != self.store).collect();
        let measured =
            plain.iter().position(|store| Some(store.value) == self.store.map(|store| store.value));
        printer.stores(&plain)
            + &measured
                .map(|number| format!("return pack<f16>(result{number});"))
                .unwrap_or_default()
    }

    fn addresses(&self, printer: &mut Printer) -> String {
        let merged = self.loads.first().map(|(_, access)| *access);
        let mut text = String::new();
        for (name, access) in
            [("merged", merged), ("written", self.store.map(|store| &store.access))]
        {
            let parts = access
                .and_then(|access| printer.source.problem.buffers[access.buffer].moment_parts);
            text += &format!(
                "static constexpr int {}_PARTS = {};\n",
                name.to_uppercase(),
                parts.unwrap_or(0)
            );
            let Some(access) = access else { continue };
            let start = if name == "merged" {
                printer.source.read(access.buffer)
            } else {
                printer.source.write(access.buffer)
            };
            let body =
                format!("return {start} + ({} - {});", printer.index(&access.at), which(access));
            text += &function("auto", name, "const Row& row", &body);
        }
        text
    }

    /// Computes what follows from a row's moments alone, which is then done once for the row.
    fn statistics(&self, printer: &mut Printer, region: &Region) -> String {
        let (mut is_uniform, mut is_statistic) = (Vec::new(), Vec::new());
        for (id, typed) in region.body.iter().enumerate() {
            let is_moment = self.loads.iter().any(|(load, _)| *load == id);
            let operands = typed.expr.operands();
            let is_arithmetic = matches!(typed.expr, Expr::Constant(_) | Expr::Apply(..));
            is_uniform.push(
                is_moment || (is_arithmetic && operands.iter().all(|&operand| is_uniform[operand])),
            );
            is_statistic.push(
                is_moment
                    || (is_uniform[id] && operands.iter().any(|&operand| is_statistic[operand])),
            );
        }
        let others = region.body.iter().enumerate().filter(|(id, _)| !is_statistic[*id]);
        let used = others
            .flat_map(|(_, typed)| typed.expr.operands())
            .chain(region.stores.iter().map(|store| store.value));
        let needed: Vec<_> =
            used.filter(|&id| is_statistic[id]).collect::<BTreeSet<_>>().into_iter().collect();
        for (id, access) in &self.loads {
            printer.hold(
                *id,
                if which(access) == 0 { "(&sum)" } else { "(&deviations)" }.into(),
                false,
            );
        }
        let assignments: String =
            needed.iter().map(|id| format!("statistics.v{id}[0] = v{id};\n")).collect();
        let body =
            format!("Statistics statistics;\n{}", printer.for_lanes(1, &needed, &assignments));
        let mut members = String::new();
        for id in needed {
            members += &format!("{} v{id}[1];\n", value_type(region.body[id].dtype));
            printer.hold(id, format!("statistics.v{id}"), false);
        }
        format!("struct Statistics {{\n{members}}};\n")
            + &function(
                "Statistics",
                "statistics",
                "f32 sum, f32 deviations",
                &(body + "return statistics;"),
            )
    }
}

/// A row's sum lies at an even place, and its deviations after it.
fn which(access: &Access) -> Dim {
    &access.at.offset - access.at.offset.floor_div(2) * 2
}
