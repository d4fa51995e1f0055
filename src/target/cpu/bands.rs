//! Runs consecutive layers a band of rows at a time, so that what passes between them stays in cache.
//!
//! A value between two such layers has no place in the arena. Each thread holds the rows of it that
//! its band needs, and keeps those that the next band needs too.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::binder::Binder;
use super::gemm::Problem;
use super::memory::{Address, CACHED, Frame, Scratch, Workspace, unique_numbers};
use super::nest::{Index, Nest};
use super::step::Kernel;
use super::tile::lookups_in;
use super::weights::Weights;
use crate::Result;
use crate::plan::{BufferId, Home, Role, Step, Work};

/// The values that a band passes between its layers, not counting what windows overlap by.
const BAND: usize = CACHED / 2;

/// Without lines to follow, a band has a multiple of this many rows, which fills every kernel's strips.
const ROWS: usize = 24;

/// A step that can compute any of its rows alone.
struct Layer {
    /// The left operand.
    input: BufferId,
    nest: Nest,
    index: Index,
    weight_words: usize,
    /// The only result, if nothing but the next step may read it and its rows lie one after another.
    output: Option<BufferId>,
    row_bytes: usize,
}

impl Layer {
    fn of(step: &Step, weights: &Option<Weights>, binder: &Binder) -> Result<Option<Self>> {
        let Work::Region(region) = &step.work else { return Ok(None) };
        let Some(problem) = Problem::of(region, binder.isa) else { return Ok(None) };
        let weight_words = match weights {
            None if problem.right.is_none() => 0,
            None | Some(Weights::Winograd(..)) => return Ok(None),
            Some(weights) => weights.words(),
        };
        let left = &problem.left.access;
        let nest =
            Nest::new(&problem.loops, &[&left.at], binder.sizes)?.with_at_least(1, Role::Row);
        let looks_up = region.body.iter().any(|typed| !lookups_in(typed).is_empty());
        let is_empty = nest.loops.iter().any(|each| each.extent == 0);
        let is_thin =
            nest.extent(Role::Row) == 1 || (weights.is_none() && nest.extent(Role::Column) == 1);
        if looks_up || is_empty || is_thin || nest.extent(Role::Batch) != 1 {
            return Ok(None);
        }
        let (mut output, mut row_bytes) = (None, 0);
        if let [store] = &region.stores[..] {
            let (id, at) = (store.access.buffer, &store.access.at);
            let stored = Nest::new(&problem.loops, &[at], binder.sizes)?.without(Role::Reduced);
            let (rows, columns) = (nest.extent(Role::Row), nest.extent(Role::Column));
            let buffer = &binder.plan.buffers[id];
            let is_dense = stored.loops_of(Role::Row).len() == 1
                && stored.index(at, binder.sizes)?.strides == [columns as isize, 1]
                && Some(binder.elements[id]) == rows.checked_mul(columns);
            output = (is_dense && buffer.home == Home::Arena).then_some(id);
            row_bytes = columns * buffer.dtype.size();
        }
        let index = nest.index(&left.at, binder.sizes)?;
        Ok(Some(Self { input: left.buffer, nest, index, weight_words, output, row_bytes }))
    }

    fn rows(&self) -> usize {
        self.nest.extent(Role::Row)
    }

    fn columns(&self) -> usize {
        self.nest.extent(Role::Column)
    }

