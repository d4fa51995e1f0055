//! Rewrites of the program graph. Fusion, layout and memory are planning's, not done here.
//!
//! A rule states its identity, then its guards. Each guard that stops one is traced at the `trace`
//! level, with the instruction.

mod align;
mod attention;
mod channels;
mod dead_code;
mod fold;
mod gelu;
mod halves;
mod narrow;
mod norms;
mod offload;
mod quantize;
mod query;
mod resampling;
mod rewrite;
mod scales;
mod shortcuts;
mod siblings;
mod simplify;
mod stages;
mod submodules;
mod taps;
#[cfg(test)]
mod testing;
mod variance;
mod widen;

pub use offload::insert_offload_copies;

use crate::ir::Module;
use crate::target::Backend;
use crate::{Error, Result, logging};

/// Gives a new module, unless it found nothing to change.
type Pass = fn(&Module, &dyn Backend) -> Result<Option<Module>>;

const QUANTIZE: &str = "quantize";

/// The passes of every target but the reference. Each also merges common subexpressions, and is
/// followed by the removal of dead code.
const PASSES: &[(&str, Pass)] = &[
    ("decompose_attention", attention::decompose),
    ("decompose_packed_dots", quantize::decompose_packed),
    ("view_halves", halves::run),
    ("simplify", simplify::run),
    ("multiply_codes", quantize::prequantized::run_on_layers),
    ("fold_constants", fold::run),
    ("simplify", simplify::run),
    ("recognize_gelu", gelu::run),
    ("recognize_attention", attention::recognize),
    ("multiply_varying_codes", quantize::prequantized::run),
    ("simplify", simplify::run),
    ("fold_constants", fold::run),
    ("fold_scales", scales::run),
    ("simplify", simplify::run),
    ("join_shortcuts", shortcuts::run),
    ("merge_siblings", siblings::run),
    (QUANTIZE, quantize::run),
    ("decompose_packed_dots", quantize::decompose_packed),
    ("fold_constants", fold::run),
    ("narrow_precision", narrow::run),
    ("fold_constants", fold::run),
    ("widen_windows", widen::run),
    ("fold_constants", fold::run),
    ("align_channels", align::run),
    ("spread_taps", taps::run),
    ("resample_by_axis", resampling::run),
    ("fold_constants", fold::run),
    ("defer_norms", norms::run),
    ("stage_variances", variance::run),
    ("stage_reductions", stages::run),
    ("optimize_submodules", submodules::run),
];

/// Runs a target's passes, and shows `observe` each one's name and result.
pub fn optimize(
    module: &Module,
    backend: &dyn Backend,
    observe: &mut dyn FnMut(&str, &Module),
) -> Result<Module> {
    run(if backend.is_oracle() { &[] } else { PASSES }, module, backend, observe)
}

/// The passes that [`apply`] knows.
pub fn names() -> Vec<&'static str> {
    let names = PASSES.iter().map(|(name, _)| *name).chain(["dead_code"]);
    Vec::from_iter(std::collections::BTreeSet::from_iter(names))
}

/// Runs one pass, if there is one of that name.
pub fn apply(name: &str, module: &Module, backend: &dyn Backend) -> Result<Option<Module>> {
    let pass = PASSES.iter().find(|(known, _)| *known == name).copied();
    names()
        .contains(&name)
        .then(|| run(pass.as_slice(), module, backend, &mut |_, _| {}))
        .transpose()
}

/// For calibration: a module that gives the greatest magnitude in each input channel of each layer
/// that could be quantised, and those layers' names.
pub fn range_probe(module: &Module, backend: &dyn Backend) -> Result<(Module, Vec<String>)> {
    let count = PASSES.iter().take_while(|(name, _)| *name != QUANTIZE).count();
    quantize::probe(&run(&PASSES[..count], module, backend, &mut |_, _| {})?)
}

fn run(
    passes: &[(&str, Pass)],
    module: &Module,
    backend: &dyn Backend,
    observe: &mut dyn FnMut(&str, &Module),
) -> Result<Module> {
    let mut module = dead_code::remove(module.clone())?;
    observe("dead_code", &module);
    // The passes that have run since the last change, and so have nothing to do.
    let mut settled = Vec::new();
    for (name, pass) in passes {
        crate::interrupt::check()?;
        if !settled.contains(name)
            && let Some(changed) = logging::timed(name, || pass(&module, backend))?
        {
            module = dead_code::remove(changed)?;
            if cfg!(debug_assertions) {
                module
                    .validate()
                    .map_err(|error| Error::internal(format!("after {name}: {error}")))?;
            }
            settled.clear();
        }
        settled.push(*name);
        observe(name, &module);
    }
    Ok(module)
}
