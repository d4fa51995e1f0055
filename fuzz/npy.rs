//! Any bytes are read as an array or refused, and no array is larger than its file.
#![no_main]

use hipwright::tensor::npy;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(tensor) = npy::parse(bytes) {
        assert!(tensor.len() * tensor.dtype().size() < bytes.len());
    }
});
