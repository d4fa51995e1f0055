//! Decides which products are crossed, and balances their weights.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::rows::nearest_root;
use super::{LANES, WIDTH};
use crate::Result;
use crate::plan::Role;
use crate::target::cpu::Cpu;
use crate::target::cpu::finish::Matrix;
use crate::target::cpu::gemm::{Operation, Packer, Panels, Problem};
use crate::target::cpu::memory::{Address, Pages, Workspace};
use crate::target::cpu::simd::dispatch_wide;

/// With fewer terms, no width gains. With more, rounding builds up in a sum that the plain kernel
/// would take in slabs.
const TERMS: Range<i64> = 32..2049;
const FEW_ROWS: i64 = 8;
/// Products that were estimated to gain less than this were measured to lose.
const LEAST_GAIN: f64 = 1.18;

/// The least mean square by which a term is balanced. A term below it counts as absent.
const FAINTEST: f32 = 1e-24;
/// A balanced weight below this takes too little of its input to outweigh that input's rounding.
const FAINT: f32 = 1.0 / 64.0;

/// The least percentage of large terms in a row. Zeros add no rounding to a plain sum, but do here.
const DENSITY: usize = 15;

/// The sizes of the terms are taken from at most this many panels.
const SAMPLED_PANELS: usize = 64;

type Row = [f32; WIDTH];

/// Weights whose rows and columns all have a mean square near 1.
pub struct Balanced {
    /// Each panel has the terms, padded to three thirds. Then comes a row with minus the sum of the
    /// products of each column's crossed terms, and a row with what undoes each column's balancing.
    pub(super) panels: Panels,
    pub(super) terms: usize,
    /// What was taken out of each term, and goes into the left operand. A register of padding follows.
    pub(super) factors: Vec<f32>,
    /// A row needs this many large terms. Then every column takes a fair part of the row.
    pub(super) least_large_terms: f32,
    pages: Pages,
}

/// The plain kernel's cycles for a row over the crossed one's, which also stages the row and
/// undoes the balancing of each sum. The constants are fitted to Zen 5.
fn gain(terms: f64, columns: f64, passes: f64) -> f64 {
    let registers = (columns / LANES as f64).ceil();
    let staging = passes * (9.0 * (terms / (3 * LANES) as f64).ceil() + 50.0);
    registers * terms / 2.0 / (registers * (terms / 3.0 + 2.5) + staging)
}

impl Balanced {
    /// Whether a product with constant weights has a shape that gains.
    pub fn suits(problem: &Problem, cpu: &Cpu) -> bool {
        let extent = |role| problem.region.extent(role).estimate();
        // A window's rows are gathered before they are staged, which doubles the cost.
        let passes = if is_window(problem) { 2.0 } else { 1.0 };
        let gain = gain(extent(Role::Reduced) as f64, extent(Role::Column) as f64, passes);
        let innermost = problem.loops.len() - 1;
        cpu.isa.has_spare_adders()
            && problem.operation == Operation::Floats
            && problem.region.loops_of(Role::Batch).is_empty()
            && TERMS.contains(&extent(Role::Reduced))
            && (gain >= LEAST_GAIN || cpu.is_eager)
            && extent(Role::Row) >= FEW_ROWS
            && problem.left.access.at.strides[innermost] == 1
            && problem.loops[innermost].extent.estimate() >= LANES as i64
    }

    /// Gives nothing if a weight is not finite, or a column ignores many of the terms: those would
    /// still add to its rounding error.
    ///
    /// # Safety
    /// `source` is the buffer of the weights that `packer` reads.
    pub unsafe fn new(
        cpu: &Cpu,
        problem: &Problem,
        mut packer: Packer,
        source: Address,
    ) -> Result<Option<Self>> {
        packer.panels = Panels { width: WIDTH, lanes: WIDTH, ..packer.panels };
        let terms = packer.panels.depth;
        // Even thirds of a window would cross each channel with itself, and so an outlier with another.
        let padded = (terms + usize::from(is_window(problem))).next_multiple_of(3);
        let panels = Panels { depth: padded + 2, ..packer.panels };
        let mut pages = Pages::new(4 * panels.words())?;
        let packed = Address(pages.as_mut_ptr());
        let for_each_panel = |count, work: &(dyn Fn(usize, &mut [Row]) + Sync)| {
            cpu.pool.run(count, &mut Workspace::default(), &|panel, _| {
                let start = panels.panel(packed.cast(), 0, panel).start.cast();
                // SAFETY: the pages were made for the panels, and each belongs to one task.
                work(panel, unsafe { std::slice::from_raw_parts_mut(start, panels.depth) })
            })
        };
        let pack = |panel, rows: &mut [Row]| {
            let to = Matrix { start: rows.as_mut_ptr().cast(), stride: WIDTH as isize };
            // SAFETY: the caller's promise.
            unsafe { packer.pack_panel(source, 0, panel, to) };
            dispatch_wide!(cpu.isa, _simd => level_columns(rows, terms));
        };

        let sampled = panels.count().min(SAMPLED_PANELS);
        let mut squares = vec![0.0_f32; sampled * terms];
        let shares = Address(squares.as_mut_ptr().cast());
        for_each_panel(sampled, &|panel, rows| {
            pack(panel, rows);
            let share = shares.cast::<f32>().wrapping_add(panel * terms);
            // SAFETY: each panel has its own share of the squares.
            let share = unsafe { std::slice::from_raw_parts_mut(share, terms) };
            dispatch_wide!(cpu.isa, _simd => sum_squares(rows, share));
        });
        let columns = panels.columns.min(sampled * WIDTH) as f32;
        let means =
            (0..terms).map(|term| squares[term..].iter().step_by(terms).sum::<f32>() / columns);
        let means: Vec<_> = means.collect();
        // No factor exceeds 1, so that no input overflows.
        // Mixed signs keep the products of crossed terms from adding up where inputs are all positive.
        let mut signs = fastrand::Rng::with_seed(0);
        let mut factors: Vec<_> = (means.iter())
            .map(|mean| {
                nearest_root(mean.clamp(FAINTEST, 1.0)).0 * if signs.bool() { 1.0 } else { -1.0 }
            })
            .collect();
        let absent = means.iter().filter(|&&mean| mean < FAINTEST).count();

        let most_faint = AtomicUsize::new(0);
        for_each_panel(panels.count(), &|panel, rows| {
            if panel >= sampled {
                pack(panel, rows);
            }
            let faint = dispatch_wide!(cpu.isa, _simd => balance(rows, &factors));
            most_faint.fetch_max(faint, Relaxed);
        });
        factors.resize(panels.depth + LANES, 0.0);
        let faint = most_faint.into_inner().saturating_sub(absent);
        let least_large_terms = (1.25 * faint as f32 + 4.0).max((terms * DENSITY / 100) as f32);
        Ok((faint <= (terms - absent) / 6).then_some(Self {
            panels,
            terms,
            factors,
            least_large_terms,
            pages,
        }))
    }

