//! Scan, scatter and sort.

use super::*;

const TYPES: [DType; 6] = [F32, F16, F64, I8, I64, U64];
const LENGTHS: [i64; 4] = [0, 1, 7, 130];

fn cube(b: &Builder, dtype: DType, n: Dim) -> Value {
    input(b, dtype, [3.into(), n, 70.into()])
}

#[test]
fn scans_along_any_axis() {
    use ReduceKind::*;
    for (dtype, kind) in TYPES.into_iter().zip([Sum, Max, Min, Product, Sum, Max]) {
        for axis in 0..3 {
            let scan =
                |b: &Builder, n| b.instruction(Op::Scan { kind, axis }, &[cube(b, dtype, n)]);
            check_with(EXACT, &LENGTHS, add_extremes, scan);
        }
    }
}

#[test]
fn sorts_are_stable_either_way() {
    for (number, dtype) in TYPES.into_iter().enumerate() {
        for (descending, result) in [(false, 1), (true, 1), (true, 0)] {
            check_with(EXACT, &LENGTHS, add_extremes, |b, n| {
                let sort = Op::Sort { axis: number % 3, descending };
                Ok(b.instruction_results(sort, &[cube(b, dtype, n)])?[result])
            });
        }
    }
}

#[test]
fn a_sort_gives_all_that_is_read_of_it() {
    for (axis, start, count) in [(2, 0, 1), (2, 3, 5), (2, 60, 10), (1, 0, 0), (1, 1, 20)] {
        check_with(EXACT, &[45], add_extremes, |b, n| {
            let sort = Op::Sort { axis, descending: start == 0 };
            let sorted = b.instruction_results(sort, &[cube(b, F32, n)])?;
            let (values, positions) =
                (b.narrow(sorted[0], axis, 0, count), b.narrow(sorted[1], axis, start, count));
            b.concat(&[values?, b.cast(b.reverse(positions, axis), F32)?], 0)
        });
    }
}

#[test]
fn scatters_apply_repeated_indices_in_order() {
    let kinds = [None, Some(ReduceKind::Sum), Some(ReduceKind::Max)];
    for (dtype, combine) in TYPES.into_iter().zip(kinds.into_iter().cycle()) {
        check(EXACT, &LENGTHS, |b, n| {
            let data = input(b, dtype, [3, 128, 2, 70]);
            let (rows, sides) = (input(b, I32, [n.clone()]), input(b, Bool, [n.clone()]));
            let operands = [data, cube(b, dtype, n), rows, b.cast(sides, I64)?];
            b.instruction(Op::Scatter { axis: 1, combine }, &operands)
        });
    }
}
