//! The outer layer of a saved program: a versioned, checksummed list of byte strings.

use std::io::{self, Write};

use bytes::{Buf, Bytes};
use rayon::prelude::*;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::{Error, Result, fork};

/// As in PNG, a transfer that rewrites line ends or clears high bits breaks it.
pub const MAGIC: &[u8; 8] = b"\x89HWP\r\n\x1a\n";
const VERSION: u64 = 1;
/// The checksum is a hash of the hashes of such pieces, so that all cores can share the check.
const PIECE_BYTES: usize = 4 << 20;

fn checksum(body: &[u8]) -> [u8; 8] {
    fork::revive_thread_pool();
    combined(&body.par_chunks(PIECE_BYTES).map(xxh3_64).collect::<Vec<_>>())
}

fn combined(hashes: &[u64]) -> [u8; 8] {
    xxh3_64(&Vec::from_iter(hashes.iter().flat_map(|hash| hash.to_le_bytes()))).to_le_bytes()
}

pub fn write(out: &mut dyn Write, sections: &[&[u8]]) -> io::Result<()> {
    let (mut pieces, mut written) = (Vec::new(), 0);
    let mut put = |bytes: &[u8]| {
        let (first, rest) = bytes.split_at(bytes.len().min(PIECE_BYTES - written % PIECE_BYTES));
        for part in [first].into_iter().chain(rest.chunks(PIECE_BYTES)) {
            pieces.resize_with((written + part.len()).div_ceil(PIECE_BYTES), Xxh3::new);
            pieces.last_mut().into_iter().for_each(|piece| piece.update(part));
            written += part.len();
        }
        out.write_all(bytes)
    };
    put(MAGIC)?;
    put(&VERSION.to_le_bytes())?;
    for section in sections {
        put(&(section.len() as u64).to_le_bytes())?;
        put(section)?;
    }
    out.write_all(&combined(&Vec::from_iter(pieces.iter().map(Xxh3::digest))))
}

/// The sections, which share the memory of `bytes`.
pub fn read(mut bytes: Bytes) -> Result<Vec<Bytes>> {
    let (body, stated) = bytes.split_last_chunk().ok_or_else(damaged)?;
    if body.len() < MAGIC.len() || checksum(body) != *stated {
        return Err(damaged());
    }
    bytes = bytes.slice(MAGIC.len()..body.len());
    let version = bytes.try_get_u64_le().map_err(|_| damaged())?;
    if version != VERSION {
        let message = format!("the file has format {version}, and this release reads {VERSION}");
        return Err(Error::unsupported(message).help("use a later release of hipwright"));
    }
    let mut sections = Vec::new();
    while !bytes.is_empty() {
        let length = bytes.try_get_u64_le().ok().filter(|&length| length <= bytes.len() as u64);
        sections.push(bytes.split_to(length.ok_or_else(damaged)? as usize));
    }
    Ok(sections)
}

pub fn damaged() -> Error {
    Error::invalid_model("the saved program is damaged or cut off")
        .help("copy it again, or make it again with `hipwright compile MODEL.onnx -o FILE`")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file() -> Vec<u8> {
        let mut file = Vec::new();
        write(&mut file, &[b"first", b"", b"third"]).unwrap();
        file
    }

    #[test]
    fn damage_anywhere_is_refused() {
        let file = file();
        assert_eq!(read(file.clone().into()).unwrap(), [&b"first"[..], b"", b"third"]);
        for at in 0..file.len() {
            let mut flipped = file.clone();
            flipped[at] ^= 4;
            assert!(read(flipped.into()).is_err() && read(file[..at].to_vec().into()).is_err());
        }
    }

    #[test]
    fn sections_may_end_anywhere_in_a_piece() {
        for length in [PIECE_BYTES - 32, PIECE_BYTES - 24, 2 * PIECE_BYTES + 1] {
            let (mut file, section) = (Vec::new(), vec![7; length]);
            write(&mut file, &[&section, b""]).unwrap();
            assert!(read(file.into()).unwrap() == [&section[..], b""]);
        }
    }

    #[test]
    fn a_later_format_is_named() {
        let mut file = file();
        file[MAGIC.len()] = 2;
        let (body, stated) = file.split_last_chunk_mut().unwrap();
        *stated = checksum(body);
        assert!(read(file.into()).unwrap_err().to_string().contains("format 2"));
    }
}
