//! The tuning database, under damage and changes of device.

use std::fs;
use std::path::Path;

use super::table;
use crate::command::Invocation;
use crate::emulator;
use crate::support::files;

fn gemm(cache: &Path) -> Invocation {
    let words = "gemm --gpu -p 32,32,1,32 --arithmetic-unit MFMA --type Half -i 1 -j 0 -v 1 --exhaustive-tune";
    let command = emulator::hipwright("gfx1100", words);
    command.env("HIPWRIGHT_CACHE_DIR", cache)
}

fn chooser(command: Invocation) -> String {
    table(&command.stdout()).remove(0)["chosen-by"].clone()
}

#[test]
fn damaged_entries_are_rebuilt_and_other_devices_have_their_own() {
    if !emulator::is_available() {
        return;
    }
    let cache = tempfile::tempdir().unwrap();
    let run = || gemm(cache.path());
    assert_eq!([chooser(run()), chooser(run())], ["autotuner", "tuning database"]);
    let mut entries = files(&cache.path().join("tuning"));
    entries.retain(|path| fs::read_to_string(path).unwrap().contains("solution"));
    let [entry] = &entries[..] else { panic!("{entries:?}") };
    let sound = fs::read_to_string(entry).unwrap();
    let other_version = sound.replace("\"kernels\":\"", "\"kernels\":\"0");
    for damaged in [&sound[..sound.len() / 2], &other_version, &sound.replace("wmma ", "wmma 1")] {
        fs::write(entry, damaged).unwrap();
        assert_eq!(chooser(run()), "autotuner", "{damaged}");
    }
    assert_eq!(chooser(run().env("HIPWRIGHT_EMULATOR_MULTIPROCESSORS", "4")), "autotuner");

    for kernel in files(&cache.path().join("kernels")) {
        let mut bytes = fs::read(&kernel).unwrap();
        let middle = bytes.len() / 2;
        bytes[middle..].fill(0xcc);
        fs::write(kernel, bytes).unwrap();
    }
    let row = table(&run().stdout()).remove(0);
    assert_eq!([&row["validation"], &row["chosen-by"]], ["PASSED", "tuning database"]);
}
