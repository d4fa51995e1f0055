//! Turns groups into steps: orders them, drops what nothing reads, and simplifies each region.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rustc_hash::FxHashMap;

use super::group::{Group, GroupId};
use super::strided::outermost_first;
use super::{Buffer, Home, Plan, Region, Role, Step, Work};

pub fn finish(mut buffers: Vec<Buffer>, groups: Vec<Group>) -> Plan {
    let mut is_read: Vec<_> =
        buffers.iter().map(|buffer| matches!(buffer.home, Home::Output(_))).collect();
    let mut groups: Vec<_> = groups.into_iter().enumerate().collect();
    groups.sort_by_key(|(id, group)| Reverse((group.level, *id)));
    let mut steps = Vec::new();
    for (id, mut group) in groups {
        group.region.stores.retain(|store| is_read[store.access.buffer]);
        let origins = std::mem::take(&mut group.origins).into();
        let work = group.fixed.take().unwrap_or_else(|| Work::Region(simplify(group)));
        if work.writes().iter().any(|&buffer| is_read[buffer]) {
            work.reads().into_iter().for_each(|buffer| is_read[buffer] = true);
            steps.push((id, Step { work, origins }));
        }
    }
    // Buffers keep their numbers, but an unread weight must not be uploaded.
    for (buffer, _) in buffers.iter_mut().zip(is_read).filter(|(_, is_read)| !is_read) {
        if matches!(buffer.home, Home::Constant(_)) {
            *buffer = Buffer { elements: 0.into(), home: Home::Arena, ..*buffer };
        }
    }
    steps.reverse();
    Plan { steps: schedule(steps, buffers.len()), buffers, caches: Vec::new() }
}

/// Reorders steps, each with its group, that are in a valid order: runs the earliest group whose
/// inputs are ready, which keeps close to the model's own order. A buffer that grows has later
/// writers too, whose parts a reader does not need.
fn schedule(steps: Vec<(GroupId, Step)>, buffers: usize) -> Vec<Step> {
    let (mut writers, mut readers) = (vec![Vec::new(); buffers], vec![Vec::new(); steps.len()]);
    let mut waiting = vec![0; steps.len()];
    for (position, (_, step)) in steps.iter().enumerate() {
        for buffer in step.reads() {
            writers[buffer].iter().for_each(|&writer: &usize| readers[writer].push(position));
            waiting[position] += writers[buffer].len();
        }
        step.writes().into_iter().for_each(|buffer| writers[buffer].push(position));
    }
    let ticket = |position: usize| Reverse((steps[position].0, position));
    let mut ready: BinaryHeap<_> =
        (0..steps.len()).filter(|&position| waiting[position] == 0).map(ticket).collect();
    let mut scheduled = Vec::new();
    while let Some(Reverse((_, position))) = ready.pop() {
        for &reader in &readers[position] {
            waiting[reader] -= 1;
            if waiting[reader] == 0 {
                ready.push(ticket(reader));
            }
        }
        scheduled.push(steps[position].1.clone());
    }
    scheduled
}

fn simplify(mut group: Group) -> Region {
    group.region.drop_unused();
    let region = &group.region;
    // A product's rows follow its left operand, so that they merge into one loop where they can.
    let leader = match (&region.contraction, region.stores.first()) {
        (Some(contraction), _) if contraction.left.guards.is_empty() => {
            Some(&contraction.left.access)
        }
        (None, Some(store)) if group.reduced_loops().is_empty() => Some(&store.access),
        _ => None,
    };
    let by_stride = leader.map(|access| outermost_first(access.at.strides.clone()));
    let mut order: Vec<_> = (0..region.loops.len()).collect();
    order.sort_by_key(|&position| {
        let role = region.loops[position].role;
        (role, by_stride.iter().flatten().position(|&other| role == Role::Row && other == position))
    });
    group.reorder(&order);
    group.region.merge_loops();
    group.region
}

impl Region {
    /// Removes expressions that no store needs, and repeated ones.
    pub fn drop_unused(&mut self) {
        let mut needed = vec![false; self.body.len()];
        self.stores.iter().for_each(|store| needed[store.value] = true);
        for position in (0..self.body.len()).rev() {
            if needed[position] {
                self.body[position]
                    .expr
                    .operands()
                    .into_iter()
                    .for_each(|operand| needed[operand] = true);
            }
        }
        let (mut known, mut renamed) = (FxHashMap::default(), vec![0; needed.len()]);
        for (position, mut typed) in std::mem::take(&mut self.body)
            .into_iter()
            .enumerate()
            .filter(|(position, _)| needed[*position])
        {
            typed.expr = typed.expr.renamed(&renamed);
            renamed[position] = *known.entry(typed).or_insert_with_key(|typed| {
                self.body.push(typed.clone());
                self.body.len() - 1
            });
        }
        self.stores.iter_mut().for_each(|store| store.value = renamed[store.value]);
    }

    /// Joins neighbouring loops of one role that every address walks as one.
    pub fn merge_loops(&mut self) {
        for outer in (0..self.loops.len().saturating_sub(1)).rev() {
            let inner = self.loops[outer + 1].clone();
            let same_role = self.loops[outer].role == inner.role;
            let affines = self.affines_mut();
            if same_role
                && affines.iter().all(|affine| {
                    affine.strides[outer] == &affine.strides[outer + 1] * &inner.extent
                })
            {
                affines.into_iter().for_each(|affine| drop(affine.strides.remove(outer)));
                self.loops[outer].extent = self.loops.remove(outer).extent * inner.extent;
            }
        }
    }
}
