//! Tensor data in files beside the model.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use super::proto::EntryProto;
use crate::file::Stamp;
use crate::{DType, Error, Result, Tensor};

/// A model may have a file for each tensor, and a process may open only so many.
const MOST_KEPT_OPEN: usize = 16;

/// One model's data files. Each must stay as it was when it was first read.
pub struct DataFiles {
    model: PathBuf,
    known: Mutex<HashMap<String, Known>>,
}

struct Known {
    stamp: Stamp,
    /// An open file outlasts its replacement.
    file: Option<Arc<File>>,
}

impl DataFiles {
    /// Those beside the file `model`, which need not exist.
    pub fn beside(model: &Path) -> Self {
        let model = std::path::absolute(model).unwrap_or(model.into());
        Self { model, known: Mutex::default() }
    }

    /// A tensor whose first `length` bytes are the data that `entries` describe.
    pub fn read(
        &self,
        entries: &[EntryProto],
        (dtype, shape): (DType, &[usize]),
        length: usize,
    ) -> Result<Tensor> {
        let (location, offset) = place(entries, length as u64)?;
        let path = self.model.with_file_name(&location);
        let io = |cause| Error::io(&path, cause);
        // The lock also covers the files' positions.
        let mut known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        let mut file = match known.get(&location).and_then(|it| it.file.clone()) {
            Some(file) => file,
            None => File::open(confined(&self.model, &location)?).map_err(io)?.into(),
        };
        let stamp = Stamp::of(&file).map_err(io)?;
        let kept = (known.len() < MOST_KEPT_OPEN).then(|| file.clone());
        let first = known.entry(location).or_insert(Known { stamp, file: kept }).stamp;
        first.require_of(&file, &path)?;
        if offset.saturating_add(length as u64) > stamp.bytes {
            let cause = format!(
                "the external data is too short: it has {} bytes, and {length} are needed from offset {offset}",
                stamp.bytes
            );
            return Err(Error::io(&path, cause).help("download or export the file again"));
        }
        let mut tensor = Tensor::for_weights(dtype, shape)?;
        file.seek(SeekFrom::Start(offset)).map_err(io)?;
        file.read_exact(&mut tensor.bytes_mut()[..length]).map_err(io)?;
        Ok(tensor)
    }
}

/// The file's name and the offset in it, for data that must be `length` bytes.
fn place(entries: &[EntryProto], length: u64) -> Result<(String, u64)> {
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
    let stated = number("length", length)?;
    if stated != length && stated != 0 {
        return Err(Error::invalid_model(format!(
            "the external data has {stated} bytes, but its shape needs {length}"
        )));
    }
    Ok((entry("location").unwrap_or_default().into(), number("offset", 0)?))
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
    let folder = model.parent().unwrap_or(model);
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
