//! Operators that make a tensor from attributes and sizes.

use super::Lowering::{Items, One};
use super::{Item, Node, Table};
use crate::error::require;
use crate::ir::{Builder, Dim, Value};
use crate::onnx::{node, tensor};
use crate::tensor::Scalar;
use crate::{DType, Error, Result, Tensor};

pub const OPERATORS: Table = &[
    ("Constant", Items(constant)),
    ("ConstantOfShape", Items(constant_of_shape)),
    ("EyeLike", One(eye_like)),
    ("OneHot", One(one_hot)),
    ("Range", One(range)),
    ("Shape", One(shape)),
    ("Size", One(|b, node| b.size(&b.ty(node.input(0)?).elements()))),
    ("com.microsoft.Range", One(range)),
];

fn constant(_: &Builder, node: &Node) -> Result<Vec<Item>> {
    let [attribute] = &node.proto.attribute[..] else {
        return Err(Error::invalid_model("a constant needs exactly one attribute"));
    };
    let data = node.scope.import.model.data.as_deref();
    let tensor = match (attribute.name.as_str(), &attribute.t, &attribute.sparse_tensor) {
        (_, Some(dense), _) => tensor::decode(dense, data)?,
        (_, _, Some(sparse)) => tensor::decode_sparse(sparse, data)?,
        ("value_float", ..) => Tensor::scalar(Scalar::new(attribute.f.unwrap_or(0.0))),
        ("value_floats", ..) => Tensor::from_slice(&[attribute.floats.len()], &attribute.floats)?,
        ("value_int", ..) => Tensor::scalar(Scalar::new(attribute.i.unwrap_or(0))),
        ("value_ints", ..) => Tensor::from_slice(&[attribute.ints.len()], &attribute.ints)?,
        (name, ..) => {
            return Err(Error::unsupported(format!("{name:?} is not a numeric constant")));
        }
    };
    Ok(vec![node.scope.literal(tensor)?])
}

fn constant_of_shape(b: &Builder, node: &Node) -> Result<Vec<Item>> {
    let fill = match node.attribute("value").and_then(|value| value.t.as_ref()) {
        Some(proto) => tensor::decode(proto, node.scope.import.model.data.as_deref())?,
        None => Tensor::scalar(Scalar::new(0f32)),
    };
    require!(fill.len() == 1, "`value` must hold one element, not {}", fill.len());
    let shape = node.scope.sizes(node.input(0)?)?;
    Ok(vec![Item::Tensor(b.full(fill.get(0), &shape)?, fill.narrow())])
}

fn eye_like(b: &Builder, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    let shape: [_; 2] = node.dims(x)?;
    let diagonal = b.equal(b.sub(b.iota(&shape, 1), b.iota(&shape, 0)), node.int("k", 0));
    b.cast(diagonal, node.dtype("dtype", b.dtype(x))?)
}

fn one_hot(b: &Builder, node: &Node) -> Result<Value> {
    let [indices, depth, values] = node.first()?;
    let depth = node.scope.size(b.cast(depth, DType::I64)?)?;
    let rank = b.rank(indices) + 1;
    let axis = node::axis(node.int("axis", -1), rank)?;
    let mut indices = b.unsqueeze(b.cast(indices, DType::I64), axis)?;
    if node.opset >= 11 {
        indices = b.select(b.less(indices, 0), b.add(indices, b.size(&depth)), indices)?;
    }
    let hot = b.equal(indices, b.positions(&depth, axis, rank));
    b.select(hot, b.index(values, 0, 1), b.index(values, 0, 0))
}

fn range(b: &Builder, node: &Node) -> Result<Value> {
    let scalar = |position| b.widen(b.reshape(node.input(position), &[]));
    let (start, limit) = (scalar(0)?, scalar(1)?);
    let dtype = b.dtype(start);
    let step = node.optional(2).map_or_else(|| b.number(&Dim::ONE, dtype), |_| scalar(2))?;
    let fixed_step = node.scope.constant(step)?.map(|step| step.get(0));
    require!(fixed_step.is_none_or(|step| step.to_f64() != 0.0), "the step of a range cannot be 0");
    // The distance between two narrow integers may not fit their type.
    let wide = if dtype.is_float() { dtype } else { DType::I64 };
    let span = b.sub(b.cast(limit, wide), b.cast(start, wide))?;
    let length = match (node.scope.known(span).as_deref(), fixed_step) {
        (Some([span]), Some(step)) => -&(-span).floor_div(step.to_i128() as i64),
        _ => {
            let count = b.ceil(b.div(b.cast(span, DType::F64), b.cast(step, DType::F64)));
            node.scope.size(b.max(b.cast(count, DType::I64), 0)?)?
        }
    };
    let steps = b.cast(b.iota(&[length.greatest(0)], 0), dtype);
    b.cast(b.add(start, b.mul(steps, step)), b.dtype(node.input(0)?))
}

fn shape(b: &Builder, node: &Node) -> Result<Value> {
    let shape = b.shape(node.input(0)?);
    let rank = shape.len() as i64;
    let bound = |axis: i64| (if axis < 0 { axis + rank } else { axis }).clamp(0, rank) as usize;
    let kept = bound(node.int("start", 0))..bound(node.int("end", rank));
    node.scope.vector(shape.get(kept).unwrap_or_default())
}
