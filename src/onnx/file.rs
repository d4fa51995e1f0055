//! Reads protobuf files, and says what a file is when it is not one.

use bytes::Bytes;
use prost::Message;

use super::proto::ModelProto;
pub(super) use crate::file::read;
use crate::{Error, Result};

pub fn decode_model(bytes: Bytes) -> Result<ModelProto> {
    let cause = match ModelProto::decode(bytes.clone()) {
        Ok(model) if model.graph.is_some() => return Ok(model),
        Ok(_) => "it holds no graph".to_string(),
        Err(cause) => cause.to_string(),
    };
    if let Some((what, help)) = other_format(&bytes) {
        return Err(Error::invalid_model(format!("this is {what}, not an ONNX model")).help(help));
    }
    Err(if cause.contains("recursion limit") {
        super::limits::too_deep()
    } else if cause.contains("buffer underflow") && bytes.starts_with(&[0x08]) {
        Error::invalid_model(format!("the model is cut off after {} bytes", bytes.len()))
            .help("download or export it again")
    } else {
        Error::invalid_model(format!("this is not a valid ONNX model: {cause}"))
    })
}

/// What the bytes are instead of a model, and what to do about it.
fn other_format(bytes: &[u8]) -> Option<(&'static str, &'static str)> {
    const EXPORT: &str = "export the model to ONNX first, for example with `torch.onnx.export`";
    const DOWNLOAD: &str = "download the model again, from a link to the file itself";
    let after = |skipped: usize| bytes.get(skipped..).unwrap_or_default();
    Some(match bytes.trim_ascii_start() {
        [] => ("an empty file", "download or export the model again"),
        text if text.starts_with(b"version https://git-lfs") => {
            ("a Git LFS pointer", "fetch the real file with `git lfs pull`")
        }
        text if text.windows(16).take(4096).any(|key| key == b"migraphx_version") => {
            ("a program that MIGraphX saved", "use the ONNX file that it was compiled from")
        }
        [b'<', ..] => ("a web page (HTML or XML)", DOWNLOAD),
        [b'P', b'K', 3, 4, ..] => ("a zip archive, such as a PyTorch checkpoint", EXPORT),
        [0x80, 2..=5, ..] => ("a Python pickle, such as a PyTorch checkpoint", EXPORT),
        [0x89, b'H', b'D', b'F', ..] => ("an HDF5 file, such as a Keras checkpoint", EXPORT),
        [b'G', b'G', b'U', b'F', ..] => ("a GGUF file", EXPORT),
        [0x1f, 0x8b, ..] => ("a gzip archive", "unpack it first"),
        _ if after(4).starts_with(b"\0\0\0\0{") => ("a safetensors checkpoint", EXPORT),
        _ if after(4).starts_with(b"TFL3") => ("a TensorFlow Lite model", EXPORT),
        _ if after(4).starts_with(b"ORTM") => {
            ("in ONNX Runtime's own format", "use the .onnx file that it was made from")
        }
        [b'{', ..] => ("JSON text", DOWNLOAD),
        _ => return None,
    })
}
