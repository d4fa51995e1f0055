//! MIGraphX's file for one argument: a MessagePack map of a shape and its data.

use std::path::Path;

use rmpv::Value;

use super::{DType, Tensor};
use crate::{Error, Result, file};

const TYPES: [DType; 13] = {
    use DType::*;
    [Bool, F16, F32, F64, U8, I8, U16, I16, I32, I64, U32, U64, BF16]
};

pub fn read(path: &Path) -> Result<Tensor> {
    parse(&file::read(path)?).map_err(|error| error.at(path.display()))
}

fn parse(mut bytes: &[u8]) -> Result<Tensor> {
    let malformed = || {
        Error::invalid_input("this is not a saved argument")
            .help("write it with `argument.save` in Python")
    };
    let value = rmpv::decode::read_value_with_max_depth(&mut bytes, 32).map_err(|_| malformed())?;
    let shape = &value["shape"];
    let sizes = |key: &str| {
        let size = |size: &Value| usize::try_from(size.as_u64()?).ok();
        shape[key].as_array()?.iter().map(size).collect::<Option<Vec<_>>>()
    };
    let (lens, strides) = sizes("lens").zip(sizes("strides")).ok_or_else(malformed)?;
    let name = shape["type"].as_str().ok_or_else(malformed)?;
    let dtype = TYPES.into_iter().find(|dtype| dtype.name() == name);
    let dtype =
        dtype.ok_or_else(|| Error::unsupported(format!("the type {name:?} is not read")))?;
    // Data comes in pieces, since one cannot pass 4 GiB.
    let pieces =
        value["data"].as_array().map_or(std::slice::from_ref(&value["data"]), Vec::as_slice);
    let pieces: Option<Vec<_>> = pieces.iter().map(Value::as_slice).collect();
    Tensor::from_strided(dtype, &lens, &strides, &pieces.ok_or_else(malformed)?.concat())
}

pub fn write(path: &Path, tensor: &Tensor) -> Result<()> {
    let map = |entries: Vec<(&str, Value)>| {
        Value::Map(entries.into_iter().map(|(key, value)| (key.into(), value)).collect())
    };
    let sizes = |sizes: &[usize]| Value::Array(sizes.iter().map(|&size| size.into()).collect());
    let shape = map(vec![
        ("type", tensor.dtype().name().into()),
        ("sub_shapes", sizes(&[])),
        ("lens", sizes(tensor.shape())),
        ("strides", sizes(&super::dense_strides(tensor.shape()))),
        ("dynamic_dimensions", Value::Nil),
    ]);
    let data = Value::Array(tensor.bytes().chunks(1 << 31).map(Value::from).collect());
    let value = map(vec![("shape", shape), ("data", data)]);
    file::replace(path, |mut out| Ok(rmpv::encode::write_value(&mut out, &value)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    const COLUMNS: &[u8] = b"\x82\xa5shape\x83\xa4type\xa9int8_type\xa4lens\x92\x02\x03\
        \xa7strides\x92\x01\x02\xa4data\x91\xc4\x06\x01\x02\x03\x04\x05\x06";

    #[test]
    fn columns_become_rows_and_survive_a_round_trip() {
        let tensor = parse(COLUMNS).unwrap();
        assert_eq!(tensor, Tensor::from_slice(&[2, 3], &[1_i8, 3, 5, 2, 4, 6]).unwrap());
        let file = tempfile::NamedTempFile::new().unwrap();
        write(file.path(), &tensor).unwrap();
        assert_eq!(read(file.path()).unwrap(), tensor);
    }

    #[test]
    fn a_file_that_is_cut_off_or_short_of_data_is_refused() {
        assert!((0..COLUMNS.len()).all(|length| parse(&COLUMNS[..length]).is_err()));
        let mut wide = COLUMNS.to_vec();
        let stride = wide.windows(5).position(|it| it == b"\xa4data").unwrap() - 1;
        wide[stride] = 3;
        assert!(parse(&wide).is_err());
    }
}
