//! The steps of a random graph that are one primitive each.

use hipwright::ir::{Dim, Op, Range, ReduceKind, ScalarOp, Shape, Symbol, Value};
use hipwright::tensor::Scalar;
use hipwright::{DType, Result};

use super::graph::Graph;
use super::layers;

type Step = fn(&mut Graph) -> Result<Value>;

/// Each step, and how often it is taken.
const STEPS: &[(Step, usize)] = &[
    (unary, 8),
    (binary, 14),
    (with_number, 4),
    (select, 4),
    (cast, 4),
    (reshape, 10),
    (permute, 10),
    (slice, 7),
    (broadcast, 3),
    (pad, 3),
    (concat, 5),
    (reduce, 7),
    (gather, 4),
    (add_position, 2),
    (scan, 1),
    (scatter, 1),
    (sort, 1),
    (non_zero, 1),
    (layers::dot, 8),
    (layers::convolution, 6),
    (layers::pool, 3),
    (layers::normalize, 4),
    (layers::gelu, 1),
    (layers::attention, 3),
    (layers::siblings, 2),
];

pub fn any(g: &mut Graph) -> Result<Value> {
    let weighted: Vec<_> = STEPS.iter().flat_map(|&(step, weight)| vec![step; weight]).collect();
    g.pick(&weighted)(g)
}

pub fn axis_of(g: &mut Graph, x: Value) -> usize {
    g.rng.usize(..g.b.rank(x))
}

pub fn reduction(g: &mut Graph) -> ReduceKind {
    use ReduceKind::*;
    g.pick(&[Sum, Sum, Sum, Sum, Max, Max, Min])
}

fn unary(g: &mut Graph) -> Result<Value> {
    use ScalarOp::*;
    let (b, x) = (g.b, g.operand(0..=6)?);
    if !b.dtype(x).is_float() {
        return b.pointwise(g.pick(&[Neg, Abs, Not]), vec![x.into()]);
    }
    let common = [Neg, Abs, Tanh, Sigmoid, Erf, Gelu, Exp, Sqrt, Log, Sin, Cos, Floor, Round];
    let rare = [Ceil, Expm1, Log1p, Tan, Asin, Acos, Atan, Sinh, Cosh, Asinh, Acosh, Atanh];
    let op = if g.one_in(6) { g.pick(&rare) } else { g.pick(&common) };
    // NaN spreads, and would hide the rest of the graph.
    let x = match op {
        // No noise comes as near to a pole as a fused kernel's unrounded operand may.
        _ if g.one_in(8) && op != Tan => Ok(x),
        Sqrt | Log | Log1p | Acosh => b.add(b.abs(x), 1.0),
        Exp | Expm1 | Sinh | Cosh | Asin | Acos | Atanh | Tan => b.mul(b.sin(x), 0.9),
        _ => Ok(x),
    };
    b.pointwise(op, vec![x.into()])
}

fn binary(g: &mut Graph) -> Result<Value> {
    use ScalarOp::*;
    let (b, x) = (g.b, g.operand(0..=6)?);
    let op = match b.dtype(x) {
        DType::Bool => g.pick(&[And, Or, Xor, Equal, Max]),
        dtype if dtype.is_float() => {
            g.pick(&[Add, Add, Add, Sub, Sub, Mul, Mul, Max, Min, Div, Less])
        }
        _ => g.pick(&[
            Add, Add, Sub, Mul, Max, Min, Div, Rem, Pow, And, Xor, ShiftLeft, ShiftRight, Equal,
            LessEqual,
        ]),
    };
    let mut y = g.like(b.dtype(x), &b.shape(x))?;
    if op == Div && b.dtype(x).is_float() {
        y = b.add(b.abs(y), 0.5)?;
    }
    let operands = if op != Div && g.one_in(2) { [y, x] } else { [x, y] };
    b.pointwise(op, operands.map(Into::into).into())
}

fn with_number(g: &mut Graph) -> Result<Value> {
    use ScalarOp::*;
    let x = g.number(0..=6)?;
    let (op, number) =
        (g.pick(&[Add, Sub, Mul, Div, Pow, Max, Rem]), g.pick(&[0.0, 1.0, 2.0, 3.0, 0.5, -1.0]));
    g.b.pointwise(op, vec![x.into(), number.into()])
}

