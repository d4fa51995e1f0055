//! Loops, and the kernels of the primitives that do not fuse, against the reference.

use hipwright::DType::*;
use hipwright::ir::ReduceKind::{Max, Sum};
use hipwright::ir::{Dim, Op, Symbol, Type, Value};
use hipwright::{Result, tensor::Scalar};

use crate::emulator::on_each;
use crate::gpu_case::*;

fn each(results: Result<Vec<Value>>) -> impl Iterator<Item = Result<Value>> {
    results.unwrap().into_iter().map(Ok)
}

#[test]
pub fn scans() {
    everywhere(BOTH, || {
        // Long lines are expected, so that they are cut into segments.
        let case = Case { lengths: &[5, 0, 9001], expected: Some(9000), ..Case::new() };
        let (b, n) = (&case.b, Dim::symbol("n"));
        let scan = |kind, axis, x| b.instruction(Op::Scan { kind, axis }, &[x]);
        let flags = case.input(Bool, [2.into(), n.clone(), 2.into()]);
        let count = b.reduce(Sum, b.cast(flags, I64), &[0, 1, 2]).unwrap();
        let mut outputs = vec![
            scan(Sum, 0, case.input(F32, [n.clone(), 2.into()])),
            scan(Sum, 0, case.input(I64, [n * 2])),
            scan(Max, 1, case.input(I8, [70, 5])),
        ];
        b.instruction(Op::BindSizes(vec![Symbol::new("count")]), &[count]).unwrap();
        outputs.push(b.instruction(Op::NonZero { count: Dim::symbol("count") }, &[flags]));
        case.check(&["scan"], outputs);
    });
}

#[test]
pub fn sorts() {
    everywhere(BOTH, || {
        let case = Case { lengths: &[5, 0, 2049, 17000], ..Case::new() };
        let (b, n) = (&case.b, Dim::symbol("n"));
        let top = Op::Sort { axis: 0, descending: true, count: n.least(7) };
        let outputs = each(b.instruction_results(top, &[case.input(F32, [n.clone(), 2.into()])]))
            .chain(each(b.sort(case.input(I64, [n]), 0, false)))
            .chain(each(b.sort(case.input(I8, [70, 5]), 1, false)));
        let outputs = outputs.collect();
        case.check(&["sort"], outputs);

        let case = Case { specials_every: Some(5000), ..Case::new() };
        let outputs = each(case.b.sort(case.input(F16, [3, 50]), 1, false)).collect();
        case.check(&["sort"], outputs);
    });
}

#[test]
pub fn scatters() {
    everywhere(BOTH, || {
        let case = Case { lengths: &[5, 0, 2049], integer_limit: 3, ..Case::new() };
        let (b, n) = (&case.b, Dim::symbol("n"));
        let places = [case.input(I64, [n.clone()]), case.input(I64, [n.clone()])];
        let scatter = |combine| {
            let (data, updates) =
                (case.input(F32, [2, 3, 4, 2]), case.input(F32, [2.into(), n.clone(), 2.into()]));
            b.instruction(Op::Scatter { axis: 1, combine }, &[data, updates, places[0], places[1]])
        };
        let along = |combine, count: Dim| {
            let [updates, indices] = [F32, I32].map(|it| case.input(it, [2.into(), count.clone()]));
            b.instruction(
                Op::ScatterAlong { combine },
                &[case.input(F32, [2, 9]), updates, indices],
            )
        };
        let outputs = vec![
            scatter(None),
            scatter(Some(Sum)),
            along(None, 70.into()),
            along(Some(Sum), 70.into()),
            along(None, n.least(100) * 100),
        ];
        case.check(&["scatter"], outputs);
    });
}

#[test]
pub fn suppression() {
    everywhere(BOTH, || {
        let case = Case { lengths: &[1, 0, 300], ..Case::new() };
        let (b, n) = (&case.b, Dim::symbol("n"));
        let low = case.input(F32, [2.into(), n.clone(), 2.into()]);
        let boxes = b.concat(&[low, b.add(low, 0.625).unwrap()], 2).unwrap();
        let scores = case.input(F32, [2.into(), 2.into(), n.clone()]);
        let ranks = b.select(b.less(scores, 1.25), scores, f64::NAN).unwrap();
        let suppress = |count, limit: f32| {
            b.instruction(Op::Suppress { count }, &[boxes, ranks, b.scalar(Scalar::new(limit))?])
        };
        let outputs = vec![suppress(n.clone(), 0.3), suppress(n.least(150), 0.7)];
        case.check(&["suppress"], outputs);
    });
}

#[test]
fn counted_loops_go_in_batches() {
    on_each(BOTH, || {
        // The lengths repeat, so that graphs are replayed, and cross the ends of batches.
        let case = Case { lengths: &[1, 0, 64, 131, 3, 131], ..Case::new() };
        let (b, n) = (&case.b, Dim::symbol("n"));
        let body = Case::new();
        let (counter, going) = (body.input(I64, [0; 0]), body.input(Bool, [0; 0]));
        let (state, rows) = (body.input(F32, [4]), body.input(F32, [n.clone(), 4.into()]));
        let next =
            body.b.sub(body.b.gather(rows, 0, &[counter]), body.b.reverse(state, 0)).unwrap();
        let largest = body.b.reduce(Max, next, &[0]).unwrap();
        let stack = |width: usize| Type::new(F32, [n.clone(), width.into()]);
        let op = Op::Loop {
            body: body.b.finish(vec![going, next, next, largest]).into(),
            carried: 1,
            results: vec![Type::new(F32, [4]), stack(4), stack(1)],
        };
        let tensors = [case.input(F32, [4]), case.input(F32, [n.clone(), 4.into()])];
        let numbers = [b.size(&n), b.scalar(Scalar::from_i128(Bool, 1))].map(Result::unwrap);
        let outputs = each(b.instruction_results(op, &[numbers, tensors].concat())).collect();
        case.check(&["pointwise"], outputs);
    });
}

#[test]
fn records_of_64_bits() {
    on_each(NVIDIA, || {
        let case = Case { lengths: &[9], expected: Some(1 << 31), integer_limit: 3, ..Case::new() };
        let (b, n) = (&case.b, Dim::symbol("n"));
        let (x, places) = (case.input(F32, [&n]), case.input(I64, [&n]));
        let scatter = |combine| b.instruction(Op::Scatter { axis: 0, combine }, &[x, x, places]);
        let boxes = case.input(F32, [Dim::ONE, n.clone(), 4.into()]);
        let lists =
            [Ok(boxes), b.along(x, 2, 3), b.scalar(Scalar::new(0.1_f32))].map(Result::unwrap);
        let outputs = vec![
            Ok(b.sort(x, 0, true).unwrap()[1]),
            scatter(None),
            scatter(Some(Sum)),
            b.instruction(Op::Suppress { count: n }, &lists),
        ];
        case.check(&["sort"], outputs);
    });
}
