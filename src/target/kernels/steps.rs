//! A linked program: the chosen kernels of each step, over buffers that all steps share.

use rustc_hash::FxHashSet;

use super::{Forecast, INDEX_LIMIT, Kernel};
use crate::ir::{Dim, Origins, Sizes};
use crate::plan::BufferId;
use crate::{Error, ErrorKind, Result, Tensor};

pub struct Buffer {
    pub bytes: Dim,
    pub place: Place,
}

pub enum Place {
    Input(usize),
    Output(usize),
    Arena,
    /// A constant that is still to be loaded: from the host, or else by a preparation.
    Pending(Option<Tensor>),
    /// At this address on the device.
    Loaded(u64),
}

pub struct Step {
    pub origins: Origins,
    pub results: Dim,
    /// The symbolic ones of the problem's counts.
    pub counts: Vec<Dim>,
    pub variants: Vec<Variant>,
}

/// A step's solution for one bucket of sizes.
pub struct Variant {
    /// How many results the step has in that bucket.
    pub results: f64,
    pub microseconds: f64,
    pub forecast: Option<Forecast>,
    pub is_wide: bool,
    /// The program's buffer for each of the solution's.
    pub buffers: Vec<BufferId>,
    pub kernels: Vec<Linked>,
}

pub struct Linked {
    pub kernel: Kernel,
    /// Its position in [`all_kernels`].
    pub number: usize,
    /// Whether other steps may fill the same scratch buffers. A run launches only the first to do so.
    pub is_shared: bool,
}

impl Step {
    /// The variant that suits the sizes, and how many times its bucket's results there are. Nothing if none.
    pub fn variant(&self, sizes: &Sizes) -> Result<Option<(&Variant, f64)>> {
        let results = self.results.evaluate_extent(sizes)?;
        if results == 0 {
            return Ok(None);
        }
        let largest = self
            .counts
            .iter()
            .try_fold(0, |most, count| Ok::<_, Error>(count.evaluate(sizes)?.max(most)))?;
        let distance = |variant: &&Variant| (variant.results.max(1.0) / results as f64).ln().abs();
        let fitting =
            self.variants.iter().filter(|variant| variant.is_wide || largest < INDEX_LIMIT);
        let nearest = |on_its_side: &dyn Fn(f64) -> bool| {
            let side = fitting.clone().filter(|variant| on_its_side(variant.results));
            side.min_by(|a, b| distance(a).total_cmp(&distance(b)))
        };
        // A few more tiles than a bucket has can take a whole further wave, so the nearer of two
        // buckets is not always the faster.
        let neighbours = [nearest(&|it| it <= results as f64), nearest(&|it| it >= results as f64)];
        let forecast = |variant: Option<&Variant>| variant?.forecast.as_ref()?(sizes);
        let best = match neighbours.map(forecast) {
            [Some(below), Some(above)] => neighbours[usize::from(above < below)],
            _ => nearest(&|_| true),
        };
        best.map(|variant| Some((variant, results as f64 / variant.results.max(1.0)))).ok_or_else(
            || {
                let message = format!(
                    "a symbolic size comes to {largest} elements, and the limit is {INDEX_LIMIT}"
                );
                // The executor answers this kind with a variant whose sizes are fixed.
                Error::new(ErrorKind::SizeMismatch, message)
                    .at_nodes(&self.origins)
                    .help("fix the sizes, which allows 64-bit indices")
            },
        )
    }
}

impl Variant {
    /// The program's buffers for some of the solution's.
    pub fn in_program(&self, buffers: &[BufferId]) -> Vec<BufferId> {
        buffers.iter().map(|&id| self.buffers[id]).collect()
    }
}

pub fn all_kernels(steps: &[Step]) -> impl Iterator<Item = &Kernel> {
    let variants = steps.iter().flat_map(|step| &step.variants);
    variants.flat_map(|variant| &variant.kernels).map(|linked| &linked.kernel)
}

/// A kernel that a run launches.
pub struct Due<'a> {
    pub step: usize,
    pub variant: &'a Variant,
    pub linked: &'a Linked,
    /// As [`Step::variant`] gives it.
    pub scale: f64,
}

/// The kernels that have something to do at these sizes, in order.
pub fn due<'a>(steps: &'a [Step], sizes: &Sizes) -> Result<Vec<Due<'a>>> {
    let (mut all, mut written) = (Vec::new(), FxHashSet::default());
    for (number, step) in steps.iter().enumerate() {
        let Some((variant, scale)) = step.variant(sizes)? else { continue };
        for linked in &variant.kernels {
            let writes = variant.in_program(&linked.kernel.writes);
            let is_repeat = linked.is_shared && writes.iter().all(|id| written.contains(id));
            if !is_repeat && !linked.kernel.blocks(sizes)?.contains(&0) {
                written.extend(writes);
                all.push(Due { step: number, variant, linked, scale });
            }
        }
    }
    Ok(all)
}

/// One of each set of steps that make the same choices at all sizes, as equal layers do.
pub fn typical_steps(steps: &[Step]) -> Vec<usize> {
    let mut seen = FxHashSet::default();
    let is_first = |&number: &usize| {
        let Step { results, counts, variants, .. } = &steps[number];
        let variants = variants.iter().map(|variant| {
            let grids: Vec<_> = variant.kernels.iter().map(|linked| &linked.kernel.grid).collect();
            (variant.results.to_bits(), variant.is_wide, grids)
        });
        seen.insert((results, counts, variants.collect::<Vec<_>>()))
    };
    (0..steps.len()).filter(is_first).collect()
}