fn select(g: &mut Graph) -> Result<Value> {
    let (b, x) = (g.b, g.operand(0..=6)?);
    let (dtype, shape) = (b.dtype(x), b.shape(x));
    let condition =
        if g.one_in(2) { g.like(DType::Bool, &shape) } else { b.less(x, g.like(dtype, &shape)) };
    b.select(condition, x, g.like(dtype, &shape))
}

fn cast(g: &mut Graph) -> Result<Value> {
    use DType::*;
    let x = g.operand(0..=6)?;
    let through =
        g.pick(&[F32, F32, F16, F16, BF16, F64, I64, I32, I16, I8, U8, U16, U32, U64, Bool]);
    let to = g.pick(&[through, g.dtype, g.b.dtype(x)]);
    g.b.cast(g.b.cast(x, through), to)
}

/// Regroups the prime factors of the shape, now and then in another order.
fn reshape(g: &mut Graph) -> Result<Value> {
    let x = g.operand(0..=6)?;
    let mut factors = Shape::new();
    for mut size in g.b.shape(x) {
        let mut primes = [2, 2, 2, 3, 5, 7].map(Dim::from);
        g.rng.shuffle(&mut primes);
        for prime in primes {
            if let Some(rest) =
                size.exact_div(&prime).filter(|rest| *rest != 0 && *rest != 1 && g.one_in(2))
            {
                factors.push(prime);
                size = rest;
            }
        }
        factors.push(size);
    }
    if g.one_in(5) {
        g.rng.shuffle(&mut factors);
    }
    let mut shape = Shape::new();
    for factor in factors {
        match shape.last_mut() {
            Some(last) if g.one_in(2) => *last = &*last * factor,
            _ => shape.push(factor),
        }
    }
    if g.one_in(4) {
        shape.insert(g.rng.usize(..=shape.len()), Dim::ONE);
    }
    g.b.reshape(x, &shape)
}

fn permute(g: &mut Graph) -> Result<Value> {
    let x = g.operand(2..=6)?;
    let mut axes: Vec<_> = (0..g.b.rank(x)).collect();
    g.rng.shuffle(&mut axes);
    g.b.permute(x, &axes)
}

fn slice(g: &mut Graph) -> Result<Value> {
    let x = g.operand(1..=6)?;
    let axis = axis_of(g, x);
    let size = g.b.shape(x)[axis].clone();
    let (skipped, step) =
        (size.floor_div(g.pick(&[2, 3, 5, 100])), g.pick(&[1, 1, 1, 1, 2, 3, -1, -2_i64]));
    let room = (&size - &skipped).ceil_div(step.abs());
    let length = g.pick(&[room.clone(), room.clone(), room.ceil_div(2), room.least(1)]);
    let start = if step > 0 { skipped } else { size - 1 - skipped };
    g.b.slice_axis(x, axis, Range { start, step, length })
}

fn broadcast(g: &mut Graph) -> Result<Value> {
    let x = g.operand(0..=4)?;
    let mut shape = g.b.shape(x);
    if !shape.contains(&Dim::ONE) {
        shape.insert(g.rng.usize(..=shape.len()), Dim::ONE);
    }
    let wide: Shape =
        shape.iter().map(|size| if *size == 1 { g.dim() } else { size.clone() }).collect();
    g.b.broadcast(g.b.reshape(x, &shape), &wide)
}

fn pad(g: &mut Graph) -> Result<Value> {
    let x = g.operand(1..=6)?;
    let mut amount = || Dim::from(g.pick(&[0, 0, 0, 0, 1, 2]));
    let amounts = (0..6).map(|_| (amount(), amount())).collect::<Vec<_>>()[..g.b.rank(x)].to_vec();
    let fill = Scalar::from_f64(g.b.dtype(x), g.pick(&[0.0, 0.0, 2.0]));
    g.b.instruction(Op::Pad { amounts, fill }, &[x])
}

