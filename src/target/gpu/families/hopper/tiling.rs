//! The knobs of the Hopper contraction, and which settings are legal.

use std::fmt;

/// The bytes of depth in one stage.
pub const ROW_BYTES: usize = 128;
const BARRIER_BYTES: usize = 512;
/// The ways to form a cluster: by depth, or by rows and columns.
const CLUSTERS: [(usize, [usize; 2]); 8] = [
    (1, [1, 1]),
    (1, [2, 1]),
    (1, [1, 2]),
    (2, [1, 1]),
    (3, [1, 1]),
    (4, [1, 1]),
    (6, [1, 1]),
    (8, [1, 1]),
];
const MOST_STAGES: usize = 24;
/// Where each stage has a third barrier.
const MOST_SPLIT_STAGES: usize = 20;
pub const SPLITTER_REGISTERS: usize = 40;
/// Each block's shared memory costs this much more of its multiprocessor's.
const RESERVED_BYTES: usize = 1024;
const SHARED_BYTES: usize = 228 * 1024;
/// Too much for two blocks to share a multiprocessor. Small blocks that start before the previous
/// kernel has ended otherwise crowd onto the few that it leaves idle, and take up to twice as long.
pub const SPREADING_BYTES: usize = SHARED_BYTES / 2;
/// For a consumer's addresses, loop state and epilogue arithmetic.
const WORKING_REGISTERS: usize = 40;

/// What the choice of a tiling depends on, at the likely sizes.
#[derive(Clone, Copy)]
pub struct Workload {
    pub batches: usize,
    pub rows: usize,
    pub columns: usize,
    /// Stages' worth of depth.
    pub slices: usize,
    pub is_f32: bool,
    pub is_split_finely: bool,
    /// Whether the kernel has a warpgroup that splits the right operand's f32.
    pub splits_right: bool,
    /// Whether each stage's fp8 products are added to a second set of sums.
    pub promotes: bool,
    pub gathers: bool,
    pub processors: usize,
    /// Instructions for each result.
    pub epilogue_instructions: f64,
    /// What the epilogue reads and writes for each result.
    pub epilogue_bytes: f64,
    /// Of both operands.
    pub operand_bytes: f64,
    pub inputs: InputRegisters,
    pub writes_moments: bool,
    /// Whether the right operand is loaded as it lies, in panels of contiguous columns.
    pub has_panels: bool,
    /// The same for the left operand's rows, which then load whole however few there are.
    pub has_left_panels: bool,
    /// The right operand comes in tiles of so many columns, which a block loads whole.
    pub streamed_columns: Option<usize>,
    /// Whether other sizes get tilings of their own. All must then pack the weights alike.
    pub shares_weights: bool,
    /// Whether rows of results are contiguous, but start where vector stores cannot.
    pub is_unaligned: bool,
}

impl Workload {
    fn panel_columns(&self) -> usize {
        if self.is_f32 { 32 } else { 64 }
    }

    pub fn resized(&self, [batches, rows, columns]: [usize; 3]) -> Self {
        let lines = |work: &Self| (work.batches * (work.rows + work.columns)) as f64;
        let resized = Self { batches, rows, columns, ..*self };
        Self { operand_bytes: self.operand_bytes * lines(&resized) / lines(self), ..resized }
    }
}

/// For the epilogue's inputs in one patch.
#[derive(Clone, Copy, Default)]
pub struct InputRegisters {
    /// Those that depend on the column alone.
    pub columns: usize,
    pub points: usize,
}

/// The knobs, which `kernels/hopper_contraction/layout.hip` explains.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    pub consumers: usize,
    pub slabs: usize,
    pub alternate: bool,
    pub columns: usize,
    pub split: usize,
    pub down: usize,
    pub across: usize,
    /// How many blocks share a multiprocessor. For a grid that fits once, two leave room for the
    /// next kernel to load its weights.
    pub resident: usize,
    /// Whether blocks claim [`SPREADING_BYTES`] of shared memory.
    pub is_spread: bool,
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "wgmma {}x{}", self.rows(), self.columns)?;
        let notes = [
            (self.alternate, "alternating".into()),
            (self.split > 1, format!("split {}", self.split)),
            (self.down > 1, "paired down".into()),
            (self.across > 1, "paired across".into()),
            (self.resident > 1, "compact".into()),
            (self.is_spread, "spread".into()),
        ];
        notes
            .iter()
            .filter(|(applies, _)| *applies)
            .try_for_each(|(_, note): &(_, String)| write!(f, " {note}"))
    }
}