    pub fn words(&self) -> usize {
        self.panels.words()
    }

    /// A term of the first third is crossed with its like in the second. The last is multiplied plainly.
    #[inline(always)]
    pub(super) fn third(&self) -> usize {
        self.panels.depth / 3
    }

    #[inline(always)]
    pub(super) fn panel(&self, position: usize) -> *const f32 {
        self.pages.as_ptr::<f32>().wrapping_add(position * self.panels.depth * WIDTH)
    }

    /// The panels that hold some columns.
    pub(super) fn words_of(&self, columns: Range<usize>) -> &[f32] {
        let [start, end] = [columns.start, columns.end].map(|at| at.next_multiple_of(WIDTH));
        &bytemuck::cast_slice(self.pages.bytes())
            [start * self.panels.depth..end * self.panels.depth]
    }
}

fn is_window(problem: &Problem) -> bool {
    problem.region.loops_of(Role::Reduced).len() > 1
}

/// Brings each column's greatest weight near 1, and notes its scale in the last row.
#[inline(always)]
fn level_columns(rows: &mut [Row], terms: usize) {
    let mut greatest = [0_u32; WIDTH];
    for row in &rows[..terms] {
        for column in 0..WIDTH {
            greatest[column] = greatest[column].max(row[column].abs().to_bits());
        }
    }
    let scales = greatest.map(|bits| f32::from_bits(bits & 0x7f80_0000));
    let factors = scales.map(|scale| if scale == 0.0 { 0.0 } else { 1.0 / scale });
    for row in &mut rows[..terms] {
        (0..WIDTH).for_each(|column| row[column] *= factors[column]);
    }
    rows[rows.len() - 1] = scales;
}

#[inline(always)]
fn sum_squares(rows: &[Row], sums: &mut [f32]) {
    for (row, sum) in rows.iter().zip(sums) {
        let mut squares = [0.0; WIDTH / 2];
        for column in 0..WIDTH / 2 {
            squares[column] = row[column].powi(2) + row[column + WIDTH / 2].powi(2);
        }
        for half in [8, 4, 2, 1] {
            (0..half).for_each(|column| squares[column] += squares[column + half]);
        }
        *sum = squares[0];
    }
}

/// Takes the terms' factors out of a levelled panel, and fills its last two rows. Gives the most
/// faint weights in any column that is not zero, or `usize::MAX` if one is not finite.
#[inline(always)]
fn balance(rows: &mut [Row], factors: &[f32]) -> usize {
    let [rows @ .., offsets, scales] = rows else { return usize::MAX };
    let (mut squares, mut faint) = ([0.0_f32; WIDTH], [0_u32; WIDTH]);
    for (row, factor) in rows.iter_mut().zip(factors) {
        let inverse = 1.0 / factor;
        for column in 0..WIDTH {
            row[column] *= inverse;
            squares[column] += row[column].powi(2);
        }
    }
    let roots = squares.map(|sum| nearest_root(sum / factors.len() as f32));
    let inverses = roots.map(|(_, inverse)| inverse);
    for row in &mut rows[..factors.len()] {
        for column in 0..WIDTH {
            row[column] *= inverses[column];
            faint[column] += u32::from(row[column].abs() < FAINT);
        }
    }
    let (first, rest) = rows.split_at(rows.len() / 3);
    let mut products = [0.0_f64; WIDTH];
    for (a, b) in first.iter().zip(rest) {
        for column in 0..WIDTH {
            products[column] -= f64::from(a[column]) * f64::from(b[column]);
        }
    }
    *offsets = products.map(|sum| sum as f32);
    let faint_in = |column: usize| {
        let is_zero = scales[column] == 0.0;
        scales[column] *= roots[column].0;
        match squares[column].is_finite() {
            true if is_zero => 0,
            true if scales[column].is_normal() => faint[column] as usize,
            _ => usize::MAX,
        }
    };
    (0..WIDTH).map(faint_in).max().unwrap_or(0)
}
