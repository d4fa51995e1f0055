//! How a convolution's groups lie in the lanes of a register.

use std::sync::Arc;

use crate::Result;
use crate::plan::{Region, Role};
use crate::target::cpu::binder::Binder;
use crate::target::cpu::gemm::{Operation, Panels, Problem};
use crate::target::cpu::memory::Pages;
use crate::target::cpu::nest::evaluate;
use crate::target::cpu::simd::Isa;

/// The input channels that a register of outputs reads at a time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reads {
    /// Each lane reads the channel in its own place.
    Own,
    /// The lanes are one group, and all read the same channel.
    One,
    /// The lanes are several groups, and each reads a channel in the place of one of its group.
    Neighbours,
}

pub struct Groups {
    pub reads: Reads,
    count: usize,
    outputs: usize,
    /// From a group's first input channel to the next group's.
    pub stride: isize,
    /// The input channels of a group, the step between them, and their loop if they are several.
    pub members: usize,
    pub member_stride: isize,
    pub member_loop: Option<usize>,
}

impl Groups {
    /// Gives nothing if the groups do not fill registers evenly.
    pub fn of(problem: &Problem, binder: &Binder) -> Result<Option<Self>> {
        let Problem { loops, left, .. } = problem;
        let is_unguarded =
            |at: &usize| !left.guards.iter().any(|guard| guard.index.depends_on(*at));
        let with_role =
            |role: Role| Vec::from_iter((0..loops.len()).filter(|&at| loops[at].role == role));
        let [batch, columns, reduced] = [Role::Batch, Role::Column, Role::Reduced].map(with_role);
        if batch.len() > 1 || columns.len() != 1 || !batch.iter().all(is_unguarded) {
            return Ok(None);
        }
        let measure = |at: Option<usize>| match at {
            Some(at) => Ok((
                loops[at].extent.evaluate_extent(binder.sizes)?,
                evaluate(&left.access.at.strides[at], binder.sizes)?,
            )),
            None => Result::<_>::Ok((1, 0)),
        };
        let member_loop =
            reduced.last().copied().filter(is_unguarded).filter(|_| reduced.len() > 1);
        let member_loop = member_loop.filter(|_| problem.operation == Operation::Floats);
        let ((count, stride), (outputs, _)) =
            (measure(batch.first().copied())?, measure(Some(columns[0]))?);
        let ((members, member_stride), lanes) = (measure(member_loop)?, binder.isa.lanes());
        let adjoin = member_stride == 1 && stride == members as isize;
        let reads = match problem.operation {
            Operation::Depthwise => Reads::Own,
            Operation::Floats if outputs == lanes || (count == 1 && outputs < lanes) => Reads::One,
            Operation::Floats if adjoin && members == outputs && lanes.is_multiple_of(outputs) => {
                Reads::Neighbours
            }
            _ => return Ok(None),
        };
        Ok(Some(Self { reads, count, outputs, stride, members, member_stride, member_loop }))
    }

    pub fn channels(&self) -> usize {
        self.count * self.outputs
    }

    /// The packed weights as the kernel reads them. Groups that share registers are put side by side.
    pub fn panels(
        &self,
        packed: &Arc<Pages>,
        depth: usize,
        isa: Isa,
    ) -> Result<(Arc<Pages>, Panels)> {
        let apart = Panels::new(isa, Operation::Floats, depth, self.outputs);
        if self.reads != Reads::Neighbours {
            return Ok((packed.clone(), apart));
        }
        let joined = Panels { columns: self.channels(), ..apart };
        let mut pages = Pages::new(4 * joined.words())?;
        for (group, channel) in (0..self.channels()).step_by(self.outputs).enumerate() {
            let from = apart.panel(packed.as_ptr::<f32>().cast_mut(), group, 0);
            let to = joined.panel(pages.as_mut_ptr(), 0, channel / joined.width);
            for row in 0..depth {
                // SAFETY: both have a row for each term, and a group lies within one panel.
                unsafe {
                    to.at(row, channel % joined.width).copy_from(from.at(row, 0), self.outputs)
                };
            }
        }
        Ok((pages.into(), joined))
    }
}

/// The region with the loop over its groups, if it has one, as the outermost of its columns.
pub fn as_columns(region: &Region) -> Region {
    let mut moved = region.clone();
    let (batch, end) = (region.loops_of(Role::Batch), region.loops_of(Role::Row).end);
    moved.loops[batch.clone()].iter_mut().for_each(|each| each.role = Role::Column);
    moved.loops[..end].rotate_left(batch.len());
    moved
        .affines_mut()
        .into_iter()
        .for_each(|affine| affine.strides[..end].rotate_left(batch.len()));
    moved
}
