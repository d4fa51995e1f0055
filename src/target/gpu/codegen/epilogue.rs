//! A contraction's epilogue, in phases that any main loop can hoist and prefetch.

use super::{Lanes, Loops, Printer, Source, function, value_type};
use crate::DType;
use crate::plan::{Expr, Region, Role};

/// The type in which products of this type are summed.
pub fn accumulator(operand: DType) -> DType {
    match operand {
        DType::I8 | DType::U8 => DType::I32,
        other => other.arithmetic(),
    }
}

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
///   void finish(Row, column, const acc_t (&product)[LANES], ColumnInputs, PointInputs);
/// };
/// ```
pub fn define_epilogue(source: &mut Source, region: &Region, acc: DType, lane_limit: usize) {
    let [batch, rows, columns] = [Role::Batch, Role::Row, Role::Column]
        .map(|role| region.loops_of(role).collect::<Vec<_>>());
    let lanes = Lanes::along(region, &columns, lane_limit);
    let loops = Loops { batch: Some(batch.clone()), rows: rows.clone(), columns: columns.clone() };
    let mut printer = Printer::new(source, region, loops, lanes);

    let varies_by_row = region.varies_along(region.loops_of(Role::Row));
    let (by_column, by_point): (Vec<_>, Vec<_>) = printer
        .early_loads()
        .into_iter()
        .partition(|&id| printer.is_constant(id) && !varies_by_row[id]);
    for id in (0..region.body.len()).filter(|&id| region.body[id].expr == Expr::Product) {
        printer.hold(id, "product".into(), true);
    }
    let members = [
        format!("typedef {} acc_t;\n", value_type(acc)),
        printer.holder("ColumnInputs", "column_inputs", &by_column),
        printer.holder("PointInputs", "point_inputs", &by_point),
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
        function(
            "void",
            "finish",
            "const Row& row, index_t column, const acc_t (&product)[LANES], \
             const ColumnInputs& column_inputs, const PointInputs& point_inputs",
            &printer.stores(&region.stores.iter().collect::<Vec<_>>()),
        ),
    ];
    printer.finish("Epilogue", &members.concat());
}
