//! A step while it is still taking in instructions.

use std::sync::Arc;

use super::coordinates::{Coordinates, permute};
use super::strided::outermost_first;
use super::{Affine, ExprId, Load, Loop, Region, Role, Work};
use crate::ir::Dim;

/// A position in the planner's list of groups.
pub type GroupId = usize;

/// A value that a group computes. Its coordinates take each of its elements exactly once, over all
/// of the group's loops or over all that are not reduced.
pub struct Member {
    pub at: Coordinates,
    pub expr: ExprId,
}

#[derive(Default)]
pub struct Group {
    /// Its loops lie in the order of the data in memory; they are sorted by role at the end.
    pub region: Region,
    /// Work that is not a region, and so takes in nothing.
    pub fixed: Option<Work>,
    pub members: Vec<Member>,
    /// Until the first value arrives, the coordinates at which it is wanted.
    pub seed: Option<Coordinates>,
    /// With the group's id as a tie-break, greater than that of each group that it reads.
    pub level: usize,
    pub has_readers: bool,
    /// The length and index of each axis that was last reduced. Windows and contractions have none.
    pub row: Vec<(Dim, Affine)>,
    pub origins: Vec<Arc<str>>,
}

impl Group {
    /// A group with a loop for each extent other than 1, and the counter of each extent.
    pub fn over(extents: impl IntoIterator<Item = (Dim, Role)>) -> (Self, Coordinates) {
        let all: Vec<_> = extents.into_iter().map(|(extent, role)| Loop { extent, role }).collect();
        let loops: Vec<_> = all.iter().filter(|each| each.extent != 1).cloned().collect();
        let mut positions = 0..;
        let counters =
            all.iter().map(|each| match (each.extent != 1).then(|| positions.next()).flatten() {
                Some(position) => Affine::counter(position, loops.len()),
                None => Affine::constant(0, loops.len()),
            });
        let counters = counters.collect();
        (Self { region: Region { loops, ..Region::default() }, ..Self::default() }, counters)
    }

    pub fn loops(&self) -> &[Loop] {
        &self.region.loops
    }

    pub fn reduced_loops(&self) -> Vec<usize> {
        (0..self.loops().len())
            .filter(|&position| self.loops()[position].role == Role::Reduced)
            .collect()
    }

    fn affines_mut(&mut self) -> impl Iterator<Item = &mut Affine> {
        let members =
            self.members.iter_mut().map(|member| &mut member.at).chain(&mut self.seed).flatten();
        self.region
            .affines_mut()
            .into_iter()
            .chain(members)
            .chain(self.row.iter_mut().map(|(_, index)| index))
    }

    /// Replaces a loop by two, of which the second has extent `inner`.
    pub fn split(&mut self, position: usize, inner: &Dim) {
        for affine in self.affines_mut() {
            affine.strides.insert(position, &affine.strides[position] * inner);
        }
        let Loop { extent, role } = self.region.loops[position].clone();
        self.region.loops[position].extent = inner.clone();
        self.region.loops.insert(position, Loop { extent: extent.floor_div(inner), role });
    }

    pub fn reorder(&mut self, order: &[usize]) {
        self.affines_mut().for_each(|affine| affine.strides = permute(&affine.strides, order));
        self.region.loops = permute(&self.region.loops, order);
    }

    /// Orders the loops as the data lies in the load that moves along most of them. This is what
    /// carries a convolution's channels-last layout through the operators after it.
    pub fn follow_widest_load(&mut self) {
        let region = &self.region;
        // A lookup moves its load along the loops in which its index changes.
        let moves = |load: &Load| {
            let mut strides = load.access.at.strides.clone();
            for (position, stride) in strides.iter_mut().enumerate() {
                if *stride == 0 && !load.lookups.is_empty() {
                    let varies = region.varies_along(position..position + 1);
                    let changing = load.lookups.iter().filter(|lookup| varies[lookup.index]);
                    let least = changing.map(|it| &it.stride).min_by_key(|it| it.estimate().abs());
                    *stride = least.cloned().unwrap_or(Dim::ZERO);
                }
            }
            strides
        };
        let reach = |strides: &Vec<Dim>| strides.iter().filter(|stride| **stride != 0).count();
        let all: Vec<_> = region.loads().map(moves).collect();
        if let Some(widest) = all.into_iter().rev().max_by_key(reach) {
            self.reorder(&outermost_first(widest));
        }
    }

    /// The order of a member's axes in which storing it walks memory as the loops do.
    pub fn natural_order(&self, member: usize) -> Vec<usize> {
        let loops = self.loops().len();
        let depth = |index: &Affine| (0..loops).rfind(|&position| index.depends_on(position));
        outermost_first(
            self.members[member]
                .at
                .iter()
                .map(|index| depth(index).map_or(0, |position| loops - position).into()),
        )
    }
}
