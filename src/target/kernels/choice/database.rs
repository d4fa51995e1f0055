//! The winners of past timings, in the cache folder.
//!
//! Each is a file of its own, replaced whole. Processes therefore need no lock, and neither a killed
//! one nor a damaged file costs any other entry.

use std::fs;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::Contest;
use crate::target::gpu::compiler::cache_folder;
use crate::target::kernels::{Machine, Solution};
use crate::{Error, file};

/// How wide the search behind an entry was.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Thoroughness {
    Quick,
    Exhaustive,
}

#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub solution: String,
    /// The hash of its kernels' source, which is their version.
    kernels: String,
}

impl Entry {
    /// Whether these are the kernels that were timed. Damage to either field makes this false.
    pub fn is_for<D>(&self, solution: &Solution<D>) -> bool {
        self.kernels == version(solution)
    }
}

fn version<D>(solution: &Solution<D>) -> String {
    let mut hasher = Xxh3::new();
    solution.kernels.iter().for_each(|kernel| hasher.update(kernel.source.as_bytes()));
    format!("{:016x}", hasher.digest())
}

/// The entries for one device, compiler and release.
pub struct Database {
    folder: Option<PathBuf>,
}

impl Database {
    pub fn open(device: &impl Machine, compiler: &str) -> Self {
        let (name, multiprocessors) = (device.name(), device.multiprocessors());
        let identity = format!("{} {name} {multiprocessors} {compiler}", env!("CARGO_PKG_VERSION"));
        let name = format!("{}-{:016x}", device.architecture(), xxh3_64(identity.as_bytes()));
        Self { folder: cache_folder().map(|folder| folder.join("tuning").join(name)) }
    }

    fn path(&self, key: &str, thoroughness: Thoroughness) -> Option<PathBuf> {
        Some(self.folder.as_ref()?.join(format!("{key}-{thoroughness:?}.json").to_lowercase()))
    }

    /// A problem's entries that are at least this thorough, the most thorough first. A missing or
    /// damaged file holds none.
    pub fn entries(&self, key: &str, least: Thoroughness) -> impl Iterator<Item = Entry> {
        let levels = [Thoroughness::Exhaustive, Thoroughness::Quick].into_iter();
        let read =
            move |level| serde_json::from_slice(&fs::read(self.path(key, level)?).ok()?).ok();
        levels.filter(move |&level| level >= least).filter_map(read)
    }

    /// Keeps a contest's winner, if it is worth that.
    pub fn record<D>(&self, contest: &Contest<D>) {
        let winner = &contest.choices[0];
        if let Some(worth) = contest.worth {
            let entry = Entry { solution: winner.name.clone(), kernels: version(&winner.solution) };
            self.insert(&contest.key, worth, &entry);
        }
    }

    /// A failure costs only a later timing.
    fn insert(&self, key: &str, thoroughness: Thoroughness, entry: &Entry) {
        let (Some(folder), Some(path)) = (&self.folder, self.path(key, thoroughness)) else {
            return;
        };
        let saved = fs::create_dir_all(folder)
            .map_err(|cause| Error::io(folder, cause))
            .and_then(|()| file::replace(&path, |out| Ok(serde_json::to_writer(out, entry)?)));
        if let Err(error) = saved {
            tracing::debug!("a tuning result is not kept: {error}");
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};
    use std::{env, thread};

    use super::*;

    const WRITER: &str = "HIPWRIGHT_TEST_WRITER";
    const ENTRIES: usize = 30;

    /// The test starts itself eight times. Each writer goes on until it is killed, and says so once
    /// it has finished its first entries.
    #[test]
    fn writers_that_race_and_are_killed_lose_nothing_that_was_finished() {
        if let Some(folder) = env::var_os(WRITER) {
            let (database, id) = (Database { folder: Some(folder.into()) }, std::process::id());
            for turn in 0.. {
                for key in [format!("{id}-{}", turn % ENTRIES), "shared".into()] {
                    let entry = Entry { solution: key.clone(), kernels: "0".repeat(100_000) };
                    database.insert(&key, Thoroughness::Quick, &entry);
                }
                if turn >= ENTRIES {
                    println!("finished");
                }
            }
        }
        let folder = tempfile::tempdir().unwrap();
        let start = |_| {
            let mut command = Command::new(env::current_exe().unwrap());
            command.args(["--exact", "--nocapture", thread::current().name().unwrap()]);
            command.env(WRITER, folder.path()).stdout(Stdio::piped()).spawn().unwrap()
        };
        let mut keys = vec!["shared".to_owned()];
        for mut writer in Vec::from_iter((0..8).map(start)) {
            let mut lines = BufReader::new(writer.stdout.as_mut().unwrap()).lines();
            assert!(lines.any(|line| line.unwrap().ends_with("finished")));
            writer.kill().unwrap();
            writer.wait().unwrap();
            keys.extend((0..ENTRIES).map(|number| format!("{}-{number}", writer.id())));
        }
        let database = Database { folder: Some(folder.path().into()) };
        for key in keys {
            assert_eq!(database.entries(&key, Thoroughness::Quick).next().unwrap().solution, key);
        }
    }
}
