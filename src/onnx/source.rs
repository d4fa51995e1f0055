//! Keeps the way back to a model, for saving it or importing it again with what a run has found.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;

use super::external::DataFiles;
use super::model::Model;
use super::{ImportOptions, inline, interface};
use crate::file::Held;
use crate::ir::{Findings, Program, Source};
use crate::{Result, fork, logging};

/// An ONNX model and its external data, as they were when it was opened. A later read gives the
/// same model or an error, whatever has happened to the files.
#[derive(Clone)]
pub struct ModelFile {
    pub(crate) contents: Held,
    data: Option<Arc<DataFiles>>,
}

impl ModelFile {
    /// A file with any external data beside it.
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self { contents: Held::open(path)?, data: Some(DataFiles::beside(path).into()) })
    }

    /// Looks for external data in `folder` instead.
    pub fn with_data_in(self, folder: &Path) -> Self {
        Self { data: Some(DataFiles::beside(&folder.join("model.onnx")).into()), ..self }
    }

    pub fn import(&self, options: &ImportOptions) -> Result<Program> {
        fork::revive_thread_pool();
        let source = ModelSource { file: self.clone(), options: options.clone() };
        let program = source.import(&Findings::default())?;
        Ok(Program { source: Some(Arc::new(source)), ..program })
    }

    /// The model's bytes, with any external data moved inside.
    pub fn self_contained(&self) -> Result<Bytes> {
        inline::with_data_inside(self.contents.read()?, self.data.as_deref())
    }
}

impl From<Bytes> for ModelFile {
    fn from(bytes: Bytes) -> Self {
        Held::Kept(bytes).into()
    }
}

impl From<Held> for ModelFile {
    fn from(contents: Held) -> Self {
        Self { contents, data: None }
    }
}

struct ModelSource {
    file: ModelFile,
    options: ImportOptions,
}

impl Source for ModelSource {
    fn import(&self, findings: &Findings) -> Result<Program> {
        logging::timed("importing", || {
            let model = Model::decode(self.file.contents.read()?, self.file.data.clone())?;
            super::survey::check(&model)?;
            interface::import(&model, &self.options, findings)
        })
    }
}

impl fmt::Debug for ModelSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ModelSource").finish_non_exhaustive()
    }
}
