//! Operands of a contraction that reach shared memory by their addresses, without registers.

use super::POINT;
use crate::DType;
use crate::plan::{Affine, Load, Region, Role};
use crate::target::gpu::codegen::{Lanes, Loops, Printer, Source, function};

const CHUNK_BYTES: usize = 16;

fn lanes(region: &Region, dtype: DType) -> Lanes {
    let depth: Vec<_> = region.loops_of(Role::Reduced).collect();
    Lanes::along(region, &depth, CHUNK_BYTES / dtype.size())
}

/// Whether each chunk of depth is aligned, contiguous, and all present or all padding.
pub fn can_address(region: &Region, load: &Load, dtype: DType) -> bool {
    let (lanes, chunk) = (lanes(region, dtype), CHUNK_BYTES / dtype.size());
    let moves = |index: &Affine| lanes.position.is_some_and(|inner| index.depends_on(inner));
    lanes.count == chunk
        && lanes.run(&load.access.at, chunk) == chunk
        && !load.guards.iter().any(|guard| moves(&guard.index))
}

/// Defines a struct that gives a chunk's `address`, and whether it is `present`.
pub fn define_addresses(
    source: &mut Source,
    region: &Region,
    name: &str,
    load: &Load,
    lines: Role,
) {
    let [batch, rows, depth] =
        [Role::Batch, lines, Role::Reduced].map(|role| region.loops_of(role).collect::<Vec<_>>());
    let lanes = lanes(region, source.problem.buffers[load.access.buffer].dtype);
    let start = source.read(load.access.buffer);
    let loops = Loops { batch: Some(batch), rows, columns: depth.clone() };
    let mut printer = Printer::new(source, region, loops, lanes);
    let mut tests = String::from("true");
    for guard in &load.guards {
        let (index, bound) = (printer.index(&guard.index), printer.source.size(&guard.bound));
        tests += &format!(" & within({index}, {bound})");
    }
    let address = format!("return {start} + ({});", printer.index(&load.access.at));
    let members = printer.extent("depth", &depth)
        + &function("const void*", "address", POINT, &address)
        + &function("bool", "present", POINT, &format!("return {tests};"));
    printer.finish(name, &members);
}
