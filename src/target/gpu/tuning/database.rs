//! The winners of past timings: a file in the cache folder for each kind of device.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::xxh3_64;

use crate::target::gpu::codegen::Machine;
use crate::target::gpu::compiler::cache_folder;
use crate::{Error, file};

type Winners = BTreeMap<String, String>;

pub struct Database {
    path: Option<PathBuf>,
    winners: Winners,
}

impl Database {
    pub fn open(device: &impl Machine) -> Self {
        let (name, architecture, multiprocessors) =
            (device.name(), device.architecture(), device.multiprocessors());
        let identity =
            xxh3_64(format!("{} {name} {multiprocessors}", env!("CARGO_PKG_VERSION")).as_bytes());
        let path = cache_folder()
            .map(|folder| folder.join(format!("tuning-{architecture}-{identity:016x}.json")));
        Self { winners: path.as_deref().map(read).unwrap_or_default(), path }
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.winners.get(key).map(String::as_str)
    }

    pub fn insert(&mut self, key: &str, winner: &str) {
        self.winners.insert(key.into(), winner.into());
    }

    /// Adds to what other processes have saved meanwhile. A failure costs only a later timing.
    pub fn save(self) {
        let Some((path, folder)) =
            self.path.as_deref().and_then(|path| Some((path, path.parent()?)))
        else {
            return;
        };
        let mut winners = read(path);
        winners.extend(self.winners);
        let saved =
            fs::create_dir_all(folder).map_err(|cause| Error::io(folder, cause)).and_then(|()| {
                file::replace(path, |out| Ok(serde_json::to_writer_pretty(out, &winners)?))
            });
        if let Err(error) = saved {
            tracing::warn!("the tuning results are not kept: {error}");
        }
    }
}

/// A missing or damaged file holds nothing.
fn read(path: &Path) -> Winners {
    fs::read(path).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default()
}
