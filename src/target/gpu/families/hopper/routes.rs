//! The ways in which the right operand can reach the matrix cores.
//!
//! Split f32 takes twice the room. Only a few weights are therefore kept in that form.

use super::operands::Operand;
use crate::plan::Role;
use crate::target::gpu::codegen::Problem;
use crate::target::gpu::families::{cost, stream};
use crate::target::kernels::Packing;

/// Larger weights gain from being kept split only where threads gather, and have few registers to spare.
const SMALL_WEIGHT_BYTES: f64 = (1 << 20) as f64;
/// Up to this size, each run may split weights into its workspace.
const WORKSPACE_WEIGHT_BYTES: f64 = (16 << 20) as f64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Route {
    AsItLies,
    /// Weights always are, for wider stores, and once only.
    Packed,
    /// In tiles of so many columns, as the kernel for few rows packs them.
    Streamed(usize),
    SplitAtLoad,
    SplitInEachRun,
}

impl Route {
    pub fn all(problem: &Problem, right: &Operand, gathers: bool) -> Vec<Self> {
        if let Some(cut) = stream::shared_cut(problem, right.region) {
            return vec![Self::Streamed(cut.tile_columns())];
        }
        let bytes = cost::footprint(problem, right.region, &right.load.access);
        let buffer = &problem.buffers[right.load.access.buffer];
        let (is_weight, is_roomy) = (buffer.is_constant, buffer.packing == Packing::Roomy);
        let lies_well = !is_weight && right.as_it_lies().is_some();
        let is_fixed = [Role::Batch, Role::Column].map(|role| right.region.extent(role).constant());
        match (right.is_split, is_weight) {
            (false, _) => vec![if lies_well { Self::AsItLies } else { Self::Packed }],
            (true, false) if lies_well => vec![Self::AsItLies, Self::SplitInEachRun],
            (true, false) => vec![Self::Packed, Self::SplitInEachRun],
            (true, true) if is_roomy && (gathers || bytes <= SMALL_WEIGHT_BYTES) => {
                vec![Self::SplitAtLoad]
            }
            (true, true) if is_fixed.contains(&None) || bytes > WORKSPACE_WEIGHT_BYTES => {
                vec![Self::Packed]
            }
            (true, true) => vec![Self::Packed, Self::SplitInEachRun],
        }
    }

    pub fn streamed_columns(self) -> Option<usize> {
        if let Self::Streamed(columns) = self { Some(columns) } else { None }
    }

    pub fn is_split_ahead(self) -> bool {
        matches!(self, Self::SplitAtLoad | Self::SplitInEachRun)
    }

    /// How many times the operand's bytes a pack writes in each run.
    pub fn packed_planes(self, is_weight: bool) -> f64 {
        match self {
            Self::SplitInEachRun => 2.0,
            Self::Packed if !is_weight => 1.0,
            _ => 0.0,
        }
    }
}
