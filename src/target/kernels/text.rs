//! The names and layout of generated source.

use std::fs;
use std::path::Path;

use xxhash_rust::xxh3::xxh3_64;

use super::Kernel;
use crate::target::CompileOptions;
use crate::{DType, Error, Result, file};

/// The type of an element in memory.
pub fn stored_type(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool => "bool",
        DType::I8 => "i8",
        DType::I16 => "i16",
        DType::I32 => "i32",
        DType::I64 => "i64",
        DType::U8 => "u8",
        DType::U16 => "u16",
        DType::U32 => "u32",
        DType::U64 => "u64",
        DType::F8 => "f8",
        DType::F16 => "f16",
        DType::BF16 => "bf16",
        DType::F32 => "f32",
        DType::F64 => "f64",
    }
}

/// What listings, messages and dumps call a kernel.
pub fn file_stem(kernel: &Kernel) -> String {
    format!(
        "{}_{:012x}",
        kernel.entry.trim_end_matches("_kernel"),
        xxh3_64(kernel.source.as_bytes()) >> 16
    )
}

/// Writes a file of a kernel's into the folder that the options name, if they do.
pub fn dump_file(
    options: &CompileOptions,
    kernel: &Kernel,
    extension: &str,
    contents: &[u8],
) -> Result<()> {
    let Some(folder) = &options.dump_kernels else { return Ok(()) };
    fs::create_dir_all(folder).map_err(|cause| Error::io(folder, cause))?;
    let name = Path::new(&file_stem(kernel)).with_extension(extension);
    file::replace(&folder.join(name), |out| out.write_all(contents))
}

/// Indents lines by the braces around them.
pub fn indent(text: &str) -> String {
    let (mut indented, mut depth) = (String::new(), 0usize);
    for line in text.lines().map(str::trim).filter(|line| !line.is_empty()) {
        depth -= usize::from(line.starts_with('}'));
        indented += &format!("{:1$}{line}\n", "", 2 * depth);
        depth += usize::from(line.ends_with('{'));
    }
    indented + "\n"
}
