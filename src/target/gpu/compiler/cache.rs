//! Code objects on disk. An entry that fails its checksum is a miss.

use xxhash_rust::xxh3::xxh3_64;

use super::CodeObject;
use crate::cache::Store;

/// An entry is a checksum of the rest, the log's length, the log and the image.
pub(super) struct Cache(pub Store);

/// It covers the source too, so that another kernel's entry cannot pass for this one's.
fn checksum(source: &str, body: &[u8]) -> [u8; 8] {
    (xxh3_64(body) ^ xxh3_64(source.as_bytes())).to_le_bytes()
}

impl Cache {
    pub(super) fn read(&self, source: &str) -> Option<CodeObject> {
        let entry = self.0.get(source)?;
        let (stated, body) = entry.split_first_chunk()?;
        if *stated != checksum(source, body) {
            return None;
        }
        let (log_bytes, rest) = body.split_first_chunk()?;
        let (log, image) = rest.split_at_checked(u64::from_le_bytes(*log_bytes) as usize)?;
        Some(CodeObject { image: image.to_vec(), log: String::from_utf8_lossy(log).into_owned() })
    }

    pub(super) fn write(&self, source: &str, code: &CodeObject) {
        let log_bytes = (code.log.len() as u64).to_le_bytes();
        let body = [&log_bytes, code.log.as_bytes(), &code.image].concat();
        self.0.insert(source, &[&checksum(source, &body)[..], &body].concat());
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use tempfile::TempDir;

    use super::*;

    fn code() -> CodeObject {
        CodeObject { image: vec![1, 2, 3], log: "12 registers".into() }
    }

    fn cache(folder: &TempDir, compiler: &str) -> Cache {
        Cache(Store::new(Some(folder.path().into()), u64::MAX, compiler))
    }

    #[test]
    fn an_entry_is_found_by_its_source_and_compiler_only() {
        let folder = tempfile::tempdir().unwrap();
        cache(&folder, "13.0").write("a", &code());
        assert_eq!(cache(&folder, "13.0").read("a"), Some(code()));
        assert_eq!(cache(&folder, "13.0").read("b"), None);
        assert_eq!(cache(&folder, "13.1").read("a"), None);
    }

    #[test]
    fn damage_anywhere_or_another_kernel_s_entry_is_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        let cache = cache(&folder, "");
        cache.write("a", &code());
        let (path, entry) = (cache.0.path("a").unwrap(), cache.0.get("a").unwrap());
        for at in 0..entry.len() {
            let mut flipped = entry.clone();
            flipped[at] ^= 1;
            for damaged in [&flipped, &entry[..at]] {
                fs::write(&path, damaged).unwrap();
                assert_eq!(cache.read("a"), None);
            }
        }
        cache.0.insert("b", &entry);
        assert_eq!(cache.read("b"), None);
    }
}
