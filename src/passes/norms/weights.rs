//! Folds a norm's scale and centring into the weights that follow it.

use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use super::Norm;
use crate::passes::rewrite::{Outcome, require};
use crate::tensor::f16;
use crate::{DType, Tensor};

/// Below this, so many weights are subnormal that their rounding shows in the result.
const LEAST_WEIGHT: f32 = 2e-3;
/// Columns are prepared in blocks, so that rows are read and written in whole cache lines.
const BLOCK: usize = 64;
const HUGE_PAGE: usize = 2 << 20;

impl Norm {
    /// `W'` and `beta W`, for weights `[.., width, columns]`.
    pub fn fold_into(&self, weights: &Tensor, columns: usize) -> Outcome<(Tensor, Vec<f64>)> {
        let (source, depth) = (weights.as_slice::<f16>()?, self.gamma.len());
        let mut folded = Tensor::zeros(DType::F16, weights.shape())?;
        // Threads that first touch one huge page together each clear a copy of it.
        folded.bytes_mut().par_chunks_mut(HUGE_PAGE).for_each(|pages| pages.fill(0));
        let mut blocks =
            Vec::from_iter((0..columns).step_by(BLOCK).map(|_| Vec::with_capacity(depth)));
        for row in folded.as_slice_mut::<f16>()?.chunks_mut(columns) {
            blocks.iter_mut().zip(row.chunks_mut(BLOCK)).for_each(|(rows, part)| rows.push(part));
        }
        let fold = |(at, targets): (usize, Vec<&mut [f16]>)| {
            let (start, width) = (at * BLOCK, BLOCK.min(columns - at * BLOCK));
            let (block, shift) =
                self.fold_block(source.chunks(columns).map(|row| &row[start..][..width]));
            targets
                .into_iter()
                .zip(block.chunks(width))
                .for_each(|(to, from)| to.copy_from_slice(from));
            (block.iter().map(|weight| weight.to_bits() & 0x7fff).fold(0, u16::max), shift)
        };
        let (greatest, shifts): (Vec<_>, Vec<_>) =
            blocks.into_par_iter().enumerate().map(fold).unzip();
        let greatest = f16::from_bits(greatest.into_iter().fold(0, u16::max));
        require(greatest.is_finite(), "the scaled weights overflow")?;
        require(greatest.to_f32() >= LEAST_WEIGHT, "the scaled weights underflow")?;
        Ok((folded, shifts.concat()))
    }

    fn fold_block<'a>(&self, rows: impl Iterator<Item = &'a [f16]>) -> (Vec<f16>, Vec<f64>) {
        let mut block = rows.collect::<Vec<_>>().concat().to_f32_vec();
        let (depth, columns) = (self.gamma.len(), block.len() / self.gamma.len());
        let (mut shift, mut mean) = (vec![0.0; columns], vec![0.0; columns]);
        for ((row, &gamma), &beta) in block.chunks_mut(columns).zip(&self.gamma).zip(&self.beta) {
            for ((weight, shift), mean) in row.iter_mut().zip(&mut shift).zip(&mut mean) {
                *shift += beta * f64::from(*weight);
                *weight *= gamma as f32;
                *mean += *weight / depth as f32;
            }
        }
        if self.centred.is_some() {
            block.chunks_mut(columns).for_each(|row| {
                row.iter_mut().zip(&mean).for_each(|(weight, mean)| *weight -= mean)
            });
        }
        let mut rounded = vec![f16::ZERO; block.len()];
        rounded.convert_from_f32_slice(&block);
        if self.centred.is_some() {
            rounded.convert_to_f32_slice(&mut block);
            cancel_sums(&mut rounded, &block, columns);
        }
        (rounded, shift)
    }
}

/// Rounding leaves each column a small sum, which a row's mean would multiply. A few of its weights
/// take that sum up: small ones, whose steps are fine, and the smallest last.
fn cancel_sums(rounded: &mut [f16], widened: &[f32], columns: usize) {
    const SHARERS: usize = 16;
    let mut excess = vec![0.0_f64; columns];
    widened.chunks(columns).for_each(|row| {
        excess.iter_mut().zip(row).for_each(|(sum, &weight)| *sum += f64::from(weight))
    });
    let depth = widened.len() / columns;
    for (column, mut excess) in excess.into_iter().enumerate() {
        let rows = (0..depth).step_by(depth.div_ceil(4 * SHARERS));
        // The bits of a magnitude sort as it does.
        let key =
            |k: usize| u64::from(widened[k * columns + column].abs().to_bits()) << 32 | k as u64;
        let mut sharers: Vec<_> = rows.map(key).collect();
        sharers.sort_unstable();
        for (later, &key) in sharers.iter().take(SHARERS).enumerate().rev() {
            let at = key as u32 as usize * columns + column;
            rounded[at] = f16::from_f64(f64::from(widened[at]) - excess / (later + 1) as f64);
            excess += rounded[at].to_f64() - f64::from(widened[at]);
        }
    }
}
