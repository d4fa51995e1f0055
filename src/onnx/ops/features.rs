//! Feature extraction on numbers: n-gram counts, and the plainest operators of `ai.onnx.ml`.

use super::{Lowering::One, Node, Table};
use crate::error::require;
use crate::ir::{Builder, Dim, ReduceKind, Value};
use crate::{DType, Error, Result, Tensor};

pub const OPERATORS: Table = &[
    ("TfIdfVectorizer", One(tf_idf)),
    ("ai.onnx.ml.ArrayFeatureExtractor", One(extract_features)),
    ("ai.onnx.ml.Binarizer", One(binarize)),
];

fn extract_features(b: &Builder, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    let x = if b.rank(x) < 2 { b.unsqueeze(b.flatten(x), 0)? } else { x };
    b.gather(x, b.rank(x) - 1, &[b.flatten(node.input(1))?])
}

fn binarize(b: &Builder, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    b.cast(b.less(node.float("threshold", 0.0), super::elementwise::real(b, x)), b.dtype(x))
}

fn tf_idf(b: &Builder, node: &Node) -> Result<Value> {
    let x = b.cast(node.input(0), DType::I64)?;
    let pool = node
        .ints("pool_int64s")
        .ok_or_else(|| Error::unsupported("n-grams of strings are not supported"))?;
    let (starts, places) =
        (&node.required("ngram_counts")?.ints, &node.required("ngram_indexes")?.ints);
    let lengths = node.count("min_gram_length", None)?..=node.count("max_gram_length", None)?;
    let (last, ends) =
        (node.axis(-1, x)?, starts.iter().skip(1).map(|&end| end as usize).chain([pool.len()]));
    let none = |count: &Dim| {
        b.zeros(DType::F32, &[&b.shape(x)[..last], std::slice::from_ref(count)].concat())
    };
    let mut counts = Vec::new();
    for (length, (&start, end)) in (1..).zip(starts.iter().zip(ends)) {
        let grams = pool.get(start as usize..end);
        let grams =
            grams.ok_or_else(|| Error::invalid_model("`ngram_counts` does not fit the pool"))?;
        let grams = b.literal(Tensor::from_slice(&[grams.len() / length, length], grams)?)?;
        let skips = if length == 1 { 0 } else { node.int("max_skip_count", 0) };
        require!(skips < 1 << 12, "`max_skip_count` is past the limit of 4095");
        let mut steps = (1..=skips + 1).filter(|_| lengths.contains(&length));
        counts.push(steps.try_fold(none(&b.length(grams, 0)?)?, |sum, step| {
            b.add(sum, occurrences(b, x, grams, step))
        })?);
    }
    let empty = none(&(Dim::from(places.iter().copied().max().unwrap_or(-1)) + 1))?;
    let places = b.literal(Tensor::from_slice(&[places.len()], places)?)?;
    let counts = super::indexing::scatter(
        b,
        empty,
        last,
        &[places],
        b.concat(&counts, last)?,
        Some(ReduceKind::Sum),
    )?;
    let weighted = |x: Value| match node.attribute("weights") {
        Some(weights) => {
            b.mul(x, b.literal(Tensor::from_slice(&[weights.floats.len()], &weights.floats)?))
        }
        None => Ok(x),
    };
    match node.text("mode", "") {
        "TF" => Ok(counts),
        "IDF" => weighted(b.min(counts, 1)?),
        "TFIDF" => weighted(counts),
        _ => Err(node.unknown("mode")),
    }
}

/// How often each row of `grams` occurs along the last axis of `x`, with its items `step` apart.
fn occurrences(b: &Builder, x: Value, grams: Value, step: i64) -> Result<Value> {
    let (last, length) = (b.rank(x) - 1, b.length(grams, 1)?);
    let starts = (b.length(x, last)? - (&length - 1) * step).greatest(0);
    let first = b.positions(&starts, 0, 3);
    let items = b.gather(x, last, &[b.add(first, b.mul(b.positions(&length, 2, 3), step))?]);
    let matches = b.reduce(ReduceKind::Min, b.equal(items, grams), &[last + 2]);
    b.squeeze(b.reduce(ReduceKind::Sum, b.cast(matches, DType::F32), &[last]), &[last, last + 2])
}
