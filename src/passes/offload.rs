//! Inserts the copies between host and device.

use super::rewrite::Rewrite;
use crate::Result;
use crate::ir::{Module, Op};

/// Makes a module take its parameters from host memory and give its results there.
pub fn insert_offload_copies(module: &Module) -> Result<Module> {
    let mut rewrite = Rewrite::new(module);
    // All copies in come first and all copies out last, so that they cut no segment in two.
    for (parameter, ..) in module.parameters() {
        rewrite.copy(parameter.node)?;
        if module.users(parameter.node).next().is_some() {
            let copy = rewrite.b.instruction(Op::CopyToDevice, &[rewrite.value(parameter)])?;
            rewrite.rename(parameter.node, copy);
        }
    }
    for (node, instruction) in module.instructions() {
        if !matches!(instruction.op, Op::Parameter { .. }) {
            rewrite.copy(node)?;
        }
    }
    rewrite.b.set_origins([].into());
    let copies = rewrite.outputs().into_iter().map(|x| rewrite.b.instruction(Op::CopyToHost, &[x]));
    let copies = copies.collect::<Result<_>>()?;
    Ok(rewrite.finish_with(copies))
}
