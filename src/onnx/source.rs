//! Keeps the way back to a model, for importing it again with what a run has found out.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::model::Model;
use super::{ImportOptions, interface};
use crate::file::Held;
use crate::ir::{Findings, Program, Source};
use crate::{Result, fork};

struct ModelSource {
    contents: Held,
    path: Option<PathBuf>,
    options: ImportOptions,
}

/// Imports a model whose external data lies beside `path`.
pub(crate) fn import(
    contents: Held,
    path: Option<&Path>,
    options: &ImportOptions,
) -> Result<Program> {
    fork::revive_thread_pool();
    let path = path.and_then(|path| std::path::absolute(path).ok());
    let source = ModelSource { contents, path, options: options.clone() };
    let program = source.import(&Findings::default())?;
    Ok(Program { source: Some(Arc::new(source)), ..program })
}

impl Source for ModelSource {
    fn import(&self, findings: &Findings) -> Result<Program> {
        let model = Model::decode(self.contents.read()?, self.path.clone())?;
        interface::import(&model, &self.options, findings)
    }
}

impl fmt::Debug for ModelSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ModelSource").field("path", &self.path).finish_non_exhaustive()
    }
}
