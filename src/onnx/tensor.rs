//! Converts between `TensorProto` and tensors.

use std::path::Path;

use bytes::Bytes;
use prost::Message;

use super::element::ElementType;
use super::external::DataFiles;
use super::proto::{SparseTensorProto, TensorProto};
use crate::{DType, Error, Result, Tensor};

/// Reads a `.pb` file that holds one `TensorProto`.
pub fn read_tensor(path: &Path) -> Result<Tensor> {
    let proto = TensorProto::decode(super::file::read(path)?);
    let proto = proto.map_err(|cause| Error::invalid_input(format!("not a TensorProto: {cause}")));
    let data = DataFiles::beside(path);
    proto.and_then(|proto| decode(&proto, Some(&data))).map_err(|error| error.at(path.display()))
}

/// Replaces the file at `path` with one `TensorProto`.
pub fn write_tensor(path: &Path, name: &str, tensor: &Tensor) -> Result<()> {
    let bytes = encode(name, tensor).encode_to_vec();
    crate::file::replace(path, |file| file.write_all(&bytes))
}

pub(super) fn encode(name: &str, tensor: &Tensor) -> TensorProto {
    let element = ElementType::new(tensor.dtype(), tensor.narrow());
    let raw = match element.bits() {
        bits @ ..8 => pack(tensor.bytes(), bits).into(),
        _ => Bytes::copy_from_slice(tensor.bytes()),
    };
    TensorProto {
        dims: tensor.shape().iter().map(|&size| size as i64).collect(),
        data_type: element.code(),
        name: name.into(),
        raw_data: Some(raw),
        ..TensorProto::default()
    }
}

pub(super) fn decode(proto: &TensorProto, data: Option<&DataFiles>) -> Result<Tensor> {
    let element = ElementType::from_code(proto.data_type)?;
    let (shape, bits) = (extents(&proto.dims)?, element.bits());
    let total = shape.iter().try_fold(bits, |total, &size| total.checked_mul(size));
    let length = total.map_or(usize::MAX, |total| total.div_ceil(8));
    let mismatch = |found: usize| {
        Error::invalid_model(format!(
            "the data has {found} bytes, but the shape {shape:?} needs {length}"
        ))
    };
    let mut tensor;
    if proto.data_location == 1 {
        let data = data.ok_or_else(|| {
            Error::unsupported("external data cannot be found for a model in memory")
                .help("load the model from its file")
        })?;
        tensor = data.read(&proto.external_data, (element.storage(), &shape), length)?;
    } else {
        let bytes = proto.raw_data.clone().filter(|raw| !raw.is_empty());
        let bytes = bytes.unwrap_or_else(|| typed_bytes(proto, element).into());
        if bytes.len() != length {
            return Err(mismatch(bytes.len()));
        }
        tensor = Tensor::for_weights(element.storage(), &shape)?;
        crate::file::copy_once(&bytes, &mut tensor.bytes_mut()[..length]);
    }
    if bits < 8 {
        unpack(tensor.bytes_mut(), bits, element.storage() == DType::I8);
    } else if element.storage() == DType::Bool {
        tensor.bytes_mut().iter_mut().for_each(|byte| *byte = (*byte).min(1));
    }
    Ok(tensor.with_narrow(element.narrow()))
}

pub(super) fn decode_sparse(proto: &SparseTensorProto, data: Option<&DataFiles>) -> Result<Tensor> {
    let (values, indices) = (decode(&proto.values, data)?, decode(&proto.indices, data)?);
    let shape = extents(&proto.dims)?;
    let mut dense = Tensor::zeros(values.dtype(), &shape)?;
    // Each index is either one position in the flattened tensor or a row of coordinates.
    let limits = if indices.shape().len() == 1 { vec![dense.len()] } else { shape };
    let misfit = || Error::invalid_model("the sparse indices do not fit the shape");
    if limits.is_empty() || indices.len() != values.len() * limits.len() {
        return Err(misfit());
    }
    for (index, value) in indices.as_slice::<i64>()?.chunks(limits.len()).zip(values.scalars()) {
        let position = index.iter().zip(&limits).try_fold(0, |position, (&index, &limit)| {
            Some(position * limit + usize::try_from(index).ok().filter(|&index| index < limit)?)
        });
        let size = value.bytes().len();
        dense.bytes_mut()[position.ok_or_else(misfit)? * size..][..size]
            .copy_from_slice(value.bytes());
    }
    Ok(dense.with_narrow(values.narrow()))
}

fn extents(dims: &[i64]) -> Result<Vec<usize>> {
    let extents: Result<_, _> = dims.iter().map(|&size| usize::try_from(size)).collect();
    extents.map_err(|_| Error::invalid_model(format!("the shape {dims:?} has a negative size")))
}

/// The typed fields, as `raw_data` would hold them.
fn typed_bytes(proto: &TensorProto, element: ElementType) -> Vec<u8> {
    let size = element.storage().size();
    match element.storage() {
        DType::F32 => bytemuck::cast_slice(&proto.float_data).to_vec(),
        DType::F64 => bytemuck::cast_slice(&proto.double_data).to_vec(),
        DType::I64 => bytemuck::cast_slice(&proto.int64_data).to_vec(),
        DType::U32 | DType::U64 => {
            proto.uint64_data.iter().flat_map(|x| x.to_le_bytes().into_iter().take(size)).collect()
        }
        _ => {
            let bytes =
                proto.int32_data.iter().flat_map(|x| x.to_le_bytes().into_iter().take(size));
            let bytes: Vec<_> = bytes.collect();
            // Six-bit elements have an entry each, where narrower ones come packed into bytes.
            if element.bits() == 6 { pack(&bytes, 6) } else { bytes }
        }
    }
}

/// Joins the low `bits` of each byte into a stream, least significant bit first.
fn pack(elements: &[u8], bits: usize) -> Vec<u8> {
    let mut packed = vec![0; (elements.len() * bits).div_ceil(8)];
    for (position, &element) in elements.iter().enumerate() {
        let start = position * bits;
        let field = (u16::from(element) & ((1 << bits) - 1)) << (start % 8);
        packed[start / 8..].iter_mut().zip(field.to_le_bytes()).for_each(|(to, from)| *to |= from);
    }
    packed
}

/// Spreads the stream at the start of `bytes` to one element a byte, in place.
fn unpack(bytes: &mut [u8], bits: usize, signed: bool) {
    for position in (0..bytes.len()).rev() {
        let start = position * bits;
        let pair = [bytes[start / 8], bytes[(start + bits - 1) / 8]];
        let top = ((u16::from_le_bytes(pair) >> (start % 8)) as u8) << (8 - bits);
        bytes[position] = match signed {
            true => (top.cast_signed() >> (8 - bits)).cast_unsigned(),
            false => top >> (8 - bits),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::Narrow;

    #[test]
    fn narrow_elements_are_packed_low_bits_first() {
        let nibbles =
            Tensor::from_slice(&[3], &[-8i8, 7, -1]).unwrap().with_narrow(Some(Narrow::Int4));
        let proto = encode("x", &nibbles);
        assert_eq!(proto.raw_data.as_deref(), Some(&[0x78, 0x0f][..]));
        assert_eq!(decode(&proto, None).unwrap(), nibbles);

        let sixes = Tensor::from_fn(&[7], |position| 9 * position as u8).unwrap();
        let sixes = sixes.with_narrow(Some(Narrow::Float6E2M3));
        assert_eq!(decode(&encode("x", &sixes), None).unwrap(), sixes);
    }
}
