//! Which kernels a run launches, and where their buffers lie in an arena.
//!
//! One schedule serves a range of sizes, so a size that creeps up from run to run, as the length of
//! a cache does, seldom costs more than a few comparisons.

use std::ptr;

use rustc_hash::FxHashMap;

use super::branches::{self, Job, Section};
use super::call::ALIGNMENT;
use super::program::Program;
use crate::Result;
use crate::ir::{Dim, Sizes};
use crate::plan::Arena;
use crate::target::kernels::steps::{Due, Place, due};

/// A buffer that has outgrown its place gets an eighth more than it needs, and this many bytes.
const HEADROOM: usize = 4096;

/// A kernel's place in a program.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Pick {
    pub step: usize,
    pub variant: usize,
    pub kernel: usize,
}

pub struct Schedule {
    pub picks: Vec<Pick>,
    pub sections: Vec<Section>,
    pub arena: Arena,
    may_fork: bool,
    /// The kernels that the program's typical steps launch.
    signature: Vec<usize>,
    /// The bytes that buffers of each symbolic length have in the arena.
    reserved: FxHashMap<Dim, usize>,
}

impl Schedule {
    pub fn new(
        program: &Program,
        sizes: &Sizes,
        may_fork: bool,
        previous: Option<&Self>,
    ) -> Result<Self> {
        let (mut jobs, mut picks) = (Vec::new(), Vec::new());
        for Due { step, variant, linked, scale } in due(&program.steps, sizes)? {
            let [reads, writes] =
                [&linked.kernel.reads, &linked.kernel.writes].map(|it| variant.in_program(it));
            let microseconds = variant.microseconds * scale.max(1.0) / variant.kernels.len() as f64;
            jobs.push(Job { step, reads, writes, microseconds });
            let variants = program.steps[step].variants.iter();
            picks.push(Pick {
                step,
                variant: variants.take_while(|&other| !ptr::eq(other, variant)).count(),
                kernel: linked.number - variant.kernels[0].number,
            });
        }
        let alone = |at| Section { jobs: at..at + 1, streams: vec![0] };
        let sections =
            if may_fork { branches::sections(&jobs) } else { (0..jobs.len()).map(alone).collect() };
        // The buffers of a section are all alive at once.
        let touched = sections.iter().map(|section| {
            let jobs = jobs[section.jobs.clone()].iter();
            jobs.flat_map(|job| job.reads.iter().chain(&job.writes)).copied().collect()
        });
        let touched: Vec<Vec<_>> = touched.collect();

        let signature = signature(program, sizes)?;
        let outgrown = previous.filter(|previous| previous.signature == signature);
        let (mut lengths, mut reserved) = (vec![0; program.buffers.len()], FxHashMap::default());
        for &id in touched.iter().flatten() {
            let (Place::Arena, bytes) = (&program.buffers[id].place, &program.buffers[id].bytes)
            else {
                continue;
            };
            let needed = bytes.evaluate_extent(sizes)?;
            lengths[id] = match outgrown.and_then(|previous| previous.reserved.get(bytes)) {
                Some(&held) if held < needed => needed.saturating_add(needed / 8 + HEADROOM),
                Some(&held) => held.min(needed.saturating_add(needed / 8 + HEADROOM)),
                None => needed,
            };
            reserved.extend(bytes.constant().is_none().then(|| (bytes.clone(), lengths[id])));
        }
        let arena = Arena::from_uses(&lengths, &touched, ALIGNMENT)?;
        Ok(Self { picks, sections, arena, may_fork, signature, reserved })
    }

    pub fn suits(&self, program: &Program, sizes: &Sizes, may_fork: bool) -> Result<bool> {
        let fits = |(bytes, &held): (&Dim, &usize)| {
            bytes.evaluate_extent(sizes).is_ok_and(|needed| needed <= held)
        };
        Ok(self.may_fork == may_fork
            && self.reserved.iter().all(fits)
            && self.signature == signature(program, sizes)?)
    }
}

fn signature(program: &Program, sizes: &Sizes) -> Result<Vec<usize>> {
    let mut launched = Vec::new();
    for &step in &program.typical_steps {
        let Some((variant, _)) = program.steps[step].variant(sizes)? else { continue };
        for linked in &variant.kernels {
            launched.extend((!linked.kernel.blocks(sizes)?.contains(&0)).then_some(linked.number));
        }
    }
    Ok(launched)
}
