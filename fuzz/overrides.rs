//! Any text is read as an override file or refused, and what is written from it reads the same.
#![no_main]

use hipwright::gemm::{Overrides, Problem};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(read) = Overrides::parse("given", text) else { return };
    for row in read.rows() {
        let _ = Problem::from(row.key).check();
    }
    let mut written = Vec::new();
    read.write_csv(&mut written).unwrap();
    let again = Overrides::parse("written", str::from_utf8(&written).unwrap()).unwrap();
    let keys = |all: &Overrides| Vec::from_iter(all.rows().iter().map(|row| row.key));
    assert_eq!(keys(&again), keys(&read));
});
