//! Looks into a code object before a driver does.
//!
//! HIP and CUDA take no length, and would read past the end of a file that is cut short. They also
//! refuse another architecture's code without naming it.

use object::Endianness;
use object::elf::{EM_AMDGPU, EM_CUDA, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader};

use super::Architecture;
use crate::{Error, Result};

/// Starts what `hipcc --genco` writes: code for several architectures.
const BUNDLE: &[u8] = b"__CLANG_OFFLOAD_BUNDLE__";
const FAT_BINARY: &[u8] = &0xba55_ed50_u32.to_le_bytes();
const AMD_TRIPLE: &[u8] = b"amdgcn-amd-amdhsa-";

/// Refuses an image that is damaged, or that is for GPUs other than `device`. What it cannot tell,
/// as for PTX and compressed bundles, is left to the driver.
pub(crate) fn check(image: &[u8], device: Option<Architecture>, device_name: &str) -> Result<()> {
    if image.is_empty() {
        return Err(Error::invalid_input("the code object is empty"));
    }
    let targets = targets(image)
        .ok_or_else(|| Error::invalid_input("the code object is damaged or cut short"))?;
    let runs = |target: &String| match (target.parse(), device) {
        (Ok(Architecture::Sm(built)), Some(Architecture::Sm(own))) => {
            built / 10 == own / 10 && built <= own
        }
        (Ok(built), own) => Some(built) == own,
        (Err(_), Some(Architecture::Gfx(_))) => target.ends_with("-generic"),
        (Err(_), own) => own.is_none(),
    };
    if targets.is_empty() || targets.iter().any(runs) {
        return Ok(());
    }
    let own = device.map_or_else(|| device_name.into(), |it| it.to_string());
    Err(Error::unsupported(format!(
        "the code object is for {}, and the device is {own}",
        targets.join(" and ")
    ))
    .help(format!("compile it for {own}")))
}

/// The processors that an image names. Nothing if it is damaged.
fn targets(image: &[u8]) -> Option<Vec<String>> {
    if image.starts_with(b"\x7fELF\x02") {
        return elf_target(image).map(Vec::from_iter);
    }
    if let Some(entries) = image.strip_prefix(BUNDLE) {
        return bundled_targets(image, entries);
    }
    if image.starts_with(FAT_BINARY) {
        let header = u16::from_le_bytes(*image.get(6..)?.first_chunk()?);
        image.get(usize::from(header)..)?.get(..take_size(&mut image.get(8..)?)?)?;
    }
    (image.len() > 4 && !BUNDLE.starts_with(image)).then(Vec::new)
}

fn elf_target(image: &[u8]) -> Option<Option<String>> {
    let header = FileHeader64::<Endianness>::parse(image).ok()?;
    let endian = header.endian().ok()?;
    // The table of sections, or else of segments, comes last in the file.
    header.section_headers(endian, image).ok()?;
    let segments = header.program_headers(endian, image).ok()?;
    let is_whole = segments.iter().all(|segment| segment.data(endian, image).is_ok());
    is_whole.then(|| match header.e_machine(endian) {
        EM_AMDGPU => amd_processor(image),
        EM_CUDA => {
            // CUDA 13 moved the architecture up a byte.
            let shift = if header.e_ident.abi_version >= 8 { 8 } else { 0 };
            Some(Architecture::Sm((header.e_flags(endian).0 >> shift & 0xff) as u16).to_string())
        }
        _ => Some("a CPU".into()),
    })
}

/// A bundle has a count, and for each entry its start, its length and its name.
fn bundled_targets(image: &[u8], mut entries: &[u8]) -> Option<Vec<String>> {
    let mut targets = Vec::new();
    for _ in 0..take_size(&mut entries)? {
        let [start, length, name_length] = [(); 3].map(|()| take_size(&mut entries));
        image.get(start?..)?.get(..length?)?;
        targets.extend(amd_processor(entries.split_off(..name_length?)?));
    }
    Some(targets)
}

fn take_size(bytes: &mut &[u8]) -> Option<usize> {
    u64::from_le_bytes(*bytes.split_off(..8)?.first_chunk()?).try_into().ok()
}

/// The processor in the first name such as `amdgcn-amd-amdhsa--gfx90a:xnack-`.
fn amd_processor(bytes: &[u8]) -> Option<String> {
    let start = bytes.windows(AMD_TRIPLE.len()).position(|it| it == AMD_TRIPLE)? + AMD_TRIPLE.len();
    let name = bytes[start..].iter().skip_while(|&&byte| byte == b'-');
    let name = name.take_while(|&&byte| byte.is_ascii_alphanumeric() || byte == b'-');
    Some(name.map(|&byte| char::from(byte)).collect::<String>()).filter(|it| it.starts_with("gfx"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bundle_must_be_whole_and_hold_the_device_s_code() {
        let mut bundle = [BUNDLE, &3_u64.to_le_bytes()].concat();
        for name in [
            "host-x86_64-unknown-linux-gnu-",
            "hipv4-amdgcn-amd-amdhsa--gfx90a:xnack-",
            "hip-amdgcn-amd-amdhsa-gfx1100",
        ] {
            bundle.extend([300, 20, name.len() as u64].map(u64::to_le_bytes).concat());
            bundle.extend(name.bytes());
        }
        bundle.resize(320, 0);
        let on = |image: &[u8], device: &str| {
            check(image, device.parse().ok(), device).map_err(|it| it.message().to_owned())
        };
        assert_eq!([on(&bundle, "gfx90a"), on(&bundle, "gfx1100")], [Ok(()), Ok(())]);
        assert_eq!(
            on(&bundle, "gfx942").unwrap_err(),
            "the code object is for gfx90a and gfx1100, and the device is gfx942"
        );
        assert!((0..bundle.len()).all(|length| on(&bundle[..length], "gfx90a").is_err()));
    }
}
