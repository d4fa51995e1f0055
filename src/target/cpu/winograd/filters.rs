//! Decides which convolutions gain from Winograd's method, and transforms their weights.

use super::transform::filter_weight;
use crate::ir::Dim;
use crate::plan::Role;
use crate::target::cpu::Cpu;
use crate::target::cpu::finish::{Finish, Matrix};
use crate::target::cpu::gemm::{Operation, Packer, Panels, Problem, multiply};
use crate::target::cpu::memory::{Address, CACHED, Pages, Workspace};
use crate::target::cpu::tile::Size;
use crate::{DType, Result};

/// With fewer channels on either side, the transforms cost more than they save.
const FEW_CHANNELS: usize = 16;

/// With fewer tiles, reading the larger weights costs more than the products that they save.
const FEW_TILES: usize = 12;

/// The products that take as long as transforming one value along one axis. Two axes share the overhead.
const TRANSFORM_COST: usize = 44;

/// In percent of the direct cost. A smaller gain is not worth holding large weights twice.
const WORTHWHILE: usize = 70;

/// The largest transformed weights of one convolution, in words.
const LARGEST: usize = 5 << 20;

/// How the transform treats one axis of the image.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Axis {
    pub taps: usize,
    pub dilation: usize,
    pub points: usize,
    /// The outputs of one tile.
    pub outputs: usize,
}

impl Axis {
    /// Stands in for the first axis of a convolution that has only one.
    const ABSENT: Self = Self { taps: 1, dilation: 1, points: 1, outputs: 1 };

    /// The taps that one transform covers.
    pub fn piece(&self) -> usize {
        self.points + 1 - self.outputs
    }

    /// A longer filter is a sum of shorter ones, whose inputs count as further channels.
    pub fn pieces(&self) -> usize {
        self.taps.div_ceil(self.piece())
    }

