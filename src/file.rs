//! Reads files without a copy, and writes them so that a crash leaves the old contents or the new.

mod mapped;

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
pub(crate) use mapped::copy_once;

use crate::{Error, Result};

/// How the name of a file that is still being written starts. A killed writer leaves one behind.
pub(crate) const SCRATCH_PREFIX: &str = ".hipwright-";

/// Maps a regular file, and reads anything else (a pipe) up to protobuf's limit of 2 GiB.
pub(crate) fn read(path: &Path) -> Result<Bytes> {
    File::open(path).and_then(|file| contents(&file)).map_err(|cause| Error::io(path, cause))
}

/// The paths in a folder, sorted.
pub(crate) fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let listing = fs::read_dir(folder).and_then(|all| all.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<_> = listing.map_err(|cause| Error::io(folder, cause))?;
    paths.sort();
    Ok(paths)
}

fn contents(file: &File) -> io::Result<Bytes> {
    if file.metadata()?.is_file() {
        // SAFETY: the map is only read, and is dropped when loading ends. As with any mapped
        // file, another process must not truncate it meanwhile.
        return Ok(mapped::share(unsafe { memmap2::Mmap::map(file) }?));
    }
    let mut bytes = Vec::new();
    file.take(i32::MAX as u64).read_to_end(&mut bytes)?;
    Ok(bytes.into())
}

/// Bytes that may be needed again long after loading. A large file is not kept in memory but open,
/// so it may be deleted or replaced, though not rewritten in place.
#[derive(Clone)]
pub(crate) enum Held {
    Kept(Bytes),
    Open { file: Arc<File>, path: PathBuf, stamp: Stamp, range: Range<usize> },
}

/// What tells one version of a file from another.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Stamp {
    pub bytes: u64,
    modified: Option<SystemTime>,
}

impl Stamp {
    pub fn of(file: &File) -> io::Result<Self> {
        file.metadata().map(|facts| Self { bytes: facts.len(), modified: facts.modified().ok() })
    }

    /// Fails unless `file`, which messages call `path`, is still this version.
    pub fn require_of(self, file: &File, path: &Path) -> Result<()> {
        match Self::of(file).is_ok_and(|now| now == self) {
            true => Ok(()),
            false => {
                Err(Error::io(path, "the file has changed since it was loaded")
                    .help("load it again"))
            }
        }
    }
}

impl Held {
    const MOST_KEPT_BYTES: u64 = 2 << 20;

    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            let file = File::open(path)?;
            let stamp = Stamp::of(&file)?;
            if stamp.bytes <= Self::MOST_KEPT_BYTES {
                return Ok(Self::Kept(Bytes::copy_from_slice(&contents(&file)?)));
            }
            Ok(Self::Open {
                file: file.into(),
                path: path.into(),
                stamp,
                range: 0..stamp.bytes as usize,
            })
        };
        open().map_err(|cause: io::Error| Error::io(path, cause))
    }

    pub fn read(&self) -> Result<Bytes> {
        match self {
            Self::Kept(bytes) => Ok(bytes.clone()),
            Self::Open { file, path, stamp, range } => {
                stamp.require_of(file, path)?;
                Ok(contents(file).map_err(|cause| Error::io(path, cause))?.slice(range.clone()))
            }
        }
    }

    /// Holds only `part`, which is a slice of `whole`, which [`Self::read`] gave.
    pub fn part(mut self, whole: &Bytes, part: &Bytes) -> Self {
        match &mut self {
            Self::Open { range, .. } if !part.is_empty() => {
                let start = range.start + (part.as_ptr().addr() - whole.as_ptr().addr());
                *range = start..start + part.len();
                self
            }
            _ => Self::Kept(part.clone()),
        }
    }
}

/// Reads UTF-8, or what a byte-order mark says. Lines end in `\n`, however they did.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let bytes = read(path)?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Replaces the file at `path` with what `write` produces. A symbolic link is followed, and a
/// device or a pipe, which cannot be replaced, is written in place.
pub fn replace(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let fill = |file: &File| {
        let mut writer = BufWriter::new(file);
        write(&mut writer)?;
        writer.flush()
    };
    let outcome = match fs::metadata(path) {
        Ok(found) if !found.is_file() => File::create(path).and_then(|file| fill(&file)),
        Ok(found) => fs::canonicalize(path).and_then(|path| {
            write_beside(&path, |file| file.set_permissions(found.permissions()).and(fill(file)))
        }),
        Err(_) => write_beside(path, fill),
    };
    outcome.map_err(|cause| Error::io(path, cause))
}

fn write_beside(path: &Path, fill: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
    let folder = path.parent().unwrap_or(Path::new("."));
    // `tempfile`'s own files are private; one opened here has the permissions of the umask.
    let scratch = tempfile::Builder::new()
        .prefix(SCRATCH_PREFIX)
        .make_in(folder, |name| File::create_new(name))?;
    fill(scratch.as_file())?;
    scratch.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_write_leaves_the_old_file_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("kept");
        replace(&path, |out| out.write_all(b"old")).unwrap();
        let failure = replace(&path, |out| {
            out.write_all(&[0; 100_000])?;
            Err(io::Error::other("disk full"))
        });
        assert!(failure.unwrap_err().to_string().contains("kept: disk full"));
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