impl Tiling {
    /// Every setting of the knobs but `is_spread`, legal or not.
    pub fn every() -> Vec<Self> {
        let mut all = Vec::new();
        for (consumers, slabs, alternate) in
            [(1, 1, false), (2, 1, false), (3, 1, false), (2, 2, false), (2, 1, true), (2, 2, true)]
        {
            for columns in [16, 32, 48, 64, 96, 128, 160, 192, 224, 256] {
                for (split, [down, across]) in CLUSTERS {
                    all.extend([1, 2].map(|resident| Self {
                        consumers,
                        slabs,
                        alternate,
                        columns,
                        split,
                        down,
                        across,
                        resident,
                        is_spread: false,
                    }));
                }
            }
        }
        all
    }

    pub fn all(work: &Workload) -> Vec<Self> {
        let mut all = Self::every();
        all.retain(|tiling| tiling.is_legal(work) && tiling.is_sensible(work));
        let can_spread =
            |tiling: &Self| tiling.resident == 1 && tiling.shared_bytes(work) < SPREADING_BYTES;
        all.into_iter()
            .flat_map(|tiling| {
                [Some(tiling), can_spread(&tiling).then_some(Self { is_spread: true, ..tiling })]
            })
            .flatten()
            .collect()
    }

    fn is_legal(&self, work: &Workload) -> bool {
        let is_plain = self.slabs == 1 && !self.alternate;
        (is_plain || (self.split == 1 && !work.is_f32 && !work.promotes))
            && self.split <= work.slices
            && (!work.has_panels || self.columns.is_multiple_of(work.panel_columns()))
            && work
                .streamed_columns
                .is_none_or(|tile| self.columns.is_multiple_of(tile * self.down))
            && (self.across == 1 || !work.gathers)
            && self.stages(work) >= 2
            && self.spare_registers(work).is_some_and(|spare| {
                spare
                    >= work.inputs.points.min(24)
                        + usize::from(work.writes_moments) * 4 * self.slabs
            })
            && (!(work.writes_moments || work.shares_weights) || self.columns.is_multiple_of(32))
    }

    /// Leaves out tilings that cannot differ from, or beat, another.
    fn is_sensible(&self, work: &Workload) -> bool {
        let (tiles, workers) = (self.tiles(work), self.workers(work));
        let roomy = Self { resident: 1, ..*self };
        let is_roomy_alike = tiles <= roomy.workers(work)
            && roomy.stages(work).min(self.slices(work)) <= self.stages(work);
        (self.stages(work) >= self.slices(work).min(3))
            && (self.columns < work.columns + 32
                || (work.has_panels && self.columns == work.panel_columns()))
            && (self.split == 1 || tiles <= workers)
            && (self.consumers < 3
                || (self.columns >= 96 && self.split * self.resident == 1 && tiles > workers / 2))
            && (!self.alternate || (tiles > workers && self.resident == 1))
            && (self.down * self.across == 1 || (self.resident == 1 && tiles > workers / 2))
            && (self.down == 1 || work.rows > self.rows())
            && (self.across == 1 || work.columns > self.columns)
            && (self.resident == 1 || !is_roomy_alike)
    }

    pub fn rows(&self) -> usize {
        64 * self.slabs * if self.alternate { 1 } else { self.consumers }
    }

    pub fn cluster(&self) -> usize {
        self.split * self.down * self.across
    }

    /// A pair of tiles counts as one.
    pub fn tiles(&self, work: &Workload) -> usize {
        work.batches
            * work.rows.div_ceil(self.rows() * self.down)
            * work.columns.div_ceil(self.columns * self.across)
    }

