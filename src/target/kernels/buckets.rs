//! Stand-ins for symbolic sizes. A step gets a solution for each, and a run takes the nearest.

use std::collections::BTreeSet;

use rustc_hash::FxHashSet;

use super::{Machine, Problem};
use crate::ir::{Module, Sizes};
use crate::plan::{Caches, Plan};

/// A batch size, a sequence length and an image's side: from one short request to a full device.
/// The most useful come first.
const BUCKETS: [[i64; 3]; 6] =
    [[1, 128, 224], [8, 128, 224], [32, 384, 224], [1, 32, 224], [2, 192, 224], [16, 192, 224]];
/// The same for a model with caches: a batch size, the positions that a run adds, and the past ones.
const STEPS: [[i64; 3]; 5] =
    [[1, 1, 1023], [1, 128, 16], [1, 1024, 16], [8, 1, 1023], [1, 32, 480]];
/// A model with many distinct steps gets fewer buckets, to keep its compile short.
const MOST_PROBLEMS: usize = 128;
const FEWEST_BUCKETS: usize = 2;
/// A bucket in which any value would have more elements is not realistic for the model.
const MOST_ELEMENTS: i64 = 1 << 30;

/// At least one set of sizes. `expected` holds in all of them.
fn stand_ins(module: &Module, caches: &[Caches], expected: &Sizes) -> Vec<Sizes> {
    let types = || module.instructions().flat_map(|(_, instruction)| &instruction.types);
    let mut symbols = BTreeSet::new();
    types().flat_map(|ty| &ty.shape).for_each(|dim| dim.collect_symbols(&mut symbols));

    // What a symbol counts is guessed from where it first stands in a parameter.
    let kind = |symbol| {
        let mut places = module.parameters().filter_map(|(_, _, ty)| {
            Some((ty.shape.iter().position(|dim| dim.as_symbol() == Some(symbol))?, ty))
        });
        match places.next() {
            Some((0, ty)) if ty.rank() > 1 => 0,
            Some((2.., ty)) if ty.rank() == 4 && ty.shape[1].estimate() <= 4 => 2,
            _ => 1,
        }
    };
    let kinds: Vec<_> = symbols.iter().map(|symbol| (symbol, kind(symbol))).collect();
    let [mut added, mut held] = [(); 2].map(|()| BTreeSet::new());
    for set in caches {
        set.new.collect_symbols(&mut added);
        set.past.collect_symbols(&mut held);
    }
    let value = |symbol, kind: usize, bucket @ [batch, new, past]: [i64; 3]| match () {
        () if caches.is_empty() => bucket[kind],
        () if kind == 0 => batch,
        () if added.contains(symbol) => new,
        () if held.contains(symbol) => past,
        // Another length is likeliest that of a mask, over both.
        () => past + if added.is_empty() { 1 } else { new },
    };
    let mut all = Vec::new();
    for &bucket in if caches.is_empty() { &BUCKETS[..] } else { &STEPS } {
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