fn concat(g: &mut Graph) -> Result<Value> {
    let (b, x) = (g.b, g.operand(1..=6)?);
    let (axis, mut parts) = (axis_of(g, x), vec![x]);
    for _ in 0..g.pick(&[1, 1, 1, 2, 5]) {
        let mut shape = b.shape(x);
        if g.one_in(2) {
            shape[axis] = g.dim();
        }
        parts.push(g.like(b.dtype(x), &shape)?);
    }
    g.rng.shuffle(&mut parts);
    b.concat(&parts, axis)
}

fn reduce(g: &mut Graph) -> Result<Value> {
    let (b, x) = (g.b, g.operand(1..=6)?);
    let axes: Vec<_> = (0..g.pick(&[1, 1, 2, 3])).map(|_| axis_of(g, x)).collect();
    let kind = if g.one_in(20) { ReduceKind::Product } else { reduction(g) };
    let reduced = b.reduce(kind, x, &axes)?;
    if g.one_in(3) { b.sub(x, reduced) } else { Ok(reduced) }
}

/// An axis of `x`, and indices for it and perhaps the next.
fn indices(g: &mut Graph, x: Value) -> Result<(usize, Vec<Value>)> {
    let (axis, rank, data) = (axis_of(g, x), g.rng.usize(..3), g.b.shape(x));
    if g.one_in(6) {
        return Ok((axis, vec![g.b.iota(&[data[axis].ceil_div(2), g.dim()], 0)?]));
    }
    let (shape, count) = (g.shape(rank), g.pick(&[1, 1, 1, 2]));
    let indices = data[axis..].iter().take(count).map(|bound| g.indices(&shape, bound));
    Ok((axis, indices.collect::<Result<_>>()?))
}

fn gather(g: &mut Graph) -> Result<Value> {
    let x = g.operand(1..=4)?;
    let (axis, indices) = indices(g, x)?;
    g.b.gather(x, axis, &indices)
}

fn scatter(g: &mut Graph) -> Result<Value> {
    let (b, x) = (g.b, g.operand(1..=4)?);
    let (axis, indices) = indices(g, x)?;
    let updates = g.like(b.dtype(x), &b.shape(b.gather(x, axis, &indices)?))?;
    let combine = g.one_in(2).then(|| reduction(g));
    b.instruction(Op::Scatter { axis, combine }, &[vec![x, updates], indices].concat())
}

fn add_position(g: &mut Graph) -> Result<Value> {
    let (b, x) = (g.b, g.number(1..=6)?);
    let (axis, shape) = (axis_of(g, x), b.shape(x));
    b.add(x, b.cast(b.sub(b.iota(&shape, axis), b.size(&shape[axis].floor_div(2))), b.dtype(x)))
}

fn scan(g: &mut Graph) -> Result<Value> {
    let x = g.operand(1..=6)?;
    g.b.instruction(Op::Scan { kind: reduction(g), axis: axis_of(g, x) }, &[x])
}

fn sort(g: &mut Graph) -> Result<Value> {
    let x = g.operand(1..=6)?;
    let axis = axis_of(g, x);
    let length = g.b.length(x, axis)?;
    let count = if g.one_in(2) { length.least(g.rng.i64(1..6)) } else { length };
    let results =
        g.b.instruction_results(Op::Sort { axis, descending: g.one_in(2), count }, &[x])?;
    Ok(g.pick(&results))
}

/// Cuts the graph into segments, and gives it a size that depends on data.
fn non_zero(g: &mut Graph) -> Result<Value> {
    let (rank, count) = (g.rng.usize(1..3), Symbol::new(&format!("count{}", g.step)));
    let shape: Shape = (0..rank).map(|_| g.dim().least(20)).collect();
    let flags = g.like(DType::Bool, &shape)?;
    let total =
        g.b.reduce(ReduceKind::Sum, g.b.cast(flags, DType::I64), &Vec::from_iter(0..rank))?;
    g.b.instruction(Op::BindSizes(vec![count.clone()]), &[total])?;
    g.b.cast(g.b.instruction(Op::NonZero { count: count.into() }, &[flags]), g.dtype)
}