    /// The rows of `source` that some rows of this layer may read.
    fn needs(
        &self,
        mut rows: Range<usize>,
        source: &Self,
        counters: &mut Vec<usize>,
    ) -> Range<usize> {
        let loops = self.nest.loops_of(Role::Row);
        let (along, (mut least, mut greatest)) = (loops.end - 1, (isize::MAX, isize::MIN));
        counters.clear();
        counters.resize(self.nest.loops.len(), 0);
        while !rows.is_empty() {
            self.nest.seek(loops.clone(), rows.start, counters);
            let count = (self.nest.loops[along].extent - counters[along]).min(rows.len());
            let first = self.index.at(counters);
            let last = first + self.index.strides[along] * (count as isize - 1);
            (least, greatest) = (least.min(first.min(last)), greatest.max(first.max(last)));
            rows.start += count;
        }
        if least > greatest {
            return 0..0;
        }
        let (before, after) = self.nest.reach(loops.end..self.nest.loops.len(), &self.index);
        let row =
            |element: isize| (element.max(0) as usize / source.columns()).min(source.rows() - 1);
        row(least + before)..row(greatest + after) + 1
    }
}

/// Consecutive steps that gain from running together.
pub struct Chain {
    pub steps: Range<usize>,
    layers: Vec<Layer>,
}

impl Chain {
    pub fn find(weights: &[Option<Weights>], binder: &Binder) -> Result<Vec<Self>> {
        let mut uses = vec![0; binder.elements.len()];
        for step in &binder.plan.steps {
            step.reads().into_iter().chain(step.writes()).for_each(|buffer| uses[buffer] += 1);
        }
        let is_large = |buffer: BufferId| binder.elements[buffer] / binder.threads > BAND;
        let mut chains: Vec<Self> = Vec::new();
        for (position, (step, weights)) in binder.plan.steps.iter().zip(weights).enumerate() {
            let is_passed = |buffer: &BufferId| uses[*buffer] == 2 && is_large(*buffer);
            if !step.reads().iter().chain(&step.writes()).any(is_passed) {
                continue;
            }
            let Some(layer) = Layer::of(step, weights, binder)? else { continue };
            let continues = |chain: &&mut Self| {
                chain.steps.end == position
                    && is_passed(&layer.input)
                    && chain.takes(&layer, binder.threads)
            };
            match chains.last_mut().filter(continues) {
                Some(chain) => {
                    chain.steps.end += 1;
                    chain.layers.push(layer);
                }
                None => chains.push(Self { steps: position..position + 1, layers: vec![layer] }),
            }
        }
        chains.retain(|chain| chain.layers.len() > 1);
        Ok(chains)
    }

    /// Whether a layer reads the last one's result, with all weights in cache and little work done twice.
    fn takes(&self, next: &Layer, threads: usize) -> bool {
        let weights: usize = self.layers.iter().chain([next]).map(|layer| layer.weight_words).sum();
        let parts = (2 * threads).min(next.rows());
        let (mut rows, mut reader) =
            (next.rows() / parts * (parts / 2)..next.rows() / parts * (parts / 2 + 1), next);
        self.layers[self.layers.len() - 1].output == Some(next.input)
            && weights <= CACHED
            && parts == 2 * threads
            && self.layers.iter().rev().all(|source| {
                (rows, reader) = (reader.needs(rows.clone(), source, &mut Vec::new()), source);
                rows.len() <= source.rows() / parts * 4 / 3
            })
    }

    /// The buffers that pass from one step to the next.
    pub fn passed(&self) -> impl Iterator<Item = BufferId> {
        self.layers[1..].iter().map(|layer| layer.input)
    }
}

/// What a thread holds of the values that pass between layers.
#[derive(Default)]
pub struct Held {
    /// The number of the run that they belong to.
    run: u64,
    parts: Vec<Part>,
    buffers: Vec<Address>,
}

#[derive(Default)]
struct Part {
    memory: Scratch,
    rows: Range<usize>,
    /// Those of the rows that are still to be computed.
    missing: Range<usize>,
}

