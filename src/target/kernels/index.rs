//! Index arithmetic, as text that is the same in HIP C++ and WGSL.
//!
//! Generated functions name a point by `row`, a struct that holds the part of each index that comes
//! from the row loops, and `column`, which counts through the other loops.

use super::Loops;
use crate::ir::Dim;
use crate::plan::{Affine, Region};

/// What a language has to supply.
pub trait PrintSizes {
    /// An `index_t`: a literal if the size is static.
    fn size(&mut self, dim: &Dim) -> String;

    /// Divides an `index_t` that is not negative. Sums and products of the result must wrap.
    fn quotient(&mut self, dividend: &str, by: &Dim) -> String;
}

pub struct Indexer<'a> {
    region: &'a Region,
    pub loops: Loops,
    /// The strides of each member of the row's struct, zero for the column loops.
    row_parts: Vec<Vec<Dim>>,
}

impl<'a> Indexer<'a> {
    pub fn new(region: &'a Region, loops: Loops) -> Self {
        Self { region, loops, row_parts: Vec::new() }
    }

    /// An `index_t` in terms of `row` and `column`.
    pub fn index(&mut self, source: &mut impl PrintSizes, affine: &Affine) -> String {
        let mut parts = Vec::new();
        let mut row_strides = affine.strides.clone();
        self.loops.columns.iter().for_each(|&position| row_strides[position] = Dim::ZERO);
        if row_strides.iter().any(|stride| *stride != 0) {
            let known = self.row_parts.iter().position(|strides| *strides == row_strides);
            parts.push(format!("row.at{}", known.unwrap_or(self.row_parts.len())));
            self.row_parts.extend(known.is_none().then_some(row_strides));
        }
        parts.extend(decode(source, self.region, "column", &self.loops.columns, &affine.strides));
        if affine.offset != 0 || parts.is_empty() {
            parts.push(source.size(&affine.offset));
        }
        parts.join(" + ")
    }

    /// The value of each member `at{n}` that indices have used, in terms of `batch` and `number`.
    pub fn row_members(&self, source: &mut impl PrintSizes) -> Vec<String> {
        let Loops { batch, rows, .. } = &self.loops;
        let member = |strides: &Vec<Dim>| {
            let groups = batch.iter().map(|batch| ("batch", batch)).chain([("number", rows)]);
            let parts = groups.filter_map(|(counter, group)| {
                decode(source, self.region, counter, group, strides)
            });
            parts.collect::<Vec<_>>().join(" + ")
        };
        self.row_parts.iter().map(member).collect()
    }
}

/// The part of an index that comes from a group of loops, given a counter that runs through them all.
///
/// With `q` as the counter divided by the extents inside a loop, that loop's own counter is
/// `q - extent * q_outer`. So the index is a sum of quotients, which all indices share, and the
/// term of a loop that is contiguous with the next one vanishes.
fn decode(
    source: &mut impl PrintSizes,
    region: &Region,
    counter: &str,
    group: &[usize],
    strides: &[Dim],
) -> Option<String> {
    let (mut terms, mut inside, mut span) = (Vec::new(), Dim::ONE, Dim::ZERO);
    for &position in group.iter().rev() {
        let (extent, stride) = (&region.loops[position].extent, &strides[position]);
        terms.push((inside.clone(), stride - &span));
        (inside, span) = (inside * extent, stride * extent);
    }
    terms.retain(|(_, factor)| *factor != 0);
    match &terms[..] {
        [] => None,
        // Signed arithmetic lets the compiler move constant offsets into the instructions.
        [(inside, factor)] if *inside == 1 => Some(format!("{counter} * {}", source.size(factor))),
        _ => {
            let products = terms.iter().map(|(inside, factor)| {
                format!("{} * {}", source.quotient(counter, inside), source.size(factor))
            });
            Some(format!("index_t({})", products.collect::<Vec<_>>().join(" + ")))
        }
    }
}
