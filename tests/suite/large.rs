//! Tensors of more than 2^31 elements. Their rows repeat, so the reference need only run one period.

use std::time::Instant;

use hipwright::check::{Tolerance, require_close};
use hipwright::exec::run_once;
use hipwright::ir::{Builder, Dim, Op, Program, Range, ReduceKind, Sliding, Type, Value};
use hipwright::target::Target;
use hipwright::tensor::f16;
use hipwright::{DType, Result, Tensor};

/// A prime, so that an index which wraps lands on another row of the period.
const PERIOD: usize = 7;
const COLUMNS: usize = 1024;
const ROWS: usize = ((1 << 31) / COLUMNS + 1000).next_multiple_of(PERIOD);

type Case = (&'static str, fn(&Builder, Value) -> Result<Value>);

const OF_BYTES: &[Case] = &[
    ("pointwise", |b, x| b.add(x, b.reverse(x, 1))),
    ("last rows", |b, x| b.narrow(x, 0, b.length(x, 0)? - PERIOD, PERIOD)),
    ("row sums", |b, x| b.reduce(ReduceKind::Sum, b.cast(x, DType::I32), &[1])),
    ("column maxima", |b, x| b.reduce(ReduceKind::Max, x, &[0])),
    ("gather of rows", |b, x| b.gather(x, 0, &[numbers(b, &[-1, -5, 3])?])),
    ("pad", |b, x| b.pad_axis(x, 1, 3, 5)),
    ("concat", |b, x| b.concat(&[b.narrow(x, 1, 0, 8)?, x], 1)),
    ("scatter", |b, x| {
        let updates = b.slice_axis(x, 1, Range::new(0, 2))?;
        b.instruction(Op::Scatter { axis: 1, combine: None }, &[x, updates, numbers(b, &[9, -1])?])
    }),
    ("transpose", |b, x| b.transpose(x)),
    ("scan", |b, x| b.instruction(Op::Scan { kind: ReduceKind::Max, axis: 1 }, &[x])),
];

const OF_HALVES: &[Case] = &[
    ("product of many rows", |b, x| b.matmul(x, weights(b, &[COLUMNS, 8]))),
    ("product with many results", |b, x| b.matmul(b.narrow(x, 1, 0, 8), weights(b, &[8, COLUMNS]))),
    ("convolution", |b, x| {
        let images = b.regroup(x, 1..2, &[8.into(), 8.into(), 16.into()])?;
        let sliding =
            vec![Sliding { stride: 3, dilation: 1, before: 1.into(), after: 1.into() }; 2];
        b.instruction(Op::Convolution { sliding, groups: 1 }, &[images, weights(b, &[8, 8, 3, 3])?])
    }),
    ("softmax", |b, x| b.softmax(x, &[1])),
];

#[test]
fn the_same_cases_with_few_rows() {
    check_all(Target::Cpu, 3 * PERIOD);
}

#[test]
#[ignore = "takes 10 GB and minutes"]
fn past_32_bit_indices_on_the_cpu() {
    check_all(Target::Cpu, ROWS);
}

#[test]
#[ignore = "needs a GPU with 16 GB"]
fn past_32_bit_indices_on_this_gpu() {
    check_all(Target::Gpu, ROWS);
}

fn numbers(b: &Builder, values: &[i64]) -> Result<Value> {
    b.literal(Tensor::from_slice(&[values.len()], values)?)
}

fn weights(b: &Builder, shape: &[usize]) -> Result<Value> {
    b.literal(small_integers(DType::F16, shape))
}

/// Products and sums of these are exact.
fn small_integers(dtype: DType, shape: &[usize]) -> Tensor {
    let mut rng = fastrand::Rng::with_seed(0);
    match dtype {
        DType::U8 => Tensor::from_fn(shape, |_| rng.u8(..100)),
        _ => Tensor::from_fn(shape, |_| f16::from(rng.i8(-2..3))),
    }
    .unwrap()
}

/// `HIPWRIGHT_CASES` picks the cases whose names it holds, so that processes can share them.
fn check_all(target: Target, rows: usize) {
    let picked = std::env::var("HIPWRIGHT_CASES");
    for (dtype, cases) in [(DType::U8, OF_BYTES), (DType::F16, OF_HALVES)] {
        let (period, mut whole) = (small_integers(dtype, &[PERIOD, COLUMNS]), None);
        for (name, build) in
            cases.iter().filter(|it| picked.as_ref().map_or(true, |names| names.contains(it.0)))
        {
            let run = |x: &Tensor, target| {
                let b = Builder::new();
                let ty = Type::new(dtype, x.shape().iter().map(|&size| Dim::from(size)));
                let y = build(&b, b.parameter("x", ty).unwrap()).unwrap();
                let program = Program::from(b.finish(vec![y]));
                run_once(&program, target, std::slice::from_ref(x)).expect(name).remove(0)
            };
            let began = Instant::now();
            let found = run(whole.get_or_insert_with(|| repeated(&period, rows)), target);
            require_repeats(&run(&period, Target::Ref), &found).expect(name);
            println!("{name} on {target}: right, in {:.1?}", began.elapsed());
        }
    }
}

fn repeated(period: &Tensor, rows: usize) -> Tensor {
    let mut whole = Tensor::zeros(period.dtype(), &[rows, COLUMNS]).unwrap();
    let parts = whole.bytes_mut().chunks_mut(period.bytes().len());
    parts.for_each(|part| part.copy_from_slice(period.bytes()));
    whole
}

/// Requires `found` to be `expected` over and over, along the one axis on which it is longer.
fn require_repeats(expected: &Tensor, found: &Tensor) -> Result<(), String> {
    let axis = found.shape().iter().zip(expected.shape()).position(|(a, b)| a != b).unwrap_or(0);
    let outer: usize = expected.shape()[..axis].iter().product();
    let [short, long] = [expected, found].map(|it| it.bytes().chunks(it.bytes().len() / outer));
    let flat = |bytes: &[u8]| {
        Tensor::from_bytes(found.dtype(), &[bytes.len() / found.dtype().size()], bytes).unwrap()
    };
    for (mut right, repeats) in short.zip(long) {
        let expected = flat(right);
        for (count, part) in repeats.chunks(right.len()).enumerate() {
            if part != right {
                require_close(&expected, &flat(part), Tolerance { rtol: 4e-3, atol: 1e-6 })
                    .map_err(|difference| format!("in period {count}: {difference}"))?;
                right = part;
            }
        }
    }
    Ok(())
}