impl Part {
    /// Makes room for these rows, and keeps any that it starts with. Gives where row 0 would lie.
    fn hold(&mut self, rows: Range<usize>, row_bytes: usize) -> Address {
        let kept = if self.rows.contains(&rows.start) {
            self.rows.end.min(rows.end) - rows.start
        } else {
            0
        };
        let start = self.memory.reserve::<u8>(rows.len() * row_bytes);
        if kept > 0 {
            // SAFETY: both ranges lie within the rows that were held.
            unsafe {
                start.copy_from(
                    start.add((rows.start - self.rows.start) * row_bytes),
                    kept * row_bytes,
                )
            };
        }
        (self.missing, self.rows) = (rows.start + kept..rows.end, rows);
        Address(start.wrapping_sub(self.rows.start * row_bytes))
    }
}

pub struct Bands {
    layers: Vec<Layer>,
    kernels: Vec<Kernel>,
    band_rows: usize,
    /// The nanoseconds that all threads have spent in each layer of a timed run.
    spent: Vec<AtomicU64>,
}

impl Bands {
    /// Takes the kernels of the chain's steps.
    pub fn new(Chain { layers, .. }: Chain, kernels: Vec<Kernel>, binder: &Binder) -> Self {
        let rows = layers[layers.len() - 1].rows();
        let passed: usize = layers[1..].iter().map(|layer| binder.elements[layer.input]).sum();
        let wanted = rows.div_ceil(passed.div_ceil(BAND).max(4 * binder.threads));
        let line = layers.iter().rev().take_while(|layer| layer.rows() == rows).find_map(|layer| {
            let loops = layer.nest.loops_of(Role::Row);
            (loops.len() > 1).then(|| layer.nest.loops[loops.end - 1].extent)
        });
        let band_rows =
            wanted.next_multiple_of(line.filter(|&line| line <= 4 * wanted).unwrap_or(ROWS));
        Self { spent: layers.iter().map(|_| 0.into()).collect(), layers, kernels, band_rows }
    }

    /// Shares the time of a timed run among the layers, as the threads spent theirs.
    pub fn shares_of(&self, whole: Duration) -> Vec<Duration> {
        let spent = Vec::from_iter(self.spent.iter().map(|it| it.swap(0, Relaxed).max(1) as f64));
        spent.iter().map(|own| whole.mul_f64(own / spent.iter().sum::<f64>())).collect()
    }

    /// # Safety
    /// As [`Frame`] says, except that the buffers which are passed on need not exist.
    pub unsafe fn run(&self, frame: &Frame, workspace: &mut Workspace) {
        let (run, last) = (unique_numbers(1), self.layers.len() - 1);
        let total = self.layers[last].rows();
        frame.pool.run(total.div_ceil(self.band_rows), workspace, &|band, workspace| {
            let mut held = std::mem::take(&mut workspace.held);
            if std::mem::replace(&mut held.run, run) != run {
                held.parts.resize_with(held.parts.len().max(last), Part::default);
                held.parts.iter_mut().for_each(|part| part.rows = 0..0);
                frame.buffers.clone_into(&mut held.buffers);
            }
            let rows = band * self.band_rows..total.min((band + 1) * self.band_rows);
            let mut missing = rows.clone();
            for (part, pair) in held.parts[..last].iter_mut().zip(self.layers.windows(2)).rev() {
                let needed = pair[1].needs(missing, &pair[0], &mut workspace.counters);
                held.buffers[pair[1].input] = part.hold(needed, pair[0].row_bytes);
                missing = part.missing.clone();
            }
            let frame =
                Frame { buffers: &held.buffers, failed_lookup: AtomicUsize::new(0), ..*frame };
            let work = held.parts[..last].iter().map(|part| part.missing.clone()).chain([rows]);
            for ((kernel, rows), spent) in self.kernels.iter().zip(work).zip(&self.spent) {
                let began = frame.is_timed.then(Instant::now);
                // SAFETY: the caller's promise. The rows that a layer reads and writes are held,
                // but for the last one's results, each band of which belongs to one task.
                unsafe { kernel.run_rows(&frame, workspace, rows) };
                if let Some(began) = began {
                    spent.fetch_add(began.elapsed().as_nanos() as u64, Relaxed);
                }
            }
            workspace.held = held;
        });
    }
}
