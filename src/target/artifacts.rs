//! What a compile made that is worth keeping with the program: kernel choices and code objects.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use xxhash_rust::xxh3::Xxh3;

/// A store that a target looks in before doing costly work, and adds to after. Clones share it.
///
/// It is only a cache. A key names everything that decides the value, so an entry made for another
/// device or by another release is never found.
#[derive(Clone, Default)]
pub struct Artifacts(Arc<Mutex<BTreeMap<u128, Vec<u8>>>>);

impl Artifacts {
    pub(crate) fn get(&self, key: &[&str]) -> Option<Vec<u8>> {
        self.entries().get(&hash(key)).cloned()
    }

    pub(crate) fn insert(&self, key: &[&str], value: Vec<u8>) {
        self.entries().insert(hash(key), value);
    }

    /// The values, by the hashes of their keys.
    pub(crate) fn entries(&self) -> MutexGuard<'_, BTreeMap<u128, Vec<u8>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn hash(key: &[&str]) -> u128 {
    let mut hasher = Xxh3::new();
    for part in [env!("CARGO_PKG_VERSION")].iter().chain(key) {
        hasher.update(&part.len().to_le_bytes());
        hasher.update(part.as_bytes());
    }
    hasher.digest128()
}
