//! Tensor data in files beside the model.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

use super::proto::EntryProto;
use crate::{Error, Result};

/// A checked stretch of a data file.
pub struct External {
    path: PathBuf,
    file: File,
}

impl External {
    /// Opens the data that `entries` describe, which must be `length` bytes beside the file `model`.
    pub fn open(entries: &[EntryProto], model: Option<&Path>, length: u64) -> Result<Self> {
        let entry = |key: &str| {
            let found = entries.iter().find(|entry| entry.key == key);
            found.map(|entry| String::from_utf8_lossy(&entry.value))
        };
        let number = |key: &str, default: u64| {
            entry(key).map_or(Ok(default), |text| {
                let message = || format!("the external data's {key} {text:?} is not a byte count");
                text.parse().map_err(|_| Error::invalid_model(message()))
            })
        };
        let model = model.ok_or_else(|| {
            Error::unsupported("external data cannot be found for a model in memory")
                .help("load the model from its file")
        })?;
        let path = confined(model, &entry("location").unwrap_or_default())?;
        let (offset, stated) = (number("offset", 0)?, number("length", length)?);
        if stated != length && stated != 0 {
            return Err(Error::invalid_model(format!(
                "the external data has {stated} bytes, but its shape needs {length}"
            )));
        }
        let io = |cause| Error::io(&path, cause);
        let mut file = File::open(&path).map_err(io)?;
        let size = file.metadata().map_err(io)?.len();
        if offset.saturating_add(length) > size {
            let cause = format!(
                "the external data is too short: it has {size} bytes, and {length} are needed from offset {offset}"
            );
            return Err(Error::io(&path, cause).help("download or export the file again"));
        }
        file.seek(SeekFrom::Start(offset)).map_err(io)?;
        Ok(Self { path, file })
    }

    pub fn read_into(mut self, bytes: &mut [u8]) -> Result<()> {
        self.file.read_exact(bytes).map_err(|cause| Error::io(&self.path, cause))
    }
}

/// The regular file at `location`, which may not lead out of the model's folder.
///
/// A link may lead into the folder that the model's own file really lies in, as in a download cache.
fn confined(model: &Path, location: &str) -> Result<PathBuf> {
    let outside = || {
        Error::invalid_model(format!(
            "the external data {location:?} lies outside the model's folder"
        ))
        .help("keep the data beside the model, under a relative name")
    };
    let descends = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    if !Path::new(location).components().all(descends) {
        return Err(outside());
    }
    let folder = model.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    let path = folder.join(location);
    let real = path.canonicalize().map_err(|cause| {
        Error::io(&path, format!("the external data cannot be read: {cause}"))
            .help("copy the model's data files into its folder")
    })?;
    let real_model = model.canonicalize().ok();
    let roots =
        [folder.canonicalize().ok(), real_model.and_then(|file| Some(file.parent()?.into()))];
    if !roots.iter().flatten().any(|root| real.starts_with(root)) {
        return Err(outside());
    }
    match real.is_file() {
        true => Ok(path),
        false => Err(Error::io(&path, "the external data is not a regular file")),
    }
}
