//! Rewrites of the program graph. Fusion, layout and memory are planning's, not done here.

mod dead_code;
mod offload;
mod rewrite;

pub use offload::insert_offload_copies;

use crate::Result;
use crate::ir::Module;
use crate::target::Backend;

/// Runs a target's passes, and shows `observe` each one's name and result.
pub fn optimize(
    module: &Module,
    backend: &dyn Backend,
    observe: &mut dyn FnMut(&str, &Module),
) -> Result<Module> {
    let module = rewrite::Rewrite::run(module, &mut |rewrite, node| match module[node].op {
        crate::ir::Op::Attention { scale, zero_empty_rows } if !backend.is_oracle() => {
            rewrite.b.decomposed_attention(&rewrite.inputs(node), scale, zero_empty_rows).map(Some)
        }
        _ => Ok(None),
    })?;
    let module = dead_code::remove(&module)?;
    observe("dead_code", &module);
    Ok(module)
}