    /// How many clusters run at once. A cluster cannot straddle the groups of 16 or 18 processors.
    pub fn workers(&self, work: &Workload) -> usize {
        let places = work.processors * self.resident;
        let usable = match self.cluster() {
            ..=2 => places,
            3 | 6 => places * 9 / 11,
            _ => places * 10 / 11,
        };
        (usable / self.cluster()).max(1)
    }

    /// Whether each tile gets a block of its own. At sizes beyond the likely ones, some then wait.
    pub fn is_one_wave(&self, work: &Workload) -> bool {
        self.split > 1 || self.tiles(work) <= self.workers(work)
    }

    pub fn slices(&self, work: &Workload) -> usize {
        work.slices.div_ceil(self.split)
    }

    fn stage_bytes(&self, work: &Workload) -> usize {
        (self.rows() + self.columns * if work.is_f32 { 2 } else { 1 }) * ROW_BYTES
    }

    pub fn turns_patches(&self, work: &Workload) -> bool {
        work.is_unaligned && self.split == 1 && self.columns.is_multiple_of(32)
    }

    fn fixed_bytes(&self, work: &Workload) -> usize {
        // Patches are dealt out whole, so a block may get one more than its share from each sender.
        let partials = self.rows() * self.columns * 4 + (self.split - 1) * 16 * 32 * 4;
        let turning = usize::from(self.turns_patches(work)) * self.consumers * 64 * 160;
        BARRIER_BYTES + if self.split > 1 { partials } else { turning }
    }

    pub fn stages(&self, work: &Workload) -> usize {
        let room =
            (SHARED_BYTES / self.resident - RESERVED_BYTES).saturating_sub(self.fixed_bytes(work));
        let useful = self.slices(work) * self.tiles(work).div_ceil(self.workers(work));
        let most = if work.splits_right { MOST_SPLIT_STAGES } else { MOST_STAGES };
        (room / self.stage_bytes(work)).min(useful.clamp(2, most))
    }

    pub fn shared_bytes(&self, work: &Workload) -> usize {
        let needed = self.stages(work) * self.stage_bytes(work) + self.fixed_bytes(work);
        if self.is_spread { needed.max(SPREADING_BYTES) } else { needed }
    }

    fn sums(&self) -> usize {
        self.slabs * self.columns / 2
    }

    fn product_registers(&self, work: &Workload) -> usize {
        match work.is_f32 {
            true => 2 * self.sums() + 48,
            false => self.sums() * (1 + usize::from(work.promotes)),
        }
    }

    /// The registers of a producer and of a consumer thread, where the producer hands some over.
    pub fn register_handover(&self, work: &Workload) -> Option<[usize; 2]> {
        let producer = match () {
            () if !work.gathers => 24,
            () if self.rows() <= 128 => 56,
            () => 88,
        };
        let splitters = usize::from(work.splits_right);
        let (groups, given) =
            (self.consumers + splitters + 1, producer + splitters * SPLITTER_REGISTERS);
        let is_needed = groups > 2 && self.resident == 1 && self.product_registers(work) > 64;
        // The block starts with equal shares, in steps of eight.
        let pooled = 512 / groups / 8 * 8 * groups;
        is_needed.then_some([producer, ((pooled - given) / self.consumers / 8 * 8).min(248)])
    }

    pub fn threads(&self, work: &Workload) -> usize {
        128 * (self.consumers + usize::from(work.splits_right))
            + if work.gathers || self.register_handover(work).is_some() { 128 } else { 32 }
    }

    /// What is left for epilogue inputs that are loaded ahead.
    pub fn spare_registers(&self, work: &Workload) -> Option<usize> {
        let warps_per_scheduler = (self.resident * self.threads(work) / 32).div_ceil(4);
        let each = (512 / warps_per_scheduler / 8 * 8).min(248);
        let consumer = self.register_handover(work).map_or(each, |[_, consumer]| consumer);
        // The compiler wants one instruction's sums to fit even before the handover.
        let fits = self.columns / 2 + 32 <= each;
        let working = WORKING_REGISTERS + work.inputs.columns.min(16);
        consumer.checked_sub(self.product_registers(work) + working).filter(|_| fits)
    }
}
