//! Any bytes are imported or refused: no panic, no internal error, and no great time or memory.
#![no_main]

use hipwright::{ErrorKind, onnx};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Err(error) = onnx::parse(bytes.to_vec(), &Default::default()) {
        assert_ne!(error.kind(), ErrorKind::Internal, "{error}");
    }
});
