//! The generated functions through which tiled kernels read their operands and write their results.

use crate::DType;
use crate::plan::{Load, Region, Role};
use crate::target::kernels::{Lanes, Loops, PrintSizes};
use crate::target::wgpu::wgsl::{Printer, Source, value_type, words};

/// What one fetch gives: elements that are consecutive along the reduced loops.
#[derive(Clone, Copy, PartialEq)]
pub enum Pack {
    /// Four values, converted to this type.
    Quad(DType),
    /// The bits of eight f16 elements.
    Halves,
}

impl Pack {
    pub fn elements(self) -> usize {
        if self == Self::Halves { 8 } else { 4 }
    }
}

fn loops(region: &Region, rows: Role, columns: Role) -> Loops {
    let [batch, rows, columns] =
        [Role::Batch, rows, columns].map(|role| region.loops_of(role).collect());
    Loops { batch: Some(batch), rows, columns }
}

/// Defines `{Name}Row` and `locate_{name}` for the lines that `role` counts, and
/// `fetch_{name}(row, first)`. That gives zeros past the depth, which it is asked to exceed only up
/// to a multiple of `slab`.
pub fn define_operand(
    source: &mut Source,
    region: &Region,
    (name, role): (&str, Role),
    load: &Load,
    pack: Pack,
    slab: usize,
) {
    let loops = loops(region, role, Role::Reduced);
    let lanes = Lanes::along(region, &loops.columns, pack.elements());
    let (depth, dtype) =
        (region.extent(Role::Reduced), source.problem.buffers[load.access.buffer].dtype);
    let is_exact = depth.constant().is_some_and(|depth| depth > 0 && depth % slab as i64 == 0);
    let test =
        if is_exact { String::new() } else { format!("if column < {}", source.size(&depth)) };
    let element = match pack {
        Pack::Quad(sum) => value_type(sum),
        Pack::Halves => "u32",
    };

    let mut printer = Printer::new(source, region, loops, lanes);
    let head =
        format!("fn fetch_{}(row: {name}Row, first: i32) -> vec4<{element}>", name.to_lowercase());
    printer.block(head, |printer| {
        printer.line(format!("var pack = vec4<{element}>();\nvar column = first;"));
        for start in (0..pack.elements()).step_by(lanes.count) {
            printer.block(&test, |printer| {
                let bits = printer.load(load, lanes.count);
                if pack == Pack::Halves {
                    for (at, word) in words(&bits, dtype).iter().enumerate() {
                        printer.line(format!(
                            "pack[{}] |= {word} << {};",
                            start / 2 + at,
                            start % 2 * 16
                        ));
                    }
                } else {
                    for (at, bits) in bits.iter().enumerate() {
                        printer.line(format!(
                            "pack[{}] = {element}({});",
                            start + at,
                            bits.value(dtype)
                        ));
                    }
                }
            });
            printer.line(format!("column += {};", lanes.count));
        }
        printer.line("return pack;");
    });
    printer.finish(name);
}

/// Defines `ResultRow`, `locate_result` and `finish(row, first, sums)`. That runs the epilogue on
/// `width` columns from `first` on, but for those past the end.
pub fn define_epilogue(source: &mut Source, region: &Region, sum: DType, width: usize) {
    let loops = loops(region, Role::Row, Role::Column);
    let lanes = Lanes::along(region, &loops.columns, width);
    let columns = source.size(&region.extent(Role::Column));
    let mut printer = Printer::new(source, region, loops, lanes);
    let sums = format!("array<vec4<{}>, {}>", value_type(sum), width / 4);
    printer.block(format!("fn finish(row: ResultRow, first: i32, sums: {sums})"), |printer| {
        for start in (0..width).step_by(lanes.count) {
            printer.block(format!("if first + {start} < {columns}"), |printer| {
                printer.line(format!("let column = first + {start};"));
                let products =
                    (start..start + lanes.count).map(|at| format!("sums[{}][{}]", at / 4, at % 4));
                printer.products = products.collect();
                printer.store(&region.stores);
            });
        }
    });
    printer.finish("Result");
}

/// The source of `kernels/wgsl/matrices.wgsl` for matrices of this side.
pub fn matrices(side: usize) -> String {
    let text = include_str!("../../../../kernels/wgsl/matrices.wgsl");
    text.replace("SIDExSIDE", &format!("{side}x{side}")) + &format!("const SIDE = {side};\n")
}
