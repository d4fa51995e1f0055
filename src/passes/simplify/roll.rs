//! Turns a cyclic shift of an image, as between the windows of a Swin transformer, into one lookup.

use super::Simplifier;
use crate::Tensor;
use crate::ir::{Module, Op, Range, Value};
use crate::passes::rewrite::{Outcome, Skip, require};

/// The longest axis for which a table of positions is made.
const LONGEST_AXIS: i64 = 1 << 16;

/// roll(roll(x, axis), axis + 1)  =>  gather(x, rows, columns)
///
/// Each roll would be a copy. A gather is read wherever its result is.
pub(super) fn as_gather(s: &Simplifier, op: &Op, inputs: &[Value]) -> Outcome<Value> {
    let (x, axis, tables) = {
        let module = s.b.module();
        let (between, outer_axis, outer) =
            rearranged(&module, op, inputs).ok_or(Skip::Unrelated)?;
        let first = &module[between.node];
        let (x, inner_axis, inner) =
            rearranged(&module, &first.op, &first.inputs).ok_or(Skip::Unrelated)?;
        require(outer_axis.abs_diff(inner_axis) == 1, "the axes are not neighbours")?;
        let axis = outer_axis.min(inner_axis);
        require(axis + 2 < module.ty(x).rank(), "each element would need a lookup of its own")?;
        (x, axis, if axis == inner_axis { [inner, outer] } else { [outer, inner] })
    };
    let [rows, columns] = tables;
    let rows = s.b.literal(Tensor::from_slice(&[rows.len(), 1], &rows)?)?;
    let columns = s.b.literal(Tensor::from_slice(&[1, columns.len()], &columns)?)?;
    Ok(s.b.gather(x, axis, &[rows, columns])?)
}

/// For a concatenation of slices of one tensor along their own axis: that tensor, the axis, and
/// the position from which each of the result's comes.
fn rearranged(module: &Module, op: &Op, parts: &[Value]) -> Option<(Value, usize, Vec<i32>)> {
    let &Op::Concat { axis } = op else { return None };
    let source = *module[parts[0].node].inputs.first()?;
    let (shape, mut positions) = (&module.ty(source).shape, Vec::new());
    shape.get(axis)?.constant().filter(|&size| size <= LONGEST_AXIS)?;
    for part in parts.iter().map(|part| &module[part.node]) {
        let Op::Slice(ranges) = &part.op else { return None };
        let is_whole =
            |other: usize| other == axis || ranges[other] == Range::new(0, &shape[other]);
        if part.inputs[0] != source || !(0..shape.len()).all(is_whole) {
            return None;
        }
        let (start, length) = (ranges[axis].start.constant()?, ranges[axis].length.constant()?);
        let taken = (0..length).map(|at| start + at * ranges[axis].step);
        positions.extend(taken.map(|position| position as i32));
    }
    Some((source, axis, positions))
}