    /// Tiles interleave under dilation. A group of them covers this many outputs, without gaps.
    pub fn group(&self) -> usize {
        self.outputs * self.dilation
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Scheme {
    pub axes: [Axis; 2],
    pub channels: usize,
}

impl Scheme {
    /// For an ungrouped channels-last f32 convolution of stride 1: 3x3, or along one axis.
    pub fn choose(problem: &Problem, cpu: &Cpu) -> Option<Self> {
        let (region, left) = (problem.region, problem.left);
        let (rows, reduced) = (region.loops_of(Role::Row), region.loops_of(Role::Reduced));
        let count = |dim: &Dim| usize::try_from(dim.constant()?).ok();
        let rank =
            reduced.len().checked_sub(1).filter(|rank| (1..=rows.len().min(2)).contains(rank))?;
        let (channels, columns) =
            (count(&region.loops[reduced.end - 1].extent)?, count(&region.extent(Role::Column))?);
        let strides = &left.access.at.strides;
        let suits = problem.operation == Operation::Floats
            && left.fill.dtype() == DType::F32
            && rows.start == 0
            && strides[reduced.end - 1] == 1
            && channels.min(columns) >= FEW_CHANNELS;

        // The loops of each axis: its position, then its tap.
        let pairs: Vec<_> =
            (0..rank).map(|axis| (rows.end - rank + axis, reduced.start + axis)).collect();
        let mut axes = [Axis::ABSENT; 2];
        for (axis, &(position, tap)) in axes[2 - rank..].iter_mut().zip(&pairs) {
            axis.taps = count(&region.loops[tap].extent)?;
            axis.dilation = count(&strides[tap].exact_div(&strides[position])?)?;
        }
        let slides_along_one_axis = |guard: &crate::plan::Guard| {
            let steps = &guard.index.strides;
            let follows = |(&(position, tap), axis): (&(usize, usize), &Axis)| {
                steps[position] == 1 && count(&steps[tap]) == Some(axis.dilation)
            };
            steps.iter().filter(|step| **step != 0).count() == 2
                && pairs.iter().zip(&axes[2 - rank..]).any(follows)
        };
        let interleaved = axes[0].dilation.saturating_mul(axes[1].dilation);
        if !(suits
            && (1..=32).contains(&interleaved)
            && left.guards.iter().all(slides_along_one_axis))
        {
            return None;
        }

        let choices: &[(usize, usize)] = match axes.map(|axis| axis.taps) {
            [3, 3] => &[(6, 4), (4, 2)],
            [1, taps] if taps >= 3 => &[(6, 4), (6, 3), (6, 2)],
            _ => return None,
        };
        // A symbolic image is taken to be large, and a symbolic batch to be one image.
        let extents =
            pairs.iter().map(|&(position, _)| count(&region.loops[position].extent).unwrap_or(240));
        let images: usize =
            region.loops[..rows.end - rank].iter().filter_map(|each| count(&each.extent)).product();
        let outputs = images * extents.clone().product::<usize>();
        let words = axes[0].taps * axes[1].taps * channels * columns;
        let direct = (outputs + FEW_TILES) * words;
        let limit = if words > CACHED { direct / 100 * WORTHWHILE } else { direct };
        let transform_cost = if cpu.is_eager { 0 } else { TRANSFORM_COST };
        let candidates = choices.iter().filter_map(|&(points, outputs)| {
            let mut scheme = Self { axes, channels };
            scheme.axes[2 - rank..]
                .iter_mut()
                .for_each(|axis| (axis.points, axis.outputs) = (points, outputs));
            let along = extents.clone().zip(&scheme.axes[2 - rank..]);
            let tiles = images
                * along
                    .map(|(extent, axis)| extent.div_ceil(axis.group()) * axis.dilation)
                    .product::<usize>();
            // Reading a weight from memory takes about as long as `FEW_TILES` products.
            let products = (tiles + FEW_TILES) * scheme.depth() * columns;
            let transforms = tiles * (scheme.depth() + columns) * transform_cost / rank;
            let cost = scheme.points() * (products + transforms);
            let fits = scheme.points() * scheme.depth() * columns <= LARGEST;
            (tiles >= FEW_TILES && fits && cost < limit).then_some((cost, scheme))
        });
        candidates.min_by_key(|(cost, _)| *cost).map(|(_, scheme)| scheme)
    }

    pub fn points(&self) -> usize {
        self.axes[0].points * self.axes[1].points
    }

    /// The length of the sums at each point.
    pub fn depth(&self) -> usize {
        self.axes[1].pieces() * self.channels
    }

    /// Each panel holds one matrix after another, one for each point.
    pub fn panels(&self, direct: Panels) -> Panels {
        Panels { depth: self.points() * self.depth(), ..direct }
    }

    /// # Safety
    /// `source` is the buffer of the weights that `packer` reads.
    pub unsafe fn transform(&self, cpu: &Cpu, packer: &Packer, source: Address) -> Result<Pages> {
        let ([down, across], panels) = (self.axes, self.panels(packer.panels));
        let mut pages = Pages::new(4 * panels.words())?;
        let (packed, taps) = (Address(pages.as_mut_ptr()), down.taps * across.taps);
        // The transform is itself a matrix product: (point, piece) by tap.
        let rows = self.points() * across.pieces();
        let weight = |row: usize, tap: usize| {
            let (point, first) = (row / across.pieces(), row % across.pieces() * across.piece());
            let within =
                (tap % across.taps).checked_sub(first).filter(|&within| within < across.piece());
            within.map_or(0.0, |within| {
                filter_weight(down.points, down.piece(), point / across.points, tap / across.taps)
                    * filter_weight(across.points, across.piece(), point % across.points, within)
            })
        };
        let weights: Vec<_> =
            (0..rows * taps).map(|at| weight(at / taps, at % taps) as f32).collect();
        cpu.pool.run(panels.count(), &mut Workspace::default(), &|panel, workspace| {
            let to = panels.panel(packed.cast(), 0, panel);
            let direct = Matrix {
                start: workspace.staged.reserve(packer.panels.depth * panels.width),
                ..to
            };
            let left = Matrix { start: weights.as_ptr().cast_mut(), stride: taps as isize };
            let size = Size { rows, lanes: to.stride as usize };
            // SAFETY: the caller's promise; each panel belongs to one task.
            unsafe {
                packer.pack_panel(source, 0, panel, direct);
                for channel in 0..self.channels {
                    let [from, to] =
                        [direct, to].map(|matrix| matrix.from(channel, 0).every(self.channels));
                    multiply(cpu.isa, left, taps, from, size, &Finish::plain(to), &mut || {});
                }
            }
        });
        Ok(pages)
    }
}
