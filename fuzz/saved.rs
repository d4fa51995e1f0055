//! A saved program with any contents, and a checksum that fits them, compiles or is refused.
#![no_main]

use hipwright::onnx::Bytes;
use hipwright::saved::SavedProgram;
use hipwright::target::Target;
use hipwright::{ErrorKind, Result};
use xxhash_rust::xxh3::xxh3_64;

fn load(file: Bytes) -> Result<()> {
    let Some(saved) = SavedProgram::within(&file.into())? else { return Ok(()) };
    SavedProgram { target: Some(Target::Cpu), ..saved }.compile().map(drop)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let body = &bytes[..bytes.len().saturating_sub(8)];
    let checksum = xxh3_64(&xxh3_64(body).to_le_bytes());
    if let Err(error) = load([body, &checksum.to_le_bytes()].concat().into()) {
        assert_ne!(error.kind(), ErrorKind::Internal, "{error}");
    }
});
