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
                Ok(b.sort(cube(b, dtype, n), number % 3, descending)?[result])
            });
        }
    }
}

#[test]
fn a_top_k_is_the_start_of_the_sort() {
    for (dtype, (axis, count)) in
        TYPES.into_iter().zip([(2, 1), (2, 5), (2, 60), (1, 0), (2, 3), (1, 20)])
    {
        for descending in [false, true] {
            check_with(EXACT, &[45], add_extremes, |b, n| {
                let sort = Op::Sort { axis, descending, count: count.into() };
                Ok(b.instruction_results(sort, &[cube(b, dtype, n)])?[1])
            });
        }
    }
}

#[test]
fn each_line_may_have_its_own_updates() {
    for (dtype, combine) in [(F32, None), (I64, Some(ReduceKind::Sum))] {
        check(EXACT, &LENGTHS, |b, n| {
            let data = input(b, dtype, [3.into(), n.clone(), Dim::from(128)]);
            let operands = [data, cube(b, dtype, n.clone()), b.cast(cube(b, I8, n), I32)?];
            b.instruction(Op::ScatterAlong { combine }, &operands)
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
