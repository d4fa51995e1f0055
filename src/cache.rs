//! The caches on disk. They only ever save time: what cannot be read or written is a miss.
//!
//! Each entry is a file that is replaced whole, so processes need no lock. Entries are spread over
//! subfolders with equal shares of the size limit, so that a write has only one to trim.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, Once, PoisonError};
use std::time::SystemTime;
use std::{cmp, env};

use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use crate::{Error, file};

const LIMIT_VARIABLE: &str = "HIPWRIGHT_CACHE_MB";
const DEFAULT_MEGABYTES: u64 = 1024;
/// One for each first digit of an entry's name.
const SUBFOLDERS: u64 = 16;
/// What a small file takes of a disk.
const BLOCK_BYTES: u64 = 4096;

static CHOSEN_FOLDER: Mutex<Option<PathBuf>> = Mutex::new(None);

/// Moves the caches, for all later compiles of this process.
pub fn set_folder(folder: PathBuf) {
    *CHOSEN_FOLDER.lock().unwrap_or_else(PoisonError::into_inner) = Some(folder);
}

/// The folder that was set, `HIPWRIGHT_CACHE_DIR`, or one in the user's cache folder.
fn folder() -> Option<PathBuf> {
    let named = env::var_os("HIPWRIGHT_CACHE_DIR").filter(|folder| !folder.is_empty());
    let chosen = CHOSEN_FOLDER.lock().unwrap_or_else(PoisonError::into_inner).clone();
    chosen.or(named.map(PathBuf::from)).or_else(|| Some(dirs::cache_dir()?.join("hipwright")))
}

fn limit_bytes() -> u64 {
    let text = env::var(LIMIT_VARIABLE).ok().filter(|text| !text.is_empty());
    let megabytes = text.and_then(|text| {
        let warn =
            |_: &_| tracing::warn!("ignoring {LIMIT_VARIABLE}: {text:?} is no number of MiB");
        text.parse().inspect_err(warn).ok()
    });
    megabytes.unwrap_or(DEFAULT_MEGABYTES).saturating_mul(1 << 20)
}

/// Byte strings by key. Past the limit, those that were used longest ago are deleted.
pub(crate) struct Store {
    folder: Option<PathBuf>,
    limit_bytes: u64,
    seed: u64,
}

impl Store {
    /// `identity` names everything but the key that decides a value.
    pub fn kernels(identity: &str) -> Self {
        Self::new(folder().map(|root| root.join("kernels")), limit_bytes() / 8 * 7, identity)
    }

    /// Timings have room of their own, as they cost far more than a kernel to make again.
    pub fn timings(identity: &str) -> Self {
        Self::new(folder().map(|root| root.join("tuning")), limit_bytes() / 8, identity)
    }

    pub fn new(folder: Option<PathBuf>, limit_bytes: u64, identity: &str) -> Self {
        Self { folder, limit_bytes, seed: xxh3_64(identity.as_bytes()) }
    }

    pub fn path(&self, key: &str) -> Option<PathBuf> {
        let name = format!("{:032x}", xxh3_128_with_seed(key.as_bytes(), self.seed));
        Some(self.folder.as_ref()?.join(&name[..1]).join(name))
    }

    pub fn get(&self, key: &str) -> Option<Vec<u8>> {
        let (mut file, mut value) = (File::open(self.path(key)?).ok()?, Vec::new());
        file.read_to_end(&mut value).ok()?;
        // A folder that is read-only is never trimmed either.
        let _ = file.set_modified(SystemTime::now());
        Some(value)
    }

    pub fn insert(&self, key: &str, value: &[u8]) {
        static WARNING: Once = Once::new();
        let share = self.limit_bytes / SUBFOLDERS;
        let room = share.checked_sub(on_disk(value.len() as u64));
        let (Some(path), Some(room)) = (self.path(key), room) else { return };
        let subfolder = path.parent().expect("an entry lies in a subfolder");
        let written = fs::create_dir_all(subfolder)
            .and_then(|()| trim(subfolder, room))
            .map_err(|cause| Error::io(subfolder, cause))
            .and_then(|()| file::replace(&path, |out| out.write_all(value)));
        if let Err(error) = written {
            WARNING.call_once(|| {
                tracing::warn!("nothing is cached, so the next start will be slow too: {error}")
            });
        }
    }
}

fn on_disk(bytes: u64) -> u64 {
    bytes.next_multiple_of(BLOCK_BYTES)
}

/// Keeps the latest entries that fit in `room`. Files with other names are not ours.
fn trim(subfolder: &Path, room: u64) -> io::Result<()> {
    let is_entry = |name: &str| name.len() == 32 && name.bytes().all(|it| it.is_ascii_hexdigit());
    let describe = |found: io::Result<fs::DirEntry>| {
        let found = found.ok()?;
        let (name, facts) = (found.file_name().into_string().ok()?, found.metadata().ok()?);
        let is_ours = is_entry(&name) || name.starts_with(file::SCRATCH_PREFIX);
        is_ours.then_some((cmp::Reverse(facts.modified().ok()?), on_disk(facts.len()), name))
    };
    let mut entries: Vec<_> = fs::read_dir(subfolder)?.filter_map(describe).collect();
    entries.sort_unstable();
    let mut total = 0;
    for (_, bytes, name) in entries {
        total += bytes;
        if total > room {
            // Another process may have been first.
            let _ = fs::remove_file(subfolder.join(name));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_holds_and_spares_what_is_in_use_or_not_ours() {
        const ENTRIES: usize = 16 * 4;
        let folder = tempfile::tempdir().unwrap();
        let store = Store::new(Some(folder.path().into()), ENTRIES as u64 * BLOCK_BYTES, "");
        let age = |path: &Path, seconds| {
            let time = SystemTime::UNIX_EPOCH + std::time::Duration::from_secs(seconds);
            File::open(path).unwrap().set_modified(time).unwrap();
        };
        store.insert("in use", b"1");
        let in_use = store.path("in use").unwrap();
        let foreign = in_use.with_file_name("notes.txt");
        let abandoned = in_use.with_file_name(file::SCRATCH_PREFIX);
        for path in [&in_use, &foreign, &abandoned] {
            fs::write(path, b"1").unwrap();
            age(path, 0);
        }
        let keys = Vec::from_iter((0..10 * ENTRIES).map(|number| number.to_string()));
        for (key, time) in keys.iter().zip(1..) {
            assert_eq!(store.get("in use").unwrap(), b"1");
            store.insert(key, key.as_bytes());
            age(&store.path(key).unwrap(), time);
        }
        assert_eq!(keys.iter().filter_map(|key| store.get(key)).count(), ENTRIES - 1);
        assert!(store.get("0").is_none() && foreign.exists() && !abandoned.exists());
        store.insert("too large", &[0; 5 * BLOCK_BYTES as usize]);
        assert_eq!(store.get("too large"), None);
    }

    #[test]
    fn a_folder_that_cannot_be_made_is_a_miss() {
        let not_a_folder = tempfile::NamedTempFile::new().unwrap();
        let store = Store::new(Some(not_a_folder.path().into()), u64::MAX, "");
        store.insert("a", b"1");
        assert_eq!(store.get("a"), None);
    }
}
