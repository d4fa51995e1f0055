//! Stand-ins for symbolic sizes. A step gets a solution for each, and a run takes the nearest.

use rustc_hash::FxHashSet;

use super::{Machine, Problem};
use crate::ir::{Dim, Module, Sizes, Symbol};
use crate::plan::{Caches, Plan};

/// Batch sizes with sequence lengths, from one short request to a full device. In each of these
/// lists the most useful come first.
const SEQUENCES: [[i64; 2]; 10] = [
    [1, 128],
    [8, 128],
    [32, 384],
    [1, 32],
    [1, 256],
    [1, 512],
    [8, 256],
    [16, 320],
    [2, 192],
    [3, 256],
];
/// For models in which only one kind of size varies.
const BATCHES: [i64; 8] = [1, 8, 32, 3, 16, 2, 64, 5];
const LENGTHS: [i64; 7] = [128, 1024, 384, 32, 256, 2048, 512];
const SIDES: [i64; 6] = [224, 640, 448, 1024, 320, 128];
/// For a model with caches: a batch size, the positions that a run adds, and the past ones.
const STEPS: [[i64; 3]; 5] =
    [[1, 1, 1023], [1, 128, 16], [1, 1024, 16], [8, 1, 1023], [1, 32, 480]];
/// A model with many distinct steps gets fewer buckets, to keep its compile short.
const MOST_PROBLEMS: usize = 128;
const FEWEST_BUCKETS: usize = 2;
/// A bucket in which any value would have more elements is not realistic for the model.
const MOST_ELEMENTS: i64 = 1 << 30;

/// What a symbol counts.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Batch,
    Length,
    Side,
    /// Of an image of four channels, which is likelier a diffusion model's latent than a picture.
    LatentSide,
}

impl Kind {
    /// A guess, from where the symbol first stands in a parameter.
    fn of(symbol: &Symbol, module: &Module) -> Self {
        let mut places = module.parameters().filter_map(|(_, _, ty)| {
            Some((ty.shape.iter().position(|dim| dim.as_symbol() == Some(symbol))?, ty))
        });
        match places.next() {
            Some((0, ty)) if ty.rank() > 1 => Self::Batch,
            Some((2.., ty)) if ty.rank() == 4 && ty.shape[1].estimate() < 4 => Self::Side,
            Some((2.., ty)) if ty.rank() == 4 && ty.shape[1] == 4 => Self::LatentSide,
            Some((1 | 2, ty)) if ty.rank() == 4 && ty.shape[3] == 3 => Self::Side,
            _ => Self::Length,
        }
    }
}

/// A batch size, a length and a side for each bucket of a model whose sizes are of these kinds.
fn buckets(has: impl Fn(Kind) -> bool) -> Vec<[i64; 3]> {
    let (length, side) = (LENGTHS[0], SIDES[0]);
    match (has(Kind::Batch), has(Kind::Side) || has(Kind::LatentSide)) {
        (true, false) if has(Kind::Length) => {
            SEQUENCES.map(|[batch, length]| [batch, length, side]).into()
        }
        (true, _) => BATCHES.map(|batch| [batch, length, side]).into(),
        (false, true) => SIDES.map(|side| [1, length, side]).into(),
        (false, false) => LENGTHS.map(|length| [1, length, side]).into(),
    }
}

/// At least one set of sizes. `expected` holds in all of them.
fn stand_ins(module: &Module, caches: &[Caches], expected: &Sizes) -> Vec<Sizes> {
    let types = || module.instructions().flat_map(|(_, instruction)| instruction.types.iter());
    let symbols = Dim::symbols(types().flat_map(|ty| &ty.shape));

    let kinds: Vec<_> = symbols.iter().map(|symbol| (symbol, Kind::of(symbol, module))).collect();
    let added = Dim::symbols(caches.iter().map(|set| &set.new));
    let held = Dim::symbols(caches.iter().map(|set| &set.past));
    let value = |symbol, kind, [batch, length, side]: [i64; 3]| match kind {
        Kind::Batch => batch,
        _ if !caches.is_empty() => match [length, side] {
            [new, _] if added.contains(symbol) => new,
            [_, past] if held.contains(symbol) => past,
            // Another length is likeliest that of a mask, over both.
            [new, past] => past + if added.is_empty() { 1 } else { new },
        },
        Kind::Length => length,
        Kind::Side => side,
        Kind::LatentSide => side / 28 * 8,
    };
    let has = |wanted| kinds.iter().any(|&(_, kind)| kind == wanted);
    let mut all = Vec::new();
    for bucket in if caches.is_empty() { buckets(has) } else { STEPS.into() } {
        let values =
            kinds.iter().map(|&(symbol, kind)| (symbol.clone(), value(symbol, kind, bucket)));
        let mut sizes: Sizes = values.collect();
        sizes.extend(expected.clone());
        for set in caches {
            let [past, new] =
                [&set.past, &set.new].map(|it| it.evaluate_extent(&sizes).unwrap_or(1));
            set.bind(&mut sizes, [past, past + new], past);
        }
        let is_realistic = || {
            types()
                .all(|ty| ty.elements().evaluate(&sizes).is_ok_and(|count| count <= MOST_ELEMENTS))
        };
        if all.is_empty() || (!all.contains(&sizes) && is_realistic()) {
            all.push(sizes);
        }
    }
    all
}

/// As many of a module's stand-ins as its plan can afford.
pub fn for_plan(
    module: &Module,
    plan: &Plan,
    expected: &Sizes,
    device: &impl Machine,
) -> Vec<Sizes> {
    let mut stand_ins = stand_ins(module, &plan.caches, expected);
    let distinct: FxHashSet<_> =
        plan.steps.iter().map(|step| Problem::new(plan, step, device).0.work).collect();
    stand_ins.truncate((MOST_PROBLEMS / distinct.len().max(1)).max(FEWEST_BUCKETS));
    stand_ins
}
