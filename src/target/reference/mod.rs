//! The reference target: plain loops, written to be obviously right.

use std::sync::Arc;

use super::{Backend, Compiled};

pub(super) struct Reference;

impl Backend for Reference {
    fn description(&self) -> String {
        "plain loops on the host".into()
    }

    fn compile(&self, _: &crate::ir::Module) -> crate::Result<Arc<dyn Compiled>> {
        Err(crate::Error::unsupported("the reference target is not built yet"))
    }
}
