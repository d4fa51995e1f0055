//! Code objects on disk. The cache only ever saves time: an entry that cannot be read, fails its
//! checksum or cannot be written is a miss.

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::{env, fs};

use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use super::CodeObject;
use crate::{Error, file};

static CHOSEN_FOLDER: Mutex<Option<PathBuf>> = Mutex::new(None);

/// Moves the caches, for all later compiles of this process.
pub fn set_cache_folder(folder: PathBuf) {
    *CHOSEN_FOLDER.lock().unwrap_or_else(PoisonError::into_inner) = Some(folder);
}

/// The folder of hipwright's caches: the one that was set, `HIPWRIGHT_CACHE_DIR`, or one in the
/// user's cache folder.
pub fn cache_folder() -> Option<PathBuf> {
    let named = env::var_os("HIPWRIGHT_CACHE_DIR").filter(|folder| !folder.is_empty());
    let chosen = CHOSEN_FOLDER.lock().unwrap_or_else(PoisonError::into_inner).clone();
    chosen.or(named.map(PathBuf::from)).or_else(|| Some(dirs::cache_dir()?.join("hipwright")))
}

/// An entry is a checksum of the rest, the log's length, the log and the image.
pub(super) struct Cache {
    folder: Option<PathBuf>,
    compiler_hash: u64,
}

impl Cache {
    /// `compiler` names everything but the source that decides the code.
    pub(super) fn new(root: Option<PathBuf>, compiler: &str) -> Self {
        Self {
            folder: root.map(|root| root.join("kernels")),
            compiler_hash: xxh3_64(compiler.as_bytes()),
        }
    }

    fn file_name(&self, source: &str) -> String {
        format!("{:032x}", xxh3_128_with_seed(source.as_bytes(), self.compiler_hash))
    }

    /// It covers the name too, so that another kernel's entry cannot pass for this one's.
    fn checksum(&self, source: &str, body: &[u8]) -> u64 {
        xxh3_64(body) ^ xxh3_64(self.file_name(source).as_bytes())
    }

    pub(super) fn read(&self, source: &str) -> Option<CodeObject> {
        let entry = fs::read(self.folder.as_ref()?.join(self.file_name(source))).ok()?;
        let (checksum, body) = entry.split_first_chunk()?;
        if u64::from_le_bytes(*checksum) != self.checksum(source, body) {
            return None;
        }
        let (log_bytes, rest) = body.split_first_chunk()?;
        let (log, image) = rest.split_at_checked(u64::from_le_bytes(*log_bytes) as usize)?;
        Some(CodeObject { image: image.to_vec(), log: String::from_utf8_lossy(log).into_owned() })
    }

    pub(super) fn write(&self, source: &str, code: &CodeObject) {
        let Some(folder) = &self.folder else { return };
        let log_bytes = (code.log.len() as u64).to_le_bytes();
        let body = [&log_bytes, code.log.as_bytes(), &code.image].concat();
        let written =
            fs::create_dir_all(folder).map_err(|cause| Error::io(folder, cause)).and_then(|()| {
                file::replace(&folder.join(self.file_name(source)), |out| {
                    out.write_all(&self.checksum(source, &body).to_le_bytes())?;
                    out.write_all(&body)
                })
            });
        if let Err(error) = written {
            tracing::debug!("a kernel was not cached: {error}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn code() -> CodeObject {
        CodeObject { image: vec![1, 2, 3], log: "12 registers".into() }
    }

    #[test]
    fn an_entry_is_found_by_its_source_and_compiler_only() {
        let root = tempfile::tempdir().unwrap();
        let cache = |compiler| Cache::new(Some(root.path().into()), compiler);
        cache("13.0").write("a", &code());
        assert_eq!(cache("13.0").read("a"), Some(code()));
        assert_eq!(cache("13.0").read("b"), None);
        assert_eq!(cache("13.1").read("a"), None);
    }

    #[test]
    fn damage_anywhere_is_a_miss() {
        let root = tempfile::tempdir().unwrap();
        let cache = Cache::new(Some(root.path().into()), "");
        cache.write("a", &code());
        let path = root.path().join("kernels").join(cache.file_name("a"));
        let entry = fs::read(&path).unwrap();
        for at in 0..entry.len() {
            let mut flipped = entry.clone();
            flipped[at] ^= 1;
            for damaged in [&flipped, &entry[..at]] {
                fs::write(&path, damaged).unwrap();
                assert_eq!(cache.read("a"), None);
            }
        }
    }

    #[test]
    fn another_kernel_s_entry_is_a_miss() {
        let root = tempfile::tempdir().unwrap();
        let cache = Cache::new(Some(root.path().into()), "");
        cache.write("a", &code());
        let path = |source| root.path().join("kernels").join(cache.file_name(source));
        fs::copy(path("a"), path("b")).unwrap();
        assert_eq!(cache.read("b"), None);
    }

    #[test]
    fn a_folder_that_cannot_be_made_is_a_miss() {
        let not_a_folder = tempfile::NamedTempFile::new().unwrap();
        let cache = Cache::new(Some(not_a_folder.path().into()), "");
        cache.write("a", &code());
        assert_eq!(cache.read("a"), None);
    }
}
