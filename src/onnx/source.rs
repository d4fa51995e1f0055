//! Keeps the way back to a model, for importing it again with what a run has found out.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_64;

use super::model::Model;
use super::{ImportOptions, file, interface};
use crate::ir::{Findings, Program, Source};
use crate::{Error, Result};

/// A file up to this long is kept in memory. A longer one is read again, not to hold its weights twice.
const KEPT_BYTES: usize = 16 << 20;

pub struct ModelSource {
    contents: Contents,
    path: Option<PathBuf>,
    options: ImportOptions,
}

enum Contents {
    Kept(Bytes),
    /// The fingerprint of a file.
    Stored(PathBuf, u64),
}

impl ModelSource {
    pub fn first_import(
        bytes: Bytes,
        path: Option<&Path>,
        options: &ImportOptions,
    ) -> Result<Program> {
        let model = Model::decode(bytes.clone(), path.map(Into::into))?;
        let program = interface::import(&model, options, &Findings::default())?;
        let path = path.and_then(|path| std::path::absolute(path).ok());
        let contents = match &path {
            Some(_) if bytes.len() <= KEPT_BYTES => Contents::Kept(Bytes::copy_from_slice(&bytes)),
            Some(path) if path.is_file() => Contents::Stored(path.clone(), fingerprint(path)?),
            _ => Contents::Kept(bytes),
        };
        Ok(Program {
            source: Some(Arc::new(Self { contents, path, options: options.clone() })),
            ..program
        })
    }
}

impl Source for ModelSource {
    fn import(&self, findings: &Findings) -> Result<Program> {
        let bytes = match &self.contents {
            Contents::Kept(bytes) => bytes.clone(),
            Contents::Stored(path, known) if fingerprint(path)? == *known => file::read(path)?,
            Contents::Stored(path, _) => {
                return Err(Error::io(path, "the file has changed since it was loaded")
                    .help("load it again"));
            }
        };
        interface::import(&Model::decode(bytes, self.path.clone())?, &self.options, findings)
    }
}

/// Of a file's length and the time of its last change.
fn fingerprint(path: &Path) -> Result<u64> {
    let facts = path.metadata().map_err(|cause| Error::io(path, cause))?;
    Ok(xxh3_64(format!("{} {:?}", facts.len(), facts.modified().ok()).as_bytes()))
}

impl fmt::Debug for ModelSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ModelSource").field("path", &self.path).finish_non_exhaustive()
    }
}
