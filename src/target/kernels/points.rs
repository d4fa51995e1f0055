//! What a printer decides about a region, in any language. Its code handles a few consecutive points
//! at once, its lanes.

use std::collections::BTreeSet;

use super::index::Indexer;
use super::{Arithmetic, Lanes, Loops, power_of_two_factor};
use crate::DType;
use crate::plan::{Access, ExprId, Load, Region};

/// The widest load or store.
const CHUNK_BYTES: usize = 16;

pub struct Points<'a> {
    pub region: &'a Region,
    pub lanes: Lanes,
    pub indexer: Indexer<'a>,
    pub arithmetic: Arithmetic<'a>,
    varies: Vec<bool>,
}

impl<'a> Points<'a> {
    pub fn new(region: &'a Region, loops: Loops, lanes: Lanes) -> Self {
        let (indexer, arithmetic) = (Indexer::new(region, loops), Arithmetic::new(region));
        Self { region, lanes, indexer, arithmetic, varies: lanes.varying(region) }
    }

    /// Whether an expression may differ between lanes.
    pub fn varies(&self, id: ExprId) -> bool {
        self.varies[id]
    }

    /// `roots` and what they are computed from, as far back as expressions that are `known`.
    pub fn sources(
        &self,
        roots: impl IntoIterator<Item = ExprId>,
        is_known: impl Fn(ExprId) -> bool,
    ) -> BTreeSet<ExprId> {
        let (mut all, mut pending) = (BTreeSet::new(), Vec::from_iter(roots));
        while let Some(id) = pending.pop() {
            if all.insert(id) && !is_known(id) {
                pending.extend(self.region.body[id].expr.operands());
            }
        }
        all
    }

    /// How many lanes a load has: one if all would be equal.
    pub fn loaded_lanes(&self, load: &Load) -> usize {
        let mut indices = load.guards.iter().map(|guard| &guard.index).chain([&load.access.at]);
        let varies =
            indices.any(|affine| self.lanes.stride(affine) != 0) || self.looks_up_by_lane(load);
        if varies { self.lanes.count } else { 1 }
    }

    pub fn stored_lanes(&self, access: &Access) -> usize {
        if self.lanes.stride(&access.at) == 0 { 1 } else { self.lanes.count }
    }

    /// Whether one test of its guards and lookups serves all lanes.
    pub fn is_uniform(&self, load: &Load) -> bool {
        load.guards.iter().all(|guard| self.lanes.agree_on(guard)) && !self.looks_up_by_lane(load)
    }

    /// How many lanes one instruction can move.
    pub fn run(&self, access: &Access, dtype: DType) -> usize {
        self.lanes.run(&access.at, CHUNK_BYTES / dtype.size())
    }

    /// The same for a load, whose guards and lookups may allow fewer.
    pub fn loaded_run(&self, load: &Load, dtype: DType) -> usize {
        let widest = if self.is_uniform(load) { self.run(&load.access, dtype) } else { 1 };
        load.lookups.iter().fold(widest, |run, lookup| power_of_two_factor(&lookup.stride, run))
    }

    fn looks_up_by_lane(&self, load: &Load) -> bool {
        load.lookups.iter().any(|lookup| self.varies[lookup.index])
    }
}
