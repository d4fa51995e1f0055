//! Einsum, as contractions from left to right.

use super::{Lowering::One, Node, Table};
use crate::Result;
use crate::error::require;
use crate::ir::{BatchIndex, BoundIndex, Builder, Dim, FreeIndex, Indices, ReduceKind, Value};

pub const OPERATORS: Table = &[("Einsum", One(einsum))];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    /// An axis of the ellipsis, by its negative distance from the ellipsis's end.
    Batch(isize),
    Letter(char),
}

/// A tensor with a label for each axis.
struct Term {
    value: Value,
    labels: Vec<Label>,
}

fn einsum(b: &Builder, node: &Node) -> Result<Value> {
    let (inputs, equation) = (node.all()?, node.text("equation", "").replace(' ', ""));
    let (left, right) =
        equation.split_once("->").map_or((&*equation, None), |(left, right)| (left, Some(right)));
    require!(
        left.split(',').count() == inputs.len(),
        "{equation:?} does not have {} inputs",
        inputs.len()
    );
    let mut terms = Vec::new();
    for (text, &value) in left.split(',').zip(&inputs) {
        let labels = labels(text, b.rank(value).saturating_sub(text.replace("...", "").len()))?;
        require!(
            labels.len() == b.rank(value),
            "{text:?} does not fit the shape {:?}",
            b.shape(value)
        );
        terms.push(Term { value, labels });
    }
    let mut all: Vec<_> = terms.iter().flat_map(|term| term.labels.clone()).collect();
    all.sort_unstable();
    let runs = all.chunk_by(|a, b| a == b);
    let batch = runs.clone().filter(|run| matches!(run[0], Label::Batch(_))).count();
    let output = match right {
        Some(text) => labels(text, batch)?,
        None => runs
            .filter(|run| run.len() == 1 || matches!(run[0], Label::Batch(_)))
            .map(|run| run[0])
            .collect(),
    };
    require!(
        output.iter().all(|label| all.contains(label)),
        "{equation:?} has an output label that no input has"
    );

    let mut result = diagonal(b, terms.remove(0))?;
    while !terms.is_empty() {
        let next = diagonal(b, terms.remove(0))?;
        let needed: Vec<_> =
            terms.iter().flat_map(|term| &term.labels).chain(&output).copied().collect();
        result = contract(b, result, next, &needed)?;
    }
    b.cast(arranged(b, &sum_except(b, result, &output)?, &output), b.dtype(inputs[0]))
}

fn labels(text: &str, batch: usize) -> Result<Vec<Label>> {
    let (before, after) = text.split_once("...").unwrap_or((text, ""));
    let valid = before.chars().chain(after.chars()).all(|letter| letter.is_ascii_alphabetic());
    require!(valid, "{text:?} is not letters with at most one ellipsis");
    let batch = (if text.contains("...") { -(batch as isize) } else { 0 }..0).map(Label::Batch);
    Ok(before
        .chars()
        .map(Label::Letter)
        .chain(batch)
        .chain(after.chars().map(Label::Letter))
        .collect())
}

impl Term {
    fn axis(&self, label: &Label) -> Option<usize> {
        self.labels.iter().position(|own| own == label)
    }

    fn only(&self, keep: impl Fn(&Label) -> bool) -> Vec<Label> {
        self.labels.iter().copied().filter(keep).collect()
    }

    fn sizes(&self, b: &Builder, labels: &[Label]) -> Vec<Dim> {
        labels
            .iter()
            .filter_map(|label| self.axis(label))
            .map(|axis| b.shape(self.value)[axis].clone())
            .collect()
    }
}

fn arranged(b: &Builder, term: &Term, labels: &[Label]) -> Result<Value> {
    b.permute(term.value, &Vec::from_iter(labels.iter().filter_map(|label| term.axis(label))))
}

/// Takes the diagonal wherever a label repeats.
fn diagonal(b: &Builder, term: Term) -> Result<Term> {
    let mut labels = term.labels.clone();
    labels.sort_unstable();
    labels.dedup();
    if labels.len() == term.labels.len() {
        return Ok(term);
    }
    let shape = term.sizes(b, &labels);
    let indices = term
        .labels
        .iter()
        .map(|label| b.iota(&shape, labels.partition_point(|other| other < label)));
    Ok(Term { value: b.gather(term.value, 0, &indices.collect::<Result<Vec<_>>>()?)?, labels })
}

fn sum_except(b: &Builder, term: Term, kept: &[Label]) -> Result<Term> {
    let axes: Vec<_> =
        (0..term.labels.len()).filter(|&axis| !kept.contains(&term.labels[axis])).collect();
    let value = b.squeeze(b.reduce(ReduceKind::Sum, term.value, &axes), &axes)?;
    Ok(Term { value, labels: term.only(|label| kept.contains(label)) })
}

fn contract(b: &Builder, x: Term, y: Term, needed: &[Label]) -> Result<Term> {
    // A summed axis of length 1 broadcasts, so the other side's axis is summed by itself.
    let shared = |label: &Label| {
        [&x, &y]
            .iter()
            .all(|term| term.axis(label).is_some() && term.sizes(b, &[*label]) != [Dim::ONE])
    };
    let kept = [x.only(shared), needed.to_vec()].concat();
    let (x, y) = (sum_except(b, x, &kept)?, sum_except(b, y, &kept)?);
    let batch = x.only(|label| y.axis(label).is_some() && needed.contains(label));
    let summed = x.only(|label| !needed.contains(label));
    let (rows, columns) =
        (x.only(|label| y.axis(label).is_none()), y.only(|label| x.axis(label).is_none()));
    let labels = [&batch[..], &rows, &columns].concat();
    let mut indices = Indices::default();
    for (d, label) in labels.iter().enumerate() {
        match (x.axis(label), y.axis(label)) {
            (Some(a), Some(b)) => indices.batch.push(BatchIndex { a, b, c: d, d }),
            (a, b) => {
                indices.free.extend(a.or(b).map(|i| FreeIndex { is_a: a.is_some(), i, c: d, d }))
            }
        }
    }
    let bound = summed.iter().filter_map(|label| x.axis(label).zip(y.axis(label)));
    indices.bound.extend(bound.map(|(a, b)| BoundIndex { a, b, mirrored: [false; 2] }));
    let dtype = b.dtype(x.value);
    let value = b.cast(b.contract(x.value, y.value, &indices, dtype), dtype)?;
    Ok(Term { value, labels })
}
