//! NumPy's `.npy` files.

use std::fs;
use std::path::Path;

use ndarray::{ArrayViewD, IxDyn, ShapeBuilder};
use npyz::{NpyHeader, Order, WriteOptions, WriterBuilder};

use super::{DType, Tensor};
use crate::{Error, Result, file};

/// NumPy's type codes, without the byte order. It has none for bf16.
const CODES: [(DType, &str); 12] = [
    (DType::Bool, "b1"),
    (DType::I8, "i1"),
    (DType::I16, "i2"),
    (DType::I32, "i4"),
    (DType::I64, "i8"),
    (DType::U8, "u1"),
    (DType::U16, "u2"),
    (DType::U32, "u4"),
    (DType::U64, "u8"),
    (DType::F16, "f2"),
    (DType::F32, "f4"),
    (DType::F64, "f8"),
];

/// Reads an array of numbers or booleans, in either byte order and either axis order.
pub fn read(path: &Path) -> Result<Tensor> {
    let bytes = fs::read(path).map_err(|cause| Error::io(path, cause))?;
    parse(&bytes).map_err(|error| error.at(path.display()))
}

/// As [`read`], of a file's bytes.
pub fn parse(mut bytes: &[u8]) -> Result<Tensor> {
    check_header(bytes)?;
    let header = NpyHeader::from_reader(&mut bytes)
        .map_err(|cause| Error::invalid_input(format!("not a valid .npy file: {cause}")))?;
    let description = header.dtype().descr();
    let (byte_order, code) = description.trim_matches('\'').split_at_checked(1).unwrap_or_default();
    let Some(&(dtype, _)) = CODES.iter().find(|(_, known)| *known == code) else {
        return Err(Error::unsupported(format!("arrays of type {description} cannot be read"))
            .help("convert the array to a real, integer or boolean type with `astype`"));
    };
    let shape: Vec<_> = header.shape().iter().map(|&size| size as usize).collect();
    let mut tensor = Tensor::from_bytes(dtype, &shape, bytes)?;
    if header.order() == Order::Fortran && !tensor.is_empty() {
        // An element's bytes are one more axis, so that one path serves every type.
        let axes: Vec<_> = [dtype.size()].iter().chain(&shape).copied().collect();
        let stored = ArrayViewD::from_shape(IxDyn(&axes).f(), bytes)
            .map_err(|cause| Error::invalid_input(cause.to_string()))?;
        let bytes_last: Vec<_> = (1..axes.len()).chain([0]).collect();
        let ordered = stored.permuted_axes(bytes_last);
        tensor.bytes_mut().iter_mut().zip(ordered).for_each(|(to, from)| *to = *from);
    }
    if byte_order == ">" {
        tensor.bytes_mut().chunks_exact_mut(dtype.size()).for_each(<[u8]>::reverse);
    }
    if dtype == DType::Bool {
        tensor.bytes_mut().iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
    }
    Ok(tensor)
}

/// The parser allocates whatever length is stated, and takes exponential time on nested brackets.
fn check_header(bytes: &[u8]) -> Result<()> {
    /// NumPy's own limit.
    const MOST_BYTES: usize = 10_000;
    let (length, rest) = match bytes.strip_prefix(b"\x93NUMPY") {
        Some([1, _, a, b, rest @ ..]) => (u32::from_le_bytes([*a, *b, 0, 0]) as usize, rest),
        Some([_, _, a, b, c, d, rest @ ..]) => {
            (u32::from_le_bytes([*a, *b, *c, *d]) as usize, rest)
        }
        _ => return Ok(()),
    };
    if length > MOST_BYTES {
        let message = format!("its header has {length} bytes, and the limit is {MOST_BYTES}");
        return Err(Error::invalid_input(message));
    }
    // A plain array has one dictionary, with one tuple.
    match rest.iter().take(length).filter(|byte| b"{[(".contains(byte)).count() {
        ..=2 => Ok(()),
        _ => Err(Error::unsupported("arrays of records cannot be read")
            .help("save one field, as a plain array")),
    }
}

/// Writes a tensor. bf16, which NumPy lacks, is widened to f32 without loss.
pub fn write(path: &Path, tensor: &Tensor) -> Result<()> {
    let Some((_, code)) = CODES.iter().find(|(dtype, _)| *dtype == tensor.dtype()) else {
        let wide = Tensor::from_fn(tensor.shape(), |at| tensor.get(at).to_f64() as f32)?;
        return write(path, &wide);
    };
    let byte_order = if tensor.dtype().size() == 1 { '|' } else { '<' };
    let shape: Vec<_> = tensor.shape().iter().map(|&size| size as u64).collect();
    file::replace(path, |out| {
        let dtype = npyz::DType::parse(&format!("'{byte_order}{code}'"))?;
        let header = WriteOptions::new_header_only().dtype(dtype).shape(&shape);
        header.writer(out).write_header_only()?.write_all(tensor.bytes())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file_with(header: &str, data: &[u8]) -> Vec<u8> {
        [&b"\x93NUMPY\x01\x00"[..], &(header.len() as u16).to_le_bytes(), header.as_bytes(), data]
            .concat()
    }

    #[test]
    fn every_type_survives_a_round_trip() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("array.npy");
        for (dtype, _) in CODES {
            for shape in [&[][..], &[3], &[2, 0], &[2, 3]] {
                let mut tensor = Tensor::zeros(dtype, shape).unwrap();
                tensor.bytes_mut().iter_mut().step_by(3).for_each(|byte| *byte = 1);
                write(&path, &tensor).unwrap();
                assert_eq!(read(&path).unwrap(), tensor);
            }
        }
    }

    #[test]
    fn big_endian_columns_become_little_endian_rows() {
        let header = "{'descr': '>i2', 'fortran_order': True, 'shape': (2, 3), }\n";
        let tensor = parse(&file_with(header, &[0, 1, 0, 4, 0, 2, 0, 5, 0, 3, 0, 6])).unwrap();
        assert_eq!(tensor, Tensor::from_slice(&[2, 3], &[1i16, 2, 3, 4, 5, 6]).unwrap());
    }

    #[test]
    fn a_nested_or_vast_header_is_refused_before_it_is_parsed() {
        let nested = format!("{{'descr': {}", "[".repeat(60));
        assert!(parse(&file_with(&nested, &[])).unwrap_err().to_string().contains("records"));
        let vast = parse(b"\x93NUMPY\x02\x00\xff\xff\xff\xff{}").unwrap_err();
        assert!(vast.to_string().contains("the limit is 10000"));
    }

    #[test]
    fn short_data_and_other_types_are_refused() {
        let refusal = |code: &str| {
            let header = format!("{{'descr': '{code}', 'fortran_order': False, 'shape': (9,)}}\n");
            parse(&file_with(&header, &[0; 8])).unwrap_err().to_string()
        };
        assert!(refusal("<f4").contains("8 bytes of data do not fill"));
        assert!(refusal("<c8").contains("cannot be read"));
        assert!(refusal("|O").contains("cannot be read"));
    }
}
