//! The winners of past timings and the kernels that have passed their check, in the cache folder.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::Contest;
use crate::cache::Store;
use crate::target::kernels::{Machine, Solution};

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
pub struct Database(Store);

impl Database {
    pub fn open(device: &impl Machine, compiler: &str) -> Self {
        let (name, multiprocessors) = (device.name(), device.multiprocessors());
        let (release, architecture) = (env!("CARGO_PKG_VERSION"), device.architecture());
        Self(Store::timings(&format!(
            "{release} {architecture} {name} {multiprocessors} {compiler}"
        )))
    }

    /// A problem's entries that are at least this thorough, the most thorough first. A missing or
    /// damaged file holds none.
    pub fn entries(&self, key: &str, least: Thoroughness) -> impl Iterator<Item = Entry> {
        let levels = [Thoroughness::Exhaustive, Thoroughness::Quick].into_iter();
        let read = move |level| serde_json::from_slice(&self.0.get(&at(key, level))?).ok();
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

    /// Whether the kernels that `key` names have agreed with plain ones on this device.
    pub fn has_passed(&self, key: &str) -> bool {
        self.0.get(key).is_some_and(|value| value == key.as_bytes())
    }

    pub fn record_pass(&self, key: &str) {
        self.0.insert(key, key.as_bytes());
    }

    fn insert(&self, key: &str, thoroughness: Thoroughness, entry: &Entry) {
        let text = serde_json::to_vec(entry).expect("an entry is two strings");
        self.0.insert(&at(key, thoroughness), &text);
    }
}

fn at(key: &str, thoroughness: Thoroughness) -> String {
    format!("{key} {thoroughness:?}")
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};
    use std::{env, thread};

    use super::*;

    const WRITER: &str = "HIPWRIGHT_TEST_WRITER";
    const ENTRIES: usize = 30;

    fn in_folder(folder: &std::path::Path) -> Database {
        Database(Store::new(Some(folder.into()), u64::MAX, ""))
    }

    /// The test starts itself eight times. Each writer goes on until it is killed, and says so once
    /// it has finished its first entries.
    #[test]
    fn writers_that_race_and_are_killed_lose_nothing_that_was_finished() {
        if let Some(folder) = env::var_os(WRITER) {
            let (database, id) = (in_folder(folder.as_ref()), std::process::id());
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
        let database = in_folder(folder.path());
        for key in keys {
            assert_eq!(database.entries(&key, Thoroughness::Quick).next().unwrap().solution, key);
        }
    }
}
