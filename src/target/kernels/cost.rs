//! A rough model of time, good enough to choose which few candidates to measure.

use super::{Lanes, Machine, Operand, Problem};
use crate::ir::Dim;
use crate::plan::{Access, Affine, Expr, Region};

const LAUNCH_MICROSECONDS: f64 = 1.0;
/// From a load to its first use.
const MEMORY_MICROSECONDS: f64 = 0.5;
pub const CYCLES_PER_MICROSECOND: f64 = 1700.0;
/// For one multiprocessor.
const BYTES_PER_CYCLE: f64 = 13.0;
const CACHE_BYTES_PER_CYCLE: f64 = 48.0;
const INSTRUCTIONS_PER_CYCLE: f64 = 100.0;
const RESIDENT_THREADS: f64 = 1280.0;
/// Between two instructions of a thread that has a multiprocessor to itself.
const CYCLES_PER_INSTRUCTION: f64 = 3.0;
/// Memory moves in pieces of this size.
const SECTOR_BYTES: f64 = 32.0;

/// What one launch has to do.
pub struct Effort {
    pub blocks: f64,
    pub threads: usize,
    /// For one thread.
    pub instructions: f64,
    /// How often a thread waits for memory, one wait after another.
    pub round_trips: f64,
    /// What a thread asks of the caches.
    pub requested_bytes: f64,
    /// What the launch moves to and from memory.
    pub bytes: f64,
}

impl Effort {
    pub fn microseconds(&self, problem: &Problem<impl Machine>) -> f64 {
        let processors = problem.device.multiprocessors() as f64;
        let threads_each = (self.blocks / processors).ceil() * self.threads as f64;
        let waves = (threads_each / RESIDENT_THREADS).max(1.0);
        let alone = self.round_trips * MEMORY_MICROSECONDS
            + self.instructions * CYCLES_PER_INSTRUCTION / CYCLES_PER_MICROSECOND;
        // One multiprocessor can draw several times its share of the bandwidth.
        let drawing = processors.min(3.0 * self.blocks.max(1.0));
        let limits = [
            waves * alone,
            threads_each * self.instructions / INSTRUCTIONS_PER_CYCLE / CYCLES_PER_MICROSECOND,
            threads_each * self.requested_bytes / CACHE_BYTES_PER_CYCLE / CYCLES_PER_MICROSECOND,
            self.bytes / (drawing * BYTES_PER_CYCLE * CYCLES_PER_MICROSECOND),
        ];
        // The limits overlap, but never perfectly.
        LAUNCH_MICROSECONDS + limits.iter().map(|limit| limit * limit).sum::<f64>().sqrt()
    }
}

pub fn accesses(region: &Region) -> impl Iterator<Item = &Access> {
    region.loads().map(|load| &load.access).chain(region.stores.iter().map(|store| &store.access))
}

/// The product of these loops' extents.
pub fn extent(region: &Region, loops: &[usize]) -> Dim {
    Dim::product(loops.iter().map(|&position| &region.loops[position].extent))
}

/// The distinct bytes that an access touches.
pub fn footprint(problem: &Problem<impl Machine>, region: &Region, access: &Access) -> f64 {
    let moving: Vec<_> = (0..region.loops.len()).filter(|&at| access.at.depends_on(at)).collect();
    let buffer = &problem.buffers[access.buffer];
    problem.likely(&extent(region, &moving)).min(problem.likely(&buffer.elements))
        * buffer.dtype.size() as f64
}

/// Orders loops so that the index moves least along the last. Loops that it ignores come first.
pub fn by_falling_stride(
    problem: &Problem<impl Machine>,
    loops: impl Iterator<Item = usize>,
    at: &Affine,
) -> Vec<usize> {
    let mut loops: Vec<_> = loops.collect();
    loops.sort_by_key(|&position| {
        std::cmp::Reverse((problem.likely(&at.strides[position]).abs() as u64).wrapping_sub(1))
    });
    loops
}

/// How neighbouring threads read: together they take `width` consecutive points of a loop.
#[derive(Clone, Copy)]
pub struct Pattern {
    pub lanes: Lanes,
    pub width: usize,
}

impl Pattern {
    /// The bytes of whole sectors that an access moves for each point.
    fn spacing(self, problem: &Problem<impl Machine>, access: &Access) -> f64 {
        let size = problem.buffers[access.buffer].dtype.size() as f64;
        let stride = self.lanes.position.map_or(0.0, |at| problem.likely(&access.at.strides[at]));
        (stride.abs() * size).clamp(SECTOR_BYTES / self.width as f64, SECTOR_BYTES)
    }

    /// What the region moves to and from memory. Caches recover much of each sector's waste.
    pub fn traffic(self, problem: &Problem<impl Machine>, region: &Region) -> f64 {
        let of_buffer = |(id, buffer): (usize, &Operand)| {
            let (size, own) = (buffer.dtype.size() as f64, || {
                accesses(region).filter(|access| access.buffer == id)
            });
            let touched: f64 = own().map(|access| footprint(problem, region, access)).sum();
            let spacing = own().map(|access| self.spacing(problem, access)).fold(size, f64::max);
            touched.min(problem.likely(&buffer.elements) * size) * (spacing / size).powf(0.25)
        };
        problem.buffers.iter().enumerate().map(of_buffer).sum()
    }

    /// What one pack of lanes asks of the caches for these accesses.
    pub fn requested<'a>(
        self,
        problem: &Problem<impl Machine>,
        accesses: impl Iterator<Item = &'a Access>,
    ) -> f64 {
        accesses.map(|access| self.spacing(problem, access) * self.lanes.count as f64).sum()
    }
}

/// The instructions for one pack of lanes, counting the expressions that `counts`.
pub fn instructions(
    problem: &Problem<impl Machine>,
    region: &Region,
    lanes: Lanes,
    counts: impl Fn(usize) -> bool,
) -> f64 {
    let moves = |access: &Access| {
        let run = lanes.run(&access.at, 16 / problem.buffers[access.buffer].dtype.size());
        let varies = lanes.position.is_some_and(|position| access.at.depends_on(position));
        3 + if varies { 3 * lanes.count / run + lanes.count } else { 1 }
    };
    let body = region.body.iter().enumerate().filter(|(id, _)| counts(*id));
    let computing = body.map(|(_, typed)| match &typed.expr {
        Expr::Constant(_) | Expr::Product | Expr::Moved(..) => 0,
        Expr::Load(load) => moves(&load.access) + 3 * load.guards.len() + 8 * load.lookups.len(),
        Expr::Apply(op, _) if !op.is_cheap() => 6 * lanes.count,
        _ => lanes.count,
    });
    let storing =
        region.stores.iter().filter(|store| counts(store.value)).map(|store| moves(&store.access));
    computing.chain(storing).sum::<usize>() as f64
}

/// Lanes enough to fill 16 bytes of the smallest element type, but not over 32 of the largest,
/// among the accesses that are contiguous along a loop.
pub fn lane_limit(
    problem: &Problem<impl Machine>,
    region: &Region,
    position: Option<&usize>,
) -> usize {
    let is_contiguous = |access: &&Access| position.is_some_and(|&at| access.at.strides[at] == 1);
    let sizes = || {
        accesses(region)
            .filter(is_contiguous)
            .map(|access| problem.buffers[access.buffer].dtype.size())
    };
    sizes()
        .min()
        .zip(sizes().max())
        .map_or(1, |(smallest, largest)| (16 / smallest).min(32 / largest))
}
