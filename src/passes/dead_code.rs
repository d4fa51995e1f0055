//! Removes the instructions that no output depends on.

use super::rewrite::Rewrite;
use crate::Result;
use crate::ir::{Module, Op};

pub(super) fn remove(module: Module) -> Result<Module> {
    let mut live = vec![false; module.len()];
    module.outputs().iter().for_each(|output| live[output.node.index()] = true);
    for (node, instruction) in module.instructions().rev() {
        let is_kept =
            instruction.op.binds_sizes() || matches!(instruction.op, Op::Parameter { .. });
        live[node.index()] |= is_kept;
        if live[node.index()] {
            instruction.inputs.iter().for_each(|input| live[input.node.index()] = true);
        }
    }
    if !live.contains(&false) {
        return Ok(module);
    }
    let mut rewrite = Rewrite::new(&module);
    for (node, _) in module.instructions().filter(|(node, _)| live[node.index()]) {
        rewrite.copy(node)?;
    }
    Ok(rewrite.finish())
}
